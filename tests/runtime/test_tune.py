"""`tune()`: on an emulated GPU with a timer that the tests rig, and then on a real one."""

import json
import threading
from dataclasses import replace

import on_gpu
import pytest
import stand_ins
import torch
from on_gpu import integers
from torch.nn import functional

import gemmladder
from gemmladder import ahead, explain, gemm, tune, usage
from gemmladder.harness import cases, trial
from gemmladder.harness.cases import Case, plain
from gemmladder.planning import planner
from gemmladder.planning.device import H100
from gemmladder.pytorch.rivalry import TORCH_WON
from gemmladder.runtime import cache, dispatch, gpu, timing, tuning, winners, workers
from gemmladder.runtime.samples import Samples
from gemmladder.runtime.variant import Variant
from gemmladder.workloads import Dense


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """A folder of timings for this test alone, beside the run's kernels."""
    folder, usual = tmp_path / "cache" / "tuned", cache._subfolder
    monkeypatch.setattr(cache, "_subfolder", lambda it: folder if it == "tuned" else usual(it))
    monkeypatch.setattr(winners, "_unsaved", {})
    yield folder
    dispatch.forget()


class Timer:
    """Runs each contender on the last set. The last choice that it was first shown wins."""

    def __init__(self, launched):
        self.launched, self.races, self.torch_us, self.favourites = launched, [], 20.0, set()

    def __call__(self, contenders, sets, method):
        for contender in contenders.values():
            contender(sets[-1])
        self.races.append(list(contenders))
        if not self.favourites & set(contenders):
            self.favourites.add([name for name in contenders if name != "torch"][-1])
        us = {name: 5.0 if name in self.favourites else 10.0 for name in contenders}
        return us | {"torch": self.torch_us} if "torch" in us else us


@pytest.fixture
def timer(monkeypatch, timings):
    it = Timer(stand_ins.emulate_cuda_operators(monkeypatch))
    monkeypatch.setattr(timing, "race", it)
    monkeypatch.setattr("gemmladder.runtime.samples._MOST_SETS", 2)
    monkeypatch.setattr(workers, "store_all", lambda variants: [])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return it


def operands(m=100, n=256, k=512):
    return on_gpu.operands(m, n, k, device="cpu")


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def problem_of(*sizes, **fields):
    return plain(Case(*sizes, **fields), "meta").problem


def test_the_winner_serves_warm_calls_and_explain_though_the_shape_was_called_before(timer, capsys):
    a, b = operands()
    untuned = explain(a, b)
    gemm(a, b)
    assert not timer.races
    with tune():
        assert torch.equal(gemm(a, b), exact(a, b))
        races = len(timer.races)
        gemm(a, b)
    assert "100x256x512 bfloat16 dense: 5.0 us" in capsys.readouterr().err
    assert explain(a, b).config != untuned.config
    assert winners.choice_for(problem_of(100, 256, 512), H100).label in timer.favourites
    assert torch.equal(gemm(a, b), exact(a, b))
    assert timer.launched[-1] == Variant.of(explain(a, b))
    with tune():
        gemm(a, b)
    assert len(timer.races) == races > 0


def test_timing_leaves_the_callers_tensors_and_random_numbers_alone(timer, monkeypatch):
    (a, b), c, addresses = operands(), integers(100, 256, device="cpu"), []
    run = stand_ins._run
    monkeypatch.setattr(stand_ins, "_run", lambda *call: (addresses.append(call[6:]), run(*call)))
    expected, state = (a.double() @ b.double() + c).bfloat16(), torch.get_rng_state()
    with tune(), gemmladder.enable():
        c.addmm_(a, b)
    assert torch.equal(c, expected) and torch.equal(torch.get_rng_state(), state)
    *timed, real = map(set, addresses)
    assert timed and {a.data_ptr(), c.data_ptr()} <= real and not real & set().union(*timed)


def test_the_samples_are_random_and_pass_the_cache_but_not_the_bound(monkeypatch):
    monkeypatch.setattr("gemmladder.runtime.samples.ROTATED_BYTES", 2**20)
    monkeypatch.setattr("gemmladder.runtime.samples._MOST_BYTES", 2**21)
    problem, given = problem_of(64, 64, 256), {"a": torch.zeros(1)}
    a = (samples := Samples(problem, given)).operands["a"].float()
    assert samples.count == 16 and 0.9 < a.std() < 1.1 and not torch.equal(a[0], a[1])
    gaps = problem.a._replace(strides=(8192, 1, 0), aligned=False)
    samples = Samples(problem._replace(operands={**problem.operands, "a": gaps}), given)
    assert samples.count == 1 and samples.operands["a"].data_ptr() % 16


def other_products(device):
    x, w = integers(40, 512, device=device), integers(256, 512, device=device, seed=1)
    ones, codes = torch.ones((), device=device), (w + 8).to(torch.uint8)
    fp8, scales = (it.to(torch.float8_e4m3fn) for it in (x, w)), torch.ones_like(w[:, :4])
    layer = gemmladder.to_fp8(torch.nn.Linear(512, 256, device=device, dtype=x.dtype))
    packed, (x8, w8) = gemmladder.pack_4bit(codes, scales), fp8
    return {
        "gated": lambda: gemmladder.gated_linear(x, w, w.flip(0), activation="relu"),
        "scaled": lambda: gemmladder.scaled_gemm(x8, w8.T, ones, ones, out_dtype=torch.float32),
        "FP8 layer": lambda: layer(x),
        "four-bit": lambda: gemmladder.linear(x, packed),
        "fused": lambda: gemmladder.fused_gemm(x, w.T, lambda acc, c: acc * 2 + c, w[:, 0]),
        "fp32": lambda: gemm(x.float(), w.float().T),
        "unaligned": lambda: gemm(x[:, 1:], w[1:, 1:].T),
        "batch": lambda: gemm(x.view(4, 10, 512), w.view(4, 64, 512).mT),
    }


PRODUCTS = "gated", "scaled", "FP8 layer", "four-bit", "fused", "fp32", "unaligned", "batch"


@pytest.mark.parametrize("name", PRODUCTS)
@torch.no_grad()
def test_every_product_with_choices_is_tuned(timer, name):
    call = other_products("cpu")[name]
    untuned = call()
    with tune():
        assert torch.equal(call(), untuned)
    assert timer.races


def test_another_thread_and_a_compiled_graph_are_tuned(timer, timings):
    a, b = operands()
    compiled = torch.compile(gemm, backend="aot_eager", fullgraph=True)
    result = compiled(a.requires_grad_(), b).sum()
    with tune():
        compiled(a, b)
        backward = threading.Thread(target=result.backward)
        backward.start()
        backward.join()
    assert a.grad is not None and len(entries(timings)) == 2


def entries(folder):
    return [path for path in folder.iterdir() if not path.suffix]


def tuned(problem, device=H100):
    """Store an entry in which the planner's last candidate wins by far."""
    first, *_, last = planner.candidates(problem, device)
    winners.keep(problem, device, winners.Entry({first.label: 1.0, last.label: 1e-3}))
    return last


def test_nearby_counts_of_tokens_share_an_entry_and_nothing_else_does(timings):
    tuned(problem := problem_of(1024, 2048, 4096))
    tuned(problem_of(2048, 4096, 3000, layout="cr"))
    assert all(winners.find(problem_of(m, 2048, 4096), H100) for m in (970, 1023, 1025, 1050))
    assert winners.find(problem_of(2048, 4096, 3008, layout="cr"), H100)
    for sizes in ((800, 2048, 4096), (1200, 2048, 4096), (1024, 2040, 4096), (1024, 2048, 4088)):
        assert not winners.find(problem_of(*sizes), H100)
    for fields in ({"layout": "rr"}, {"dtype": "float16"}, {"activation": "gelu"}):
        assert not winners.find(problem_of(1024, 2048, 4096, **fields), H100)
    assert not winners.find(problem._replace(batch_invariant=True), H100)
    assert not winners.find(problem, replace(H100, name="another"))
    assert not winners.find(problem, H100.without(8))


def test_a_winner_gives_way_where_nearby_tokens_would_cost_it_a_wave(timings):
    fits, spills = (problem_of(m, 8448, 4096) for m in (1024, 1025))  # two waves of 128x256 tiles
    choices = planner.candidates(fits, H100)
    fixed = next(it for it in choices if it.lesson == "13-persistent" and it.tile["TILE_N"] == 256)
    other = next(it for it in choices if it.lesson != "13-persistent")
    times = {other: 100.0, fixed: 98.0}
    corrections = {it.label: us / it.microseconds for it, us in times.items()}
    winners.keep(fits, H100, winners.Entry(corrections))
    assert winners.choice_for(fits, H100) == fixed
    assert winners.choice_for(spills, H100).label != fixed.label


@pytest.mark.parametrize(
    ("free", "bound"),
    [
        (problem_of(16, 512, 4096), {"batch_invariant": True}),
        (problem_of(512, 512, 512, dtype="float32"), {"precision": "ieee"}),
        (problem_of(128, 128, 2**14), problem_of(128, 128, 2**17)._asdict()),
    ],
    ids=["invariant", "ieee", "long sum"],
)
def test_no_entry_can_bring_in_a_choice_that_breaks_a_promise(timings, free, bound):
    problem = free._replace(**bound)
    allowed = {it.label for it in planner.candidates(problem, H100)}
    barred = {it.label for it in planner.candidates(free, H100)} - allowed
    assert barred
    winners.keep(problem, H100, winners.Entry({min(allowed): 1.0} | dict.fromkeys(barred, 1e-6)))
    assert winners.choice_for(problem, H100).label in allowed


@pytest.mark.parametrize("fault", ["empty", "cut", "edited", "a folder", "outdated"])
def test_a_bad_entry_is_ignored_and_tuned_again(timer, timings, monkeypatch, recwarn, fault):
    a, b = operands()
    untuned = explain(a, b).config
    tuned(problem_of(100, 256, 512))
    (path,) = entries(timings)
    assert explain(a, b).config != untuned
    if fault == "outdated":
        monkeypatch.setattr(winners, "_software", lambda: b"a later release")
    elif fault == "a folder":
        path.unlink()
        path.mkdir()
    else:
        was = path.read_bytes()
        path.write_bytes(
            {"empty": b"", "cut": was[:90], "edited": was.replace(b"1.0", b"2.0")}[fault]
        )
    assert explain(a, b).config == untuned
    with tune():
        gemm(a, b)
    assert explain(a, b).config != untuned


def test_a_cache_that_cannot_be_written_keeps_the_winners_in_memory(timer, timings):
    timings.parent.touch()  # even root cannot make a folder inside a file
    a, b = operands()
    untuned = explain(a, b).config
    with tune(), pytest.warns(UserWarning, match="timings in memory only"):
        gemm(a, b)
    assert explain(a, b).config != untuned


def test_writers_at_once_lose_no_entry(timings):
    problems = [problem_of(64, 64 * n, 512) for n in range(1, 9)] * 2
    writers = [threading.Thread(target=tuned, args=(it,)) for it in problems]
    for step in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            step(writer)
    assert len(entries(timings)) == 8 and all(winners.find(it, H100) for it in problems)


def test_nothing_is_timed_during_a_capture_but_the_next_call_is(timer, monkeypatch):
    a, b = operands()
    with tune(), gemmladder.enable():
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "is_capturing", lambda: True)
            assert torch.equal(gemm(a, b), a @ b) and not timer.races
        gemm(a, b)
    assert timer.races


def test_a_named_kernel_and_an_empty_product_are_not_timed(timer):
    a, b = operands()
    with tune():
        gemm(a, b, kernel="14-split-k")
        gemm(a[:0], b)
        gemm(a[:, :0], b[:0])
    assert not timer.races


def test_with_no_memory_to_time_in_a_product_runs_untuned(timer, monkeypatch, capsys):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing, "race", full)
    a, b = operands()
    expected = exact(a, b)
    with tune(), gemmladder.enable():
        assert torch.equal(a @ b, expected) and torch.equal(gemm(a, b), expected)
    assert capsys.readouterr().err.count("left untuned") == 1 and usage().served["mm"] == 1


@pytest.mark.parametrize("torch_us", [4.5, 4.9, 20.0])
def test_torch_keeps_the_calls_that_it_wins_but_never_those_of_gemm(timer, torch_us):
    (a, b), timer.torch_us = operands(), torch_us
    expected = exact(a, b)
    with tune():
        gemm(a, b)  # which torch takes no part in
        assert not any("torch" in race for race in timer.races)
        with gemmladder.enable():
            assert torch.equal(a @ b, expected) and "torch" in timer.races[-1]
    with gemmladder.enable():
        assert torch.equal(a @ b, expected)
    counts = usage(reset=True)
    assert (counts.left["mm", TORCH_WON], counts.served["mm"]) == ((2, 0), (0, 2))[torch_us > 4.7]

    timer.launched.clear()
    timer.races.clear()
    with tune(), gemmladder.enable(batch_invariant=True):
        assert torch.equal(gemm(a, b), a @ b)
    assert len(timer.launched) >= 2 and not usage().left["mm", TORCH_WON]
    assert not any("torch" in race for race in timer.races)


def torchs_calls(device):
    x, w = integers(48, 256, device=device), integers(128, 256, device=device, seed=1)
    x8, w8, one = *(it.to(torch.float8_e4m3fn) for it in (x, w)), torch.ones((), device=device)
    return {
        "addmm": lambda: functional.linear(x, w, w[0, :128]),
        "mm": lambda: torch.mm(x, w.T, out=x.new_empty(0)),
        "bmm": lambda: x.view(2, 24, 256) @ w.view(2, 64, 256).mT,
        "addmv": lambda: torch.addmv(x[0, :128], w, x[1], beta=0),
        "dot": lambda: x[0] @ x[1],
        "_scaled_mm": lambda: torch._scaled_mm(x8, w8.T, one, one, out_dtype=torch.float32),
    }


OPERATORS = "addmm", "mm", "bmm", "addmv", "dot", "_scaled_mm"


@pytest.mark.parametrize("name", OPERATORS)
def test_torch_contends_in_each_operator(timer, name):
    call, timer.torch_us = torchs_calls("cpu")[name], 1.0
    expected = call()
    with tune(), gemmladder.enable():
        assert torch.equal(call(), expected)
    assert usage().left[name, TORCH_WON] == 1


def test_precompile_covers_whatever_may_win():
    ready = ahead.kernels_for([Dense(2304, 1536)], False, None, "sm_90")
    for m in (1, 7, 50, 112, 200, 450, 700, 1245, 3000, 9000):
        assert set(tuning.kernels_of(problem_of(m, 2304, 1536), H100)) <= ready


def test_precompile_covers_a_few_rows_over_a_long_sum():
    """As in the gradient of an adapter's weight, which the planner must cut into slices."""
    ready = ahead.kernels_for([adapter := Dense(16, 4096)], True, None, "sm_90")
    for problem in adapter.problems(70_000, True):
        assert set(tuning.kernels_of(problem, H100)) <= ready


@pytest.fixture
def shapes(timer, monkeypatch, tmp_path):
    monkeypatch.setattr(cases.plain, "__defaults__", ("cpu",))
    monkeypatch.setattr(trial, "prepare_gpu", lambda seconds=0: None)
    (path := tmp_path / "shapes.csv").write_text("m,n,k\n100,256,512\n")
    return path


def test_the_command_tunes_for_gemm_and_for_enable(timer, shapes, command):
    ran = command("tune", "--shapes", shapes)
    assert ran.returncode == 0 and "1 of 1 products are tuned" in ran.stdout
    assert winners.find(problem_of(100, 256, 512), H100).torch_wins is False
    races = len(timer.races)
    assert command("tune", "--shapes", shapes).returncode == 0 and len(timer.races) == races


def test_the_benchmark_races_tuned_and_untuned_at_once(timer, shapes, command, monkeypatch):
    def race(entrants, sets, method):
        for contender in entrants.values():
            contender(sets[0])
            kernels.append(timer.launched[-1])
        return {"gemm": 10.0, "tuned": 8.0, "cublas": 12.0}

    kernels, path = [], shapes.with_suffix(".json")
    monkeypatch.setattr("gemmladder.harness.timing.race", race)
    monkeypatch.setattr("gemmladder.harness.timing.input_sets", lambda case: [plain(case)])
    monkeypatch.setattr("gemmladder.course.bench.machine.describe", lambda: {"gpu": "emulated"})
    untuned = explain(*operands())
    assert not command(
        "bench", "--tune", "--no-quack", "--shapes", shapes, "--json", path
    ).returncode
    (row,) = json.loads(path.read_text())["rows"]
    assert row["ratio"] == {"gemm": 1.2, "tuned": 1.5} and row["plan"]["config"] == untuned.config
    assert row["tuned_plan"]["config"] == explain(*operands()).config != untuned.config
    assert kernels[:2] == [Variant.of(untuned), Variant.of(explain(*operands()))]


# On a GPU


@pytest.fixture
def two_contenders(monkeypatch, timings):
    """Each further one would be a kernel to compile."""
    monkeypatch.setattr(tuning, "CONTENDERS", 2)
    monkeypatch.setattr(tuning, "_HOPELESS", 1e9)
    monkeypatch.setattr(workers, "store_all", lambda variants: [])


@pytest.mark.gpu
def test_a_real_race_disturbs_nothing_and_its_winner_can_be_captured(two_contenders, timings):
    (a, b), stream = on_gpu.operands(100, 256, 512), torch.cuda.Stream()
    expected, state = exact(a, b), torch.cuda.get_rng_state()
    torch.cuda.synchronize()
    with tune(), gemmladder.enable(), torch.cuda.stream(stream):
        graph, captured = on_gpu.capture(lambda: a @ b)
        assert not timings.exists()
        with torch.inference_mode():
            assert torch.equal(a @ b, expected)
        assert torch.cuda.current_stream() == stream and len(entries(timings)) == 1
    assert torch.equal(torch.cuda.get_rng_state(), state)
    later, tuned_result = on_gpu.capture(lambda: gemm(a, b))
    graph.replay()
    later.replay()
    assert torch.equal(captured, expected) and torch.equal(tuned_result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS)
@torch.no_grad()
def test_every_product_is_tuned_on_the_gpu(two_contenders, timings, name):
    if not trial.current_gpu().is_hopper:
        pytest.skip("only Hopper has choices for every product")
    call = other_products("cuda")[name]
    untuned = call()
    with tune():
        torch.testing.assert_close(call(), untuned)
    assert entries(timings)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATORS)
def test_torchs_real_kernels_can_be_raced(two_contenders, capsys, name):
    if not trial.current_gpu().is_hopper:
        pytest.skip("elsewhere enable() leaves these to torch")
    call = torchs_calls("cuda")[name]
    expected = call()
    with tune(), gemmladder.enable():
        assert torch.equal(call(), expected)
    assert ", torch " in (printed := capsys.readouterr().err) and "torch inf" not in printed


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_training_step_is_tuned_in_both_passes(two_contenders, timings, mode):
    x, w = (integers(rows, 512).requires_grad_() for rows in (104, 256))
    expected = torch.autograd.grad(functional.linear(x, w), (x, w), grad := integers(104, 256))
    step = torch.compile(gemmladder.linear, mode=mode) if mode else gemmladder.linear
    with tune():
        for _ in range(3):  # CUDA graph trees warm up, record, and replay
            found = torch.autograd.grad(step(x, w), (x, w), grad)
            assert all(map(torch.equal, found, expected))
            del found
    assert len(entries(timings)) == 3
