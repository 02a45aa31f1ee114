"""Lesson 21 is the default for fp32, so it must be fp32 in every way that a user can see."""

import contextlib
from dataclasses import replace

import on_gpu
import pytest
import stand_ins
import sweep
import torch
from on_gpu import capture, forced, integers
from sweep import FP32, recipe
from torch.nn import functional

import gemmladder
from gemmladder import ArgumentError, ahead, explain, fused_gemm, gated_mlp, gemm
from gemmladder.harness import check
from gemmladder.harness.cases import Case, plain
from gemmladder.planning import families
from gemmladder.planning.device import H100
from gemmladder.planning.families import split_fp32
from gemmladder.runtime import dispatch
from gemmladder.torch_state import private
from gemmladder.workloads import Dense

LESSON = split_fp32.LESSON
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def kernel():
    """One tile and no slices, so that the tests share their compiles."""
    return forced(LESSON, SLICES=1)


@pytest.fixture
def preferred(monkeypatch):
    """Makes the planner take this kernel wherever it can."""
    sweep.skip_unless_runnable(gemmladder.catalog.source(LESSON))
    usual = families.choices

    def choices(problem, device, lesson=None):
        ours = usual(problem, device, LESSON)[:1]
        return [it._replace(settings={}) for it in ours] or usual(problem, device, lesson)

    monkeypatch.setattr(families, "choices", choices)
    monkeypatch.setattr(dispatch, "prepared", {})
    torch.manual_seed(0)
    yield
    assert kernels_run() == {LESSON}


def kernels_run():
    calls = (it for it in dispatch.prepared.values() if isinstance(it, dispatch.Prepared))
    return {call.plan.kernel for call in calls if 0 not in call.plan.problem.mnkl}


def normal(*shape):
    return torch.randn(shape, device="cuda")


def error(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


def plan(*sizes, device=H100, **fields):
    return plain(Case(*sizes, FP32, **fields), "meta").plan(device)


# When it is chosen


@pytest.mark.parametrize("layout", ["rc", "rr", "cr", "cc"])
def test_it_takes_large_products_and_copies_nothing(layout):
    for sizes in ((1024, 1024, 1024), (2049, 3001, 5003), (16384, 16384, 16384)):
        chosen = plan(*sizes, layout=layout)
        assert (chosen.kernel, chosen.copies, chosen.precision) == (LESSON, (), None)


def test_it_leaves_the_rest_to_ffma():
    assert plan(384, 384, 256).kernel == plan(64, 8192, 8192).kernel == "fp32"
    assert plan(4, 4096, 4096).kernel != LESSON
    assert plan(4096, 4096, 4096, precision="ieee").kernel == "fp32"
    assert plan(4096, 4096, 4096, device=replace(H100, arch="sm_100a")).kernel == "fp32"
    problem = plain(Case(4096, 4096, 4096, FP32), "meta").problem
    assert not families.choices(problem._replace(batch_invariant=True), H100, LESSON)
    assert LESSON in {
        it.lesson for it in families.choices(problem._replace(precision="tf32"), H100)
    }


def test_its_scratch_memory_keeps_under_the_cap():
    plans = [plan(m, 4096, k) for m in (1000, 4096, 70_000) for k in range(4000, 200_000, 7001)]
    assert {it.kernel for it in plans} == {LESSON, "fp32"}
    most = max(it.scratch_bytes for it in plans if it.kernel == LESSON)
    assert 0.9 < most / split_fp32.MOST_SCRATCH_BYTES <= 1


@pytest.mark.parametrize("name", [LESSON, "tf32"])
def test_ieee_refuses_a_kernel_of_the_tensor_cores(name, monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)
    with pytest.raises(ArgumentError, match="uses the tensor cores"):
        gemm(torch.ones(8, 8), torch.ones(8, 8), kernel=name, precision="ieee")


@pytest.mark.parametrize(("precision", "name"), [(None, LESSON), ("ieee", "fp32")])
def test_a_layer_keeps_its_precision_in_the_backward_pass(precision, name, monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)
    layer = gemmladder.convert(torch.nn.Linear(1024, 1024), precision=precision)
    x = torch.ones(1024, 1024, requires_grad=True)
    layer(x).backward(x.detach())
    assert kernels_run() == {name} == {explain(x, layer.weight.T, precision=precision).kernel}


def test_precompile_covers_it_and_its_fallback():
    def lessons(precision):
        variants = ahead.kernels_for([Dense(2048, 2048, torch.float32)], False, precision, "sm_90")
        return {variant.source.name for variant in variants}

    assert lessons(None) - lessons("ieee") == {LESSON} and "fp32" in lessons("ieee")


@pytest.mark.parametrize("device", DEVICES)
def test_with_no_room_for_the_planes_ffma_takes_the_product(device, monkeypatch):
    if device == "cpu":
        stand_ins.emulate_cuda_operators(monkeypatch)
    else:
        forced(LESSON)
    a, b = on_gpu.operands(1024, 1024, 1024, dtype=torch.float32, device=device)
    expected, allocate, refused = a @ b, private.allocate, []

    def short_of_memory(shape, strides, dtype):
        if shape == (6 * a.numel(),):
            refused.append(shape)
            raise torch.OutOfMemoryError
        return allocate(shape, strides, dtype)

    monkeypatch.setattr(private, "allocate", short_of_memory)
    out = torch.ones_like(expected)
    assert torch.equal(gemm(a, b, out, out=out), expected + 1)
    with gemmladder.enable():
        result = a @ b
    assert torch.equal(result, expected) and len(refused) == 2 and not gemmladder.usage().left
    with pytest.raises(torch.OutOfMemoryError):
        gemm(a, b, kernel=LESSON)


# What it computes. The sweep and the hard inputs have its default constants.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("constants", "it"),
    [
        ({"TILE_N": 64}, recipe(FP32, "rc")),
        ({"TILE_N": 64, "SLICES": 3}, recipe(FP32, "rc", "row", activation="relu", batch=2)),
        ({"CLUSTER": 2, "SMS": 4}, recipe(FP32, "rc", "full", activation="silu")),
    ],
    ids=str,
)
def test_its_other_constants(constants, it):
    source = forced(LESSON, **constants)
    for case in it.cases([(40, 72, 8), (700, 900, 200), (132, 260, 1000), (384, 64, 2504)]):
        check.verify(case, source)


@pytest.mark.gpu
def test_the_identity_keeps_every_bit(kernel):
    torch.manual_seed(0)
    signs, identity = normal(512, 512).sign(), torch.eye(512, device="cuda")
    ranges = [(1, 0x7F800000), (1, 0x70000000), (1, 0x01000000), (0x3FFF0000, 0x40000000)]
    patterns = (torch.randint(*it, (512, 512), dtype=torch.int32, device="cuda") for it in ranges)
    near = (scale * (1 + torch.rand_like(signs) / 8) for scale in (1e-40, 1e-35, 3e38))
    for a in (*(bits.view(torch.float32) for bits in patterns), *near):
        a *= signs
        assert torch.equal(gemm(a, identity.T, kernel=kernel), a)
        assert torch.equal(gemm(identity, a.T, kernel=kernel), a.T)


@pytest.mark.gpu
@pytest.mark.parametrize("slices", [1, 4])
def test_the_bound_holds_at_the_ends_of_the_range(slices):
    torch.manual_seed(0)
    scales = [
        (1e-36, 1e33),
        (1e-40, 1e30),
        (1e-44, 3e37),
        (1e18, 1e17),
        (3e11, 1e12),
        (1e-17, 1e-17),
    ]
    for of_a, of_b in scales:
        a, b = normal(200, 520) * of_a, (normal(264, 520) * of_b).T
        check.check(gemm(a, b, kernel=forced(LESSON, SLICES=slices)), a, b)


@pytest.mark.gpu
def test_sums_of_integers_are_exact(kernel):
    for limit, k in ((4095, 1), (1000, 16), (255, 256), (31, 16384)):  # sums up to 2^24
        a, b = (torch.randint(0, limit + 1, (256, 4 * k), device="cuda").float() for _ in "ab")
        a, b = a[:, :k], b[:, :k].T
        assert torch.equal(gemm(a, b, kernel=kernel), a.double() @ b.double())


@pytest.mark.gpu
@pytest.mark.parametrize("slices", [1, 4])
def test_infinities_and_nan_land_where_cublas_puts_them(slices):
    a, b = normal(264, 520), normal(200, 520).T
    a[3, 4], a[9, 9], a[263, 519], b[7, 100], b[4, 5] = (
        torch.inf,
        torch.nan,
        torch.inf,
        -torch.inf,
        0,
    )
    a[20, 30], b[30, 40] = 1e30, -1e30  # both are finite, and their product is not
    ours, theirs = gemm(a, b, kernel=forced(LESSON, SLICES=slices)), a @ b
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert kind(theirs).any() and torch.equal(kind(ours), kind(theirs))
    check.check(ours, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [torch.randn, torch.rand, "log-normal"])
def test_its_error_is_near_that_of_cublas(draw):
    torch.manual_seed(0)
    for size, k in ((2048, 64), (2048, 2048), (1400, 32768), (512, 8192), (256, 10**6)):
        both = (torch.randn if draw == "log-normal" else draw)(2, size, k, device="cuda")
        a, b = both.exp_() if draw == "log-normal" else both
        exact, ours = a.double() @ b.double().T, gemm(a, b.T, kernel=forced(LESSON))
        assert error(ours, exact) <= max(1.5 * error(a @ b.T, exact), 2**-23), (size, k)


@pytest.mark.gpu
def test_it_repeats_in_a_graph_and_never_waits_for_the_host(kernel):
    a, b = normal(1024, 1024), normal(1024, 1024).T
    gemm(a, b, kernel=kernel)
    graph, result = capture(lambda: gemm(gemm(a, b, kernel=kernel), b, kernel=kernel))
    for scale in (1.0, 1e30, 1e-30):  # the second takes FFMA, which only the GPU finds out
        a.normal_().mul_(scale)
        graph.replay()
        assert torch.equal(result, gemm(gemm(a, b, kernel=kernel), b, kernel=kernel))
        assert result.isfinite().all()


@pytest.mark.gpu
def test_a_batch_may_share_an_input(kernel):
    a, b = on_gpu.operands(200, 136, 72, 3, dtype=torch.float32)
    for x, y in ((a[0], b), (a[:, :150], b[0])):
        check.check(gemm(x, y, kernel=kernel), x, y, exact=True)


@pytest.mark.gpu
def test_a_users_function_ends_it(preferred):
    a, b = on_gpu.operands(300, 264, 200, dtype=torch.float32)
    bias, gate = integers(264, dtype=torch.float32), integers(300, 264, dtype=torch.float32)

    def function(acc, bias, gate):
        return (acc + bias).relu() * gate, acc - gate

    results = fused_gemm(a, b, function, bias, gate)
    assert all(map(torch.equal, results, function(a @ b, bias, gate)))


@pytest.mark.gpu
def test_a_gated_mlp_trains_on_it(preferred):
    tensors = [normal(*shape) / 8 for shape in ((300, 200), (264, 200), (264, 200), (200, 264))]
    grad = normal(300, 200)

    def stock(x, gate, up, down):
        return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def step(mlp, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in tensors]
        y = mlp(*inputs)
        return y, *torch.autograd.grad(y, inputs, grad.to(dtype))

    for ours, exact in zip(step(gated_mlp, torch.float32), step(stock, torch.float64), strict=True):
        assert error(ours, exact) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm", "matmul"])
def test_torchs_own_samples_pass_through_it(name, preferred):
    from torch.testing._internal.common_methods_invocations import op_db

    def run(info, sample):
        result = info(sample.input, *sample.args, **sample.kwargs)
        inputs = [x for x in (sample.input, *sample.args) if x.requires_grad]
        weights = integers(result.numel(), dtype=torch.float32).view(result.shape)
        return result.detach(), *(torch.autograd.grad(result, inputs, weights) if inputs else ())

    for info in (it for it in op_db if it.name == name):
        for sample in info.sample_inputs("cuda", torch.float32, requires_grad=True):
            theirs = run(info, sample)
            with gemmladder.enable():
                ours = run(info, sample)
            for mine, expected in zip(ours, theirs, strict=True):
                # The inputs go up to 9, and a sum of their products may cancel.
                size = max(81, expected.abs().max().item() if expected.numel() else 0)
                torch.testing.assert_close(mine, expected, rtol=0, atol=size * 2**-19)


@pytest.mark.gpu
def test_conjugate_gradients_come_as_near_to_the_answer_as_with_cublas(preferred):
    """1,024 systems with one matrix, whose condition number is 1,000."""
    basis = torch.linalg.qr(normal(1024, 1024).double()).Q
    matrix = (basis * torch.logspace(0, 3, 1024, device="cuda") @ basis.T).float()
    answer = normal(1024, 1024).double()
    target = (answer @ matrix.double().T).float()

    def solve(switch):
        x, residual, direction = torch.zeros_like(target), target, target
        with switch():
            for _ in range(300):
                image, norm = direction @ matrix.T, residual.square().sum(1, keepdim=True)
                step = norm / (direction * image).sum(1, keepdim=True)
                x, residual = x + step * direction, residual - step * image
                direction = residual + residual.square().sum(1, keepdim=True) / norm * direction
        return error(x, answer)

    assert solve(gemmladder.enable) <= 1.1 * solve(contextlib.nullcontext) < 1e-3
