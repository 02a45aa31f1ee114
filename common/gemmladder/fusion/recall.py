"""Remembers what each function was traced to, so that a warm call does not trace again."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from gemmladder.errors import ArgumentError
from gemmladder.fusion.fingerprint import fingerprint
from gemmladder.fusion.function import Function
from gemmladder.fusion.tracing import trace

_MOST = 1024

_traced: dict[Hashable, Function] = {}
_lock = threading.Lock()


def function_of(fn: Callable[..., Any], numbers: Sequence[float | None]) -> Function:
    """`fn`, traced. `numbers` has each operand's value, or None where that is a tensor."""
    # A mask times a number has the default type, and is rounded to it.
    kinds = torch.get_default_dtype(), repr(numbers)
    before = fingerprint(fn)
    if function := _traced.get((before, kinds)):
        return function

    bound, count = with_numbers(fn, numbers), numbers.count(None)
    function = trace(bound, count)
    if (after := fingerprint(fn)) != before:  # it keeps a count of its calls, perhaps
        if trace(bound, count).text != function.text:
            raise ArgumentError(
                "fn changes what it computes from one call to the next, but it is traced and not "
                "called each time: pass what changes as an operand"
            )
        after = fingerprint(fn)
    if after is not None:
        with _lock:
            while len(_traced) >= _MOST:
                del _traced[next(iter(_traced))]  # the oldest
            _traced[after, kinds] = function
    return function


def with_numbers(fn: Callable[..., Any], numbers: Sequence[float | None]) -> Callable[..., Any]:
    """`fn` as a function of the product and the tensors alone."""

    def bound(acc: Any, *tensors: Any) -> Any:
        remaining = list(tensors)
        return fn(acc, *[remaining.pop(0) if x is None else x for x in numbers])

    return bound
