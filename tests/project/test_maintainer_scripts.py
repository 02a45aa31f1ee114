"""The scripts in benchmarks/, with stand-ins for the GPU, ncu and compute-sanitizer."""

import json
import sys

import counters
import experiments
import pytest
import quantized_experts
import sanitize
import stand_ins
import tooling
import torch
from publishing import experts
from publishing.results import Results

from gemmladder import catalog
from gemmladder.harness import resources
from gemmladder.runtime import cache

NCU_OUTPUT = """==PROF== Connected to process 1
"ID","Kernel Name","gpu__time_duration.sum","launch__block_size","dram__bytes_read.sum"
"","","ns","","byte"
"0","kernel_cutlass_kernel(a, b)","1,420,832","256","n/a"
"1","kernel_cutlass_kernel(a, b)","10.5","384","64"
"""
PAGE = """# A lesson
python 01-naive/naive.py --set TILE_M=1

## Experiments
1. Try `python 01-naive/naive.py --mnk 8 8 8 --set TILE_M=8`, and then:
```
python 01-naive/naive.py --mnk 8 8 8 \\
    --set TILE_M=128  # too many threads
```
### A smaller heading
`python 01-naive/naive.py --set GONE=1`

## Next
`python 01-naive/naive.py --set TILE_M=2`
"""


@pytest.fixture
def fake_tool(monkeypatch, tmp_path):
    """Installs a Python script in place of a CUDA tool."""

    def install(body):
        path = tmp_path / "tool"
        path.write_text(f"#!{sys.executable}\nimport sys, time\n{body}\n")
        path.chmod(0o700)
        monkeypatch.setattr(tooling, "cuda_tool", lambda name: str(path))

    return install


def rows_of(path):
    return json.loads(path.read_text())["rows"]


def test_the_tools_filter_matches_our_kernels():
    ptx = resources.measure(resources.variant_for(catalog.source("01-naive"))).ptx
    assert f".entry {tooling.KERNEL_PREFIX}" in ptx


def test_ncus_page_is_read_without_its_units_and_gaps():
    assert counters.parse(NCU_OUTPUT, counters.COUNTERS | counters.LAUNCH) == [
        {"duration_ns": 1420832, "threads": 256},
        {"duration_ns": 10.5, "threads": 384, "dram_read_bytes": 64},
    ]


@pytest.mark.parametrize(("lesson", "case", "constants"), counters.BEYOND_DEFAULTS)
def test_each_profiled_variant_differs_from_its_default(lesson, case, constants):
    assert catalog.source(lesson).with_constants(constants).changes or case != counters.PLAIN


def test_a_profile_that_stops_early_keeps_its_launches(fake_gpu, fake_tool, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "store", lambda variant: None)
    fake_tool(f"print({NCU_OUTPUT!r} + '==ERROR== LaunchFailed')")
    with pytest.raises(SystemExit):
        counters.main(["01", "10", "11", "12"], tmp_path / "out.json")
    naive, wgmma, *rest = rows_of(tmp_path / "out.json")
    assert (naive["lesson"], naive["threads"]) == ("01-naive", 256)
    assert (wgmma["lesson"], wgmma["threads"]) == ("10-wgmma", 384)
    assert [row["error"] for row in rest] == ["==ERROR== LaunchFailed"] * 2


def test_experiments_are_timed_refused_or_reported(fake_gpu, monkeypatch, tmp_path):
    fake_gpu.us = {"edited": 20.0, "default": 10.0}
    monkeypatch.setattr(experiments, "commands_of", lambda name: experiments.commands_in(PAGE))
    with pytest.raises(SystemExit):
        experiments.main(["01"], tmp_path / "out.json")
    timed, refused, stale = rows_of(tmp_path / "out.json")
    assert (timed["set"], timed["case"]["m"], timed["speedup"]) == ({"TILE_M": 8}, 8, 0.5)
    assert refused["command"] == "python 01-naive/naive.py --mnk 8 8 8 --set TILE_M=128"
    assert "1024 threads" in refused["refused"]
    assert "no constant GONE" in stale["error"]


@pytest.mark.parametrize(
    ("status", "output", "error"),
    [
        (0, "every result is right\n========= ERROR SUMMARY: 0 errors", None),
        (0, "every result is right\n========= RACECHECK SUMMARY: 0 hazards displayed", None),
        (0, "every result is right\n========= RACECHECK SUMMARY: 10 hazards", "10 hazards"),
        (1, "========= ERROR SUMMARY: 2 errors", "2 errors"),
        (0, "========= ERROR SUMMARY: 0 errors", "did not finish"),
        (0, "every result is right", "did not finish"),
    ],
)
def test_only_a_finished_run_with_no_findings_is_clean(status, output, error):
    verdict = sanitize.verdict(status, output)
    assert error in verdict["error"] if error else "error" not in verdict


def test_a_sanitizer_that_hangs_is_stopped(fake_gpu, fake_tool, tmp_path, capsys):
    fake_tool(
        "time.sleep(60 * ('racecheck' in sys.argv))\n"
        "print('every result is right\\n========= ERROR SUMMARY: 0 errors')"
    )
    with pytest.raises(SystemExit):
        sanitize.main(["01 TILE_M=8"], tmp_path / "out.json", timeout=3)
    assert "01-naive TILE_M=8, memcheck: clean" in capsys.readouterr().out
    assert rows_of(tmp_path / "out.json")[0]["output"][-1] == "stopped after 3 s"


@torch.no_grad()
def test_quantized_experts_are_checked_timed_and_published(monkeypatch, tmp_path):
    def race(entrants, sets, method):
        return {name: 10.0 if "bf16" in name else 4.0 for name in entrants}

    stand_ins.emulate_gpu(monkeypatch)
    monkeypatch.setattr(quantized_experts.timing, "race", race)
    monkeypatch.setattr(quantized_experts.trial, "prepare_gpu", lambda seconds: None)
    monkeypatch.setattr(quantized_experts, "TOKENS", (1, 9))
    monkeypatch.setattr(quantized_experts.grouped_quantized, "MANY_BYTES", 1000)
    rows = []
    for is_gpt_oss in (False, True):
        model = quantized_experts.Model(4, 2, 64, 64, is_gpt_oss)
        layers = quantized_experts.layers_of(model, "cpu")
        rows += [{"model": "tiny", **row} for row in quantized_experts.measure(model, layers)]
    document = {"machine": {"gpu": "H100"}, "rows": rows}
    (tmp_path / "quantized_experts.json").write_text(json.dumps(document))
    text = experts.quantized(Results(tmp_path), "products")
    assert "| tiny, 9 tokens | 10.00 µs | 2.500 (2.50) | 2.500 (2.50) | 2.500 | 2.500 |" in text
