"""Each of the emulator's checks, on a small kernel that passes as written and is caught with one fault planted."""

import re
from dataclasses import replace

import numpy as np
import pytest

import convsmith as cs
from convsmith.emulator import device
from convsmith.kernels.codegen.source import assemble
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import ParameterBlock
from convsmith.program.program import Program, Step
from convsmith.program.tensor_map import TensorMap
from convsmith.spec.dtype import DType
from convsmith.spec.target import TARGETS
from convsmith.spec.tensor import TensorSpec

THREADS, PITCH = 128, 160
PROLOGUE = """
  const int t = threadIdx.x;
  const f32* x = static_cast<const f32*>(params.x.data);
  f32* y = static_cast<f32*>(params.y.data);
  f32* tile = reinterpret_cast<f32*>(ptx::shared_memory());
  const u32 shared = ptx::shared_address(tile), barrier = shared + 8192;
"""
# Each reverses the first row of x into that of y.
KERNELS = {
    "barrier": """
        tile[t] = 0; ptx::sync_block(); y[t] = tile[127 - t]; /* all have read */ ptx::sync_block();
        tile[t] = x[t]; /* all have written */ ptx::sync_block(); y[t] = tile[127 - t];""",
    "cp.async": """
        ptx::cp_async<4>(shared + 4 * t, x + t, true); ptx::cp_async_commit(); ptx::cp_async_wait<0>();
        ptx::sync_block(); y[t] = tile[127 - t];""",
    "vectors": """
        struct alignas(16) Four { f32 v[4]; };
        const Four four = *reinterpret_cast<const Four*>(x + (127 - t) / 4 * 4); y[t] = four.v[3 - t % 4];""",
    "tma": """
        if (t == 0) ptx::mbarrier_init(barrier, 1);
        ptx::sync_block();
        if (t == 0) { ptx::mbarrier_arrive_expecting(barrier, 512);
                      ptx::tma_load(shared, params.map, barrier, {0, 0, 0, 0}); }
        ptx::mbarrier_wait(barrier, 0);
        const int i = 127 - t; y[t] = tile[i ^ i / 32 * 4];""",
    "wgmma": """
        for (int i = t; i < 2048; i += 128) tile[i] = 0;
        ptx::fence_async_proxy(); ptx::sync_block();
        f32 sums[4]; const u64 operand = 1ull << 62 | 64ull << 32 | shared >> 4;
        ptx::wgmma_fence(); ptx::wgmma<f16, f16, 8, false, false>(sums, operand, operand, false);
        ptx::wgmma_commit(); ptx::wgmma_wait<0>();
        ptx::barrier_sync(1, 128); tile[t] = 1; y[t] = x[127 - t] + sums[0];""",
    "cluster": """
        tile[t] = x[t]; ptx::cluster_arrive(); ptx::cluster_wait();
        f32 four[4]; ptx::load_from_rank(four, shared + (127 - t) / 4 * 16, 1 - blockIdx.x, true);
        y[t] = four[3 - t % 4]; ptx::cluster_arrive_relaxed(); ptx::cluster_wait();""",
}


def run(body, arch="sm_90", x_first=True, **launch):
    """x and y are the left 128 columns of two rows. They share one allocation, so that their distance is fixed."""
    rows = TensorSpec((2, THREADS), (PITCH, 1), DType.float32)
    row_map = TensorMap.of(0, 4, [(32, 1), (4, 32)], [32, 4])
    block = ParameterBlock.of({"x": fields.view(0), "y": fields.view(1), "map": fields.mapped(row_map)})
    source = assemble(
        name="planted", header="support/sample_outputs.cuh", types={}, constants={}, parameters=block, threads=THREADS
    )
    source = source.replace("kernel_main<Config>(params);", PROLOGUE + body)
    blocks = (2, 1, 1) if "cluster" in body else (1, 1, 1)
    spec = replace(KernelSpec("planted", "test", {}, source, block, blocks, THREADS, 8200, blocks), **launch)
    x, y = np.zeros((2, 2 * PITCH), np.float32)[:: 1 if x_first else -1]
    x[:] = np.arange(2 * PITCH)
    step = Step(None, (rows, rows), (Address(0), Address(1)), (1,), Address(2), launches=(spec,))
    device.load(Program((rows, rows), (1,), (step,)), TARGETS[arch])([x.ctypes.data, y.ctypes.data], (), 0)
    return y[:THREADS].tolist()


@pytest.mark.parametrize("name", KERNELS)
def test_the_sound_kernel_passes(name, monkeypatch):
    for order in range(4):
        monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(order))
        assert run(KERNELS[name]) == list(range(THREADS))[::-1]


@pytest.mark.parametrize(
    ("name", "right", "planted", "finding"),
    [
        ("barrier", "/* all have written */ ptx::sync_block();", "", "with no barrier between them"),
        ("barrier", "/* all have read */ ptx::sync_block();", "", "with no barrier between them"),
        ("barrier", "tile[t] = 0;", "", "nothing has written"),
        ("barrier", "tile[t] = 0;", "tile[t + 2000] = 0;", "out of bounds .* shared memory"),
        ("vectors", "y[t] =", "if (t < 96) ptx::sync_block(); y[t] =", "deadlock.*95 more wait at barrier 0"),
        ("cp.async", "ptx::cp_async_wait<0>();", "", "before the asynchronous copy to it was waited for"),
        ("cp.async", "wait<0>", "wait<1>", "before the asynchronous copy to it was waited for"),
        ("cp.async", "<4>(shared + 4 * t, x + t", "<8>(shared + 8 * t, x + t", "cp.async the misaligned address"),
        ("vectors", "y[t] =", "y[t + 1] =", "thread 127 .* writes 4 bytes out of bounds, at byte 512 of buffer 1"),
        ("vectors", "y[t] =", "y[t + (1ll << 44)] =", "out of bounds"),
        ("vectors", "y[t] =", "const_cast<f32*>(x)[t] =", "buffer 0, which is read-only"),
        ("vectors", "/ 4 * 4)", "/ 8 * 4 + 1)", "misaligned access"),
        ("vectors", "3 - t % 4", "5 - t % 4", "indexes an array out of bounds"),
        ("vectors", "3 - t % 4", "3 / (t % 4)", "divides by zero"),
        ("vectors", "3 - t % 4", "(t + 1) * 0x7fffffff & 3", "overflows a signed integer"),
        ("vectors", "y[t] =", "while (*(volatile const f32*)&params.x.n == 0) {} y[t] =", "loop for ever"),
        ("tma", "ptx::mbarrier_wait(barrier, 0);", "", "nothing has written|before the asynchronous copy"),
        ("tma", "(barrier, 512)", "(barrier, 640)", "deadlock.*mbarrier 0x2400"),
        ("tma", "ptx::sync_block();", "", "no barrier since its initialisation"),
        ("tma", "tma_load(shared,", "tma_load(shared + 64,", "TMA load the misaligned address"),
        ("wgmma", "ptx::wgmma_wait<0>();", "ptx::sync_block(); tile[t] = 1; ptx::wgmma_wait<0>();", "may still read"),
        ("wgmma", "ptx::wgmma_wait<0>();", "return;", "exits with a wgmma in flight"),
        ("wgmma", "ptx::barrier_sync(1, 128);", "", "overwrites|with no barrier"),
        ("wgmma", "ptx::fence_async_proxy();", "", "no proxy fence"),
        ("wgmma", "ptx::wgmma_fence();", "", "no wgmma.fence"),
        ("wgmma", "ptx::wgmma_fence();", "if (t % 2) ptx::wgmma_fence();", "while other lanes of its warp"),
        ("cluster", "ptx::cluster_arrive();", "ptx::cluster_arrive_relaxed();", "with no barrier between them"),
        (
            "cluster",
            "four[4];",
            "four[4]; if (blockIdx.x) return; for (int i = 0; i < 99; ++i) ptx::sync_block();",
            "has exited",
        ),
    ],
)
def test_a_planted_fault_is_caught(name, right, planted, finding):
    assert KERNELS[name].count(right) == 1
    with pytest.raises(cs.DeviceError, match=finding) as error:
        run(KERNELS[name].replace(right, planted))
    assert re.search(r"planted \(sm_90, seed 0\): .*thread \d+ of block \(\d, 0, 0\)", str(error.value))


@pytest.mark.parametrize("x_first", [True, False])
@pytest.mark.parametrize("index", [-1, THREADS, PITCH + THREADS], ids=["before", "between-rows", "after"])
def test_a_stray_access_is_named_after_the_nearest_buffer(index, x_first):
    with pytest.raises(cs.DeviceError, match=f"writes 4 bytes out of bounds, at byte {4 * index} of buffer 1"):
        run(f"y[{index}] = x[t];", x_first=x_first)


def test_sums_are_poison_until_the_wait():
    early = KERNELS["wgmma"].replace("ptx::wgmma_wait<0>();", "const f32 early = sums[0]; ptx::wgmma_wait<0>();")
    assert np.isnan(run(early.replace("+ sums[0]", "+ early"))).all()


def test_a_dependent_launch_must_wait():
    assert run("ptx::grid_dependency_wait();" + KERNELS["vectors"], dependent=True)[0] == 127
    with pytest.raises(cs.DeviceError, match="before it has waited for earlier grids"):
        run(KERNELS["vectors"], dependent=True)


def test_the_seed_orders_the_threads(monkeypatch):
    def last_writer(order):
        monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(order))
        return run("y[0] = t;")[0]

    assert last_writer(1) == last_writer(1)
    assert len({last_writer(order) for order in range(5)}) > 1


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"shared_bytes": 65537}, "limit is 65536"),
        ({"threads": 1056}, "1056 threads"),
        ({"grid": (1, 65536, 1)}, "grid"),
        ({"grid": (2, 1, 1), "cluster": (2, 1, 1)}, "cluster"),
    ],
)
def test_the_targets_limits(launch, message):
    with pytest.raises(cs.DeviceError, match=f"planted cannot be launched on sm_75: .*{message}"):
        run(KERNELS["vectors"], "sm_75", **launch)


def test_an_instruction_that_the_target_lacks():
    with pytest.raises(cs.CompileError, match="sm_75 lacks this instruction"):
        run(KERNELS["cp.async"], "sm_75")
