"""What the planner chooses. It is a pure function, so none of this needs a GPU."""

import dataclasses

import fit_planner
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmladder.harness import options, resources
from gemmladder.harness.cases import Case, plain
from gemmladder.planning import cost, menu
from gemmladder.planning.device import H100, Device
from gemmladder.runtime.variant import Variant

A100 = Device("sm_80", sms=108, bytes_per_us=2.0e6)
H100_PCIE = Device("sm_90a", sms=114, bytes_per_us=2.0e6)


def plan(*sizes, device=H100, kernel=None, **fields):
    return plain(Case(*sizes, **fields), "meta").plan(device, kernel)


def test_each_kind_of_product_gets_its_lesson():
    assert plan(6000, 5000, 4000).kernel == menu.PERSISTENT
    assert plan(4, 5120, 8192).kernel == menu.SPLIT_K
    assert plan(6000, 5000, 4000, dtype="float32").kernel == menu.FP32
    assert plan(6000, 5000, 4000, device=A100).kernel == menu.PORTABLE


def test_a_long_k_with_one_tile_takes_a_declared_workspace():
    chosen = plan(64, 64, 200_000)
    assert chosen.config["SLICES"] > 1 and not chosen.copies
    assert chosen.scratch_bytes == 4 * 64 * 64 * chosen.config["SLICES"]


@pytest.mark.parametrize(
    ("sizes", "layout", "copies"),
    [
        ((512, 1001, 512), "rc", ()),  # the result is written in place
        ((512, 1001, 512), "rr", ("b",)),
        ((1001, 512, 512), "cc", ("a",)),
        ((512, 512, 1001), "rr", ("a",)),
        ((512, 512, 1001), "cr", ()),
    ],
)
def test_only_the_operand_that_needs_it_is_repacked(sizes, layout, copies):
    assert plan(*sizes, layout=layout).copies == copies


def test_the_grid_follows_the_count_of_sms():
    assert plan(6000, 5000, 4000, device=H100_PCIE).config["SMS"] == 114


def test_naming_a_lesson_chooses_among_its_configurations():
    assert plan(4, 5120, 8192, kernel=menu.PERSISTENT).config["TILE_M"] == 64
    assert plan(6000, 5000, 4000, kernel=menu.SPLIT_K).config["TILE_M"] == 128


@pytest.mark.parametrize("k", [1024, 4096, 14336])
@pytest.mark.parametrize("n", [256, 768, 1024, 1280, 4096, 14336])
def test_every_m_at_one_n_and_k_needs_at_most_a_dozen_kernels(n, k):
    heights = {*range(1, 130, 7), *range(16, 4097, 16)}
    assert len({Variant.of(plan(m, n, k)) for m in heights}) <= 12


@pytest.mark.parametrize(
    "choice",
    [
        *(menu.Choice(menu.PERSISTENT, tile) for tile in menu.PERSISTENT_TILES),
        *(menu.Choice(menu.SPLIT_K, tile) for tile in menu.SPLIT_K_TILES),
    ],
    ids=lambda choice: options.label(choice.source),
)
def test_every_tile_on_the_menu_compiles_with_no_spills(choice):
    used = resources.measure(resources.variant_for(choice.source))
    assert used.spill_bytes == 0 and "HGMMA" in used.instructions


sizes = st.integers(1, 20_000)


@given(sizes, sizes, sizes, st.sampled_from([H100, H100_PCIE, dataclasses.replace(H100, sms=16)]))
def test_every_choice_has_a_positive_estimate_and_is_on_the_tested_menu(m, n, k, device):
    posed = fit_planner.problem_of(Case(m, n, k))
    tested = (*menu.PERSISTENT_TILES, *menu.SPLIT_K_TILES)
    for choice in menu.choices(posed, device):
        assert 0 < cost.estimate(posed, device, choice) < float("inf")
        assert any(tile.items() <= choice.constants.items() for tile in tested)


def test_the_rates_fit_shapes_that_they_were_not_fitted_to():
    fitted, held_out = fit_planner.split(fit_planner.load())
    assert len(fitted) > len(held_out) > 50
    assert fit_planner.loss(held_out, cost.RATES)[0] < 0.03
