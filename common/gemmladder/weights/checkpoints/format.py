"""What each format of checkpoint defines, and the steps that they share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from gemmladder.errors import ArgumentError
from gemmladder.planning.quantization import Block
from gemmladder.products import quantize
from gemmladder.weights.checkpoints.matrices import Fp8, Matrix, Scheme

SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e8m0fnu)


class Stored:
    """The tensors that a checkpoint has for one matrix, by what follows its layer's name."""

    def __init__(self, layer: str, tensors: dict[str, Tensor], in_model: str = "") -> None:
        """A config may use the layer's name `in_model`, where transformers gives it another."""
        self.layer, self.tensors, self.names = layer, tensors, (layer, in_model or layer)

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.tensors

    def take(self, suffix: str, types: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """Remove a tensor, which must have one of these types and shapes."""
        name, tensor = self.layer + suffix, self.tensors.pop(suffix, None)
        if tensor is None:
            raise ArgumentError(f"the checkpoint lacks {name}")
        if tensor.dtype not in types or tensor.shape not in shapes:
            raise ArgumentError(
                f"the checkpoint's {name} is {tuple(tensor.shape)} {tensor.dtype}, but must be "
                f"{' or '.join(map(str, dict.fromkeys(shapes)))} {' or '.join(map(str, types))}"
            )
        return tensor

    def take_groups(self, suffix: str, k: int, size: int, count: int, required: bool) -> Tensor:
        """Each input's group, which only act-order needs to store."""
        if not required and suffix not in self:
            return torch.arange(k) // (k if size == -1 else size)
        groups = self.take(suffix, (torch.int32, torch.int64), (k,)).long().cpu()
        if len(wrong := groups[(groups < 0) | (groups >= count)]):
            raise ArgumentError(
                f"the checkpoint's {self.layer}{suffix} holds {int(wrong[0])}, "
                f"but there are {count} groups"
            )
        return groups

    def take_fp8(self, suffix: str, n: int, k: int, blocks: Collection[Block]) -> Fp8:
        shapes = {quantize.scales_shape((n, k), block): block for block in blocks}
        flat: list[tuple[tuple[int, ...], Block]]  # no dict, since n may be 1
        flat = [((), "tensor"), ((1,), "tensor"), ((n,), "row")]
        shapes |= {shape: block for shape, block in flat if block in blocks}
        codes = self.take(".weight", [quantize.VALUES], (n, k))
        scales = self.take(suffix, SCALE_TYPES, *shapes)
        block = shapes[scales.shape]
        return Fp8(codes, scales.float().view(quantize.scales_shape((n, k), block)), block)


class Format:
    METHOD: ClassVar[str]  # its `quant_method`
    SUFFIXES: ClassVar[tuple[str, ...]]  # of the tensors that only a quantised layer has

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Refuses whatever in `config` could not be read rightly."""
        self.config = config

    def require(self, key: str, *allowed: object, within: Mapping[str, Any] | None = None) -> Any:
        value = (self.config if within is None else within).get(key)
        if (value := value.lower() if isinstance(value, str) else value) not in allowed:
            choices = " or ".join(repr(it) for it in allowed if it is not None) or "absent"
            raise ArgumentError(
                f"the {self.METHOD} checkpoint has {key}={value!r}, but it must be {choices}"
            )
        return value

    def read(self, stored: Stored, n: int, k: int) -> Matrix:
        raise NotImplementedError

    def write(self, layer: str, matrix: Any) -> dict[str, Tensor]:
        """The tensors that `read` takes."""
        raise NotImplementedError

    @classmethod
    def describe(cls, schemes: Mapping[str, Scheme], left: Sequence[str]) -> dict[str, Any] | None:
        """The config for these layers, with others `left` alone, if this format can hold them."""
        raise NotImplementedError


def group_sizes(sizes: Sequence[object], k: int) -> dict[int, int]:
    """By the count of groups that each makes of `k` inputs. The last group may be short."""
    found = {}
    for size in sizes:
        if not isinstance(size, int) or (size != -1 and (size <= 0 or size % 32)):
            raise ArgumentError(
                f"the checkpoint has group_size={size!r}, but it must be -1 or a multiple of 32"
            )
        found[1 if size == -1 else -(-k // size)] = size
    return found


def words_for(codes: int) -> int:
    return -(-codes // 8)


def unpacked(words: Tensor, count: int) -> Tensor:
    """The first `count` codes of each row, in uint8. A word's first is in its lowest four bits."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).view(len(words), -1)[:, :count]


def packed(codes: Tensor) -> Tensor:
    """Undoes `unpacked`, into int32."""
    pairs = functional.pad(codes, (0, -codes.shape[1] % 8)).reshape(-1, 2)
    return (pairs[:, 0] | pairs[:, 1] << 4).view(torch.int32).view(len(codes), -1)
