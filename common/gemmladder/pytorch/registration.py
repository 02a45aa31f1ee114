"""Makes `experts_implementation="gemmladder"` known to transformers, without importing it.

That import takes seconds, and transformers is optional. So the name is registered at once if its
module of experts has been imported already, and otherwise as soon as that is.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_MODULE = "transformers.integrations.moe"


def register_experts() -> None:
    if module := sys.modules.get(_MODULE):
        _register(module)
    else:
        sys.meta_path.insert(0, _Finder())


def _register(moe: ModuleType) -> None:
    if hasattr(moe, "ExpertsInterface"):
        moe.ExpertsInterface.register("gemmladder", _forward)


def _forward(*args: Any, **kwargs: Any) -> Any:
    """Imports late, so that only those who ask for it depend on transformers' inner names."""
    from gemmladder.pytorch import experts

    return experts.forward(*args, **kwargs)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    """Finds that one module just where Python would, and leaves every other to Python."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
