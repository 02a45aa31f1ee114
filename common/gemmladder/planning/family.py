"""A family is all that the planner knows about one production kernel. Each has a file."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from gemmladder import catalog
from gemmladder.catalog import Constants, Source
from gemmladder.planning import cost
from gemmladder.planning.device import Device
from gemmladder.planning.problem import Problem


class Choice(NamedTuple):
    """One way to run a product."""

    lesson: str
    tile: Constants  # compiled in, so each is a kernel
    settings: Constants  # run-time constants, which cost no compile
    microseconds: float = 0.0  # its estimated time; the lowest wins
    work: cost.Amounts | None = None  # what the estimate was made from, if its rates are fitted
    transposed: bool = False  # whether the kernel is given D^T = B A^T
    # Whether it gives an element the same bits at every M and L, and the same as every other choice
    # that says so for this type and GPU. Adding the terms in the order of K is the usual way.
    batch_invariant: bool = False

    @property
    def source(self) -> Source:
        return catalog.source(self.lesson).with_constants({**self.tile, **self.settings})

    @property
    def label(self) -> str:
        """What tells it from the other choices, on any chip. Those differ in the SMs it can use."""
        constants = {**self.tile, **self.settings}
        named = (f"{name}={value}" for name, value in constants.items() if name != "SMS")
        return " ".join([self.lesson, *named, *["transposed"] * self.transposed])

    def __hash__(self) -> int:
        return hash((self.lesson, *self.tile.values(), *self.settings.values(), self.transposed))


class Family(Protocol):
    """What a module in families/ defines. One for another product than "dense" adds `PRODUCT`."""

    LESSON: str
    TILES: tuple[Constants, ...]  # every kernel that it may ask for: the tests sweep each

    def serves(self, problem: Problem, device: Device, asked_for: bool) -> bool:
        """Whether it takes part. `asked_for` says that the caller has named its lesson."""

    def choices(self, problem: Problem, device: Device) -> Iterator[Choice]:
        """The configurations that are worth pricing."""


def is_half_on_hopper(problem: Problem, device: Device) -> bool:
    return device.is_hopper and problem.a.itemsize == 2 and 0 not in problem.mnkl


def serves_all_but_decoding(problem: Problem, device: Device, asked_for: bool) -> bool:
    """For a few rows by a deep weight, only lesson 14 is worth pricing on Hopper."""
    m, _, k, batch = problem.mnkl
    decoding = m <= 32 and batch == 1 and k >= 512 and problem.fewest_slices == 1
    return is_half_on_hopper(problem, device) and (asked_for or not decoding)
