"""`pack_4bit`, and the products that take its weights."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import stand_ins
import torch
from on_gpu import capture
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from gemmladder import ArgumentError, gated_linear, gated_mlp, linear, pack_4bit
from gemmladder.harness import reference
from gemmladder.harness.products import gated
from gemmladder.planning.families import four_bit as family
from gemmladder.products import packing
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes

BF16, FP16 = torch.bfloat16, torch.float16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
every_format = pytest.mark.parametrize("group", [32, 64, 128, "row", "mxfp4"])
every_type = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "emulated":
        stand_ins.emulate_gpu(monkeypatch)
    return request.param.replace("emulated", "cpu")


def parts(n, k, group=128, dtype=BF16, seed=0, exact=False):
    """Codes, scales and zeros. If `exact`, the scales are powers of two."""
    torch.manual_seed(seed)
    shape = n, k // {"row": k, "mxfp4": 32}.get(group, group)
    codes, exponents = torch.randint(16, (n, k)).byte(), torch.randint(3, shape) - 1
    if group == "mxfp4":
        return codes, (exponents + (127 if exact else 123)).byte(), None
    scales = 2.0**exponents if exact else torch.randn(shape) / 64
    return codes, scales.to(dtype), torch.randint(17, shape).byte()


def meaning(codes, scales, zeros):
    """In float64, from the formats' definitions."""

    def spread(x):
        return x.double().repeat_interleave(codes.shape[-1] // x.shape[-1], -1)

    if scales.dtype == torch.uint8:
        powers = (2 ** (spread(scales) - 127)).where(spread(scales) < 255, torch.nan)
        return E2M1[codes.long()] * powers
    return (codes - (8 if zeros is None else spread(zeros)) * torch.ones(())) * spread(scales)


def packed(device, codes, scales, zeros):
    moved = (x if x is None else x.to(device) for x in (codes, scales, zeros))
    return pack_4bit(*moved, format="mxfp4" if scales.dtype == torch.uint8 else "int4")


def weight_of(device, *arguments, **options):
    return packed(device, *parts(*arguments, **options))


def normal(*shape, device, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def assert_equal(x, y):
    torch.testing.assert_close(x, y.to(x), rtol=0, atol=0, equal_nan=True)


def by_eights(x, weight):
    """A few rows at a time on a GPU, so that these tests share their kernels."""
    return torch.cat([linear(rows, weight) for rows in x.split(8 if x.is_cuda else len(x))])


@every_format
@every_type
def test_the_identity_gives_each_code_at_each_place_of_a_word(device, group, dtype):
    _, scales, zeros = parts(64, 128, group, dtype)
    places = torch.arange(128) + 3 * torch.arange(64)[:, None]
    codes = torch.cat([(places + shift) % 16 for shift in range(16)]).byte()
    given = codes, scales.repeat(16, 1), None if zeros is None else zeros.repeat(16, 1)
    weight, right = packed(device, *given), meaning(*given).to(dtype)
    assert (weight.shape, type(weight.dequantize())) == (codes.shape, torch.Tensor)
    assert_equal(weight.dequantize(), right)
    assert_equal(by_eights(torch.eye(128, dtype=dtype, device=device), weight), right.T)


@every_format
@pytest.mark.parametrize("groups", [1, 3, 13])
def test_small_integers_are_exact_with_another_power_of_two_in_each_group(device, group, groups):
    k = groups * {"row": 27, "mxfp4": 32}.get(group, group)
    codes, scales, zeros = parts(72, k, group, exact=True)
    x = torch.randint(-2, 3, (7, k)).bfloat16()
    for zero in [None] if zeros is None else [None, zeros, 0 * zeros, 0 * zeros + 15.0]:
        result = linear(x.to(device), packed(device, codes, scales, zero))
        assert_equal(result, x.double() @ meaning(codes, scales, zero).T)


@every_type
def test_the_ends_of_mxfp4s_scales_give_what_the_decoded_weight_gives(device, dtype):
    codes = torch.arange(16).byte().repeat(8)[:, None].expand(128, 32)
    scales = torch.tensor([0, 1, 2, 103, 127, 253, 254, 255]).byte().repeat_interleave(16)[:, None]
    weight, right = packed(device, codes, scales, None), meaning(codes, scales, None)
    assert_equal(weight.dequantize(), right)
    x = torch.full((1, 32), 2.0**-5, dtype=dtype, device=device)
    assert_equal(linear(x, weight)[0], right.to(dtype)[:, 0])


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,), (3, 0)], ids=str)
def test_a_bias_and_an_activation_on_any_leading_dimensions(device, leading):
    weight, x = weight_of(device, 200, 384), normal(*leading, 384, device=device)
    bias = normal(200, device=device)
    result = linear(x, weight, bias, activation="gelu")
    assert result.shape == (*leading, 200) and result.dtype == BF16
    rows = result.view(-1, 200), x.view(-1, 384)
    reference.check(*rows, weight.dequantize().T, bias, activation="gelu")


def test_inputs_with_any_strides_and_weights_of_any_size(device):
    weight, x = weight_of(device, 72, 128), normal(2, 3, 257, device=device)
    for view in (x[0, :, 1:129], x[0, :, :256:2], x[..., :128], x[0, :1, :128].expand(5, -1)):
        assert_equal(linear(view, weight), linear(view.contiguous(), weight))
    for n, k in ((0, 128), (8, 0)):
        codes = torch.zeros(n, k, dtype=torch.uint8, device=device)
        empty = pack_4bit(codes, codes[:, ::128].bfloat16())
        assert_equal(linear(x[0, :, :k], empty), torch.zeros(3, n))
        assert empty.dequantize().shape == pickle.loads(pickle.dumps(empty)).shape == (n, k)


def test_the_gate_is_rounded_once(device):
    weights = [weight_of(device, 200, 256, seed=seed) for seed in range(2)]
    result = gated_linear(x := normal(3, 256, device=device), *weights)
    gated.check(result, x, *(it.dequantize() for it in weights), activation="silu")
    down = weight_of(device, 72, 200, "row")
    assert_equal(gated_mlp(x, *weights, down), linear(result, down))


@pytest.mark.parametrize(("rows", "power", "launches"), [(40, 0, 1), (40, 3, 2), (9, 3, 1)])
def test_a_gate_on_many_rows_takes_two_launches_if_the_estimates_say(
    rows, power, launches, monkeypatch
):
    launched, both = stand_ins.emulate_gpu(monkeypatch), weight_of("cpu", 256, 128)
    monkeypatch.setattr(family, "microseconds", lambda work: work.waited**power)
    result = gated_linear(x := normal(2, rows, 128, device="cpu"), *both.chunk(2))
    assert [it.source.name for it in launched] == ["22-four-bit"] * launches
    gated.check(result[1], x[1], *both.dequantize().chunk(2), activation="silu")


@pytest.mark.gpu
def test_a_gate_of_many_rows():
    both, x = weight_of("cuda", 8192, 4096), normal(4100, 4096, device="cuda")
    result = gated_linear(x, *both.chunk(2))
    gated.check(result, x, *both.dequantize().chunk(2), activation="silu")


def test_views_stacks_and_mixed_formats_give_their_true_values(device):
    given = [x.view(2, 136, -1) for x in parts(272, 128)]
    stack, x = packed(device, *given), normal(3, 128, device=device)
    assert_equal(matrix := stack.dequantize(), meaning(*given))
    copied = [(0, slice(8, 80))] * modes.is_on_gpu(x)  # these rows are decoded for gemm()
    for index in (1, (1, slice(64, 136)), (0, slice(64)), *copied):
        reference.check(linear(x, stack[index]), x, matrix[index].T)
    other = weight_of(device, 136, 128, "mxfp4")
    right = functional.silu(linear(x, stack[0])) * linear(x, other)
    torch.testing.assert_close(gated_linear(x, stack[0], other), right)


@pytest.mark.parametrize("kind", ["plain", "gelu", "gated"])
def test_the_gradients_are_those_of_the_decoded_weight(device, kind):
    weights = [weight_of(device, 200, 256, seed=seed) for seed in range(2)]
    x, bias = normal(2, 3, 256, device=device), normal(200, device=device)
    grad = normal(2, 3, 200, device=device)

    def gradients(x, bias, *weights, product, gate):
        inputs = x.requires_grad_(), bias.requires_grad_()
        result = gate(x, *weights) if kind == "gated" else product(x, weights[0], bias)
        first = torch.autograd.grad(result, inputs[: 1 + (kind != "gated")], grad.to(x))
        return [it.double() for it in first]

    activation = "gelu" if kind == "gelu" else None
    ours = gradients(
        x, bias, *weights, product=lambda *it: linear(*it, activation=activation), gate=gated_linear
    )
    right = gradients(
        *(it.detach().double() for it in (x, bias, *weights)),
        product=lambda *it: (functional.gelu if activation else torch.clone)(
            functional.linear(*it)
        ),
        gate=lambda x, g, u: functional.silu(x @ g.T) * (x @ u.T),
    )
    for found, expected in zip(ours, right, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_second_derivative():
    weight, x = weight_of("cpu", 72, 128), normal(3, 128, device="cpu").requires_grad_()

    def second(product):
        (first,) = torch.autograd.grad(product(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].double()

    right = second(lambda x: x @ weight.dequantize().T)
    assert (second(lambda x: linear(x, weight)) - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_no_decoded_weight_outlives_a_call(compiled, monkeypatch):
    weight, x = weight_of("cpu", 200, 256), normal(3, 256, device="cpu").requires_grad_()
    decoded, saved, decode = [], [], packing.decode

    def watched(*arguments):
        decoded.append(weakref.ref(matrix := decode(*arguments)))
        return matrix

    def forward(x):
        return gated_linear(x, weight, weight) + linear(x, weight)

    monkeypatch.setattr(packing, "decode", watched)
    forward = torch.compile(forward, backend="aot_eager", fullgraph=True) if compiled else forward
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = forward(x)
    assert all(it.numel() < 1000 or it.dtype == torch.int32 for it in saved)
    result.sum().backward(retain_graph=True)
    gc.collect()
    assert decoded and not any(it() is not None for it in decoded)


def test_autocast_and_fp32_inputs(device):
    weight, x = weight_of(device, 72, 128), normal(3, 128, device=device, dtype=torch.float32)
    with torch.autocast(device, BF16):
        assert_equal(linear(x, weight), linear(x.bfloat16(), weight))
    if device == "cpu":  # these decode the weight for a dense product
        with torch.autocast(device, FP16):
            result = linear(x, weight)
        reference.check(result, x.half(), weight.dequantize().half().T)
        reference.check(linear(x, wide := weight.with_type(x.dtype)), x, wide.dequantize().T)
        assert_equal(wide.dequantize(), weight.dequantize())


def test_a_batch_invariant_row_has_the_same_bits_among_any_others(device):
    weight, x = weight_of(device, 256, 2048), normal(300, 2048, device=device)
    alone = linear(x[:1], weight, batch_invariant=True)
    assert_equal(linear(x, weight, batch_invariant=True)[:1], alone)


def test_it_compiles_whole_with_its_gradient(device):
    torch.compiler.reset()
    both, down = weight_of(device, 256, 128), weight_of(device, 128, 128, seed=1)

    def forward(x):
        return linear(x, down) + gated_mlp(x, *both.chunk(2), down)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(forward, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 4):
        x = normal(2, rows, 128, device=device).requires_grad_()
        assert_equal(compiled(x), forward(x))
        found, right = (torch.autograd.grad(it(x).sum(), x)[0] for it in (compiled, forward))
        assert (found - right).norm() < 0.01 * right.norm()


def test_its_flops_are_counted():
    weight, x = weight_of("cpu", 72, 128), normal(3, 128, device="cpu").requires_grad_()
    with FlopCounterMode(display=False) as counter:
        linear(x, weight).sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 3 * 72 * 128


@pytest.mark.gpu
def test_a_graph_replays_on_new_inputs_and_new_weights():
    weight, x = weight_of("cuda", 200, 1024), normal(5, 1024, device="cuda")
    graph, result = capture(lambda: linear(x, weight))
    x.copy_(x.flip(0) / 8)
    weight.copy_(weight_of("cuda", 200, 1024, seed=1))
    graph.replay()
    reference.check(result, x, weight.dequantize().T)


@pytest.mark.gpu
def test_a_call_allocates_only_its_result():
    if reason := gpu.why_torch_is_preferred(torch.device("cuda")):
        pytest.skip(f"this GPU decodes the weight first: {reason}")
    weight, x = weight_of("cuda", 4096, 4096), normal(5, 4096, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before == result.nbytes


@every_format
def test_what_is_stored_is_in_the_plain_order_and_loads_with_the_same_bits(group):
    given = parts(71, 3 * {"row": 9, "mxfp4": 32}.get(group, group), group, FP16)
    weight = packed("cpu", *given)
    torch.testing.assert_close(weight.unpack(), given, rtol=0, atol=0)
    pairs = weight.__reduce_ex__(2)[1][1]
    assert_equal(pairs & 15, given[0].flatten()[::2])
    torch.save({"weight": weight, "view": weight[3:].T}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_equal(loaded["view"].clone(), weight.dequantize()[3:].T)
    for other in (loaded["weight"], copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert type(other) is type(weight) and torch.equal(other.packed, weight.packed)


@pytest.mark.parametrize("group", [32, "mxfp4"])
def test_a_write_is_rounded_to_the_format(group):
    weight, other = (weight_of("cpu", 8, 64, group, seed=seed) for seed in range(2))
    weight.copy_(other.with_type(FP16))
    assert_equal(weight.dequantize(), other.dequantize())
    weight.copy_(new := normal(8, 64, device="cpu", dtype=FP16))
    assert (weight.dequantize() - new).norm() < 0.13 * new.norm()
    if group == "mxfp4":
        weight.copy_(other.dequantize())
        assert_equal(weight.dequantize(), other.dequantize())


CODES, SCALES, ZEROS = parts(8, 256)
BYTES = parts(8, 256, "mxfp4")[1]


@pytest.mark.parametrize(
    ("arguments", "format", "message"),
    [
        ((CODES | 16, SCALES), "int4", "holds 31, but a code of four bits is from 0 to 15"),
        ((CODES.int(), SCALES), "int4", r"must be \(N, K\) in uint8"),
        ((CODES[0], SCALES[0]), "int4", r"must be \(N, K\) in uint8"),
        ((CODES.tolist(), SCALES), "int4", "codes must be a torch.Tensor"),
        ((CODES, SCALES.T), "int4", r"must be \(N, K\) and \(N, K / group\)"),
        ((CODES[:, :255], SCALES), "int4", "no equal groups.*must divide K"),
        ((CODES[:, :192], SCALES), "int4", "groups of 96: a group of int4 is 32, 64, 128 or"),
        ((CODES, SCALES[:, :0]), "int4", "no equal groups"),
        ((CODES, SCALES.float()), "int4", "must have the type of the inputs"),
        ((CODES, SCALES, ZEROS[:1]), "int4", r"zeros is \(1, 2\) but must be \(8, 2\)"),
        ((CODES, SCALES, 0 * ZEROS + 7.5), "int4", "zeros holds 7.5"),
        ((CODES, SCALES, 0 * ZEROS + 17), "int4", "zeros holds 17"),
        ((CODES, SCALES, ZEROS * torch.nan), "int4", "zeros holds nan"),
        ((CODES, SCALES.to("meta")), "int4", "on one device"),
        ((CODES, BYTES[:, :4]), "mxfp4", "groups of 64: a group of mxfp4 is 32"),
        ((CODES, BYTES.half()), "mxfp4", "must be uint8"),
        ((CODES, BYTES, BYTES), "mxfp4", "no zeros"),
        ((CODES, SCALES), "nf4", "format must be"),
    ],
)
def test_what_cannot_be_packed_is_refused(arguments, format, message):
    with pytest.raises(ArgumentError, match=message):
        pack_4bit(*arguments, format=format)


def test_what_cannot_be_multiplied_is_refused(device):
    weight, x = weight_of(device, 8, 256), normal(2, 256, device=device)
    calls = {
        r"x is \(2, 255\) and weight is \(8, 256\)": lambda: linear(x[:, 1:], weight),
        r"x is \(\)": lambda: linear(x[0, 0], weight),
        "x must be a torch.Tensor": lambda: linear([1.0], weight),
        "x is torch.float16 but the 4-bit weight is": lambda: linear(x.half(), weight),
        r"bias is \(7,\)": lambda: linear(x, weight, x[0, :7]),
        "bias must be float32 or": lambda: linear(x, weight, x[0, :8].half()),
        "bias must be a torch.Tensor": lambda: linear(x, weight, 1.0),
        "activation must be": lambda: linear(x, weight, activation="tanh"),
        "the same shape": lambda: gated_linear(x, weight, weight[:4]),
        "down_weight is": lambda: gated_mlp(x, weight, weight, weight),
        "on one device": lambda: linear(x, weight.to("meta")),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()
