"""How well the shipped cost model chooses."""

import statistics

import fit_planner

from gemmladder.planning import cost
from gemmladder.runtime import tuning

from publishing.markdown import table
from publishing.results import Results


def choices(results: Results) -> str:
    """The loss against the best candidate, on the sweeps' random shapes."""
    paths = [results.path(part) for part in results.parts("planner_sweep") or ["planner_sweep"]]
    samples = [it for it in fit_planner.load(paths) if it.model is cost]

    def line(name: str, tried: int) -> list[str]:
        ratios = [it.loss(cost.RATES, tried) for it in samples]
        mean, worst = fit_planner.summary(ratios)
        losses = mean, statistics.quantiles(ratios, n=100)[-1] - 1, worst
        return [name, str(len(samples)), *(f"{x:.1%}" for x in losses)]

    lines = (
        line("The planner's choice", 1),
        line("The fastest of its first 3", 3),
        line(f"Of its first {tuning.CONTENDERS}, which `tune()` times", tuning.CONTENDERS),
    )
    columns = "Against the best candidate", "Shapes", "Mean loss", "99th percentile", "Worst"
    return table(columns, lines)
