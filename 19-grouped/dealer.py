"""The scheduler of lesson 19: a warp that reads the offsets, and tells the others what to do.

The tiles of all the groups are numbered in one run, and worker `w` of `W` takes the positions w,
w + W, w + 2W and so on, as in lesson 13. To find the group that a position lies in, the dealer
takes 32 groups at a time, one in each lane, and adds up their counts of tiles across the warp:

    offsets           300  300  340  900
    rows              300    0   40  560
    tiles, 3 columns    6    0    3    9
    running sum         6    6    9   18      position 7 is the third group's tile number 1

It posts each job in a small ring in shared memory, several tiles ahead of the warps that read it.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from gemmladder.blocks.ring import Ring, advance, init_stages, producer_start
from gemmladder.kernels.groups import Tiling, count_stacks, tile_of

WARP, LETTERS = 32, 4  # lanes, and the jobs that the mailbox holds
WIDEST_BOX = 256  # no k-tile is deeper


class Job(NamedTuple):
    """A cluster's tile, and the part of K that it sums."""

    group: Int32
    column: Int32
    first_x: Int32
    rows: Int32  # 0 says that there are no more jobs
    first_k: Int32
    depth: Int32
    stacks: Int32  # the rows of tiles in its group, which all load the same W


class Groups(NamedTuple):
    """What the whole grid has to do."""

    mOffsets: cute.Tensor  # where each group ends
    tiling: Tiling
    rows: Int32  # of X
    depth: Int32  # K


class Mailbox(NamedTuple):
    letters: cute.Tensor  # (a job's fields, LETTERS)
    full: cute.Pointer  # a barrier for each letter: the dealer has written it
    empty: cute.Pointer  # a barrier for each letter: every warp has read it


def allocate_mailbox() -> Mailbox:
    allocator = cutlass.memory.SmemAllocator()
    letters = allocator.allocate_tensor(Int32, cute.make_layout((8, LETTERS)), 16)
    barriers = allocator.allocate_array(Int64, 2 * LETTERS)
    return Mailbox(letters, barriers, barriers + LETTERS)


def init_mailbox(mailbox: Mailbox, warps: int) -> None:
    """One lane writes a letter, and every lane of `warps` reads it."""
    init_stages(mailbox.full, mailbox.empty, LETTERS, 1, WARP * warps)


def post(mailbox: Mailbox, ring: Ring, job: Job) -> None:
    cute.arch.mbarrier_wait(mailbox.empty + ring.stage, ring.phase)
    for i, field in enumerate(job):
        mailbox.letters[i, ring.stage] = Int32(field)
    cute.arch.mbarrier_arrive(mailbox.full + ring.stage)


def collect(mailbox: Mailbox, ring: Ring) -> tuple[Job, Ring]:
    """The next job. The compiler must be told that all the lanes have read the same one."""
    cute.arch.mbarrier_wait(mailbox.full + ring.stage, ring.phase)
    fields = [mailbox.letters[i, ring.stage] for i in range(len(Job._fields))]
    cute.arch.mbarrier_arrive(mailbox.empty + ring.stage)
    return Job(*map(cute.arch.make_warp_uniform, fields)), advance(ring, LETTERS)


def end_of(groups: Groups, group: Int32, total: Int32) -> Int32:
    """A group's offset, kept in range. After the last group comes one of the rows left over."""
    count = cute.size(groups.mOffsets)
    offset = groups.mOffsets[cutlass.max(cutlass.min(group, count - 1), 0)]
    offset = cutlass.max(cutlass.min(offset, total), 0) * Int32(group >= 0)
    return Int32(cutlass.select_(group < count, offset, total))


@cute.jit
def largest_group(groups: Groups) -> Int32:
    """No group has more rows than this, nor are more left over. A whole warp calls it."""
    largest, count = Int32(1), cute.size(groups.mOffsets)
    for first in cutlass.range(0, count + 1, 4 * WARP, unroll=1):
        for i in cutlass.range_constexpr(4):  # these loads are in flight together
            group = first + i * WARP + cute.arch.lane_idx()
            rows = end_of(groups, group, groups.rows) - end_of(groups, group - 1, groups.rows)
            largest = cutlass.max(largest, rows)
    return cute.arch.warp_redux_sync(largest, "max")


def scan(combine: Callable[[Int32, Int32], Int32], value: Int32) -> Int32:
    """This lane's value, combined with those of all the lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        both = combine(value, cute.arch.shuffle_sync_up(value, distance))
        value = Int32(cutlass.select_(cute.arch.lane_idx() >= distance, both, value))
    return value


@cute.jit
def deal(groups: Groups, mailbox: Mailbox, along_k: cutlass.Constexpr[bool]) -> None:
    """Post this cluster's jobs, and then one that says to stop. One warp runs this."""
    position, workers = cute.arch.block_idx()[2], cute.arch.grid_dim()[2]
    lane, count, tiling = cute.arch.lane_idx(), cute.size(groups.mOffsets), groups.tiling
    total = groups.depth if along_k else groups.rows
    ring, reached = producer_start(), Int32(0)  # where the groups so far have ended

    for first in cutlass.range(0, count + (not along_k), WARP, unroll=1):
        group = first + lane
        end = scan(cutlass.max, cutlass.max(end_of(groups, group, total), reached))  # never falls
        begin = Int32(cutlass.select_(lane == 0, reached, cute.arch.shuffle_sync_up(end, 1)))
        if cutlass.const_expr(along_k):
            first_x, rows, first_k, depth = 0, groups.rows * (group < count), begin, end - begin
        else:
            first_x, rows, first_k, depth = begin, end - begin, 0, groups.depth
            if group >= count:  # the rows left over get one k-tile, which TMA fills with zeros
                first_k, depth = -WIDEST_BOX, 1
        stacks = count_stacks(tiling, rows)
        tiles = stacks * tiling.columns
        after = scan(operator.add, tiles)  # the position of the next group's first tile

        all_tiles = cute.arch.shuffle_sync(after, WARP - 1)
        while position < all_tiles:
            if after - tiles <= position and position < after:  # true in exactly one lane
                row, height, column = tile_of(tiling, rows, position - (after - tiles))
                job = Job(group, column, first_x + row, height, first_k, depth, stacks)
                post(mailbox, ring, job)
            cute.arch.sync_warp()
            position, ring = position + workers, advance(ring, LETTERS)
        position, reached = position - all_tiles, cute.arch.shuffle_sync(end, WARP - 1)
    if lane == 0:
        post(mailbox, ring, Job(*[0] * len(Job._fields)))
