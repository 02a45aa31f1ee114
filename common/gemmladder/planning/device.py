"""The facts about a GPU that planning and compiling need."""

import functools
from dataclasses import dataclass, field, replace
from math import ceil

from gemmladder.errors import ArgumentError
from gemmladder.loader import import_dsl


@dataclass(frozen=True)
class Device:
    arch: str  # as the compiler names it: "sm_80", "sm_90a"
    sms: int
    bytes_per_us: float  # peak memory bandwidth
    # How many clusters of 1, 2, 3 and so on blocks get an SM for each block. A cluster must lie
    # within one group of SMs, and the groups differ from chip to chip.
    clusters: tuple[int, ...] = ()
    name: str = field(default="", compare=False)  # no plan depends on it, but timings do

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def launch_constants(self) -> dict[str, bool]:
        """For a kernel that runs on any GPU: from sm_90 on, it can start before the last ends."""
        return {"DEPENDENT_LAUNCH": self.arch.endswith("a")}

    def resident_clusters(self, size: int) -> int:
        """0 for a cluster that is too large for this GPU, or for its partition of one."""
        return (
            self.sms if size == 1 else self.clusters[size - 1] if size <= len(self.clusters) else 0
        )

    def without(self, sms: int) -> "Device":
        """What is left while other work, such as a collective, holds this many SMs."""
        if sms <= 0:
            return self
        sizes = enumerate(self.clusters, start=1)
        clusters = tuple(max(count - ceil(sms / size), 0) for size, count in sizes)
        return replace(self, sms=max(self.sms - sms, 1), clusters=clusters)


H100 = Device("sm_90a", sms=132, bytes_per_us=3.352e6, clusters=(132, 66, 39, 30, 22, 17, 15, 15))


@functools.cache
def known_archs() -> dict[str, str]:
    """Every GPU that the DSL compiles for, oldest first, and its name there: "sm_90": "sm_90a"."""
    import_dsl()
    from cutlass import Arch

    wanted = (arch for arch in sorted(Arch) if arch.suffix == ("a" if arch.major >= 9 else ""))
    return {arch.name.removesuffix("a"): arch.name for arch in wanted}


def arch_name(text: str) -> str:
    """The compiler's name for "sm_90", "sm_90a" or "90"."""
    gpu = f"sm_{text.removeprefix('sm_').removesuffix('a')}"
    if gpu not in known_archs():
        known = ", ".join(known_archs())
        raise ArgumentError(f"{text!r} is not an architecture that gemmladder knows: {known}")
    return known_archs()[gpu]


def shared_memory_limit(arch: str) -> int:
    """The bytes of shared memory that one block may have."""
    import_dsl()
    from cutlass.memory import get_smem_capacity_in_bytes

    return int(get_smem_capacity_in_bytes(arch.removesuffix("a")))
