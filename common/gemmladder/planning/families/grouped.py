"""Lesson 19. Only the GPU knows the groups, so the choice goes by their mean size."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.errors import DeviceError
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem

PRODUCT = "grouped"
LESSON = "19-grouped"
TILES: tuple[Constants, ...] = ({}, {"GATED": True}, {"ALONG_K": True})


def form_of(problem: Problem) -> Constants:
    """The constants without which the lesson cannot compute `problem` at all."""
    if "k_ends" in problem.operands:
        return {"ALONG_K": True}
    return {"GATED": True} if problem.formula.activation else {}


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    """No other kernel could take its place, so it refuses a GPU here."""
    if device.arch != "sm_90a":
        raise DeviceError(
            f"grouped_gemm needs a Hopper GPU (sm_90), and this one is "
            f"{device.arch.removesuffix('a')}: use torch.nn.functional.grouped_mm"
        )
    return True


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    cluster = 2 if device.resident_clusters(2) else 1
    settings = {"CLUSTER": cluster, "SMS": cluster * device.resident_clusters(cluster)}
    yield Choice(LESSON, form_of(problem), settings, batch_invariant=True)
