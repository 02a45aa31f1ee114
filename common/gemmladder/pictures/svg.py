"""Writes a canvas as a small SVG file, in which text stays text."""

import io
import re
from collections import Counter

from gemmladder.errors import GemmladderError
from gemmladder.pictures.canvas import CARD, EDGE, INK, MARGIN, WIDTH, Canvas

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import FancyArrow, FancyBboxPatch, PathPatch
    from matplotlib.path import Path
    from matplotlib.transforms import Affine2D
except ImportError:
    raise GemmladderError(
        "drawing needs matplotlib: pip install matplotlib, or install gemmladder[pictures]"
    ) from None

_POINTS_PER_INCH = 72  # so one of the canvas's pixels is one unit of the file
_STYLE = re.compile(r' style="([^"]*)"')
_FONTS = "font-family:Helvetica,Arial,'DejaVu Sans',sans-serif"


def render(canvas: Canvas) -> str:
    """The file's text, which holds the canvas's title and its digest of facts."""
    file = io.StringIO()
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # a reader's own style must not reach the picture
        matplotlib.rcParams["svg.fonttype"] = "none"  # text, not outlines
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        metadata["Title"] = canvas.words[0].text
        _figure(canvas).savefig(file, format="svg", transparent=True, metadata=metadata)
    return _shrink(file.getvalue()).replace("</svg>", f"<!-- facts {canvas.facts} -->\n</svg>")


def _figure(canvas: Canvas) -> Figure:
    height = round(canvas.y) + MARGIN
    figure = Figure((WIDTH / _POINTS_PER_INCH, height / _POINTS_PER_INCH), frameon=False)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
    axes.set_axis_off()
    card = FancyBboxPatch((9, 9), WIDTH - 18, height - 18, "round,pad=8", fc=CARD, ec=EDGE)
    axes.add_artist(card)

    # All the boxes of one style make one path. Ink goes on top.
    styles = dict.fromkeys((box.fill, box.edge) for box in canvas.boxes)
    for fill, edge in sorted(styles, key=lambda style: INK in style):
        outlines = (
            Path.unit_rectangle().transformed(Affine2D().scale(w, h).translate(x, y))
            for x, y, w, h, *style in canvas.boxes
            if style == [fill, edge]
        )
        path = Path.make_compound_path(*outlines)
        axes.add_artist(PathPatch(path, fc=fill, ec=edge, lw=2 if edge == INK else 1))
    for (x0, y0), (x1, y1), arrow in canvas.lines:
        head = 6 if arrow else 0
        line = FancyArrow(x0, y0, x1 - x0, y1 - y0, width=0, head_width=head, head_length=head,
                          length_includes_head=True, color=INK)  # fmt: skip
        axes.add_artist(line)
    for x, y, text, size, colour, anchor, bold in canvas.words:
        weight = "bold" if bold else "normal"
        axes.text(x, round(y + 0.36 * size), text, size=size, c=colour, ha=anchor, weight=weight)
    for artist in axes.get_children():
        artist.set_clip_on(False)
    return figure


def _shrink(svg: str) -> str:
    """The same picture in far fewer bytes: matplotlib spells out every style and digit."""
    svg = svg[svg.index("<svg") :].replace('pt"', '"', 2)
    unused = r'<(metadata|defs)>.*?</\1>|</?g\b[^>]*>| transform="rotate\(-?0 [^"]*"'
    svg = re.sub(unused, "", svg, flags=re.DOTALL)
    svg = re.sub(r"\d+\.\d{2,}(?![^<>]*</)", lambda n: f"{round(float(n[0]), 1):g}", svg)
    svg = re.sub(r"\s+", " ", svg)
    svg = re.sub(r"M (\S+) (\S+) L (\S+) \2 L \3 (\S+) L \1 \4 z ", r"M\1 \2H\3V\4H\1z", svg)
    return _with_style_sheet(svg).replace("> <", ">\n<").strip() + "\n"


def _with_style_sheet(svg: str) -> str:
    """Turn each style into a class. The commonest style of text needs none."""
    [(usual, _)] = Counter(re.findall(r'<text style="([^"]*)"', svg)).most_common(1)
    svg = svg.replace(f'<text style="{usual}"', "<text")
    styles = list(dict.fromkeys(_STYLE.findall(svg)))
    svg = _STYLE.sub(lambda style: f' class="s{styles.index(style[1])}"', svg)
    rules = "".join(f".s{i}{{{style}}}" for i, style in enumerate(styles))
    sheet = re.sub(r"font-family: [^;]*; ", "", f"text{{{usual}}}{rules}")
    return svg.replace("</title>", f"</title> <style>text{{{_FONTS}}}{sheet}</style>")
