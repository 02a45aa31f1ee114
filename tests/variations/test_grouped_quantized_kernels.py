"""The grouped kernels with FP8 and 4-bit weights: every tile, format and edge, against float64."""

import itertools
from dataclasses import replace

import on_gpu
import pytest
import stand_ins
import sweep
import torch

from gemmladder import catalog
from gemmladder.harness import cases, check, options, resources
from gemmladder.harness.products.grouped_four_bit import GroupedFourBitCase
from gemmladder.harness.products.grouped_fp8 import GroupedFp8Case
from gemmladder.planning.families import grouped_four_bit, grouped_fp8

FORMATS = {
    "int4": GroupedFourBitCase(8, 128, 128),
    "mxfp4": GroupedFourBitCase(8, 128, 128, group=32, mxfp4=True),
    "fp8-row": GroupedFp8Case(8, 128, 128),
    "fp8-block": GroupedFp8Case(8, 128, 128, scales="block"),
}
TILES = [
    pytest.param(case, source, id=f"{name}-{options.label(source)}")
    for name, case in FORMATS.items()
    for family in (grouped_four_bit, grouped_fp8)
    for source in map(catalog.source(family.LESSON).with_constants, family.TILES)
    if case.product == family.PRODUCT
]
each_format = pytest.mark.parametrize("template", FORMATS.values(), ids=FORMATS)
each_form = pytest.mark.parametrize("form", ["rows", "gated"])


def shapes(tallest=0):
    """(rows, rows of a weight, K, groups, skew, rows left over)."""
    yield from [(1, 16, 32, 1, 0.0, 0), (5, 16, 32, 3, 0.0, 5), (900, 272, 96, 140, 0.5, 600)]
    yield from [(9000, 784, 224, 7, 2.0, 700), (4000, 1040, 608, 40, 1.0, 0)]
    yield from [(20, 272, 2880, 3, 0.5, 0), (700, 320, 2144, 3, 0.5, 1)]  # the ring wraps
    for height in range(8, tallest + 9, 8):
        yield height + 1, 144, 128 + 32 * (height % 5), 1, 0.0, 1


def case_of(template, m, n, k, groups, skew, left_over):
    n = -(-n // 128) * 128 if template.form == "gated" else n
    return replace(template, m=m, n=n, k=k, groups=groups, skew=skew, left_over=left_over)


def runnable(template):
    sweep.skip_unless_runnable(catalog.source(template.product))


@pytest.mark.parametrize("family", [grouped_four_bit, grouped_fp8], ids=lambda it: it.LESSON)
def test_it_holds_what_it_teaches_without_spilling(family):
    source = catalog.source(family.LESSON).with_constants(family.TILES[0])  # a tall one takes long
    used = resources.measure(resources.variant_for(source))
    assert set(source.lesson.teaches) <= set(used.instructions)
    assert used.spill_bytes == 0


@pytest.mark.parametrize("template", list(FORMATS.values())[1:3], ids=list(FORMATS)[1:3])
@pytest.mark.parametrize("aligned", [False, True])
def test_the_copies_and_addresses_around_it(template, aligned, monkeypatch):
    stand_ins.emulate_gpu(monkeypatch)
    constants = {"TILE_M": 16, "TILE_N": 64, "TILE_K": 16, "STRIPS": 2, "GROUP": 32, "MXFP4": True}
    for case in template.ragged(constants):
        operands = cases.guarded(case, "cpu", integers=True, aligned=aligned)
        operands.run()
        check.check_operands(operands, exact=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("template", "source"), TILES)
def test_each_tile_at_each_height(template, source):
    runnable(template)
    constants = source.constants
    forms = ["gated"] if constants.get("GATED") else ["rows"]
    forms += ["gated"] * (constants.get("STRIPS") == 2)
    grids = itertools.cycle([(2, 132), (1, 3), (2, 4), (1, 132)])
    for i, (form, shape) in enumerate(itertools.product(forms, shapes(constants["TILE_M"]))):
        case, (cluster, sms) = case_of(replace(template, form=form), *shape), next(grids)
        settings = {"CLUSTER": cluster, "SMS": sms, "DYNAMIC": int(i % 3 != 1)}
        settings = {name: it for name, it in settings.items() if name in source.lesson.run_time}
        try:
            check.verify(case, source.with_constants(settings))
        except Exception as error:
            error.add_note(f"while running {case} with {settings}")
            raise


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("template", "aligned"),
    [
        (GroupedFourBitCase(0, 0, 0, "float16", group=64), False),
        (GroupedFourBitCase(0, 0, 0, group=32, form="gated", activation="gelu_tanh"), True),
        (GroupedFourBitCase(0, 0, 0, "float16", group=32, mxfp4=True, form="gated"), True),
        (GroupedFp8Case(0, 0, 0, out_dtype="float16", scales="tensor"), False),
        (GroupedFp8Case(0, 0, 0, scales="block", form="gated", activation="relu"), False),
    ],
    ids=str,
)
def test_the_planners_choice_with_odd_sizes_and_other_types(template, aligned):
    runnable(template)
    for shape in [(1, 1, 1, 1, 0.0, 0), (37, 67, 165, 9, 1.0, 2), (1500, 331, 391, 5, 1.0, 77)]:
        check.verify(case_of(template, *shape), aligned=aligned)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("rows", [300, 6000])
def test_wild_offsets_are_clamped_and_a_graph_follows_them(template, rows):
    runnable(template)
    operands = cases.plain(case_of(template, rows, 272, 96, 100, 0.0, 0), integers=True)
    operands.run()
    graph, result = on_gpu.capture(operands.run)
    noise = torch.randint(-rows // 8, rows // 8, (100,), generator=torch.Generator().manual_seed(0))
    for step in (rows // 150, rows // 75, -rows // 75):  # leaves rows over, runs past them, falls
        operands.offsets.copy_(torch.arange(100) * step + noise)
        result.fill_(torch.nan)
        graph.replay()
        operands.check(result, exact=True)


@pytest.mark.gpu
@each_format
@each_form
def test_a_rows_bits_depend_on_no_other_row_even_a_nan(template, form):
    runnable(template)
    operands = cases.plain(case_of(replace(template, form=form), 3000, 384, 608, 6, 1.0, 0))
    tall, ends = operands.run(), operands.offsets.tolist()

    lasts = torch.tensor(ends, device="cuda") - 1  # one row of each group, and so the short tile
    alone = {"a": operands.a.view(torch.uint8)[lasts].view(operands.a.dtype)}
    alone |= {"scale_a": operands.scale_a[lasts]} if "scale_a" in operands.tensors else {}
    offsets = torch.arange(1, 7, device="cuda", dtype=torch.int32)
    assert torch.equal(replace(operands, **alone, offsets=offsets).run(), tall[lasts])

    spoiled = torch.arange(3000, device="cuda") % 2 == 1
    spoiled[ends[1] : ends[2]] = True
    operands.a.view(torch.uint8)[spoiled] = 255  # which is NaN in each type
    result = operands.run()
    assert torch.equal(result[~spoiled], tall[~spoiled]) and result[spoiled].isnan().all()


@pytest.mark.gpu
@each_format
@each_form
@pytest.mark.parametrize("rows", [200, 6000])
def test_shared_memory_is_not_reused_too_early(template, form, rows):
    runnable(template)
    operands = cases.plain(case_of(replace(template, form=form), rows, 1040, 1632, 40, 1.0, 9))
    first, busy, side = operands.run(), torch.randn(2**24, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        with torch.cuda.stream(side):
            busy.neg_()
        differences += (operands.run() != first).sum()
    torch.cuda.synchronize()
    operands.check(first)
    assert differences == 0
