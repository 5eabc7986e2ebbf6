"""The host side of reduce.cuh. A block reduces whole rows, unless there are too few of those to fill the GPU."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.elementwise import indexing
from convsmith.kernels.elementwise.pointwise import Pointwise
from convsmith.kernels.elementwise.split_reduction import Part, Split, split_length, split_up
from convsmith.kernels.family import Family, Pins
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Program
from convsmith.spec.elementwise import ElementwiseProblem, identity
from convsmith.spec.expression import Expression
from convsmith.spec.functions import REDUCTIONS
from convsmith.spec.sizes import ceil_div, largest, smallest, typical
from convsmith.spec.target import Target

_MAX_HELD_WORDS, _MAX_HELD_RUNS, _MAX_THREADS = 96, 8, 512
_SECTOR_BYTES, _MAX_BATCH = 32, 4
_MOST_IN_FLIGHT, _WORDS_IN_FLIGHT = 4, 48  # the runs that a thread loads at a time, and the registers that they take
# A tensor of the first size comes from DRAM, which is slow unless a block reads the second many adjacent bytes.
_LARGE_BYTES, _BURST_BYTES = 4 << 20, 128
_MOST_VALUES_BY_ROW = 6
_LONG_LOOP = 8  # of a thread, in runs. Only so long a loop gains from more threads than make a GPU busy
_BUSY_THREADS, _FILLING_THREADS = 256, 768  # on an SM
_RESIDENT_THREADS = 1024  # on an SM, at the registers that such a kernel usually takes
_SPLITS, _LEAST_SLICE = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024), 32  # the second counts a row's elements
_POINTWISE = Pointwise()


class ReduceConfig(NamedTuple):
    split: int  # each row is cut into about so many slices, which further launches combine
    lanes: int  # the threads that share a row; with a split, each launch takes its usual number


def _batch_starts(expression: Expression) -> list[int]:
    """The positions, among the reductions, at which a pass over the row begins."""
    needs: list[frozenset[int]] = expression.fold(
        lambda *_: frozenset(),
        lambda index, name, inputs: frozenset([index] if name in REDUCTIONS else []).union(*inputs),
    )
    starts, reductions = [0], expression.reductions
    for position, index in enumerate(reductions):
        batch = reductions[starts[-1] : position]
        if len(batch) == _MAX_BATCH or not needs[index].isdisjoint(batch):
            starts.append(position)
    return starts


class _Rows:
    """How a problem's rows lie in memory, whatever the config."""

    def __init__(self, problem: ElementwiseProblem) -> None:
        tensors, shape, main = problem.tensors, problem.space, problem.main
        strides = [tensor.canonical().strides for tensor in tensors]
        self.kept = indexing.dimensions(shape, strides, set(range(len(shape))) - set(problem.axes), main)
        self.reduced = indexing.dimensions(shape, strides, problem.axes, main)
        kept, reduced = (abs(typical(part[0].strides[main])) for part in (self.kept, self.reduced))
        # Whether a thread's run goes across neighbouring rows, and not along one.
        self.across = 0 < kept < (reduced or math.inf)
        cut = self.kept if self.across else self.reduced
        self.row_constants = [i for i, each in enumerate(strides) if not any(each[axis] for axis in problem.axes)]
        # A thread that goes across rows keeps these for each of them, and short runs leave it registers to load into.
        kept_values = len(problem.expression.reductions) + sum(
            bool(cut[0].strides[index]) for index in self.row_constants if index not in problem.written
        )
        longest = indexing.LONGEST_RUN // (2 if self.across and kept_values > _MOST_VALUES_BY_ROW else 1)
        self.run, cut[0] = cut[0].cut(indexing.run_along(cut[0], longest, tensors[main].dtype))
        self.count, self.runs = (math.prod(each.size for each in part) for part in (self.kept, self.reduced))

        # A block that reads less than a sector at a time loads the rest of it in vain.
        run_length = self.run.size * typical(cut[0].size) if abs(self.run.strides[main]) == 1 else 1
        self.overfetch = 1 + _SECTOR_BYTES / (run_length * tensors[main].dtype.size_bytes)

        stored = math.prod(problem.results[0].shape[axis] for axis in problem.axes)
        self.keeps_shape = stored != 1 or problem.results[0].shape == shape
        self.stored_runs = stored if self.across else ceil_div(stored, self.run.size)
        self.batch_starts = _batch_starts(problem.expression)
        run_bytes = self.run.size * len(problem.operands) * problem.compute_type.size_bytes
        # How many runs a thread can hold in registers. Results of full length need registers too.
        self.held = min(_MAX_HELD_WORDS * 4 // run_bytes, _MAX_HELD_RUNS // 2 if self.keeps_shape else _MAX_HELD_RUNS)
        # A run in flight is still in its stored type, and the operands that are constant along a row are loaded once.
        streamed = (i for i in range(len(problem.results), len(tensors)) if i not in self.row_constants)
        words = sum(ceil_div(self.run.size * tensors[index].dtype.size_bytes, 4) for index in streamed)
        self.in_flight = next((count for count in (_MOST_IN_FLIGHT, 2) if count * words <= _WORDS_IN_FLIGHT), 1)
        # How many neighbouring threads must read together: two sectors at least.
        element_bytes, adjacent_bytes = tensors[main].dtype.size_bytes, 2 * _SECTOR_BYTES
        if self.across and typical(tensors[main].distinct_bytes) >= _LARGE_BYTES:
            while adjacent_bytes < min(run_length * element_bytes, _BURST_BYTES):
                adjacent_bytes *= 2
        self.together = min(adjacent_bytes // (self.run.size * element_bytes), 32)
        self.most_lanes = 256 // self.together if self.across else _MAX_THREADS

    def usual_lanes(self, target: Target) -> int:
        """A power of two. Few lanes combine their partials sooner. More can hold a row, or fill the GPU."""
        least = 1 if self.across else self.together
        lanes, runs, count = 1, typical(self.runs), typical(self.count)
        per_lane = runs if self.across and runs > 8 * self.held else max(self.held, 1)
        while lanes < min(runs, self.most_lanes):
            wanted_threads = (_FILLING_THREADS if runs >= 2 * lanes * _LONG_LOOP else _BUSY_THREADS) * target.sm_count
            if lanes >= least and lanes * per_lane >= runs and count * lanes >= wanted_threads:
                break
            lanes *= 2
        return lanes

    def threads(self, lanes: int) -> int:
        return max(lanes * self.together if self.across else lanes, 128)

    def blocks(self, lanes: int) -> int:
        return ceil_div(self.count, self.threads(lanes) // lanes)

    def held_runs(self, lanes: int) -> int:
        """How many runs each lane keeps in registers; 0 if the row does not fit them, and is read again."""
        return ceil_div(runs, lanes) if (runs := largest(self.runs)) <= lanes * self.held else 0


_rows_of = lru_cache(maxsize=256)(_Rows)


def _launch_us(problem: ElementwiseProblem, target: Target, lanes: int | None = None) -> float:
    """One launch is bound by memory, by what its busiest SM can load, or by the latency of a thread's loop."""
    if not problem.axes:
        return indexing.streaming_us(problem.traffic_bytes, target)
    costs, rows = costs_of(target, "elementwise", indexing.Costs), _rows_of(problem)
    lanes = lanes or rows.usual_lanes(target)
    passes = 1 if rows.held_runs(lanes) else len(rows.batch_starts) + (1 if rows.keeps_shape else 0)
    read_again = (passes - 1) * problem.tensors[problem.main].distinct_bytes
    blocks_on_sm = ceil_div(rows.blocks(lanes), target.sm_count)
    loading = (
        (problem.traffic_bytes + read_again)
        * rows.overfetch
        * blocks_on_sm
        / rows.blocks(lanes)
        / costs.bytes_per_clock
    )
    waves = ceil_div(blocks_on_sm * rows.threads(lanes), _RESIDENT_THREADS)
    batches = 1 if rows.held_runs(lanes) else passes * ceil_div(rows.runs, lanes * rows.in_flight)
    from_dram = min(2 * problem.traffic_bytes / target.l2_bytes, 1)
    latency = costs.load_latency + from_dram * (costs.dram_latency - costs.load_latency)
    waiting = waves * (batches * latency + len(problem.expression.reductions) * costs.reduction_latency)
    memory_us = indexing.memory_us(problem.traffic_bytes + read_again, target)
    return costs.launch_us + soft_max(4, memory_us, max(loading, waiting) / (target.rates.clock_ghz * 1e3))


def parts_us(parts: Iterable[Part], target: Target) -> float:
    return sum(_launch_us(part.problem, target) for part in parts)


class Reduce(Family[ElementwiseProblem, ReduceConfig]):
    name = "reduce"
    config_type = ReduceConfig

    def proposals(self, problem: ElementwiseProblem, target: Target, pins: Pins) -> Iterator[ReduceConfig]:
        """The model does not tell numbers of lanes apart, so the usual one comes first and wins untimed."""
        rows = _rows_of(problem)
        usual, length = rows.usual_lanes(target), math.prod(problem.space[axis] for axis in problem.axes)
        most = min(split_length(problem), length // _LEAST_SLICE, 16 * target.sm_count // rows.blocks(usual))
        for split in pins.among("split", [1, *(each for each in _SPLITS if each <= most)]):
            others = [lanes for lanes in (2 * usual, usual // 2) if split == 1 and 0 < lanes < 2 * rows.runs]
            yield from (ReduceConfig(split, lanes) for lanes in pins.among("lanes", [usual, *others]))

    def why_config_unsupported(self, problem: ElementwiseProblem, target: Target, config: ReduceConfig) -> str | None:
        if config.lanes & (config.lanes - 1) or config.lanes > _rows_of(problem).most_lanes:
            return f"lanes must be a power of two, up to {_rows_of(problem).most_lanes} here"
        if config.split > (length := smallest(split_length(problem))):
            return f"split is {config.split}; here it can be at most {length}"
        return None

    def estimate(self, problem: ElementwiseProblem, target: Target, config: ReduceConfig) -> float:
        if config.split == 1:
            return _launch_us(problem, target)
        return parts_us(split_up(problem, config.split).parts, target)

    def approach(self, config: ReduceConfig) -> object:
        return config.split > 1

    def build(self, problem: ElementwiseProblem, target: Target, config: ReduceConfig) -> Program:
        if config.split == 1:
            return Program.of(problem, [self._launch(problem, target, config)])
        split = split_up(problem, config.split)
        launches = (
            replace(each, family=self.name, config=config._asdict()) for each in self.launches_of(split, target)
        )
        return Program.of(problem, launches, split.workspace_bytes)

    def launches_of(self, split: Split, target: Target) -> Iterator[KernelSpec]:
        """Each part takes its usual config."""
        for problem, addresses, scalar_indices in split.parts:
            if problem.axes:
                launch = self._launch(problem, target, ReduceConfig(1, _rows_of(problem).usual_lanes(target)))
            else:
                usual = next(_POINTWISE.proposals(problem, target, Pins()))
                (launch,) = _POINTWISE.build(problem, target, usual).launches
            yield launch.relocated(dict(enumerate(addresses)), scalar_indices)

    def _launch(self, problem: ElementwiseProblem, target: Target, config: ReduceConfig) -> KernelSpec:
        rows, lanes, compute_type, expression = (
            _rows_of(problem),
            config.lanes,
            problem.compute_type,
            problem.expression,
        )
        threads, walked = rows.threads(lanes), rows.kept + rows.reduced
        stores_runs = rows.keeps_shape or rows.across
        accessors = [
            indexing.accessor(
                index,
                tensor,
                indexing.access_width(index, tensor, rows.run, walked)
                if stores_runs or index not in problem.written
                else 0,
            )
            for index, tensor in enumerate(problem.tensors)
        ]
        identities = [
            identity(REDUCTIONS[expression.instructions[index].name], compute_type) for index in expression.reductions
        ]
        warps = lanes // min(lanes, max(32 * lanes // threads, 1) if rows.across else 32)  # that share a row
        cells = len(identities) * (rows.run.size if rows.across else 1) * warps * threads // lanes if warps > 1 else 0
        is_streamed = not rows.held_runs(lanes) and compute_type.size_bytes <= 4
        return indexing.launch(
            self.name,
            config,
            problem.tensors,
            compute_type,
            target,
            walked=walked,
            tile=[rows.run],
            counts={"rows": rows.count, "runs": rows.runs, "stored_runs": rows.stored_runs},
            parameters={
                "scalars": fields.scalars(expression.scalar_count, compute_type),
                "identities": fields.numbers(identities, compute_type),
            },
            constants={
                "ROW_RANK": len(rows.kept),
                "RUN": rows.run.size,
                "ACROSS": rows.across,
                "LANES": lanes,
                "HELD_RUNS": rows.held_runs(lanes),
                "RUNS_IN_FLIGHT": rows.in_flight,
                "KEEPS_SHAPE": rows.keeps_shape,
                "BATCH_STARTS": indexing.bit_set(rows.batch_starts),
                "ROW_CONSTANTS": indexing.bit_set(rows.row_constants),
            },
            blocks=rows.blocks(lanes),
            threads=threads,
            blocks_per_sm=max(_MAX_THREADS // threads, 1) if is_streamed else 1,  # which leaves a thread 128 registers
            epilogue=indexing.functor(problem, accessors),
            shared_bytes=cells * compute_type.size_bytes,
        )
