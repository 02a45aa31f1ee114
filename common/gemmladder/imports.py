"""Finds every source file that a kernel is traced from, without running any of them."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from gemmladder import blocks, kernels

KERNELS = kernels.__name__

# Their versions stand for their source.
_TOOLCHAIN = {"cuda", "cutlass", "numpy", "torch", "tvm_ffi", *sys.stdlib_module_names}


class File(NamedTuple):
    module: str
    path: Path
    text: str
    local: bool  # whether it is a lesson's own file, which `loader` runs in the place of `import`


def imported_by(text: str, folder: Path | None = None) -> tuple[File, ...]:
    """What `text` imports, directly or not. A file in `folder` wins over the library's."""
    found: dict[str, File] = {}
    waiting = [(name, folder) for name in _names_in(text, KERNELS)]
    while waiting:
        name, beside = waiting.pop()
        if name not in found and (file := _local(name, beside) or _installed(name)):
            found[name] = file
            package = name if file.path.stem == "__init__" else name.rpartition(".")[0]
            beside = file.path.parent if file.local else folder
            waiting += [(it, beside) for it in _names_in(file.text, package or KERNELS)]
    return tuple(sorted(found.values()))


@functools.cache
def _names_in(text: str, package: str) -> tuple[str, ...]:
    """The modules that `text` may import, apart from those that only its script needs."""

    def names(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                parent = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in aliases))
            case ast.If(ast.Compare(ast.Name("__name__"))) | ast.expr():
                pass
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from names(child)

    # The package's own __init__.py only gathers the public names, none of which a kernel calls.
    return tuple(name for name in names(ast.parse(text)) if name not in ("gemmladder", KERNELS))


def _local(name: str, folder: Path | None) -> File | None:
    stem = name.removeprefix(f"{KERNELS}.")
    for place in (folder, *(kernels.FOLDERS if stem != name else ())):
        if place and "." not in stem and (path := place / f"{stem}.py").is_file():
            return File(name, path.resolve(), path.read_text(encoding="utf-8"), local=True)
    return None


@functools.cache
def _installed(name: str) -> File | None:
    """Read once, as Python imports it once."""
    top, *parts = ("gemmladder.blocks.hopper" if name in blocks.SECTIONS else name).split(".")
    spec = None if top in _TOOLCHAIN else importlib.util.find_spec(top)
    for part in parts:  # `find_spec` would import the packages on the way
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, folders) if folders else None
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        return None
    path = Path(spec.origin)
    return File(name, path, path.read_text(encoding="utf-8"), local=False)
