"""What `gemm()` will do for one set of arguments."""

from dataclasses import dataclass

from gemmladder.catalog import Constant, Source
from gemmladder.planning.device import Device
from gemmladder.planning.placement import Placement
from gemmladder.planning.problem import Problem


@dataclass(frozen=True, repr=False)
class Plan:
    """The kernel, its constants and the copies around it. `explain()` returns one."""

    source: Source
    device: Device
    problem: Problem  # as the kernel sees it
    swapped: bool  # whether that is the transposed product, in which a and b trade places
    a: Placement
    b: Placement
    c: Placement | None
    d: Placement
    workspace: Placement | None = None

    @property
    def kernel(self) -> str:
        """The lesson's folder name."""
        return self.source.name

    @property
    def config(self) -> dict[str, Constant]:
        """The lesson's constants, as `--set` takes them."""
        return self.source.constants

    @property
    def copies(self) -> tuple[str, ...]:
        """Which of "a", "b" and "out" pass through a copy."""
        a, b = (self.b, self.a) if self.swapped else (self.a, self.b)
        return tuple(
            name for name, placed in (("a", a), ("b", b), ("out", self.d)) if placed.copied
        )

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call takes from torch besides its result: copies and workspace."""
        return sum(placed.scratch_bytes for placed in self.placements if placed)

    @property
    def placements(self) -> tuple[Placement | None, ...]:
        return self.a, self.b, self.c, self.d, self.workspace

    def __repr__(self) -> str:
        return (
            f"Plan(kernel={self.kernel!r}, config={self.config}, copies={self.copies}, "
            f"scratch_bytes={self.scratch_bytes})"
        )
