"""Reads a checkpoint's quantised tensors into a model's parameters. This imports transformers.

transformers would read all of them at once, and hold them until it had converted them. So it is
shown just one tensor of each parameter, whose turn and device it decides, and the others are read
here when that turn comes.
"""

import contextlib
import ctypes
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from transformers import core_model_loading as conversions
from transformers.pytorch_utils import Conv1D

from gemmladder.errors import ArgumentError
from gemmladder.pytorch import quantized_layers
from gemmladder.pytorch.fp8_layers import Fp8Linear
from gemmladder.torch_state.modes import FLOATS
from gemmladder.weights.checkpoints import matrices
from gemmladder.weights.checkpoints.format import Format, Stored
from gemmladder.weights.fp8 import Fp8Weight
from gemmladder.weights.transposed import TRANSPOSED

HALVES = ("gate_proj", "up_proj")

_SKIPPED = "@read with another tensor@"
_ORDINARY = ("F16", "BF16", "F32", "F64")
_STATIC_SCALES = re.compile(r"\.(input_scale|activation_scale|[kqv]_scale|kv_scale)$")
_EXPERT = re.compile(r"\.(\d+)\.([^.]+)$")


@dataclass
class Source:
    """The layers of the checkpoint that make one parameter: itself, or each expert's bands."""

    layers: dict[str, dict[str, str]] = field(default_factory=dict)  # their keys, by suffix
    bands: Sequence[str] = ()  # the last word of such a layer's name, as in gate_proj and up_proj

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.layers.values() for key in keys.values()]

    def expected(self, batch: Sequence[int]) -> list[str]:
        """The layers that a parameter with these leading sizes needs, in order."""
        layers = [*self.layers]
        if self.bands:
            start = _EXPERT.sub("", layers[0])
            layers = [f"{start}.{i}.{it}" for i in range(*batch) for it in self.bands]
        if strays := self.layers.keys() - layers:
            raise ArgumentError(f"the model has no place for the checkpoint's {min(strays)}")
        return layers


class Loader:
    def __init__(self, model: Any, format: Format, files: Iterable[str], dtype: torch.dtype):
        self.model, self.format, self.dtype = model, format, dtype
        self.files: dict[str, str] = {}
        self.types: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        for file in files:
            with _opened(file) as shard:
                for key in shard.keys():  # noqa: SIM118
                    header = shard.get_slice(key)
                    self.files[key], self.types[key] = file, header.get_dtype()
                    bits = int(re.findall(r"\d+|$", self.types[key])[0] or 8)
                    self.sizes[key] = math.prod(header.get_shape()) * bits // 8
        self.sources: dict[str, Source] = defaultdict(Source)  # by the parameter's name
        self.unused: list[str] = []

    def plan(self, stock: list[Any]) -> list[Any]:
        """Find each quantised layer's parameter. Returns transformers' conversions, with ours."""
        self.renamings = [it for it in stock if isinstance(it, conversions.WeightRenaming)]
        self.converters = [it for it in stock if isinstance(it, conversions.WeightConverter)]
        self.state = self.model.state_dict()
        for layer, keys in self._quantized_layers().items():
            self._place(layer, keys)
        names = {key: _SKIPPED for source in self.sources.values() for key in source.keys}
        for key in self.files.keys() - names.keys():
            if self._is_unused(key):
                names[key] = _SKIPPED

        shown = {}
        for i, (name, source) in enumerate(self.sources.items()):
            key = name if name in source.keys else min(source.keys, key=self.sizes.__getitem__)
            names[key], shown[f"@{i}@"] = f"@{i}@", name
            if self.types.get(name) == "F8_E4M3":  # or else it would be widened on its way here
                module, attribute = self._owner(name)
                codes = self.state[name].to(torch.float8_e4m3fn)
                setattr(module, attribute, nn.Parameter(codes, requires_grad=False))
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        self.model._keys_to_ignore_on_load_unexpected = {*ignored, _SKIPPED}
        return [Hide(names), Load(self, shown), *stock]

    def _quantized_layers(self) -> dict[str, dict[str, str]]:
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(self.files, key=conversions.dot_natural_key):
            for suffix in filter(key.endswith, self.format.SUFFIXES):
                layers[key.removesuffix(suffix)][suffix] = key
        for layer, keys in layers.items():
            if f"{layer}.weight" in self.files:
                keys[".weight"] = f"{layer}.weight"
        for key, kind in self.types.items():  # on saving, transformers may rename only the codes
            if kind == "F8_E4M3" and key.removesuffix(".weight") not in layers:
                if (layer := str(self._parameter_of(key)[0]).removesuffix(".weight")) in layers:
                    layers[layer].setdefault(".weight", key)
        return layers

    def _parameter_of(self, key: str) -> tuple[str | None, str | None]:
        """Where transformers would put this tensor, and the pattern of any converter on the way."""
        name, pattern = conversions.rename_source_key(
            key, self.renamings, self.converters, self.model.base_model_prefix, self.state
        )
        return (name, pattern) if name in self.state else (key if key in self.state else None, None)

    def _renamed(self, layer: str) -> str:
        name: str = conversions.rename_source_key(f"{layer}.weight", self.renamings, [])[0]
        return name.removesuffix(".weight")

    def _place(self, layer: str, keys: dict[str, str]) -> None:
        name, pattern = self._parameter_of(f"{layer}.weight" if min(keys)[0] == "." else layer)
        bands: Sequence[str] = ()
        if name is None:
            name, layer, bands = self._experts_of(layer)
        elif pattern is not None:
            converter = next(it for it in self.converters if pattern in it.source_patterns)
            if not ((bands := bands_of(converter)) and _EXPERT.search(layer)):
                steps = ", ".join(type(it).__name__ for it in converter.operations)
                raise ArgumentError(
                    f"{layer} is quantised, but transformers makes {name} of it by {steps}, "
                    "which needs an ordinary weight"
                )
        if name is None:  # transformers reports it, unless the model is known to do without
            return
        self.sources[name].layers[layer], self.sources[name].bands = keys, bands
        if bands and f"{name}_bias" in self.state and f"{layer}.bias" in self.files:
            biases = self.sources[f"{name}_bias"]
            biases.layers[layer], biases.bands = {".bias": f"{layer}.bias"}, bands

    def _experts_of(self, layer: str) -> tuple[str | None, str, Sequence[str]]:
        """Quantisers store experts one by one, even if the model's own checkpoint does not.

        Returns the parameter, the layer with the model's word for its band, and all the bands.
        """
        if found := _EXPERT.search(layer):
            start, band = layer[: found.start()], self._renamed(layer).split(".")[-1]
            for last, bands in ((band, [band]), ("gate_up_proj", HALVES)):
                if band in bands and (name := self._parameter_of(f"{start}.{last}")[0]):
                    return name, f"{start}.{found[1]}.{band}", bands
        return None, layer, ()

    def _is_unused(self, key: str) -> bool:
        """For a tensor that is in no quantised layer. Bare codes must not pass for a weight."""
        if self.types[key] not in _ORDINARY and (name := self._parameter_of(key)[0]):
            if self.state[name].is_floating_point():
                raise ArgumentError(
                    f"the checkpoint's {key} is {self.types[key]}, but has no scales that are known"
                )
        if not (key.endswith(".bias") or _STATIC_SCALES.search(key)) or self._parameter_of(key)[0]:
            return False
        if not key.endswith(".bias"):
            self.unused.append(key)
            return True
        # AutoGPTQ gave every layer a bias.
        return f"{key[:-5]}.qweight" in self.files and not self._read([key], "cpu")[key].any()

    def bytes_per_element(self, name: str) -> float | None:
        if name not in self.sources:
            return None
        size = sum(self.sizes[key] for key in self.sources[name].keys)
        return size / int(self.state[name].numel())

    def load(self, name: str, shown: Tensor) -> nn.Parameter:
        """Give a parameter its value, on the device of the tensor that was `shown`."""
        (module, attribute), source = self._owner(name), self.sources[name]
        shape, alternate = [*self.state[name].shape], alternates(module, source.bands)
        if source.bands and name.endswith("_bias"):
            biases = self._biases(source, shape, shown.device)
            biases = (biases.mT if alternate else biases).reshape(shape).to(self.state[name].dtype)
            setattr(module, attribute, parameter := nn.Parameter(biases))
            return parameter
        if len(shape) not in (2, 3):
            raise ArgumentError(f"{source.keys[0]} belongs to a quantised matrix: {name} is none")
        if transposed := isinstance(module, Conv1D) or getattr(module, "is_transposed", False):
            shape[-2:] = shape[-1], shape[-2]
        are_codes = self.types.get(name) == "F8_E4M3"  # widened, if the model keeps it in fp32
        tensors = {name: shown.to(torch.float8_e4m3fn)} if are_codes else {}
        tensors |= self._read([key for key in source.keys if key not in tensors], shown.device)
        plain = [*self._matrices(source, tensors, shape)]
        try:
            plain = [*map(matrices.interleave, plain[::2], plain[1::2])] if alternate else plain
            weight = matrices.join(plain, shape, self._type_of(name))
            if transposed and len(shape) == 2 and isinstance(weight, Fp8Weight):
                raise ArgumentError(f"{type(module).__name__} takes no Fp8")
        except ArgumentError as fault:
            raise ArgumentError(f"{name} cannot be loaded: {fault}") from None

        if type(module) in (nn.Linear, Conv1D):
            is_fp8 = isinstance(weight, Fp8Weight)
            module.__class__ = Fp8Linear if is_fp8 else quantized_layers.FourBitLinear
            module.format, (module.out_features, module.in_features) = type(weight), shape
        else:
            weight = TRANSPOSED[type(weight)].around(weight) if transposed else weight
            quantized_layers.keep_quantized(module)
        setattr(module, attribute, parameter := nn.Parameter(weight, requires_grad=False))
        module._is_hf_initialized = True
        return parameter

    def _type_of(self, name: str) -> torch.dtype:
        """An ordinary weight's. Models keep some in fp32, and cast the input to the weight's."""
        kept = [*(self.model._keep_in_fp32_modules_strict or ())]
        if self.dtype == torch.float16:
            kept += self.model._keep_in_fp32_modules or ()
        is_kept = any(re.search(it.replace("*", ".*"), name) for it in kept)
        return torch.float32 if is_kept else self.state[name].dtype

    def _matrices(
        self, source: Source, tensors: dict[str, Tensor], shape: Sequence[int]
    ) -> Iterator[matrices.Matrix]:
        *batch, n, k = shape
        n //= len(source.bands) or 1
        for layer in source.expected(batch):
            keys = source.layers.get(layer, {})
            found = [{suffix: tensors.pop(key) for suffix, key in keys.items()}]
            if batch and not source.bands:  # each tensor holds all the experts
                for suffix, it in found[0].items():
                    if it.shape[:1] != (*batch,):
                        raise ArgumentError(
                            f"the checkpoint's {keys[suffix]} is {tuple(it.shape)}, "
                            f"but the model has {batch[0]} experts"
                        )
                found = [{suffix: it[i] for suffix, it in found[0].items()} for i in range(*batch)]
            for stored in found:
                yield self.format.read(Stored(layer, stored, self._renamed(layer)), n, k)
                if stored:
                    raise ArgumentError(f"the checkpoint has {keys[min(stored)]} beside its codes")

    def _biases(self, source: Source, shape: Sequence[int], device: torch.device) -> Tensor:
        """(experts, bands, outputs of each)"""
        tensors, (count, n), bands = self._read(source.keys, device), shape, len(source.bands)
        rows = [
            Stored(key, {"": tensors[key]} if key in tensors else {}).take(
                "", FLOATS, (n // bands,)
            )
            for key in (f"{layer}.bias" for layer in source.expected([count]))
        ]
        return torch.stack(rows).view(count, bands, -1)

    def _read(self, keys: Sequence[str], device: torch.device | str) -> dict[str, Tensor]:
        """Each shard is opened anew, so that the pages that were read leave the process."""
        tensors = {}
        for file in {self.files[key] for key in keys}:
            with _opened(file) as shard:
                for key in keys:
                    if self.files[key] == file:
                        tensors[key] = shard.get_tensor(key).to(device)
        return tensors

    def _owner(self, name: str) -> tuple[Any, str]:
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute


def alternates(experts: nn.Module, bands: Sequence[str]) -> bool:
    """Whether the model holds two bands with their rows in turn, as gpt-oss does."""
    return len(bands) == 2 and not getattr(experts, "is_concatenated", True)


def bands_of(converter: Any) -> list[str]:
    """The last words of the layers that it stacks, if that is all that it does."""
    steps = [(type(it).__name__, getattr(it, "dim", None)) for it in converter.operations]
    if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        return []
    return [re.findall(r"\w+", it)[-2] for it in converter.source_patterns]


@contextlib.contextmanager
def _opened(file: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, "pt") as shard:
            yield shard
    except (safetensors.SafetensorError, OSError) as fault:
        raise ArgumentError(f"{file} is missing, truncated or damaged ({fault})") from None


class Hide(conversions.WeightRenaming):  # type: ignore[misc]
    """Renames by a table. A pattern for each tensor would take minutes on a large mixture."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(_SKIPPED, _SKIPPED)
        self.names = names

    def rename_source_key(self, key: str) -> tuple[str, None]:
        return self.names.get(key, key), None


class Load(conversions.WeightConverter):  # type: ignore[misc]
    def __init__(self, loader: Loader, shown: dict[str, str]) -> None:
        super().__init__(_SKIPPED, _SKIPPED, [conversions.Chunk()])  # which `convert` never runs
        self.loader, self.shown = loader, shown

    def __deepcopy__(self, memo: dict[int, Any]) -> "Load":
        return Load(self.loader, self.shown)

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        mark = re.search(r"@\d+@", key)  # the model's own renamings may have added a prefix
        return (self.shown[mark[0]], _SKIPPED) if mark else (key, None)

    def convert(self, name: str, **_: Any) -> dict[str, Tensor]:
        ((shown,),) = self.materialize_tensors().values()
        weight = self.loader.load(name, shown)
        if weight.is_cpu:  # glibc would keep the freed copies, some 60% of the weights' size
            ctypes.CDLL(None).malloc_trim(0)
        return {name: weight}
