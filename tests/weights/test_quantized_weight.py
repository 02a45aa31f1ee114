"""A quantised weight is one value: a read gives its true numbers, and a write rounds new ones."""

import copy
import pickle

import pytest
import safetensors.torch
import test_to_fp8
import torch
from test_to_fp8 import every_recipe, inputs, mlp
from torch import nn
from torch.nn import functional

import gemmladder
from gemmladder import ArgumentError, to_fp8
from gemmladder.products.quantize import dequantize, reference
from gemmladder.weights.quantized import QuantizedWeight

device = test_to_fp8.device  # the fixture
every_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def rounded(matrix, block):
    return dequantize(*reference(matrix, block), block).to(matrix.dtype)


READS = {
    "a cast": lambda w: w.float(),
    "a sum": lambda w: w.sum(1),
    "a row": lambda w: w[3] + 0,
    "views of views": lambda w: w.detach().T[5:, ::2].reshape(-1, 4).data.clone(),
    "halves": lambda w: torch.cat(w.view(2, -1, 272).unbind()[::-1]),
    "a product": lambda w: functional.linear(inputs(3).to(w), w),
    "our product": lambda w: gemmladder.gemm(inputs(3).to(w), w.T),
    "an embedding": lambda w: functional.embedding(torch.tensor([2, 7], device=w.device), w),
    "a copy from it": lambda w: torch.zeros_like(w).copy_(w),
    "a list": lambda w: torch.tensor(w[:2].tolist()),
    "its text": lambda w: torch.tensor(float(f"{w[1, 2]:.9f}")),
    "its memory": lambda w: w.contiguous().view(torch.int16),
    "its bits": lambda w: w[1:].view(torch.int32).T.clone(),
    "a pickled view": lambda w: pickle.loads(pickle.dumps(w[2:].T)).clone(),
}


@every_recipe
@every_mode
def test_whoever_reads_it_gets_its_true_value(device, block, mode):
    weight, true = to_fp8(mlp(device), block=block)[0].weight, rounded(mlp(device)[0].weight, block)
    assert (weight.shape, weight.dtype, weight.device) == (true.shape, true.dtype, true.device)
    for name, read in READS.items():
        with mode():
            result = read(weight)
            assert type(result) is torch.Tensor and torch.equal(result, read(true)), name


def set_data(layer, new):
    layer.weight.data = new


def add_to_data(layer, new):
    layer.weight.data += new


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "copy_ to data": lambda layer, new: layer.weight.data.copy_(new[0]),
    "data =": set_data,
    "data +=": add_to_data,
    "an assignment": lambda layer, new: setattr(layer, "weight", nn.Parameter(new, False)),
    "a view": lambda layer, new: layer.weight.T[5:9].mul_(1000),
    "its bits": lambda layer, new: layer.weight.view(torch.int16)[1].bitwise_and_(0x7FFF),
    "a row": lambda layer, new: layer.weight.__setitem__(3, new[3]),
    "a mask": lambda layer, new: layer.weight.__setitem__(new > 50, 7.0),
    "out": lambda layer, new: torch.add(new, new, out=layer.weight),
    "two views at once": lambda layer, new: torch._foreach_add_(layer.weight.chunk(2), [1, 2]),
    "the state_dict": lambda layer, new: layer.state_dict()["weight"].fill_(300),
    "init": lambda layer, new: nn.init.eye_(layer.weight),
}


@every_recipe
@every_mode
def test_a_write_is_rounded_with_new_scales(device, block, mode):
    new = 1000 * mlp(device, seed=1)[0].weight.detach()
    original = to_fp8(mlp(device), block=block)[0]
    for name, write in WRITES.items():
        layer, plain = copy.deepcopy(original), nn.Linear(1, 1)
        plain.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
        with mode():
            write(layer, new.clone())
            write(plain, new.clone())
            assert isinstance(layer.weight, QuantizedWeight), name
            assert torch.equal(layer.weight, rounded(plain.weight, block)), name


def test_a_view_follows_a_write_and_a_copy_does_not():
    weight = to_fp8(mlp())[0].weight
    view, clone, before = weight[2], weight.clone(), weight.float()
    assert weight.mul_(2) is weight
    assert torch.equal(view, 2 * clone[2]) and torch.equal(clone.float(), before)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.copy_(w.codes),
        lambda w: w[0].copy_(w.codes[0]),
        lambda w: w.t_(),
        lambda w: w.resize_(3, 3),
        lambda w: torch._neg_view(w).zero_(),
        lambda w: setattr(w, "data", torch.empty(0)),
    ],
)
def test_a_write_that_cannot_be_rounded_is_refused(write):
    weight = to_fp8(mlp())[0].weight
    with pytest.raises(ArgumentError, match="quantised weight"):
        write(weight)
    assert torch.equal(weight, to_fp8(mlp())[0].weight)


def test_a_write_between_the_two_passes_is_noticed():
    layer = to_fp8(mlp())[0]
    result = layer(inputs(2).requires_grad_())
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@every_recipe
def test_a_state_dict_gives_any_reader_the_true_values(device, block, tmp_path):
    model, plain, other = to_fp8(mlp(device), block=block), mlp(seed=1), mlp(device, seed=1)
    plain.load_state_dict(model.state_dict())
    assert torch.equal(plain[0].weight, model[0].weight.cpu())
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert torch.equal(state["0.weight"], plain[0].weight)
    to_fp8(other, block=block).load_state_dict(state)
    assert torch.equal(other(x := inputs(3, device=device)), model(x))
    safetensors.torch.save_model(model, tmp_path / "a")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "a"), state, rtol=0, atol=0)


class Reader(nn.Sequential):
    def forward(self, x):
        return x.to(self[0].weight.dtype) @ self[0].weight.T[:, 8:] + self[0](x)[:, 8:]


def test_a_parent_that_reads_it_compiles_and_passes_a_gradient(device):
    torch.compiler.reset()
    model, x = to_fp8(Reader(mlp(device)[0])), inputs(3, device=device).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    ours, right = ((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), model(x)))
    torch.testing.assert_close(ours, right)


every_format = pytest.mark.parametrize("convert", [to_fp8, gemmladder.to_int4], ids=["fp8", "int4"])


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.first, self.second, (x,))


@every_format
@torch.no_grad()
def test_layers_compile_and_export_inside_a_branch(device, convert):
    torch.compiler.reset()
    model = convert(Either().to(device, torch.bfloat16))
    x = torch.rand(3, 128).to(device, torch.bfloat16)
    program = torch.export.export(model, (x,))
    assert not program.constants
    for call in (torch.compile(model, backend="aot_eager", fullgraph=True), program.module()):
        assert torch.equal(call(x), model.first(x)) and torch.equal(call(-x), model.second(-x))


@every_format
def test_a_strict_export_holds_only_the_weight(device, convert):
    layer = convert(nn.Linear(128, 128).to(device, torch.bfloat16))
    x = torch.rand(3, 128).to(device, torch.bfloat16)
    program = torch.export.export(layer, (x,), strict=True)
    assert not program.constants and torch.equal(program.module()(x), layer(x))
