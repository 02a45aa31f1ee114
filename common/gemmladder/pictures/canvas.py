"""A picture as a list of boxes, lines and words. Units are pixels, and y runs down."""

import hashlib
import textwrap
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

WIDTH = 880
MARGIN = 24

# Every picture brings its own light card, so that it reads on a page of any colour.
CARD, INK, MUTED, EDGE, BLANK = "#fafbfc", "#1f2328", "#59636e", "#b6bec7", "#e7ebef"
# Tints of Okabe and Ito's colours, which stay apart under colour blindness. Ink reads on all.
COLOURS = ("#9fd4f3", "#f3c567", "#6ccab0", "#e6b0ce", "#f5ed8a", "#79a9dc", "#ec9a66", "#c4c4c4")
SKY, ORANGE, GREEN, PINK, YELLOW, BLUE, RED, GREY = COLOURS

Anchor = Literal["left", "center", "right"]


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str
    edge: str


class Line(NamedTuple):
    start: tuple[float, float]
    end: tuple[float, float]
    arrow: bool


class Words(NamedTuple):
    x: float
    y: float  # the middle of the line
    text: str
    size: float
    colour: str
    anchor: Anchor
    bold: bool


@dataclass
class Canvas:
    boxes: list[Box] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    words: list[Words] = field(default_factory=list)
    y: float = MARGIN  # where the next part of the picture starts

    @property
    def facts(self) -> str:
        """A digest of what is drawn, which no version of matplotlib changes."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    def box(
        self, x: float, y: float, width: float, height: float, fill: str, label: str = "",
        *, edge: str = CARD, size: float = 12,
    ) -> None:  # fmt: skip
        """A rectangle, with its label if that fits."""
        self.boxes.append(Box(_snap(x), _snap(y), _snap(width), _snap(height), fill, edge))
        if label and 0.58 * size * len(label) <= width:
            colour = CARD if fill == INK else INK
            self.text(x + width / 2, y + height / 2, label, size, colour, "center")

    def line(self, x0: float, y0: float, x1: float, y1: float, *, arrow: bool = False) -> None:
        self.lines.append(Line((_snap(x0), _snap(y0)), (_snap(x1), _snap(y1)), arrow))

    def text(
        self, x: float, y: float, text: str, size: float = 12, colour: str = MUTED,
        anchor: Anchor = "left", *, bold: bool = False,
    ) -> None:  # fmt: skip
        self.words.append(Words(round(x), round(y), text, size, colour, anchor, bold))

    def title(self, text: str, *notes: str) -> None:
        self.text(MARGIN, self.y + 8, text, 18, INK, bold=True)
        self.y += 26
        self.notes(*notes)

    def heading(self, text: str, *notes: str) -> None:
        self.text(MARGIN, self.y + 22, text, 14, INK, bold=True)
        self.y += 34
        self.notes(*notes)

    def notes(self, *notes: str) -> None:
        for line in (line for note in notes for line in textwrap.wrap(note, 120)):
            self.text(MARGIN, self.y + 8, line, 13)
            self.y += 19

    def legend(self, entries: dict[str, str]) -> None:
        """A row of colours, each beside what it means."""
        x: float = MARGIN
        for meaning, colour in entries.items():
            if x + 20 + 6.8 * len(meaning) > WIDTH - MARGIN:
                x, self.y = MARGIN, self.y + 22
            self.box(x, self.y + 6, 14, 14, colour)
            self.text(x + 20, self.y + 13, meaning)
            x += 34 + 6.8 * len(meaning)
        self.y += 26


def _snap(number: float) -> float:
    return round(float(number), 1)
