"""Under `enable()`, torch's own kernel is a contender in `tune()`, and keeps the calls it wins.

All of it happens while a kind of call is prepared, so a warm call that we serve pays nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from gemmladder.errors import GemmladderError
from gemmladder.products import launching
from gemmladder.products.record import Product, Substitute
from gemmladder.runtime import dispatch, tuning, winners

TORCH_WON = "it won in tune()"


class Undecided(Exception):
    """A race is due. Only `enable()`, which catches this, has torch's kernel to enter in it."""

    def race(self, *rival: Any) -> None:
        """Takes the fields of a `tuning.Rival`."""
        problem, device, given = self.args
        tuning.measure(problem, device, given, tuning.Rival(*rival))


def contested(product: Product) -> Product:
    """A copy of the record for torch's operators to launch, with warm calls of its own."""

    def substitute(options: Any, results: Sequence[Tensor], *tensors: Any) -> Substitute | None:
        # torch's kernels are not batch invariant.
        if (dispatch.tuning or winners.exist()) and not getattr(options, "batch_invariant", False):
            problem = product.describe(options, results, *tensors)
            device = launching.device_of(**product.named(tensors))
            if tuning.is_due(problem, device, with_torch=True):
                given = launching.operands_of(product, problem, tensors, results)
                raise Undecided(problem, device, given)
            if (entry := winners.find(problem, device)) and entry.torch_wins:
                return _refuse
        return product.substitute(options, results, *tensors) if product.substitute else None

    return replace(product, substitute=substitute)


def _refuse(*call: object) -> NoReturn:
    raise GemmladderError(TORCH_WON)
