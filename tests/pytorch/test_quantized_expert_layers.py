"""Experts after `to_fp8` and `to_int4`, against transformers' own on the same values."""

import copy
import io
import pickle

import pytest
import stand_ins
import test_experts
import torch
import transformers
from on_gpu import capture
from test_experts import CHOICES, EXPERTS, SIZES, WIDTH, layer
from torch.utils.flop_counter import FlopCounterMode

import gemmladder
from gemmladder import ArgumentError, ahead, to_fp8, to_int4, usage
from gemmladder.products import grouped_quantized
from gemmladder.weights import four_bit, fp8
from gemmladder.weights.quantized import QuantizedWeight

KINDS = {
    "fused": {"inner": 64},
    "narrow": {"inner": 32},
    "as gpt-oss": test_experts.KINDS["as gpt-oss"] | {"inner": 64},
    "ungated": test_experts.KINDS["ungated"] | {"inner": 32},
}
CONVERTERS = {
    "row": to_fp8,
    "block": lambda it: to_fp8(it, block=(128, 128)),
    "int4": lambda it: to_int4(it, group=32),
}
each_format = pytest.mark.parametrize("format", CONVERTERS)
device = test_experts.device  # the fixture


def inputs(like, tokens=23, dtype=None):
    """Expert 1 gets no token, and some choices are no expert's."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, WIDTH, generator=generator).bfloat16()
    draws = torch.randint(5, (tokens, CHOICES), generator=generator)
    choices = torch.tensor([0, 2, 3, 4, EXPERTS])[draws]
    weights = (torch.rand(tokens, CHOICES, generator=generator) * (choices < EXPERTS)).bfloat16()
    x, weights = (it.to(like.device, dtype or like.dtype).requires_grad_() for it in (x, weights))
    return x, choices.to(like.device), weights


def outcome(experts, call=None, **how):
    x, choices, weights = inputs(experts.down_proj, **how)
    result = (experts if call is None else call)(x, choices, weights)
    of_x, of_weights = torch.autograd.grad(result, (x, weights), x.detach().flip(0))
    return result, of_x, of_weights * (choices < EXPERTS)


def assert_agrees(experts, kind, ours, limit):
    exact = layer(experts.down_proj.device, **KINDS[kind]).double()
    exact.load_state_dict(experts.state_dict())
    exact.config._experts_implementation = "batched_mm"
    for mine, right in zip(ours, outcome(exact), strict=True):
        assert (mine - right).norm() < limit * right.norm()


def limit_of(format):
    return 0.015 if format == "int4" else 0.07  # FP8 rounds its inputs


@each_format
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_agrees_in_its_result_and_gradients(device, kind, format):
    experts = CONVERTERS[format](layer(device, **KINDS[kind]))
    assert_agrees(experts, kind, ours := outcome(experts), limit_of(format))
    assert {why for _, why in usage().left} == (
        set() if kind == "fused" else {"a bias, or a gate that no kernel applies"}
    )
    with torch.no_grad():
        assert torch.equal(experts(*inputs(experts.down_proj)), ours[0])


@each_format
def test_torch_gives_the_kernels_results_elsewhere(format, monkeypatch):
    experts = CONVERTERS[format](layer("cpu", **KINDS["fused"]))
    by_torch = outcome(experts)
    assert [name for name, _ in usage().left] == ["quantised experts"]
    stand_ins.emulate_gpu(monkeypatch)
    for mine, other in zip(by_torch, outcome(experts), strict=True):
        assert (mine - other).norm() < 0.01 * other.norm()


@each_format
def test_the_gate_stays_fused_when_compiled(device, format):
    experts = CONVERTERS[format](layer(device, **KINDS["fused"]))
    given = inputs(experts.down_proj)
    with torch.no_grad():
        assert torch.equal(test_experts.compiled(experts)(*given), experts(*given))


@each_format
def test_it_compiles_whole_and_runs_in_other_types(device, format):
    experts = CONVERTERS[format](layer(device, **KINDS["as gpt-oss"]))
    compiled = test_experts.compiled(experts)
    assert_agrees(experts, "as gpt-oss", outcome(experts, compiled), limit_of(format))
    for dtype in (torch.float16, torch.bfloat16):  # the first is not the type of int4's scales
        with torch.autocast(device, dtype):
            ours = outcome(experts.float())
        assert ours[0].dtype == torch.float32
        assert_agrees(experts, "as gpt-oss", ours, limit_of(format))
    assert "quantised experts" not in dict(usage().left.keys())
    assert_agrees(experts, "as gpt-oss", outcome(experts), limit_of(format))
    assert_agrees(experts.half(), "as gpt-oss", outcome(experts), limit_of(format))


@torch.no_grad()
def test_rounding_tokens_before_they_are_spread_gives_the_same_bits(device, monkeypatch):
    experts = to_fp8(layer(device, **KINDS["fused"]))
    afterwards = experts(*inputs(experts.down_proj))
    monkeypatch.setattr(grouped_quantized, "MANY_BYTES", 0)
    assert torch.equal(experts(*inputs(experts.down_proj)), afterwards)


@pytest.mark.parametrize("kind", [fp8.Fp8ByTensor, fp8.Fp8ByBlock, four_bit.Mxfp4Weight])
def test_the_product_alone(device, kind):
    weight = kind.of(torch.randn(3, 256, 160, device=device).bfloat16() / 12)
    x = torch.randn(4, 160, device=device).bfloat16().requires_grad_()
    offsets = torch.tensor([2, 2, 6], device=device).int()
    tokens = torch.tensor([0, 1, 2, 3, 0, 1, 2], device=device)
    exact = stand_ins.grouped(x[tokens], weight.dequantize().mT, offsets)
    exact = exact[:, :128].relu() * exact[:, 128:]
    with FlopCounterMode(display=False) as counter:
        ours = weight.grouped(x, offsets, "relu", tokens)
    assert counter.get_total_flops() == 2 * 7 * 256 * 160
    assert (ours - exact).norm() < 0.07 * exact.norm() and not ours[6].any()
    mine, right = (torch.autograd.grad(it.sum(), x)[0] for it in (ours, exact))
    assert (mine - right).norm() < 0.2 * right.norm()

    assert weight.grouped(x[:0], offsets).shape == (0, 256)
    with pytest.raises(ArgumentError, match=r"take \(rows, 160\)"):
        weight.grouped(x[:, :128], offsets)
    with pytest.raises(ArgumentError, match=r"must be \(3,\) in int32"):
        weight.grouped(x, offsets[1:])


@torch.no_grad()
def test_it_is_exported_for_any_count_of_tokens():
    experts, tokens = to_fp8(layer("cpu", **KINDS["fused"])), torch.export.Dim("tokens", min=2)
    example = tuple(it.detach() for it in inputs(experts.down_proj))
    program = torch.export.export(experts, example, dynamic_shapes=[({0: tokens},) * 3]).module()
    fewer = inputs(experts.down_proj, 5)
    assert torch.equal(program(*fewer), experts(*fewer))


def test_the_weights_are_frozen_and_none_is_kept_decoded(device):
    experts, kept = to_fp8(layer(device, **KINDS["as gpt-oss"])), []
    assert not any(it.requires_grad for it in experts.parameters())
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        outcome(experts)
    assert not [it for it in kept if it.ndim == 3 and it.itemsize == 2]
    experts.requires_grad_()
    with pytest.raises(ArgumentError, match="a quantised weight has no gradient"):
        outcome(experts)


@pytest.mark.parametrize(("format", "kind"), [("block", "fused"), ("int4", "as gpt-oss")])
def test_precompile_covers_them(format, kind, monkeypatch):
    experts, built = CONVERTERS[format](layer("cpu", **KINDS[kind])), set()
    monkeypatch.setattr(ahead, "build", built.update)
    gemmladder.precompile(experts, training=True, dtypes=[torch.bfloat16, torch.float16])
    launched = stand_ins.emulate_gpu(monkeypatch)
    for tokens in (2, 300):
        outcome(experts, tokens=tokens)
        with torch.autocast("cpu", torch.float16):
            outcome(experts, tokens=tokens)
    assert launched and set(launched) <= built


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["ours", "left"])
@torch.no_grad()
def test_a_graph_follows_new_routes(format, dtype):
    experts = CONVERTERS[format](layer("cuda", **KINDS["fused"])).to(dtype)
    x, choices, weights = inputs(experts.down_proj)
    experts(x, choices, weights), x[None] @ x.T  # cuBLAS cannot start up inside a capture
    graph, result = capture(lambda: experts(x, choices, weights))
    choices.copy_(choices.flip(0))
    graph.replay()
    right = experts(x, choices, weights)
    assert (result - right).norm() <= (dtype == torch.float32) * 0.01 * right.norm()


def model_of(kind, **sizes):
    sizes = {**SIZES, "intermediate_size": 64, "num_local_experts": 4, **sizes}
    config = getattr(transformers, f"{kind}Config")(**sizes, num_experts_per_tok=2)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def quantized(model):
    names = [it for it, x in model.named_parameters() if isinstance(x, QuantizedWeight)]
    return [it.rpartition(".")[2] for it in names if "experts" in it]


@pytest.mark.filterwarnings("ignore:gemmladder")
def test_filter_is_asked_about_experts():
    model = to_fp8(model_of("Mixtral"), filter=lambda layer, name: "experts" not in name)
    assert not quantized(model) and model.config._experts_implementation != "gemmladder"
    with pytest.warns(UserWarning, match=r"experts \(filter raised an error: .*in_features"):
        assert not quantized(to_fp8(model, filter=lambda layer, name: layer.in_features > 8))
    assert quantized(to_fp8(model)) == ["gate_up_proj", "down_proj"]
    assert model.config._experts_implementation == "gemmladder"
    with pytest.warns(UserWarning, match=r"experts \(it is quantised already, as Fp8ByRow\)"):
        to_int4(model, group=32, filter=lambda layer, name: "experts" in name)


def test_convert_names_only_experts_that_run_elsewhere(recwarn):
    experts = model_of("Mixtral").model.layers[0].mlp.experts
    with pytest.warns(UserWarning, match='experts need experts_implementation="gemmladder"'):
        gemmladder.convert(experts)
    experts.config._experts_implementation = "gemmladder"
    gemmladder.convert(experts)
    assert not [it for it in recwarn if "gemmladder" in str(it.message)]


def test_a_group_that_does_not_divide_the_experts_changes_nothing():
    model = model_of("GptOss", hidden_size=64, head_dim=32, intermediate_size=96)
    with pytest.raises(ArgumentError, match=r"the 96 inputs of .*mlp.experts: use group=32"):
        to_int4(model, group=64)
    assert not any(isinstance(it, QuantizedWeight) for it in model.parameters())


@pytest.mark.filterwarnings("ignore:gemmladder")
@each_format
@torch.no_grad()
def test_transposed_experts_are_stored_and_copied_with_the_same_bits(format):
    model, other = (CONVERTERS[format](model_of("GptOss")) for _ in range(2))
    torch.save(model.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    tokens = torch.arange(9)[None]
    for it in (other, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).float().bfloat16()):
        assert len(quantized(it)) == 2
        torch.testing.assert_close(it.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(other(tokens).logits, model(tokens).logits)

    plain = model_of("GptOss")  # such experts are in a state dict of 0.2, and are rounded
    other.load_state_dict(plain.state_dict())
    assert torch.equal(other(tokens).logits, CONVERTERS[format](plain)(tokens).logits)


@pytest.mark.filterwarnings("ignore:gemmladder")
@pytest.mark.parametrize(
    ("kind", "converter", "most"),
    [
        ("Qwen3Moe", to_fp8, 0.502),
        ("Qwen3Moe", to_int4, 0.266),
        ("GptOss", CONVERTERS["block"], 0.501),
        ("GptOss", lambda it: to_int4(it, group=64), 0.288),
    ],
)
def test_the_memory_of_a_published_layer(kind, converter, most):
    wide = {"hidden_size": 2880, "intermediate_size": 2880} if kind == "GptOss" else {}
    with torch.device("meta"):
        model = model_of(kind, **{"hidden_size": 2048, "head_dim": 64, **wide})
    weights = [it for it in converter(model).parameters() if it.ndim == 3]
    held = sum(part.nbytes for it in weights for part in it.parts)
    assert len(weights) == 2 and held <= most * sum(it.nbytes for it in weights)
