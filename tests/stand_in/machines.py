"""The machines that the stand-in can pose as. Each has few SMs and little L2, so that tuning is quick to emulate."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Machine:
    name: str
    capability: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    driver: int = 13000
    nvrtc: tuple = (13, 0)
    pools: bool = True
    bindings: int | None = None  # the CUDA version of cuda-bindings, if it is not the driver's
    memory_bytes: int = 1 << 30
    gpus: int = 1

    @property
    def shared_bytes_per_block(self):
        return self.shared_bytes_per_sm - KIB * (self.capability >= 80)

    @property
    def attributes(self):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self.shared_bytes_per_sm,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_bytes_per_block,
            "MAX_THREADS_PER_MULTIPROCESSOR": self.threads_per_sm,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": self.blocks_per_sm,
            "MEMORY_POOLS_SUPPORTED": int(self.pools),
            "MULTIPROCESSOR_COUNT": 4,
            "L2_CACHE_SIZE": 4 * KIB,
            "CLOCK_RATE": 1_500_000,
            "MEMORY_CLOCK_RATE": 1_000_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 256,
        }


HOPPER = Machine("Stand-in H100", 90, 228 * KIB, 2048, 32)
TURING = Machine("Stand-in T4", 75, 64 * KIB, 1024, 16)
WITHOUT_POOLS = Machine("Stand-in A10 slice", 86, 100 * KIB, 1536, 16, pools=False)
CUDA_12_2 = Machine("Stand-in H100", 90, 228 * KIB, 2048, 32, driver=12020, nvrtc=(12, 8))
CUDA_12_8 = Machine("Stand-in H100", 90, 228 * KIB, 2048, 32, driver=12080, nvrtc=(12, 8))
ORIN = Machine("Stand-in Orin", 87, 164 * KIB, 1536, 16, driver=12060, nvrtc=(12, 8))
# NVRTC 12.8 knows neither of these. The first has a later minor version than one that it knows.
SPARK = Machine("Stand-in GB10", 121, 100 * KIB, 1536, 24, nvrtc=(12, 8))
THOR = Machine("Stand-in Thor", 110, 228 * KIB, 1536, 24, nvrtc=(12, 8))
