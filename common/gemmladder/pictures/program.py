"""A traced kernel as a list of operations, and the value that each integer has in each thread.

This reads the generic text form of the DSL's intermediate code. Asking the DSL's own objects for
their operands would add operations to the finished program.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gemmladder.errors import GemmladderError
from gemmladder.pictures.layouts import Ints

_OPERATION = re.compile(r'\s*(?:(%\d+)(?::\d+)? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_LEAF = re.compile(r"\?(?:{[^}]*})?|-?\d+")
_COMPARISONS = (
    np.equal,
    np.not_equal,
    *(np.less, np.less_equal, np.greater, np.greater_equal) * 2,  # signed, then unsigned
)
_ARITHMETIC: dict[str, Callable[..., Ints]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.floordivsi": np.floor_divide,
    "arith.remsi": np.remainder,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.select": np.where,
    "cute.tuple_add": np.add,
    "cute.tuple_sub": np.subtract,
    "cute.tuple_mul": np.multiply,
    "cute.tuple_div": np.floor_divide,
    "cute.tuple_mod": np.remainder,
}
_CONVERSIONS = (
    "arith.extsi",
    "arith.extui",
    "arith.trunci",
    "cute.deref_arith_tuple_iter",
    "cute.get_iter",
    "cute.get_scalars",
    "cute.to_int_tuple",
    "cute_nvgpu.arch.make_warp_uniform",
)


class UntraceableError(GemmladderError):
    """A lesson computes something that a picture needs in a way that cannot be followed."""


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    operands: list[str]
    text: str  # its attributes and types
    inside: tuple[tuple["Operation", bool], ...]  # each `if` or loop around it; False for `else`

    @property
    def result_type(self) -> str:
        return self.text.rpartition(" -> ")[2]

    def attribute(self, name: str) -> str:
        """The value of an attribute, or "" if there is none."""
        found = re.search(rf'\b{name} = "?([\w-]+)', self.text)
        return found[1] if found else ""


class Program:
    """The first kernel that a lesson launches, as its first block runs it.

    A number that only a launch would give, such as a size or a loop's counter, counts as 0.
    """

    def __init__(self, text: str) -> None:
        self._operations: list[Operation] = []
        self._definitions: dict[str, Operation] = {}
        self._values: dict[str, list[Ints]] = {}
        self._parse(text)
        kernel = next(op for op in self._operations if op.name == "cuda.kernel")
        launch = next(op for op in self._operations if op.name == "cuda.launch_cfg.create")
        self.body = [op for op in self._operations if (kernel, True) in op.inside]
        self.threads = np.arange(int(self._definitions[launch.operands[0]].attribute("value")))

    def find(self, name: str, containing: str = "") -> list[Operation]:
        """The kernel's operations of one kind, in order."""
        return [op for op in self.body if op.name == name and containing in op.text]

    def definition(self, value: str) -> Operation | None:
        """The operation that computes `value`, unless it is an argument."""
        return self._definitions.get(value.partition("#")[0])

    def warps_running(self, operation: Operation) -> tuple[int, ...]:
        """The warps that get past every test of the thread's number around `operation`."""
        running = np.ones(len(self.threads), bool)
        for outer, branch in operation.inside:
            if outer.name == "scf.if":
                try:
                    [taken] = self.evaluate(outer.operands[0])
                except UntraceableError:
                    continue  # a test of bounds, which gives no warp a role
                if np.ptp(taken):
                    running &= (taken != 0) == branch
        return tuple(np.unique(self.threads[running] // 32).tolist())

    def evaluate(self, value: str) -> list[Ints]:
        """An integer, or each integer of a tuple, in every thread."""
        if value not in self._values:
            with np.errstate(divide="ignore"):
                leaves = self._compute(value)
            self._values[value] = [np.zeros_like(self.threads) + leaf for leaf in leaves]
        return self._values[value]

    def _compute(self, value: str) -> list[Ints] | list[int]:
        if not (op := self.definition(value)):
            return [0]
        if op.name == "cute.get_leaves":
            leaves, index = self.evaluate(op.operands[0]), int(value.partition("#")[2] or 0)
            return leaves[index : index + 1] or [0]
        inputs = [leaf for operand in op.operands for leaf in self.evaluate(operand)]
        match op.name:
            case "nvvm.read.ptx.sreg.tid.x":
                return [self.threads]
            case "nvvm.read.ptx.sreg.laneid":
                return [self.threads % 32]
            case "arith.constant" if op.attribute("value").lstrip("-").isdigit():
                return [int(op.attribute("value"))]
            case "arith.cmpi":
                return [_COMPARISONS[int(op.attribute("predicate"))](*inputs)]
            case "cute.make_coord" | "cute.make_int_tuple":  # its type holds the static leaves
                return [
                    inputs.pop(0) if leaf[0] == "?" else np.array(int(leaf))
                    for leaf in _LEAF.findall(op.result_type)
                ]
            case "cute.slice" if op.result_type.endswith('"():()">'):  # one element's coordinate
                return self.evaluate(op.operands[1])
            case name if name in _CONVERSIONS:
                return inputs
            case name if name in _ARITHMETIC and len(inputs) == len(op.operands):
                return [_ARITHMETIC[name](*inputs)]
        if any(np.ptp(leaf) for leaf in inputs):
            raise UntraceableError(f"the pictures cannot follow a thread's index through {op.name}")
        return [0]

    def _parse(self, text: str) -> None:
        inside: tuple[tuple[Operation, bool], ...] = ()
        for line in text.splitlines():
            if line.strip() == "}, {":
                inside = (*inside[:-1], (inside[-1][0], False))
            elif line.strip().startswith("})"):
                inside = inside[:-1]
            elif found := _OPERATION.match(line):
                result, name, operands, rest = found.groups()
                operation = Operation(name, re.findall(r"%[\w#]+", operands), rest, inside)
                self._operations.append(operation)
                self._definitions[result] = operation
                if rest.endswith("({"):
                    inside = (*inside, (operation, True))
