"""Records what a function does to its tensors, as torch's dispatcher sees it.

The function is run on small stand-ins. Autograd then runs on its results, still under the recorder,
so the derivatives are torch's own formulas, or the function's if it brings any.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmladder.errors import ArgumentError
from gemmladder.fusion.expression import Expression
from gemmladder.fusion.function import Function
from gemmladder.fusion.recorder import Recorder, stand_in

_READS_A_VALUE = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy"}
_READS_A_VALUE |= {"__array__", "__contains__", "is_nonzero", "equal", "allclose"}
_READS_THE_SHAPE = {"shape", "size", "numel", "nelement", "ndim", "dim", "stride", "__len__"}
_READS_THE_SHAPE |= {"nbytes"}
_INDEXES = {"__getitem__", "__setitem__", "__iter__"}
_STEERS = {"detach", "detach_", "data", "register_hook", "grad_fn"}


def trace(fn: Callable[..., Any], operands: int) -> Function:
    """`fn(acc, *operands)` and its derivatives, or an `ArgumentError` that says what is wrong."""
    # A new thread is free of the caller's modes: autocast, no_grad, torch.compile's and the rest.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, _trace, fn, operands).result()


def differentiated(expression: Expression, operands: int) -> Function:
    """An expression that has come with no derivatives, such as a derivative itself."""
    return trace(lambda *xs: tuple(expression.in_torch(dict(enumerate(xs)), xs[0])), operands)


def _trace(fn: Callable[..., Any], operands: int) -> Function:
    inputs = [stand_in().requires_grad_() for _ in range(1 + operands)]
    recorder = Recorder(inputs)
    with recorder:
        copies = [x.clone() for x in inputs]  # which `fn` may change in place
        with _Guard(recorder) as guard:
            returned = fn(*copies)
        results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if not results or not all(isinstance(x, Tensor) for x in results):
            raise ArgumentError(f"fn must return a tensor or a tuple of them, not {returned!r}")
        steps = [recorder.term(x).step for x in results]
        try:
            slopes = tuple(map(recorder.slopes, results))
            if guard.steered and not all(map(recorder.has_slopes, results)):
                slopes = ()
        except (ArgumentError, RuntimeError):  # which matters only to a call that needs them
            slopes = ()
    single = isinstance(returned, Tensor)
    return Function(recorder.builder.expression(steps), slopes, single, guard.steered)


class _Guard(TorchFunctionMode):
    """Refuses what never reaches the dispatcher, and would be answered for the stand-ins."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.steered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # a property
        # Gradients are off inside an `autograd.Function`.
        self.steered |= name in _STEERS or not torch.is_grad_enabled()
        if name in _READS_A_VALUE:
            self._recorder.term(args[0])
            raise ArgumentError(
                f"fn branches on a tensor's value, or reads it ({name}), but it is traced once for "
                "all the elements: use torch.where"
            )
        if name in _READS_THE_SHAPE | _INDEXES and self._recorder.knows(args[0]):
            does = "indexes a tensor" if name in _INDEXES else f"reads a tensor's {name}"
            raise ArgumentError(
                f"fn {does}, which is not element-wise: do that before the call, or use "
                "torch.where for a mask"
            )
        return func(*args, **(kwargs or {}))
