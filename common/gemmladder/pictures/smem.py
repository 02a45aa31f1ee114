"""smem.svg: the map of shared memory, in the main loop and in the epilogue."""

import contextlib

from gemmladder.errors import ConfigError
from gemmladder.pictures.canvas import (
    BLANK,
    GREEN,
    INK,
    MARGIN,
    ORANGE,
    PINK,
    SKY,
    WIDTH,
    Anchor,
    Canvas,
)
from gemmladder.pictures.memory import Region
from gemmladder.pictures.trace import Trace, trace

_OPERANDS = ("sA", "sB")
_COLOURS = {"sA": SKY, "sB": ORANGE, "sC": PINK}
_LEFT, _ROW_HEIGHT = 112, 34


def draw(plain: Trace) -> Canvas | None:
    if not plain.regions:
        return None
    maps = {"D = A B": plain}
    with contextlib.suppress(ConfigError):  # these constants may leave no room for C
        if "sC" in plain.source.module.Shared._fields:
            maps["D = A B + C"] = trace(plain.source, addend="full")

    canvas = Canvas()
    canvas.title(
        _title(plain),
        f"{plain.caption}: one block's shared memory, to scale.",
        "Boxes above one another are the same bytes. A step does not use what is grey.",
    )
    scale = (WIDTH - MARGIN - _LEFT) / max(traced.smem_bytes for traced in maps.values())
    for formula, traced in maps.items():
        canvas.heading(f"{formula}: {traced.smem_bytes:,} bytes")
        _map(canvas, traced, scale)
    return canvas


def _title(traced: Trace) -> str:
    operands, *later = layers(traced)
    if not later:
        return "Shared memory holds tiles of A and B; the epilogue needs none"
    if any(region.overlaps(operand) for region in later[0] for operand in operands):
        return "The epilogue reuses the bytes that held A and B"
    return "The epilogue has bytes of its own, so the stages can keep loading"


def layers(traced: Trace) -> list[list[Region]]:
    """The main loop's tensors, then the epilogue's: a new layer where one replaces another."""
    found = [[region for region in traced.regions.values() if region.name in _OPERANDS]]
    for region in traced.regions.values():
        if region.name not in _OPERANDS:
            if len(found) == 1 or any(region.overlaps(other) for other in found[-1]):
                found.append([])
            found[-1].append(region)
    return found


def _map(canvas: Canvas, traced: Trace, scale: float) -> None:
    operands, *later = layers(traced)
    barriers = [
        span
        for span in traced.allocations
        if not any(region.start in span for region in traced.regions.values())
    ]
    names = ["main loop", "epilogue", *["and then"] * len(later)]
    for name, layer in zip(names, [operands, *(later or [[]])], strict=False):
        canvas.text(_LEFT - 10, canvas.y + _ROW_HEIGHT / 2, name, 13, INK, "right")
        canvas.box(_LEFT, canvas.y, traced.smem_bytes * scale, _ROW_HEIGHT, BLANK)
        for region in layer:
            _tensor(canvas, region, scale)
        for span in barriers[:1]:
            canvas.box(_LEFT + span.start * scale, canvas.y, 3, _ROW_HEIGHT, INK, edge="none")
        canvas.y += _ROW_HEIGHT + 4

    previous = -100.0
    edges = {edge for region in traced.regions.values() for edge in (region.start, region.end)}
    for edge in sorted(edges):
        if (x := _LEFT + edge * scale) > previous + 56:
            canvas.line(x, canvas.y - 3, x, canvas.y + 3)
            anchor: Anchor = "right" if x > WIDTH - MARGIN - 20 else "center"
            canvas.text(x, canvas.y + 12, _size(edge), 11, anchor=anchor)
            previous = x
    canvas.y += 22
    entries = {_describe(region): _colour(region) for region in traced.regions.values()}
    canvas.legend(entries | ({"barriers": INK} if barriers else {}))


def _tensor(canvas: Canvas, region: Region, scale: float) -> None:
    stages = region.stages if region.name in _OPERANDS else 1
    width = region.size * scale / stages
    for stage in range(stages):
        label = f"{region.name} {stage}" if stages > 1 else region.name
        x = _LEFT + region.start * scale + stage * width
        canvas.box(x, canvas.y, width, _ROW_HEIGHT, _colour(region), label)


def _colour(region: Region) -> str:
    return _COLOURS.get(region.name, GREEN)


def _describe(region: Region) -> str:
    if region.name in _OPERANDS:
        stages = f"{region.stages} stages of " if region.stages > 1 else ""
        return f"{region.name}: {stages}{region.shape[0]} x {region.shape[1]}"
    return f"{region.name}: {_size(region.size)}"


def _size(size: int) -> str:
    return f"{round(size / 1024, 1):g} KB" if size else "0"
