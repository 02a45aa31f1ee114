"""The jobs that models.py times: two layers at full width, with random weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import peft
import torch
from side_by_side import loss
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    LlamaConfig,
    LlamaForCausalLM,
    ViTConfig,
    ViTForImageClassification,
)

LAYERS = 2
LLAMA = LlamaConfig(  # Llama 3 8B, with a smaller vocabulary
    hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8,
    num_hidden_layers=LAYERS, vocab_size=32000, max_position_embeddings=4096,
)  # fmt: skip
CONTEXT = 1024  # the tokens that a decoding step attends to, its own included

Step = Callable[[], Sequence[Tensor]]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # torch.compile, or the identity


class Job(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    step_of: Callable[[nn.Module, Compiler], Step]
    routes: tuple[str, ...] = ("enable", "convert")
    compiles: bool = True
    is_graphed: bool = False


def llama() -> nn.Module:
    model: nn.Module = LlamaForCausalLM._from_config(LLAMA, dtype=torch.bfloat16)
    return model


def llama_with_adapters() -> nn.Module:
    """peft keeps them in fp32."""
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model: nn.Module = peft.get_peft_model(llama(), adapters).get_base_model()
    return model


def vit() -> nn.Module:
    """Under another name, attention gets no mask. Compiled, a mask rules out its fused kernels."""
    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    config = ViTConfig(num_hidden_layers=LAYERS, num_labels=1000, attn_implementation="unmasked")
    model: nn.Module = ViTForImageClassification(config)
    for name, bias in model.named_parameters():
        if name.endswith(("key.bias", "k_proj.bias")):  # its gradient is 0: only noise to compare
            bias.requires_grad_(False)
    return model


def small_layers() -> nn.Module:
    return nn.Sequential(*(nn.Linear(96, 96, dtype=torch.bfloat16) for _ in range(12)))


def linear_system(size: int = 8192) -> nn.Module:
    """Its weight is symmetric and positive definite."""
    layer, noise = nn.Linear(size, size, bias=False), torch.randn(size, size)
    layer.weight.data = (noise + noise.T) / size**0.5 + 3 * torch.eye(size)
    return layer.requires_grad_(False)


def random(*shape: int, like: nn.Module) -> Tensor:
    """The same values for a model and for its wider copy."""
    return torch.randn(shape).bfloat16().to(next(like.parameters()).dtype)


def gradients(model: nn.Module, forward: Callable[[], Tensor]) -> Step:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return lambda: torch.autograd.grad(forward(), trained)


def next_logits(model: Any, tokens: Tensor, cache: Any = None, first: int = 0) -> Tensor:
    """From position `first` on. Compiled, transformers' own loop slows attention by a mask."""
    hidden, start = model.model.embed_tokens(tokens), 0 if cache is None else CONTEXT - 1
    positions = start + torch.arange(tokens.shape[1], device=tokens.device)
    rotation = model.model.rotary_emb(hidden, positions[None])
    for layer in model.model.layers:
        hidden = layer(hidden, position_embeddings=rotation, past_key_values=cache)
    logits: Tensor = model.lm_head(model.model.norm(hidden[:, first:]))
    return logits


def train_llama(sequences: int, model: nn.Module, compiler: Compiler) -> Step:
    tokens, targets = torch.randint(LLAMA.vocab_size, (2, sequences, 2048))
    forward = compiler(lambda: loss(next_logits(model, tokens), targets))
    return gradients(model, forward)


def train_vit(model: nn.Module, compiler: Compiler, batch: int = 128) -> Step:
    images, labels = random(batch, 3, 224, 224, like=model), torch.randint(1000, (batch,))
    forward = compiler(lambda: loss(model(images).logits, labels))
    return gradients(model, torch.autocast(images.device.type, torch.bfloat16)(forward))


def train_small_layers(model: nn.Module, compiler: Compiler) -> Step:
    x = random(64, 96, like=model)
    return gradients(model, lambda: model(x).sum())


def prefill(model: nn.Module, compiler: Compiler, length: int = 4096) -> Step:
    tokens = torch.randint(LLAMA.vocab_size, (1, length))
    return torch.no_grad()(compiler(lambda: [next_logits(model, tokens, first=-1)]))


class Cache:
    """Keys and values. Each step writes the last position, so it can be repeated."""

    def __init__(self, batch: int, model: nn.Module) -> None:
        shape = batch, LLAMA.num_key_value_heads, CONTEXT, LLAMA.head_dim
        self.layers = [[random(*shape, like=model) for _ in "kv"] for _ in range(LAYERS)]
        self.last = torch.tensor([CONTEXT - 1])

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        keys, values = self.layers[layer]
        return [keys.index_copy_(2, self.last, key), values.index_copy_(2, self.last, value)]


def decode(batch: int, model: nn.Module, compiler: Compiler) -> Step:
    tokens, cache = torch.randint(LLAMA.vocab_size, (batch, 1)), Cache(batch, model)
    return torch.no_grad()(compiler(lambda: [next_logits(model, tokens, cache)]))


def conjugate_gradients(model: Any, compiler: Compiler) -> Step:
    b = random(model.in_features, like=model)

    def solve() -> list[Tensor]:
        x, residual, direction, error = torch.zeros_like(b), b, b, b @ b
        for _ in range(10):
            image = model.weight @ direction
            length = error / (direction @ image)
            x, residual = x + length * direction, residual - length * image
            error, last_error = residual @ residual, error
            direction = residual + error / last_error * direction
        return [x]

    return solve


class RowWiseFp8(nn.Module):
    """The peer of `to_fp8`: the same recipe, in torch alone."""

    def __init__(self, layer: nn.Linear, fast_accum: bool) -> None:
        super().__init__()
        self.fast_accum = fast_accum
        self.codes, self.scales = self.rounded(layer.weight.detach())

    @staticmethod
    def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
        return (x / scales).to(torch.float8_e4m3fn), scales

    def forward(self, x: Tensor) -> Tensor:
        values, scales = self.rounded(x.flatten(0, -2))
        operands = values, self.codes.T, scales, self.scales.T
        y = torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=self.fast_accum)
        return y.unflatten(0, x.shape[:-1])

    @classmethod
    def convert(cls, model: nn.Module, fast_accum: bool = False) -> nn.Module:
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear):
                model.set_submodule(name, cls(layer, fast_accum))
        return model


_SERVING = "enable", "convert", "batch_invariant", "to_fp8", "torch's FP8"

JOBS = {
    "llama": Job("Llama 8B, training on 4,096 tokens", llama, functools.partial(train_llama, 2)),
    "lora": Job(
        "Llama 8B with LoRA of rank 16, training on 2,048 tokens",
        llama_with_adapters, functools.partial(train_llama, 1),
    ),
    "vit": Job("ViT-B/16 under autocast, training on 128 images", vit, train_vit),
    "prefill": Job(
        "Llama 8B, prefill of 4,096 tokens", llama, prefill, (*_SERVING, "torch's fast FP8")
    ),
    "decode": Job(
        "Llama 8B, graphed decoding of 8 sequences",
        llama, functools.partial(decode, 8), _SERVING, is_graphed=True,
    ),
    "solver": Job(
        "conjugate gradients in fp32, 8,192 unknowns",
        linear_system, conjugate_gradients, ("enable",), compiles=False,
    ),
    "small": Job(
        "twelve `Linear(96, 96)`, training on 64 rows",
        small_layers, train_small_layers, compiles=False,
    ),
}  # fmt: skip
