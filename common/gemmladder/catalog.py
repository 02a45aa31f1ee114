"""Finds the lesson files and loads them, as written or with some constants replaced."""

import ast
import functools
import hashlib
import linecache
import sys
import threading
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gemmladder.errors import ArgumentError, ConfigError
from gemmladder.lesson import Lesson

Constant = int | bool
Constants = Mapping[str, Constant]

NAMES = (
    "01-naive",
    "02-smem",
    "03-register-tiling",
    "04-vectorized-copy",
    "05-tensor-cores",
    "06-swizzle",
    "07-ldmatrix",
    "08-dynamic-mma",
    "09-pipelining",
    "10-wgmma",
    "11-warp-specialization",
    "12-tcgen05-tma",
    "13-persistent",
    "14-split-k",
)
KERNELS = Path(__file__).parent / "kernels"

DSL_LOCK = threading.RLock()
"""Held while importing, tracing or compiling: the DSL keeps its state in globals."""


@dataclass(frozen=True)
class Source:
    """The text of a lesson file, with a value for each tunable constant that differs from it."""

    name: str
    path: Path
    text: str
    changes: tuple[tuple[str, Constant], ...] = ()

    @property
    def constants(self) -> dict[str, Constant]:
        """Every tunable constant: an upper-case name set to a literal int or bool."""
        return _defaults(self.text) | dict(self.changes)

    def with_constants(self, constants: Constants) -> "Source":
        """This file as if `constants` had been typed into it."""
        defaults = _defaults(self.text)
        for key, value in constants.items():
            if key not in defaults:
                raise ConfigError(
                    f"{self.name} has no constant {key}; it has {', '.join(defaults)}"
                )
            if type(value) is not type(defaults[key]):
                kind = "True or False" if isinstance(defaults[key], bool) else "an integer"
                raise ConfigError(f"{key} must be {kind}, not {value!r}")
        merged = self.constants | dict(constants)
        changes = tuple((key, value) for key, value in merged.items() if value != defaults[key])
        return Source(self.name, self.path, self.text, changes)

    @property
    def module(self) -> types.ModuleType:
        """The file, executed. This imports the DSL."""
        with DSL_LOCK:
            # The DSL reads a function's text when it traces it. It must get this text, which names
            # the cache entry, even if the file has been edited since.
            lines, filename = self.text.splitlines(keepends=True), str(self.path)
            linecache.cache[filename] = (len(self.text), None, lines, filename)
            return _execute(self)

    @property
    def lesson(self) -> Lesson:
        record: Lesson = self.module.LESSON
        return record


def resolve(name: str) -> str:
    """The folder name for `name`, which may also be a lesson's number or its file's stem."""
    for folder in NAMES:
        if name.rstrip("/") in (folder, folder[:2], folder[:2].lstrip("0"), stem(folder)):
            return folder
    raise ArgumentError(f"there is no lesson {name!r}; choose from {', '.join(NAMES)}")


def stem(name: str) -> str:
    """The module name of a lesson: "09-pipelining" is in pipelining.py."""
    return name[3:].replace("-", "_")


@functools.cache
def source(name: str) -> Source:
    """The installed copy of a lesson; in a checkout, a link to the file in the lesson's folder."""
    return source_at(KERNELS / f"{stem(resolve(name))}.py")


def source_at(path: Path) -> Source:
    """A lesson from any file, such as a reader's edited copy."""
    path = path.resolve()
    name = next((name for name in NAMES if stem(name) == path.stem), path.stem)
    return Source(name, path, path.read_text(encoding="utf-8"))


def _tunables(tree: ast.Module) -> dict[str, ast.Assign]:
    found = {}
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(int())) if name.isupper():
                found[name] = node
    return found


@functools.cache
def _defaults(text: str) -> dict[str, Constant]:
    return {name: ast.literal_eval(node.value) for name, node in _tunables(ast.parse(text)).items()}


@functools.cache
def _execute(source: Source) -> types.ModuleType:
    tree = ast.parse(source.text)
    assignments = _tunables(tree)
    for name, value in source.changes:
        assignments[name].value = ast.copy_location(ast.Constant(value), assignments[name].value)
    variant = hashlib.sha256(repr(source).encode()).hexdigest()[:12]
    module = types.ModuleType(f"gemmladder.kernels.{source.path.stem}_{variant}")
    module.__file__ = str(source.path)
    sys.modules[module.__name__] = module  # dataclasses and the DSL look modules up by name
    excepthook = sys.excepthook
    try:
        exec(compile(tree, source.path, "exec", dont_inherit=True), module.__dict__)
    except ZeroDivisionError as error:
        raise ConfigError(f"a constant of {source.name} is 0, or too small to divide") from error
    finally:
        sys.excepthook = excepthook  # importing the DSL replaces it
    return module
