"""A call of a function that a kernel holds once. The DSL's own functions are always inlined.

The DSL has no word for that, so this speaks to MLIR, the compiler framework beneath it.
"""

from collections.abc import Callable, Sequence

from cutlass import Float32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import func

Body = Callable[[Sequence[cute.TensorSSA], Sequence[Float32]], list[cute.TensorSSA]]


def call(
    name: str, body: Body, vectors: Sequence[cute.TensorSSA], scalars: Sequence[Float32]
) -> list[cute.TensorSSA]:
    """`body(vectors, scalars)`, traced only at the first call of this name.

    All are fp32, and the vectors and results have one shape. `body` can see nothing else.
    """
    shape, arguments = vectors[0].shape, [x.ir_value() for x in (*vectors, *scalars)]

    def as_vectors(values: Sequence[ir.Value]) -> list[cute.TensorSSA]:
        return [cute.TensorSSA(value, shape, Float32) for value in values]

    module = ir.InsertionPoint.current.block.owner.operation
    while module.name != "gpu.module":
        module = module.parent
    if name not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):

            @func.FuncOp.from_py_func(*(x.type for x in arguments), name=name)
            def function(*values: ir.Value) -> list[ir.Value]:
                given = as_vectors(values[: len(vectors)]), [*map(Float32, values[len(vectors) :])]
                return [x.ir_value() for x in body(*given)]

    callee = ir.SymbolTable(module)[name]
    caller = func.CallOp(callee, arguments)
    callee.no_inline = caller.no_inline = True
    return as_vectors(caller.results)
