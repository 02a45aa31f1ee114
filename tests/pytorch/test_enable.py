"""`enable()`: torch's own operators give torch's answers, on the GPU and on an emulated one."""

import contextlib
import functools
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import stand_ins
import torch
from on_gpu import capture, integers
from stand_ins import plans
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemmladder
from gemmladder import DeviceError, disable, enable, usage
from gemmladder.planning.device import H100
from gemmladder.pytorch import aten
from gemmladder.runtime import dispatch, gpu
from gemmladder.torch_state import private

M, N, K = 24, 40, 16


@pytest.fixture
def launched(monkeypatch):
    return stand_ins.emulate_cuda_operators(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cpu":
        request.getfixturevalue("launched")
    elif reason := gpu.why_torch_is_preferred(torch.device("cuda")):
        pytest.skip(f"enable() leaves this GPU to torch: {reason}")
    return request.param


def maker(where, dtype=torch.bfloat16):
    """Makes tensors of small integers. `w` makes one that is laid out as a weight's transpose."""
    t = functools.partial(integers, dtype=dtype, device=where)
    return t, lambda *shape: t(*shape[:-2], shape[-1], shape[-2], seed=1).mT


def outcome(call):
    """All that a caller can see of `call()`: its result or its error, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            it = call()
            values = it.double().nan_to_num(0.125).tolist()
            seen = it.shape, it.stride(), it.dtype, it._version, values
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            seen = type(error), str(error).splitlines()[0]
    return seen, [str(warning.message) for warning in caught]


def assert_as_torch(call):
    theirs = outcome(call)
    with enable():
        assert outcome(call) == theirs


# fmt: off
SERVED = {
    "mm": lambda t, w: t(M, K) @ w(K, N),
    "mm of one row": lambda t, w: t(1, K) @ w(K, N),
    "mm into a view": lambda t, w: torch.mm(t(M, K), w(K, N), out=t(M, 2 * N)[:, :N]),
    "mm into a transpose": lambda t, w: torch.mm(t(M, K), w(K, N), out=w(M, N)),
    "mm into an empty out": lambda t, w: torch.mm(t(M, K), w(K, N), out=t(0)),
    "an outer product": lambda t, w: w(2, M, 1) @ w(2, 1, N),
    "bmm": lambda t, w: torch.bmm(t(2, M, K), w(2, K, N)),
    "bmm into an empty out": lambda t, w: torch.bmm(t(2, M, K), w(2, K, N), out=t(0)),
    "einsum": lambda t, w: torch.einsum("bik,bjk->bij", t(2, M, K), t(2, N, K)),
    "linear": lambda t, w: functional.linear(t(2, M, K), t(N, K), t(N)),
    "addmm": lambda t, w: torch.addmm(t(N), t(M, K), w(K, N), alpha=0.5, beta=-2),
    "beta of 0": lambda t, w: torch.addmm(t(N) * torch.nan, t(M, K), w(K, N), beta=0),
    "addmm into out": lambda t, w: torch.addmm(t(N), t(M, K), w(K, N), out=t(M, N)),
    "addmm_": lambda t, w: t(M, N).addmm_(t(M, K), w(K, N), beta=2),
    "baddbmm": lambda t, w: torch.baddbmm(t(N), t(2, M, K), w(2, K, N), alpha=True),
    "baddbmm_": lambda t, w: t(2, M, N).baddbmm_(t(2, M, K), w(2, K, N)),
    "relu": lambda t, w: torch._addmm_activation(t(N), t(M, K), w(K, N)),
    "mv": lambda t, w: t(N, K) @ t(K),
    "mv into an empty out": lambda t, w: torch.mv(t(N, K), t(K), out=t(0)),
    "addmv": lambda t, w: torch.addmv(t(N), t(N, K), t(2 * K)[::2], alpha=2),
    "addmv_ of a column": lambda t, w: t(N, 2)[:, 0].addmv_(t(N, K), t(K), beta=0),
    "dot": lambda t, w: t(K) @ t(K, seed=1),
    "vdot into out": lambda t, w: torch.vdot(t(K), t(K, seed=1), out=t(0)),
    "a negated view": lambda t, w: torch._neg_view(t(M, K)) @ w(K, N),
}
LEFT = {
    "float64": lambda t, w: t(M, K).double() @ w(K, N).double(),
    "complex": lambda t, w: (t(M, K).cfloat() @ w(K, N).cfloat()).real,
    "alpha of 0": lambda t, w: torch.addmm(t(N), t(M, K) * torch.nan, w(K, N), alpha=0),
    "a huge alpha": lambda t, w: torch.addmm(t(N), t(M, K), w(K, N), alpha=1e40),
    "a tiny beta": lambda t, w: torch.addmm(t(N) * torch.nan, t(M, K), w(K, N), beta=1e-60),
    "a complex beta": lambda t, w: torch.addmm(t(N), t(M, K), w(K, N), beta=1j),
    "no K": lambda t, w: torch._addmm_activation(t(N), t(M, 0), w(0, N)),
    "no rows": lambda t, w: t(0, K) @ w(K, N),
    "out of another shape": lambda t, w: torch.mm(t(M, K), w(K, N), out=t(3)),
    "out of another type": lambda t, w: torch.mm(t(M, K), w(K, N), out=t(M, N).float()),
    "out that overlaps itself": lambda t, w: torch.mm(t(1, K).expand(M, K), w(K, N), out=t(N).expand(M, N)),  # noqa: E501
    "out that is an operand": lambda t, w: torch.mm(a := t(1, 1), t(1, 1), out=a),
    "in place on a bias": lambda t, w: t(N).addmm_(t(M, K), w(K, N)),
    "in place on nothing": lambda t, w: t(0).addmm_(t(M, K), w(K, N)),
    "an fp32 addend": lambda t, w: torch.addmm(t(N).float(), t(M, K), w(K, N)),
    "an addend that is too large": lambda t, w: torch.addmm(t(2, M, N), t(M, K), w(K, N), beta=0),
    "mixed types": lambda t, w: t(M, K) @ w(K, N).half(),
    "mismatched K": lambda t, w: t(M, K) @ w(N, N),
    "mismatched K of 1": lambda t, w: t(M, 1) @ w(M, N),
    "mm of a batch": lambda t, w: torch.mm(t(2, M, K), w(K, N)),
    "bmm of a batch of 1": lambda t, w: torch.bmm(t(2, M, K), w(1, K, N)),
    "addmv of matrices": lambda t, w: torch.addmv(t(N), t(N, K), t(1, K)),
    "addmv with a matrix to add": lambda t, w: torch.addmv(t(1, N), t(N, K), t(K)),
    "dot of unequal lengths": lambda t, w: torch.dot(t(K), t(N)),
}
WIDENED = {
    "mm": lambda t, w, **x: torch.mm(t(M, K), w(K, N), torch.float32, **x),
    "addmm": lambda t, w, **x: torch.addmm(t(M, N), t(M, K), w(K, N), torch.float32, **x),
    "addmm of a bias": lambda t, w, **x: torch.addmm(t(N), t(M, K), w(K, N), torch.float32, **x),
    "addmm of fp32": lambda t, w, **x: torch.addmm(t(M, N).float(), t(M, K), w(K, N), torch.float32, **x),  # noqa: E501
    "bmm": lambda t, w, **x: torch.bmm(t(2, M, K), w(2, K, N), torch.float32, **x),
    "baddbmm": lambda t, w, **x: torch.baddbmm(t(2, M, N), t(2, M, K), w(2, K, N), torch.float32, **x),  # noqa: E501
}
# fmt: on


class TestSemantics:
    @pytest.mark.parametrize("call", SERVED)
    def test_what_is_served(self, where, call):
        t, w = maker(where)
        assert_as_torch(lambda: SERVED[call](t, w))
        assert_as_torch(lambda: SERVED[call](lambda *s, **k: 2 * t(*s, **k), w))  # a replay
        assert usage().served.total() == 2 and not usage().left

    @pytest.mark.parametrize("call", LEFT)
    def test_what_is_left_to_torch(self, where, call):
        assert_as_torch(lambda: LEFT[call](*maker(where)))
        assert usage().left.total() == 1 and not usage().served

    @pytest.mark.parametrize("call", WIDENED)
    def test_out_dtype(self, where, call):
        """torch has these forms on the GPU alone, so the CPU's result is worked out in fp32."""
        widened = functools.partial(WIDENED[call], *maker(where))
        with enable():
            result = widened()
            out = torch.full_like(result, torch.nan)
            assert widened(out=out) is out
        assert usage().served.total() == 2 and result.dtype == torch.float32
        t, w = maker(where, torch.float32)
        batch = result.shape[:-2]
        addend = t(N) if "bias" in call else t(*batch, M, N) * ("add" in call)
        expected = t(*batch, M, K) @ w(*batch, K, N) + addend
        assert torch.equal(result, expected) and torch.equal(out, expected)
        if where == "cuda":
            assert_as_torch(widened)

    def test_the_fused_gelu_is_the_tanh_one_as_in_cublas(self, where):
        t, w = maker(where, torch.float32)
        inputs = t(N), t(M, K) / 4, w(K, N)
        with enable():
            result = torch._addmm_activation(*inputs, use_gelu=True)
        expected = functional.gelu(torch.addmm(*inputs), approximate="tanh")
        torch.testing.assert_close(result, expected)
        if where == "cuda":
            torch.testing.assert_close(result, torch._addmm_activation(*inputs, use_gelu=True))

    def test_a_lack_of_scratch_memory_is_left_to_torch(self, launched, monkeypatch):
        def refuse_scratch(shape, strides, dtype, allocate=private.allocate):
            if dtype is torch.uint8:
                raise torch.OutOfMemoryError
            return allocate(shape, strides, dtype)

        a = integers(264, 129, device="cpu")  # its rows are unaligned, so it is copied
        monkeypatch.setattr(private, "allocate", refuse_scratch)
        assert_as_torch(lambda: a @ a.T)
        assert list(usage().left) == [("mm", "out of memory")]

    @pytest.mark.gpu
    def test_tensors_on_two_devices_get_torchs_error(self):
        for a, b in ((integers(M, k), integers(k, M, device="cpu")) for k in (1, K)):
            assert_as_torch(lambda a=a, b=b: a @ b)
            assert_as_torch(lambda a=a, b=b: b.T @ a.T)


class TestSettings:
    def test_tf32_follows_torch(self, launched, request):
        a = integers(K, K, dtype=torch.float32, device="cpu")
        with enable():
            a @ a
            request.getfixturevalue("tf32")
            a @ a, a @ a[0]  # cuBLAS has no TF32 for a vector
        assert [plan.problem.precision for plan in plans()] == [None, "tf32", None]

    def test_the_environment_overrules_tf32(self, launched, tf32, monkeypatch):
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        a = integers(64, 64, dtype=torch.float32, device="cpu")
        with gemmladder.enable():
            a @ a
        assert [plan.problem.precision for plan in plans()] == [None]

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has no overrides before 2.13")
    def test_torchs_own_override_may_come_and_go(self, launched, monkeypatch):
        from torch._native import registry

        (installed,) = (name for name in vars(registry) if name.endswith("_override_libs"))
        for name in ("_graphs", "_op_symbol_to_lib_graph", installed):
            monkeypatch.setattr(registry, name, {})  # so that the CPU's is forgotten afterwards
        registry.register_op_override("triton", "aten", "bmm", "CPU", lambda a, b: False, torch.mul)
        overrides, a = torch.backends.python_native, integers(2, 8, 8, device="cpu")
        overrides.enable_operations("bmm")
        exact = a.double() @ a.double()

        def is_right():
            return all(torch.equal(x @ x, exact.to(x.dtype)) for x in (a, a.double()))

        with gemmladder.enable():
            with overrides.operations_disabled("bmm"):
                assert is_right()
            assert is_right() and len(launched) == 2
        assert is_right() and len(launched) == 2 and vars(registry)[installed]

    def test_tf32_is_off_where_torch_bars_it(self, launched, tf32):
        with enable():
            torch.linalg.matrix_exp(integers(K, K, dtype=torch.float32, device="cpu"))
        assert {plan.problem.precision for plan in plans()} == {None}

    def test_the_sm_carve_out_reaches_the_plan(self, where, monkeypatch):
        monkeypatch.setattr(dispatch, "prepared", {})
        t, w = maker(where)
        a, b = t(2048, K), w(K, 4096 if where == "cuda" else N)
        expected = a @ b
        with enable():
            a @ b
            torch._C._set_sm_carveout_experimental(16)
            try:
                assert torch.equal(a @ b, expected)
            finally:
                torch._C._set_sm_carveout_experimental(None)
        whole, carved = plans()
        assert carved.device.sms == whole.device.sms - 16
        assert carved.config.get("SMS", 0) <= carved.device.sms
        assert 2 * carved.device.resident_clusters(2) <= carved.device.sms

    def test_another_gpu_is_served_only_for_invariance(self, launched, monkeypatch):
        monkeypatch.setattr(gpu, "describe", lambda index: replace(H100, arch="sm_80"))
        a = integers(K, K, device="cpu")
        assert_as_torch(lambda: a @ a)
        assert list(usage().left) == [("mm", "cuBLAS is likely faster on sm_80")] and not launched
        with enable(batch_invariant=True):
            a @ a
        assert plans()[0].problem.batch_invariant

    def test_a_gpu_that_cannot_run_the_kernels_is_left_to_torch(self, launched, monkeypatch):
        def refuse(index):
            raise DeviceError("too old")

        monkeypatch.setattr(gpu, "describe", refuse)
        with enable(batch_invariant=True):
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).sum() == 8
        assert list(usage().left) == [("mm", "too old")]


class TestSwitch:
    def state(self):
        """None if a product is torch's, or else whether it is batch invariant."""
        dispatch.prepared.clear()
        torch.ones(8, 8) @ torch.ones(8, 8)
        return next((plan.problem.batch_invariant for plan in plans()), None)

    def test_a_block_restores_what_it_found(self, launched):
        with enable():
            assert self.state() is False
            with contextlib.suppress(KeyError), enable(batch_invariant=True):
                assert self.state() is True
                with disable():
                    assert self.state() is None
                assert self.state() is True
                raise KeyError
            assert self.state() is False
        assert self.state() is None

    def test_a_call_lasts_and_holds_for_every_thread(self, launched):
        enable(), enable()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(self.state).result() is False
        disable(), disable()
        assert self.state() is None
        with pytest.raises(gemmladder.ArgumentError, match="True or False"):
            enable(batch_invariant="no")

    def test_usage_prints_a_table(self, launched):
        a = torch.ones(8, 8)
        with enable():
            a @ a, a @ a, a @ a[0], a.double() @ a.double()
        assert str(usage(reset=True)).splitlines() == [
            "operator  calls  ran on",
            "mm            2  gemmladder",
            "addmv_        1  gemmladder",
            "mm            1  torch: the type is float64",
        ]
        assert not usage().served

    def test_a_new_process_prints_nothing(self):
        code = "import gemmladder; gemmladder.enable(); gemmladder.disable(); gemmladder.enable()"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


class TestModels:
    def test_a_training_step_under_autocast(self, where):
        t, _ = maker(where, torch.float32)

        def step():
            inputs = [x.requires_grad_() for x in (t(2, M, K), t(N, K), t(N))]
            with torch.autocast(where, torch.bfloat16):
                result = functional.linear(*inputs)
            return torch.cat([x.flatten() for x in torch.autograd.grad(result, inputs, t(2, M, N))])

        step()  # cuBLAS may warn as it first meets autograd's thread
        assert_as_torch(step)
        assert usage().served == {"addmm": 1, "mm": 2}

    def test_the_encoders_fast_path(self, where):
        layer = nn.TransformerEncoderLayer(K, 2, N, batch_first=True, device=where).eval()
        x = maker(where, torch.float32)[0](2, 8, K)
        with torch.no_grad():
            expected = layer(x)
            with enable():
                torch.testing.assert_close(layer(x), expected)
        assert usage().served["_addmm_activation"] == 1 and not usage().left

    def test_flops_are_counted(self, launched):
        with enable(), FlopCounterMode(display=False) as counter:
            torch.ones(M, K) @ torch.ones(K, N)
        assert counter.get_total_flops() == 2 * M * N * K and launched

    def test_selective_checkpointing_saves_a_product(self, launched):
        saving = functools.partial(
            checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        )
        a = torch.ones(K, K, requires_grad=True)
        with enable():
            options = {"use_reentrant": False, "context_fn": saving}
            checkpoint.checkpoint(lambda a: (a @ a).sin(), a, **options).sum().backward()
        assert usage().served == {"mm": 3}

    def test_the_compiler_does_not_trace_the_kernels_after_a_graph_break(self, launched):
        graphs, a = [], integers(K, K, device="cpu")

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        @torch.compiler.disable(recursive=False)
        def untraced(a):
            return a @ a

        torch.compiler.reset()
        assert_as_torch(lambda: torch.compile(lambda a: untraced(a + 1), backend=backend)(a))
        assert len(graphs) == 1 and len(launched) == 1

    @pytest.mark.gpu
    def test_a_cuda_graph(self):
        t, w = maker("cuda")
        a, b = t(M, K), w(K, N)
        with enable():
            graph, result = capture(lambda: a @ b)
        a.neg_()
        graph.replay()
        assert torch.equal(result, a @ b)


OPINFOS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "vdot", "addbmm", "matmul")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", OPINFOS)
def test_torchs_own_samples_forward_and_backward(name, dtype, device="cuda"):
    from torch.testing._internal.common_methods_invocations import op_db

    def run(info, sample):
        result = info(sample.input, *sample.args, **sample.kwargs)
        inputs = [x for x in (sample.input, *sample.args) if x.requires_grad]
        weights = integers(result.numel(), dtype=dtype, device=device).view(result.shape)
        return result.detach(), *(torch.autograd.grad(result, inputs, weights) if inputs else ())

    for info in (info for info in op_db if info.name == name):
        for sample in info.sample_inputs(device, dtype, requires_grad=True):
            theirs = run(info, sample)
            with enable():
                ours = run(info, sample)
            for mine, expected in zip(ours, theirs, strict=True):
                size = expected.abs().max().item() if expected.numel() else 0
                error = size * (2**-18 if dtype == torch.float32 else 2**-5)  # a few roundings
                torch.testing.assert_close(mine, expected, rtol=0, atol=error, check_stride=True)
    assert usage().served
    assert {reason for _, reason in usage().left} <= {"an operand is empty"}


def test_every_form_of_each_operator_is_replaced():
    """But for the forms that torch composes from these."""
    for name in {overload.partition(".")[0] for overload in aten.OPERATORS}:
        for form in getattr(torch.ops.aten, name).overloads():
            overload = name if form == "default" else f"{name}.{form}"
            assert overload in aten.OPERATORS or overload in ("dot.out", "vdot.out")
