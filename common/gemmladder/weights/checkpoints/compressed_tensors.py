"""compressed-tensors, in int4 and FP8. One checkpoint may mix its schemes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.planning.quantization import Block
from gemmladder.weights.checkpoints.format import (
    SCALE_TYPES,
    Format,
    Stored,
    group_sizes,
    packed,
    unpacked,
    words_for,
)
from gemmladder.weights.checkpoints.matrices import Fp8, Int4, Scheme

_BLOCKS: dict[str, Block] = {"tensor": "tensor", "channel": "row", "block": (128, 128)}
_STRATEGIES = {block: strategy for strategy, block in _BLOCKS.items()}


class CompressedTensors(Format):
    METHOD = "compressed-tensors"
    SUFFIXES = (
        ".weight_packed", ".weight_scale", ".weight_shape", ".weight_zero_point", ".weight_g_idx",
    )  # fmt: skip

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.require("transform_config", None, {})
        self.require("format", None, "dense", within=config.get("sparsity_config") or {})
        self.groups = [*(config.get("config_groups") or {}).values()]
        if not self.groups or not all(isinstance(it, Mapping) for it in self.groups):
            raise ArgumentError("the compressed-tensors checkpoint has no config_groups to read")
        for group in self.groups:
            self._check(group if group.get("format") else {**group, "format": config.get("format")})

    def _check(self, group: Mapping[str, Any]) -> None:
        weights = group.get("weights") or {}
        kind = self.require("type", "int", "float", within=weights)
        self.require("num_bits", 4 if kind == "int" else 8, within=weights)
        if kind == "int":
            self.require("format", "pack-quantized", within=group)
            self.require("strategy", "group", "channel", within=weights)
            self.require("input_activations", None, within=group)
            return
        self.require("format", "float-quantized", "naive-quantized", within=group)
        self.require("symmetric", None, True, within=weights)
        if self.require("strategy", *_BLOCKS, within=weights) == "block":
            self.require("block_structure", [128, 128], "128x128", within=weights)

    def _schemes(self, *aliases: str) -> list[Mapping[str, Any]]:
        """Those that name the layer, or else those that may name its class."""

        def names(target: str) -> bool:
            if target[:3] == "re:":
                return any(re.match(target[3:], layer) for layer in aliases)
            return target in aliases

        named = [it for it in self.groups if any(map(names, it.get("targets", ())))]
        others = [it for it in self.groups if any(x[:1].isupper() for x in it.get("targets", ()))]
        return [it["weights"] for it in named or others or self.groups]

    def read(self, stored: Stored, n: int, k: int) -> Int4 | Fp8:
        schemes = self._schemes(*stored.names)
        blocks = [_BLOCKS[it["strategy"]] for it in schemes if it["type"] == "float"]
        if len(blocks) == len(schemes) or (blocks and ".weight" in stored):
            return stored.take_fp8(".weight_scale", n, k, blocks)

        schemes = [it for it in schemes if it["type"] == "int"]
        sizes = [it.get("group_size") if it["strategy"] == "group" else -1 for it in schemes]
        counts = group_sizes(sizes, k)
        codes = unpacked(stored.take(".weight_packed", [torch.int32], (n, words_for(k))), k)
        scales = stored.take(".weight_scale", SCALE_TYPES, *[(n, count) for count in counts])
        if (shape := stored.take(".weight_shape", _INTEGERS, (2,)).tolist()) != [n, k]:
            raise ArgumentError(
                f"the checkpoint's {stored.layer}.weight_shape holds {shape}, not {[n, k]}"
            )
        count, zeros = scales.shape[1], torch.full_like(scales, 8, dtype=torch.uint8)
        if ".weight_zero_point" in stored or not any(it.get("symmetric", True) for it in schemes):
            words = stored.take(".weight_zero_point", [torch.int32], (words_for(n), count))
            zeros = unpacked(words.T, n).T
        act_order = all(it.get("actorder") in (True, "group", "dynamic") for it in schemes)
        groups = stored.take_groups(".weight_g_idx", k, counts[count], count, act_order)
        return Int4(codes, scales, zeros, groups, counts[count])

    def write(self, layer: str, matrix: Int4 | Fp8) -> dict[str, Tensor]:
        if isinstance(matrix, Fp8):
            scales = matrix.scales.view(1) if matrix.block == "tensor" else matrix.scales
            return {".weight": matrix.codes, ".weight_scale": scales}
        tensors = [packed(matrix.codes), matrix.scales, torch.tensor(matrix.codes.shape)]
        if not self._schemes(layer)[0]["symmetric"]:
            tensors.append(packed(matrix.zeros.T).T)
        return dict(zip(self.SUFFIXES, tensors, strict=False))

    @classmethod
    def describe(cls, schemes: Mapping[str, Scheme], left: Sequence[str]) -> dict[str, Any] | None:
        # Its library no longer reads act-order.
        if any(it.type == "mxfp4" or it.act_order or 16 in it.zeros for it in schemes.values()):
            return None
        symmetric, layers = all(it.zeros == (8, 8) for it in schemes.values()), defaultdict(list)
        for name, it in schemes.items():
            layers[it.type, it.group].append(name)
        dense = {
            kind: [it for it in names if not _EXPERT.search(it)] for kind, names in layers.items()
        }
        commonest, groups = max(dense, key=lambda kind: len(dense[kind])), []
        for kind, names in layers.items():
            targets = ["Linear"] if kind == commonest else dense[kind]
            if kind != commonest:
                targets += sorted({_experts_pattern(it) for it in names if _EXPERT.search(it)})
            groups.append({"targets": targets, **_scheme(*kind, symmetric)})
        formats = {it["format"] for it in groups}
        return {
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": it for i, it in enumerate(groups)},
            "ignore": [*left, *[rf"re:{re.escape(it)}\." for it in left if it.endswith("experts")]],
        }


_INTEGERS = (torch.int32, torch.int64)
_EXPERT = re.compile(r"\.\w*experts\.\d+\.\w+$")


def _experts_pattern(layer: str) -> str:
    """For this projection in all of a layer's experts. A checkpoint may rename their parent."""
    *start, _, experts, _, band = map(re.escape, layer.split("."))
    return "re:" + r"\.".join((*start, r"\w+", experts, r"\d+", band)) + "$"


def _scheme(type: str, group: Any, symmetric: bool) -> dict[str, Any]:
    if type == "int4":
        by = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
        weights = {"type": "int", "num_bits": 4, "symmetric": symmetric, **by}
        return {"format": "pack-quantized", "weights": weights}
    e4m3 = {"type": "float", "num_bits": 8, "symmetric": True}
    weights = {**e4m3, "strategy": _STRATEGIES[group]}
    inputs = {**e4m3, "dynamic": True, "strategy": "token" if group == "row" else "tensor"}
    if group == (128, 128):
        weights["block_structure"] = [128, 128]
        inputs |= {"strategy": "group", "group_size": 128}
    return {"format": "float-quantized", "weights": weights, "input_activations": inputs}
