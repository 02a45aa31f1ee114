"""A traced function: its results, and the derivatives of those."""

import functools
import json
from dataclasses import dataclass, field

from gemmladder.fusion.expression import Expression, Step


@dataclass(frozen=True, eq=False)
class Function:
    """A *slope* is the derivative of one result with respect to one input. It is a step too."""

    graph: Expression  # has the steps of the slopes as well as those of the results
    # By result and then by input, with None for zero. Empty if they could not be traced.
    slopes: tuple[tuple[int | None, ...], ...] = ()
    single: bool = False  # whether it returns a tensor, and not a tuple
    steered: bool = False  # whether its slopes are not simply the derivatives of its steps
    _selected: dict[tuple[int, ...], Expression] = field(default_factory=dict, repr=False)

    def select(self, steps: tuple[int, ...]) -> Expression:
        """What a kernel must compute for these steps."""
        if steps not in self._selected:
            self._selected[steps] = self.graph.select(steps)
        return self._selected[steps]

    @functools.cached_property
    def text(self) -> str:
        """As JSON, which is how the operator's schema carries it."""
        fields = [*self.graph, self.slopes, self.single, self.steered]
        return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Function:
    steps, results, constants, slopes, *flags = json.loads(text)
    steps = tuple(Step(operation, tuple(arguments)) for operation, arguments in steps)
    graph = Expression(steps, tuple(results), tuple(constants))
    return Function(graph, tuple(map(tuple, slopes)), *flags)
