"""Every private name of torch that the library uses. A release may drop any of them.

Most are shortcuts, which only save host time: without one, the public way takes over. The others
are looked up by `need`, when the feature that needs them is used.
"""

import ctypes
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from gemmladder.errors import GemmladderError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PROBE = torch.empty(0, device="cpu")


def need(name: str, feature: str) -> Any:
    """The object with this dotted name, or an error that says what cannot work without it."""
    if (found := _find(name)) is None:
        raise _missing(name, feature)
    return found


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _missing(name: str, feature: str) -> GemmladderError:
    return GemmladderError(
        f"{feature} needs {name}, which torch {torch.__version__} does not have: "
        "upgrade gemmladder, or install a release of torch that its README names"
    )


def _shortcut(name: str, public: Callable[..., Any]) -> Callable[..., Any]:
    return _find(f"torch._C:{name}") or public


def _refuses_requires_grad() -> bool:
    """As torch does inside any transform of `torch.func`, and nowhere else."""
    try:
        _PROBE.requires_grad_(False)
    except RuntimeError:
        return True
    return False


allocate = _shortcut(
    "_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# No mode sees this being made, and torch.export does not see an alias.
unseen_empty = _shortcut(
    "_dynamo.guards._empty_strided_cpu", lambda *layout: _PROBE.as_subclass(torch.Tensor)
)
current_device = _shortcut("_cuda_getDevice", torch.cuda.current_device)
current_stream = _shortcut(
    "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
fp32_precision = _shortcut(
    "_get_fp32_precision_getter", lambda *names: torch.backends.cuda.matmul.fp32_precision
)
is_any_autocast_enabled = _shortcut(
    "_is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, ("cuda", "cpu")))
)
is_jit_tracing = _shortcut("_is_tracing", lambda: False)  # nothing can trace without it
are_func_transforms_active = _shortcut("_are_functorch_transforms_active", _refuses_requires_grad)
# Where a mode may be watching, a call takes the operator, which is slower but always right.
count_dispatch_modes = _shortcut("_len_torch_dispatch_stack", lambda: 1)
# A symbolic zero has no memory, so one that goes unrecognised is refused.
is_zero_tensor = _shortcut("TensorBase._is_zerotensor", lambda tensor: False)
sm_carve_out = _shortcut("_get_sm_carveout_experimental", lambda: None)  # SMs to leave free
# Without these two, a fused MLP sees none of its layers' calls, and runs unfused.
_count_function_modes = _shortcut("_len_torch_function_stack", lambda: 0)
_function_mode_at = _find("torch._C:_get_function_stack_at")
has_names = getattr(torch.Tensor, "has_names", callable)  # False at once: torch 2.13 has no names

# They stand for ordinary tensors while torch traces. A layer leaves any unknown type to torch.
_TRACED = "fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor"
TRACED_TYPES = tuple(filter(None, (_find(f"torch._subclasses.{name}") for name in _TRACED)))


def innermost_function_mode() -> object:
    count = _count_function_modes()
    return _function_mode_at(count - 1) if count and _function_mode_at else None


def without_subclasses() -> Any:
    """A context in which no subclass's `__torch_function__` is called. torch's manual names it."""
    return torch._C.DisableTorchFunctionSubclass()


def in_forward_mode() -> bool:
    try:
        return forward_ad._current_level >= 0
    except AttributeError:
        return forward_ad.unpack_dual(_PROBE).primal is not _PROBE


def called_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@called_when_traced
def is_exporting() -> bool:
    """Called, not traced, since torch 2.11 would trace it to True inside any torch.compile."""
    return torch.compiler.is_exporting()


@called_when_traced
def may_be_exporting_strictly() -> bool:
    """It tells that from another export, which compiles only such parts as `torch.cond`."""
    if not torch.compiler.is_exporting():
        return False
    return _find("torch._dynamo.symbolic_convert:tls.current_tx.export") is not False


def is_inside_compile() -> bool:
    """Whether torch.compile is at work, in any stage. In 2.11 `is_compiling` knows only one."""
    context = _find("torch._guards:CompileContext.try_get")  # without it, an operator stays whole
    return context is not None and context() is not None and not is_exporting()


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without its cost in each call and its import of the compiler."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    return function


@functools.cache
def tf32_guard() -> Callable[[], bool]:
    """Asks whether TF32 is barred here, which torch has no binding for.

    It bars TF32 inside `matrix_exp` and the derivatives of `torch.linalg`, which TF32 would spoil.
    """
    symbol = "_ZN2at11NoTF32Guard19should_disable_tf32Ev"
    try:
        return ctypes.PYFUNCTYPE(ctypes.c_bool)((symbol, ctypes.CDLL(torch._C.__file__)))
    except AttributeError:
        raise _missing("at::NoTF32Guard::should_disable_tf32", "TF32 under enable()") from None


def key_sharding_by_all_arguments(overload: Any, tensors: int) -> None:
    """DTensor caches a rule's answer, and would overlook the arguments that are not integers."""
    name = "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator.op_to_schema_info"
    need(name, "a product of DTensors")[overload].static_argnum = tensors


def wrapper_tensor(kind: type, *view: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of this subclass with no memory. `view` is its shape, strides and offset."""
    make = need("torch:Tensor._make_wrapper_subclass", "a quantised weight")
    return make(kind, *view, dtype=dtype, device=device)


def written_arguments(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments of this call that its operator's schema says are written to."""
    if (schema := getattr(overload, "_schema", None)) is None:
        raise _missing("OpOverload._schema", "a quantised weight")
    given = dict(zip((it.name for it in schema.arguments), args, strict=False), **kwargs)
    return [given.get(it.name) for it in schema.arguments if it.is_write]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs hooks of its own. If torch will not say, it may."""
    try:
        forward = module._forward_hooks or module._forward_pre_hooks
        return bool(forward or module._backward_hooks or module._backward_pre_hooks)
    except AttributeError:
        return True


def has_global_hooks() -> bool:
    """The same for the hooks that every module runs."""
    scope = torch.nn.modules.module
    try:
        forward = scope._global_forward_hooks or scope._global_forward_pre_hooks
        return bool(forward or scope._global_backward_hooks or scope._global_backward_pre_hooks)
    except AttributeError:
        return True


@functools.cache
def dispatch_mode() -> Callable[[Callable[..., Any]], Any]:
    """A context manager's class. Inside, `handler(operator, args, kwargs)` runs each operator."""
    base: Any = need("torch.utils._python_dispatch:TorchDispatchMode", "tracing an epilogue")

    class Mode(base):  # type: ignore[misc]
        def __init__(self, handler: Callable[..., Any]) -> None:
            super().__init__()
            self._handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # hiding it from the compiler would import the compiler

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = ()) -> Any:
            return self._handler(op, args, dict(kwargs or ()))

    return Mode


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """The operator as a function of simpler ones. The public table leaves many whole."""
    table = need("torch._decomp:decomposition_table", f"{operator} in fused_gemm")
    return table.get(operator)  # type: ignore[no-any-return]


def with_graph_of(wrap: Callable[..., Any], fn: Callable[[], Any]) -> Any:
    """torch.compile reads `fn` into a graph, and runs `wrap(graph)` in its place."""
    try:  # it could not read `need`
        from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
    except (AttributeError, ImportError):
        raise _missing("dynamo_bypassing_wrapper", "fused_gemm under torch.compile") from None
    return dynamo_bypassing_wrapper(wrap, fn)
