"""Times a layer of experts in FP8 and in 4 bits against our own in bf16. Needs a Hopper GPU.

    python benchmarks/quantized_experts.py [--json FILE]

It needs `pip install transformers`. Each token goes to experts at random. "products" are the
layer's two, with FP8's rounding of their inputs; "kernels" leave that out; "layer" is all of it.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import tooling
import torch
from torch import Tensor, nn

import gemmladder
from gemmladder.course.bench.report import Report, Row
from gemmladder.harness import options, precompile, reference, timing, trial
from gemmladder.harness.products.grouped import GroupedCase
from gemmladder.harness.products.grouped_four_bit import GroupedFourBitCase
from gemmladder.harness.products.grouped_fp8 import GroupedFp8Case
from gemmladder.products import grouped, grouped_quantized, launching
from gemmladder.pytorch import dispatching, quantized_experts
from gemmladder.weights import four_bit, fp8
from gemmladder.weights.quantized import QuantizedWeight

METHOD = timing.Method(rounds=7, burst_ms=6.0)
TOKENS = (1, 4, 16, 64, 4096)
WEIGHTS = ("gate_up_proj", "down_proj")


class Model(NamedTuple):
    experts: int
    choices: int
    hidden: int
    inner: int
    is_gpt_oss: bool = False  # whose bias and clamp keep the gate out of the first product

    @property
    def group(self) -> int:
        return 64 if self.hidden % 128 else 128

    @property
    def formats(self) -> dict[str, type[QuantizedWeight]]:
        return {
            "fp8 row": fp8.Fp8ByRow,
            "fp8 block": fp8.Fp8ByBlock,
            "int4": four_bit.int4_format(self.group),
            "mxfp4": four_bit.Mxfp4Weight,
        }


MODELS = {"Qwen3-30B-A3B": Model(128, 8, 2048, 768), "gpt-oss-20b": Model(32, 4, 2880, 2880, True)}


class Call(NamedTuple):
    """A layer's inputs, and those of its products."""

    x: Tensor
    choices: Tensor
    weights: Tensor
    offsets: Tensor
    rows: tuple[Tensor, Tensor]
    rounded: list[tuple[Tensor, Tensor]]  # those rows in FP8, and their scales


Entrant = Callable[[Call], Sequence[Tensor]]


@torch.no_grad()
def main(json_path: options.JsonOption = tooling.RESULTS / "quantized_experts.json") -> None:
    """Check and time each format, at each count of tokens."""
    report = Report(json_path, method=asdict(METHOD))
    every = (case for model in MODELS.values() for case in cases_of(model))
    precompile.precompile([(case, None) for case in every], trial.current_gpu())
    for name, model in MODELS.items():
        for row in measure(model, layers_of(model)):
            times = (f"{kind} {us}" for kind, us in row["us"].items())
            print(f"{name}, {row['tokens']} tokens:", *times, sep="\n  ", flush=True)
            report.add({"model": name, **row})


def cases_of(it: Model) -> Iterator[GroupedCase]:
    first = 2 * it.inner, it.hidden, "rows" if it.is_gpt_oss else "gated"
    for n, k, form in (first, (it.hidden, it.inner, "rows")):
        for tokens in TOKENS:
            sizes: Any = {"m": tokens * it.choices, "n": n, "k": k, "groups": it.experts}
            yield GroupedCase(**sizes, form=form, layout="rr" if it.is_gpt_oss else "rc")
            yield (in_fp8 := GroupedFp8Case(**sizes, form=form))
            yield replace(in_fp8, scales="block")
            yield GroupedFourBitCase(**sizes, form=form, group=it.group)
            yield GroupedFourBitCase(**sizes, form=form, group=32, mxfp4=True)


def layers_of(it: Model, device: str = "cuda") -> dict[str, nn.Module]:
    """transformers' own module, in each format."""
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    kind, config = (
        (gpt_oss.GptOssExperts, gpt_oss.GptOssConfig(intermediate_size=it.inner))
        if it.is_gpt_oss
        else (qwen.Qwen3MoeExperts, qwen.Qwen3MoeConfig(moe_intermediate_size=it.inner))
    )
    config.update({"hidden_size": it.hidden, "num_local_experts": it.experts})
    config._experts_implementation = "gemmladder"
    with torch.device(device):
        layers = {"bf16": kind(config).bfloat16().requires_grad_(False)}
    for weight in layers["bf16"].parameters():
        weight.normal_(std=it.hidden**-0.5)
    for name, format in it.formats.items():
        layers[name] = layer = copy.deepcopy(layers["bf16"])
        for projection in WEIGHTS:
            held = quantized_experts.format_for(layer, format)
            weight = quantized_experts.rounded(getattr(layer, projection), held)
            setattr(layer, projection, nn.Parameter(weight, requires_grad=False))
    return layers


def calls_of(it: Model, tokens: int, like: Tensor) -> list[Call]:
    """A lone token's experts come round in turn, or the next call would find some in L2."""
    x, device = like.new_empty(tokens, it.hidden).normal_(), like.device
    inner = like.new_empty(tokens * it.choices, it.inner).normal_()
    scores = torch.rand(16 if tokens <= 64 else 2, tokens, it.experts, device=device)
    drawn = scores.topk(it.choices).indices
    if tokens == 1:
        drawn = torch.randperm(it.experts, device=device).view(-1, 1, it.choices)

    def call(choices: Tensor) -> Call:
        routes = dispatching.route(choices, it.experts)
        rows = x[routes.tokens], inner
        rounded = [gemmladder.quantize(a, "row") for a in rows]
        return Call(x, choices, x.new_full(choices.shape, 0.25), routes.offsets, rows, rounded)

    return [call(choices) for choices in drawn]


def entrants_of(layer: Any) -> dict[str, Entrant]:
    weights = [getattr(layer, name) for name in WEIGHTS]
    activations = None if layer.has_bias else "silu", None

    def product(call: Call, i: int) -> Tensor:
        x, weight, activation = call.rows[i], weights[i], activations[i]
        if isinstance(weight, QuantizedWeight):
            return weight.grouped(x, call.offsets, activation)
        b = weight if layer.is_transposed else weight.mT
        if activation:
            return grouped.grouped_gate(x, b, call.offsets, activation)
        return grouped.grouped_gemm(x, b, call.offsets)

    entrants: dict[str, Entrant] = {
        "products": lambda call: [product(call, 0), product(call, 1)],
        "layer": lambda call: [layer(call.x, call.choices, call.weights)],
    }
    if not (block := getattr(getattr(weights[0], "stored", weights[0]), "block", None)):
        return entrants

    def kernel(call: Call, i: int) -> Tensor:
        (a, scale_a), (b, scale_b) = call.rounded[i], weights[i].parts
        asked = grouped_quantized.Rounded(block, activations[i], torch.bfloat16)
        tensors = a, b, scale_a, scale_b, call.offsets
        return launching.launch(grouped_quantized.ROUNDED, asked, tensors)[0]

    def products(call: Call) -> list[Tensor]:
        """With many rows, the layer rounds the tokens, and spreads the codes in their place."""
        if call.rows[0].nbytes < grouped_quantized.MANY_BYTES:
            return [product(call, 0), product(call, 1)]
        gemmladder.quantize(call.x, "row")
        return [kernel(call, 0), product(call, 1)]

    return entrants | {"products": products, "kernels": lambda it: [kernel(it, 0), kernel(it, 1)]}


def check(name: str, layer: nn.Module, twin: nn.Module, calls: Sequence[Call]) -> None:
    """Against `twin`, a layer in bf16 that is given the same values. FP8 rounds its inputs too."""
    twin.load_state_dict(layer.state_dict())
    right, limit = entrants_of(twin), 0.08 if "fp8" in name else 0.01
    for kind, entrant in entrants_of(layer).items():
        for call in calls:
            expected = right.get(kind, right["products"])(call)
            for ours, other in zip(entrant(call), expected, strict=True):
                if not (gap := (ours - other).float().norm() / other.float().norm()) < limit:
                    raise reference.WrongResult(
                        f"the {kind} in {name}, at {len(call.x)} tokens, is {gap:.1%} from bf16's"
                    )


def measure(model: Model, layers: dict[str, nn.Module]) -> Iterator[Row]:
    def size(layer: nn.Module) -> int:
        weights = (getattr(layer, name) for name in WEIGHTS)
        return sum(part.nbytes for it in weights for part in getattr(it, "parts", [it]))

    twin = copy.deepcopy(layers["bf16"])
    calls = {tokens: calls_of(model, tokens, twin.get_parameter(WEIGHTS[0])) for tokens in TOKENS}
    for name in model.formats:
        check(name, layers[name], twin, [it[0] for it in calls.values()])
    entrants = {name: entrants_of(layer) for name, layer in layers.items()}
    trial.prepare_gpu(seconds=1)
    for tokens, sets in calls.items():
        race = functools.partial(_race, entrants, sets)
        us = race("products", "kernels") | race("layer")
        yield {"tokens": tokens, "bytes": {name: size(it) for name, it in layers.items()}, "us": us}


def _race(entrants: dict[str, dict[str, Entrant]], sets: Any, *kinds: str) -> Row:
    """Each kind's microseconds, by format."""
    field: Any = {
        (kind, name): its[kind] for name, its in entrants.items() for kind in kinds if kind in its
    }
    us: Any = timing.race(field, sets, METHOD)
    return {kind: {name: round(us[it, name], 2) for it, name in us if it == kind} for kind in kinds}


if __name__ == "__main__":
    tooling.run(main)
