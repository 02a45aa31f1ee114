"""Which warps of a traced kernel load, multiply and finish, and how their work overlaps."""

from dataclasses import dataclass

from gemmladder.pictures import layouts
from gemmladder.pictures.accesses import instruction
from gemmladder.pictures.recording import Recording

Warps = tuple[int, ...]


@dataclass(frozen=True)
class Roles:
    load: str  # the instruction that fills a stage; "" for loads into registers
    mma: str  # and the one that multiplies; "" for FFMA
    loaders: Warps
    teams: tuple[Warps, ...]  # the warps that multiply; those of a team share a tile
    finishers: Warps  # the warps that run the epilogue
    persistent: bool  # a block computes tile after tile
    defers_stores: bool  # a result leaves during the next tile's main loop
    exchanges_sums: bool  # the blocks of a cluster send each other partial sums

    @property
    def specialized(self) -> bool:
        """Whether loading has warps of its own."""
        return not set(self.loaders) & set(self.teams[0])


def roles(recording: Recording) -> Roles | None:
    """None for a kernel that uses neither `cute.copy` nor `cute.gemm`."""
    program = recording.program
    copies, gemms = program.find("cute.copy"), program.find("cute.gemm")
    if not copies or not gemms:
        return None
    multipliers = program.warps_running(gemms[0])
    persistent = sum(outer.name == "scf.for" for outer, _ in gemms[0].inside) > 1
    team = len(multipliers)
    if persistent:
        tiled_mma = recording.tiled[program.find("cute.tiled.mma.partition")[0]]
        team = len(layouts.offsets(tiled_mma["layout_c_tv_tiled"])) // 32
    stores = program.find("cute.copy", "atom.tma_store")
    return Roles(
        load=instruction(copies[0]),
        mma=instruction(gemms[0]),
        loaders=program.warps_running(copies[0]),
        teams=tuple(multipliers[i : i + team] for i in range(0, len(multipliers), team)),
        finishers=program.warps_running(program.find("arith.mulf")[-1]),  # alpha * acc
        persistent=persistent,
        defers_stores=any(
            program.body.index(op) < program.body.index(gemms[-1]) for op in stores[:1]
        ),
        exchanges_sums=any(
            "st.async" in op.text or "store.async" in op.name for op in program.body
        ),
    )


def named(warps: Warps) -> str:
    return f"warp {warps[0]}" if len(warps) == 1 else f"warps {warps[0]}-{warps[-1]}"
