"""The summaries in docs/, and the tables of every product in benchmarks/results/README.md."""

import json
import statistics
from collections.abc import Iterator

from gemmladder.course.bench import suite
from gemmladder.course.bench.report import Row

from publishing import markdown
from publishing.markdown import microseconds, ratio, table
from publishing.results import NotMeasured, Results

RUNS = (
    "drawn", "drawn_others", "bench", "awkward", "cliffs", "ladder", "models",
    "llama_fp8", "experts", "planner_sweep", "experiments", "counters", "sanitize", "steps",
    "timelines", "fp32", "int4", "quantized_experts", "precompile_time",
)  # fmt: skip

_CONTENDERS = {
    "gemm": "Ours",
    "tuned": "Tuned",
    "no_pdl": "Dependent launch off",
    "padded": "Padded cuBLAS",
    "quack": "quack",
}
_GROUPS = {
    "prefill": "Prefill: 512 to 6,144 tokens",
    "training": "Training: forward and both gradients",
    "batched decode": "Batched decoding: 80 to 512 rows",
    "decode": "Decoding: 1 to 64 rows",
    "low rank": "Adapters of rank 8 to 64",
    "fused_gemm": "`fused_gemm`, against `torch.compile`",
    "gated": "`gated_linear`, against `mm` and a compiled gate",
    "fp8 prefill": "`scaled_gemm` from 512 rows, against `_scaled_mm`",
    "fp8 decode": "`scaled_gemm` up to 128 rows, against `_scaled_mm`",
    "grouped": "`grouped_gemm` and its gradients, against `grouped_mm`",
}
_VERSIONS = {
    "torch": "torch",
    "cuBLAS": "nvidia-cublas",
    "CuTe DSL": "nvidia-cutlass-dsl",
    "quack": "quack-kernels",
}


def ladder(results: Results) -> str:
    """Each lesson, and its gain on the last one that was timed on the same product."""

    def figures(row: Row) -> list[str]:
        times = microseconds(row["us"]), f"{row['tflops']:.1f}", microseconds(row["cublas_us"])
        return [*times, f"{row['ratio']:.1%}"]

    def lines() -> Iterator[list[str]]:
        last: dict[tuple[str, str], float] = {}
        for row in results.read("ladder")["rows"]:
            lesson = f"[{row['lesson']}](../{row['lesson']}/README.md)"
            if "us" not in row:
                yield [lesson, f"not run: {row['skipped']}" if "skipped" in row else "failed"]
                continue
            shape, peer = markdown.shape(row["case"]), markdown.peer(row["case"])
            product = shape, row["case"]["dtype"]  # cuBLAS has another speed in another type
            gain = f"{row['ratio'] / last[product]:.2f}x" if product in last else ""
            last[product] = row["ratio"]
            yield [lesson, peer, shape, *figures(row), gain]
            if tuned := row.get("tuned"):
                name = f"with `{tuned['name']}`, as `gemm()` runs it"
                yield [name, peer, shape, *figures(tuned), ""]

    columns = ("Lesson", "Peer", "Product", "µs", "TFLOP/s", "Peer µs", "Share of peer", "Gain")
    return table(columns, lines(), text_columns=3)


def headline(results: Results, run: str = "drawn") -> str:
    """Each group of the drawn products: its mean, its worst, and the share that cuBLAS wins."""
    rows = _on_gpu(results, run)
    means = suite.means(rows)
    tuned = ["Mean with `tune()`"] * any("tuned" in mean for mean in means.values())

    def line(group: str, mean: dict[str, float]) -> list[str]:
        if "gemm" not in mean:
            return [_GROUPS[group], "failed"]
        ratios = [row["ratio"]["gemm"] for row in rows if row["group"] == group]
        figures = (f"{figure:.2f}" for figure in (mean["gemm"], min(ratios), max(ratios)))
        lost = sum(map(markdown.is_loss, ratios)) / len(ratios)
        with_tune = [f"{mean['tuned']:.2f}"] if "tuned" in mean else []
        return [_GROUPS[group], str(len(ratios)), *figures, f"{lost:.0%}", *with_tune]

    columns = ("Shapes", "Geometric mean", "Worst", "Best", "Share that lose", *tuned)
    return table((results.card(run), *columns), (line(*item) for item in means.items()))


def tuned(results: Results) -> str:
    """What `tune()` gains on the drawn products of 80 rows and more."""
    groups = ("prefill", "training", "batched decode")
    rows = [row.get("ratio", {}) for row in _on_gpu(results, "drawn") if row["group"] in groups]
    if not (rows := [ratios for ratios in rows if "tuned" in ratios]):
        raise NotMeasured("tuned")

    def line(title: str, name: str) -> list[str]:
        ratios = [it[name] for it in rows]
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        return [title, str(len(ratios)), *map(ratio, figures)]

    columns = (results.card("drawn"), "Shapes", "Geometric mean", "Worst", "Best")
    return table(columns, [line("Untuned", "gemm"), line("Tuned", "tuned")])


def means(results: Results, run: str, *groups: str) -> str:
    """The geometric mean of each contender that was timed on all of a group, and our worst."""
    rows = [row for row in _on_gpu(results, run) if not groups or row["group"] in groups]
    if not (found := suite.means(rows)):
        raise NotMeasured(groups)
    names = [name for name in _CONTENDERS if any(name in mean for mean in found.values())]

    def line(group: str, mean: dict[str, float]) -> list[str]:
        if "gemm" not in mean:
            return [group, "failed"]
        ours = [row["ratio"]["gemm"] for row in rows if row["group"] == group]
        return [group, str(len(ours)), *_ratios(mean, names), ratio(min(ours))]

    corner = f"Geometric means, {results.card(run)}"
    columns = (corner, "Shapes", *(_CONTENDERS[name] for name in names), "Our worst")
    return table(columns, (line(*item) for item in found.items()))


def losses(results: Results, run: str) -> str:
    """Every product on which `gemm()` failed, or a peer was faster."""
    lines = []
    for row in _on_gpu(results, run):
        product = f"- {row['name']} ({row['group']})"
        if "error" in row:
            lines.append(f"{product} failed: {row['error']}")
            continue
        peers = {"cublas": markdown.peer(row["case"]), "padded": "padded cuBLAS", "quack": "quack"}
        gaps = [
            f"{row['us']['gemm'] / us - 1:.1%} longer than {peers[name]}"
            for name, us in row["us"].items()
            if name in peers and markdown.is_loss(us / row["us"]["gemm"])
        ]
        if gaps:
            lines.append(f"{product} takes {', and '.join(gaps)}.")
    return "\n".join(lines) or "No peer was faster than `gemm()` on any product of this run."


def shapes(results: Results, run: str) -> str:
    """Every product of a run, in a table for each group."""
    groups: dict[str, list[Row]] = {}
    for row in _on_gpu(results, run):
        groups.setdefault(row["group"], []).append(row)
    return "\n\n".join(f"### {group}\n\n{_products(rows)}" for group, rows in groups.items())


def _products(rows: list[Row]) -> str:
    names = [name for name in _CONTENDERS if any(name in row.get("ratio", ()) for row in rows)]

    def line(row: Row) -> list[str]:
        if "error" in row:
            return [row["name"], "failed"]
        ours, cublas = (microseconds(row["us"][name]) for name in ("gemm", "cublas"))
        rates = f"{row['tflops']:.1f}", f"{row['tb_per_s']:.2f}"
        return [
            row["name"],
            _kernel(row["plan"]),
            ours,
            *rates,
            cublas,
            *_ratios(row["ratio"], names),
        ]

    peer = markdown.peer(rows[0]["case"])
    columns = ("Product", "Kernel", "µs", "TFLOP/s", "TB/s", f"{peer} µs")
    return table([*columns, *map(_CONTENDERS.__getitem__, names)], map(line, rows), text_columns=2)


def host(results: Results) -> str:
    rows = [row for row in results.read("bench")["rows"] if row["group"] == "host" and "us" in row]
    if not rows:
        raise NotMeasured("host")
    lines = (
        [row["name"], *(microseconds(row["us"][name]) for name in ("gemm", "cublas"))]
        for row in rows
    )
    return table(("Product", "`gemm()` µs", "`torch.mm` µs"), lines)


def model(results: Results, run: str) -> str:
    """An example's timings."""
    lines = (
        [
            row["work"],
            *(microseconds(row[side]) for side in ("stock_us", "ours_us")),
            ratio(row["stock_us"] / row["ours_us"]),
        ]
        for row in results.read(run)["timings"]
    )
    return table((results.card(run), "Stock µs", "Our µs", "Ratio"), lines)


def perplexity(results: Results, run: str = "perplexity") -> str:
    """What each quantised format costs a pretrained model. It may have been found with no GPU."""
    document = json.loads(results.path(run).read_text(encoding="utf-8"))
    stock = document["rows"][0]["perplexity"]
    lines = (
        [
            row["recipe"],
            f"{row['perplexity']:.2f}",
            f"{row['perplexity'] / stock - 1:+.1%}",
            f"{row['divergence']:.4f}",
            f"{row['same_choice']:.1%}",
        ]
        for row in document["rows"]
    )
    columns = ("Layers", "Perplexity", "Change", "KL divergence from bf16", "Same likeliest token")
    model, windows, length = (document[key] for key in ("model", "windows", "length"))
    device = document["machine"]["gpu"] or "the CPU"
    return (
        f"{table(columns, lines)}\n\n{model}, {windows} windows of {length:,} tokens, on {device}."
    )


def sanitizers(results: Results) -> str:
    """One sentence, and a line for each run that was not clean."""
    rows = {(row["kernel"], row["tool"]): row for row in results.rows("sanitize")}.values()
    kernels, tools = ({row[key] for row in rows} for key in ("kernel", "tool"))
    subject = f"{len(kernels)} configurations of the kernels under {' and '.join(sorted(tools))}"
    failed = [f"- {x['kernel']}, {x['tool']}: {x['error']}" for x in rows if "error" in x]
    if failed:
        return "\n".join([f"Of {subject}, these are not clean:\n", *failed])
    return f"All {len(rows)} runs are clean: {subject}."


def precompile_time(results: Results) -> str:
    document = results.read("precompile_time")
    lines = (
        [row["model"], str(row["kernels"]), f"{row['cold']:.0f} s", f"{row['warm']:.0f} s"]
        for row in document["rows"]
    )
    return table((f"On {document['cores']} cores", "Kernels", "Empty cache", "Again"), lines)


def machines(results: Results) -> str:
    """The card, the versions and the bursts behind each file."""

    def line(run: str) -> list[str]:
        document = results.read(run)
        machine, method = document["machine"], document.get("method")
        return [
            f"[{run}]({run}.json)",
            *(machine.get(key) or "" for key in ("gpu", "power_limit", "driver")),
            *(machine["versions"].get(package) or "" for package in _VERSIONS.values()),
            f"{method['rounds']} x {method['burst_ms']:g} ms" if method else "",
            machine["date"],
        ]

    if not (lines := [line(part) for run in RUNS for part in results.parts(run)]):
        raise NotMeasured(RUNS)
    columns = ("Results", "Card", "Power limit", "Driver", *_VERSIONS, "Bursts", "Date")
    return table(columns, lines, text_columns=len(columns))


def _on_gpu(results: Results, run: str) -> list[Row]:
    return [row for row in results.read(run)["rows"] if row["group"] != "host"]


def _ratios(found: dict[str, float], names: list[str]) -> list[str]:
    return [ratio(found[name]) if name in found else "" for name in names]


def _kernel(plan: Row) -> str:
    """The lesson's number and its tile, with whatever else the planner chose."""
    if plan["kernel"] == "quantize":
        return "18: two passes" if plan["config"]["TWO_PASSES"] else "18: one pass"
    config = plan["config"]
    height = "H" if "HEIGHT_STEP" in config else config["TILE_M"]  # set at run time in lesson 15
    lesson = plan["kernel"].replace("fp8_split_k", "18 swapped").split("-")[0]
    parts = [
        f"{lesson}: {height}x{config['TILE_N']}",
        *(["ping-pong"] if config.get("PING_PONG") else []),
        *(
            f"{name.lower()} {config[name]}"
            for name in ("CLUSTER", "CLUSTER_M", "CLUSTER_N", "SPLIT", "SLICES")
            if config.get(name, 1) > 1
        ),
        *([f"copies {' and '.join(plan['copies'])}"] if plan["copies"] else []),
    ]
    return ", ".join(parts)
