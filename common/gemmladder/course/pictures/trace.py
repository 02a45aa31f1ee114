"""Compiles a lesson, and keeps the TiledMma, the TiledCopies and the `Shared` that it makes."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
from cutlass import cute
from cutlass.cute.nvgpu import tcgen05

from gemmladder.blocks import any_height, budget
from gemmladder.catalog import Source
from gemmladder.course.pictures.layouts import Buffer, Pattern, offsets
from gemmladder.harness import products
from gemmladder.harness.cases import Case
from gemmladder.harness.options import label
from gemmladder.harness.resources import variant_for
from gemmladder.loader import DSL_LOCK
from gemmladder.runtime import compiler
from gemmladder.runtime.variant import Variant

NO_OWNERS = "the kernel has no TiledMma, and its LESSON declares no `owns`"


class Undeclared(Exception):
    """A picture needs a field of `LESSON` that this file does not fill in."""


@dataclass
class Trace:
    """Everything that the pictures know about a lesson.

    `patterns` has those of these that the kernel makes: "A", "B" and "D" of its MMA, "copy in" for
    A, "ldmatrix rows" and "ldmatrix" for A, and "copy out" and "tcgen05.ld" for D.
    """

    source: Source
    case: Case
    smem_bytes: int = 0
    shared: dict[str, Buffer] = field(default_factory=dict)  # by the names of `Shared`
    patterns: dict[str, Pattern] = field(default_factory=dict)
    loads_to_registers: bool = False
    views: dict[str, Buffer] = field(default_factory=dict)
    stages_by_height: dict[int, int] = field(default_factory=dict)  # if that is a run-time value

    @property
    def lesson(self) -> ModuleType:
        return self.source.module

    @property
    def caption(self) -> str:
        return f"{label(self.source)}, {self.case.dtype}."

    def keep_shared(self, shared: Any) -> None:
        for name, it in shared._asdict().items():
            for tensor in it if isinstance(it, tuple) else (it,):  # `sC` has one for each addend
                self.keep_buffer(name, tensor)

    def keep_buffer(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, cute.Tensor) and cute.rank(tensor) > 1:
            if name == "sB" and cute.rank(tensor) == 4:  # each stage holds several packed tiles
                tensor = cute.group_modes(tensor, 1, 3)
            if cute.is_static(tensor.layout):
                self.shared.setdefault(name, Buffer.of(tensor))

    def keep_view(self, tensor: Any) -> None:
        """A kernel with tiles of any height has only views of its stages: W's, and then X's."""
        if cute.rank(tensor) == 2:
            self.views.setdefault("sA" if "sB" in self.views else "sB", Buffer.of(tensor))

    def divide_into_stages(self) -> None:
        """As that kernel does at run time. sA and sB become those of its tallest tile."""
        (tallest, width, depth), most = self.lesson.TILE, self.lesson.MAX_STAGES
        for height in range(tallest, 0, -budget.LINE):
            stages = any_height.divide_into_stages(self.lesson.TILE, most, width + height)
            self.stages_by_height[height] = int(stages.number)
        for name, rows in (("sA", tallest), ("sB", width)):
            shape = (rows, depth, self.stages_by_height[tallest])
            size = math.prod(shape) * budget.HALF_BYTES
            self.shared[name] = self.views[name]._replace(shape=shape, size=size)

    def keep_mma(self, mma: Any) -> None:
        m, n = (cute.size(mma.get_tile_size(mode)) for mode in (0, 1))
        if "D" not in self.patterns:  # a later MMA serves the epilogue
            self.patterns["D"] = Pattern.of(mma.tv_layout_C_tiled, m)
            if not hasattr(mma.op, "a_src"):  # or else it reads shared memory, and no thread does
                self.patterns["A"] = Pattern.of(mma.tv_layout_A_tiled, m)
                self.patterns["B"] = Pattern.of(mma.tv_layout_B_tiled, n)

    def keep_copy(self, copy: Any) -> None:
        """A's copy comes first. If the result passes through shared memory, its copy is last."""
        if "copy in" not in self.patterns:
            self.patterns["copy in"] = _pattern(copy, "dst")
            self.loads_to_registers = isinstance(copy.op, cute.nvgpu.CopyUniversalOp)
        if "sD" in self.shared:
            self.patterns["copy out"] = _pattern(copy, "src")

    def keep_ldmatrix(self, copy: Any) -> None:
        self.patterns |= {"ldmatrix rows": _pattern(copy, "src"), "ldmatrix": _pattern(copy, "dst")}

    def keep_tmem_copy(self, copy: Any) -> None:
        self.patterns.setdefault("tcgen05.ld", _pattern(copy, "dst"))


@functools.cache
def trace(
    source: Source,
    addend: str | None = None,
    build: Callable[[Variant], compiler.Build | None] = compiler.build,
) -> Trace:
    """Trace `source` on its own product, `x @ W.T`: in fp32 if it takes that.

    A `build` that stops short of compiling is quicker, and leaves `smem_bytes` at 0.
    """
    case = products.own_case(source)
    dtype = "float32" if "float32" in source.lesson.dtypes else case.dtype
    addend_dtype = case.out_dtype or dtype
    found = Trace(source, replace(case, dtype=dtype, addend=addend, addend_dtype=addend_dtype))
    variant = variant_for(source, found.case)

    with DSL_LOCK, contextlib.ExitStack() as patches:
        for module, name, keep in (
            (_allocating(variant.source.module), "allocate", found.keep_shared),
            (
                variant.source.module,
                "allocate_inbox",
                functools.partial(found.keep_buffer, "inbox"),
            ),
            (any_height, "swizzled_view", found.keep_view),
            (cute, "make_tiled_mma", found.keep_mma),
            (cute, "make_tiled_copy_tv", found.keep_copy),
            (cute, "make_tiled_copy_A", found.keep_ldmatrix),
            (tcgen05, "make_tmem_copy", found.keep_tmem_copy),
        ):
            if make := getattr(module, name, None):
                patches.enter_context(mock.patch.object(module, name, _watched(make, keep)))
        if built := build(variant):
            found.smem_bytes = built.smem_bytes or 0

    if found.views:
        found.divide_into_stages()
    if owns := source.lesson.owns:
        rows, columns = np.array([owns(thread) for thread in range(found.lesson.THREADS)]).T
        found.patterns["D"] = Pattern(rows[:, None], columns[:, None])
    return found


def _allocating(lesson: ModuleType) -> ModuleType:
    """The lesson, or the one whose `allocate` a variation calls."""
    modules = (it for it in (lesson, *vars(lesson).values()) if isinstance(it, ModuleType))
    return next((it for it in modules if "allocate" in vars(it)), lesson)


def _watched(make: Callable[..., Any], keep: Callable[[Any], None]) -> Callable[..., Any]:
    def watched(*arguments: Any, **keywords: Any) -> Any:
        keep(made := make(*arguments, **keywords))
        return made

    return watched


def _pattern(copy: Any, side: str) -> Pattern:
    """The tiler may take the tile's rows, or its columns, in an order of its own."""
    down, across = (offsets(x.shape, x.stride).ravel(order="F") for x in copy.tiler_mn)
    rows, columns = Pattern.of(getattr(copy, f"layout_{side}_tv_tiled"), len(down))
    return Pattern(down[rows], across[columns])
