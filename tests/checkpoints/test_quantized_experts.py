"""Checkpoints whose quantised weights are in no `nn.Linear`: experts, and GPT-2's `Conv1D`."""

import copy
import pickle

import peft
import pytest
import stand_ins
import torch
import transformers
from make_fixtures import SIZES
from test_from_pretrained import (
    TOKENS,
    assert_same_bits,
    check_lora,
    check_serving,
    edit,
    error,
    quantized,
    tensors_in,
    twin_of,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gemmladder import ArgumentError, from_pretrained, to_fp8, to_int4

MOE = {**SIZES, "intermediate_size": 128, "num_experts_per_tok": 2, "num_local_experts": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}


def in_fp8(n, k):
    """Random tensors in a format, and the weight that they stand for."""
    codes, scales = torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(1, 1) / 8 + 0.1
    return {".weight": codes, ".weight_scale_inv": scales}, codes.float() * scales


def in_gptq(n, k, order=None):
    def words(x):
        return (x.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()

    codes, zeros = torch.randint(16, (n, k)), torch.randint(6, 10, (n, k // 32))
    scales = (torch.rand(n, k // 32) / 32).bfloat16()
    groups = (torch.randperm(k) if order is None else order) // 32
    tensors = {".qweight": words(codes).T, ".qzeros": words(zeros.T - 1), ".scales": scales.T}
    return tensors | {".g_idx": groups.int()}, (codes - zeros[:, groups]) * scales[:, groups]


def in_mxfp4(experts, k, n):
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(122, 127, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)


CASES = {
    "qwen3-fp8": (transformers.Qwen3MoeConfig(**MOE, moe_intermediate_size=128), FP8, in_fp8),
    "mixtral-gptq": (transformers.MixtralConfig(**MOE), GPTQ, in_gptq),
    "gpt-oss": (transformers.GptOssConfig(**MOE), {"quant_method": "mxfp4"}, in_mxfp4),
}


def make(folder, config, settings, draw, chooses=lambda name: ".experts." in name):
    """Writes the checkpoint, and returns an ordinary model with its values."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            x.data.normal_()
    model.save_pretrained(folder)
    plain, stored = tensors_in(folder), {}
    for name in [it for it in plain if chooses(it) and not it.endswith("bias")]:
        flip = torch.t if config.model_type == "gpt2" else torch.clone
        tensors, weight = draw(*flip(plain[name]).shape)
        plain[name] = flip(weight).bfloat16()
        stored[name] = {name.removesuffix(".weight") + end: x for end, x in tensors.items()}
    right = type(model).from_pretrained(None, config=config, state_dict=plain, dtype=torch.bfloat16)

    def replace(tensors):
        for name, others in stored.items():
            del tensors[name]
            tensors.update(others)

    edit(folder, replace, **settings)
    return right


@pytest.mark.parametrize("device", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_experts_stay_quantized_and_are_right(case, device, tmp_path, monkeypatch):
    right = make(tmp_path / "given", *CASES[case])
    if device == "emulated":
        stand_ins.emulate_gpu(monkeypatch)
    model = from_pretrained(tmp_path / "given", device_map=device.replace("emulated", "cpu"))
    assert len(quantized(model)) == 2
    for name, weight in quantized(model).items():
        assert torch.equal(weight.dequantize().cpu(), right.get_parameter(name))
        assert sum(it.nbytes for it in weight.parts) < 0.65 * right.get_parameter(name).nbytes
    right.set_experts_implementation("eager")
    ours, theirs = (it.model.layers[0].mlp.experts for it in (model, right))
    for tokens in (1, 9):
        x = 4 * torch.randn(tokens, 64).bfloat16()  # which gpt-oss clamps
        weights, choices = torch.rand(tokens, 4).bfloat16().topk(2)
        result = ours(*[it.to(model.device) for it in (x, choices, weights)])
        assert error(result.cpu(), theirs(x, choices, weights)) < (0.08 if "fp8" in case else 0.02)

    model.save_pretrained(tmp_path / "saved")
    given, saved = tensors_in(tmp_path / "given"), tensors_in(tmp_path / "saved")
    assert given.keys() == saved.keys()
    assert all(torch.equal(x.double(), saved[name].double()) for name, x in given.items())
    if device == "cpu":
        assert_same_bits(from_pretrained(tmp_path / "saved"), model)
        assert_same_bits(pickle.loads(pickle.dumps(model)), model)
        wide = copy.deepcopy(model).to(torch.float32)
        assert len(quantized(wide)) == 2
        limit = 0.08 if "fp8" in case else 1e-4  # FP8 rounds its inputs
        assert error(wide(TOKENS).logits, twin_of(wide)(TOKENS).logits) < limit


MODELS = {
    "qwen3": transformers.Qwen3MoeConfig(**MOE, moe_intermediate_size=96),  # which cuts a block
    "qwen2": transformers.Qwen2MoeConfig(  # whose shared expert's gate has one output
        **MOE, num_experts=4, moe_intermediate_size=64, shared_expert_intermediate_size=64
    ),
    "mixtral": CASES["mixtral-gptq"][0],
    "gpt-oss": CASES["gpt-oss"][0],
    "granite": transformers.GraniteMoeConfig(**MOE),  # whose own checkpoints stack the experts
}
CONVERTERS = {
    "row": to_fp8,
    "tensor": lambda model: to_fp8(model, block="tensor"),
    "block": lambda model: to_fp8(model, block=(128, 128)),
    "int4": lambda model: to_int4(model, group=32),
    "mixed": lambda model: to_fp8(to_int4(model, group=32, filter=lambda _, it: "experts" in it)),
}


@pytest.mark.filterwarnings("ignore:gemmladder")
@pytest.mark.parametrize(
    ("model", "converter", "stored"),
    [
        ("qwen3", "tensor", "mlp.experts.3.up_proj.weight_scale"),
        ("qwen2", "tensor", "mlp.shared_expert_gate.weight_scale"),
        ("qwen3", "block", "mlp.experts.3.gate_up_proj.weight_scale_inv"),
        ("mixtral", "block", "block_sparse_moe.experts.3.w3.weight_scale_inv"),
        ("mixtral", "mixed", "block_sparse_moe.experts.3.w3.weight_packed"),
        ("gpt-oss", "row", "mlp.experts.3.up_proj.bias"),
        ("gpt-oss", "block", "mlp.experts.3.gate_up_proj.bias"),
        ("gpt-oss", "int4", "mlp.experts.3.gate_proj.weight_packed"),
        ("granite", "int4", "block_sparse_moe.experts.3.gate_proj.weight_packed"),
    ],
)
@torch.no_grad()
def test_converted_experts_are_saved_one_by_one(model, converter, stored, tmp_path):
    config = copy.deepcopy(MODELS[model])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for bias in (x for name, x in model.named_parameters() if name.endswith("_bias")):
        bias.normal_()
    CONVERTERS[converter](model).save_pretrained(tmp_path / "first")
    assert sum(it.ndim == 3 for it in quantized(model).values()) == 2
    assert f"model.layers.0.{stored}" in (first := tensors_in(tmp_path / "first"))
    assert_same_bits(loaded := from_pretrained(tmp_path / "first"), model)
    loaded.save_pretrained(tmp_path / "second")
    assert tensors_in(tmp_path / "second").keys() == first.keys()


@pytest.mark.filterwarnings("ignore:gemmladder")
@pytest.mark.parametrize("converter", ["row", "int4"])
@torch.no_grad()
def test_a_layer_that_the_model_keeps_in_fp32_is_loaded_so(converter, tmp_path):
    """T5 does that where fp16 would overflow, and Hunyuan builds its router so."""
    t5 = transformers.T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    hunyuan = transformers.HunYuanMoEV1Config(**MOE, num_experts=4, moe_topk=2)
    for kind, config, name in (
        (transformers.T5EncoderModel, t5, "encoder.block.0.layer.1.DenseReluDense.wo"),
        (transformers.HunYuanMoEV1Model, hunyuan, "layers.0.mlp.gate.wg"),
    ):
        kind(config).save_pretrained(folder := tmp_path / kind.__name__)
        model = CONVERTERS[converter](kind.from_pretrained(folder, dtype=torch.float16))
        model.save_pretrained(folder)
        loaded = from_pretrained(folder, model_class=kind)
        assert loaded.get_submodule(name).weight.dtype == torch.float32
        assert torch.equal(loaded(TOKENS % 64)[0], model(TOKENS % 64)[0])


@pytest.mark.filterwarnings("ignore:gemmladder")
@torch.no_grad()
def test_names_that_transformers_changes_on_saving_load_again(tmp_path):
    """As HY4's gate; DeepSeek-V4's head, of which only the codes are renamed; and all of
    Nemotron-H, while a config of several schemes keeps the model's names."""
    mapping = {r"\.linear_gate": ".gate_proj", r"^head\.weight$": "lm_head.weight"}
    mapping[r"^backbone\."] = "model."
    model = transformers.GraniteMoeForCausalLM(copy.deepcopy(MODELS["granite"])).eval()
    to_int4(model, group=32, filter=lambda _, name: name.endswith("o_proj"))
    to_fp8(model, block="tensor").save_pretrained(tmp_path)

    def rename(tensors):
        tensors["head.weight"] = tensors.pop("lm_head.weight")
        for key in [*tensors]:
            old = key.replace("gate_proj", "linear_gate").replace("model.", "backbone.")
            tensors[old] = tensors.pop(key)

    assert_same_bits(from_pretrained(edit(tmp_path, rename), key_mapping=mapping), model)


@pytest.mark.filterwarnings("ignore:gemmladder")
@torch.no_grad()
def test_gpt_oss_as_quantisers_store_it_has_the_gate_in_its_even_columns(tmp_path):
    model = transformers.GptOssForCausalLM(copy.deepcopy(MODELS["gpt-oss"])).bfloat16()
    (experts := model.model.layers[0].mlp.experts).gate_up_proj_bias.normal_()
    to_fp8(model).save_pretrained(tmp_path)
    stored, up = tensors_in(tmp_path), "model.layers.0.mlp.experts.2.up_proj"
    values = stored[f"{up}.weight"].float() * stored[f"{up}.weight_scale"]
    assert torch.equal(values.bfloat16(), experts.gate_up_proj[2, :, 1::2].T)
    assert torch.equal(stored[f"{up}.bias"], experts.gate_up_proj_bias[2, 1::2])
    edit(tmp_path, lambda it: it.pop(f"{up}.bias"))
    with pytest.raises(ArgumentError, match=f"lacks {up}.bias"):
        from_pretrained(tmp_path)


@torch.no_grad()
def test_act_order_that_the_gate_and_up_share_keeps_them_one_product(tmp_path, monkeypatch):
    def in_one_order(n, k):
        return in_gptq(n, k, torch.randperm(k, generator=torch.Generator().manual_seed(k)))

    right = make(tmp_path, CASES["mixtral-gptq"][0], GPTQ, in_one_order)
    ours, theirs = (it.model.layers[0].mlp.experts for it in (from_pretrained(tmp_path), right))
    x, (weights, choices) = torch.randn(9, 64).bfloat16(), torch.rand(9, 4).bfloat16().topk(2)
    expected, launched = theirs(x, choices, weights), stand_ins.emulate_gpu(monkeypatch)
    assert error(ours(x, choices, weights), expected) < 0.02
    assert [it.activation for it in launched] == ["silu", None]


@pytest.mark.filterwarnings("ignore:gemmladder")
def test_lora_on_the_experts_themselves_keeps_no_sum_of_weights(monkeypatch):
    def gradients(base):
        torch.manual_seed(0)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(
            target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        adapted = peft.get_peft_model(base, config)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loss = adapted(TOKENS, labels=TOKENS).loss
        loss.backward()
        return torch.cat([it.grad.flatten() for it in adapted.parameters() if it.requires_grad])

    config, kept = copy.deepcopy(MODELS["mixtral"]), []
    model = to_int4(transformers.MixtralForCausalLM(config).bfloat16(), group=32)
    twin, launched = twin_of(model), stand_ins.emulate_gpu(monkeypatch)
    ours = gradients(model)
    assert not [it for it in kept if it.numel() in (4 * 256 * 64, 4 * 128 * 64)]
    assert "19-grouped" in {it.source.name for it in launched}
    assert error(ours, gradients(twin)) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_layer_is_offloaded_to_the_cpu(case, tmp_path):
    make(tmp_path, *CASES[case])
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), 0)
    offloaded = from_pretrained(tmp_path, device_map=places | {"model.layers": "cpu"})
    right = from_pretrained(tmp_path, device_map="cuda")(TOKENS.cuda()).logits
    assert torch.equal(offloaded(TOKENS.cuda()).logits, right)


def test_gpt_oss_generates_compiles_and_trains(tmp_path):
    make(tmp_path, *CASES["gpt-oss"])
    check_serving(model := from_pretrained(tmp_path), "aot_eager")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(TOKENS)
    assert not [it for it in kept if it.shape in ((4, 64, 256), (4, 128, 64))]  # no decoded weight
    check_lora(model, tmp_path / "adapter")


@pytest.mark.gpu
def test_gpt_oss_is_served_with_cuda_graphs(tmp_path):
    make(tmp_path, *CASES["gpt-oss"])
    check_serving(from_pretrained(tmp_path, device_map="cuda"), "inductor")


@pytest.mark.parametrize("lost", ["2.w3.qweight", "2.w3."])
def test_a_missing_expert_is_named(lost, tmp_path):
    make(tmp_path, *CASES["mixtral-gptq"])
    edit(tmp_path, lambda it: [it.pop(name) for name in list(it) if lost in name])
    with pytest.raises(ArgumentError, match=r"lacks .*experts.2.w3.qweight"):
        from_pretrained(tmp_path)


@torch.no_grad()
def test_gpt2s_transposed_layers(tmp_path):
    config = transformers.GPT2Config(vocab_size=32, n_embd=64, n_layer=1, n_head=2, n_positions=16)
    right = make(tmp_path, config, GPTQ, in_gptq, lambda name: ".c_" in name)
    model = from_pretrained(tmp_path)
    assert len(quantized(model)) == 4
    assert error(model(TOKENS).logits, right(TOKENS).logits) < 0.02
