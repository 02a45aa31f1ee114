"""Times contenders against each other on one GPU. docs/method.md says why in this way."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Inputs = TypeVar("Inputs")

ROTATED_BYTES = 200e6  # four times the L2 cache, so that no call finds its inputs there

_GRAPH_MS = 2.0  # long enough to hide the gap between two replays
# The card rests while a race is set up, and then runs fast for a while. So some bursts are not
# counted, and lots decide who starts.
_LEAD_IN, _LOTS = 4, random.Random(0)


@dataclass(frozen=True)
class Method:
    rounds: int = 24
    burst_ms: float = 50.0
    shuffled: bool = False  # for so many contenders that a whole cycle of `turns` takes too long


def race(
    contenders: Mapping[str, Callable[[Inputs], object]], sets: Sequence[Inputs], method: Method
) -> dict[str, float]:
    """Each contender's median microseconds per call, from interleaved bursts of graph replays."""
    torch.cuda.empty_cache()  # the pools of earlier graphs cannot be freed during a capture
    pool = torch.cuda.graph_pool_handle()  # they run one at a time, and nothing reads their results
    graphs = {name: _Graph(it, sets, method, pool) for name, it in contenders.items()}
    order = turns(_LOTS.sample(list(graphs), len(graphs)), method)
    for name in order[-_LEAD_IN:]:
        graphs[name].burst()
    bursts: dict[str, list[Callable[[], float]]] = {name: [] for name in graphs}
    for name in order:
        bursts[name].append(graphs[name].burst())
    torch.cuda.synchronize()
    return {name: statistics.median(read() for read in bursts[name]) for name in graphs}


def turns(names: Sequence[str], method: Method) -> list[str]:
    """The order of the bursts. Each inherits the heat of the last, so all follow all equally often.

    A de Bruijn cycle holds every ordered pair once, as AABACBBCC does. It takes as many rounds as
    there are contenders, and only whole cycles are run.
    """
    if method.shuffled:
        shuffle = random.Random(0).sample
        return [name for _ in range(method.rounds) for name in shuffle(names, len(names))]
    cycle = []
    for i, name in enumerate(names):
        cycle.append(name)
        for later in names[i + 1 :]:
            cycle += name, later
    return cycle * math.ceil(method.rounds / len(names))


class _Graph:
    """One contender's calls over all input sets, captured once."""

    def __init__(
        self, contender: Callable[[Any], object], sets: Sequence[Any], method: Method, pool: Any
    ) -> None:
        self._pool, self._stream = pool, _capture_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            contender(sets[0])  # compiles, or has cuBLAS set up this stream's workspace
        self._stream.synchronize()
        self._capture(contender, sets)
        lap_ms = self._replay_ms()
        if (laps := int(min(_GRAPH_MS, method.burst_ms) / lap_ms)) >= 2:
            self._capture(contender, list(sets) * laps)
            lap_ms = self._replay_ms()
        self._replays = max(round(method.burst_ms / lap_ms), 1)

    def burst(self) -> Callable[[], float]:
        """Enqueue a burst. Once it has run, the returned function gives microseconds per call."""
        start, end = self._timed(self._replays)
        return lambda: 1000 * start.elapsed_time(end) / (self._replays * self._calls)

    def _capture(self, contender: Callable[[Any], object], sets: Sequence[Any]) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):  # torch.cuda.graph() would empty the allocator
            graph.capture_begin(self._pool, "thread_local")  # other threads may allocate and launch
            try:
                for operands in sets:
                    contender(operands)
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads the graph
        self._graph, self._calls = graph, len(sets)  # only now, for a pool ends with its last graph

    def _replay_ms(self) -> float:
        start, end = self._timed(1)
        end.synchronize()
        return float(start.elapsed_time(end))

    def _timed(self, replays: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        return start, end


@functools.cache
def _capture_stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)
