"""Times `precompile` from an empty cache, for models with published sizes. Launches nothing.

    python benchmarks/precompile_time.py [--json FILE]

It needs `pip install transformers`. A model's layers repeat its sizes, so one stands for them all.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from unittest import mock

import tooling
import torch
from torch import nn

import gemmladder
from gemmladder.course.bench.report import Report
from gemmladder.harness import options


def models() -> Iterator[tuple[str, nn.Module]]:
    """On "meta", and converted as for serving."""
    import transformers

    def built(config: transformers.PreTrainedConfig) -> nn.Module:
        config.num_hidden_layers = 1
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return gemmladder.convert(model, fuse=True)

    llama = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    yield "Llama 3 8B, bf16", built(transformers.LlamaConfig(**llama))
    qwen = transformers.Qwen3MoeConfig(head_dim=128)  # whose other sizes are that model's
    yield "Qwen3-30B-A3B, `to_fp8`", gemmladder.to_fp8(built(qwen))


def main(json_path: options.JsonOption = tooling.RESULTS / "precompile_time.json") -> None:
    """Time each model's kernels, and then a second call, which finds them stored."""
    warnings.filterwarnings("ignore", "gemmladder")  # that a router is left to torch
    report = Report(json_path, cores=len(os.sched_getaffinity(0)))
    for name, model in models():
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, GEMMLADDER_CACHE_DIR=folder),
        ):
            row: dict[str, object] = {"model": name}
            for cache in ("cold", "warm"):
                start = time.perf_counter()
                row["kernels"] = gemmladder.precompile(model, arch="sm_90")
                row[cache] = time.perf_counter() - start
        print(row, flush=True)
        report.add(row)


if __name__ == "__main__":
    tooling.run(main)
