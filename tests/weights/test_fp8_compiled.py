"""An FP8 layer under torch.compile, where plain operators round its input."""

import pytest
import stand_ins
import torch
from functorch.compile import make_boxed_func
from test_to_fp8 import device, every_recipe  # noqa: F401
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

from gemmladder import to_fp8
from gemmladder.products import fp8_compiled, quantize

K = 256


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def emulated(monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)


def layers(count, block="row", where="cpu", k=K):
    torch.manual_seed(0)
    made = nn.ModuleList(nn.Linear(k, 144) for _ in range(count))
    return to_fp8(made.to(where, torch.bfloat16), block=block)


def our_operators(graph):
    names = (str(node.target).split(".") for node in graph.nodes)
    return [name[1] for name in names if name[0] == "gemmladder" or "amax" in name]


def compiled(function, found, **options):
    """`found` gains the products and the roundings of each graph that Inductor would be given."""

    def record(module, inputs):
        found.extend(our_operators(module.graph))
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=record)
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def hard_rows(dtype):
    """Every pair of a largest value and another, among which are all the ties; and the extremes."""
    info, steps = torch.finfo(dtype), 1 + torch.arange(128) / 128
    below = torch.cat([steps / 2, -steps / 1024])
    pairs = below.repeat(128, 1).index_copy(1, torch.tensor([0]), steps[:, None])
    sizes = torch.tensor([0, info.tiny / 4, info.tiny * 64, info.max])[:, None]
    return torch.cat([pairs, sizes * below, torch.randn(64, K)]).to(dtype)


@pytest.mark.parametrize("block", ["row", "tensor", (1, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_rounding_has_the_kernels_bits(device, block, dtype):  # noqa: F811
    x, rounded = hard_rows(dtype).to(device), fp8_compiled.rounded
    if device == "cuda":
        rounded = torch.compile(rounded, fullgraph=True, dynamic=False)
    spoiled = x.clone()
    spoiled[3, 5], spoiled[4, 200] = torch.inf, torch.nan
    for given in (x, spoiled):
        found, right = rounded(given, block), quantize.reference(given, block)
        for it, other in zip(found, right, strict=True):
            torch.testing.assert_close(it.float(), other.float(), rtol=0, atol=0, equal_nan=True)


@every_recipe
def test_layers_that_read_one_input_round_it_once(emulated, block):
    three, found = layers(3, block), []

    def forward(x):
        return [layer(x) for layer in three]

    function = compiled(forward, found, dynamic=True)
    for shape in ((2, 150, K), (3, 5, K)):
        x = torch.randn(shape).bfloat16()
        assert all(map(torch.equal, function(x), forward(x)))
    assert found == ["amax", *["scaled_gemm"] * 3]


def test_an_input_that_has_changed_is_rounded_again(emulated):
    first, second = layers(2)

    def forward(x):
        before = first(x)
        x[::2] += 1
        return before, second(x)

    def unfunctionalized(module, inputs):
        return make_fx(module)(*(it.clone() if it.shape == x.shape else it for it in inputs))

    x = torch.randn(300, K).bfloat16()
    for backend in ("aot_eager", unfunctionalized):
        found = torch.compile(forward, backend=backend, fullgraph=True)(x.clone())
        assert all(map(torch.equal, found, forward(x.clone())))


@every_recipe
def test_results_and_gradients_are_those_of_eager_calls(device, block):  # noqa: F811
    (layer,) = layers(1, block, device)
    layer.activation = "silu"
    layer.bias.requires_grad_()
    x = torch.randn(150, 2, K, device=device).bfloat16().transpose(0, 1).requires_grad_()
    backend = "inductor" if device == "cuda" else "aot_eager"
    found, right = torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x)
    assert torch.equal(found, right)
    gradients = [torch.autograd.grad(y.sum(), (x, layer.bias)) for y in (found, right)]
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("block", "shape", "dynamic"),
    [
        pytest.param((128, 128), (300, 272), False, id="ragged blocks"),
        pytest.param("tensor", (0, K), False, id="no rows"),
        pytest.param("row", (16, K), False, id="few rows"),
        pytest.param("row", (K,), True, id="a vector"),
        pytest.param("row", (16, 1, K), True, id="decoding at any batch"),
    ],
)
def test_the_operator_stays_whole_for(emulated, block, shape, dynamic):
    (layer,), x, found = layers(1, block, k=shape[-1]), torch.randn(shape).bfloat16(), []
    assert torch.equal(compiled(layer, found, dynamic=dynamic)(x), layer(x))
    assert found == ["fp8_linear"]


def test_a_count_of_rows_may_depend_on_the_data(emulated):
    (layer,), x = layers(1, "tensor"), torch.randn(9, K).bfloat16()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        function = compiled(lambda x, kept: layer(x[kept]), [])
        for kept in (x[:, 0] > 0, x[:, 0] > 100):
            assert torch.equal(function(x, kept), layer(x[kept]))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_operator_and_so_its_gradient(emulated, strict):
    (layer,), x = layers(1), torch.randn(300, K).bfloat16()
    program = torch.export.export(layer, (x,), strict=strict).run_decompositions()
    assert our_operators(program.graph) == ["fp8_linear"]
