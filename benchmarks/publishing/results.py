"""Reads the measurements."""

import json
from dataclasses import dataclass
from pathlib import Path

from gemmladder.course.bench.report import Row

NOT_MEASURED = "Not measured yet."


class NotMeasured(Exception):
    """The results lack what a block shows."""


@dataclass(frozen=True)
class Results:
    """A folder with one JSON file for each run."""

    folder: Path

    def has(self, run: str) -> bool:
        return (self.folder / f"{run}.json").exists()

    def path(self, run: str) -> Path:
        if not self.has(run):
            raise NotMeasured(run)
        return self.folder / f"{run}.json"

    def read(self, run: str) -> Row:
        document: Row = json.loads(self.path(run).read_text(encoding="utf-8"))
        if not document["machine"]["gpu"]:  # with no GPU, the ladder only compiles
            raise NotMeasured(run)
        return document

    def card(self, run: str) -> str:
        return str(self.read(run)["machine"]["gpu"])

    def parts(self, run: str) -> list[str]:
        """`run`, and its supplements: "sanitize-21" has a lesson that was measured by itself."""
        paths = (*self.folder.glob(f"{run}.json"), *sorted(self.folder.glob(f"{run}-*.json")))
        return [path.stem for path in paths]

    def rows(self, run: str) -> list[Row]:
        """The rows of all its parts, each with the "gpu" that it was measured on."""
        if not (documents := [self.read(part) for part in self.parts(run)]):
            raise NotMeasured(run)
        return [row | {"gpu": it["machine"]["gpu"]} for it in documents for row in it["rows"]]
