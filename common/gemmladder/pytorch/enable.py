"""`enable()` and `disable()`: these kernels in the place of torch's own.

A model's products all end in a few operators, such as `aten::mm`. Replacing their CUDA kernels
reaches every one, whichever module or compiler it came from. Autograd, autocast and DTensor sit
above that level, so they stay torch's.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmladder.products.arguments import check_flag
from gemmladder.pytorch import aten, aten_grouped, aten_scaled, rivalry
from gemmladder.torch_state import modes, private, usage

BACKEND = "CUDA"
_OPERATORS = aten.OPERATORS | aten_scaled.OPERATORS | aten_grouped.OPERATORS


class _Switch:
    """The process's one setting."""

    def __init__(self) -> None:
        self.library: torch.library.Library | None = None  # torch's kernels return when it goes
        self._lock = threading.Lock()

    def set(self, on: bool, batch_invariant: bool = False) -> "_Restorer":
        with self._lock:
            before = _Restorer(self.library is not None, modes.batch_invariant)
            modes.batch_invariant = batch_invariant
            if (on, batch_invariant) != (before.on, before.batch_invariant):
                with _beneath_torchs_overrides():
                    self.library = None
                    if on:
                        self.library = _replace_kernels()
            return before


@dataclass(frozen=True)
class _Restorer:
    """A context manager that ends by putting back the setting that it holds."""

    on: bool
    batch_invariant: bool

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch.set(self.on, self.batch_invariant)


_switch = _Switch()


def enable(*, batch_invariant: bool = False) -> _Restorer:
    """Run torch's own CUDA matrix products on these kernels, in every thread, from now on.

    In a `with` statement, it restores what it found at the end of the block.

    Args:
        batch_invariant: makes a row's bits independent of the other rows and of their count.
    """
    check_flag("batch_invariant", batch_invariant)
    return _switch.set(True, batch_invariant)


def disable() -> _Restorer:
    """Give torch its own kernels back. This too can head a `with` statement."""
    return _switch.set(False)


def _beneath_torchs_overrides() -> contextlib.AbstractContextManager[object]:
    """From 2.13, torch lays Python kernels of its own over some operators, such as `bmm`.

    It takes them off and puts them back when its user asks. Each holds on to the kernel below it,
    as ours do, so ours must come and go underneath, where what they hold never changes.
    """
    if overrides := getattr(torch.backends, "python_native", None):
        return overrides.operations_disabled(*_OPERATORS)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    if not torch.backends.cuda.is_built():  # there are none
        return library
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload, ours in _OPERATORS.items():
            if hasattr(torch.ops.aten, overload.partition(".")[0]):  # some are private
                kernel = _kernel(overload, ours)
                library.impl(overload, kernel, BACKEND, allow_override=True)
        if modes.batch_invariant:
            kernels = {key: _linear(key) for key in (BACKEND, f"Autograd{BACKEND}")}
            for key, kernel in kernels.items():
                library.impl("linear", kernel, key, with_keyset=True)
    return library


def _linear(key: str) -> Callable[..., Any]:
    """torch adds the bias in the product only if the input is contiguous, and else rounds twice.

    A slice such as `h[:, -1:]` is contiguous in a batch of one alone, so its bits would vary.
    """
    stock = torch.library.get_kernel("aten::linear", key)

    def kernel(keys: torch.DispatchKeySet, x: Tensor, weight: Tensor, bias: Any = None) -> Any:
        if bias is not None and x.ndim != 2 and x.layout is torch.strided:
            x = x.contiguous()
        return stock.call_boxed(keys, x, weight, bias)

    return private.hidden_from_compiler(kernel)


def _kernel(overload: str, ours: Callable[..., Tensor]) -> Callable[..., Any]:
    name, stock = overload.partition(".")[0], torch.library.get_kernel(f"aten::{overload}", BACKEND)
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, BACKEND))  # no other is left by now

    def kernel(invariant: bool, *args: Any, **kwargs: Any) -> Any:
        if reason := aten.OTHER_TYPES.get(args[0].dtype):
            usage.left_to_torch(name, reason)
            return stock.call_boxed(keys, *args, **kwargs)
        try:
            result = ours(invariant, *args, **kwargs)
        except rivalry.Undecided as undecided:
            undecided.race(functools.partial(stock.call_boxed, keys), args, kwargs)
            return kernel(invariant, *args, **kwargs)
        except aten.REFUSALS as refusal:
            usage.left_to_torch(name, aten.reason_of(refusal))
        else:
            usage.counts.served[name] += 1
            return result
        return stock.call_boxed(keys, *args, **kwargs)

    first = aten.replayed(kernel, name) if overload in aten.REPLAYED else kernel
    first = private.hidden_from_compiler(first)  # which would trace it after a graph break
    return functools.partial(first, modes.batch_invariant)
