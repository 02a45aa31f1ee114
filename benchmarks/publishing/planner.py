"""How well the shipped cost model chooses, on the sweep's random shapes."""

import statistics
from collections.abc import Sequence

import fit_planner
from fit_planner import Sample

from gemmladder.planning import cost
from publishing.markdown import ratio, table
from publishing.results import Results


def choices(results: Results) -> str:
    """The loss against the best configuration, then the choice against cuBLAS by kind of shape."""
    samples = fit_planner.load(results.path("planner_sweep"))
    fitted, held_out = fit_planner.split(samples)
    losses = [_loss("Held out of the fit", held_out), _loss("Fitted", fitted)]
    kinds = sorted({sample.kind for sample in samples})
    ratios = [_against_cublas(kind, [x for x in samples if x.kind == kind]) for kind in kinds]
    return "\n\n".join(
        (
            table(("Against the best configuration", "Shapes", "Mean loss", "Worst loss"), losses),
            table(("Against cuBLAS", "Shapes", "Ahead on", "Mean", "Worst", "Best"), ratios),
        )
    )


def _loss(name: str, samples: Sequence[Sample]) -> list[str]:
    return [name, str(len(samples)), *(f"{x:.1%}" for x in fit_planner.loss(samples, cost.RATES))]


def _against_cublas(kind: str, samples: Sequence[Sample]) -> list[str]:
    ratios = [sample.cublas_us / sample.chosen_us(cost.RATES) for sample in samples]
    ahead = sum(value > 1 for value in ratios)
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
    return [kind, str(len(ratios)), str(ahead), *map(ratio, figures)]
