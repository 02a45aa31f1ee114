"""An element-wise function as plain data, which can be hashed, stored and evaluated."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from gemmladder.fusion.primitives import COMPARISONS, PRIMITIVES

Value = TypeVar("Value")

INPUT, CONSTANT = "input", "constant"

# The sets of arguments in which a primitive is linear, but for rounding.
_CARRIERS: dict[str, list[set[int]]] = {
    **{name: [{0}] for name in ("neg", "div", "bfloat16", "float16")},
    **{name: [{0, 1}] for name in ("add", "sub")},
    "mul": [{0}, {1}],
    "where": [{1, 2}],
}


class Step(NamedTuple):
    """A primitive of earlier steps, or else an input or a constant, by its number."""

    operation: str
    arguments: tuple[int, ...]


class Expression(NamedTuple):
    """Input 0 is the product, and the others are the operands.

    The constants are run-time values: a kernel is compiled for the steps and the results alone.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]  # which of the steps
    constants: tuple[int, ...] = ()  # fp32 bits, since 0.0 == -0.0, and a NaN equals nothing

    @property
    def inputs(self) -> list[int]:
        """The inputs that it reads."""
        return sorted(step.arguments[0] for step in self.steps if step.operation == INPUT)

    @property
    def operands(self) -> list[int]:
        """The inputs that it reads, but for the product."""
        return [number for number in self.inputs if number]

    @property
    def instructions(self) -> int:
        """What one element costs, roughly."""
        return sum(PRIMITIVES[name].instructions for name, _ in self.steps if name in PRIMITIVES)

    def without_constants(self) -> "Expression":
        return self._replace(constants=(0,) * len(self.constants))

    def evaluate(
        self, inputs: Mapping[int, Value], constants: Sequence[Value], apply: Callable[..., Value]
    ) -> list[Value]:
        """The results, if `apply(name, *arguments)` computes a primitive."""
        values: list[Value] = []
        for operation, arguments in self.steps:
            if operation in (INPUT, CONSTANT):
                values.append((inputs if operation == INPUT else constants)[arguments[0]])
            else:
                values.append(apply(operation, *[values[i] for i in arguments]))
        return [values[i] for i in self.results]

    def in_torch(self, inputs: Mapping[int, Tensor], like: Tensor) -> list[Tensor]:
        """The results as torch computes them, with constants of the type and device of `like`."""
        constants = [like.new_full((), number_of(bits)) for bits in self.constants]
        return self.evaluate(inputs, constants, lambda name, *xs: PRIMITIVES[name].in_torch(*xs))

    def is_proportional_to(self, seed: int) -> bool:
        """Whether every result is the step `seed` times something that does not depend on it."""
        depends, proportional = {seed}, {seed}
        for i, (operation, arguments) in enumerate(self.steps):
            if operation == CONSTANT and not abs(number_of(self.constants[arguments[0]])) > 0:
                proportional.add(i)  # 0 and NaN are any multiple of themselves
            if operation not in PRIMITIVES:
                continue
            if depends.intersection(arguments):
                depends.add(i)
            for carriers in _CARRIERS.get(operation, ()):
                if all(
                    step in proportional if place in carriers else step not in depends
                    for place, step in enumerate(arguments)
                ):
                    proportional.add(i)
        return proportional.issuperset(self.results)

    def select(self, results: Sequence[int]) -> "Expression":
        """The expression of these steps, with only what they need."""
        needed = set(results)
        for i, (operation, arguments) in reversed(list(enumerate(self.steps))):
            if i in needed and operation in PRIMITIVES:
                needed.update(arguments)
        builder, moved = Builder(), dict[int, int]()
        for i in sorted(needed):
            operation, arguments = self.steps[i]
            if operation == INPUT:
                moved[i] = builder.step(INPUT, *arguments)
            elif operation == CONSTANT:
                moved[i] = builder.constant(number_of(self.constants[arguments[0]]))
            else:
                moved[i] = builder.step(operation, *[moved[j] for j in arguments])
        return builder.expression([moved[i] for i in results])


class Builder:
    """Collects steps, each of them once. A value is the index of its step."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}
        self._constants: dict[int, int] = {}

    def step(self, operation: str, *arguments: int) -> int:
        return self._steps.setdefault(Step(operation, arguments), len(self._steps))

    def constant(self, number: float) -> int:
        (bits,) = struct.unpack("i", ctypes.c_float(number))  # which overflows to infinity
        return self.step(CONSTANT, self._constants.setdefault(bits, len(self._constants)))

    def is_comparison(self, step: int) -> bool:
        return list(self._steps)[step].operation in COMPARISONS

    def expression(self, results: Sequence[int]) -> Expression:
        return Expression(tuple(self._steps), tuple(results), tuple(self._constants))


def number_of(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("i", bits))[0])


def operand_name(number: int) -> str:
    """What a `Problem` calls an input, from 1 to 9."""
    return f"c{number}"


def result_name(index: int) -> str:
    """What a `Problem` calls a result, counted from 0."""
    return f"d{index + 1}" if index else "d"
