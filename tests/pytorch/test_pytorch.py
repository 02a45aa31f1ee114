"""`gemm()`, `linear()` and `Linear` inside PyTorch: on the GPU, and on the CPU with a stand-in."""

import copy
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_ins
import torch
from on_gpu import capture, forced, integers, operands
from stand_ins import formula
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gemmladder import ArgumentError, Linear, convert, gemm, linear
from gemmladder.activations import ACTIVATIONS
from gemmladder.harness.check import check

OP = torch.ops.gemmladder.gemm.default
M, N, K = 48, 72, 40  # most tests keep to one size, and so to a few compiled kernels


@pytest.fixture
def cpu(monkeypatch):
    stand_ins.replace_product(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cpu":
        request.getfixturevalue("cpu")
    return request.param


def layer_inputs(where, *leading, dtype=torch.bfloat16, gradients=False):
    shapes = ((*leading, K), (N, K), (N,))
    return [integers(*s, dtype=dtype, device=where).requires_grad_(gradients) for s in shapes]


def exact_linear(x, weight, bias=None):
    return formula(x, weight.T, bias).to(x.dtype)


def with_gradients(function, inputs):
    """The result of `function`, then the gradients of a weighted sum of it."""
    result = function(*inputs)
    weights = integers(*result.shape, dtype=result.dtype, device=result.device, seed=5)
    return result, *torch.autograd.grad(result, inputs, weights)


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def doubles(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, dtype=torch.float64, generator=generator).requires_grad_() for s in shapes
    ]


def small_model(where="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.Linear(N, K, bias=False))
    return model.to(where, torch.bfloat16)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class TestLinear:
    def test_any_leading_dimensions(self, where):
        for leading in ((), (M,), (2, 24), (2, 3, 8), (0,), (2, 0)):
            inputs = layer_inputs(where, *leading)
            assert_equal(linear(*inputs), exact_linear(*inputs))
        for leading in ((M,), (2, 3, 8), (2, 0)):
            inputs = layer_inputs(where, *leading, gradients=True)
            assert_equal(with_gradients(linear, inputs), with_gradients(exact_linear, inputs))

    def test_an_input_that_is_not_contiguous(self, where):
        x, weight, bias = layer_inputs(where, 2, M, 2)
        for view in (x[0, :, :1], x.transpose(0, 1)[:12]):
            assert_equal(linear(view, weight, bias), exact_linear(view, weight, bias))

    def test_a_square_weight_is_not_mistaken_for_its_transpose(self, monkeypatch):
        stand_ins.emulate_gpu(monkeypatch)
        x, weight = integers(2, 8, 16, device="cpu"), integers(16, 16, device="cpu")
        assert_equal(gemm(x, weight), x @ weight)
        assert_equal(linear(x, weight), x @ weight.T)

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_the_fused_activation(self, where, activation):
        x, weight, bias = layer_inputs(where, M)
        x = x / 4
        x[1, 0], x[2, 0] = torch.nan, torch.inf
        result = linear(x, weight, bias, activation=activation)
        finite = [0, *range(3, M)]
        check(result[finite], x[finite], weight.T, bias, activation=activation)
        expected = formula(x[1:3], weight.T, bias, activation=activation).bfloat16()
        torch.testing.assert_close(result[1:3], expected, rtol=0, atol=0, equal_nan=True)

    def test_the_layer_is_an_nn_linear(self, cpu):
        stock, ours = nn.Linear(K, N), Linear(K, N, activation="relu")
        ours.load_state_dict(stock.state_dict())
        x = torch.randn(2, 3, K)
        torch.testing.assert_close(ours(input=x), stock(x).relu())
        assert isinstance(ours, nn.Linear) and "activation='relu'" in repr(ours)
        with pytest.raises(ArgumentError, match="activation"):
            Linear(K, N, activation="tanh")


class TestConvert:
    def test_it_keeps_parameters_ties_hooks_and_state(self, cpu):
        model = nn.Sequential(nn.Embedding(N, K), nn.Sequential(nn.Linear(K, K)), nn.Linear(K, N))
        model[2].weight = model[0].weight
        calls, tokens = [], torch.arange(8)
        model[2].register_forward_hook(lambda *arguments: calls.append(1))
        expected, state = model(tokens), model.state_dict(keep_vars=True)

        assert convert(model) is model
        assert type(model[1][0]) is type(model[2]) is Linear
        after = model.state_dict(keep_vars=True)
        assert list(after) == list(state) and all(after[key] is state[key] for key in state)
        assert model[2].weight is model[0].weight
        torch.testing.assert_close(model(tokens), expected)
        assert len(calls) == 2

    def test_it_leaves_layers_with_behaviour_of_their_own(self):
        class Scaled(nn.Linear):
            pass

        class Packed(torch.Tensor):
            pass

        packed = nn.Linear(4, 4)
        packed.weight = nn.Parameter(packed.weight.detach().as_subclass(Packed))
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        model = nn.ModuleList([Scaled(4, 4), packed, normed, Linear(4, 4, activation="silu")])
        before = [type(layer) for layer in model]
        with pytest.warns(UserWarning, match="Scaled.*Packed.*ParametrizedLinear"):
            assert [type(layer) for layer in convert(model)] == before
        assert model[3].activation == "silu"
        with pytest.raises(ArgumentError, match="Module"):
            convert(model.state_dict())

    def test_a_converted_model_can_be_copied_and_pickled(self, cpu):
        model, file = convert(small_model()), io.BytesIO()
        torch.save(model, file)
        x = integers(M, K, device="cpu")
        for other in (
            copy.deepcopy(model),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        ):
            assert type(other[0]) is Linear
            assert_equal(other(x), model(x))

    def test_it_trains_as_the_stock_model_does(self, where):
        def train(model):
            optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
            for step in range(3):
                optimiser.zero_grad()
                model(integers(M, K, device=where, seed=step)).square().mean().backward()
                optimiser.step()
            return model.state_dict()

        ours, stock = train(convert(small_model(where))), train(small_model(where))
        torch.testing.assert_close(ours, stock, rtol=2**-6, atol=2**-8)
        assert (ours["2.weight"] - small_model(where)[2].weight).abs().max() > 2**-6


class TestGradients:
    @pytest.mark.parametrize(
        "shapes",
        [
            ((3, 4), (4, 2), (3, 2)),
            ((3, 4), (4, 2), (2,)),
            ((3, 1), (1, 1), (3, 1)),
            ((2, 3, 4), (2, 4, 2), ()),
            ((2, 3, 4), (4, 2), (2, 1, 2)),
            ((3, 4), (2, 4, 2), (3, 2)),
            ((1, 3, 4), (2, 4, 2), (1, 3, 1)),
            ((1, 3, 4), (4, 2), (1,)),
            ((2, 3, 4), (1, 4, 2), (2, 3, 2)),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("column_major", [False, True])
    def test_first_and_second_derivatives(self, cpu, shapes, column_major):
        a, b, c = doubles(*shapes)
        if column_major:
            a, b = (x.detach().mT.contiguous().mT.requires_grad_() for x in (a, b))

        def function(a, b, c):
            return gemm(a, b, c, alpha=0.7, beta=-1.5, activation="gelu")

        assert torch.autograd.gradcheck(function, (a, b, c))
        assert torch.autograd.gradgradcheck(function, (a, b, c), fast_mode=True)

    @pytest.mark.parametrize("shapes", [((4,), (3, 4), ()), ((2, 3, 4), (3, 4), (3,))], ids=str)
    @pytest.mark.parametrize("contiguous", [False, True])
    @pytest.mark.parametrize("activation", [None, "silu"])
    def test_first_and_second_derivatives_of_linear(self, cpu, shapes, contiguous, activation):
        def function(x, weight, bias):
            x = x if contiguous else torch.stack([x, x], -1)[..., 0]
            return linear(x, weight, bias, activation=activation)

        assert torch.autograd.gradcheck(function, doubles(*shapes))
        assert torch.autograd.gradgradcheck(function, doubles(*shapes), fast_mode=True)

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize("fused", [False, True])
    def test_through_an_activation(self, cpu, activation, fused):
        def ours(a, b, c):
            if fused:
                return OP(a, b, c, 0.5, 2.0, activation, None, None)
            return gemm(a, b, c, alpha=0.5, beta=2.0, activation=activation)

        inputs = [x.float() for x in doubles((5, 4), (4, 3), (3,))]
        expected = with_gradients(lambda *x: formula(*x, 0.5, 2.0, activation).float(), inputs)
        torch.testing.assert_close(with_gradients(ours, inputs), expected)

    @pytest.mark.parametrize("batches", [((), ()), ((2,), (2,)), ((2,), ()), ((), (2,))], ids=str)
    def test_an_fp32_result_gives_gradients_of_the_input_types(self, where, batches):
        inputs = [
            integers(*batches[0], M, K, device=where).requires_grad_(),
            integers(*batches[1], N, K, device=where).mT.requires_grad_(),
            integers(N, dtype=torch.float32, device=where).requires_grad_(),
        ]
        ours = with_gradients(
            lambda *x: gemm(*x, alpha=0.5, beta=2, out_dtype=torch.float32), inputs
        )
        assert_equal(ours, with_gradients(lambda *x: formula(*x, 0.5, 2).float(), inputs))

    @pytest.mark.parametrize("function", [linear, lambda x, weight, bias: gemm(x, weight.T, bias)])
    def test_the_backward_products_are_ours_and_copy_nothing(self, monkeypatch, function):
        launched = stand_ins.emulate_gpu(monkeypatch)
        x, weight, bias = layer_inputs("cpu", 2, 24, gradients=True)
        gradients = with_gradients(function, (x, weight, bias))[1:]
        assert len(launched) == 3
        assert all(plan.copies == () for plan in stand_ins.plans())
        assert all(gradient.is_contiguous() for gradient in gradients)

        result = function(x, weight, bias)
        with Operators() as operators:
            result.backward(torch.ones_like(result))
        assert operators.seen.count(OP) == 2
        assert not [seen for seen in operators.seen if "mm." in str(seen).replace("gemm", "")]

    @pytest.mark.parametrize("function", [linear, lambda x, weight: gemm(x, weight.T)])
    def test_a_frozen_weight_does_not_keep_its_input(self, cpu, function):
        x, weight, _ = layer_inputs("cpu", M)
        hidden = x.requires_grad_() + 1
        result, alive = function(hidden, weight), weakref.ref(hidden)
        del hidden
        assert alive() is None
        result.sum().backward()
        assert_equal(x.grad, weight.sum(0).expand(M, K))

    def test_autograd_notices_a_saved_tensor_that_out_overwrote(self, monkeypatch):
        stand_ins.emulate_gpu(monkeypatch)
        x, weight, _ = layer_inputs("cpu", M)
        result = linear(x, weight.requires_grad_())
        gemm(*operands(M, K, 8, device="cpu"), out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()

    def test_the_result_may_be_changed_in_place(self, where):
        inputs = layer_inputs(where, 2, 24, gradients=True)
        ours = with_gradients(lambda *x: linear(*x).relu_(), inputs)
        assert_equal(ours, with_gradients(lambda *x: exact_linear(*x).relu(), inputs))

    def test_checkpointing(self, cpu):
        inputs = layer_inputs("cpu", M, gradients=True)
        ours = with_gradients(lambda *x: checkpoint(linear, *x, use_reentrant=False), inputs)
        assert_equal(ours, with_gradients(exact_linear, inputs))

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_without_gradients(self, where, mode):
        x, weight, bias = layer_inputs(where, M, gradients=True)
        with mode():
            result = linear(x, weight, bias)
            assert not result.requires_grad
            assert result.is_inference() == (mode is torch.inference_mode)
            out = gemm(x, weight.T, bias, out=torch.empty_like(result))
        assert_equal((result, out), (exact_linear(x, weight, bias),) * 2)


class TestAutocast:
    def test_it_casts_as_the_stock_layer_does(self, where):
        inputs = layer_inputs(where, 2, 24, dtype=torch.float32, gradients=True)
        with torch.autocast(where, torch.bfloat16):
            ours, stock = with_gradients(linear, inputs), with_gradients(functional.linear, inputs)
        assert ours[0].dtype == torch.bfloat16
        assert_equal(ours, stock)

    def test_the_addend_is_not_narrowed_and_out_is_not_cast(self, cpu):
        a, b, c = torch.ones(1, 1), -torch.ones(1, 1), torch.tensor(1 + 2**-10)
        with torch.autocast("cpu", torch.bfloat16):
            assert gemm(a, b, c).item() == gemm(a, b, c.half()).item() == 2**-10
            assert gemm(a, b, out_dtype=torch.float32).dtype == torch.float32
            assert gemm(a * c, a, out=torch.empty(1, 1)).item() == c.item()

    def test_a_backward_pass_inside_autocast_keeps_the_forward_types(self, cpu):
        inputs = [x.float() for x in doubles((5, 4), (4, 3))]
        result = gemm(*inputs).sum()
        expected = torch.autograd.grad(result, inputs, retain_graph=True)
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(torch.autograd.grad(result, inputs), expected)


class TestTracing:
    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        torch.compiler.reset()

    def test_opcheck(self, where):
        x, weight, bias = layer_inputs(where, M, gradients=True)
        b = weight.detach().T.requires_grad_()
        torch.library.opcheck(OP, (x, b, bias, 1.0, 1.0, None, None, None))
        if where == "cpu":
            batch = integers(2, M, K, device=where).requires_grad_()
            torch.library.opcheck(OP, (batch, b, None, 0.5, 1.0, "relu", torch.float32, "01-naive"))

    def test_one_graph_serves_every_size(self, where):
        """Inductor needs a C++ compiler for the CPU, so there the graphs run as they are."""
        backend = "inductor" if where == "cuda" else "aot_eager"

        def function(x, weight, bias):
            return linear(x, weight, bias, activation="relu")

        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for leading in ((2, 24), (3, 16), (5, 8)):
                inputs = layer_inputs(where, *leading, gradients=True)
                expected = with_gradients(lambda *x: exact_linear(*x).relu(), inputs)
                assert_equal(with_gradients(compiled, inputs), expected)

    def test_a_compiled_model_under_autocast(self, cpu):
        model, x = convert(small_model()).float(), integers(2, 24, K, device="cpu").float()
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(compiled(x), model(x))
        assert_equal(compiled(x), model(x))

    def test_compiled_scalars_and_out(self, cpu):
        def function(a, b, out, alpha):
            return gemm(a, b, out, alpha=alpha, beta=2, activation="relu", out=out)

        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        a, b = operands(M, N, K, 2, device="cpu")
        for alpha in (0.5, -2.0):
            out = torch.ones(2, M, N)
            compiled(a, b, out, alpha)
            assert_equal(out, torch.relu(alpha * (a.float() @ b.float()) + 2))

    @pytest.mark.parametrize("strict", [False, True])
    def test_export(self, cpu, strict):
        model, x = convert(small_model()), integers(M, K, device="cpu")
        rows = {"input": {0: torch.export.Dim("rows")}}
        program = torch.export.export(model, (x,), dynamic_shapes=rows, strict=strict)
        assert [node.target for node in program.graph.nodes].count(OP) == 2
        assert_equal(program.module()(x[:7]), model(x[:7]))

    @pytest.mark.parametrize("traced_with_gradients", [False, True])
    def test_an_exported_activation_stays_fused_and_trains(self, cpu, traced_with_gradients):
        layer, x = Linear(K, N, activation="silu"), integers(M, K, device="cpu").float() / 8
        with torch.set_grad_enabled(traced_with_gradients):
            program = torch.export.export(layer, (x,))
        assert torch.ops.aten.silu.default not in [node.target for node in program.graph.nodes]
        x.requires_grad_()
        torch.testing.assert_close(
            with_gradients(program.module(), [x]), with_gradients(layer, [x])
        )

    @pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
    def test_jit_trace_records_the_product(self, cpu):
        x, weight, bias = layer_inputs("cpu", M)
        traced = torch.jit.trace(lambda *inputs: linear(*inputs), (x, weight, bias))
        assert_equal(traced(-x, weight, bias), exact_linear(-x, weight, bias))

    def test_meta_and_fake_tensors_launch_nothing(self):
        result = Linear(K, N, device="meta")(torch.empty(2, 3, K, device="meta"))
        assert result.is_meta and result.shape == (2, 3, N) and result.requires_grad
        with FakeTensorMode():
            a, b = torch.empty(2, M, K).half(), torch.empty(K, N).half()
            result = gemm(a, b, out_dtype=torch.float32)
            assert (result.shape, result.dtype) == ((2, M, N), torch.float32)
            with pytest.raises(ArgumentError, match="must match"):
                gemm(a, a)
        with pytest.raises(ArgumentError, match="a is on meta, b is on cpu"):
            gemm(torch.empty(M, K, device="meta"), torch.empty(K, N))

    def test_a_tensor_subclass_sees_the_operator(self, cpu):
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                seen.append(function)
                return super().__torch_function__(function, types, args, kwargs)

        seen, (a, b) = [], operands(M, N, K, device="cpu")
        result = gemm(a, b.as_subclass(Watched))
        assert OP in seen and type(result) is Watched
        assert torch.equal(result, a @ b)


class TestTransforms:
    @pytest.mark.parametrize(
        ("shapes", "modes"),
        [
            (((5, 3, 4), (4, 2), (2,)), (0, None, None)),
            (((3, 4), (4, 5, 2), (5,)), (None, 1, 0)),
            (((2, 3, 4), (4, 2), (3, 1, 5)), (None, None, 2)),
            (((3, 5, 4), (5, 2, 4, 2), (2, 3, 2)), (1, 0, None)),
        ],
    )
    def test_vmap(self, cpu, shapes, modes):
        inputs = [x.float() for x in doubles(*shapes)]
        ours = torch.vmap(lambda *x: gemm(*x, activation="silu"), modes)
        stock = torch.vmap(lambda *x: formula(*x, activation="silu").float(), modes)
        torch.testing.assert_close(with_gradients(ours, inputs), with_gradients(stock, inputs))

    def test_reverse_mode_transforms(self, cpu):
        x, weight, bias = (x.detach().float() for x in doubles((5, 4), (3, 4), (3,)))

        def derivatives(layer):
            def loss(weight, x):
                return layer(x, weight, bias).sin().sum()

            return (
                torch.vmap(torch.func.grad(loss), (None, 0))(weight, x),
                torch.func.grad(lambda w: torch.vmap(loss, (None, 0))(w, x).sum())(weight),
                torch.func.jacrev(torch.func.jacrev(loss))(weight, x),
                torch.func.vjp(layer, x, weight, bias)[1](torch.ones(5, 3)),
            )

        torch.testing.assert_close(derivatives(linear), derivatives(functional.linear))
        torch.testing.assert_close(
            derivatives(lambda *inputs: linear(*inputs, activation="silu")),
            derivatives(lambda *inputs: functional.silu(functional.linear(*inputs))),
        )

    def test_forward_mode_is_refused(self, cpu):
        a, b = operands(M, N, K, device="cpu")

        def jvp(function):
            return torch.func.jvp(function, (a,), (a,))

        for function in (lambda a: gemm(a, b), lambda a: OP(a, b, None, 1, 1, None, None, None)):
            with pytest.raises(ArgumentError, match="forward-mode"):
                jvp(function)
            with forward_ad.dual_level(), pytest.raises(ArgumentError, match="forward-mode"):
                function(forward_ad.make_dual(a, a))
        with pytest.raises(ArgumentError, match="forward-mode"):
            torch.compile(jvp, backend="aot_eager")(lambda a: gemm(a, b))
        torch.compiler.reset()  # or it would skip these frames in every later test

    def test_the_old_batched_gradients_are_refused(self, monkeypatch):
        stand_ins.emulate_gpu(monkeypatch)
        x, weight, _ = layer_inputs("cpu", M, gradients=True)
        grads = integers(2, M, N, device="cpu")
        with pytest.raises(ArgumentError, match="no memory of its own"):
            torch.autograd.grad(linear(x, weight), x, grads, is_grads_batched=True)


@pytest.mark.gpu
class TestStreams:
    def test_a_side_stream_orders_the_product_and_its_copies(self):
        a, b = operands(M, N, K)
        late, side = torch.zeros_like(integers(M, K + 1))[:, :K], torch.cuda.Stream()
        gemm(late, b)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            result = gemm(late.copy_(a), b)
        torch.cuda.synchronize()
        check(result, a, b, exact=True)

    def test_threads_with_streams_of_their_own(self):
        def work(seed):
            with torch.cuda.stream(torch.cuda.Stream()):
                a, b = integers(M, K + seed % 2, seed=seed)[:, :K], integers(N, K, seed=seed).T
                sizes = [M - i % 8 for i in range(64)]
                results = torch.cat([gemm(a[:m], b) for m in sizes])
                check(results, torch.cat([a[:m] for m in sizes]), b, exact=True)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))

    @pytest.mark.parametrize("name", [None, "15-balanced-tiles"])
    def test_a_thread_whose_first_cuda_call_is_a_product(self, name):
        (a, b), kernel = operands(M, N, K), forced(name)
        out = gemm(a, b, kernel=kernel).fill_(torch.nan)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gemm, a, b, out=out, kernel=kernel).result()
        check(out, a, b, exact=True)

    def test_a_graph_of_a_forward_and_a_backward_pass(self):
        inputs, weights = layer_inputs("cuda", M, gradients=True), integers(M, N, seed=5)

        def step():
            result = linear(*inputs)
            return result.detach(), *torch.autograd.grad(result, inputs, weights)

        step()
        graph, results = capture(step)
        for tensor in inputs:
            tensor.detach().copy_(integers(*tensor.shape, seed=9))
        graph.replay()
        fresh = [tensor.detach().requires_grad_() for tensor in inputs]
        assert_equal(results, with_gradients(exact_linear, fresh))
