"""Where a traced kernel's tensors lie in shared memory."""

import re
from dataclasses import dataclass

from gemmladder.pictures import layouts
from gemmladder.pictures.layouts import Ints
from gemmladder.pictures.program import Operation, Program, UntraceableError
from gemmladder.pictures.recording import FIELD
from gemmladder.planning.placement import round_up


@dataclass(frozen=True)
class Region:
    """A tensor of the lesson's `Shared`."""

    name: str
    start: int  # in bytes, as is `size`
    size: int
    type: str  # as the DSL prints it, with its layout and its swizzle

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def element_bytes(self) -> int:
        return _element_bytes(self.type)

    @property
    def shape(self) -> tuple[int, ...]:
        return layouts.offsets(self.type).shape

    @property
    def stages(self) -> int:
        return self.shape[2] if len(self.shape) == 3 else 1

    @property
    def unswizzled(self) -> Ints:
        """The byte offset of each element of the first stage, before any swizzle."""
        return layouts.offsets(self.type).reshape(*self.shape[:2], -1)[..., 0] * self.element_bytes

    @property
    def addresses(self) -> Ints:
        """The address of each element of the first stage."""
        return self.start + layouts.swizzled(self.type, self.unswizzled, self.element_bytes)

    def overlaps(self, other: "Region") -> bool:
        return self.start < other.end and other.start < self.end


def allocations(program: Program) -> dict[Operation, range]:
    """The bytes of each allocation. They follow one another, each at its alignment."""
    found, end = {}, 0
    for allocation in program.find("cute.memref.alloca", ", smem"):
        aligned = re.search(r"align<(\d+)>", allocation.result_type)
        start = round_up(end, int(aligned[1]) if aligned else 1)
        end = start + layouts.offsets(allocation.result_type).size
        found[allocation] = range(start, end)
    return found


def regions(program: Program) -> dict[str, Region]:
    """Every tensor that the lesson's `allocate` returned, by name."""
    spans = allocations(program)
    tensors = {op: _origin(program, op) for op in program.body if op.attribute(FIELD)}
    found = {}
    for tensor, (allocation, offset) in tensors.items():
        name, span = tensor.attribute(FIELD), spans[allocation]
        if sum(other is allocation for other, _ in tensors.values()) == 1:
            size = len(span) - offset  # its own allocation, even where a warp sees just its part
        else:
            elements = int(layouts.offsets(tensor.result_type).max()) + 1
            size = elements * _element_bytes(tensor.result_type)
        found[name] = Region(name, span.start + offset, size, tensor.result_type)
    return found


def _origin(program: Program, tensor: Operation) -> tuple[Operation, int]:
    """The allocation that `tensor` points into, and how many bytes in."""
    step: Operation | None = tensor
    offset = 0
    while step and step.operands:
        if step.name == "cute.add_offset":
            [elements] = program.evaluate(step.operands[1])
            offset += int(elements[0]) * _element_bytes(step.result_type)
        step = program.definition(step.operands[0])
    if not step or step.name != "cute.memref.alloca":
        raise UntraceableError(f"{tensor.attribute(FIELD)} does not come from a SmemAllocator")
    return step, offset


def _element_bytes(type_text: str) -> int:
    """2 for "!cute.memref<bf16, ...>"."""
    return int(re.findall(r"<\D+(\d+)", type_text)[0]) // 8
