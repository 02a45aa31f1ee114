"""Records what a function does to its tensors, as torch's dispatcher sees it.

The function is run on small stand-ins. Autograd then runs on its results, still under the recorder,
so the derivatives are torch's own formulas, or the function's if it brings any.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmladder.errors import ArgumentError
from gemmladder.fusion import rules
from gemmladder.fusion.expression import INPUT, Builder, Expression
from gemmladder.fusion.function import Function
from gemmladder.fusion.rules import Term
from gemmladder.pytorch import private

_SHAPE = (2, 3)
_ROUNDED = {torch.bfloat16: "bfloat16", torch.float16: "float16"}

_READS_A_VALUE = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy"}
_READS_A_VALUE |= {"__array__", "__contains__", "is_nonzero", "equal", "allclose"}
_READS_THE_SHAPE = {"shape", "size", "numel", "nelement", "ndim", "dim", "stride", "__len__"}
_INDEXES = {"__getitem__", "__setitem__", "__iter__"}


def trace(fn: Callable[..., Any], operands: int) -> Function:
    """`fn(acc, *operands)` and its derivatives, or an `ArgumentError` that says what is wrong."""
    # A new thread is free of the caller's modes: autocast, no_grad, torch.compile's and the rest.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_trace, fn, operands).result()


def differentiated(expression: Expression, operands: int) -> Function:
    """An expression that has come with no derivatives, such as a derivative itself."""
    return trace(lambda *xs: tuple(expression.in_torch(dict(enumerate(xs)), xs[0])), operands)


def captured_error(x: Tensor) -> ArgumentError:
    return ArgumentError(
        f"fn uses a captured tensor, of shape {tuple(x.shape)}: pass it to fused_gemm as an "
        "operand, and take it as an argument of fn"
    )


def _trace(fn: Callable[..., Any], operands: int) -> Function:
    inputs = [_stand_in().requires_grad_() for _ in range(1 + operands)]
    recorder = _Recorder(inputs)
    with recorder:
        copies = [x.clone() for x in inputs]  # which `fn` may change in place
        with _Guard(recorder) as guard:
            returned = fn(*copies)
        results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if not results or not all(isinstance(x, Tensor) for x in results):
            raise ArgumentError(f"fn must return a tensor or a tuple of them, not {returned!r}")
        steps = [recorder.term(x).step for x in results]
        try:
            slopes = tuple(recorder.slopes(result, inputs) for result in results)
        except (ArgumentError, RuntimeError):  # which matters only to a call that needs them
            slopes = ()
    single = isinstance(returned, Tensor)
    return Function(recorder.builder.expression(steps), slopes, single, guard.steered)


def _stand_in() -> Tensor:
    return torch.ones(_SHAPE, dtype=torch.float32, device="cpu")


class _Recorder(private.DispatchMode):
    """Knows a tensor by its address, so that a change in place reaches its aliases too."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder = Builder()
        self._known: dict[int, tuple[Tensor, int]] = {}  # the tensor keeps its address in use
        self._seed = _stand_in()
        self._one: int | None = None  # the seed's step, once there is one
        for number, x in enumerate(inputs):
            self._known[x.data_ptr()] = x, self.builder.step(INPUT, number)

    def knows(self, x: object) -> bool:
        return type(x) is Tensor and x.layout is torch.strided and x.data_ptr() in self._known

    def term(self, x: Any) -> Any:
        """What stands for an argument in a rule."""
        if not isinstance(x, Tensor):
            return x
        if not self.knows(x):
            raise captured_error(x)
        return Term(self.builder, self._known[x.data_ptr()][1])

    def slopes(self, result: Tensor, inputs: Sequence[Tensor]) -> tuple[int | None, ...]:
        if not result.requires_grad:
            return (None,) * len(inputs)
        self._one = self.builder.constant(1.0)
        self._known[self._seed.data_ptr()] = self._seed, self._one
        found = torch.autograd.grad(
            result.float(), inputs, self._seed, retain_graph=True, allow_unused=True
        )
        return tuple(x if x is None else self.term(x).step for x in found)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        name = operator.overloadpacket.__name__
        if name == "lift_fresh" and args[0].numel() == 1:  # as from torch.tensor(0.5)
            return self._record(args[0].cpu(), args[0].item())

        terms = [self.term(x) for x in args]
        named = {key: self.term(x) for key, x in kwargs.items()}
        name = name.removesuffix("_")  # in place
        if name.startswith("bitwise_") and args[0].dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        if name == "expand" and args[0].shape in ((), _SHAPE) and tuple(args[1]) == _SHAPE:
            return operator(*args, **kwargs)  # the same address, and so the same value
        if name not in rules.RULES or "out" in kwargs:
            return self._decompose(operator, name, args, kwargs)
        value = rules.RULES[name](*terms, **named)
        if name == "mul" and self._one is not None:  # so that equal slopes are the same step
            others = [x for x in terms if x != Term(self.builder, self._one)]
            value = others[0] if len(others) == 1 else value
        result = operator(*args, **kwargs)
        source = args[1] if name == "copy" else args[0] if name == "_to_copy" else None
        if source is not None and source.is_floating_point() and _is_integer(result):
            _refuse(result)
        return self._record(result, value)

    def _record(self, result: Tensor, value: rules.Operand) -> Tensor:
        """Every value is held as fp32, so one of a narrower type is rounded to it."""
        if not isinstance(value, Term):
            number = int(value) if _is_integer(result) and math.isfinite(value) else value
            value = Term(self.builder, self.builder.constant(number))
        elif result.dtype not in (torch.float32, torch.bool, torch.int64, *_ROUNDED):
            _refuse(result)
        if result.dtype in _ROUNDED:
            value = rules.apply(_ROUNDED[result.dtype], value)
        if result.dtype == torch.bool and not self.builder.is_comparison(value.step):
            value = rules.apply("ne", value, 0)
        self._known[result.data_ptr()] = result, value.step
        return result

    def _decompose(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            with self:
                result = NotImplemented if "out" in kwargs else operator.decompose(*args, **kwargs)
                if result is NotImplemented and operator in private.decompositions:
                    result = private.decompositions[operator](*args, **kwargs)
            if result is NotImplemented:
                raise _UnsupportedError
            return result
        except _UnsupportedError:  # name the operator that fn called, and not a part of it
            raise _UnsupportedError(_why_not(operator, name)) from None


class _UnsupportedError(ArgumentError):
    pass


def _why_not(operator: Any, name: str) -> str:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return f"fn calls {name}, but random numbers cannot be fused: pass them as an operand"
    if torch.Tag.pointwise in operator.tags:
        return (
            f"fn calls {name}, which fused_gemm does not support: write it with other "
            "element-wise operations, or apply it to the result"
        )
    return (
        f"fn calls {name}, which is not element-wise: apply it to an operand before the call, or "
        "to the result after it"
    )


def _is_integer(x: Tensor) -> bool:
    return not x.is_floating_point() and x.dtype != torch.bool


def _refuse(result: Tensor) -> NoReturn:
    raise ArgumentError(
        f"fn makes a tensor of {result.dtype}, but a kernel computes in fp32: leave the cast out, "
        "and use trunc() or round() for whole numbers"
    )


class _Guard(TorchFunctionMode):
    """Refuses what never reaches the dispatcher, and would be answered for the stand-ins."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.steered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # a property
        # Gradients are off inside an `autograd.Function`.
        self.steered |= name in ("detach", "detach_", "data") or not torch.is_grad_enabled()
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
