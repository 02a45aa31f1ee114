"""Dynamic scheduling: the cluster that is ready first gets the next tile.

Tiles of uneven groups take uneven times. If the clusters take the positions in turn, they drift
apart. Those that share an operand then no longer meet in L2, and at the end most of them wait for
the unluckiest. So a cluster draws each position from a counter in global memory, as customers draw
tickets at a shop. Which cluster computes a tile makes no difference to its bits.

The blocks of a cluster need the same ticket. The first draws it, once the others have asked.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from gemmladder.blocks.cluster import wait_for_cluster
from gemmladder.blocks.launch import let_next_kernel_start, wait_for_previous_kernel


class Desk(NamedTuple):
    """Where the blocks of a cluster meet, in each one's shared memory."""

    ticket: cute.Tensor
    barrier: cute.Pointer  # in the first block: the others have asked. In those: it has answered


def allocate_desk() -> Desk:
    allocator = cutlass.memory.SmemAllocator()
    return Desk(
        allocator.allocate_tensor(Int32, cute.make_layout(1)), allocator.allocate_array(Int64, 1)
    )


def init_desk(desk: Desk) -> None:
    others = (cute.arch.cluster_size() - 1) * Int32(cute.arch.block_idx_in_cluster() == 0)
    cute.arch.mbarrier_init(desk.barrier, cutlass.max(others, 1))


@cute.jit
def draw(mCounter: cute.Tensor, desk: Desk, phase: Int32) -> Int32:
    """The cluster's next ticket. One warp of each block calls this, as often as the others."""
    lane, blocks, ticket = cute.arch.lane_idx(), cute.arch.cluster_size(), Int32(0)
    if lane == 0 and cute.arch.block_idx_in_cluster() == 0:
        if blocks > 1:
            cute.arch.mbarrier_wait(desk.barrier, phase)
        ticket = cute.arch.atomic_add(mCounter.iterator, Int32(1), sem="relaxed", scope="gpu")
        for rank in cutlass.range(1, blocks, unroll=1):
            cute.arch.store_async_dsmem(desk.ticket.iterator, ticket, desk.barrier, rank)
    elif lane == 0:
        cute.arch.mbarrier_arrive_and_expect_tx(desk.barrier, 4)
        cute.arch.mbarrier_arrive(desk.barrier, peer_cta_rank_in_cluster=0)
        wait_for_cluster(desk.barrier, phase)
        ticket = desk.ticket[0]
    return cute.arch.shuffle_sync(ticket, 0)


@cute.kernel
def reset_kernel(
    mCounter: cute.Tensor, first: Int32, dependent_launch: cutlass.Constexpr[bool]
) -> None:
    let_next_kernel_start(dependent_launch)
    wait_for_previous_kernel(dependent_launch)  # which may still be using this memory
    mCounter[0] = first


def reset(mCounter: cute.Tensor, first: Int32, stream: CUstream, dependent_launch: bool) -> None:
    """Each launch has a counter of its own, so that streams and graphs never share one."""
    reset_kernel(mCounter, first, dependent_launch).launch(
        grid=[1], block=[1], preferred_smem_carveout=100, use_pdl=dependent_launch, stream=stream
    )
