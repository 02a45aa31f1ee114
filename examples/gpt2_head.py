"""Convert GPT-2's output layer, check it against stock PyTorch, and time both.

A row of its 50,257 logits does not end on 16 bytes, so the next one does not start there. That
touches the result of the forward product, and an operand of both backward products.
"""

import copy
import functools

import torch
from side_by_side import Comparison
from torch import Tensor, nn

import gemmladder

WIDTH = 768
VOCABULARY = 50257
TOKENS = 4096


def hidden_states(tokens: int) -> Tensor:
    return torch.randn(tokens, WIDTH, device="cuda", dtype=torch.bfloat16)


def main() -> None:
    comparison = Comparison(__doc__)
    # The norm in front, as in GPT-2, makes the layer compute the gradient of its input too.
    stock = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
    stock.to("cuda", torch.bfloat16)
    ours = gemmladder.convert(copy.deepcopy(stock))

    hidden, targets = hidden_states(TOKENS), torch.randint(VOCABULARY, (TOKENS,), device="cuda")

    def forward(model: nn.Module) -> Tensor:
        logits: Tensor = model(hidden.to(next(model.parameters()).dtype))
        return logits

    limit = comparison.check_logits_and_gradients(stock, ours, forward, targets)
    with torch.no_grad():
        comparison.time(f"prefill, {TOKENS} tokens", lambda: forward(stock), lambda: forward(ours))
        for batch in (1, 16):
            last = hidden_states(batch)
            steps = [functools.partial(model, last) for model in (stock, ours)]
            comparison.decode(f"graphed decode, batch {batch}", *steps, limit)
    comparison.train(f"training step, {TOKENS} tokens", stock, ours, forward, targets)
    comparison.finish()


if __name__ == "__main__":
    main()
