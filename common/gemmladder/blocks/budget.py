"""How each production kernel divides its shared memory.

This is plain arithmetic with no DSL in it, so that a kernel and the planner's estimate of that
kernel call the same function.
"""

from typing import NamedTuple

BLOCK_BYTES = 226 * 1024  # of a Hopper block's 227 KB; the rest is for the barriers
HALF_BYTES = 2  # of an element of fp16 or bf16
LINE, LINE_BYTES = 64, 128  # the width of the widest swizzle, in 16-bit elements and in bytes
UNIT = 16  # rows. Lesson 15 has a main loop for each multiple of this
SLOT_BYTES = 8 * 1024  # what a warpgroup of lesson 15 writes at a time
STAGED_BYTES = 8  # lesson 13 has slots for inputs of the epilogue whose elements add up to this


class Buffers(NamedTuple):
    """Lesson 13's shared memory."""

    stages: int
    piece_n: int  # a piece is 16 rows by this many columns
    out_slots: int  # pieces of D that each warp has room for


def stage_bytes(tile_m: int, tile_n: int, tile_k: int, input_bytes: int) -> int:
    """One k-tile of A and one of B."""
    return input_bytes * (tile_m + tile_n) * tile_k


def persistent_buffers(
    tile: tuple[int, int, int], c_bytes: int, d_bytes: int,
    warps: int, addend_slots: int, max_stages: int, input_bytes: int,
) -> Buffers:  # fmt: skip
    """Give the epilogue its minimum, the stages all they can use, and D's slots the rest.

    The three `_bytes` are the sizes of an element; C's is 0 unless it is staged.
    """
    piece_n = 64 if tile[1] % 64 == 0 and 64 * max(c_bytes, d_bytes) <= LINE_BYTES else 32
    c_slot, d_slot = (warps * 16 * piece_n * size for size in (c_bytes, d_bytes))
    room, stage = BLOCK_BYTES - addend_slots * c_slot, stage_bytes(*tile, input_bytes)
    stages = min((room - 2 * d_slot) // stage, max_stages)
    return Buffers(stages, piece_n, (room - stages * stage) // d_slot)


def balanced_room(tile_n: int) -> int:
    """The bytes that lesson 15 has for its stages: each warpgroup keeps two slots."""
    return BLOCK_BYTES - tile_n // 64 * 2 * SLOT_BYTES


def gated_stages(tile: tuple[int, int, int], piece_n: int, results: int, element_bytes: int) -> int:
    """The stages that fit in lesson 17, which has two weights, and a slot for each result."""
    tile_m, tile_n, tile_k = tile
    slots = element_bytes * tile_m * piece_n * results
    return (BLOCK_BYTES - slots) // stage_bytes(tile_m, 2 * tile_n, tile_k, element_bytes)
