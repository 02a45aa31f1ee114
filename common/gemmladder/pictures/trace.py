"""Everything that the pictures know about a lesson."""

import functools
from dataclasses import dataclass

from gemmladder.catalog import Source
from gemmladder.harness.cases import Case
from gemmladder.harness.options import label
from gemmladder.harness.resources import variant_for
from gemmladder.pictures import memory
from gemmladder.pictures.accesses import Access, accesses
from gemmladder.pictures.memory import Region
from gemmladder.pictures.recording import record
from gemmladder.pictures.roles import Roles, roles


@dataclass(frozen=True)
class Trace:
    source: Source
    case: Case
    regions: dict[str, Region]
    allocations: list[range]
    smem_bytes: int
    accesses: list[Access]
    roles: Roles | None

    @property
    def caption(self) -> str:
        return f"{label(self.source)}, {self.case.dtype}"

    def shape(self, tensor: str) -> tuple[int, int]:
        """The rows and columns of a tile in shared memory, or of "D"."""
        if tensor == "D":
            return self.source.module.TILE_M, self.source.module.TILE_N
        rows, columns = self.regions[tensor].shape[:2]
        return rows, columns


@functools.cache
def trace(source: Source, addend: str | None = None) -> Trace:
    """Trace `source` on its own product, `x @ W.T`: in fp32 if it takes that, else in bf16."""
    dtype = "float32" if "float32" in source.lesson.dtypes else "bfloat16"
    case = Case(*source.lesson.mnk, dtype=dtype, addend=addend, addend_dtype=dtype)
    recording = record(variant_for(source, case))
    return Trace(
        source,
        case,
        memory.regions(recording.program),
        list(memory.allocations(recording.program).values()),
        recording.smem_bytes,
        accesses(recording),
        roles(recording),
    )
