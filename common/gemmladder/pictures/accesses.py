"""Which thread of a traced kernel touches which element of a tile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from gemmladder.pictures import layouts
from gemmladder.pictures.layouts import Ints
from gemmladder.pictures.program import Operation, Program
from gemmladder.pictures.recording import FIELD, Recording


class Kind(Enum):
    WRITE = auto()  # a thread writes these elements to shared memory
    READ = auto()  # or reads them from there
    ROW_ADDRESS = auto()  # it points `ldmatrix` or `stmatrix` at them
    RECEIVE = auto()  # `ldmatrix` leaves them in its registers
    RESULT = auto()  # it computes them


@dataclass(frozen=True)
class Access:
    """A pattern of (threads, values), which repeats until it covers the tile."""

    kind: Kind
    tensor: str  # a field of the lesson's `Shared`, or "D"
    rows: Ints
    columns: Ints
    instruction: str = ""  # unless it is a plain load, store or multiply-add
    by_hand: bool = False  # the kernel indexes each element itself


_INSTRUCTIONS = {
    "atom.simt_async_copy": "cp.async",
    "atom.ldsm": "ldmatrix",
    "atom.stsm": "stmatrix",
    "atom.tmem_load": "tcgen05.ld",
    "sm80.mma": "mma.sync",
    "sm90.mma": "WGMMA",
    "sm100.mma": "tcgen05.mma",
    "atom.tma_load": "TMA",
}
READS_FOR_ITSELF = ("WGMMA", "tcgen05.mma")
"""The MMAs whose operands pass through no thread."""


def instruction(operation: Operation) -> str:
    """What a copy or an MMA issues, or "" for plain loads, stores and multiply-adds."""
    return next((name for key, name in _INSTRUCTIONS.items() if key in operation.text), "")


def shared_name(program: Program, value: str) -> str:
    """The name of `value` if it is a tensor of the lesson's `Shared`, else ""."""
    definition = program.definition(value)
    return definition.attribute(FIELD) if definition else ""


def accesses(recording: Recording) -> list[Access]:
    """Every pattern in which the kernel's threads touch a whole tile."""
    found = [*_indexed_by_hand(recording.program), *_result(recording)]
    for partition, tiled in recording.tiled.items():
        if tensor := shared_name(recording.program, partition.operands[1]):
            of = _of_copy if "tiler_mn" in tiled else _of_mma
            found += of(partition, tensor, tiled)
    return found


def _of_copy(partition: Operation, tensor: str, tiled: dict[str, str]) -> Iterator[Access]:
    down, across = layouts.tiler(tiled["tiler_mn"])
    issued = instruction(partition)

    def access(kind: Kind, side: str) -> Access:
        columns, rows = np.divmod(layouts.offsets(tiled[f"layout_{side}_tv_tiled"]), len(down))
        return Access(kind, tensor, down[rows], across[columns], issued)

    kind, side = (Kind.READ, "src") if partition.name.endswith("_S") else (Kind.WRITE, "dst")
    yield access(Kind.ROW_ADDRESS if issued.endswith("matrix") else kind, side)
    if issued == "ldmatrix":
        yield access(Kind.RECEIVE, "dst")


def _of_mma(partition: Operation, tensor: str, tiled: dict[str, str]) -> Iterator[Access]:
    operand = "abc"[int(partition.attribute("operand_id"))]
    if instruction(partition) not in READS_FOR_ITSELF and operand != "c":
        yield Access(Kind.READ, tensor, *_mma_pattern(tiled, operand), instruction(partition))


def _mma_pattern(tiled: dict[str, str], operand: str) -> tuple[Ints, Ints]:
    """The rows and the columns of operand "a", "b" or "c" that each thread of an MMA holds."""
    tables = {name: layouts.offsets(tiled[f"layout_{name}_tv_tiled"]) for name in "abc"}
    mk, nk, mn = (int(table.max()) + 1 for table in tables.values())
    m = math.isqrt(mk * mn // nk)
    columns, rows = np.divmod(tables[operand], mn // m if operand == "b" else m)
    return rows, columns


def _result(recording: Recording) -> Iterator[Access]:
    """Who computes each element of D, unless the accumulator is in no thread's registers."""
    program = recording.program
    if not (partitions := program.find("cute.tiled.mma.partition")):
        yield _at(program, Kind.RESULT, "D", program.find("cute.memref.store", ", gmem"))
        return
    rows, columns = _mma_pattern(recording.tiled[partitions[0]], "c")
    if shared_name(program, partitions[0].operands[1]) == "sB":  # the MMA computes B A^T
        rows, columns = columns, rows
    if len(rows) > 1:
        yield Access(Kind.RESULT, "D", rows, columns, instruction(partitions[0]))


def _indexed_by_hand(program: Program) -> Iterator[Access]:
    """Accesses such as `sA[row, k]`, which go through no partition."""
    for kind, name in ((Kind.WRITE, "cute.memref.store"), (Kind.READ, "cute.memref.load")):
        by_tensor: dict[str, list[Operation]] = {}
        for operation in program.find(name, ", smem"):
            if tensor := shared_name(program, operation.operands[0]):
                by_tensor.setdefault(tensor, []).append(operation)
        for tensor, operations in by_tensor.items():
            yield _at(program, kind, tensor, operations)


def _at(program: Program, kind: Kind, tensor: str, operations: list[Operation]) -> Access:
    coordinates = [program.evaluate(operation.operands[1])[:2] for operation in operations]
    rows, columns = np.moveaxis(np.array(coordinates), 0, -1)
    return Access(kind, tensor, rows, columns, by_hand=True)
