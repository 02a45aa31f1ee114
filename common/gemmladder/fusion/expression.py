"""An element-wise function as plain data, which can be hashed, stored and evaluated."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from gemmladder.fusion.primitives import PRIMITIVES

Value = TypeVar("Value")

INPUT, CONSTANT = "input", "constant"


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
    def numbers(self) -> Sequence[float]:
        """The values of its constants."""
        return array("f", array("i", self.constants).tobytes())

    @property
    def instructions(self) -> int:
        """What one element costs, roughly."""
        return sum(PRIMITIVES[name].instructions for name, _ in self.steps if name in PRIMITIVES)

    @property
    def is_long(self) -> bool:
        """Whether a kernel calls it as a subroutine.

        A thread has up to 256 values. With a copy of a long expression for each, the kernel
        outgrows the instruction cache, and takes minutes to compile.
        """
        return self.instructions > 24

    def without_constants(self) -> "Expression":
        return self._replace(constants=(0,) * len(self.constants))

    def evaluate(
        self, inputs: Mapping[int, Value], constants: Sequence[Value], apply: Callable[..., Value]
    ) -> list[Value]:
        """The results, if `apply(name, *arguments)` computes a primitive."""
        last_use = {j: i for i, it in enumerate(self.steps) if it[0] in PRIMITIVES for j in it[1]}
        values: dict[int, Value] = {}
        for i, (operation, arguments) in enumerate(self.steps):
            if operation not in PRIMITIVES:
                values[i] = (inputs if operation == INPUT else constants)[arguments[0]]
                continue
            values[i] = apply(operation, *[values[j] for j in arguments])
            for j in set(arguments).difference(self.results):
                if last_use[j] == i:
                    del values[j]  # in torch, it is a whole matrix
        return [values[i] for i in self.results]

    def in_torch(self, inputs: Mapping[int, Tensor], like: Tensor) -> list[Tensor]:
        """The results as torch computes them, with constants of the type and device of `like`."""
        constants = [like.new_full((), number) for number in self.numbers]
        return self.evaluate(inputs, constants, lambda name, *xs: PRIMITIVES[name].in_torch(*xs))

    def depending_on(self, inputs: Iterable[int]) -> set[int]:
        """The steps whose values change with any of these inputs."""
        sources, found = {Step(INPUT, (number,)) for number in inputs}, set[int]()
        for i, step in enumerate(self.steps):
            if step in sources or (step.operation in PRIMITIVES and found & set(step.arguments)):
                found.add(i)
        return found

    def needed_by(self, results: Iterable[int], given: Iterable[int] = ()) -> set[int]:
        """These steps and all that they are computed from, back to those that are `given`."""
        needed, given = set(results), set(given)
        for i, (operation, arguments) in reversed(list(enumerate(self.steps))):
            if i in needed and i not in given and operation in PRIMITIVES:
                needed.update(arguments)
        return needed

    def select(self, results: Sequence[int], given: Mapping[int, int]) -> "Expression":
        """The expression of these steps alone. Each step in `given` becomes that input."""
        builder, moved, constants = Builder(), dict[int, int](), list[int]()
        for i in sorted(self.needed_by(results, given)):
            operation, arguments = Step(INPUT, (given[i],)) if i in given else self.steps[i]
            if operation == CONSTANT:
                constants.append(self.constants[arguments[0]])
                arguments = (len(constants) - 1,)
            elif operation != INPUT:
                arguments = tuple(moved[j] for j in arguments)
            moved[i] = builder.step(operation, *arguments)
        return Expression(tuple(builder.steps), tuple(moved[i] for i in results), tuple(constants))


class Builder:
    """Collects steps, each of them once. A value is the index of its step.

    The first constants are `reserved`: they are left at 0, for numbers that each call brings.
    """

    def __init__(self, reserved: int = 0) -> None:
        self.steps: list[Step] = []
        self._places: dict[Step, int] = {}
        self._constants: dict[int, int] = {}
        self._reserved = reserved

    def step(self, operation: str, *arguments: int) -> int:
        if (step := Step(operation, arguments)) not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return self._places[step]

    def constant(self, number: float) -> int:
        place = self._constants.setdefault(bits_of([number])[0], len(self._constants))
        return self.step(CONSTANT, self._reserved + place)

    def expression(self, results: Sequence[int]) -> Expression:
        constants = (0,) * self._reserved + tuple(self._constants)
        return Expression(tuple(self.steps), tuple(results), constants)


def bits_of(numbers: Sequence[float]) -> tuple[int, ...]:
    """Each number in fp32, where a large one overflows to infinity."""
    return tuple(array("i", array("f", numbers).tobytes()))


def operand_name(number: int) -> str:
    """What a `Problem` calls an input. The names sort as the numbers do."""
    return f"c{number:02}"


def result_name(index: int) -> str:
    """What a `Problem` calls a result, counted from 0."""
    return f"d{index + 1}" if index else "d"
