"""The ladder as a bar chart. No library draws it, so that its bytes depend on the JSON alone.

It has no background, and its colours read on a white page and on a dark one.
"""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from gemmladder.bench.report import Row
from publishing import markdown
from publishing.results import NOT_MEASURED, NotMeasured, Results

_INK, _BAR, _OTHER_BAR = "#737d89", "#3f87e6", "#cf7a1d"
_WIDTH, _ROW, _TOP = 720, 21, 44
_LEFT, _LONGEST_BAR = 176, 480


def ladder(results: Results) -> str:
    try:
        document = results.read("ladder")
    except NotMeasured:
        return _svg(_ROW + 8, [_text(0, _ROW, NOT_MEASURED)])
    rows = document["rows"]
    scale = _LONGEST_BAR / max(1, *(row.get("ratio", 0) for row in rows))
    shape, bottom, cublas = markdown.shape(document["case"]), _TOP + _ROW * len(rows), _LEFT + scale
    title = f"Share of cuBLAS's speed: {shape}, {document['case']['dtype']}, "
    parts = [
        _text(0, 14, title + document["machine"]["gpu"], 'font-weight="600"'),
        _text(cublas, _TOP - 8, "cuBLAS", 'text-anchor="middle"'),
        f'<path d="M{cublas:.1f} {_TOP - 3}V{bottom}" stroke="{_INK}" stroke-dasharray="3 3"/>',
    ]
    for i, row in enumerate(rows):
        parts += _bar(row, _TOP + _ROW * i, scale, shape)
    return _svg(bottom + 4, parts)


def _bar(row: Row, top: int, scale: float, usual_shape: str) -> Iterator[str]:
    baseline = top + 13
    yield _text(0, baseline, row["lesson"])
    if "ratio" not in row:
        note = f"not run: {row['skipped']}" if "skipped" in row else "failed"
        yield _text(_LEFT, baseline, note, 'font-style="italic"')
        return
    width, shape = row["ratio"] * scale, markdown.shape(row["case"])
    colour = _BAR if shape == usual_shape else _OTHER_BAR
    yield f'<rect x="{_LEFT}" y="{top}" width="{width:.1f}" height="17" fill="{colour}"/>'
    if shape != usual_shape:
        yield _text(_LEFT + 6, baseline, f"on its own shape, {shape}", 'fill="#000"')
    end = scale if scale - 50 < width < scale else width  # a label keeps clear of cuBLAS's line
    yield _text(_LEFT + end + 6, baseline, f"{row['ratio']:.1%}")


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}'.rstrip() + f">{escape(text)}</text>"


def _svg(height: int, parts: list[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="14" fill="{_INK}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
