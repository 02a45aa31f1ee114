"""Rewrites every published figure from benchmarks/results/. Needs no GPU.

    python benchmarks/publish.py

A page holds its figures in blocks, and no measured number stands outside one:

    <!-- figures: NAME ARGUMENT ... -->
    <!-- end -->

NAME is a key of BLOCKS. Its function takes the results and the arguments, and returns Markdown.
"""

import functools
import re
import shlex
from collections.abc import Callable
from pathlib import Path

import tooling
from publishing import (
    chart,
    drawn,
    experts,
    int4,
    lessons,
    performance,
    planner,
    roofline,
    scatter,
    steps,
    timelines,
    true_fp32,
    whole_models,
)
from publishing.diagrams import DIAGRAMS
from publishing.results import NOT_MEASURED, NotMeasured, Results

FIGURES = tooling.ROOT / "docs" / "figures"
CHARTS: dict[Path, Callable[[Results], str]] = {
    tooling.ROOT / "docs" / "ladder.svg": chart.ladder,
    tooling.ROOT / "docs" / "roofline.svg": roofline.roofline,
    tooling.ROOT / "docs" / "scatter.svg": scatter.scatter,
    **{
        FIGURES / f"timeline-{name}.svg": functools.partial(timelines.timeline, name=name)
        for name in timelines.TITLES
    },
}
BLOCKS: dict[str, Callable[..., str]] = {
    "counters": lessons.counters,
    "experiment": lessons.experiment,
    "speed": lessons.speed,
    "step": steps.step,
    "headline": performance.headline,
    "tuned": performance.tuned,
    "ladder": performance.ladder,
    "means": performance.means,
    "losses": performance.losses,
    "cliffs": drawn.summary,
    "worst": drawn.worst,
    "shapes": performance.shapes,
    "host": performance.host,
    "model": performance.model,
    "models": whole_models.against,
    "int4": int4.block,
    "quantized_experts": experts.quantized,
    "precompile_time": performance.precompile_time,
    "perplexity": performance.perplexity,
    "sanitizers": performance.sanitizers,
    "machines": performance.machines,
    "planner": planner.choices,
    "fp32": true_fp32.speed,
    "fp32_against_ffma": true_fp32.against_ffma,
    "fp32_products": true_fp32.products,
    "fp32_redone": true_fp32.redone,
    "fp32_cutting": true_fp32.cutting,
    "fp32_errors": true_fp32.errors,
}

_START, _END = "<!-- figures:", "<!-- end -->"
_BLOCK = re.compile(rf"({_START}(.*?)-->).*?{_END}", re.DOTALL)


def main() -> None:
    """Rewrite the pages' figures and the charts from the committed results."""
    for path, text in publish(Results(tooling.RESULTS)).items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
            print(f"rewrote {path.relative_to(tooling.ROOT)}")


def pages() -> list[Path]:
    patterns = ("README.md", "docs/*.md", "[0-9][0-9]-*/README.md", "benchmarks/results/README.md")
    return [path for pattern in patterns for path in sorted(tooling.ROOT.glob(pattern))]


def publish(results: Results) -> dict[Path, str]:
    """What each page, diagram and chart should hold."""
    texts = {path: fill(path.read_text(encoding="utf-8"), results) for path in pages()}
    texts |= {FIGURES / f"{name}.svg": draw().render() for name, draw in DIAGRAMS.items()}
    return texts | {path: draw(results) for path, draw in CHARTS.items()}


def fill(page: str, results: Results) -> str:
    """`page` with each of its blocks written anew."""
    if page.count(_START) != len(_BLOCK.findall(page)):  # or the prose after it would be lost
        raise ValueError(f"a block lacks its {_END} in the page {page.splitlines()[0]!r}")

    def block(match: re.Match[str]) -> str:
        name, *arguments = shlex.split(match[2])
        try:
            body = BLOCKS[name](results, *arguments)
        except NotMeasured:
            body = NOT_MEASURED
        return f"{match[1]}\n\n{body}\n\n{_END}"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    tooling.run(main)
