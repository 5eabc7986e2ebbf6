"""A GPU as plain data. Kernel families ask it for features; none compares version numbers."""

from dataclasses import dataclass, replace
from enum import Flag, auto

from convsmith.errors import Unsupported
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import largest

KIB = 1024
REGISTERS_PER_SCHEDULER = 16384
SCHEDULERS_PER_SM = 4
MAX_REGISTERS_PER_THREAD = 255


class Feature(Flag):
    MMA = auto()  # ldmatrix, and mma.sync m16n8k8 on float16 and m8n8k16 on 8-bit integers
    MMA_K16 = auto()  # mma.sync with a K of 32 bytes: float16, bfloat16, TF32 and 8-bit integers
    MMA_FP8 = auto()  # the same on float8, in hardware
    CP_ASYNC = auto()
    PDL = auto()  # programmatic dependent launch: a grid may start while the previous one still runs
    L2_PREFETCH = auto()  # cp.async.bulk.prefetch.L2
    TMA = auto()  # the tensor memory accelerator, with the mbarriers that count its bytes
    CLUSTERS = auto()  # thread block clusters, and their distributed shared memory
    WGMMA = auto()  # warpgroup MMA, which exists on Hopper alone and needs the "a" architecture


@dataclass(frozen=True)
class Rates:
    """Peak rates, for the cost model. Multiply-adds are per SM and clock."""

    clock_ghz: float
    memory_gb_per_s: float
    tensor_macs: int  # of float16
    float32_macs: int
    float64_macs: int

    def macs_in(self, accumulator_type: DType) -> int:
        """Without tensor cores. Every GPU multiplies 64 integers a clock."""
        return {DType.float64: self.float64_macs, DType.int32: 64}.get(accumulator_type, self.float32_macs)


@dataclass(frozen=True)
class Target:
    capability: int
    features: Feature
    shared_bytes_per_sm: int
    shared_bytes_per_block: int
    threads_per_sm: int
    blocks_per_sm: int
    # The rest differs among the GPUs of one architecture.
    model: str
    sm_count: int
    l2_bytes: int
    rates: Rates
    costs: str = "h100"  # the file in kernels/costs whose constants the cost models use
    jit_target: "Target | None" = None  # a newer GPU that runs this build, and whose SMs may hold more of its blocks

    def __hash__(self) -> int:
        return hash(self.capability + self.sm_count)  # the cost model asks very often

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    def carried_by(self, gpu: "Target") -> "Target":
        """This architecture's instructions and limits, on a newer GPU."""
        tighter = min(self, gpu, key=lambda target: target.shared_bytes_per_block)
        return replace(
            gpu,
            capability=self.capability,
            features=self.features & ~Feature.WGMMA,
            shared_bytes_per_sm=tighter.shared_bytes_per_sm,
            shared_bytes_per_block=tighter.shared_bytes_per_block,
            threads_per_sm=min(self.threads_per_sm, gpu.threads_per_sm),
            blocks_per_sm=min(self.blocks_per_sm, gpu.blocks_per_sm),
            jit_target=gpu,
        )

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def shared_bytes_for(self, blocks: int) -> int:
        """What each of `blocks` blocks on one SM may ask for."""
        reserved = self.shared_bytes_per_sm - self.shared_bytes_per_block
        return self.shared_bytes_per_sm // blocks // 128 * 128 - reserved

    def shared_bytes_to_spread(self, blocks: int, needed: int) -> int:
        """What each block of a grid should ask for, so that no SM has room for more than its share of them.

        With PDL, blocks are placed wherever the previous grid leaves room, which can give one SM twice the work
        of another.
        """
        gpu = self.jit_target or self
        too_many = largest(-(-blocks // self.sm_count)) + 1
        return max(needed, min(gpu.shared_bytes_for(too_many) + 128, self.shared_bytes_per_block))

    def registers_for(self, blocks: int, threads: int) -> int:
        """What each thread may use if `blocks` blocks of `threads` are to share one SM."""
        warps_per_scheduler = -(-blocks * threads // (32 * SCHEDULERS_PER_SM))
        return min(REGISTERS_PER_SCHEDULER // (32 * warps_per_scheduler) // 8 * 8, MAX_REGISTERS_PER_THREAD)

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks fit one SM; zero if none does."""
        warps_per_scheduler = REGISTERS_PER_SCHEDULER // (32 * max(registers, 1))
        by_registers = 32 * SCHEDULERS_PER_SM * warps_per_scheduler // threads
        blocks = min(self.blocks_per_sm, self.threads_per_sm // threads, by_registers)
        while blocks and (
            self.registers_for(blocks, threads) < registers or self.shared_bytes_for(blocks) < shared_bytes
        ):
            blocks -= 1
        return blocks


_TURING = Feature.MMA
_AMPERE = _TURING | Feature.MMA_K16 | Feature.CP_ASYNC
_ADA = _AMPERE | Feature.MMA_FP8
_BLACKWELL = _AMPERE | Feature.PDL | Feature.L2_PREFETCH | Feature.TMA | Feature.CLUSTERS
_SM_120 = _BLACKWELL | Feature.MMA_FP8
_HOPPER = _BLACKWELL | Feature.WGMMA

# One well-known GPU stands for each architecture when there is none at hand.
# fmt: off
TARGETS = {target.arch: target for target in (
    Target(75, _TURING, 64 * KIB, 64 * KIB, 1024, 16, "T4", 40, 4 << 20, Rates(1.5, 300, 512, 64, 2)),
    Target(80, _AMPERE, 164 * KIB, 163 * KIB, 2048, 32, "A100", 108, 40 << 20, Rates(1.4, 1500, 1024, 64, 32)),
    Target(86, _AMPERE, 100 * KIB, 99 * KIB, 1536, 16, "A10", 72, 6 << 20, Rates(1.7, 550, 512, 128, 2)),
    Target(89, _ADA, 100 * KIB, 99 * KIB, 1536, 24, "L40S", 142, 96 << 20, Rates(2.5, 800, 512, 128, 2)),
    Target(90, _HOPPER, 228 * KIB, 227 * KIB, 2048, 32, "H100", 132, 50 << 20, Rates(1.98, 2900, 2048, 128, 64)),
    Target(100, _BLACKWELL, 228 * KIB, 227 * KIB, 2048, 32, "B200", 148, 126 << 20, Rates(1.9, 7000, 2048, 128, 64)),
    Target(120, _SM_120, 100 * KIB, 99 * KIB, 1536, 24, "RTX 5090", 170, 96 << 20, Rates(2.4, 1600, 256, 128, 2)),
)}
# Jetson's GPUs have limits of their own, and stand for no other architecture.
_JETSONS = {target.capability: target for target in (
    Target(87, _AMPERE, 164 * KIB, 163 * KIB, 1536, 16, "AGX Orin", 16, 4 << 20, Rates(1.3, 180, 1024, 128, 2)),
    Target(110, _BLACKWELL, 228 * KIB, 227 * KIB, 1536, 24, "Thor", 20, 32 << 20, Rates(1.6, 240, 2048, 128, 2)),
)}
# fmt: on
OLDEST_CAPABILITY = min(target.capability for target in TARGETS.values())


def target_for(capability: int) -> Target:
    """The table's entry, or for an architecture that it lacks, the nearest older path that can run there."""
    if capability in _JETSONS:
        return _JETSONS[capability]
    older = [target for target in TARGETS.values() if target.capability <= capability]
    if not older:
        raise Unsupported(f"arch is 'sm_{capability}'; convsmith needs sm_{OLDEST_CAPABILITY} (Turing) or later")
    nearest = older[-1]
    if nearest.capability == capability:
        return nearest
    return replace(nearest, capability=capability, features=nearest.features & ~Feature.WGMMA)


def target_named(arch: str) -> Target:
    return target_for(int(arch.removeprefix("sm_")))
