"""Lets pickle open an Encoding that tiny-cuda-nn saved whole.

Its `precision` is an enum from an extension module that is named after the GPU it was built for,
such as `tinycudann_bindings._86_C` or `tinycudann_bindings_86._C`.
"""

import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_EXTENSION_NAME = re.compile(r"tinycudann_bindings(_\d+)?(\._(\d+_)?C)?")


class PickledPrecision:
    """Only has to survive unpickling: the module's `dtype` says the same."""

    def __setstate__(self, value: int) -> None:
        pass


class _ExtensionImporter:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not _EXTENSION_NAME.fullmatch(name):
            return None
        return ModuleSpec(name, self, is_package="." not in name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["Precision"] = PickledPrecision


def make_extension_importable() -> None:
    """Comes last among the importers, so it hides no installed module."""
    sys.meta_path.append(_ExtensionImporter())
