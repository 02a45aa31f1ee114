"""Expressions in the kernels themselves: every kernel of the planner's, and every primitive."""

import math

import pytest
import torch
from on_gpu import forced, integers, operands

from gemmladder.fusion.expression import INPUT, Builder
from gemmladder.fusion.function import Function
from gemmladder.fusion.primitives import COMPARISONS, PRIMITIVES
from gemmladder.fusion.recorder import Recorder
from gemmladder.fusion.tracing import trace
from gemmladder.harness import resources
from gemmladder.harness.cases import SENTINEL, among_nans, embed
from gemmladder.planning import planner
from gemmladder.planning.device import H100
from gemmladder.planning.families import persistent
from gemmladder.products import launching
from gemmladder.products.fused.product import FUSED, Options
from gemmladder.runtime.variant import Variant

PING_PONG = {"TILE_N": 128, "PING_PONG": True}
KERNELS = {
    "09": ("09-pipelining", {}),
    "13": ("13-persistent", {}),
    "13 ping-pong": ("13-persistent", PING_PONG),
    "14": ("14-split-k", {}),
    "14 sliced": ("14-split-k", {"SLICES": 3}),
    "15": ("15-balanced-tiles", {"TILE_M": 128}),
    "16": ("16-skinny", {"ACROSS": 4, "SPLIT": 2}),
    "20": ("20-blackwell-split-k", {}),
    "fp32": ("fp32", {}),
    "tf32": ("tf32", {"TILE_N": 64}),
}
BINARY = {"add", "sub", "mul", "div", "maximum", "minimum", "fmod", "copysign", "atan2", "pow"}


def launch(a, b, inputs, expression, kernel=None, outs=()):
    options = Options(Function(expression), kernel=kernel)
    return launching.launch(FUSED, options, (a, b, *inputs), outs)


def expression_of(fn, operands):
    function = trace(fn, Recorder((False,) * (1 + operands)))
    return function.select(function.graph.results)


def everything(acc, row, column, scalar, x, y):
    """Exact on integers, and changed by a wrong element of any input."""
    return torch.where(acc > x, acc * row, y - acc) + column * scalar, acc - 3 * x + y * 0.5 + row


def check_everything(kernel, dtype, m, n, k, batch=(), aligned=True):
    """The second result overwrites an input, so an element that is stored twice goes wrong."""
    a, b = operands(m, n, k, *batch, dtype=dtype)
    shapes = [(n,), (m, 1), (), (*batch, m, n), (*batch, m, n)]
    row, column, scalar, x, y = (integers(*it, dtype=dtype, seed=i) for i, it in enumerate(shapes))
    inputs = [row, column.float(), scalar + 3, x, y.float()]
    expected = everything(a.double() @ b.double(), *inputs)
    first, second = (embed(it, SENTINEL, aligned) for it in (torch.full_like(x, torch.nan), x))
    inputs[3:] = second[0], among_nans(inputs[4], aligned)

    expression, outs = expression_of(everything, 5), (first[0], second[0])
    launch(a, b, inputs, expression, kernel, outs)
    for (out, buffer), right in zip((first, second), expected, strict=True):
        wrong = (out != right.to(dtype)).nonzero()
        assert not len(wrong), f"{m}x{n}x{k}: {len(wrong)} wrong, {wrong[0]} to {wrong[-1]}"
        out.fill_(SENTINEL)
        assert (buffer == SENTINEL).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_every_kind_of_operand_and_two_results(name):
    kernel = forced(KERNELS[name][0], **KERNELS[name][1])
    dtype = torch.float32 if name.endswith("32") else torch.bfloat16
    for m, n, k, *batch in ((40, 72, 24), (333, 424, 136, 2), (2601, 2200, 72), (700, 8, 1032)):
        check_everything(kernel, dtype, m, n, k, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["09", "13 ping-pong"])
def test_matrices_that_are_not_aligned(name):
    kernel = forced(KERNELS[name][0], **KERNELS[name][1])
    check_everything(kernel, torch.bfloat16, 333, 421, 72, (2,), aligned=False)


@pytest.mark.gpu
@pytest.mark.parametrize("least_k", persistent.WIDE_TILES)
def test_the_tiles_that_only_fused_products_take(least_k):
    def fn(acc, x, y):
        return acc * x + y, acc * y - x

    kernel = forced(persistent.LESSON, **persistent.WIDE_TILES[least_k])
    for m, n, k in ((333, 424, 136), (5201, 2200, 72)):
        (a, b), x, y = operands(m, n, k), integers(m, n, seed=2), integers(m, n, seed=3)
        results = launch(a, b, [x, y], expression_of(fn, 2), kernel)
        for ours, right in zip(results, fn(a.double() @ b.double(), x, y), strict=True):
            assert torch.equal(ours, right.bfloat16())


def long_function(acc, x):
    for i in range(60):
        acc = torch.where(acc > i, acc - x, acc + 1)
    return acc, acc * x


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_a_long_function_runs_as_a_subroutine(name):
    kernel = forced(KERNELS[name][0], **KERNELS[name][1])
    dtype = torch.float32 if name.endswith("32") else torch.bfloat16
    (a, b), x = operands(333, 424, 136, dtype=dtype), integers(333, 424, dtype=dtype, seed=2)
    results = launch(a, b, [x], expression_of(long_function, 1), kernel)
    for ours, right in zip(results, long_function(a.double() @ b.double(), x), strict=True):
        assert torch.equal(ours, right.to(dtype))


def test_a_long_function_is_not_copied_for_each_value():
    a, options = (
        torch.empty(256, 256, dtype=torch.bfloat16, device="meta"),
        Options(Function(expression_of(long_function, 1))),
    )
    plan = planner.plan(FUSED.problem(options, (a, a, a)), H100, "14-split-k")
    used = resources.measure(Variant.of(plan))
    assert used.instructions["CALL"] and 60 <= used.instructions["FSETP"] < 60 * 9  # 8 at a time


@pytest.mark.gpu
def test_with_no_sum_only_the_expression_is_left():
    check_everything(None, torch.bfloat16, 40, 72, 0)


@pytest.mark.gpu
def test_every_primitive_is_torchs_on_ordinary_and_special_values():
    special = [0.0, 1e-40, 1e-30, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 89.0, 1e30, 3e38, math.inf]
    values = torch.cat([torch.tensor([*special, math.nan]), torch.logspace(-3, 2, 49)]).cuda()
    x, y = torch.cat([values, -values])[:, None], torch.cat([values, -values])[None]

    build, binary = Builder(), BINARY | set(COMPARISONS)
    arity = {name: 3 if name == "where" else 1 + (name in binary) for name in PRIMITIVES}
    first, second, which = (build.step(INPUT, number) for number in (1, 2, 3))
    result = first
    for i, name in enumerate(PRIMITIVES):  # one kernel, with a matrix of the batch for each
        value = build.step(name, *(first, second, which)[: arity[name]])
        result = build.step("where", build.step("eq", which, build.constant(i)), value, result)
    index = torch.arange(len(PRIMITIVES), dtype=torch.float32, device="cuda")[:, None, None]
    nothing = x.new_empty(len(index), len(x), 0)
    results = launch(nothing, y[:0], [x, y, index], build.expression([result]))[0]

    wrong = {}
    for (name, primitive), ours, number in zip(PRIMITIVES.items(), results, index, strict=True):
        arguments = (x.double(), y.double(), number.double())[: arity[name]]
        right = primitive.in_torch(*arguments).float().expand_as(ours)
        # The activations and their factors have a small error beside 1 or x, and not their value.
        tails = {"sigmoid": 1, "normal_cdf": 1, **dict.fromkeys(("gelu", "gelu_tanh", "silu"), x)}
        scale = right.abs().maximum(torch.as_tensor(tails.get(name, 0)).abs().cuda())
        close = ((ours - right).abs() <= 8 * 2**-23 * scale + 1e-44) & right.isfinite()
        if bad := (~(close | (ours == right) | (ours.isnan() & right.isnan()))).nonzero().tolist():
            i, j = bad[0]
            wrong[name] = len(bad), *(it.item() for it in (x[i], y[0, j], ours[i, j], right[i, j]))
    assert not wrong
    quotients = results[list(PRIMITIVES).index("div")]
    ordinary = (x.abs().log10().abs() < 4) & (y.abs().log10().abs() < 4)
    assert (quotients != x / y)[ordinary].float().mean() < 1e-3


@pytest.mark.gpu
def test_roots_and_quotients_of_any_bits():
    generator = torch.Generator("cuda").manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (2, 2048, 2048), generator=generator, device="cuda")
    x, y = bits.int().view(torch.float32)
    expression = expression_of(lambda acc, x, y: (x.sqrt(), x / y), 2)
    results = launch(x[:, :0], y[:0], [x, y], expression)
    for ours, right, ulps in zip(results, (x.sqrt(), x / y), (0, 2), strict=True):
        apart = (ours.view(torch.int32).long() - right.view(torch.int32)).abs()
        assert ((apart <= ulps) | (ours.isnan() & right.isnan())).all()
