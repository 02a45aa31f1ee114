"""The counts behind `usage()`: what ran on these kernels, and what was left to torch, and why."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gemmladder.torch_state import private


@dataclass(repr=False)
class Usage:
    """Counts of calls: `served` by operator, and `left` to torch by place and reason."""

    served: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __repr__(self) -> str:
        rows = [
            ("operator", "calls", "ran on"),
            *((name, f"{n:,}", "gemmladder") for name, n in self.served.most_common()),
            *((name, f"{n:,}", f"torch: {why}") for (name, why), n in self.left.most_common()),
        ]
        names, counts = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:<{names}}  {n:>{counts}}  {where}" for name, n, where in rows)


counts = Usage(defaultdict(int), defaultdict(int))  # type: ignore[arg-type]  # a Counter is slower


def usage(*, reset: bool = False) -> Usage:
    """The calls that `enable()` has seen so far, and those that our layers have left to torch.

    `reset` then starts the count again.
    """
    so_far = Usage(Counter(counts.served), Counter(counts.left))
    if reset:
        counts.served.clear()
        counts.left.clear()
    return so_far


@private.called_when_traced
def left_to_torch(layer: str, reason: str) -> bool:
    """Count a call. The reason names no sizes, so that like calls are counted together."""
    counts.left[layer, reason] += 1
    return True
