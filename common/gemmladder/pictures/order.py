"""order.svg: the order in which a persistent grid visits its tiles."""

from gemmladder.pictures.canvas import COLOURS, INK, MARGIN, WIDTH, Canvas
from gemmladder.pictures.trace import Trace

_MOST_SHOWN = 16  # rows, and columns
_LEFT, _ROW_HEIGHT = MARGIN + 48, 24


def draw(trace: Trace) -> Canvas | None:
    """Runs the lesson's own scheduler, on Python's integers."""
    lesson = trace.source.module
    if not hasattr(lesson, "tile_at"):
        return None
    m, n = trace.case.m, trace.case.n
    tile_m, tile_n = lesson.CLUSTER * lesson.TILE_M, lesson.TILE_N
    rows, columns = -(-m // tile_m), -(-n // tile_n)
    schedule = lesson.make_schedule((rows, columns, 1), lesson.BAND // lesson.CLUSTER, divisor=int)
    workers = min(schedule.positions, lesson.SMS // lesson.CLUSTER)
    if hasattr(lesson, "count_workers"):
        workers = lesson.count_workers(schedule.positions, workers)
    worker = f"cluster of {lesson.CLUSTER} blocks" if lesson.CLUSTER > 1 else "block"
    corner = "" if max(rows, columns) <= _MOST_SHOWN else "a corner of "

    canvas = Canvas()
    canvas.title(
        "Tiles of one colour run together, and share their parts of A and B in L2",
        f"{trace.caption}: {corner}a {m} x {n} result on {lesson.SMS} SMs.",
        f"A box is the {tile_m} x {tile_n} tile of one {worker}; its number is its position.",
        f"Worker w of {workers} takes positions w, w + {workers} and so on. Worker 0's are black.",
    )
    top, step = canvas.y + 26, (WIDTH - MARGIN - _LEFT) / _MOST_SHOWN
    for position in range(schedule.positions):
        row, column, _ = lesson.tile_at(schedule, position)
        if max(row, column) < _MOST_SHOWN:
            fill = COLOURS[position // workers % len(COLOURS)] if position % workers else INK
            x, y = _LEFT + column * step, top + row * _ROW_HEIGHT
            canvas.box(x, y, step, _ROW_HEIGHT, fill, str(position))
    shown = min(rows, _MOST_SHOWN)
    for band, row in enumerate(range(0, shown, schedule.band)):
        y = top + row * _ROW_HEIGHT
        canvas.text(_LEFT - 6, y + _ROW_HEIGHT / 2, f"band {band}", 11, anchor="right")
        canvas.line(MARGIN, y, _LEFT + min(columns, _MOST_SHOWN) * step, y)
    canvas.text(_LEFT, top - 11, "M runs down, and N across", 11)
    canvas.y = top + shown * _ROW_HEIGHT + 6
    rounds = range(min(-(-schedule.positions // workers), len(COLOURS)))
    canvas.legend({f"round {i}": COLOURS[i] for i in rounds})
    return canvas
