"""`fused_gemm` as a user calls it. Most tests run on the CPU, with torch in the kernels' place."""

import contextvars
import functools
import io
import math
import operator
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import stand_ins
import torch
from on_gpu import capture, integers, operands
from torch import nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemmladder
from gemmladder import ArgumentError, ahead, fused_gemm
from gemmladder.activations import ACTIVATIONS
from gemmladder.fusion import log, tracing
from gemmladder.runtime import dispatch

M, N, K = 24, 40, 16
SLOPE = 0.5  # a global that a test changes


@pytest.fixture
def launched(monkeypatch):
    return stand_ins.emulate_gpu(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cpu":
        request.getfixturevalue("launched")
    return request.param


@pytest.fixture
def traces(monkeypatch, launched):
    """A list that gains an item at each trace."""
    calls, trace = [], tracing.trace
    log._known.cache_clear()
    monkeypatch.setattr(tracing, "trace", lambda *it: calls.append(it) or trace(*it))
    return calls


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def residual(acc, bias, skip):
    return F.leaky_relu(acc + bias, 0.25) + skip


def inputs(where="cpu", gradients=False, dtype=torch.bfloat16, m=M):
    options = {"device": where, "dtype": dtype}
    found = *operands(m, N, K, **options), integers(N, **options), integers(m, N, **options)
    return [x.requires_grad_(gradients) for x in found]


def fused(fn):
    return lambda a, b, *others: fused_gemm(a, b, fn, *others)


def unfused(fn):
    def run(a, b, *others):
        results = fn(a.double() @ b.double(), *(x.double() for x in others))
        single = isinstance(results, torch.Tensor)
        return results.to(a.dtype) if single else tuple(x.to(a.dtype) for x in results)

    return run


def with_gradients(run, tensors):
    results = run(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    weights = [integers(*x.shape, dtype=x.dtype, device=x.device, seed=7) for x in results]
    return *results, *torch.autograd.grad(results, tensors, weights, materialize_grads=True)


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def assert_right(fn, *tensors):
    assert_equal(fused(fn)(*tensors), unfused(fn)(*tensors))


class TestResults:
    def test_a_bias_an_activation_and_a_residual(self, where):
        assert_right(residual, *inputs(where))

    def test_two_results_in_fp32_and_numbers_as_operands(self, launched):
        a, b, bias, _ = inputs()
        results = fused_gemm(
            a, b, lambda acc, x, c, n: (acc * x + c, acc**n), 0.5, bias, 2, out_dtype=torch.float32
        )
        acc = a.float() @ b.float()
        assert_equal(results, (acc / 2 + bias, acc**2))
        assert len(launched) == 1

    @pytest.mark.parametrize("shape", [(), (1,), (N,), (M, 1), (M, N), (3, 1, N), (3, M, N)])
    def test_an_operand_broadcasts(self, launched, shape):
        x = integers(*shape, dtype=torch.float32, device="cpu") + 2**-12  # which bf16 would lose
        assert_right(
            lambda acc, x: (x - x.round()) * 4096 + acc, *operands(M, N, K, 3, device="cpu"), x
        )

    @pytest.mark.parametrize("mnk", [(0, N, K), (M, 0, K), (M, N, 0), (1, 1, 1), (5, 7, 3)])
    def test_empty_and_odd_sizes(self, launched, mnk):
        a, b = operands(*mnk, device="cpu")
        assert_right(lambda acc, x: (acc + x, acc - x), a, b, integers(*mnk[:2], device="cpu"))

    def test_a_result_may_ignore_the_product_or_an_operand(self, launched):
        a, b, bias, skip = inputs()
        first, second = fused_gemm(a, b, lambda acc, x, y: (y, torch.tensor(3.0)), bias, skip)
        assert_equal((first, second), (skip, torch.full_like(skip, 3)))
        assert first.data_ptr() != skip.data_ptr()

    def test_changes_in_place_touch_no_operand(self, launched):
        def fn(acc, bias, skip):
            alias = skip.detach()
            skip += acc
            return F.relu(alias, inplace=True).mul_(bias).masked_fill_(acc < 0, 1)

        tensors = inputs()
        assert_right(fn, *tensors)
        assert_equal(tensors, inputs())

    def test_a_cast_inside_fn_rounds(self, launched):
        a, b, *_ = inputs(dtype=torch.float32)
        assert_right(lambda acc: ((acc + 2**-10).bfloat16() + 300).float(), a, b)


class TestTheCache:
    def test_a_warm_call_does_not_trace(self, traces):
        config, activation = types.SimpleNamespace(scale=2.0), nn.LeakyReLU(0.5)
        for m in (M, M, 2 * M):
            a, b, bias, _ = inputs(m=m)
            assert_right(lambda acc, x: activation(acc * config.scale + x) * math.pi**0, a, b, bias)
        assert len(traces) == 1

    def test_a_new_number_in_arithmetic_is_neither_traced_nor_planned(self, traces, launched):
        tensors, prepared = inputs(gradients=True, dtype=torch.float32), set()
        for scale in (2.0, 0.5, -4.0, 1.0):

            def fn(acc, x, y):
                return (acc * scale + x) / scale - (y > scale) * (1.0 - acc)  # noqa: B023

            assert_equal(with_gradients(fused(fn), tensors), with_gradients(unfused(fn), tensors))
            prepared.add(len(dispatch.prepared))
        assert len(traces) == len(prepared) == 1

    def test_any_other_number_is_traced_but_not_compiled(self, traces, launched):
        for limit in (2.0, 0.5, -3.0, 2.0):
            assert_right(lambda acc: acc.clamp(max=limit), *inputs()[:2])  # noqa: B023
        assert len(traces) == 3 and len(set(launched)) == 1

    def test_nothing_that_fn_reads_goes_stale(self, launched, monkeypatch):
        class Scaler(nn.Module):
            factor = 1.0

            def forward(self, x):
                return x * self.factor

        class Slotted:
            __slots__ = ("value",)

        def inner(x, shift=0.0, *, more=0.0):
            return x + shift + more + sum(x * it for it in listed)

        module, slotted, table, listed, sign = Scaler(), Slotted(), {"x": 1.0}, [1.0], 0.0
        activation, slotted.value, tensor = nn.LeakyReLU(0.5), 1.0, torch.empty(2)

        def fn(acc):
            x = activation(module(inner(acc))) * SLOPE + table.get("x") + slotted.value
            return x + acc.new_ones(()).copysign(sign) + tensor.shape[0]

        def flip():
            nonlocal sign
            sign = -0.0

        changes = [
            lambda: monkeypatch.setitem(globals(), "SLOPE", 2.0),
            lambda: setattr(inner, "__defaults__", (1.0,)),
            lambda: inner.__kwdefaults__.update(more=2.0),
            lambda: setattr(Scaler, "factor", 2.0),
            lambda: setattr(activation, "negative_slope", 0.25),
            lambda: setattr(slotted, "value", 3.0),
            lambda: table.update(x=5.0),
            lambda: listed.append(2.0),
            lambda: tensor.resize_(4),
            flip,
            lambda: module.register_forward_hook(lambda module, inputs, output: -output),
        ]
        for change in [lambda: None, *changes]:
            change()
            assert_right(fn, *inputs()[:2])

    @pytest.mark.parametrize(
        "make",
        [
            lambda it: lambda acc, module=it: acc * module.factor,
            lambda it: lambda acc: sum(acc * module.factor for module in [it]),
            lambda it: functools.partial(lambda module, acc: acc * module.factor, it),
            lambda it: torch.no_grad()(lambda acc: acc * it.factor),
            lambda it: type("Called", (nn.Identity,), {"__call__": lambda _, x: x * it.factor})(),
            lambda it: type("Pair", (tuple,), {"__call__": lambda _, x: x * it.factor})(),
            lambda it: lambda acc: acc * operator.attrgetter("factor")(it),
            lambda it: lambda acc: acc * it[0] + float(it),
            lambda it: lambda acc: acc * float("{0.factor}".format(it)),  # noqa: UP030, UP032
            lambda it: lambda acc: acc * torch.tensor(it.factor, device=acc.device),
            lambda it: lambda acc: acc * it.factor if isinstance(acc, torch.Tensor) else acc,
            lambda it: wrap_torch_function(lambda acc: (acc,))(lambda acc: acc * it.factor),
        ],
    )
    def test_nor_does_what_it_reads_by_a_detour(self, launched, make):
        class Scaler(nn.Identity):
            __getitem__ = __float__ = lambda self, *key: self.factor

        fn = make(Scaler())
        for Scaler.factor in (1.0, 2.0):
            assert_right(fn, *inputs()[:2])

    def test_nor_do_the_context_and_the_default_type(self, launched, request):
        scale, (a, b, *_) = contextvars.ContextVar("scale", default=1.0), inputs()
        scale.set(2.0)
        assert_right(lambda acc: acc * scale.get(), a, b)
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        for dtype in (torch.bfloat16, torch.float32):
            torch.set_default_dtype(dtype)
            assert_right(lambda acc: acc * 0 + (acc > 0) * 257.0 - 256, a, b)

    def test_fn_sees_the_callers_thread_modes_and_tensors(self, where):
        local, (a, b, bias, _) = threading.local(), inputs(where)

        def fn(acc, x):
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled(where), x.requires_grad
            facts = *modes, acc.is_cuda, acc.bfloat16().dtype == torch.bfloat16
            number = sum(2**i for i, fact in enumerate(facts) if fact) + torch.initial_seed()
            return acc * 0 + local.scale * number

        for local.scale, mode in enumerate([torch.enable_grad, torch.no_grad] * 2, start=1):
            torch.manual_seed(local.scale)
            bias.requires_grad_(local.scale > 2)
            with mode(), torch.autocast(where, torch.bfloat16, enabled=local.scale == 2):
                assert_right(fn, a, b, bias)

    def test_fn_is_called_once_for_each_product(self, launched):
        calls, (a, b, *_) = [], inputs()
        for count in (1, 2, 3):
            result = fused_gemm(a, b, lambda acc: calls.append(1) or acc.relu() * 0 + len(calls))
            assert len(calls) == count and (result == count).all()

    def test_a_tensor_that_fn_keeps_is_never_taken_for_another(self, launched):
        kept, (a, b, *_) = [], inputs()
        assert_equal(fused_gemm(a, b, lambda acc: kept.append(acc + 1) or acc), a @ b)
        for use in (torch.Tensor.sum, lambda x: x * 2, lambda x: fused_gemm(a, b, lambda y: y - x)):
            with pytest.raises(ArgumentError, match=r"kept|captured"):
                use(kept[0])

    def test_a_backward_pass_does_not_go_stale(self, launched):
        class Scaled(Reversed):
            backward = staticmethod(lambda ctx, grad: grad * Scaled.factor)

        tensors = inputs(gradients=True, dtype=torch.float32)[:2]
        for Scaled.factor in (2.0, -0.5):
            ours = with_gradients(fused(Scaled.apply), tensors)
            assert_equal(ours, with_gradients(unfused(Scaled.apply), tensors))
        with pytest.raises(ArgumentError, match="computed something else"):
            counter = iter(range(9))
            fused_gemm(*tensors, lambda acc: Scaled.apply(acc) + next(counter))

    def test_the_first_call_may_come_after_the_main_thread_has_ended(self):
        program = """if True:
            import atexit, threading, pytest, stand_ins, torch, gemmladder
            stand_ins.emulate_gpu(pytest.MonkeyPatch())
            x = torch.ones(8, 8)
            def late():
                threading.main_thread().join()
                print(gemmladder.fused_gemm(x, x, torch.relu)[0, 0].item())
                print(gemmladder.gated_mlp(x, x, x, x, activation="relu")[0, 0].item())
            def last():
                gemmladder.loader.import_dsl()
                print(gemmladder.fused_gemm(x, x, torch.neg)[0, 0].item())
            threading.Thread(target=late).start()
            atexit.register(last)
        """
        command, folder = [sys.executable, "-c", program], Path(stand_ins.__file__).parent
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.stdout.split() == ["8.0", "512.0", "-8.0"], done.stderr


@torch.library.custom_op("users::gelu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


CAPTURED = torch.ones(N)
REFUSED = {
    "sum, which is not element-wise": lambda acc: acc / acc.sum(-1, keepdim=True),
    "softmax, which is not element-wise": lambda acc: acc.softmax(-1),
    "layer_norm, which is not element-wise": lambda acc: F.layer_norm(acc, (3,)),
    "flip, which is not": lambda acc: acc.flip(0),
    "permute, which is not": lambda acc: acc.T,
    "cat, which is not": lambda acc: torch.cat([acc, acc]),
    "lgamma, which fused_gemm does not support": torch.lgamma,
    "users::gelu, which fused_gemm does not support": namesake,
    "bitwise_and, which fused_gemm does not support": lambda acc: (acc > 0) & 2,
    "ones, which is not": lambda acc: acc * torch.ones(N),
    "torch.int64": lambda acc: acc.long(),
    "torch.int64,": lambda acc: 2 ** torch.where(acc > 0, 1, -1),
    "torch.int64, but": lambda acc: (acc > 0) * (2**24 + 1) % 2,
    "torch.complex64": lambda acc: acc * 1j,
    "random numbers": lambda acc: F.dropout(acc, 0.5),
    "rand_like, but random numbers": lambda acc: acc + torch.rand_like(acc),
    "branches .* torch.where": lambda acc: acc if acc > 0 else -acc,
    r"reads it \(item\)": lambda acc: acc * acc.item(),
    "indexes": lambda acc: acc[:, :64],
    "reads a tensor's shape": lambda acc: acc / acc.shape[-1],
    r"captured tensor, of shape \(40,\).* operand": lambda acc: acc + CAPTURED,
    "more than 32 sines": lambda acc: sum((acc * i).sin() for i in range(33)),
    "more than 1,000 operations": lambda acc: sum(acc for _ in range(10**9)),
    "torch.int32": lambda acc: acc.int(),
    "torch.float64": lambda acc: acc.double(),
    "one tensor or two": lambda acc: (acc, acc, acc),
    "must return a tensor": lambda acc: 1.0,
    "must be a function": "relu",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_function_that_cannot_be_fused_is_refused_with_the_reason(launched, message):
    with pytest.raises(ArgumentError, match=message):
        fused_gemm(*inputs()[:2], REFUSED[message])
    assert not launched


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([torch.ones(M)], r"operand 1 is \(24,\), which does not broadcast"),
        ([torch.ones(2, M, N)], "does not broadcast"),
        ([torch.ones(N), torch.ones(N).half()], "operand 2 must be float32 or the input type"),
        ([None], "must be a torch.Tensor or a Python number"),
        ([torch.ones(N)] * 9, "at most 8"),
        ([torch.ones(M, N).to_sparse()], "sparse"),
    ],
)
def test_bad_operands(launched, others, message):
    with pytest.raises(ArgumentError, match=message):
        fused_gemm(*inputs()[:2], lambda acc, *others: acc, *others)
    assert not launched


def test_a_boolean_mask_is_refused_before_the_function_can_fail_on_it(launched):
    with pytest.raises(ArgumentError, match=r"not torch.bool.*mask != 0"):
        fused_gemm(*inputs()[:2], lambda acc, mask: acc.where(mask, 0), torch.ones(N).bool())


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class TestGradients:
    def test_take_one_stored_value_and_no_further_product(self, where):
        tensors = inputs(where, gradients=True)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            ours = with_gradients(fused(residual), tensors)
        assert_equal(ours, with_gradients(unfused(residual), tensors))
        assert [x.shape for x in saved] == [(M, K), (K, N), (N,), (M, N)]

    @pytest.mark.parametrize(
        "fn",
        [
            lambda acc, x, y: acc * x * 2 - y * y,
            lambda acc, x, y: (acc * acc * x, acc * y * y + x * acc),  # more than is stored
            lambda acc, x, y: acc.clamp(-2, 2) + torch.maximum(x, y) + F.hardtanh(acc),  # at kinks
            lambda acc, x, y: acc + ((acc / 4).round() - acc).detach() * x,
            lambda acc, x, y: StraightThrough.apply(acc / 4) * y,
            lambda acc, x, y: Reversed.apply(acc + x) * y,
            lambda acc, x, y: x * y,
        ],
    )
    def test_are_torchs(self, launched, fn):
        tensors = inputs(gradients=True, dtype=torch.float32)
        assert_equal(with_gradients(fused(fn), tensors), with_gradients(unfused(fn), tensors))

    def test_first_and_second_derivatives_by_finite_differences(self, monkeypatch):
        stand_ins.replace_product(monkeypatch)
        shapes = (2, 3, 2), (2, 4), (4,), (3, 1)
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(it, generator=generator).double().requires_grad_() for it in shapes]
        run = fused(lambda acc, x, y: (F.silu(acc + x) * y, acc.exp()))
        assert torch.autograd.gradcheck(run, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)

    def test_what_has_no_derivative_here_is_refused_only_when_that_is_needed(self, launched):
        a, b, *_ = inputs(gradients=True)
        result = fused_gemm(a, b, lambda acc: StraightThrough.apply(acc) * acc)
        with pytest.raises(ArgumentError, match="no second derivative"):
            torch.autograd.grad(result.sum(), a, create_graph=True)

        class Centred(Reversed):
            backward = staticmethod(lambda ctx, grad: grad - grad.mean())

        with pytest.raises(ArgumentError, match="cannot be fused"):
            fused_gemm(a, b, Centred.apply)
        with torch.inference_mode():
            assert_right(Centred.apply, a, b)

    @pytest.mark.parametrize("change", [torch.sign, lambda x: x.clamp(-1, 1), lambda x: x + 1])
    def test_a_backward_pass_need_not_be_linear(self, launched, change):
        class Changed(Reversed):
            backward = staticmethod(lambda ctx, grad: change(grad))

        def hooked(acc):
            acc.register_hook(change)
            return acc * 2

        tensors = inputs(gradients=True, dtype=torch.float32)[:2]
        for fn in (Changed.apply, hooked):
            assert_equal(with_gradients(fused(fn), tensors), with_gradients(unfused(fn), tensors))

    def test_where_torch_selects_an_infinite_gradient_leaves_no_nan(self, where):
        def loss(run):
            return lambda a, b: run(torch.relu)(a, b).sqrt().sum()

        tensors = inputs(where, gradients=True, dtype=torch.float32)[:2]
        ours = torch.autograd.grad(loss(fused)(*tensors), tensors)
        torch.testing.assert_close(ours, torch.autograd.grad(loss(unfused)(*tensors), tensors))

    def test_in_fp16_nothing_overflows_on_the_way(self, where):
        a = torch.full((16, 8), 128.0, dtype=torch.float16, device=where)
        scale = torch.tensor(2.0**-10, device=where, requires_grad=True)
        fused_gemm(a, a.T, torch.mul, scale).sum().backward()
        assert scale.grad == 2**25

    @pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
    def test_in_anomaly_mode(self, traces):
        tensors = inputs(gradients=True, dtype=torch.float32)[:2]
        with torch.autograd.detect_anomaly():
            ours = with_gradients(fused(F.gelu), tensors)
            with pytest.raises(RuntimeError, match="nan values"):
                with_gradients(fused(torch.sqrt), tensors)
        torch.testing.assert_close(ours, with_gradients(unfused(F.gelu), tensors))

    def test_of_eight_operands_and_two_results(self, where):
        def fn(acc, *xs):
            return sum(acc * acc * x * i for i, x in enumerate(xs)), acc * acc * xs[0]

        tensors = inputs(where, gradients=True, dtype=torch.float32)[:2]
        options = {"dtype": torch.float32, "device": where}
        tensors += [integers(N, seed=i, **options).requires_grad_() for i in range(8)]
        torch.testing.assert_close(*(with_gradients(it(fn), tensors) for it in (fused, unfused)))

    def test_under_checkpointing_and_torch_func(self, launched):
        tensors = inputs(gradients=True, dtype=torch.float32)
        expected = with_gradients(unfused(residual), tensors)
        again = functools.partial(checkpoint, fused(residual), use_reentrant=False)
        assert_equal(with_gradients(again, tensors), expected)

        def per_row(run):
            grad = torch.func.grad(lambda *x: run(residual)(*x).sum(), (1, 2))
            a, b, bias, skip = tensors
            return torch.vmap(grad, (0, None, None, 0))(a[:, None], b, bias, skip)

        def mapped(a, *others):
            return torch.vmap(fused(residual), (0, None, None, 0))(a[:, None], *others)[:, 0]

        assert_equal(per_row(fused), per_row(unfused))
        assert_equal(with_gradients(mapped, tensors), expected)

    def test_a_mapped_call_whose_backward_pass_is_another_product(self, launched):
        def fn(acc, bias):
            return torch.sigmoid(acc * bias) * acc

        def gradients(run):
            def mapped(a, *others):
                return torch.vmap(run(fn), (0, None, None))(a[:, None], *others)[:, 0]

            return with_gradients(mapped, inputs(gradients=True, dtype=torch.float32)[:3])

        torch.testing.assert_close(gradients(fused), gradients(unfused), rtol=1e-3, atol=1e-3)

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize("compiled", [False, True])
    def test_a_built_in_activation_is_fused_in_training(
        self, launched, compiler, activation, compiled
    ):
        a, b, bias, _ = inputs(gradients=True, dtype=torch.float32)

        def ours(a, b, bias):
            return gemmladder.linear(a, b.T, bias, activation=activation)

        found = with_gradients(compiler(ours) if compiled else ours, (a, b, bias))
        stock = unfused(lambda acc, x: ACTIVATIONS[activation].forward(acc + x))
        torch.testing.assert_close(found, with_gradients(stock, (a, b, bias)))
        forward, *backward = launched
        assert forward.activation == activation and len(backward) == 2
        assert ("d2" in [slot.name for slot in forward.slots]) == (activation != "relu")

    @pytest.mark.gpu
    @pytest.mark.parametrize("m", [M, 2000])
    def test_training_gives_the_bits_of_inference_and_torchs_gradients(self, m):
        def ours(a, b, bias):
            return gemmladder.gemm(a, b, bias, alpha=0.25, activation="gelu")

        def stock(a, b, bias):
            return F.gelu(torch.addmm(bias, a, b, alpha=0.25))

        tensors = inputs("cuda", gradients=True, m=m)[:3]
        found = with_gradients(ours, tensors)
        torch.testing.assert_close(found, with_gradients(stock, tensors), rtol=2**-6, atol=2**-6)
        with torch.no_grad():
            assert_equal(found[0], ours(*tensors))

    def test_precompile_covers_the_kernel_that_stores_an_activations_input(
        self, launched, monkeypatch
    ):
        built = []
        monkeypatch.setattr(ahead, "build", built.extend)
        monkeypatch.setattr(ahead, "_TOKENS", [M])
        layer = gemmladder.Linear(K, N, activation="silu", dtype=torch.bfloat16)
        gemmladder.precompile(layer, training=True)
        layer(inputs()[0])
        assert launched[0] in built and "d2" in [slot.name for slot in launched[0].slots]


class TestWithTorch:
    def test_autocast_casts_the_factors_and_narrows_no_operand(self, where):
        a, b, bias, skip = inputs(where, dtype=torch.float32)

        def fn(acc, bias, skip):
            return acc + (bias - bias.round()) * 4096 + skip

        with torch.autocast(where, torch.bfloat16):
            result = fused_gemm(a, b, fn, bias + 2**-12, skip.half())
        assert_equal(result, (a @ b + 1 + skip).bfloat16())

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_compiled_with_gradients(self, where, compiler, dynamic):
        backend = "inductor" if where == "cuda" else "aot_eager"
        run = compiler(lambda *x: fused(residual)(*x) * 2, dynamic=dynamic, backend=backend)
        for m in (M, 32)[: 1 + dynamic]:
            tensors = inputs(where, gradients=True, m=m)
            expected = with_gradients(lambda *x: unfused(residual)(*x) * 2, tensors)
            assert_equal(with_gradients(run, tensors), expected)

    @pytest.mark.parametrize("backend", ["eager", "aot_eager"])
    def test_a_compiled_closure_is_not_stale(self, launched, compiler, backend):
        class Layer(nn.Module):
            def forward(self, a, b, shift):
                return fused_gemm(a, b, lambda acc, x: (acc * self.scale + x, acc > shift), 2.0)

        layer, (a, b, *_) = Layer(), inputs()
        run = compiler(layer, backend=backend)
        for layer.scale, shift in ((2.0, 1), (0.5, 2), (-1.0, 3)):
            assert_equal(run(a, b, shift), layer(a, b, shift))

    def test_a_compiled_function_sees_what_stock_torch_compile_does(self, launched, compiler):
        """Before 2.13, torch.compile itself misses a new default argument or class attribute."""

        class Settings:
            shift = 0.0

        def fn(acc, scale=1.0):
            return acc * scale + Settings.shift

        (a, b, *_), ours, stock = inputs(), compiler(fused(fn)), compiler(unfused(fn))
        for fn.__defaults__, Settings.shift in (((1.0,), 0.0), ((2.0,), 0.0), ((2.0,), 1.0)):
            assert_equal(ours(a, b), stock(a, b))

    def test_a_compiled_function_keeps_its_own_backward_pass(self, launched, compiler):
        def fn(acc, x, y):
            return StraightThrough.apply(acc / 4) * x + (acc * y).detach()

        tensors = inputs(gradients=True, dtype=torch.float32)
        ours = with_gradients(compiler(fused(fn)), tensors)
        assert_equal(ours, with_gradients(unfused(fn), tensors))

    @pytest.mark.parametrize("message", [next(iter(REFUSED)), "captured tensor, of"])
    def test_the_compiler_passes_an_error_on(self, launched, compiler, message):
        fn = REFUSED.get(message, lambda acc: acc + CAPTURED)
        with pytest.raises(Exception, match=message):
            compiler(fused(fn))(*inputs()[:2])

    @pytest.mark.parametrize("strict", [False, True])
    def test_an_exported_program_is_stored_whole(self, launched, strict):
        class Layer(nn.Module):
            def forward(self, *tensors):
                return fused(residual)(*tensors)

        file = io.BytesIO()
        torch.export.save(torch.export.export(Layer(), tuple(inputs()), strict=strict), file)
        run, tensors = torch.export.load(file).module(), inputs(gradients=True)
        assert_equal(with_gradients(run, tensors), with_gradients(unfused(residual), tensors))

    def test_under_torch_func_fn_keeps_its_own_backward_pass(self, launched):
        a, b, *_ = inputs(dtype=torch.float32)
        ours, stock = (
            torch.func.grad(lambda a, it=it: it(StraightThrough.apply)(a, b).sum())(a)
            for it in (fused, lambda fn: lambda a, b: (a @ b) * 2)
        )
        assert_equal(ours, stock)

    def test_meta_tensors_and_counting_flops(self):
        with FlopCounterMode(display=False) as counter:
            result = fused(residual)(*(x.to("meta") for x in inputs()))
        assert result.shape == (M, N) and counter.get_total_flops() == 2 * M * N * K

    @pytest.mark.gpu
    def test_a_cuda_graph_may_hold_the_first_call(self):
        a, b, bias, skip = inputs("cuda")

        def fn(acc, bias, skip):
            return F.leaky_relu(acc + bias, 0.125) + skip

        graph, result = capture(lambda: fused(fn)(a, b, bias, skip))
        for x in (a, bias, skip):
            x.neg_()
        graph.replay()
        assert_equal(result, unfused(fn)(a, b, bias, skip))
