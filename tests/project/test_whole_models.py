"""examples/models.py, from its command line to the published table, on the emulated GPU."""

import collections
import importlib
import itertools
import sys
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest
import stand_ins
import tooling
import torch
from publishing import whole_models
from publishing.results import Results

import gemmladder
from gemmladder.course.bench import machine

pytestmark = pytest.mark.filterwarnings("ignore:gemmladder.convert")


@pytest.fixture
def models(monkeypatch, tmp_path):
    """A call takes 30 us with torch's kernels, and 20 with ours."""
    monkeypatch.syspath_prepend(tooling.ROOT / "examples")
    for name in ("PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_COMPILE_THREADS"):
        monkeypatch.setenv(name, "1")  # as the import would, but for this test alone
    models, launched = (
        importlib.import_module("models"),
        stand_ins.emulate_cuda_operators(monkeypatch),
    )

    def burst(work, calls):
        launched.clear()
        work()
        return 20.0 if launched else 30.0

    threads = SimpleNamespace(get_context=lambda method: SimpleNamespace(Pool=ThreadPool))
    stand_in = {"DEVICE": "cpu", "burst": burst, "multiprocessing": threads, "warm_up": dict}
    for name, value in stand_in.items():
        monkeypatch.setattr(models, name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    monkeypatch.setattr(machine, "describe", lambda: {"gpu": "a fake GPU"})
    options = "--jobs", "small", "--rounds", "1", "--json", str(tmp_path / "models.json")
    monkeypatch.setattr(sys, "argv", ["models.py", *options])
    return models


def last_line(folder):
    return whole_models.against(Results(folder), "torch", "enable", "convert").splitlines()[-1]


def test_each_route_runs_our_kernels_and_is_published(models, tmp_path):
    with pytest.raises(SystemExit) as stop:
        models.main()
    assert stop.value.code is None
    assert last_line(tmp_path).endswith("rows |  |  |  | 30.00 | 1.500 | 1.500 |")


def test_a_wrong_result_fails_the_run_and_has_no_figure(models, monkeypatch, tmp_path):
    def spoil(model):
        model[3].weight.data[0] += 1
        return gemmladder.convert(model)

    monkeypatch.setitem(models.ROUTES, "convert", models.Route(spoil))
    with pytest.raises(SystemExit, match="small, eager, convert: a result is further off"):
        models.main()
    assert last_line(tmp_path).endswith("| 30.00 | 1.500 |  |")


@pytest.mark.parametrize("count", [2, 3, 6, 14])
def test_no_entrant_gains_from_the_order(models, count):
    order = models.turns(list(range(count)), 12)
    rounds = [order[first : first + count] for first in range(0, len(order), count)]
    assert len(rounds) >= 12 and all(sorted(it) == list(range(count)) for it in rounds)
    pairs = collections.Counter(pair for it in rounds for pair in itertools.pairwise(it))
    assert len(pairs) == count * (count - 1) and len(set(pairs.values())) == 1
