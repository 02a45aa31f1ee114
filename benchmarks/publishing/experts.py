"""The figures of benchmarks/quantized_experts.py."""

from gemmladder.course.bench.report import Row

from publishing.markdown import microseconds, ratio, table
from publishing.results import Results

_FORMATS = {"fp8 row": "FP8 by row", "fp8 block": "by block", "int4": "int4", "mxfp4": "MXFP4"}


def quantized(results: Results, kind: str) -> str:
    """bf16's time over each format's, for the "products" or the whole "layer"."""
    document, lines = results.read("quantized_experts"), []
    for row in document["rows"]:
        us, size = row["us"][kind], row["bytes"]
        if kind == "products" and row["tokens"] == 1:
            shares = (f"{size[name] / size['bf16']:.3f}" for name in _FORMATS)
            lines.append([f"{row['model']}, memory", f"{size['bf16'] / 1e6:,.0f} MB", *shares])
        label = f"{row['model']}, {row['tokens']:,} token{'s' * (row['tokens'] > 1)}"
        speeds = (_speed(row["us"], kind, name) for name in _FORMATS)
        lines.append([label, f"{microseconds(us['bf16'])} µs", *speeds])
    return table((f"On an {document['machine']['gpu']}", "bf16", *_FORMATS.values()), lines)


def _speed(us: Row, kind: str, name: str) -> str:
    text, bare = ratio(us[kind]["bf16"] / us[kind][name]), us["kernels"].get(name)
    return f"{text} ({us[kind]['bf16'] / bare:.2f})" if bare and kind == "products" else text
