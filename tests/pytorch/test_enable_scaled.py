"""`enable()` serves torch's scaled product where both take it, and leaves the rest to torch."""

import pytest
import stand_ins
import torch
from on_gpu import capture, integers
from test_enable import assert_as_torch
from torch.nn import functional
from torch.nn.functional import ScalingType

from gemmladder import enable, usage
from gemmladder.pytorch import aten_scaled
from gemmladder.runtime import gpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMED = {
    "tensor": (ScalingType.TensorWise, ScalingType.TensorWise),
    "row": (ScalingType.RowWise, ScalingType.RowWise),
    "block": (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        stand_ins.emulate_cuda_operators(monkeypatch)
    elif reason := gpu.why_torch_is_preferred(torch.device("cuda")):
        pytest.skip(f"enable() leaves this GPU to torch: {reason}")
    return request.param


def operands(device, recipe, m=12, n=144, k=512, types=(E4M3, E4M3)):
    """Small integers and powers of two, in the layouts that torch asks for."""

    def powers(rows, columns):
        return integers(columns, rows, dtype=torch.float32, device=device).exp2().T

    a, b = (integers(size, k, device=device).to(it) for size, it in zip((m, n), types, strict=True))
    blocks = -(-k // 128)
    shapes = {
        "tensor": ((1, 1), (1, 1)), "row": ((m, 1), (1, n)),
        "block": ((m, blocks), (blocks, -(-n // 128))),
    }[recipe]  # fmt: skip
    return a, b.T, *(powers(*shape) for shape in shapes)


def product(a, b, scale_a, scale_b):
    if scale_a.shape[1] > 1:
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[1]]
    return (a.double() * scale_a) @ (b.double() * scale_b)


@pytest.mark.parametrize(
    ("recipe", "types", "dtype", "options"),
    [
        ("tensor", (E4M3, E4M3), torch.bfloat16, {"use_fast_accum": True}),
        ("tensor", (E5M2, E4M3), torch.float32, {}),
        ("row", (E4M3, E4M3), torch.bfloat16, {"bias": True}),
        ("row", (E4M3, E5M2), torch.bfloat16, {}),
        ("block", (E4M3, E4M3), torch.bfloat16, {"bias": True}),
    ],
    ids=str,
)
def test_each_recipe_is_served_in_each_form(device, recipe, types, dtype, options):
    a, b, scale_a, scale_b = given = operands(device, recipe, types=types)
    right = product(*given)
    if "bias" in options:
        options = {"bias": integers(144, device=device)}
        right += options["bias"]
    named = scale_a, NAMED[recipe][0], scale_b, NAMED[recipe][1]
    calls = [
        lambda: torch._scaled_mm(*given, out_dtype=dtype, **options),
        lambda: torch._scaled_mm(*given, out_dtype=dtype, **options, out=right.to(dtype) + 1),
        lambda: torch._scaled_mm(*given, out_dtype=dtype, **options, out=right.to(dtype)[:0]),
        lambda: functional.scaled_mm(a, b, *named, output_dtype=dtype, **options),
    ]
    for call in calls:
        with enable():
            assert torch.equal(call(), right.to(dtype))
        if device == "cuda":  # the CPU's kernel has fewer recipes
            assert_as_torch(call)
    assert set(usage().served) == {"_scaled_mm", "_scaled_mm_v2"} and not usage().left


def test_block_scales_that_are_not_in_whole_fours_along_k(device):
    """torch 2.11's `_scaled_mm` takes these and reads them wrongly. `scaled_mm` wants padding."""
    a, b, scale_a, scale_b = given = operands(device, "block", k=384)
    padded = functional.pad(scale_b.T, (0, 1), value=torch.nan).T
    named = scale_a, NAMED["block"][0], padded, NAMED["block"][1]
    with enable():
        results = scaled(given), functional.scaled_mm(a, b, *named)
    assert all(torch.equal(it, product(*given).bfloat16()) for it in results)


def scaled(given, **options):
    return torch._scaled_mm(*given, **{"out_dtype": torch.bfloat16} | options)


# fmt: off
LEFT = {
    "an FP8 result": lambda on: scaled(on("tensor"), out_dtype=None),
    "a result's scale": lambda on: scaled(it := on("tensor"), scale_result=it[2]),
    "two e5m2": lambda on: scaled(on("tensor", types=(E5M2, E5M2))),
    "16-bit inputs": lambda on: scaled(on("tensor", types=(torch.half, torch.half))),
    "a ragged K": lambda on: scaled(on("tensor", k=40)),
    "a ragged N": lambda on: scaled(on("tensor", n=40)),
    "no rows": lambda on: scaled(on("tensor", m=0)),
    "a row-major b": lambda on: scaled([x.contiguous() for x in on("tensor")]),
    "mixed recipes": lambda on: scaled((*on("row")[:3], on("tensor")[3])),
    "16-bit scales": lambda on: scaled((*on("row")[:2], *(x.half() for x in on("row")[2:]))),
    "strided scales": lambda on: scaled((*on("row")[:3], on("row", n=288)[3][:, ::2])),
    "scales by rows": lambda on: scaled([*(it := on("block"))[:3], it[3].contiguous()]),
    "fast block scales": lambda on: scaled(on("block"), use_fast_accum=True),
    "a bias with fp32": lambda on: scaled(
        it := on("tensor"), out_dtype=torch.float32, bias=it[1][0].float()),
    "a short bias": lambda on: scaled(it := on("tensor"), bias=it[1][0, :1].bfloat16()),
    "out of another shape": lambda on: scaled(it := on("tensor"), out=it[0].bfloat16()),
    "a misnamed recipe": lambda on: functional.scaled_mm(
        *(it := on("row"))[:3], NAMED["tensor"][0], it[3], NAMED["tensor"][1]),
}
# fmt: on


@pytest.mark.parametrize("name", LEFT)
def test_the_rest_is_torchs(device, name):
    if (device, name) == ("cpu", "a misnamed recipe") and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 has no scaled_mm for the CPU")
    assert_as_torch(lambda: LEFT[name](lambda *recipe, **sizes: operands(device, *recipe, **sizes)))
    assert usage().left and usage().served.keys() <= {"mm"}  # the CPU's kernel calls that


def test_batch_invariance_is_not_promised(device):
    with enable(batch_invariant=True):
        scaled(operands(device, "tensor"))
    assert list(usage().left) == [("_scaled_mm", "the FP8 kernels are not batch invariant")]


def test_every_form_is_replaced():
    for name in ("_scaled_mm", "_scaled_mm_v2"):
        forms = getattr(torch.ops.aten, name).overloads()
        assert {f"{name}.{form}".removesuffix(".default") for form in forms} <= set(
            aten_scaled.OPERATORS
        )


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_it_is_served_under_inductor_and_in_a_graph(device):
    given = operands(device, "row")
    right = product(*given).bfloat16()  # outside enable(), which would count it as left to torch
    with enable():
        graph, captured = capture(lambda: scaled(given))
        graph.replay()
        for result in (captured, torch.compile(scaled, fullgraph=True)(given)):
            assert torch.equal(result, right)
    assert usage().served["_scaled_mm"] >= 2 and not usage().left
