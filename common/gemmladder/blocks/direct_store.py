"""An epilogue that needs no shared memory: each thread stores the values that it holds.

That suits an fp32 result, where a few neighbouring lanes already fill a 32-byte sector.
"""

from cutlass import Boolean, cute

from gemmladder.epilogue import Epilogue, gather

_CHUNK = 16  # values of the addend that are in flight together


def apply_epilogue(
    acc: cute.Tensor, tCcD: cute.Tensor, mC: cute.Tensor | None, epilogue: Epilogue,
    begin: cute.Coord = (0, 0),
) -> None:  # fmt: skip
    """Turn the product into the result, in place. `tCcD` holds each value's (m, n, l).

    What lies before row and column `begin` is a neighbour's. No chunk may lie on both sides.
    """
    chunks, coordinates = (cute.logical_divide(x, cute.make_layout(_CHUNK)) for x in (acc, tCcD))
    for i in range(cute.size(chunks, [1])):
        m, n, _ = coordinates[0, i]
        addend, mine = gather(mC, coordinates[None, i]), (begin[0] <= m) & (begin[1] <= n)
        chunks[None, i].store(epilogue(chunks[None, i].load(), addend, mine))


@cute.jit
def store_if(inside: Boolean, values: cute.Tensor, target: cute.Tensor) -> None:
    if inside:
        cute.autovec_copy(values, target)


def store_runs(
    acc: cute.Tensor, tCcD: cute.Tensor, tCgD: cute.Tensor, run: cute.Layout,
    begin: cute.Coord, end: cute.Coord,
) -> None:  # fmt: skip
    """Store the values that lie from row and column `begin` up to `end`, a run at a time.

    `run` picks those of a thread's values that are neighbours in memory. A run is stored whole or
    not at all.
    """
    acc, tCcD, tCgD = (cute.logical_divide(x, run) for x in (acc, tCcD, tCgD))  # (run, runs)
    values = cute.make_rmem_tensor(cute.size(run), tCgD.element_type)
    for i in range(cute.size(acc, [1])):
        m, n, _ = tCcD[0, i]
        inside = (begin[0] <= m) & (m < end[0]) & (begin[1] <= n) & (n < end[1])
        values.store(acc[None, i].load().reshape(values.shape))
        store_if(inside, values, tCgD[None, i])
