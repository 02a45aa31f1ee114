"""threads.svg: which thread owns which element."""

import itertools
from collections.abc import Iterator

import numpy as np

from gemmladder.pictures.accesses import READS_FOR_ITSELF, Access, Kind
from gemmladder.pictures.canvas import BLANK, COLOURS, INK, MARGIN, MUTED, WIDTH, Canvas
from gemmladder.pictures.layouts import Ints
from gemmladder.pictures.roles import named
from gemmladder.pictures.trace import Trace

NOBODY = -1
_MAP_SIDE = 128
_ZOOM_X = 216
_ROW_HEIGHT = 16
_BOXES = range(32, 129)  # enough to show a pattern, and few enough to read
_WIDE_CORNERS = ((8, 64), (4, 32), (16, 64))
_SQUARE_CORNERS = ((16, 16), (8, 16), (16, 32))

# In the order of the data's path. B's patterns mirror A's, and are left out.
_HEADINGS = {
    (Kind.WRITE, "sA"): "Copy in: the thread that brings each element of A to shared memory",
    (Kind.READ, "sA"): "Fragments: the thread of warp 0 that loads each element of A for the MMA",
    (Kind.ROW_ADDRESS, "sA"): "ldmatrix, in: each thread of warp 0 points at one 16-byte row of A",
    (Kind.RECEIVE, "sA"): "ldmatrix, out: the thread that receives each element, as the MMA wants",
    (Kind.RESULT, "D"): "Result: the thread that computes each element of D",
    (Kind.WRITE, "sD"): "Result: the thread that fetches each element of D from the accumulator",
    (Kind.ROW_ADDRESS, "sD"): "stmatrix: each thread points at one 16-byte row of D's tile",
    (Kind.READ, "sD"): "Copy out: the thread that takes each element of D to global memory",
}


def draw(trace: Trace) -> Canvas:
    canvas = Canvas()
    canvas.title(
        "Which thread owns which element",
        f"{trace.caption}. A number is a thread, a colour is its warp, and thread 0 is black.",
        "On the left is the block's whole tile; on the right, its top left corner.",
    )
    if (roles := trace.roles) and roles.load == "TMA" and roles.mma in READS_FOR_ITSELF:
        canvas.notes(
            f"No thread holds A or B: {named(roles.loaders)} asks TMA for whole tiles, "
            f"and {roles.mma} reads them in shared memory."
        )
    for key, heading in _HEADINGS.items():
        for access in [a for a in trace.accesses if (a.kind, a.tensor) == key][:1]:
            if (table := owners(access, trace.shape(access.tensor))) is not None:
                canvas.heading(heading, _summary(table))
                _panel(canvas, table, access)
    return canvas


def owners(access: Access, shape: tuple[int, int]) -> Ints | None:
    """The thread that owns each element of a tile.

    Where warps share elements, this shows only warp 0. Where its threads share them too, nobody
    is the owner, and this is None.
    """
    period = (int(access.rows.max()) + 1, int(access.columns.max()) + 1)
    for threads in (len(access.rows), 32):
        rows, columns = access.rows[:threads], access.columns[:threads]
        table = np.full(period, NOBODY)
        table[rows, columns] = np.arange(len(rows))[:, None]
        if (table[rows, columns] == np.arange(len(rows))[:, None]).all():
            down, across = np.indices(shape)
            return table[down % period[0], across % period[1]]
    return None


def _summary(table: Ints) -> str:
    _, _, rows, columns, _ = next(_blocks(table))
    box = "one element" if rows * columns == 1 else f"{rows} x {columns} elements"
    return (
        f"Thread 0 has {np.sum(table == 0)} of the tile's {table.size:,} elements. A box is {box}."
    )


def _panel(canvas: Canvas, table: Ints, access: Access) -> None:
    copies = access.kind in (Kind.WRITE, Kind.READ) and access.instruction != "mma.sync"
    corners = [table[:m, :n] for m, n in (_WIDE_CORNERS if copies else _SQUARE_CORNERS)]
    corner = next((c for c in corners if len(list(_blocks(c))) in _BOXES), corners[-1])
    top = canvas.y + 20
    height = max(_map(canvas, top, table, corner), _zoom(canvas, top, corner))
    across = "N" if access.tensor.endswith("D") else "K"
    canvas.text(MARGIN, top - 10, f"{table.shape[0]} x {table.shape[1]} (M x {across})", 11)
    canvas.y = top + height


def _map(canvas: Canvas, top: float, table: Ints, corner: Ints) -> float:
    """The whole tile by warp, with thread 0's elements and a frame around the corner."""
    scale = _MAP_SIDE / max(table.shape)
    for row, column, rows, columns, warp in _blocks(table // 32):
        x, y = MARGIN + column * scale, top + row * scale
        canvas.box(x, y, columns * scale, rows * scale, _colour(warp), edge="none")
    for row, column, rows, columns, thread in _blocks(table):
        if thread == 0:
            x, y = MARGIN + column * scale, top + row * scale
            canvas.box(x, y, max(columns * scale, 2), max(rows * scale, 2), INK, edge="none")
    height, width = (side * scale for side in corner.shape)
    canvas.box(MARGIN - 1, top - 1, width + 2, height + 2, "none", edge=MUTED)
    return float(len(table) * scale)


def _zoom(canvas: Canvas, top: float, corner: Ints) -> float:
    step = min((WIDTH - MARGIN - _ZOOM_X) / corner.shape[1], 40)
    blocks = list(_blocks(corner))
    narrow = step * blocks[0][3] < 30
    size = 9 if narrow else 11
    for row, column, rows, columns, thread in blocks:
        x, y = _ZOOM_X + column * step, top + row * _ROW_HEIGHT
        fill = INK if thread == 0 else _colour(thread // 32)
        label = "" if thread == NOBODY else str(thread)
        canvas.box(x, y, columns * step, rows * _ROW_HEIGHT, fill, label, size=size)
    for column in sorted({block[1] for block in blocks})[:: 4 if narrow else 1]:
        canvas.text(_ZOOM_X + column * step + 1, top - 10, str(column or "col 0"), 10)
    for row in range(0, len(corner), 4):
        canvas.text(_ZOOM_X - 6, top + (row + 0.5) * _ROW_HEIGHT, f"row {row}", 10, anchor="right")
    return len(corner) * _ROW_HEIGHT


def _colour(warp: int) -> str:
    return BLANK if warp == NOBODY else COLOURS[warp % len(COLOURS)]


def _blocks(table: Ints) -> Iterator[tuple[int, int, int, int, int]]:
    """Rectangles of equal entries, as (row, column, rows, columns, entry)."""
    row = 0
    for line, equal_lines in itertools.groupby(table.tolist()):
        rows, column = len(list(equal_lines)), 0
        for entry, run in itertools.groupby(line):
            columns = len(list(run))
            yield row, column, rows, columns, entry
            column += columns
        row += rows
