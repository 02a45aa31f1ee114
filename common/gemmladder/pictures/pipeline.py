"""pipeline.svg: a schematic timeline of the main loop."""

from gemmladder.pictures import canvas as colours
from gemmladder.pictures.canvas import INK, MARGIN, WIDTH, Canvas
from gemmladder.pictures.roles import Roles, named
from gemmladder.pictures.timeline import Timeline, Work, play
from gemmladder.pictures.trace import Trace

_LEFT = 176
_WARPS_HEIGHT, _BUFFER_HEIGHT = 30, 20
_COLOURS = {
    Work.ASK: colours.BLUE,
    Work.TRAVEL: colours.SKY,
    Work.READY: colours.BLANK,
    Work.WRITE: colours.YELLOW,
    Work.MULTIPLY: colours.ORANGE,
    Work.EXCHANGE: colours.PINK,
    Work.EPILOGUE: colours.GREEN,
    Work.STORE: colours.YELLOW,
}


def draw(trace: Trace) -> Canvas | None:
    """None for a kernel in which nothing overlaps."""
    roles, tile = trace.roles, trace.regions.get("sA")
    if not roles or not tile or len(tile.shape) < 3:
        return None
    split = trace.source.constants.get("SPLIT", 1) if roles.exchanges_sums else 1
    timeline = play(roles, tile.stages, split)
    title, note = _story(roles, tile.stages, split)

    canvas = Canvas()
    canvas.title(
        title,
        f"{trace.caption}. Schematic: the stages and warps are the kernel's; no width is measured.",
        note,
    )
    _lanes(canvas, timeline)
    shown = {step.work for step in timeline.steps}
    entries = {work.value: colour for work, colour in _COLOURS.items() if work in shown}
    barrier = "cluster barrier" if roles.exchanges_sums else "barrier"
    canvas.legend(entries | ({barrier: INK} if timeline.barriers else {}))
    return canvas


def _story(roles: Roles, stages: int, split: int) -> tuple[str, str]:
    """The title, and a line on how to read the picture."""
    numbers = "A number is a k-tile, counted in the order of use."
    tiles = "a, b and c are three tiles of the result; b2 is k-tile 2 of tile b."
    if roles.exchanges_sums and split > 1:
        return (
            f"{split} blocks share one tile's K, then exchange their sums",
            f"{numbers} Every block has a producer and stages; block 0's are drawn. "
            "At the end each warp sends its sums to the one block that owns its part of the tile.",
        )
    if len(roles.teams) > 1:
        return "One consumer multiplies while the other runs its epilogue", tiles
    if roles.defers_stores:
        return "Loads run on into the next tile, and each result leaves during it", tiles
    if roles.persistent:
        return "Loads run on into the next tile during the epilogue", tiles
    if roles.specialized:
        return (
            f"The producer keeps {stages} stages loading; the consumer never stops to load",
            f"{numbers} The arrows show the first use of each kind of mbarrier.",
        )
    if roles.load == "TMA":
        return (
            "TMA fills the stages, but every warp stops at a barrier before each refill",
            f"{numbers} Only {named(roles.loaders)} asks.",
        )
    if roles.load:
        return f"A ring of {stages} stages: one is multiplied while the rest fill", numbers
    return "The next k-tile travels to registers while this one is multiplied", numbers


def _lanes(canvas: Canvas, timeline: Timeline) -> None:
    scale = (WIDTH - MARGIN - _LEFT) / max(step.end for step in timeline.steps)
    rows, y, after_buffer = {}, canvas.y, False
    for lane in timeline.lanes:
        buffer = lane.startswith(("stage", "registers"))
        y += 3 if buffer and after_buffer else 20
        rows[lane] = y, (height := _BUFFER_HEIGHT if buffer else _WARPS_HEIGHT)
        canvas.text(_LEFT - 10, y + height / 2, lane, 12, INK, "right", bold=not buffer)
        y, after_buffer = y + height, buffer

    for lane, work, start, end, label in timeline.steps:
        top, height = rows[lane]
        x, width = _LEFT + start * scale, (end - start) * scale
        canvas.box(x, top, width, height, _COLOURS[work], label, size=11)
    for lane, time in timeline.barriers:
        top, height = rows[lane]
        canvas.box(_LEFT + time * scale - 1.5, top - 4, 3, height + 8, INK, edge="none")
    for sender, receiver, time, label in timeline.signals:
        x, (start, start_height), (end, end_height) = (
            _LEFT + time * scale,
            rows[sender],
            rows[receiver],
        )
        down = start < end
        start, end = (start + start_height, end) if down else (start, end + end_height)
        canvas.line(x, start, x, end, arrow=True)
        if label:
            canvas.text(x + 7, end + (-10 if down else 10), label, 11, INK)

    canvas.text(_LEFT - 10, y + 18, "time", anchor="right")
    canvas.line(_LEFT, y + 18, WIDTH - MARGIN, y + 18, arrow=True)
    canvas.y = y + 30
