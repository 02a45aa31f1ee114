"""`precision="tf32"`: that it reaches the planner by every route, and what it does there."""

import math
from dataclasses import replace

import pytest
import stand_ins
import torch
from hypothesis import given
from hypothesis import strategies as st
from on_gpu import integers
from torch import nn

import gemmladder
from gemmladder.errors import ArgumentError
from gemmladder.harness import check, resources
from gemmladder.harness.cases import LAYOUTS, Case, guarded, plain
from gemmladder.planning import slicing
from gemmladder.planning.device import H100, Device
from gemmladder.planning.families import fp32, tf32
from gemmladder.planning.family import Choice
from gemmladder.runtime.variant import Variant

A100 = Device("sm_80", sms=108, bytes_per_us=2.0e6)


@pytest.fixture
def precisions(monkeypatch):
    """The precision of each kind of product that has run so far, on an emulated H100."""
    stand_ins.emulate_gpu(monkeypatch)
    return lambda: [plan.problem.precision for plan in stand_ins.plans()]


def matrix(*shape):
    return integers(*shape, dtype=torch.float32, device="cpu")


ROUTES = {
    "gemm": lambda x, w: gemmladder.gemm(x, w.T, precision="tf32"),
    "linear": lambda x, w: gemmladder.linear(x, w, precision="tf32"),
    "linear of a view": lambda x, w: gemmladder.linear(x.T.contiguous().T, w, precision="tf32"),
    "operator": lambda x, w: torch.ops.gemmladder.gemm(
        x, w.T, None, 1.0, 1.0, None, None, None, "tf32"
    ),
    "vmap": lambda x, w: torch.vmap(ROUTES["gemm"], (0, None))(x[None], w)[0],
    "compiled": lambda x, w: torch.compile(ROUTES["linear"], backend="aot_eager", fullgraph=True)(
        x, w
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_reaches_the_product_and_both_gradients(route, precisions):
    x, w = matrix(24, 40).requires_grad_(), matrix(32, 40).requires_grad_()
    grad = matrix(24, 32)
    result = ROUTES[route](x, w)
    result.backward(grad)
    assert precisions() == ["tf32"] * 3
    assert torch.equal(result, x @ w.T)
    assert torch.equal(x.grad, grad @ w) and torch.equal(w.grad, grad.T @ x)


def test_it_is_off_by_default_and_means_nothing_in_16_bits(precisions):
    a = matrix(24, 24)
    gemmladder.gemm(a, a)
    gemmladder.gemm(a.half(), a.half(), precision="tf32")
    assert precisions() == [None, None]


def test_layers_keep_it(precisions):
    model = nn.Sequential(nn.Linear(8, 16), gemmladder.Linear(16, 8))
    gemmladder.convert(model, precision="tf32")(matrix(4, 8))
    assert precisions() == ["tf32"] * 2
    assert "precision='tf32'" in repr(gemmladder.Linear(8, 8, precision="tf32"))


@pytest.mark.parametrize("precision", ["TF32", "bf16", True, ["tf32"]])
def test_any_other_value_is_refused(precision, precisions):
    a = matrix(8, 8)
    for call in (
        lambda: gemmladder.gemm(a, a, precision=precision),
        lambda: gemmladder.gemm(a.to("meta"), a.to("meta"), precision=precision),
        lambda: gemmladder.explain(a, a, precision=precision),
        lambda: gemmladder.linear(a, a, precision=precision),
        lambda: gemmladder.Linear(8, 8, precision=precision),
        lambda: gemmladder.convert(nn.Linear(8, 8), precision=precision),
    ):
        with pytest.raises(ArgumentError, match="precision must be None or one of"):
            call()


def plan(*sizes, layout="rc", precision="tf32", device=H100):
    return plain(Case(*sizes, "float32", layout, precision=precision), "meta").plan(device)


def test_a_plan_says_whether_it_rounds():
    assert "precision='tf32'" in repr(plan(3000, 2000, 1000))
    assert "precision=None" in repr(plan(3000, 2000, 1000, device=A100))
    assert plan(3000, 2000, 1000, precision=None).precision is None


@pytest.mark.parametrize(("layout", "copies"), [("rc", ()), ("rr", ()), ("cc", ()), ("cr", ("b",))])
def test_tf32_copies_only_where_neither_operand_runs_along_k(layout, copies):
    chosen = plan(6000, 2000, 3000, layout=layout)
    assert (chosen.precision, chosen.copies) == ("tf32", copies)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_copies_and_the_transposed_result_reach_the_right_places(layout, precisions):
    inputs = guarded(Case(130, 70, 45, "float32", layout, addend="row"), "cpu", integers=True)
    inputs.run("tf32")
    check.check_operands(inputs, exact=True)


@pytest.mark.parametrize("precision", [None, "tf32"])
def test_k_is_split_where_tiles_are_few_or_the_sum_is_long(precision):
    assert plan(200, 200, 30_000, precision=precision).config["SLICES"] > 1
    assert plan(6000, 5000, 30_000, precision=precision).config["SLICES"] == 1
    assert plan(3000, 5000, 100_000, precision=precision).config["SLICES"] >= 4


@given(*[st.integers(0, 2**20)] * 3, st.sampled_from([H100, A100, replace(H100, clusters=(132,))]))
def test_every_fp32_product_has_a_choice_that_takes_no_less_than_its_bytes(m, n, k, device):
    problem = plain(Case(m % 2**15, n % 2**15, k, "float32", precision="tf32"), "meta").problem
    assert list(fp32.choices(problem, device))
    for family in (fp32, tf32):
        for choice in (
            family.choices(problem, device) if family.serves(problem, device, False) else ()
        ):
            assert slicing.memory_us(problem, device) <= choice.microseconds < math.inf
            assert 1 <= choice.settings["SLICES"] <= slicing.MAX_SLICES


def test_the_checker_rounds_as_tma_does_and_notices_truncation():
    x = 1 + 2.0**-10 * torch.tensor([0.49, 0.5, 0.51, 1.5, math.inf])
    assert torch.equal(check.to_tf32(-x), -1 - 2.0**-10 * torch.tensor([0, 0, 1, 2, math.inf]))

    inputs = plain(Case(16, 16, 64, "float32"), "cpu")
    a, b = inputs.a, inputs.b
    check.check(check.to_tf32(a) @ check.to_tf32(b), a, b, precision="tf32")
    truncated = (a.view(torch.int32) & ~0x1FFF).view(torch.float32)
    with pytest.raises(check.WrongResult):
        check.check(truncated @ check.to_tf32(b), a, b, precision="tf32")


@pytest.mark.parametrize(("layout", "transposed"), [("rc", False), ("rr", True)])
def test_tf32_issues_a_whole_k_tile_before_it_waits(layout, transposed):
    choice = Choice(tf32.LESSON, tf32.TILES[0], {}, transposed=transposed)
    inputs = plain(Case(4096, 4096, 4096, "float32", layout), "meta")
    used = resources.measure(Variant.of(inputs.plan(H100, choice)))
    assert used.spill_bytes == 0
    assert (used.sass.count("F32.TF32"), used.sass.count("WARPGROUP.DEPBAR")) == (4, 1)


@pytest.mark.parametrize(("arch", "overlaps"), [("sm_80", False), ("sm_120a", True)])
def test_fp32_has_a_dependent_launch_only_where_the_gpu_does(arch, overlaps):
    chosen = plan(200, 200, 30_000, precision=None, device=replace(A100, arch=arch))
    used = resources.measure(Variant.of(chosen))
    assert ("griddepcontrol" in used.ptx) == overlaps
