"""banks.svg: the bank of each element in shared memory, and what one access costs."""

from dataclasses import dataclass

import numpy as np

from gemmladder.lesson import VECTOR_BYTES
from gemmladder.pictures.accesses import Access, Kind
from gemmladder.pictures.canvas import BLANK, COLOURS, INK, MARGIN, WIDTH, Canvas
from gemmladder.pictures.layouts import Ints
from gemmladder.pictures.memory import Region
from gemmladder.pictures.trace import Trace

BANKS, BANK_BYTES = 32, 4
_PANEL = (WIDTH - 2 * MARGIN) // 2
_LABELS, _ROW_HEIGHT = 48, 22


@dataclass(frozen=True)
class Probe:
    """The elements of a tile that shared memory is asked for together."""

    region: Region
    rows: Ints
    columns: Ints
    who: str

    def passes(self, addresses: Ints) -> int:
        """The most different words in any one bank."""
        words = np.unique(addresses[self.rows, self.columns] // BANK_BYTES)
        return int(np.bincount(words % BANKS).max())


def draw(trace: Trace) -> Canvas | None:
    if not (probe := worst_probe(trace)):
        return None
    real, plain = probe.region.addresses, plain_addresses(probe.region)
    offsets = real - probe.region.start
    remedy = "padding" if np.array_equal(offsets, probe.region.unswizzled) else "swizzle"
    panels = {f"Without the {remedy}": plain, f"With the {remedy}": real}
    if np.array_equal(offsets, plain):
        panels = {"With neither swizzle nor padding": real}
    before, after = probe.passes(plain), probe.passes(real)

    canvas = Canvas()
    canvas.title(
        f"The {remedy} turns {_count(before)} over the banks into {after}"
        if after < before
        else f"One access takes {_count(after)} over the banks",
        f"{trace.caption}: a corner of {probe.region.name}. A box's numbers are its banks.",
        f"Coloured: {probe.who}.",
        "Each of the 32 banks serves one 4-byte word in a pass, so boxes in one bank take turns.",
    )
    top = canvas.y
    for i, (heading, addresses) in enumerate(panels.items()):
        x = MARGIN + i * _PANEL
        verdict = f"{heading}: {_count(probe.passes(addresses))}"
        canvas.text(x + _LABELS, top + 22, verdict, 14, INK, bold=True)
        canvas.y = _grid(canvas, x, top + 58, probe, addresses)
    return canvas


def plain_addresses(region: Region) -> Ints:
    """The tile's elements in the same order, with no swizzle and no gaps."""
    ranks = region.unswizzled.argsort(axis=None).argsort()
    return ranks.reshape(region.shape[:2]) * region.element_bytes


def worst_probe(trace: Trace) -> Probe | None:
    """The main loop's access that would conflict the most in a plain layout."""
    probes = [
        _first_request(access, trace.regions[access.tensor])
        for access in trace.accesses
        if access.tensor in ("sA", "sB") and access.kind is not Kind.RECEIVE
    ]
    if not probes and trace.roles and "sA" in trace.regions:
        rows, columns = np.indices((8, VECTOR_BYTES // trace.regions["sA"].element_bytes))
        who = f"8 rows of 16 bytes, the unit in which {trace.roles.mma} takes its operands"
        return Probe(trace.regions["sA"], rows, columns, who)
    return max(probes, key=lambda probe: probe.passes(plain_addresses(probe.region)), default=None)


def _first_request(access: Access, region: Region) -> Probe:
    """The first instruction of warp 0. A wide one is served 128 bytes' worth of lanes at a time."""
    values = 1 if access.by_hand else VECTOR_BYTES // region.element_bytes
    first = region.unswizzled[access.rows[0], access.columns[0]]
    while not np.array_equal(first[:values] - first[0], np.arange(values) * region.element_bytes):
        values //= 2
    lanes = min(32, BANKS * BANK_BYTES // (values * region.element_bytes))
    kind = "store" if access.kind is Kind.WRITE else "load"
    name = "ldmatrix" if access.kind is Kind.ROW_ADDRESS else kind
    who = f"what {lanes} threads of a warp touch together in one {name}"
    return Probe(region, access.rows[:lanes, :values], access.columns[:lanes, :values], who)


def _grid(canvas: Canvas, left: float, top: float, probe: Probe, addresses: Ints) -> float:
    """Returns the grid's lower edge. A box is one fp32 element, or 16 bytes of narrower ones."""
    size = probe.region.element_bytes
    group = 1 if size == BANK_BYTES else VECTOR_BYTES // size
    touched = np.zeros(addresses.shape, bool)
    touched[probe.rows, probe.columns // group] = True
    rows = min(max(8, int(probe.rows.max()) + 1), addresses.shape[0])
    boxes = min(max(8, int(probe.columns.max()) // group + 1), addresses.shape[1] // group)
    step = min((_PANEL - _LABELS - 8) / boxes, 64)
    for row in range(rows):
        y = top + row * _ROW_HEIGHT
        canvas.text(left + _LABELS - 6, y + _ROW_HEIGHT / 2, f"row {row}", 11, anchor="right")
        for box in range(boxes):
            banks = addresses[row, box * group : (box + 1) * group] // BANK_BYTES % BANKS
            fill = COLOURS[banks[0] // 4] if touched[row, box] else BLANK
            canvas.box(
                left + _LABELS + box * step, y, step, _ROW_HEIGHT, fill, _span(banks), size=11
            )
    for box in range(0, boxes, 1 if step > 30 else 4):
        columns = _span(np.arange(box * group, (box + 1) * group))
        canvas.text(left + _LABELS + (box + 0.5) * step, top - 10, columns, 11, anchor="center")
    canvas.text(left + _LABELS - 6, top - 10, "k", 11, anchor="right")
    return top + rows * _ROW_HEIGHT


def _span(numbers: Ints) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _count(passes: int) -> str:
    return "1 pass" if passes == 1 else f"{passes} passes"
