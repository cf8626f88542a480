"""Makes `_C` importable under the names of tiny-cuda-nn's extension modules.

Those are named after the GPU that they were built for, such as `tinycudann_bindings._86_C` or
`tinycudann_bindings_86._C`. Programs import them, and the pickle of an Encoding names one.
"""

import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from tinycudann import _C

_EXTENSION_NAME = re.compile(r"tinycudann_bindings(_\d+)?(\._(\d+_)?C)?")


class _ExtensionImporter:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not _EXTENSION_NAME.fullmatch(name):
            return None
        return ModuleSpec(name, self, is_package="." not in name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: getattr(_C, name) for name in _C.__all__})


def make_extension_importable() -> None:
    """Comes last among the importers, so it hides no installed module."""
    sys.meta_path.append(_ExtensionImporter())
