"""`batch_invariant=True`: a row's bits do not depend on its batch."""

import itertools
from dataclasses import replace

import pytest
import stand_ins
import torch
from on_gpu import integers
from torch.nn import functional

from gemmladder import ArgumentError, Linear, enable, explain, gemm, linear
from gemmladder.harness.cases import LAYOUTS, Case, plain
from gemmladder.harness.check import check
from gemmladder.planning import families
from gemmladder.planning.device import H100
from gemmladder.runtime import dispatch

ROUTES = {
    "gemm": lambda x, w: gemm(x, w.T, batch_invariant=True, precision="tf32"),
    "linear": lambda x, w: linear(x, w, batch_invariant=True),
    "vmap": lambda x, w: torch.vmap(ROUTES["gemm"], (0, None))(x[None], w)[0],
    "compiled": lambda x, w: torch.compile(ROUTES["linear"], backend="aot_eager")(x, w),
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_reaches_the_product_and_both_gradients(route, monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)
    x, w = (integers(n, 40, dtype=torch.float32, device="cpu").requires_grad_() for n in (24, 32))
    ROUTES[route](x, w).sum().backward()
    problems = [plan.problem for plan in stand_ins.plans()]
    assert [(it.batch_invariant, it.precision) for it in problems] == [(True, None)] * 3


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_choice_always_remains_and_how_k_is_split_depends_on_k_alone(arch, dtype):
    for k in (1, 64, 32768):
        splits, sizes = set(), itertools.product((1, 7, 128, 5000), (1, 8, 4096), (None, 3000))
        for (m, n, batch), layout in zip(sizes, itertools.cycle([*LAYOUTS, "rc"])):
            problem = plain(Case(m, n, k, dtype, layout, batch), "meta").problem
            problem, device = problem._replace(batch_invariant=True), replace(H100, arch=arch)
            choices = [choice.source.constants for choice in families.choices(problem, device)]
            assert choices
            # fp32 walks its k-tiles backwards, so there their length decides the order too.
            names = ("SPLIT", "SLICES", *["TILE_K"] * (dtype == "float32"))
            splits |= {tuple(it.get(name, 1) for name in names) for it in choices}
        assert len(splits) == 1


def test_a_forced_lesson_that_cannot_keep_it_is_refused(monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)
    a = integers(64, 64, device="cpu")
    lesson = explain(a, a).kernel
    (family,) = (it for it in families.FAMILIES if lesson == it.LESSON)

    def splitting(*arguments, real=family.choices):
        return (choice._replace(batch_invariant=False) for choice in real(*arguments))

    monkeypatch.setattr(family, "choices", splitting)
    with pytest.raises(ArgumentError, match="not batch invariant"):
        gemm(a, a, kernel=lesson, batch_invariant=True)
    with pytest.raises(ArgumentError, match="True or False"):
        gemm(a, a, batch_invariant="yes")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [torch.nn.Linear, Linear])
def test_enable_keeps_it_for_any_layer_and_a_slice_of_tokens(device, mode, kind, monkeypatch):
    monkeypatch.setattr(dispatch, "prepared", {})
    if device == "cpu":
        stand_ins.emulate_cuda_operators(monkeypatch)
    torch.manual_seed(0)
    layer = kind(64, 72, device=device, dtype=torch.bfloat16)
    hidden = torch.randn(4, 3, 64, device=device).bfloat16()
    with enable(), enable(batch_invariant=True), mode():
        whole = layer(hidden[:, -1:])
        assert torch.equal(whole[:1], layer(hidden[:1, -1:]))
    assert {plan.problem.batch_invariant for plan in stand_ins.plans()} == {True}
    if mode is torch.enable_grad:
        assert (torch.autograd.grad(whole.sum(), layer.bias)[0] == 4).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_row_has_the_same_bits_in_any_batch(dtype):
    inputs = plain(Case(4096, 1024, 4096, dtype, addend="row", addend_dtype=dtype))
    x, weight, bias = inputs.a, inputs.b.T, inputs.c
    whole = linear(x, weight, bias, batch_invariant=True)
    check(whole[:64], x[:64], weight.T, bias)
    for m in (1, 128, 257, 1024):
        assert torch.equal(linear(x[-m:], weight, bias, batch_invariant=True), whole[-m:])
        with enable(batch_invariant=True):
            assert torch.equal(functional.linear(x[-m:], weight, bias), whole[-m:])
