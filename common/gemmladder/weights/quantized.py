"""A tensor that is stored as codes and scales, and shows only the numbers that they stand for.

| An operator that | Gets |
|---|---|
| reads it | the decoded matrix, in the model's floating type. `clone` and a cast are reads |
| views or detaches it | another of these, on the same codes and scales |
| moves it to a device | another of these, on copies |
| writes to it, or to a view | the decoded matrix, which is then encoded again, in place |

A format is a subclass that names its `PARTS` and defines `encode`, `decode`, `linear` and
`multiply_groups`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from gemmladder.errors import ArgumentError
from gemmladder.torch_state import modes, private, usage

_aten = torch.ops.aten
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_NO_MEMORY = 1 << 62  # no address has this bit


class View(NamedTuple):
    """What a tensor shows of the decoded, contiguous matrix."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)  # type: ignore[arg-type]

    def on(self, matrix: Tensor) -> Tensor:
        return matrix.view(-1).view(self.dtype).as_strided(self.shape, self.strides, self.offset)


class QuantizedWeight(Tensor):
    PARTS: ClassVar[tuple[str, ...]]  # the attributes that hold its tensors
    whole: tuple[tuple[int, ...], torch.dtype]  # the shape and type of all that they encode
    is_whole: bool  # whether it shows just that, and is no other view of it
    saved: Tensor | None = None  # see `storage`

    @classmethod
    def encode(cls, matrix: Tensor) -> tuple[Tensor, ...]:
        """The parts that come nearest to `matrix`."""
        raise NotImplementedError

    @classmethod
    def check_shape(cls, shape: Sequence[int], name: str = "the weight") -> None:
        """Refuse a matrix that `encode` cannot take."""

    def decode(self) -> Tensor:
        """All that the parts stand for, as a new contiguous tensor of any floating type."""
        raise NotImplementedError

    def linear(self, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        """A layer's product, on the format's own kernel."""
        raise NotImplementedError

    def grouped(
        self, x: Tensor, offsets: Tensor, activation: str | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """For a whole batch of weights: each group of rows times its own, with no autocast.

        With `activation`, the outputs' first half gates the second. With `tokens`, the rows are
        `x[tokens]`.
        """
        return self.multiply_groups(self.parts, *self.whole, x, offsets, activation, tokens)

    @classmethod
    def multiply_groups(
        cls, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype,
        x: Tensor, offsets: Tensor, activation: str | None, tokens: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """`grouped`, for the weight that these parts encode."""
        raise NotImplementedError

    # Making one

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Self:
        """A parameter. accelerate replaces one by calling its type, as it would `nn.Parameter`."""
        return nn.Parameter(cls.of(data), requires_grad)  # type: ignore[return-value]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        """`matrix` in this format. If it is so already, the result shares its parts."""
        if isinstance(matrix, cls) and matrix.is_whole:
            return cls.from_parts(matrix.parts, matrix.shape, matrix.dtype)
        if not matrix.is_floating_point() or matrix.itemsize < 2 or matrix.ndim < 2:
            raise ArgumentError(
                "a quantised weight takes a matrix of its true values, in 16 bits or more, "
                f"not {tuple(matrix.shape)} in {matrix.dtype}"
            )
        return cls.from_parts(cls.encode(matrix.detach().contiguous()), matrix.shape, matrix.dtype)

    @classmethod
    def from_parts(
        cls, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype,
        view: View | None = None,
    ) -> Self:  # fmt: skip
        """The matrix of this shape that `parts` encode, or a view of it. Nothing is checked."""
        *layout, shown = view or (shape, dtype)
        weight: Self = private.wrapper_tensor(cls, *layout, dtype=shown, device=parts[0].device)
        vars(weight).update(zip(cls.PARTS, parts, strict=True), whole=(tuple(shape), dtype))
        weight.is_whole = (weight.shape, shown) == weight.whole and weight.is_contiguous()
        return weight

    def converted(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """What `nn.Module.to` and its kin should make of it: `fn` moves it, but casts no part."""
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.device))

        def moved(part: Tensor) -> Tensor:
            bits = fn(part.view(kind := _BITS[part.itemsize]))  # `.half()` leaves integers alone
            return bits.view(part.dtype) if bits.dtype == kind else part.to(probe.device)

        return self.from_parts([moved(part) for part in self.parts], self.shape, probe.dtype)

    @property
    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.PARTS]

    # Operators

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under `inference_mode`, such operators as `to` and `reshape` arrive in one piece.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func is _aten.detach_.default:
            return args[0]
        if func.is_view:
            return args[0]._viewed(func, args[1:], kwargs)
        if func is _aten._to_copy.default and kwargs.get("dtype") in (None, args[0].dtype):
            if args[0].is_whole and args[0].saved is None:
                move = {name: kwargs[name] for name in kwargs.keys() & {"device", "non_blocking"}}
                return cls.from_parts([func(it, **move) for it in args[0].parts], *args[0].whole)
        if func is _aten.copy_.default and isinstance(args[0], QuantizedWeight):
            if args[0].is_whole or args[1].itemsize == 1:  # spares a rounding, or is refused
                args[0]._store(args[1].expand(args[0].shape))
                return args[0]
        return _on_decoded(func, args, kwargs)

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def wrap(view: Tensor) -> Tensor:
            if view.is_neg():
                raise ArgumentError(f"{func} needs memory that a quantised weight lacks: clone it")
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return self.from_parts(self.parts, *self.whole, View.of(view))

        matrix = torch.empty(self.whole[0], dtype=self.whole[1], device="meta")
        return _map(wrap, func(View.of(self).on(matrix), *args, **kwargs))

    def _store(self, matrix: Tensor) -> None:
        new = self.of(matrix.to(self.device))
        for part, value in zip(self.parts, new.parts, strict=True):
            part.copy_(value)
        torch.autograd.graph.increment_version(self.parts)  # a backward pass may have saved them

    # What torch does without an operator

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, matrix: Tensor) -> None:
        if self._is_cast_to(matrix):  # as peft casts every parameter. Rounding again would lose
            new = self.converted(lambda x: x.to(matrix.dtype) if x.is_floating_point() else x)
        else:
            new = self.of(matrix)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update(vars(new), saved=None)

    def _is_cast_to(self, matrix: Tensor) -> bool:
        plain = type(matrix) is Tensor and matrix.dtype in modes.FLOATS and not matrix.is_meta
        same = plain and self.is_whole and matrix.device == self.device
        return same and torch.equal(matrix, self.dequantize().to(matrix.dtype))

    def dequantize(self) -> Tensor:
        """An ordinary tensor with the same values."""
        return self.clone(memory_format=torch.contiguous_format)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Whoever asks for this means to read the memory, as kernels and `save_pretrained` do."""
        if self.saved is not None and self.is_whole and not isinstance(self, nn.Parameter):
            return self  # or else a whole checkpoint would be decoded on the GPU
        return self.clone(memory_format=memory_format)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def storage(self) -> Any:
        """That of a decoded copy. safetensors asks for this before it reads at `data_ptr`."""
        if self.saved is None:
            self.saved = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self.saved.copy_(self.detach()).untyped_storage()

    def data_ptr(self) -> int:
        """It tells weights apart, which accelerate needs, but never leads to the bare codes."""
        if self.saved is not None:
            return self.saved.data_ptr()
        return self.parts[0].data_ptr() | _NO_MEMORY

    def __repr__(self) -> str:  # type: ignore[override]
        traced = type(self.parts[0]) is not Tensor  # decoding it would add to the trace
        return f"{type(self).__name__}({self.shape if traced else self.dequantize()})"

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """For `deepcopy` too. `pickle` cannot read an FP8 tensor back, so it is given the bits."""
        parts = [(part.view(_BITS[part.itemsize]), part.dtype) for part in self.parts]
        trains = self.requires_grad if isinstance(self, nn.Parameter) else None
        return _unpickled, (type(self), parts, *self.whole, tuple(View.of(self)), trains)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = QuantizedWeight.__reduce_ex__(self, None)
        return rebuild(*copy.deepcopy(arguments, memo))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.PARTS), (self.whole, self.storage_offset(), self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, context: Any, shape: Any, strides: Any) -> Self:
        (whole, whole_type), offset, dtype = context
        ordered = [parts[name] for name in cls.PARTS]
        return cls.from_parts(ordered, whole, whole_type, View(shape, strides, offset, dtype))


def _on_decoded(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator on the true values, and encode whichever weights it wrote to."""
    written: list[Tensor] = []
    _map(written.append, private.written_arguments(func, args, kwargs))
    targets = [x for x in written if isinstance(x, QuantizedWeight)]
    # A collective writes later, and its schema does not say so.
    if func.namespace == "c10d" or (targets and torch.Tag.inplace_view in func.tags):
        raise ArgumentError(f"{func} cannot take a quantised weight: give it weight.dequantize()")

    if func.overloadpacket.__name__.endswith(("mm", "mv", "embedding")):
        usage.left_to_torch("quantised weight", f"decoded for {func.overloadpacket.__name__}")

    matrices: dict[int, Tensor] = {}  # views of one weight must see each other's writes
    originals: dict[int, Tensor] = {}

    def decoded(x: Tensor) -> Tensor:
        if not isinstance(x, QuantizedWeight):
            return x
        if (key := id(x.parts[0])) not in matrices:
            matrices[key] = x.decode().to(x.whole[1])
        view = matrices[key] if x.is_whole else View.of(x).on(matrices[key])
        originals[id(view)] = x
        return view

    inputs, options = _map(decoded, args), {k: _map(decoded, x) for k, x in kwargs.items()}
    result = func(*inputs, **options)
    for target in targets:
        target._store(matrices[id(target.parts[0])].view(target.whole[0]))
    return _map(lambda x: originals.get(id(x), x), result) if targets else result


def _map(fn: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(fn, it) for it in value)
    return fn(value) if isinstance(value, Tensor) else value


def _unpickled(
    kind: type[QuantizedWeight], parts: Sequence[tuple[Tensor, torch.dtype]], shape: Sequence[int],
    dtype: torch.dtype, view: tuple[Any, ...], trains: bool | None,
) -> Tensor:  # fmt: skip
    """Pickles name this function and each format's class."""
    weight = kind.from_parts([bits.view(it) for bits, it in parts], shape, dtype, View(*view))
    return weight if trains is None else nn.Parameter(weight, trains)


torch.serialization.add_safe_globals([_unpickled])
