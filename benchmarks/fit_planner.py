"""Fits the cost models' rates to timings of the planner's candidates.

    python benchmarks/fit_planner.py --measure FILE   # on a GPU: times a new sweep
    python benchmarks/fit_planner.py                  # prints rates to paste into planning/

It reads every benchmarks/results/planner_sweep*.json. The loss is the time of the planner's choice
over that of the fastest of its candidates.
"""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import planner_sweep
import tooling
import torch
import typer

from gemmladder.harness.products import case_from
from gemmladder.planning import cost
from gemmladder.planning.device import Device
from gemmladder.planning.families import four_bit

Rates = Any  # a model's `Terms`

MODELS = cost, four_bit  # each has `RATES`, and a `microseconds` that also takes tensors
STEPS, FOLDS = 400, 3
SOFTNESS = 0.02  # estimates that differ by this share count as nearly tied
SMALL_ERROR = 0.02  # up to which an estimate's error counts by its square, as noise should


@dataclass(frozen=True)
class Sample:
    """One shape: what each of its candidates needs, and what each took."""

    kind: str
    model: ModuleType
    amounts: list[Any]
    us: list[float]

    def loss(self, rates: Rates, tried: int = 1) -> float:
        """The fastest of the few with the lowest estimates, over the fastest of all."""
        estimates = [self.model.microseconds(amounts, rates) for amounts in self.amounts]
        ranked = sorted(range(len(estimates)), key=estimates.__getitem__)
        return min(self.us[i] for i in ranked[:tried]) / min(self.us)


def main(
    measure: Annotated[Path | None, typer.Option(help="Time a new sweep, into this file.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop measuring after this long.")] = 150,
    seed: Annotated[int, typer.Option(help="Draws the shapes.")] = planner_sweep.SEEDS[-1],
    kind: Annotated[list[str] | None, typer.Option(help="Only these kinds of shape.")] = None,
) -> None:
    """Time the planner's candidates, or fit the cost models to those timings."""
    if unknown := set(kind or ()) - set(planner_sweep.KINDS):
        known = ", ".join(dict.fromkeys(planner_sweep.KINDS))
        raise typer.BadParameter(f"there is no kind {min(unknown)!r}; choose from {known}")
    if measure:
        planner_sweep.measure(measure, seconds, seed, kind or planner_sweep.KINDS)
        return
    samples = load(planner_sweep.SWEEPS)
    for model in MODELS:
        if not (own := [it for it in samples if it.model is model]):
            print(f"{model.__name__}: the sweeps have none of its products")
            continue
        print(f"{model.__name__}, from {len(own)} shapes: RATES = {(rates := fit(own))}")
        for name, ratios in (
            ("the shipped rates", [it.loss(model.RATES) for it in own]),
            ("these", [it.loss(rates) for it in own]),
            ("cross-validated", cross_validated(own)),
        ):
            print("  {}: {:.1%}, at worst {:.1%}".format(name, *summary(ratios)))


def load(paths: Sequence[Path]) -> list[Sample]:
    """The sweeps' timings of the choices that the planner still considers."""
    samples = []
    for path in paths:
        document = json.loads(path.read_text(encoding="utf-8"))
        gpu = Device(**document["device"] | {"clusters": tuple(document["device"]["clusters"])})
        for row in document["rows"]:
            case = case_from(row["case"])
            work = {
                planner_sweep.label(it): it.work for it in planner_sweep.candidates_of(case, gpu)
            }
            if len(timed := [name for name in row["us"] if name in work]) > 1:
                model = four_bit if case.product == four_bit.PRODUCT else cost
                amounts, us = [work[name] for name in timed], [row["us"][name] for name in timed]
                samples.append(Sample(row["kind"], model, amounts, us))
    return samples


def cross_validated(samples: Sequence[Sample]) -> list[float]:
    """Each shape's loss, under rates that were fitted without it."""
    ratios = []
    for fold in range(FOLDS):
        rates = fit([it for i, it in enumerate(samples) if i % FOLDS != fold])
        ratios += [it.loss(rates) for it in samples[fold::FOLDS]]
    return ratios


def fit(samples: Sequence[Sample]) -> Rates:
    """Minimise the loss of a softened choice, and the errors of the estimates near the best."""

    def padded(rows: list[Any]) -> torch.Tensor:
        """As (shape, choice, ...), where a shape with few choices repeats its first."""
        most = max(map(len, rows))
        return torch.tensor(
            [row + row[:1] * (most - len(row)) for row in rows], dtype=torch.float32
        )

    def size(error: torch.Tensor) -> torch.Tensor:
        return (error.square() + SMALL_ERROR**2).sqrt()

    model, amounts = samples[0].model, padded([it.amounts for it in samples]).movedim(-1, 0)
    log_us = padded([it.us for it in samples]).log()
    real = (torch.arange(log_us.shape[1]) < torch.tensor([[len(it.us)] for it in samples])).log()
    regret = log_us - log_us.amin(1, keepdim=True)
    near_best, harm = torch.softmax(real - 5 * regret, 1), regret + 3 * regret.clamp(max=0.4) ** 2
    amounts, log_rates = amounts.contiguous(), torch.tensor(model.RATES).log().requires_grad_()
    optimizer = torch.optim.Adam([log_rates], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    for _ in range(STEPS):
        estimate = model.microseconds(amounts, log_rates.exp()).log()
        choice = torch.softmax(real - estimate / SOFTNESS, 1)
        # An error that all of a shape's choices share misleads only other models: it counts less.
        shared = (near_best * (estimate - log_us)).sum(1, keepdim=True)
        errors = near_best * (size(estimate - log_us - shared) + size(shared) / 4)
        optimizer.zero_grad()
        (choice * harm + errors).sum(1).mean().backward()
        optimizer.step()
        schedule.step()
    return model.RATES._make(float(f"{rate:.3g}") for rate in log_rates.exp().tolist())


def summary(ratios: Sequence[float]) -> tuple[float, float]:
    """How much slower the choices are than the best: the geometric mean, and the worst."""
    return statistics.geometric_mean(ratios) - 1, max(ratios) - 1


if __name__ == "__main__":
    tooling.run(main)
