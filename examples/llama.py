"""Convert a Llama-shaped model, check it against stock PyTorch, and time both.

The layers have the sizes of Llama 3 8B and random weights, so nothing is downloaded.
With --fp8 it is converted by `to_fp8`, and stock stays in bf16. Needs `pip install transformers`.
"""

import argparse
import copy
import functools

import torch
from side_by_side import Comparison, difference
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, StaticCache

import gemmladder

CONFIG = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_hidden_layers=4,
    vocab_size=32000,
)
TOKENS = 2048  # in a prefill, and in a training step
CONTEXT = 128  # the tokens that a decoding step attends to, its own included
RECIPES = {"row": "row", "block": (128, 128), "tensor": "tensor"}
FP8_LAYER_LIMIT = 0.005  # against the same roundings in torch: about one step of bf16
FP8_LOGITS_LIMIT = 0.4  # against bf16: each layer is off by 4%, which random weights amplify


def random_tokens(batch: int, length: int) -> Tensor:
    return torch.randint(CONFIG.vocab_size, (batch, length), device="cuda")


class Decoder:
    """One decoding step over a static cache, which can be repeated and never waits for the GPU."""

    def __init__(self, model: nn.Module, batch: int) -> None:
        self.cache = StaticCache(config=CONFIG, max_cache_len=CONTEXT)
        model(random_tokens(batch, CONTEXT - 1), past_key_values=self.cache, logits_to_keep=1)
        self.token = random_tokens(batch, 1)
        # Given these two, transformers works out neither, and so reads nothing back to the host.
        self.position = torch.full((1, 1), CONTEXT - 1, device="cuda")
        self.mask = torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool, device="cuda")

    def step(self, model: nn.Module) -> Tensor:
        logits: Tensor = model(
            self.token,
            attention_mask=self.mask,
            position_ids=self.position,
            past_key_values=self.cache,
        ).logits
        # Rewind the cache, so that every replay decodes the same position.
        torch._foreach_sub_([layer.cumulative_length for layer in self.cache.layers], 1)
        return logits


def build(config: PretrainedConfig = CONFIG) -> nn.Module:
    with torch.device("cuda"):
        model: nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval()  # which only turns dropout off


def logits_of(tokens: Tensor, model: nn.Module) -> Tensor:
    logits: Tensor = model(tokens, use_cache=False).logits
    return logits


def compare(comparison: Comparison, stock: nn.Module, ours: nn.Module, prompt: int) -> None:
    """Check the two models, then time a prefill of `prompt` tokens, decoding and training."""
    tokens, targets = random_tokens(1, TOKENS), random_tokens(1, TOKENS)
    forward = functools.partial(logits_of, tokens)
    limit = comparison.check_logits_and_gradients(stock, ours, forward, targets)
    time_inference(comparison, stock, ours, tokens[:, :prompt], limit)
    comparison.train(f"training step, {TOKENS} tokens", stock, ours, forward, targets)


@torch.no_grad()
def time_inference(
    comparison: Comparison, stock: nn.Module, ours: nn.Module, prompt: Tensor, limit: float
) -> None:
    prefills = [functools.partial(logits_of, prompt, it) for it in (stock, ours)]
    comparison.time(f"prefill, {prompt.numel()} tokens", *prefills)
    for batch in (1, 16):
        decoder = Decoder(stock, batch)
        steps = [functools.partial(decoder.step, model) for model in (stock, ours)]
        comparison.decode(f"graphed decode, batch {batch}", *steps, limit)


@torch.no_grad()
def compare_fp8(comparison: Comparison, stock: nn.Module, ours: nn.Module) -> None:
    """FP8's own error would hide a kernel's, so each layer is also held to torch's imitation."""
    tokens, gaps = random_tokens(1, TOKENS), []

    def check(layer: gemmladder.Fp8Linear, inputs: tuple[Tensor], result: Tensor) -> None:
        gaps.append(difference([result[0]], [layer.imitate(inputs[0][0])]))

    layers = [it for it in ours.modules() if isinstance(it, gemmladder.Fp8Linear)]
    hooks = [layer.register_forward_hook(check) for layer in layers]
    logits_of(tokens[:, :16], ours)
    gap = difference([logits_of(tokens, ours)], [logits_of(tokens, stock)])
    for hook in hooks:
        hook.remove()
    worst = float(torch.tensor(gaps).max())
    comparison.record("worst layer, ours against its imitation", worst, FP8_LAYER_LIMIT)
    comparison.record("logits, ours against stock", gap, FP8_LOGITS_LIMIT)
    time_inference(comparison, stock, ours, tokens, FP8_LOGITS_LIMIT)


def main() -> None:
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--fp8", nargs="+", choices=RECIPES, help="what shares a scale")
    comparison, stock = Comparison(__doc__, options), build()
    for name in comparison.arguments.fp8 or ():
        comparison.prefix = f"{name} scales: "
        compare_fp8(comparison, stock, gemmladder.to_fp8(copy.deepcopy(stock), block=RECIPES[name]))
    if not comparison.arguments.fp8:
        compare(comparison, stock, gemmladder.convert(copy.deepcopy(stock)), TOKENS)
    comparison.finish()


if __name__ == "__main__":
    main()
