"""Time whole models against torch.compile and against eager PyTorch, and check their results.

Every model compiles in a process of its own, all at once. Only then do they take turns on the GPU.
This needs `pip install transformers peft`, and a card of 80 GB for all the jobs together.
"""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import starts CUDA before the forks
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes fill the cores already

import argparse
import contextlib
import functools
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.compile_fx  # once, and not in every process
from jobs import JOBS, RowWiseFp8, Step
from side_by_side import NOISE_FACTOR, burst, capture
from torch import Tensor, nn

import gemmladder
from gemmladder.course.bench.report import Report, Row
from gemmladder.harness.timing import warm_up

DEVICE = "cuda"
BURST_US = 20_000
SAMPLES = 4096  # of each result, to compare


class Route(NamedTuple):
    convert: Callable[[nn.Module], nn.Module] | None = None
    setting: Callable[[], Any] = contextlib.nullcontext
    peer: str = "torch"  # whose error shows how much rounding explains


ROUTES = {
    "torch": Route(),
    "enable": Route(setting=gemmladder.enable),
    "batch_invariant": Route(setting=functools.partial(gemmladder.enable, batch_invariant=True)),
    "convert": Route(gemmladder.convert),
    "torch's FP8": Route(RowWiseFp8.convert, peer="torch's FP8"),
    "torch's fast FP8": Route(
        functools.partial(RowWiseFp8.convert, fast_accum=True), peer="torch's FP8"
    ),
    "to_fp8": Route(gemmladder.to_fp8, peer="torch's FP8"),
}


class Entrant(NamedTuple):
    job: str
    mode: str  # "compiled" or "eager"
    route: str

    @property
    def process(self) -> tuple[Any, ...]:
        """`enable()` runs torch's own compiled code. A job's eager routes share a process too."""
        return self.job, self.mode, self.mode == "compiled" and ROUTES[self.route].convert


# These run in the entrants' processes.

_ready: dict[Entrant, Callable[[], object]] = {}


def widen(model: nn.Module) -> nn.Module:
    return model.double() if next(model.parameters()).dtype == torch.float32 else model.float()


@functools.cache
def make_step(job: str, mode: str, convert: Callable[[nn.Module], nn.Module] | None) -> Step:
    torch.manual_seed(0)
    compiler = functools.partial(torch.compile, dynamic=False) if mode == "compiled" else None
    with torch.device(DEVICE):
        model = JOBS[job].build().eval()  # which only turns dropout off
        return JOBS[job].step_of(convert(model) if convert else model, compiler or (lambda it: it))


def sample(step: Step) -> list[list[float]]:
    flat = (x.detach().flatten() for x in step())
    return [x[:: len(x) // SAMPLES | 1].tolist() for x in flat]


def exact_results(entrant: Entrant) -> list[list[float]]:
    return sample(make_step.__wrapped__(entrant.job, "eager", widen))


def prepare(entrant: Entrant) -> list[list[float]]:
    """Compile, and return some of each result."""
    route = ROUTES[entrant.route]
    step = make_step(entrant.job, entrant.mode, route.convert)
    with route.setting():
        results = sample(step)
        _ready[entrant] = capture(step)[0].replay if JOBS[entrant.job].is_graphed else step
    torch.cuda.empty_cache()
    return results


def time_burst(entrant: Entrant, calls: int) -> float:
    with ROUTES[entrant.route].setting():
        _ready[entrant]()  # not counted: it wakes the process, and lets the host get ahead
        return burst(_ready[entrant], calls)


def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None  # the compiler's errors do not pickle


# And these in the first.


def turns(entrants: list[Entrant], rounds: int) -> list[Entrant]:
    """Whole Williams squares. A round has each once, and each follows every other equally often.

    So neither the last burst's heat nor the card's slow drift favours any.
    """
    n = len(entrants)
    zigzag = [(i + 1) // 2 if i % 2 else -i // 2 for i in range(n)]  # 0, 1, -1, 2, -2, ...
    square = [[entrants[(first + step) % n] for step in zigzag] for first in range(n)]
    square += [row[::-1] for row in square] if n % 2 else []
    return [it for row in square * math.ceil(rounds / len(square)) for it in row]


class Race:
    """One job's entrants, which start to compile at once."""

    def __init__(self, job: str) -> None:
        modes = ("compiled", "eager") if JOBS[job].compiles else ("eager",)
        self.entrants = [Entrant(job, x, y) for x in modes for y in ("torch", *JOBS[job].routes)]
        self.job, processes = job, {it.process for it in self.entrants}
        self.pools = {it: multiprocessing.get_context("fork").Pool(1) for it in processes}
        self.results = {it: self.start(prepare, it) for it in self.entrants}

    def start(self, function: Callable[..., Any], entrant: Entrant, *more: Any) -> Any:
        return self.pools[entrant.process].apply_async(guarded, (function, entrant, *more))

    def is_ready_by(self, deadline: float) -> bool:
        for result in self.results.values():
            result.wait(max(deadline - time.monotonic(), 0))
        return all(result.ready() for result in self.results.values())

    def run(self, rounds: int) -> list[Row]:
        def timed(entrant: Entrant, calls: int) -> float:
            return float(self.start(time_burst, entrant, calls).get(timeout=60))

        # Only now, for the wider copies of all the jobs would not fit on the card together.
        self.exact = self.start(exact_results, self.entrants[-1]).get(timeout=60)
        checks = {it: self.check(it) for it in self.entrants}
        calls = {it: math.ceil(BURST_US / timed(it, 1)) for it in self.entrants}
        times: dict[Entrant, list[float]] = {it: [] for it in self.entrants}
        for entrant in turns(self.entrants, rounds):
            times[entrant].append(timed(entrant, calls[entrant]))
        return [it._asdict() | {"us": statistics.median(times[it])} | checks[it] for it in times]

    def check(self, entrant: Entrant) -> Row:
        peer = entrant._replace(route=ROUTES[entrant.route].peer)
        distances, noise = self.distances(entrant), self.distances(peer)
        agrees = bool((distances <= NOISE_FACTOR * noise).all())
        return {"distance": distances.max().item(), "agrees": agrees}

    def distances(self, entrant: Entrant) -> Tensor:
        """How far each result is from that of a copy in a wider type, relative to its norm."""
        pairs = zip(self.results[entrant].get(), self.exact, strict=True)
        return torch.tensor([math.dist(x, y) / math.hypot(*y) for x, y in pairs])

    def end(self) -> None:
        for pool in self.pools.values():
            pool.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="by default, all")
    parser.add_argument("--rounds", type=int, default=12, help="the bursts of each entrant")
    parser.add_argument("--patience", type=float, default=1800, help="seconds to wait for compiles")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    if not torch.cuda.is_available():
        sys.exit("This example needs a CUDA GPU, and none is visible.")

    deadline = time.monotonic() + arguments.patience
    races, faults = [Race(job) for job in arguments.jobs], []
    for race in races.copy():
        if not race.is_ready_by(deadline):
            faults.append(f"{race.job} did not compile in time")
            races.remove(race)
            race.end()
    method = {"rounds": arguments.rounds, "burst_ms": BURST_US / 1000}
    report = Report(arguments.json, method=method)
    warm_up(seconds=1)
    for race in races:
        try:
            rows = race.run(arguments.rounds)
        except Exception:
            rows = []
            faults.append(f"{race.job} failed: {traceback.format_exc()}")
        race.end()
        for row in rows:
            report.add(row | {"title": JOBS[race.job].title})
            name = f"{race.job}, {row['mode']}, {row['route']}"
            print(f"{name:<40}{row['us']:>10,.1f} us{rows[0]['us'] / row['us']:>8.3f}x", flush=True)
            if not row["agrees"]:
                faults.append(f"{name}: a result is further off than rounding explains")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
