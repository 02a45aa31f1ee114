"""Run a layer of experts on gemmladder, check it against transformers' own, and time both.

It has the sizes of a layer of Qwen3-30B-A3B, with random weights: each token goes to 8 of 128
experts. It is run in two ways: with transformers' own code under `enable()`, and as the
implementation "gemmladder", which also fuses the gate and moves the tokens about more cheaply.
The stock layer uses "grouped_mm", as transformers does by default for all but a few tokens.
This needs transformers 5.
"""

import contextlib
import copy
import functools

import torch
from side_by_side import Comparison, difference
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import gemmladder

WIDTH, INNER, EXPERTS, CHOICES = 2048, 768, 128, 8
TOKENS = 4096
SKEW = 0.25  # how much the router prefers some experts to others


class TwoWays(Comparison):
    enabled = False

    def serving(self) -> contextlib.AbstractContextManager[None]:
        return gemmladder.enable() if self.enabled else super().serving()


def make_layer() -> nn.Module:
    config = Qwen3MoeConfig(
        hidden_size=WIDTH, moe_intermediate_size=INNER, num_experts=EXPERTS,
        num_experts_per_tok=CHOICES, experts_implementation="grouped_mm",
    )  # fmt: skip
    with torch.device("cuda"):
        layer: nn.Module = Qwen3MoeExperts(config).to(torch.bfloat16)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return layer


def make_inputs(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, and each one's experts and their weights, as a router would give them."""
    scores = torch.randn(tokens, EXPERTS, device="cuda")
    popularity = SKEW * torch.randn(EXPERTS, device="cuda")
    best, choices = (scores + popularity).topk(CHOICES)
    x = torch.randn(tokens, WIDTH, device="cuda", dtype=torch.bfloat16)
    return x, choices, best.softmax(1).to(x.dtype)


def compare(comparison: Comparison, stock: nn.Module, ours: nn.Module) -> None:
    x, choices, weights = make_inputs(TOKENS)
    grad, targets = torch.randn_like(x), torch.randint(WIDTH, (TOKENS,), device="cuda")

    def forward(layer: nn.Module) -> Tensor:
        result: Tensor = layer(x.to(next(layer.parameters()).dtype), choices, weights)
        return result

    def step(layer: nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(layer), (x, weights, *layer.parameters()), grad)

    limit = comparison.check_logits_and_gradients(stock, ours, forward, targets)
    x.requires_grad_(), weights.requires_grad_()
    with comparison.serving():
        mine = step(ours)[:2]
    comparison.record(
        "gradients of the inputs, ours against stock",
        difference([*mine], [*step(stock)[:2]]),
        limit,
    )
    comparison.time(
        f"forward and backward, {TOKENS} tokens", lambda: step(stock), lambda: step(ours)
    )
    with torch.no_grad():
        comparison.time(f"prefill, {TOKENS} tokens", lambda: forward(stock), lambda: forward(ours))
        for batch in (1, 32):
            inputs = make_inputs(batch)
            steps = [functools.partial(layer, *inputs) for layer in (stock, ours)]
            comparison.decode(f"graphed decode, batch {batch}", *steps, limit)


def main() -> None:
    comparison, stock = TwoWays(__doc__), make_layer()

    # A whole model takes this in from_pretrained(), or through set_experts_implementation().
    ours = copy.deepcopy(stock)
    ours.config._experts_implementation = "gemmladder"
    comparison.prefix = "experts: "
    compare(comparison, stock, ours)

    comparison.prefix, comparison.enabled = "experts, enable(): ", True
    compare(comparison, stock, stock)
    comparison.finish()


if __name__ == "__main__":
    main()
