"""Everything that one compiled kernel depends on, and the table of what it does not."""

import ctypes
import functools
import hashlib
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from gemmladder.catalog import KERNELS, Source
from gemmladder.lesson import Form
from gemmladder.planning.placement import Placement
from gemmladder.planning.plan import Plan

TENSORS = 5  # A, B, C, D and a workspace
TABLE_ROW = 6  # three extents, then three strides

_PACKAGE = Path(__file__).parent.parent
_SHARED_SOURCES = (
    "epilogue.py",
    "lesson.py",
    "runtime/entry.py",
    "runtime/variant.py",
    "runtime/compiler.py",
)


class Slot(NamedTuple):
    dtype: str
    form: Form


@dataclass(frozen=True)
class Variant:
    source: Source
    arch: str
    slots: tuple[Slot | None, ...]
    activation: str | None = None
    run_time: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> "Variant":
        """The kernel that carries out `plan`. Its run-time constants are all set to 1."""
        source, run_time = plan.source, plan.source.lesson.run_time
        compiled_in = source.with_constants(dict.fromkeys(run_time, 1))
        return cls(
            compiled_in, plan.device.arch, slots(plan.placements), plan.problem.activation, run_time
        )

    @property
    def launch(self) -> Callable[..., None]:
        function: Callable[..., None] = self.source.module.launch
        return function

    @functools.cached_property
    def key(self) -> str:
        """A name for the disk cache, which changes with any input of the compiler."""
        siblings = re.findall(
            r"^from gemmladder\.kernels\.(\w+) import", self.source.text, re.MULTILINE
        )
        texts = [self.source.text, *(_text(KERNELS / f"{name}.py") for name in siblings)]
        facts = (texts, self.source.changes, self.arch, self.slots, self.activation, _toolchain())
        return f"{self.source.path.stem}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


def slots(placements: Sequence[Placement | None]) -> tuple[Slot | None, ...]:
    return tuple(Slot(x.matrix.dtype, x.form) if x else None for x in placements)


def table(
    placements: Sequence[Placement | None], run_time: Sequence[int] = ()
) -> ctypes.Array[ctypes.c_int64]:
    """The run-time numbers of a launch, as `entry` reads them."""
    rows = [(*p.matrix.shape, *p.matrix.strides) if p else (0,) * TABLE_ROW for p in placements]
    numbers = [*(number for row in rows for number in row), *run_time]
    return (ctypes.c_int64 * len(numbers))(*numbers)


@functools.cache
def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@functools.cache
def _toolchain() -> tuple[str, ...]:
    versions = (metadata.version(name) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
    return (platform.machine(), *versions, *(_text(_PACKAGE / name) for name in _SHARED_SOURCES))
