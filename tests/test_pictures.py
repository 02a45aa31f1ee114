"""`gemmladder show`: its facts against the hardware's and the compiler's, and its files."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from gemmladder import catalog, pictures
from gemmladder.pictures import banks, gallery, layouts, smem, svg, threads
from gemmladder.pictures.accesses import Kind
from gemmladder.pictures.canvas import WIDTH
from gemmladder.pictures.timeline import Work, play
from gemmladder.pictures.trace import trace

REDRAW = "run python -m gemmladder.pictures"


def traced(lesson, **constants):
    return trace(catalog.source(lesson).with_constants(constants))


def owners(lesson, kind, tensor):
    [access] = [a for a in lesson.accesses if (a.kind, a.tensor) == (kind, tensor)]
    return threads.owners(access, lesson.shape(tensor))


def words(text):
    return [element.text for element in ElementTree.fromstring(text).findall(".//{*}text")]


def edited(lesson, old, new, folder):
    source = catalog.source(lesson)
    assert old in source.text
    (folder / source.path.name).write_text(source.text.replace(old, new))
    return folder / source.path.name


@pytest.mark.parametrize("lesson", catalog.NAMES)
def test_a_lesson_gets_its_pictures_and_the_committed_ones_are_current(lesson):
    source, number = catalog.source(lesson), int(lesson[:2])
    drawn = gallery.pictures(source)
    expected = {
        "threads.svg": True,
        "banks.svg": number >= 2,
        "smem.svg": number >= 2,
        "pipeline.svg": number == 4 or number >= 9,
        "order.svg": number == 13,
    }
    assert {name: name in drawn for name in expected} == expected
    for canvas in drawn.values():
        assert all(box.x >= 0 and box.x + box.width <= WIDTH for box in canvas.boxes)

    page = source.path.with_name("README.md").read_text()
    for path in source.path.parent.glob("*.svg"):
        text, canvas = path.read_text(), drawn[path.name]
        assert f"]({path.name})" in page, f"no page links {path.name}"
        assert words(text) == [word.text for word in canvas.words], REDRAW
        assert f"<!-- facts {canvas.facts} -->" in text, REDRAW
        assert len(text) < 40_000

    # The map of shared memory ends where the compiler's does.
    facts = trace(source)
    assert max((span.stop for span in facts.allocations), default=0) == facts.smem_bytes
    assert all(region.end <= facts.smem_bytes for region in facts.regions.values())


def test_layouts_nest_and_swizzle_as_in_cute():
    assert layouts.offsets("((2,2),8):((1,16),2)")[2, 3] == 22
    row_1 = np.array([128, 144])  # in bytes; the two forms of the 128-byte swizzle agree
    assert layouts.swizzled("S<3,3,3> o 0 o (8,64):(64,1)", row_1, 2).tolist() == [144, 128]
    assert layouts.swizzled('S<3,4,3>, "(8,64):(64,1)"', row_1, 2).tolist() == [144, 128]


@pytest.mark.parametrize("lesson", ["01", "02"])
def test_hand_written_indices_are_followed(lesson):
    table = owners(traced(lesson, TILE_M=8, TILE_N=32), Kind.RESULT, "D")
    assert np.array_equal(table, np.arange(256).reshape(8, 32))


def test_the_pictures_follow_an_edit(tmp_path):
    path = edited(
        "02", "thread // TILE_N, thread % TILE_N", "thread % TILE_M, thread // TILE_M", tmp_path
    )
    table = owners(trace(catalog.source_at(path)), Kind.RESULT, "D")
    assert np.array_equal(table, np.arange(table.size).reshape(table.shape, order="F"))


@pytest.mark.parametrize(
    ("lesson", "kind", "tensor"),
    [
        ("05", Kind.RESULT, "D"),
        ("05", Kind.READ, "sA"),
        ("07", Kind.RECEIVE, "sA"),
        ("11", Kind.RESULT, "D"),
    ],
)
def test_fragments_are_those_of_the_ptx_manual(lesson, kind, tensor):
    row, column = np.indices((16, 8))
    assert np.array_equal(owners(traced(lesson), kind, tensor)[:16, :8], row % 8 * 4 + column // 2)


def test_swapped_operands_transpose_the_result():
    swapped, plain = (owners(traced(lesson), Kind.RESULT, "D") for lesson in ("14", "11"))
    assert np.array_equal(swapped[:16, :64], plain[:64, :16].T)


@pytest.mark.parametrize(
    ("lesson", "constants", "plain", "real"),
    [
        ("02", {}, 16, 1),
        ("05", {}, 8, 8),
        ("06", {}, 8, 1),
        ("06", {"SWIZZLE": False}, 8, 8),
        ("07", {"TILE_K": 32}, 4, 1),
        ("10", {}, 8, 1),
    ],
)
def test_bank_conflicts_are_counted(lesson, constants, plain, real):
    probe = banks.worst_probe(traced(lesson, **constants))
    assert probe.passes(banks.plain_addresses(probe.region)) == plain
    assert probe.passes(probe.region.addresses) == real


@pytest.mark.parametrize(("lesson", "aliased"), [("09", True), ("11", True), ("13", False)])
def test_the_map_shows_what_the_epilogue_overwrites(lesson, aliased):
    facts = trace(catalog.source(lesson), addend="full")
    later = [[region.name for region in layer] for layer in smem.layers(facts)[1:]]
    assert later == ([["sC"], ["sD"]] if aliased else [["sC", "sD"]])
    assert facts.regions["sD"].overlaps(facts.regions["sA"]) == aliased


def test_roles_are_read_from_the_branches():
    assert not traced("10").roles.specialized
    hopper, blackwell = traced("11").roles, traced("12").roles
    assert (hopper.loaders, hopper.teams) == ((8,), (tuple(range(8)),))
    assert (blackwell.loaders, blackwell.teams) == ((5,), ((4,),))
    assert blackwell.finishers == (0, 1, 2, 3)
    assert traced("14").roles.exchanges_sums and not hopper.exchanges_sums


@pytest.mark.parametrize(
    ("constants", "teams", "defers"),
    [
        ({"PING_PONG": False, "DEFER_STORES": True}, 1, True),
        ({"PING_PONG": False, "DEFER_STORES": False}, 1, False),
        ({"PING_PONG": True, "TILE_N": 128}, 2, False),
    ],
)
def test_the_persistent_timeline_follows_its_switches(constants, teams, defers):
    timeline = play(traced("13", **constants).roles, stages=4, split=1)
    assert sum(lane.startswith("consumer") for lane in timeline.lanes) == teams
    assert any(step.work is Work.STORE for step in timeline.steps) == defers


@pytest.mark.parametrize("stages", [2, 3, 8])
@pytest.mark.parametrize("lesson", ["04", "09", "11", "13"])
def test_no_timeline_multiplies_a_k_tile_before_its_stage_holds_it(lesson, stages):
    steps = play(traced(lesson).roles, stages, split=1).steps
    in_stages = [step for step in steps if step.lane.startswith("stage")]
    for step in steps:
        if step.work is Work.MULTIPLY and step not in in_stages:
            filled, held = (other for other in in_stages if other.label == step.label)
            assert filled.lane == held.lane and filled.end <= step.start
            assert held.start == pytest.approx(step.start)


def test_a_file_is_the_same_every_time_and_keeps_its_text():
    canvas = gallery.pictures(catalog.source("06"))["banks.svg"]
    text = svg.render(canvas)
    assert text == svg.render(canvas)
    assert words(text) == [word.text for word in canvas.words]


def test_show_writes_its_files_and_follows_set(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("show", "09", "--set", "STAGES=3").returncode == 0
    lanes = words((tmp_path / "pictures/09-pipelining/pipeline.svg").read_text())
    assert [lane for lane in lanes if re.fullmatch(r"stage \d", lane)][-1] == "stage 2"
    assert "threads.svg" in command("show", "01", "--out", "here").stdout
    assert [path.name for path in (tmp_path / "here").iterdir()] == ["threads.svg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["99"], "there is no lesson"),
        (["09", "--set", "STAGES=1"], "STAGES must be at least 2"),
        (["09", "--set", "STAGES=20"], "bytes of shared memory"),
        (["01", "--out", "taken"], "cannot write pictures to taken"),
    ],
)
def test_show_refuses_in_one_line(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").write_text("mine")
    result = command("show", *arguments)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_show_names_the_extra_if_matplotlib_is_missing(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, svg.__name__)
    monkeypatch.delattr(pictures, "svg")
    result = command("show", "01", "--out", tmp_path)
    assert result.returncode == 2 and "gemmladder[pictures]" in result.stderr
