"""Runs compute-sanitizer's memcheck and racecheck over small, ragged products.

python benchmarks/sanitize.py 10 11 "13 PING_PONG=True TILE_N=128" [--json FILE]
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import tooling
import typer

from gemmladder import catalog
from gemmladder.catalog import Source
from gemmladder.course.bench.report import Report, Row
from gemmladder.errors import DeviceError
from gemmladder.harness import console, options, precompile, products, trial
from gemmladder.harness.cases import Case, plain

TOOLS = ("racecheck", "memcheck")  # the slower first
BEYOND_DEFAULTS = (  # what a lesson's own constants leave unrun
    "13 TILE_N=128 PING_PONG=True",
    "13 TILE_K=16 CLUSTER_LAUNCH=False CLUSTER=1",
    "15 TILE_N=64 CLUSTER_M=2 CLUSTER_N=2 BALANCE_N=True",
    "15 PANEL=32 CLUSTER_N=4 PREFETCH=3",
    "15 TILE_M=192 TILE_N=192 CLUSTER_N=1 SLICES=2",
    "16 ACROSS=4 SPLIT=64 SLICES=3",
    "16 TENSOR_CORES=True TILE_M=32 TILE_N=32 TILE_K=32 BLOCKS_PER_SM=2 SPLIT=4",
    "17 TILE_N=128 CLUSTER=1",
    "gated_split_k TILE_M=64 TILE_K=64 STAGES=7 SPLIT=2",
    "18 TILE_N=128 PARTS=1",
    "18 PROMOTE=False",
    "fp8_split_k",
    "fp8_split_k TILE_M=64 TILE_N=128 TILE_K=128 STAGES=4 SPLIT=3 SLICES=2",
    "quantize",
    "19 TILE_M=64 TILE_N=64 TILE_K=128 BOX=16 CLUSTER=1 DYNAMIC=0",
    "21 TILE_N=64 CLUSTER=2 SLICES=3",
    "22 TILE_M=32 TILE_N=64 STAGES=4 GROUP=32 MXFP4=True SPLIT=3",
    "22 TILE_M=256 STAGES=3 GROUP=64 SPLIT=1",
    "unpack_4bit",
    "grouped_four_bit",
    "grouped_four_bit TILE_M=16 TILE_N=64 STRIPS=1 STEP=8 GROUP=32 MXFP4=True DYNAMIC=0",
    "grouped_fp8",
    "grouped_fp8 TILE_M=32 TILE_K=256 STEP=16 GATED=True CLUSTER=1 DYNAMIC=0",
)
_FINISHED = "every result is right"
_SHOWN_LINES = 25


def main(
    kernels: Annotated[
        list[str] | None,
        typer.Argument(help='Lessons, each perhaps with constants: "09 REG_STAGES=1".'),
    ] = None,
    json_path: options.JsonOption = tooling.RESULTS / "sanitize.json",
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each process.")] = 120,
    launch: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Check lessons for bad memory accesses and races; by default, all that this GPU runs."""
    if launch:  # this is the process under the sanitizer
        _launch(source_of(launch))
        return
    gpu, sanitizer = trial.current_gpu(), tooling.cuda_tool("compute-sanitizer")
    every = (*catalog.NAMES, *BEYOND_DEFAULTS)
    kernels = kernels or [kernel for kernel in every if tooling.runs_on(gpu, kernel.split()[0])]
    sources = {kernel: source_of(kernel) for kernel in kernels}
    for source in sources.values():
        if not source.lesson.targets.includes(gpu.arch):
            raise DeviceError(f"{source.name} needs {source.lesson.targets}, not {gpu.arch}")
    report = Report(json_path)
    wanted = [(case, source) for source in sources.values() for case in cases_of(source)]
    precompile.precompile(wanted, gpu)

    jobs = [(tool, kernel) for tool in TOOLS for kernel in sources]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outputs = pool.map(lambda job: _sanitize(sanitizer, *job, timeout), jobs)
        for (tool, kernel), (status, output) in zip(jobs, outputs, strict=True):
            source = sources[kernel]
            cases = [str(case) for case in cases_of(source)]
            row = {"kernel": options.label(source), "tool": tool, "cases": cases}
            report.add(row := row | verdict(status, output))
            print(f"{row['kernel']}, {tool}: {row.get('error', 'clean')}", flush=True)
    for row in report.failures:
        print(f"\n{row['kernel']}, {row['tool']}:", *row["output"], sep="\n")
    console.exit_if_any([f"{row['kernel']}, {row['tool']}" for row in report.failures])


def source_of(kernel: str) -> Source:
    name, *settings = kernel.split() or [""]
    source = catalog.source(name)
    if "SMS" in source.constants:  # a persistent block must take several tiles, even of so few
        source = source.with_constants({"SMS": 4})
    return options.with_settings(source, settings)


def cases_of(source: Source) -> list[Case]:
    cases = products.case_type(source.lesson.product).ragged(source.constants)
    return [products.in_its_type(case, source) for case in cases]


def verdict(status: int, output: str) -> Row:
    """Clean means that every case ran and was right, and that the tool's summary counts nothing."""
    lines = output.splitlines()
    summary = next((line.strip("= ") for line in reversed(lines) if "SUMMARY:" in line), None)
    if summary and "SUMMARY: 0 " not in summary:
        error = summary
    elif status or not summary or _FINISHED not in lines:
        error = f"did not finish (status {status})"
    else:
        return {"summary": summary}
    if len(lines) > 2 * _SHOWN_LINES:
        lines = [*lines[:_SHOWN_LINES], "...", *lines[-_SHOWN_LINES:]]
    return {"error": error, "output": lines}


def _launch(source: Source) -> None:
    """Inputs are made and results checked on the CPU, so torch's kernels are never loaded."""
    for case in cases_of(source):
        host = plain(case, "cpu")
        host.check(host.to("cuda").run(source).cpu())
    print(_FINISHED, flush=True)


def _sanitize(sanitizer: str, tool: str, kernel: str, timeout: int) -> tuple[int, str]:
    command = [
        sanitizer, "--tool", tool, "--kernel-name", f"kernel_substring={tooling.KERNEL_PREFIX}",
        "--error-exitcode", "1", "--print-limit", "10", "--show-backtrace", "device",
        "--launch-timeout", str(timeout), "--max-connections", "256",
        # The CUDA bindings probe the driver for functions that it may lack.
        *(["--report-api-errors", "no"] if tool == "memcheck" else []),
        sys.executable, __file__, "--launch", kernel,
    ]  # fmt: skip
    # With an allocation for each tensor, an access past its end is one that memcheck can see.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, env=environment, text=True, errors="replace",
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0,
    ) as process:  # fmt: skip
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the sanitizer, and Python under it
            output = f"{process.communicate()[0]}\nstopped after {timeout} s"
    return process.returncode, output


if __name__ == "__main__":
    tooling.run(main)
