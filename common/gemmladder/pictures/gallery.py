"""A lesson's pictures, by file name."""

from gemmladder.catalog import Source
from gemmladder.pictures import banks, order, pipeline, smem, threads
from gemmladder.pictures.canvas import Canvas
from gemmladder.pictures.trace import trace

_PAINTERS = {
    "threads.svg": threads.draw,
    "banks.svg": banks.draw,
    "smem.svg": smem.draw,
    "pipeline.svg": pipeline.draw,
    "order.svg": order.draw,
}


def pictures(source: Source) -> dict[str, Canvas]:
    """Those that apply: a kernel with no shared memory has no map of it."""
    traced = trace(source)
    return {name: canvas for name, draw in _PAINTERS.items() if (canvas := draw(traced))}
