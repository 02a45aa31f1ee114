"""The scheduler of lesson 19: a warp that reads the offsets, and tells the others what to do.

The tiles of all the groups are numbered in one run of positions. To find the group that a position
lies in, this warp takes 32 groups at a time, one in each lane, and adds up their counts of tiles
across the warp:

    offsets           300  300  340  900
    rows              300    0   40  560
    tiles, 3 columns    6    0    3    9
    running sum         6    6    9   18      position 7 is the third group's tile number 1

A cluster's positions only ever rise, so its warp passes over the groups once. It puts each job in a
queue, a small ring in shared memory, ahead of the warps that read it.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from gemmladder.blocks.hopper import Ring, advance, init_stages, producer_start

import counter
from groups import Tiling, count_tile_rows, tile_of

WARP = 32
QUEUE_LENGTH = 2
DEEPEST = 256  # no k-tile is deeper


class Job(NamedTuple):
    """A cluster's tile, and the part of K that it sums."""

    group: Int32
    column: Int32
    first_x: Int32
    rows: Int32  # 0 says that there are no more jobs
    first_k: Int32
    depth: Int32
    tile_rows: Int32  # of its group, which all load the same W

    @property
    def has_group(self) -> cutlass.Boolean:
        """Or else these are rows that were left over, whose result is zeros."""
        return self.first_k >= 0

    def k_tiles(self, tile_k: int) -> Int32:
        """For a kernel that writes those zeros without a main loop."""
        return cute.ceil_div(self.depth, tile_k) * Int32(self.has_group)


class Groups(NamedTuple):
    """What the whole grid has to do."""

    mOffsets: cute.Tensor  # where each group ends
    tiling: Tiling
    rows: Int32  # of X
    depth: Int32  # K
    mCounter: cute.Tensor  # the next position that no cluster has taken
    dynamic: Int32  # whether that is used. If not, the clusters take the positions in turn


class Queue(NamedTuple):
    slots: cute.Tensor  # (a job's fields, QUEUE_LENGTH)
    full: cute.Pointer  # a barrier for each slot: the scheduler has written it
    empty: cute.Pointer  # a barrier for each slot: every warp has read it
    broadcast: counter.Broadcast


def allocate_queue() -> Queue:
    allocator = cutlass.memory.SmemAllocator()
    slots = allocator.allocate_tensor(Int32, cute.make_layout((8, QUEUE_LENGTH)), 16)
    barriers = allocator.allocate_array(Int64, 2 * QUEUE_LENGTH)
    return Queue(slots, barriers, barriers + QUEUE_LENGTH, counter.allocate_broadcast())


def init_queue(queue: Queue, warps: int) -> None:
    """One lane writes a job, and every lane of `warps` reads it."""
    init_stages(queue.full, queue.empty, QUEUE_LENGTH, 1, WARP * warps)
    counter.init_broadcast(queue.broadcast)


def push(queue: Queue, ring: Ring, job: Job) -> None:
    for i, field in enumerate(job):
        queue.slots[i, ring.stage] = Int32(field)
    cute.arch.mbarrier_arrive(queue.full + ring.stage)


def pop(queue: Queue, ring: Ring) -> tuple[Job, Ring]:
    """The next job. The compiler must be told that all the lanes have read the same one."""
    cute.arch.mbarrier_wait(queue.full + ring.stage, ring.phase)
    fields = [queue.slots[i, ring.stage] for i in range(len(Job._fields))]
    cute.arch.mbarrier_arrive(queue.empty + ring.stage)
    return Job(*map(cute.arch.make_warp_uniform, fields)), advance(ring, QUEUE_LENGTH)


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
def whole_group(
    groups: Groups, group: Int32, begin: Int32, end: Int32, along_k: cutlass.Constexpr[bool]
) -> Job:
    """All the rows and all of K that belong to a group."""
    exists, first_x, first_k = group < cute.size(groups.mOffsets), Int32(0), Int32(0)
    if cutlass.const_expr(along_k):
        rows, first_k, depth = groups.rows * exists, begin, end - begin
    else:
        first_x, rows, depth = begin, end - begin, groups.depth
        if not exists:  # the rows left over get one k-tile from before K, where TMA gives zeros
            first_k, depth = Int32(-DEEPEST), Int32(1)
    return Job(group, Int32(0), first_x, rows, first_k, depth, count_tile_rows(groups.tiling, rows))


@cute.jit
def schedule(groups: Groups, queue: Queue, along_k: cutlass.Constexpr[bool]) -> None:
    """Queue this cluster's jobs, and then one that says to stop. One warp runs this."""
    position, workers = cute.arch.block_idx()[2], cute.arch.grid_dim()[2]
    lane, total = cute.arch.lane_idx(), groups.depth if along_k else groups.rows
    reached, passed = Int32(0), Int32(0)  # where the groups so far end, and their count of tiles
    ring, taken = producer_start(), Int32(0)

    for first in cutlass.range(0, cute.size(groups.mOffsets) + (not along_k), WARP, unroll=1):
        end = cutlass.max(end_of(groups, first + lane, total), reached)
        if cute.arch.vote_any_sync(end < cute.arch.shuffle_sync_up(end, 1)):  # out of order
            end = scan(cutlass.max, end)
        begin = Int32(cutlass.select_(lane == 0, reached, cute.arch.shuffle_sync_up(end, 1)))
        group = whole_group(groups, first + lane, begin, end, along_k)
        tiles = group.tile_rows * groups.tiling.columns
        after = passed + scan(operator.add, tiles)  # the position of the next group's first tile
        reached = cute.arch.shuffle_sync(end, WARP - 1)
        passed = cute.arch.shuffle_sync(after, WARP - 1)

        while position < passed:
            if after - tiles <= position and position < after:  # true in exactly one lane
                row, rows, column = Int32(0), group.rows, position - (after - tiles)
                if group.tile_rows > 1:  # its divisions would delay a short group's first load
                    row, rows, column = tile_of(groups.tiling, rows, column)
                job = Job(group.group, column, group.first_x + row, rows, *group[4:])
                push(queue, ring, job)
            cute.arch.sync_warp()
            ring = advance(ring, QUEUE_LENGTH)
            cute.arch.mbarrier_wait(queue.empty + ring.stage, ring.phase)
            if groups.dynamic > 0:  # only now, so that a slow cluster hoards no positions
                position = counter.next_position(groups.mCounter, queue.broadcast, taken & 1)
                taken += 1
            else:
                position += workers
    if lane == 0:
        push(queue, ring, Job(*[0] * len(Job._fields)))
