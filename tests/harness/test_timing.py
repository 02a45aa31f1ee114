"""The order of a race favours nobody."""

import itertools
from collections import Counter

import pytest
import torch

from gemmladder.runtime import timing


@pytest.mark.parametrize("rounds", [1, 8, 24])
@pytest.mark.parametrize("names", ["A", "AB", "ABC", "ABCD", "ABCDE"])
def test_each_contender_follows_each_equally_often(names, rounds):
    order = timing.turns(names, timing.Method(rounds))
    pairs = Counter(itertools.pairwise([order[-1], *order]))
    assert set(pairs) == set(itertools.product(names, names)) and len(set(pairs.values())) == 1
    assert all(rounds <= order.count(name) < rounds + len(names) for name in names)


def test_shuffled_rounds_differ_and_each_holds_everyone():
    order = timing.turns("ABCDEFGH", timing.Method(2, shuffled=True))
    assert order[:8] != order[8:] and sorted(order[:8]) == sorted(order[8:]) == list("ABCDEFGH")


def race(monkeypatch, names, us_after):
    """A burst takes `us_after` those that ran before it."""
    ran = [None]

    class Graph:
        def __init__(self, name, sets, method, pool):
            self.name = name

        def burst(self):
            us = us_after(ran)
            ran.append(self.name)
            return lambda: us

    monkeypatch.setattr(timing, "_Graph", Graph)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    return timing.race({name: name for name in names}, [], timing.Method(6))


@pytest.mark.parametrize("names", [*itertools.permutations(["ours", "twin", "torch"])])
def test_equal_kernels_tie_though_a_burst_gains_from_following_torch(monkeypatch, names):
    us = race(monkeypatch, names, lambda ran: 94.0 if ran[-1] == "torch" else 100.0)
    assert us == dict.fromkeys(names, 100.0)


def test_nobody_keeps_the_gain_of_starting_on_a_card_that_slows_down(monkeypatch):
    races = [race(monkeypatch, "AB", len) for _ in range(100)]
    assert 30 < sum(us["A"] < us["B"] for us in races) < 70
