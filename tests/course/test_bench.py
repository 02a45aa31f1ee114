"""`gemmladder bench`: its shapes, its contenders, its arithmetic and its report."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from fake_gpu import product

from gemmladder import ArgumentError
from gemmladder.course.bench import contenders, machine, models, shapes, suite
from gemmladder.course.bench.shapes import Shape
from gemmladder.harness import cases, trial
from gemmladder.harness.cases import LAYOUTS, Case, plain
from gemmladder.harness.check import WrongResult

SHAPES = """group,m,n,k,dtype,layout
mid,64,64,64,bfloat16,rc
mid,32,64,128,float16,cr
decode,1,256,512,bfloat16,rc
unaligned,257,265,67,bfloat16,rc
"""


@pytest.fixture
def bench(command, tmp_path):
    """Runs the benchmark on SHAPES. Returns the finished command and its JSON."""

    def run(*arguments):
        (tmp_path / "shapes.csv").write_text(SHAPES)
        report = tmp_path / "report.json"
        done = command("bench", "--shapes", tmp_path / "shapes.csv", "--json", report, *arguments)
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


def test_packaged_shapes_cover_every_group():
    counts = Counter(shape.group for shape in shapes.packaged() if shape.case.product == "dense")
    assert counts == {
        "large": 6, "mid": 7, "decode": 6, "thin": 4, "unaligned": 3,
        "fused": 3, "fp32": 3, "tf32": 3, "host": 1,
    }  # fmt: skip


def test_a_spreadsheets_csv_is_read(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_bytes(
        b'\xef\xbb\xbf\r\n K , M,n, "group", dtype\r\n\r\n3, 1 ,2,"a, b", float16\r\n'
        b",,,,\r\n  \r\n6,4,5,,\r\n"
    )
    assert shapes.read(path) == [
        Shape("a, b", Case(1, 2, 3, "float16")),
        Shape("shapes", Case(4, 5, 6)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,dtype,layout\n4096,2,3,FP16,RR\n",
        "M,N,K,DType,Layout\n4096.0,2.00,3,torch.float16,rr\n",
        'm,\tn,\tk,\tdtype,\tlayout,"a; b"\n4096,\t2,\t3,\tfloat16,\trr,\n',
        "m\tn\tk\tdtype\tlayout\ttime, us\n4096\t2\t3\thalf\trr\t1,5\n",
        "m,n,k,dtype,layout,a;b\n4096,2,3,half,rr,\n",
        '"m"|"n"|"k"|dtype|layout\n4096|2|3|half|rr\n',
        "m;n;k;dtype;layout;time, us\n4096,0;2;3;half;rr;1,5\n",
        "m\tn\tk\tdtype\tlayout\r4.096E+03\t2\t3\tf16\trr\r",
        '"Shapes (m, n, k)",,\n\nm,n,k,dtype,layout,,\n4096,2,3,float16,rr\n',
        'sep=;\nm;n;k;dtype;layout;batch;note\n4096;2;3;float16;rr;1;"two\nlines";;\n',
        ',m,n,k,dtype,"layout" \n0,4096,2,3,"float16" ,rr\n',
    ],
)
def test_a_shape_is_the_same_however_it_is_saved(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text, newline="")
    assert shapes.read(tmp_path / "shapes.csv") == [
        Shape("shapes", Case(4096, 2, 3, "float16", "rr"))
    ]


def test_an_unknown_column_is_ignored_with_a_note(tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text("m,n,k,type\n1,2,3,float16\n")
    assert shapes.read(tmp_path / "shapes.csv") == [Shape("shapes", Case(1, 2, 3))]
    assert "ignoring the columns type" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"m,n,k\n", "no shapes"),
        (b"1,2,3\n", "no line names the columns m, n and k"),
        (b"Shapes\nm;n;depth\n1;2;3\n", "no line names the columns m, n and k"),
        (b"m n k\n1 2 3\n", "commas, semicolons or tabs"),
        (b"1,2,3\nm,n,k\n4,5,6\n", "a shape comes before the header, which is on line 2"),
        (b'm,n,k,group\n1,2,3,"mid\n4,5,6,mid\n', "line 2: a quote"),
        (b'm,n,k,group\n1,2,3,"a\n4,5,6,"b\n7,8,9,c\n', "line 2: a quote"),
        (b'group,m,n,k\n"mid,1,2,3\n', "line 2: .* stray quote"),
        (b"m;n;k\n4.000;2;3\n", "no thousands separator, not '4.000'"),
        (b"m,n,k\n4096.5,2,3\n", "m must be a whole number"),
        (b"m,n,k\n1.28E+05,2,3\n", "in plain digits"),
        (b"m,n,k,batch\n1,2,3,0\n", "batch must be a whole number"),
        (b"m,n,k,m\n1,2,3,4\n", "must name the column m once"),
        (b"m,n,k\n8,8,8\n1,99999999999,8\n", "line 3: 1x99999999999x8 .* is too large"),
        (b"m,n,k\n400000,400000,8\n", "line 2: .* is too large"),
        (b"m,n,k\n1,1000000000,1000000000\n", "line 2: .* is too large"),
        (b"m,n,k\n1,1," + b"9" * 5000, "line 2: k must be a whole number"),
        (b"m,n,k\n1,1," + b"9" * 500_000, "field larger than"),
        (b"m,n,k\n\n1,2\n", "line 3: it has 2 fields"),
        (b"m,n,k\n1,2,3,4\n", "line 2: it has 4 fields"),
        (b"m,n,k\n1,0,3\n", "n must be a whole number"),
        (b"m,n,k\n1,2,4k\n", "k must be a whole number"),
        (b"m,n,k\n-1,2,3\n", "m must be a whole number"),
        (b"m,n,k,dtype\n1,2,3,int8\n", "dtype must be one of"),
        (b"m,n,k,layout\n1,2,3,nt\n", "layout must be one of"),
        ("m,n,k".encode("utf-16"), "not a CSV file in UTF-8"),
        (None, "cannot read"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_csv_is_refused_with_its_cause(tmp_path, content, message):
    path = tmp_path / "shapes.csv"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ArgumentError, match=message):
        shapes.read(path)


def test_a_file_is_read_up_to_the_limit_and_refused_past_it(tmp_path):
    row = b"1,2,3," + b"x" * 1000 + b"\n"
    content = (b"m,n,k,note\n" + row * 4000).ljust(shapes.MAX_FILE_BYTES, b"\n")
    (path := tmp_path / "shapes.csv").write_bytes(content)
    assert len(shapes.read(path)) == 4000
    path.write_bytes(content + b"\n")
    with pytest.raises(ArgumentError, match="larger than 4 MiB"):
        shapes.read(path)


def test_a_pipe_is_read_and_an_endless_one_is_refused():
    def read(*command):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            return shapes.read(Path(f"/dev/fd/{writer.stdout.fileno()}"))

    assert read("printf", "m,n,k\n1,2,3\n") == [Shape("shapes", Case(1, 2, 3))]
    with pytest.raises(ArgumentError, match="larger than 4 MiB"):
        read("yes", "1,2,3")


def test_a_row_of_tf32_is_fp32_that_may_be_rounded(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,dtype\n8,16,32,tf32\n")
    (shape,) = shapes.read(tmp_path / "shapes.csv")
    assert shape.case == Case(8, 16, 32, "float32", precision="tf32")


def test_groups_are_selected_by_name():
    chosen = shapes.select(shapes.packaged(), ["fp32,host", "thin"])
    assert {shape.group for shape in chosen} == {"thin", "fp32", "host"}
    with pytest.raises(ArgumentError, match="no group 'huge'; choose from large, mid"):
        shapes.select(shapes.packaged(), ["huge"])


def test_a_group_may_have_a_comma_in_its_name():
    mine = [Shape(group, Case(1, 2, 3)) for group in ("a, b", "a", "b")]
    assert shapes.select(mine, ["a, b"]) == mine[:1]
    assert shapes.select(mine, ["b,a"]) == mine[1:]
    assert shapes.select(mine, None) == mine


@pytest.mark.parametrize(
    ("case", "padded"),
    [
        (Case(4096, 50257, 768), (4096, 50264, 768)),
        (Case(4095, 4097, 4099), (4095, 4104, 4104)),
        (Case(4095, 4097, 4099, layout="cr"), (4096, 4104, 4099)),
        (Case(1, 4096, 4096), (1, 4096, 4096)),
        (Case(5, 5, 9, "float32"), (5, 8, 12)),
    ],
    ids=str,
)
def test_only_contiguous_modes_are_padded(case, padded):
    assert contenders.padded_shape(case) == padded


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_for_cublas_gives_the_same_contiguous_product(layout, batch):
    operands = plain(Case(5, 9, 11, layout=layout, batch=batch), "cpu", integers=True)
    result = contenders.padded_cublas(operands)
    assert result.is_contiguous()
    assert torch.equal(result.float(), product(operands.a, operands.b))


def test_rates_count_each_byte_and_flop_once():
    case = Case(100, 200, 300, addend="full", out_dtype="float32")
    assert trial.tflops(case, us=2.0) == pytest.approx(2 * 100 * 200 * 300 / 2e-6 / 1e12)
    moved = 2 * (100 * 300 + 300 * 200) + 2 * 4 * 100 * 200
    assert trial.terabytes_per_s(case, us=2.0) == pytest.approx(moved / 2e-6 / 1e12)


def test_a_large_result_is_checked_to_its_last_band(monkeypatch):
    monkeypatch.setattr(cases, "_BAND_ELEMENTS", 4 * 16)
    operands = plain(Case(10, 16, 8, addend="column", out_dtype="float32"), "cpu")
    result = product(operands.a, operands.b, operands.c)
    trial.check_result(result, operands)
    result[9, 15] += 1
    with pytest.raises(WrongResult, match=r"starts at row 8.*\(1, 15\)"):
        trial.check_result(result, operands)


@pytest.mark.parametrize(("rows", "start"), [(4, "row 8 of matrix 4"), (20, "row 0 of matrix 4")])
@pytest.mark.parametrize("addend", [None, "full", "row", "column"])
def test_a_batch_is_checked_to_its_last_matrix(monkeypatch, addend, rows, start):
    monkeypatch.setattr(cases, "_BAND_ELEMENTS", rows * 16)
    operands = plain(Case(10, 16, 8, "float32", batch=5, addend=addend), "cpu")
    result = trial.cublas(operands)
    trial.check_result(result, operands)
    result[4, 9, 15] += 1
    with pytest.raises(WrongResult, match=f"starts at {start}, 1 of"):
        trial.check_result(result, operands)


def test_a_batch_column_is_benchmarked(fake_gpu, command, tmp_path):
    (tmp_path / "shapes.csv").write_text("batch,m,n,k\n4,16,32,64\n3,5,9,11\n")
    done = command("bench", "--shapes", tmp_path / "shapes.csv", "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    aligned, unaligned = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert aligned["name"] == "4x16x32x64 bfloat16 rc"
    assert aligned["tflops"] == pytest.approx(2 * 4 * 16 * 32 * 64 / 10 / 1e6)
    assert unaligned["ratio"] == {"gemm": 1.2, "padded": 1.5}


def test_a_mean_keeps_losses_and_is_never_taken_over_part_of_a_group():
    rows = [
        {"group": "whole", "ratio": {"gemm": 2.0, "quack": 3.0}},
        {"group": "whole", "ratio": {"gemm": 0.125}},
        {"group": "broken", "ratio": {"gemm": 2.0}},
        {"group": "broken", "error": "wrong"},
    ]
    assert suite.means(rows) == {"whole": {"gemm": pytest.approx(0.5)}, "broken": {}}


def test_the_machine_is_described_in_json():
    described = json.loads(json.dumps(machine.describe()))
    assert described["versions"]["torch"] == torch.__version__
    assert described["versions"]["nvidia-cutlass-dsl"]
    assert bool(described["gpu"]) == torch.cuda.is_available()


def test_the_report_holds_ratios_means_plans_and_the_method(fake_gpu, bench):
    done, report = bench("--rounds", 5)
    assert done.returncode == 0
    assert report["machine"] == {"gpu": "a fake GPU"}
    assert (report["method"]["rounds"], report["method"]["burst_ms"]) == (5, 50.0)
    mid, _, decode, unaligned = report["rows"]
    assert mid["ratio"] == {"gemm": 1.2}
    assert mid["tflops"] == pytest.approx(2 * 64**3 / 10 / 1e6)
    assert decode["ratio"] == {"gemm": 1.2, "no_pdl": 0.8}
    assert unaligned["ratio"] == {"gemm": 1.2, "padded": 1.5}
    assert {"a", "b"} <= set(unaligned["plan"]["copies"])
    assert report["means"]["mid"] == {"gemm": pytest.approx(1.2)}
    assert "geometric mean" in done.stdout and "1.200" in done.stdout


def test_dependent_launch_is_all_that_the_second_decode_timing_changes(fake_gpu, bench):
    (row,) = bench("--group", "decode")[1]["rows"]
    config = row["plan"]["config"] | {"DEPENDENT_LAUNCH": False}
    assert row["no_pdl_plan"] == row["plan"] | {"config": config}


def test_fused_and_host_rows_are_measured(fake_gpu, command, monkeypatch):
    fused = Case(16, 16, 16, addend="row", addend_dtype="bfloat16", activation="gelu_tanh")
    small = [Shape("fused", fused), Shape("host", Case(8, 8, 8), on_host=True)]
    monkeypatch.setattr(shapes, "packaged", lambda: small)
    done = command("bench", "--rounds", 1)
    assert done.returncode == 0
    assert "gelu_tanh" in done.stdout and "CPU time of a warm eager call" in done.stdout


def test_every_packaged_shape_is_planned(fake_gpu, monkeypatch):
    monkeypatch.setattr(suite, "_time_on_gpu", lambda *arguments: {"us": fake_gpu.us | {"gemm": 1}})
    on_gpu = (shape for shape in shapes.packaged() if not shape.on_host)
    rows = [suite.measure(shape, fake_gpu.device, None, with_quack=False) for shape in on_gpu]
    assert [row for row in rows if "error" in row] == []


def test_a_wrong_result_is_not_timed_and_does_not_stop_the_run(fake_gpu, bench):
    fake_gpu.is_wrong = lambda a, kernel: a.shape == (32, 128)
    done, report = bench()
    assert done.returncode == 1
    assert "FAILED 32x64x128" in done.stderr
    assert ["us" in row for row in report["rows"]] == [True, False, True, True]
    assert len(fake_gpu.races) == 3


def test_quack_is_timed_where_it_works_and_left_out_where_it_fails(fake_gpu, bench, monkeypatch):
    def quack(operands):
        if operands.case.layout == "cr":
            raise RuntimeError("no such kernel")
        return contenders.gemm(operands)

    monkeypatch.setattr(contenders, "quack_is_installed", lambda: True)
    monkeypatch.setattr(contenders, "quack", quack)
    done, report = bench("--group", "mid")
    assert done.returncode == 0
    assert [row["ratio"] for row in report["rows"]] == [{"gemm": 1.2, "quack": 0.5}, {"gemm": 1.2}]
    assert "quack is left out of 32x64x128 float16 cr: RuntimeError: no such kernel" in done.stdout
    assert "quack" not in bench("--no-quack")[0].stdout


def test_an_interrupted_run_keeps_its_finished_rows(fake_gpu, bench):
    def interrupt(a, kernel):
        if a.shape == (1, 512):
            raise KeyboardInterrupt

    fake_gpu.is_wrong = interrupt
    done, report = bench()
    assert done.returncode != 0
    assert [row["group"] for row in report["rows"]] == ["mid", "mid"]


def test_a_refused_run_overwrites_nothing(fake_gpu, command, tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text(SHAPES)
    for arguments in (("--shapes", path), ("--group", "huge")):
        assert command("bench", *arguments, "--json", path).returncode == 2
    assert "name a file in a folder" in command("bench", "--json", tmp_path / "no" / "x").stderr
    assert path.read_text() == SHAPES


@pytest.mark.gpu
def test_the_benchmark_runs_on_the_gpu(bench):
    done, report = bench("--rounds", 1, "--no-quack")
    assert done.returncode == 0, done.stderr
    assert report["machine"]["gpu"] == torch.cuda.get_device_name()
    assert [set(row["us"]) >= {"gemm", "cublas"} for row in report["rows"]] == [True] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("addend", [None, "full", "row", "column"])
def test_cublas_is_given_the_same_job(addend, batch):
    case = Case(64, 96, 32, batch=batch, addend=addend, out_dtype="float32")
    operands = plain(case, integers=True)
    assert torch.equal(trial.cublas(operands), product(operands.a, operands.b, operands.c))


def test_the_other_products_are_drawn_only_by_name(fake_gpu, command, monkeypatch):
    measured = []

    def measure(shape, *settings):
        measured.append(shape)
        return {"group": shape.group, "name": str(shape.case), "error": "not run"}

    monkeypatch.setattr(suite, "compile_ahead", lambda *arguments: None)
    monkeypatch.setattr(suite, "measure", measure)
    command("bench", "--models", 2)
    assert measured == models.draw(2, 0)
    command("bench", "--models", 2, "--group", "fp8,grouped,gated,fused_gemm")
    products = Counter(shape.case.product for shape in measured[2 * len(models.GROUPS) :])
    assert products == {"fused": 2, "gated": 2, "scaled": 4, "grouped": 2}
