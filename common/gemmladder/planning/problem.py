"""Checks the arguments of a call and reduces them to a `Problem`: sizes, types and strides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.lesson import ALL_TYPES, VECTOR_BYTES

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
MAX_EXTENT = 2**30
"""Bounds M, N, K and the count of 8x8 patches of the result, so that both fit a 32-bit index."""

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in memory, as (rows, columns, batch). A mode of extent 1 has stride 0."""

    dtype: str
    shape: Triple
    strides: Triple
    aligned: bool = True  # whether the first element lies on 16 bytes

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def vector(self) -> int:
        """The number of elements in 16 bytes."""
        return VECTOR_BYTES // self.itemsize

    @property
    def span_bytes(self) -> int:
        """From the start of the first element to the end of the last."""
        last = sum(
            (extent - 1) * step for extent, step in zip(self.shape, self.strides, strict=True)
        )
        return (last + 1) * self.itemsize if all(self.shape) else 0

    @property
    def distinct_bytes(self) -> int:
        """The bytes of its elements, with a broadcast one counted once."""
        modes = zip(self.shape, self.strides, strict=True)
        return self.itemsize * math.prod(extent for extent, step in modes if step)

    def transposed(self) -> "Matrix":
        (rows, columns, batch), (down, across, deep) = self.shape, self.strides
        return replace(self, shape=(columns, rows, batch), strides=(across, down, deep))


@dataclass(frozen=True)
class Problem:
    """D = act(alpha * A B^T + beta * C), with A (M, K, L), B (N, K, L), C and D (M, N, L)."""

    a: Matrix
    b: Matrix
    c: Matrix | None
    d: Matrix
    activation: str | None = None

    @property
    def mnkl(self) -> tuple[int, int, int, int]:
        m, n, batch = self.d.shape
        return m, n, self.a.shape[1], batch

    def transposed(self) -> "Problem":
        """The same product, as D^T = B A^T."""
        c = self.c and self.c.transposed()
        return replace(self, a=self.b, b=self.a, c=c, d=self.d.transposed())

    def folded(self) -> "Problem":
        """A batch that shares one B, as one tall product, where the strides allow it."""
        m, _, _, batch = self.mnkl
        tall = [matrix for matrix in (self.a, self.c, self.d) if matrix]
        stacked = m == 1 or all(x.strides[2] == m * x.strides[0] for x in tall)
        if batch <= 1 or self.b.strides[2] != 0 or not stacked or m * batch > MAX_EXTENT:
            return self

        def stack(x: Matrix) -> Matrix:
            pitch = x.strides[2 if m == 1 else 0]
            return replace(x, shape=(m * batch, x.shape[1], 1), strides=(pitch, x.strides[1], 0))

        b = replace(self.b, shape=(*self.b.shape[:2], 1))
        return replace(self, a=stack(self.a), b=b, c=self.c and stack(self.c), d=stack(self.d))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensors(required: Mapping[str, object], optional: Mapping[str, object]) -> None:
    """Refuse whatever is not a dense tensor."""
    for name, tensor in (*required.items(), *optional.items()):
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ArgumentError(f"{name} is sparse or nested; pass a dense tensor")


def check_options(activation: object, out_dtype: object = None) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ArgumentError(f"activation must be None or one of {ACTIVATIONS}, not {activation!r}")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise ArgumentError(f"out_dtype must be None or a torch.dtype, not {out_dtype!r}")


def check_memory(**tensors: Tensor | None) -> None:
    """Refuse a tensor whose address does not lead to its values."""
    for name, tensor in tensors.items():
        if tensor is None or tensor.numel() == 0:
            continue
        if not torch._C._has_storage(tensor) or tensor.data_ptr() == 0:
            raise ArgumentError(
                f"{name} has no memory of its own: it wraps another tensor, or its storage was "
                "freed; pass an ordinary tensor"
            )
        if name == "out" and tensor.is_neg():
            raise ArgumentError("out is a negated view; pass an ordinary tensor")


def linear_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The matrices `a` and `b` of a linear layer: `x` with its leading modes merged, and W^T."""
    check_tensors({"x": x, "weight": weight}, {"bias": bias})
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ArgumentError(
            f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}: "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    if bias is not None and not _broadcasts(tuple(bias.shape), (weight.shape[0],)):
        raise ArgumentError(
            f"bias is {tuple(bias.shape)} but must be ({weight.shape[0]},); "
            "gemm() takes other addends"
        )
    rows = x if x.ndim == 2 else x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
    return rows, weight.t()


def result_of(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None = None,
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and type, after checking all but the devices and the memory layout."""
    check_tensors({"a": a, "b": b}, {"c": c, "out": out})
    check_options(activation, out_dtype)
    dtype = _result_dtype(a, b, c, out_dtype if out is None else out.dtype)
    shape = _result_shape(a, b)
    if c is not None and not _broadcasts(tuple(c.shape), shape):
        raise ArgumentError(
            f"c is {tuple(c.shape)}, which does not broadcast to the result, {shape}"
        )
    if out is not None and tuple(out.shape) != shape:
        raise ArgumentError(
            f"out is {tuple(out.shape)} but the result is {shape}; out is not resized"
        )
    return shape, dtype


def describe(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Problem:
    """The problem that these arguments pose. The tensors may be on any device, "meta" included."""
    shape, dtype = result_of(a, b, c, activation, out_dtype, out)
    batch, m, n = (1, *shape)[-3:]
    k = a.shape[-1]
    if max(m, n, k, batch * math.ceil(m / 8) * math.ceil(n / 8)) > MAX_EXTENT:
        raise ArgumentError(
            f"a batch of {batch} of {m}x{n}x{k} is too large: M, N, K and "
            "batch * ceil(M / 8) * ceil(N / 8) may be at most 2^30, so split the product"
        )
    if out is None:
        out = torch.empty(shape, dtype=dtype, device="meta")
    d = _matrix(out, (m, n, batch))
    if _overlaps_itself(d):
        raise ArgumentError(
            f"out has strides {out.stride()}, so it may overlap itself; pass a contiguous tensor"
        )
    return Problem(
        a=_matrix(a, (m, k, batch)),
        b=_matrix(b, (k, n, batch)).transposed(),
        c=None if c is None else _matrix(c, (m, n, batch)),
        d=d,
        activation=activation,
    )


def common_gpu(**tensors: Tensor | None) -> int:
    """The index of the GPU that holds all of these tensors."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if any(device.type != "cuda" for device in devices.values()):
        remedy = (
            "move them with .cuda()"
            if torch.cuda.is_available()
            else "no CUDA GPU is visible, so check nvidia-smi and torch.version.cuda"
        )
        raise ArgumentError(f"gemmladder takes CUDA tensors only, but {_places(devices)}; {remedy}")
    check_one_device(**tensors)
    return devices["a"].index


def check_one_device(**tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        raise ArgumentError(
            f"the tensors must be on one device, but {_places(devices)}; move them with .to()"
        )


def _places(devices: Mapping[str, torch.device]) -> str:
    return ", ".join(f"{name} is on {device}" for name, device in devices.items())


def _result_dtype(
    a: Tensor, b: Tensor, c: Tensor | None, wanted: torch.dtype | None
) -> torch.dtype:
    if dtype_name(a.dtype) not in ALL_TYPES:
        raise ArgumentError(f"a is {a.dtype}; convert it to float16, bfloat16 or float32")
    if b.dtype != a.dtype:
        raise ArgumentError(f"a is {a.dtype} but b is {b.dtype}; convert one of them with .to()")
    for name, dtype in (("c", None if c is None else c.dtype), ("the result", wanted)):
        if dtype not in (None, a.dtype, torch.float32):
            raise ArgumentError(f"{name} must be float32 or the input type, {a.dtype}, not {dtype}")
    return wanted or a.dtype


def _result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    def refuse(reason: str) -> ArgumentError:
        return ArgumentError(f"a is {tuple(a.shape)} and b is {tuple(b.shape)}: {reason}")

    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        raise refuse("each must have 2 or 3 dimensions; reshape them, or use linear()")
    if a.shape[-1] != b.shape[-2]:
        raise refuse("a's columns must match b's rows; for a weight of (N, K), pass weight.T")
    batches = [x.shape[0] for x in (a, b) if x.ndim == 3]
    if len(batches) == 2 and batches[0] != batches[1] and 1 not in batches:
        raise refuse("the batch sizes must be equal, or one of them 1")
    batch = batches[1:] if len(batches) == 2 and batches[0] == 1 else batches[:1]
    return (*batch, a.shape[-2], b.shape[-1])


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have == want or have == 1 for have, want in pairs)


def _matrix(tensor: Tensor, shape: Triple) -> Matrix:
    steps = [
        0 if extent == 1 else step
        for extent, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    deep, down, across = (0, 0, 0, *steps)[-3:]
    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return Matrix(dtype_name(tensor.dtype), shape, (down, across, deep), aligned)


def _overlaps_itself(matrix: Matrix) -> bool:
    """False only if each mode steps over all of the smaller ones, as in any slice of a tensor."""
    reach = 0
    for step, extent in sorted(zip(matrix.strides, matrix.shape, strict=True)):
        if extent > 1 and step <= reach:
            return all(matrix.shape)
        reach += (extent - 1) * step
    return False
