"""docs/configuration.md against the code: its tables of keys, and its formulas, which are run."""

import functools
import itertools
import json
import math
import operator
import re
from pathlib import Path

import pytest
import torch

import fusefield
from comparing import grid
from fusefield.config.section import Section
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.encoding_parser import OTYPES as ENCODINGS
from fusefield.specs.encoding_parser import parse_encoding
from fusefield.specs.grid import HASHES, INTERPOLATIONS
from fusefield.specs.loss import LOSSES, parse_loss
from fusefield.specs.network import OTYPES as NETWORKS
from fusefield.specs.network import parse_network
from fusefield.specs.optimizer import OPTIMIZERS, parse_optimizer
from training_cases import N_MATRIX_PARAMS, start_and_gradients, trained

PAGE = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
CHILD, OUTERMOST = "A child of `Composite`", "The outermost"
N_INPUTS = {"NRC": 8, "OneBlobFrequency": 8}
PARSERS = {
    "encoding": lambda config: parse_encoding(config, N_INPUTS.get(config.get("otype"), 3), False),
    "network": lambda config: parse_network(config, 16, 3),
    "loss": parse_loss,
    "optimizer": parse_optimizer,
}
SECTIONS = {
    "encoding": ("Encodings", ENCODINGS),
    "network": ("Networks", NETWORKS),
    "optimizer": ("Optimizers", OPTIMIZERS),
}
# These have no constant default; tests/test_specs.py and the recordings cover them.
DERIVED = {"type", "n_dims_to_encode", "dims_to_encode_begin", ("DenseGrid", "per_level_scale")}
DERIVED |= {("Fourier", "scale"), ("Attention", "nested")}


def chapter(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def table(first_column, text=PAGE):
    lines = text.split(f"\n| {first_column} |")[1].split("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def formulas(first_column):
    return {name.strip("`"): quoted(" ".join(rest)) for name, *rest in table(first_column)}


def documented_keys(heading):
    """{otype, CHILD or OUTERMOST: {key: the default's cell}}"""
    keys, owners = {}, []
    for otypes, names, default, _ in table("`otype`", chapter(heading)):
        owners = [otypes] if otypes in (CHILD, OUTERMOST) else quoted(otypes) or owners
        for owner in owners:
            keys.setdefault(owner, {}).update(dict.fromkeys(quoted(names), default))
    return keys


def value_of(cell):
    try:
        return json.loads(cell.strip("`"))
    except ValueError:
        return None if cell in ("required", "absent") else cell.strip("`")


@pytest.fixture
def reads(monkeypatch):
    """What the parsers ask for: {path: {key: default}}, and all options under "options"."""
    seen = {"options": set()}
    contains, get, choice = Section.__contains__, Section._get, Section.choice

    def watched_contains(section, key):
        seen.setdefault(section.path, {}).setdefault(key, None)
        return contains(section, key)

    def watched_get(section, key, default):
        seen.setdefault(section.path, {})[key] = default
        return get(section, key, default)

    def watched_choice(section, key, default, options):
        seen["options"].update(options)
        return choice(section, key, default, options)

    monkeypatch.setattr(Section, "__contains__", watched_contains)
    monkeypatch.setattr(Section, "_get", watched_get)
    monkeypatch.setattr(Section, "choice", watched_choice)
    return seen


def assert_same_keys(found, documented, otype):
    assert found.keys() - {"otype"} == documented.keys()
    for key, cell in documented.items():
        if not DERIVED & {key, (otype, key)}:
            assert found[key] == (() if cell == "`[]`" else value_of(cell)), key


@pytest.mark.parametrize("section", SECTIONS)
def test_every_otype_is_listed(section):
    heading, otypes = SECTIONS[section]
    assert documented_keys(heading).keys() - {CHILD, OUTERMOST} == set(otypes)


def test_default_otypes(reads):
    for parse in PARSERS.values():
        parse({})
    assert formulas("Section") == {name: [reads[name]["otype"]] for name in PARSERS}
    assert list(reads["loss"]) == ["otype"]


@pytest.mark.filterwarnings("ignore:.*single entry")
@pytest.mark.parametrize(
    ("section", "otype"), [(name, otype) for name in SECTIONS for otype in SECTIONS[name][1]]
)
def test_keys_defaults_and_options(section, otype, reads):
    heading = SECTIONS[section][0]
    documented = documented_keys(heading)
    child = {"encoding": "Empty", "optimizer": "SGD"}.get(section)
    config = {"otype": otype} | ({"nested": [{"otype": child}]} if otype == "Composite" else {})
    PARSERS[section](config)
    assert_same_keys(reads[section], documented[otype] | documented.get(OUTERMOST, {}), otype)
    if otype == "Composite":
        assert_same_keys(
            reads[f"{section}.nested[0]"], documented[child] | documented[CHILD], child
        )
    assert reads["options"] <= set(quoted(chapter(heading)))


def pcg32(seed, n):
    multiplier, modulus = 6364136223846793005, 2**64
    power = pow(multiplier, n % modulus, (multiplier - 1) * modulus)
    first = (seed + 3) * multiplier + 3
    state = (power * first + 3 * (power - 1) // (multiplier - 1)) % modulus
    word, turn = ((state >> 18 ^ state) >> 27) % 2**32, state >> 59
    return (word >> turn | word << 32 - turn) % 2**32


def run(formula, **values):
    """Evaluates a formula of the page, with its code blocks and mathematics in scope."""
    scope = {
        **vars(math),
        "clamp": lambda value, low, high: min(max(value, low), high),
        "pcg32": pcg32,
        "product": itertools.product,
        "xor": functools.partial(functools.reduce, operator.xor),
        **values,
    }
    exec(code_blocks(), scope)
    return eval(formula, scope)


@functools.cache
def code_blocks():
    return compile("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), "page", "exec")


def assert_close(found, expected):
    expected = torch.tensor(expected, dtype=torch.float64).flatten()
    torch.testing.assert_close(found.detach().double().flatten(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("otype", "keys"),
    [
        ("Identity", {"scale": 3, "offset": -2}),
        ("Frequency", {"n_frequencies": 4}),
        ("TriangleWave", {"n_frequencies": 4}),
        ("OneBlob", {"n_bins": 4}),
    ],
)
def test_fixed_encodings(otype, keys):
    (formula,), inputs = formulas("Encoding")[otype], [0.03, 0.41, 0.9]
    n = 1 if otype == "Identity" else 4
    expected = [run(formula, x=x, k=k, K=n, **keys) for x in inputs for k in range(n)]
    module = fusefield.Encoding(3, {"otype": otype, **keys}).cpu().double()
    assert_close(module(torch.tensor(inputs, dtype=torch.float64)), expected)


@pytest.mark.parametrize(
    "keys",
    [{"hash": name} for name in HASHES]
    + [{"interpolation": name} for name in INTERPOLATIONS]
    + [{"type": "Dense"}, {"type": "Tiled"}],
    ids=str,
)
def test_grids(keys):
    module = fusefield.Encoding(3, grid(n_features_per_level=1, **keys)).cpu().double()
    spec, x = module._spec.encoding, [0.3, -0.2, 0.99]
    tables = module.params.data.uniform_(-1, 1).split([level.n_entries for level in spec.levels])
    hash_of = run(f"lambda v: {formulas('Hash')[spec.hash][0]}", D=3)
    expected = [
        run("features")(
            x, t.tolist(), lv.scale, lv.resolution, spec.type, spec.interpolation, hash_of
        )
        for t, lv in zip(tables, spec.levels, strict=True)
    ]
    assert_close(module(torch.tensor(x, dtype=torch.float64)), expected)


def test_activations():
    documented, inputs = formulas("Activation"), torch.linspace(-1.5, 1.5, 16, dtype=torch.float64)
    assert documented.keys() == set(ACTIVATIONS)
    for name, (formula,) in documented.items():
        module = fusefield.Network(16, 16, {"n_hidden_layers": 0, "output_activation": name})
        module.cpu().double().params.data.copy_(torch.eye(16).flatten())
        assert_close(module(inputs), [run(formula, x=x, beta=10, omega=1) for x in inputs.tolist()])


def test_losses():
    documented = formulas("Loss")
    assert documented.keys() == set(LOSSES)
    sample = [0.2, 0.5, 0.9], [0.25, 0.1, 1.4], [0.5, 1.0, 2.0]
    colour = dict(zip("rgb", sample[0], strict=True))
    for name, parts in documented.items():
        formula = " / ".join(f"({part})" for part in [*parts, "q"])
        values = [
            run(formula, p=p, y=y, q=q, e=p - y, **colour) for p, y, q in zip(*sample, strict=True)
        ]
        assert_close(fusefield.Loss({"otype": name})(*map(torch.tensor, sample)), sum(values) / 3)


@pytest.mark.parametrize(
    "keys",
    [
        {"l2_reg": 0.1, "non_matrix_l2_reg": 0.2, "non_matrix_learning_rate_factor": 3},
        {"relative_decay": 0.5, "absolute_decay": 0.1, "epsilon": 0.001},
        {"gradient_clipping_magnitude": 0.01, "clipping_magnitude": 0.4, "adabound": True},
    ],
)
def test_adam(keys):
    start, gradients = start_and_gradients(4)
    defaults = {key: value_of(cell) for key, cell in documented_keys("Optimizers")["Adam"].items()}
    adam, expected = run("adam", **defaults | keys), []
    for i, theta in enumerate(start.tolist()):
        is_matrix, m, v, k = i < N_MATRIX_PARAMS, 0, 0, 0
        for t, g in enumerate(gradients[:, i].tolist(), start=1):
            if is_matrix or g:
                k += 1
                theta, m, v = adam(theta, g, m, v, k, t, is_matrix)
        expected.append(theta)
    assert_close(trained(keys, start, gradients)[1], expected)
