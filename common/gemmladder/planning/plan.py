"""What `gemm()` will do for one set of arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gemmladder.catalog import Constant, Constants, Source
from gemmladder.planning.device import Device
from gemmladder.planning.placement import Placement
from gemmladder.planning.problem import Problem, partner


@dataclass(frozen=True, repr=False)
class Plan:
    """The kernel, its constants and the copies around it. `explain()` returns one."""

    compiled: Source  # the lesson as it is compiled: its run-time constants are all 1
    settings: Constants  # their values for this product, in the order of `Lesson.run_time`
    device: Device
    problem: Problem  # as the kernel sees it
    swapped: bool  # whether that is the transposed product, in which a and b trade places
    placed: Mapping[str, Placement]  # the problem's operands, and any "workspace"
    # Plans the same product with far less scratch memory, for when the GPU has no room.
    fallback: Callable[[], "Plan"] | None = field(default=None, compare=False)

    @property
    def kernel(self) -> str:
        """The lesson's folder name."""
        return self.compiled.name

    @property
    def config(self) -> dict[str, Constant]:
        """The lesson's constants, as `--set` takes them."""
        return self.compiled.constants | dict(self.settings)

    @property
    def source(self) -> Source:
        """The lesson with those constants."""
        return self.compiled.with_constants(self.settings)

    @property
    def precision(self) -> str | None:
        """What the kernel rounds fp32 inputs to. It may be None though "tf32" was allowed."""
        return self.compiled.lesson.precision

    @property
    def copies(self) -> tuple[str, ...]:
        """Which of "a", "b" and "out" pass through a copy."""
        copied = (self.given_name(x) for x in self.problem.operands if self.placed[x].copied)
        return tuple("out" if name == "d" else name for name in sorted(copied))

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call allocates besides its result: copies, planes and workspace."""
        return sum(placed.scratch_bytes for placed in self.placed.values())

    def given_name(self, name: str) -> str:
        """What the caller calls the kernel's operand `name`."""
        return partner(name) if self.swapped else name

    def __repr__(self) -> str:
        matters = self.precision or self.problem.precision not in (None, "ieee")
        precision = f", precision={self.precision!r}" if matters else ""
        return (
            f"Plan(kernel={self.kernel!r}, config={self.config}, copies={self.copies}, "
            f"scratch_bytes={self.scratch_bytes}{precision})"
        )
