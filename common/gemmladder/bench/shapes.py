"""The products to measure: the packaged ones, or those of a CSV file."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmladder.errors import ArgumentError
from gemmladder.harness.cases import LAYOUTS, Case
from gemmladder.lesson import ALL_TYPES

_REQUIRED = ("m", "n", "k")
_DEFAULTS = {"group": "shapes", "dtype": "bfloat16", "layout": "rc"}


@dataclass(frozen=True)
class Shape:
    group: str
    case: Case
    on_host: bool = False  # time the Python call, not the kernel


_BEYOND_CSV = (
    Shape("fused", Case(4096, 4096, 4096, addend="full", out_dtype="float32")),
    Shape("fused", Case(4096, 4096, 1024, addend="full", out_dtype="float32")),
    Shape(
        "fused",
        Case(4096, 4096, 1024, addend="row", addend_dtype="bfloat16", activation="gelu_tanh"),
    ),
    Shape("fp32", Case(5120, 5120, 5120, "float32", "rr")),
    Shape("host", Case(128, 128, 128), on_host=True),
)


def packaged() -> list[Shape]:
    return [*read(Path(__file__).with_name("shapes.csv")), *_BEYOND_CSV]


def select(shapes: Sequence[Shape], groups: Sequence[str] | None) -> list[Shape]:
    """The shapes of `groups`, each of which may be a list with commas; with none, all of them."""
    known = list(dict.fromkeys(shape.group for shape in shapes))
    wanted = [name.strip() for group in groups or () for name in group.split(",")] or known
    for name in wanted:
        if name not in known:
            raise ArgumentError(f"there is no group {name!r}; choose from {', '.join(known)}")
    return [shape for shape in shapes if shape.group in wanted]


def read(path: Path) -> list[Shape]:
    """The rows of a CSV file with the columns m, n, k and, if it likes, group, dtype, layout."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeDecodeError, csv.Error):
        raise ArgumentError(f"{path} is not a CSV file in UTF-8") from None
    lines = [(number, cells) for number, cells in lines if any(cells)]
    if not lines:
        raise ArgumentError(f"{path} is empty; it needs a header such as m,n,k and a line below")

    shapes = []
    header = [name.lower() for name in lines[0][1]]
    for number, cells in lines:
        try:
            if number == lines[0][0]:
                _check_header(header)
            else:
                shapes.append(_shape(header, cells))
        except ArgumentError as error:
            raise ArgumentError(f"{path}, line {number}: {error}") from None
    if not shapes:
        raise ArgumentError(f"{path} has a header but no shapes")
    return shapes


def _check_header(header: Sequence[str]) -> None:
    expected = f"the columns are {', '.join(_REQUIRED)} and optionally {', '.join(_DEFAULTS)}"
    for name in _REQUIRED:
        if name not in header:
            raise ArgumentError(f"the header has no column {name}; {expected}")
    for name in header:
        if name not in (*_REQUIRED, *_DEFAULTS):
            raise ArgumentError(f"the column {name!r} is unknown; {expected}")
        if header.count(name) > 1:
            raise ArgumentError(f"the column {name} appears twice")


def _shape(header: Sequence[str], cells: Sequence[str]) -> Shape:
    if len(cells) != len(header):
        raise ArgumentError(f"it has {len(cells)} fields, but the header has {len(header)}")
    given = dict(zip(header, cells, strict=True))
    row = given | {name: default for name, default in _DEFAULTS.items() if not given.get(name)}
    for name in _REQUIRED:
        if not row[name].isdecimal() or int(row[name]) < 1:
            raise ArgumentError(f"{name} must be a whole number of at least 1, not {row[name]!r}")
    for name, choices in (("dtype", ALL_TYPES), ("layout", LAYOUTS)):
        if row[name] not in choices:
            raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {row[name]!r}")
    m, n, k = (int(row[name]) for name in _REQUIRED)
    return Shape(row["group"], Case(m, n, k, row["dtype"], row["layout"]))
