"""The element-wise formula that ends every kernel, in fp32.

Usually that is act(alpha * acc + beta * c), and a kernel ends in

    result = epilogue(acc, gather(mC, coords))

The same line serves `fused_gemm`, whose formula is the user's and may have several operands and
results. Those travel together in the place of C, as `Operands`. `gather` then reads them all, and
`epilogue` returns the first result and stores the others itself.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Float32, cute

from gemmladder.activations import ACTIVATIONS
from gemmladder.fusion import subroutine
from gemmladder.fusion.expression import Expression
from gemmladder.fusion.primitives import PRIMITIVES

Values: TypeAlias = cute.TensorSSA

_SUBROUTINE_INSTRUCTIONS = 2048  # at most, if that can be: 32 KB, for the instruction cache


@cute.Tensor.register  # so that it passes a kernel's annotation of mC, which the DSL checks
class Operands(NamedTuple):
    """The matrices of a fused product besides A, B and D. Each is (M, N, L)."""

    inputs: tuple[cute.Tensor, ...]
    outputs: tuple[cute.Tensor, ...]  # the results after the first

    @property
    def stride(self) -> tuple[int | None, ...]:
        """0 along a mode in which none of them varies. Nothing else is known of them as a whole."""
        strides = [_static_strides(mX) for mX in (*self.inputs, *self.outputs)]
        return tuple(0 if all(it[mode] == 0 for it in strides) else None for mode in range(2))


class Gathered(NamedTuple):
    """A thread's values of each input of some `Operands`, and where its further results go."""

    inputs: list[Values]
    outputs: tuple[cute.Tensor, ...]
    coords: cute.Tensor


@dataclass(frozen=True)
class Epilogue:
    """The scalars of one call, and the activation or expression that the kernel is compiled for."""

    alpha: Float32
    beta: Float32
    activation: cutlass.Constexpr[str | None]
    expression: cutlass.Constexpr[Expression | None] = None  # takes the place of the three above
    constants: tuple[Float32, ...] = ()  # the expression's

    def __call__(
        self, acc: Values, addend: Values | Gathered | None, mine: Boolean = True
    ) -> Values:
        """The result in fp32. The kernel rounds it, once, as it stores it.

        A kernel that will drop these values, though they lie inside D, must say so with `mine`.
        """
        if not isinstance(addend, Gathered):
            return self.results(acc, [] if addend is None else [addend])[0]
        first, *others = self.results(acc, addend.inputs)
        for mX, values in zip(addend.outputs, others, strict=False):
            scatter(values, mX, addend.coords, mine)
        return first

    def results(self, acc: Values, inputs: list[Values]) -> list[Values]:
        """Every result, for a kernel that reads and stores all the matrices itself.

        After an activation comes its input, which is stored if there is a matrix for it.
        """
        inputs = [x.to(Float32).reshape(acc.shape) for x in inputs]
        if self.expression is not None:
            evaluate = _call if self.expression.is_long else _evaluate
            return evaluate(self.expression, [acc, *inputs], self.constants)
        x = acc * self.alpha
        if inputs:
            x = x + inputs[0] * self.beta
        return [ACTIVATIONS[self.activation].fused(x, cute), x] if self.activation else [x]


def _evaluate(
    expression: Expression, inputs: Sequence[Values], constants: Sequence[Float32]
) -> list[Values]:
    return expression.evaluate(
        dict(zip((0, *expression.operands), inputs, strict=True)),
        [cute.full_like(inputs[0], constant) for constant in constants],
        lambda name, *arguments: PRIMITIVES[name].in_kernel(*arguments, cute),
    )


def _call(
    expression: Expression, inputs: Sequence[Values], constants: Sequence[Float32]
) -> list[Values]:
    """`_evaluate`, as calls of one subroutine that takes a few values at a time.

    A loop would not do: registers cannot be indexed at run time.
    """
    size = cute.size(inputs[0].shape)
    fitting = max(_SUBROUTINE_INSTRUCTIONS // expression.instructions, 1)
    width = next(it for it in (8, 4, 2, 1) if it <= fitting and size % it == 0)
    groups = [x.reshape((width, size // width)) for x in inputs]
    targets = [cute.make_rmem_tensor(groups[0].shape, Float32) for _ in expression.results]
    name, body = f"expression_of_{width}", functools.partial(_evaluate, expression)
    for i in range(size // width):
        results = subroutine.call(name, body, [x[None, i] for x in groups], constants)
        for target, result in zip(targets, results, strict=True):
            target[None, i].store(result)
    return [target.load().reshape(inputs[0].shape) for target in targets]


def operands_of(mC: cute.Tensor | Operands | None) -> Operands:
    """An ordinary addend is the only input, and D the only result."""
    return mC if isinstance(mC, Operands) else Operands(() if mC is None else (mC,), ())


def is_row_major(tensor: cute.Tensor | None) -> bool:
    """Whether this is a whole matrix with aligned, contiguous rows, to be moved tile by tile."""
    return _static_strides(tensor) == (None, 1)


def is_column_major(tensor: cute.Tensor | None) -> bool:
    """The same, with contiguous columns."""
    return _static_strides(tensor) == (1, None)


def is_row_bias(tensor: cute.Tensor | None) -> bool:
    """Whether one contiguous row stands for all the rows."""
    return _static_strides(tensor) == (0, 1)


def _static_strides(tensor: cute.Tensor | None) -> tuple[int | None, ...]:
    strides = () if tensor is None else tensor.stride[:2]
    return tuple(step if isinstance(step, int) else None for step in strides)


def gather(mC: cute.Tensor | Operands | None, coords: cute.Tensor) -> Values | Gathered | None:
    """Read the addend at a thread's (m, n, l) coordinates, straight from global memory.

    A bias has a stride of 0 at compile time, so its repeated reads fold into one. Coordinates past
    the edge read the last row or column instead: their results are never stored.
    """
    if mC is None:
        return None
    if isinstance(mC, Operands):
        return Gathered([gather(mX, coords) for mX in mC.inputs], mC.outputs, coords)
    rows, columns, _ = mC.shape
    values = cute.make_rmem_tensor(coords.shape, mC.element_type)
    for i in range(cute.size(coords)):
        m, n, batch = coords[i]
        values[i] = mC[cutlass.min(m, rows - 1), cutlass.min(n, columns - 1), batch]
    return values.load()


@cute.jit
def scatter(values: Values, mX: cute.Tensor, coords: cute.Tensor, mine: Boolean) -> None:
    """Store a thread's values at their coordinates, one by one, unless those lie past the edge."""
    rows, columns, _ = mX.shape
    rounded = cute.make_rmem_tensor(values.shape, mX.element_type)
    rounded.store(values.to(mX.element_type))
    for i in cutlass.range_constexpr(cute.size(coords)):
        m, n, batch = coords[i]
        if (m < rows) & (n < columns) & mine:
            mX[m, n, batch] = rounded[i]
