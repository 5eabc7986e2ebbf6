"""The host side of back_to_back.cuh."""

from convsmith.kernels.codegen.source import Constants
from convsmith.spec.sizes import round_up

WARPGROUP_ROWS, MAX_N = 64, 256
STAGE_BARRIER_BYTES = 16  # a pipeline stage has two mbarriers
_SWIZZLE_PERIOD_BYTES = 1024
# By the consumers of a block that has an SM to itself: the registers of a producer's thread, and of a consumer's.
REGISTERS_AFTER_EXCHANGE = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


def room_for(stages: int, rows: int, columns: int, row_bytes: int, size: int = 2) -> int:
    """The bytes of a pipeline of BoxedStages, after which another may begin."""
    return round_up(stages * rows * round_up(size * columns, row_bytes), _SWIZZLE_PERIOD_BYTES)


def constants(warpgroups: int, pingpong: bool, exchanged_registers: tuple[int, int]) -> Constants:
    return {
        "WARPGROUPS": warpgroups,
        "PINGPONG": pingpong,
        "PRODUCER_REGISTERS": exchanged_registers[0],
        "CONSUMER_REGISTERS": exchanged_registers[1],
    }
