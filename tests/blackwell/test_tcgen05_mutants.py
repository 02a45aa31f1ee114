"""Breaks lesson 12 one line at a time, to show what sentryward sees and what it does not."""

import re

import pytest
from verifier_run import outcome, verify

from gemmladder import catalog
from gemmladder.harness.cases import Case

pytestmark = pytest.mark.verifier

LESSON = catalog.source("12-tcgen05-tma")
M, N, K, STAGES = (LESSON.constants[name] for name in ("TILE_M", "TILE_N", "TILE_K", "STAGES"))
WRAPS = Case(M, N, (STAGES + 1) * K, addend="full")  # the least that needs every wait

UNSYNCHRONISED = ("not_wellsynced", ["not_wellsynced"])
RACE = ("potential_race", ["conflicting_accesses_unordered"])
FREED_IN_USE = ("invalid_lifecycle", ["access_completion_before_deallocation_not_proven"])

WAITS = {
    "cute.arch.sync_threads()": UNSYNCHRONISED,
    "cute.arch.mbarrier_wait(shared.empty + stage, phase ^ 1)": UNSYNCHRONISED,
    "cute.arch.mbarrier_wait(shared.full + stage, phase)": UNSYNCHRONISED,
    "cute.arch.mbarrier_wait(shared.acc_full, 0)": FREED_IN_USE,
    "cute.arch.mbarrier_wait(shared.addend_full, 0)": RACE,
    "cute.arch.barrier(barrier_id=1, number_of_threads=EPILOGUE_THREADS)": FREED_IN_USE,
}
NOT_MODELLED = (
    "cute.arch.fence_view_async_tmem_load()",
    "cute.arch.cp_async_bulk_wait_group(0, read=True)",
    "cute.arch.relinquish_tmem_alloc_permit()",
    "cute.arch.mbarrier_init_fence()",
    'cute.arch.fence_proxy("async.shared", space="cta")',
    'tcgen05_fence("before_thread_sync")',
    'tcgen05_fence("after_thread_sync")',
)


def mutant(edits, folder):
    """The lesson with these edits, on disk, where the DSL reads a function's text."""
    text = LESSON.text
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    path = folder / LESSON.path.name
    path.write_text(text)
    return catalog.source_at(path)


def test_every_wait_and_fence_of_the_lesson_is_listed_here():
    call = r"^ +([\w.]*(?:wait|fence|relinquish|\.sync_|\.barrier)\w*\(.*?\))"
    assert set(re.findall(call, LESSON.text, re.MULTILINE)) == {*WAITS, *NOT_MODELLED}


@pytest.mark.parametrize("wait", WAITS)
def test_a_removed_wait_is_found(wait, tmp_path):
    broken = mutant({wait: "pass"}, tmp_path)
    assert outcome(verify(broken, WRAPS, tmp_path, equivalence=False)) == WAITS[wait]


def test_a_stage_freed_before_its_mmas_are_done_is_found(tmp_path):
    early = {"tcgen05.commit(shared.empty": "cute.arch.mbarrier_arrive(shared.empty"}
    assert outcome(verify(mutant(early, tmp_path), WRAPS, tmp_path, equivalence=False)) == RACE


def test_a_wrong_descriptor_step_between_stages_is_found(tmp_path):
    broken = mutant({"tCrA[None, None, k, stage]": "tCrA[None, None, k, stage // 2]"}, tmp_path)
    assert outcome(verify(broken, WRAPS, tmp_path, equivalence=False)) == RACE


def test_a_wrong_descriptor_step_along_k_loses_the_proof(tmp_path):
    """It stays inside its stage, so nothing races. Unbroken, this is the proved `row_bias`."""
    broken = mutant({"tCrA[None, None, k, stage]": "tCrA[None, None, k // 2, stage]"}, tmp_path)
    report = verify(broken, Case(M, N, K, addend="row"), tmp_path)
    assert outcome(report) == ("equivalence_not_proven", ["not_proven"])


def test_what_the_verifier_does_not_model(tmp_path):
    """A broken kernel that passes. If this fails, the verifier has learned something new."""
    broken = mutant(dict.fromkeys(NOT_MODELLED, "pass"), tmp_path)
    assert outcome(verify(broken, WRAPS, tmp_path, equivalence=False)) == ("race_free", [])
