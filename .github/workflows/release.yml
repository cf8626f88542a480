name: Release

# A tag drafts a release with its wheels. Started by hand, this only builds and tries them.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sources:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist --outdir dist .
      - run: pipx run build --wheel --outdir dist tinycudann-alias
      - uses: actions/upload-artifact@v4
        with: { name: sources, path: dist }

  linux:
    needs: sources
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/download-artifact@v4
        with: { name: sources }
      # From the sdist, which shows that it is whole. The settings are in pyproject.toml.
      - run: pipx run --spec 'cibuildwheel>=3.2,<4' cibuildwheel --output-dir dist fusefield-*.tar.gz
      - uses: actions/upload-artifact@v4
        with: { name: linux, path: dist }

  build-for-windows:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes g++-mingw-w64-x86-64-posix
      - run: .ci/windows-wheel ${{ matrix.python }} dist
      - uses: actions/upload-artifact@v4
        with: { name: "windows-${{ matrix.python }}", path: dist }

  try-on-windows:
    needs: build-for-windows
    runs-on: windows-2022
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    defaults:
      run: { shell: bash }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "${{ matrix.python }}" }
      - uses: actions/download-artifact@v4
        with: { name: "windows-${{ matrix.python }}", path: dist }
      - run: python -m pip install "$(echo dist/*.whl)[nvrtc]"
      - run: python .ci/try_installed.py

  draft:
    if: github.ref_type == 'tag'
    needs: [linux, try-on-windows]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { path: dist, merge-multiple: true }
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft dist/*
        env:
          GH_TOKEN: ${{ github.token }}
