"""The implementation of transformers' experts, against transformers' own in float64."""

import copy
import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest
import stand_ins
import torch
from on_gpu import capture
from torch import nn
from transformers.integrations import moe

import gemmladder
from gemmladder import ArgumentError, ahead

EXPERTS, WIDTH, TOKENS, CHOICES = 5, 32, 23, 3


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        stand_ins.emulate_gpu(monkeypatch)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("grouped products need Hopper")
    return request.param


def capped_gate(self, both):
    """Smooth, since rounding to 16 bits can carry a value across the jump in a clamp's gradient."""
    return both[..., ::2].tanh().sigmoid() * (both[..., 1::2] + 1)


def interleaved_gate(self, both):
    return self.act_fn(both[..., ::2]) * both[..., 1::2]


def layer(where, inner=24, activation=nn.SiLU, gate=None, **flags):
    if missing := flags.keys() - inspect.signature(moe.use_experts_implementation).parameters:
        pytest.skip(f"this release of transformers has no {missing}")

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, activation()
            first = (
                ("gate_up_proj", 2 * inner) if flags.get("has_gate", True) else ("up_proj", inner)
            )
            for name, n, k in ((*first, WIDTH), ("down_proj", WIDTH, inner)):
                shape = (k, n) if flags.get("is_transposed") else (n, k)
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *shape) / k**0.5))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, n)))
            if flags.get("has_post_expert_norm"):
                self.shift = nn.Parameter(torch.randn(EXPERTS, WIDTH))

        def _apply_post_expert_norm(self, rows, experts):
            return nn.functional.rms_norm(rows, (WIDTH,), eps=1e-6) + self.shift[experts]

    if gate:
        Experts._apply_gate = gate
    torch.manual_seed(0)
    config = SimpleNamespace(_experts_implementation="gemmladder")
    experts = moe.use_experts_implementation(Experts, **flags)(config)
    experts._is_expert_parallel = True  # or else transformers' own code expects no sentinel
    return experts.to(where, torch.bfloat16)


def outcome(experts, call=None, tokens=TOKENS):
    """The result and every gradient. Expert 1 gets no token, and some choices are the sentinel."""
    generator, like = torch.Generator().manual_seed(1), experts.down_proj
    x, grad = torch.randn(2, tokens, WIDTH, generator=generator).bfloat16().to(like)
    choices = torch.tensor([0, 2, 3, 4, EXPERTS])[
        torch.randint(5, (tokens, CHOICES), generator=generator)
    ]
    weights = torch.rand(tokens, CHOICES, generator=generator).bfloat16().to(like)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()]
    choices = choices.to(like.device)
    # transformers' batched form relies on a weight of 0 for the sentinel. Ours must not.
    masked = weights * (choices < EXPERTS) if like.dtype == torch.float64 else weights
    result = (experts if call is None else call)(x, choices, masked)
    return [result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def assert_agrees(experts, ours, gate=None):
    exact = copy.deepcopy(experts).double()
    exact.config._experts_implementation = "batched_mm"
    if gate:
        exact._apply_gate = gate.__get__(exact)
    for mine, right in zip(ours, outcome(exact), strict=True):
        assert (mine - right).norm() < 0.015 * right.norm()


KINDS = {
    "as Qwen3": {},
    "transposed and wide": {"is_transposed": True, "inner": 40},
    "as gpt-oss": {
        "is_concatenated": False,
        "is_transposed": True,
        "has_bias": True,
        "gate": capped_gate,
    },
    "biased": {"has_bias": True},
    "with a norm at the end": {"has_post_expert_norm": True},
    "ungated": {"has_gate": False, "activation": nn.Sigmoid},
    "a gate of its own": {"gate": capped_gate},
    "an activation of its own": {"activation": nn.Tanh},
    "an odd width": {"inner": 12},
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_kind_of_experts_agrees_in_its_result_and_gradients(device, kind):
    experts = layer(device, **kind)
    assert_agrees(experts, outcome(experts))


def test_a_clamp_has_the_gradients_of_transformers_own_in_16_bits(monkeypatch):
    def clamped_gate(self, both):
        return both[..., ::2].clamp(max=0.5).sigmoid() * (both[..., 1::2] + 1)

    stand_ins.emulate_gpu(monkeypatch)
    experts = layer("cpu", **KINDS["as gpt-oss"] | {"gate": clamped_gate})
    ours = outcome(experts)
    experts.config._experts_implementation = "grouped_mm"
    for mine, stock in zip(ours, outcome(experts), strict=True):
        assert (mine - stock).norm() < 0.015 * stock.norm()


def test_interleaved_weights_are_taken_so_with_the_usual_gate_too(device):
    experts = layer(device, is_concatenated=False)
    assert_agrees(experts, outcome(experts), interleaved_gate)


def compiled(experts):
    torch.compiler.reset()
    return torch.compile(experts, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("concatenated", [True, False], ids=["fused", "interleaved"])
def test_it_compiles_whole_to_the_bits_of_an_eager_call(device, concatenated):
    experts = layer(device, is_concatenated=concatenated)
    assert all(map(torch.equal, outcome(experts, compiled(experts)), outcome(experts)))


@pytest.mark.parametrize("replaced", ["gate", "activation"])
def test_compiled_experts_follow_a_later_change(device, replaced):
    experts = layer(device)
    assert outcome(experts, call := compiled(experts))[0].any()
    if replaced == "gate":
        experts._apply_gate = lambda both: 0 * both.chunk(2, -1)[0]
    else:
        experts.act_fn.forward = lambda x: 0 * x
    assert not outcome(experts, call)[0].any()


def test_it_runs_under_autocast(device):
    experts = layer(device)
    with torch.autocast(device, torch.bfloat16):
        ours = outcome(experts.float())
    assert ours[0].dtype == torch.float32
    assert_agrees(experts, ours)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["ours", "left"])
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("kind", ["as Qwen3", "biased"])
def test_an_index_that_is_no_experts_adds_nothing(device, dtype, parallel, kind):
    experts = layer(device, **KINDS[kind]).to(dtype)
    experts._is_expert_parallel = parallel
    right = outcome(experts, lambda x, i, weights: experts(x, i % EXPERTS, weights * (i < EXPERTS)))
    for index in (-1, -7, EXPERTS + 3):
        ours = outcome(experts, lambda x, i, w, n=index: experts(x, i.where(i < EXPERTS, n), w))
        for mine, other in zip(ours, right, strict=True):
            assert (mine - other).norm() <= 0.01 * other.norm()


@pytest.mark.parametrize("how", ["own", "global", "replaced"])
def test_a_hook_on_the_activation_runs(device, how, request):
    experts = layer(device)

    def zeros(module, inputs, result):
        return 0 * result if module is experts.act_fn else None

    if how == "replaced":
        experts.act_fn.forward = lambda x: 0 * x
    elif how == "own":
        experts.act_fn.register_forward_hook(zeros)
    else:
        request.addfinalizer(nn.modules.module.register_module_forward_hook(zeros).remove)
    assert not outcome(experts)[0].any()


def test_fp8_experts_run_as_they_do_by_default(monkeypatch):
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS as registry

    # Their kernels need a download, so the plain experts' stand in.
    monkeypatch.setitem(type(registry)._global_mapping, "auto", moe.batched_mm_experts_forward)
    experts, forward = layer("cpu"), registry.get_interface("gemmladder", None)
    assert_agrees(experts, outcome(experts, lambda *arguments: forward(experts, *arguments)))


@pytest.mark.gpu
def test_experts_that_are_left_to_transformers_can_be_captured():
    experts = layer("cuda").float()
    x, weights = torch.randn(4, WIDTH, device="cuda"), torch.rand(4, 2, device="cuda")
    choices = torch.tensor([[0, 1], [2, -1], [4, 3], [1, 2]], device="cuda")
    with torch.no_grad():
        x @ x.T  # cuBLAS cannot start up inside a capture
        graph, result = capture(lambda: experts(x, choices, weights))
        choices.copy_(choices.flip(0))
        graph.replay()
        torch.testing.assert_close(result, experts(x, choices, weights), rtol=1e-4, atol=1e-4)


SIZES = {
    "vocab_size": 50, "hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip


def test_experts_that_would_never_call_it_refuse_the_name():
    from transformers import Llama4TextConfig, Llama4TextModel, LlamaConfig, LlamaModel

    sizes, ours = SIZES | {"intermediate_size_mlp": 16}, {"experts_implementation": "gemmladder"}
    with pytest.raises(ArgumentError, match="Llama4TextExperts, which takes no"):
        Llama4TextModel(Llama4TextConfig(**sizes, **ours))
    with pytest.raises(ArgumentError, match="Llama4TextExperts, which takes no"):
        Llama4TextModel(Llama4TextConfig(**sizes)).set_experts_implementation("gemmladder")
    LlamaModel(LlamaConfig(**SIZES, **ours))  # it has no experts to miss


def test_an_early_transformers_is_named(monkeypatch):
    from transformers import LlamaConfig, LlamaModel

    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.6.2")
    with pytest.raises(ArgumentError, match=r"needs transformers 5\.7 or later, and this is 5\.6"):
        LlamaModel(LlamaConfig(**SIZES, experts_implementation="gemmladder"))


def test_no_tokens_give_gradients_of_zero(device):
    result, *gradients = outcome(layer(device), tokens=0)
    assert result.shape == (0, WIDTH) and not any(x.any() for x in gradients)


def test_the_gate_is_fused_and_inference_stores_no_products(monkeypatch):
    launched = stand_ins.emulate_gpu(monkeypatch)
    x, weights = torch.ones(4, WIDTH).bfloat16(), torch.ones(4, 2)
    with torch.no_grad():
        layer("cpu")(x, torch.zeros(4, 2, dtype=torch.int64), weights)
    assert [(it.activation, "products" in str(it.slots)) for it in launched] == [
        ("silu", False),
        (None, False),
    ]


@pytest.mark.parametrize("kind", list(KINDS.values())[:2], ids=list(KINDS)[:2])
def test_precompile_covers_training_and_inference(monkeypatch, kind):
    experts, built = layer("cpu", **kind), set()
    monkeypatch.setattr(ahead, "build", built.update)
    gemmladder.precompile(experts, training=True, arch="sm_80")
    assert not any(variant.source.name == "19-grouped" for variant in built)
    gemmladder.precompile(experts, training=True, arch="sm_90")
    launched = stand_ins.emulate_gpu(monkeypatch)
    for tokens in (2, 300):
        outcome(experts, tokens=tokens)
        with torch.no_grad():
            choices = torch.zeros(tokens, 1, dtype=torch.int64)
            experts(torch.ones(tokens, WIDTH), choices, torch.ones(tokens, 1))
    assert launched and set(launched) <= built


def test_a_whole_model_takes_it_by_name(monkeypatch):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    launched = stand_ins.emulate_gpu(monkeypatch)
    config = Qwen3MoeConfig(
        vocab_size=50, hidden_size=WIDTH, moe_intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2,
    )  # fmt: skip
    torch.manual_seed(0)
    model, tokens = Qwen3MoeForCausalLM(config).bfloat16(), torch.arange(20)[None]
    for weight in model.model.layers[0].mlp.experts.parameters():
        nn.init.normal_(weight, std=0.3)  # so that the experts dominate the logits
    stock = model(tokens).logits
    model.set_experts_implementation("gemmladder")
    assert (model(tokens).logits - stock).norm() < 0.02 * stock.norm() and len(launched) == 2


def test_what_the_kernels_do_not_take_is_left_to_transformers():
    experts = layer("cpu").float()
    assert_agrees(experts, outcome(experts))


def test_a_flag_from_a_later_release_is_left_to_transformers(monkeypatch):
    monkeypatch.setattr("gemmladder.pytorch.experts._UNKNOWN_FLAGS", {"has_a_new_step": False})
    launched, experts = stand_ins.emulate_gpu(monkeypatch), layer("cpu")
    experts.has_a_new_step = True
    assert_agrees(experts, outcome(experts))
    assert not launched


def test_the_flags_that_an_early_release_lacks_have_their_defaults(monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)
    experts, early = layer("cpu"), layer("cpu")
    for name in ("has_gate", "is_concatenated", "has_post_expert_norm"):
        vars(early).pop(name, None)
    assert_agrees(experts, outcome(early))


def test_importing_gemmladder_first_does_not_import_transformers_and_still_registers():
    code = (
        "import sys, gemmladder; assert 'transformers' not in sys.modules\n"
        "from transformers.integrations import moe\n"
        "assert 'gemmladder' in moe.ALL_EXPERTS_FUNCTIONS"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
