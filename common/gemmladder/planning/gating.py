"""Whether a gated product is one kernel, lesson 17's, or two dense products.

Lesson 17 has tall tiles and never splits K. With few rows, the kernels of `gemm()` do better, even
though the gate then passes through memory.
"""

from gemmladder.planning import families
from gemmladder.planning.device import Device
from gemmladder.planning.problem import Problem


def prefers_one_kernel(problem: Problem, device: Device) -> bool:
    if not families.choices(problem, device):
        return False
    one, *two = (
        min(choice.microseconds for choice in families.choices(it, device))
        for it in (problem, *_two_products(problem))
    )
    return one <= sum(two)


def _two_products(problem: Problem) -> tuple[Problem, Problem]:
    """The gate in fp32, and the up projection, which reads the gate as it would an addend."""
    a, gate = problem.a, problem.d._replace(dtype="float32")
    up = {"a": a, "b": problem.operands["up_weight"], "c": gate, "d": problem.d}
    return Problem({"a": a, "b": problem.b, "d": gate}), Problem(up, problem.formula)
