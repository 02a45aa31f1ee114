"""Which GPUs the library knows, and on which it runs lessons 12 and 20. Needs no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import sweep
import torch
from blackwell_lessons import SPLIT_K, TCGEN05, assert_sound, compiled

from gemmladder import DeviceError
from gemmladder.harness.cases import Case, plain
from gemmladder.harness.resources import DEFAULT_CASE, measure
from gemmladder.lesson import AMPERE_AND_LATER, BLACKWELL, HOPPER, Targets
from gemmladder.planning import device
from gemmladder.runtime import gpu
from gemmladder.runtime.variant import Variant

WITH_TCGEN05 = ("sm_100a", "sm_103a", "sm_107a", "sm_110a")
WITHOUT = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90a", "sm_120a", "sm_121a")


def card(arch):
    return replace(device.H100, arch=arch)


def test_the_dsls_lists_are_those_of_the_docs():
    assert BLACKWELL.samples == WITH_TCGEN05
    assert set(device.known_archs().values()) == {*WITH_TCGEN05, *WITHOUT}


def test_targets_name_themselves():
    assert str(BLACKWELL) == "sm_100a, sm_103a, sm_107a or sm_110a"
    assert (str(HOPPER), str(AMPERE_AND_LATER)) == ("sm_90a", "sm_80+")
    assert not Targets("a reader's own", only="sm_100a").includes("sm_103a")


@pytest.mark.parametrize(("capability", "kb"), [((10, 3), 227), ((10, 7), 327), ((12, 1), 99)])
def test_a_card_is_described_by_its_own_name(capability, kb, monkeypatch):
    major, minor = capability
    sizes = {"multi_processor_count": 1, "memory_clock_rate": 1, "memory_bus_width": 1}
    facts = SimpleNamespace(name="a card", major=major, minor=minor, **sizes)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: facts)
    monkeypatch.setattr(gpu, "_driver_version", lambda: 13000)
    arch = gpu.describe.__wrapped__(0).arch
    assert arch == f"sm_{major}{minor}a" and device.shared_memory_limit(arch) == kb * 1024


@pytest.mark.parametrize("arch", sorted({*WITH_TCGEN05, *WITHOUT} - {*AMPERE_AND_LATER.samples}))
def test_gemms_own_choice_compiles_for_every_other_known_gpu(arch):
    used = measure(Variant.of(plain(DEFAULT_CASE, "meta").plan(card(arch))))
    assert f".target {arch}" in used.ptx and "HMMA" in used.instructions


@pytest.mark.parametrize("source", [TCGEN05, SPLIT_K], ids=lambda source: source.name)
class TestBothLessons:
    @pytest.mark.parametrize("arch", WITH_TCGEN05[1:])
    def test_every_target_gets_the_ptx_that_is_proved(self, source, arch):
        used = compiled(source, arch=arch)
        assert_sound(source, used)
        expected = compiled(source).ptx.replace(".target sm_100a", f".target {arch}")
        if arch == "sm_107a":  # it has more shared memory, so a descriptor keeps one more bit
            expected = expected.replace(f", {0x3FC0};", f", {0x7FC0};")
        assert used.ptx == expected

    @pytest.mark.parametrize("arch", WITHOUT)
    def test_another_gpu_is_told_why_it_cannot_run(self, source, arch):
        why = f"needs {BLACKWELL}: this GPU is {arch.removesuffix('a')}, which has no tcgen05"
        with pytest.raises(DeviceError, match=f"{why}.*09-pipelining"):
            plain(DEFAULT_CASE, "meta").plan(card(arch), source.name)

    @pytest.mark.parametrize("arch", WITH_TCGEN05)
    def test_gemm_uses_it_only_when_asked(self, source, arch):
        for case in (DEFAULT_CASE, Case(16, 4096, 4096), Case(128, 128, 65536, addend="row")):
            operands = plain(case, "meta")
            assert operands.plan(card(arch)).kernel != source.name
            assert operands.plan(card(arch), source.name).kernel == source.name

    @pytest.mark.parametrize("arch", [*WITH_TCGEN05, "sm_120a"])
    def test_the_gpu_sweep_runs_it_wherever_there_is_tcgen05(self, source, arch, monkeypatch):
        checked, skipped = [], ""
        monkeypatch.setattr(sweep, "verify", lambda case, source, **_: checked.append(source))
        monkeypatch.setattr(sweep, "current_gpu", lambda: card(arch))
        try:
            sweep.run(source, sweep.recipes(source.name)[0])
        except pytest.skip.Exception as skip:
            skipped = str(skip)
        assert set(checked) == ({source} if arch in WITH_TCGEN05 else set())
        assert ("needs tcgen05" in skipped) == (arch not in WITH_TCGEN05)
