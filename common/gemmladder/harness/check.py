"""Runs a kernel on guarded inputs, and checks its result and the memory around that."""

from gemmladder.harness.cases import SENTINEL, Case, Operands, guarded
from gemmladder.harness.reference import WrongResult, check, to_tf32
from gemmladder.planning.planner import Kernel
from gemmladder.runtime import gpu

__all__ = ["WrongResult", "check", "check_operands", "to_tf32", "verify"]


def verify(case: Case, kernel: Kernel = None, *, aligned: bool = True) -> None:
    """Run `case` on random inputs and on small integers; check each result and its margin."""
    for integers in (False, True):
        operands = guarded(case, integers=integers, aligned=aligned)
        plan = operands.plan(gpu.describe(operands.a.device.index), kernel)
        sizes = plan.config
        tile = (sizes["TILE_M"], sizes["TILE_N"]) if {"TILE_M", "TILE_N"} <= sizes.keys() else None
        operands.check(operands.run(kernel), exact=integers, tile=tile, precision=plan.precision)
        _check_margin(operands)


def check_operands(
    operands: Operands, *,
    exact: bool = False, tile: tuple[int, int] | None = None, precision: str | None = None,
) -> None:  # fmt: skip
    """Check the `out` of guarded operands, and the sentinels around it."""
    assert operands.out is not None, "these operands are not guarded"
    operands.check(operands.out, exact=exact, tile=tile, precision=precision)
    _check_margin(operands)


def _check_margin(operands: Operands) -> None:
    out, buffer = operands.out, operands.out_buffer
    if out is None or buffer is None:
        return
    margin = buffer.clone()
    margin.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(SENTINEL)
    if (spoiled := margin != SENTINEL).any():
        raise WrongResult(f"{int(spoiled.sum())} sentinels around the result were overwritten")
