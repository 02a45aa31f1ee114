"""`tune()`: times the planner's best few choices for each new product, and keeps the outcome."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmladder.planning import planner
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem
from gemmladder.runtime import dispatch, execution, gpu, timing, winners, workers
from gemmladder.runtime.samples import Samples
from gemmladder.runtime.variant import Variant
from gemmladder.torch_state import private

TORCH = "torch"

CONTENDERS = 10  # by the sweeps, more would gain under 0.1%
_HOPELESS = 1.3  # times the best estimate
_FINALISTS, _CLOSE = 3, 1.1  # of the first round, and within so much of its winner
# Only a long burst shows what a large product costs in power.
_BURST_CALLS, _SHORTEST_MS, _LONGEST_MS = 150, 1.0, 12.0
# What torch must win by, since a call that is left to it takes the host longer than one of ours.
_LEAD, _LEAD_US = 1.02, 0.3
_THREAD = "gemmladder-tune"

_one_at_a_time = threading.Lock()
_given_up: set[str] = set()  # the entries for which the GPU had no room


class Rival(NamedTuple):
    """torch's own kernel for a call, and the call's arguments."""

    kernel: Callable[..., object]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@contextlib.contextmanager
def tune() -> Iterator[None]:
    """Time the best few kernels for each new product in this block, and use the fastest.

    It holds for every thread. The winners are kept in the cache for this kind of GPU, so later
    calls and later processes use them too. Under `enable()`, torch's own kernel is a contender.
    """
    _given_up.clear()
    dispatch.forget(more_tuning=1)
    try:
        yield
    finally:
        dispatch.forget(more_tuning=-1)


def is_due(problem: Problem, device: Device, with_torch: bool = False) -> bool:
    """Whether `tune()` is open, has yet to time this product, and may do so now."""
    in_a_race = threading.current_thread().name == _THREAD  # torch's kernel may call operators
    if not dispatch.tuning or in_a_race or gpu.is_capturing() or 0 in problem.mnkl:
        return False
    entry = winners.find(problem, device)
    if entry and not (with_torch and entry.torch_wins is None):
        return False
    contenders = len(shortlist(problem, device)) + with_torch
    return contenders > 1 and winners.name_of(problem, device) not in _given_up


def shortlist(problem: Problem, device: Device) -> list[Choice]:
    """The choices that are worth timing. The planner's own comes first."""
    choices = planner.candidates(problem, device)[:CONTENDERS]
    return [it for it in choices if it.microseconds <= _HOPELESS * choices[0].microseconds]


def kernels_of(problem: Problem, device: Device) -> list[Variant]:
    """All that `measure` will launch."""
    plans = (planner.plan(problem, device, it) for it in shortlist(problem, device))
    return [step.variant for plan in plans for step in execution.steps(plan).values()]


def measure(
    problem: Problem, device: Device, given: Mapping[str, Tensor], rival: Rival | None = None
) -> None:
    """Race the shortlist on operands like the `given` ones, and keep the outcome."""
    with _one_at_a_time:
        if not is_due(problem, device, rival is not None):  # another thread has just done it
            return
        with contextlib.suppress(OSError):  # with no cache, each is compiled as it is loaded
            workers.store_all(kernels_of(problem, device))
        outcome = _in_a_new_thread(lambda: _outcome(problem, device, given, rival))
        torch.cuda.empty_cache()
    print(f"gemmladder.tune: {_described(problem)}: {outcome}", file=sys.stderr, flush=True)


def _in_a_new_thread(work: Callable[[], str]) -> str:
    """It has none of the caller's streams, modes, autocast or pools of memory.

    An executor would refuse the work once the main thread has ended.
    """
    done = Future[str]()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=_THREAD).start()
    return done.result()


def _outcome(
    problem: Problem, device: Device, given: Mapping[str, Tensor], rival: Rival | None
) -> str:
    try:
        with torch.cuda.device_of(given["a"]), torch.inference_mode():
            torch.cuda.synchronize()  # the caller's stream may still be writing its offsets
            timed, torch_us = _race(problem, device, Samples(problem, given), rival)
    except torch.OutOfMemoryError:
        _given_up.add(winners.name_of(problem, device))
        return "left untuned, for want of memory to time it in"

    best, planned = min(timed, key=timed.__getitem__), next(iter(timed))
    corrections = {it.label: us / winners.estimate(it) for it, us in timed.items()}
    torch_wins = (
        None if torch_us is None else max(torch_us * _LEAD, torch_us + _LEAD_US) < timed[best]
    )
    winners.keep(problem, device, winners.Entry(corrections, torch_wins))
    against = "" if torch_us is None else f", torch {torch_us:,.1f}{' wins' * bool(torch_wins)}"
    return f"{timed[best]:,.1f} us on {best.lesson} (untuned {timed[planned]:,.1f}{against})"


def _race(
    problem: Problem, device: Device, samples: Samples, rival: Rival | None
) -> tuple[dict[Choice, float], float | None]:
    """A short round for all, then a long one for the best of them, the planner's own and torch."""
    choices, sets = shortlist(problem, device), range(samples.count)
    burst_ms = min(max(_BURST_CALLS * choices[0].microseconds / 1000, _SHORTEST_MS), _LONGEST_MS)

    def ours(choices: Sequence[Choice]) -> dict[str, Callable[[int], object]]:
        return {it.label: _contender(problem, device, it, samples) for it in choices}

    if len(choices) > 1:
        first = timing.race(ours(choices), sets, timing.Method(3, burst_ms / 6, shuffled=True))
        ranked = sorted(choices, key=lambda it: first[it.label])[:_FINALISTS]
        close = [it for it in ranked if first[it.label] <= _CLOSE * min(first.values())]
        choices = list(dict.fromkeys([choices[0], *close, *planner.variations(ranked[0])]))
    contenders = ours(choices)
    if rival:
        args = [samples.like(rival.args, i) for i in sets]
        kwargs = [{name: samples.like(x, i) for name, x in rival.kwargs.items()} for i in sets]
        with contextlib.suppress(RuntimeError):  # what torch cannot compute, it does not win
            rival.kernel(*args[0], **kwargs[0])
            contenders[TORCH] = lambda i: rival.kernel(*args[i], **kwargs[i])
    final = timing.race(contenders, sets, timing.Method(4, burst_ms, shuffled=True))
    return {it: final[it.label] for it in choices}, final.get(TORCH, math.inf) if rival else None


def _contender(
    problem: Problem, device: Device, choice: Choice, samples: Samples
) -> Callable[[int], None]:
    ready = execution.Execution(planner.plan(problem, device, choice), list(samples.operands))
    starts = [(x.data_ptr(), x.stride(0) * x.itemsize) for x in samples.operands.values()]
    results = [samples.operands[name][0] for name in problem.results]
    alpha, beta, _ = problem.formula

    def run(index: int) -> None:
        stream = private.current_stream(private.current_device())
        ready.run([first + index * step for first, step in starts], results, alpha, beta, stream)

    return run


def _described(problem: Problem) -> str:
    m, n, k, batch = problem.mnkl
    kind = "fused" if problem.expression else problem.product.replace("_", "-")
    return f"{f'{batch}x' * (batch > 1)}{m}x{n}x{k} {problem.a.dtype} {kind}"
