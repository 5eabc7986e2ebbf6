"""The host side of fprop.cuh: the filter family's configs, their costs and their launches."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Code, Constants, assemble
from convsmith.kernels.direct import cost, output_tile
from convsmith.kernels.direct.cost import SECTOR_BYTES, Transfer, Work
from convsmith.kernels.direct.filter.layout import SCALAR_BYTES, FilterConfig, Layout
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import ParameterBlock
from convsmith.program.program import Program
from convsmith.spec.conv import WEIGHT, FpropProblem
from convsmith.spec.dtype import EIGHT_BIT
from convsmith.spec.filter import FIRST_WEIGHT, FilterProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec, dense_strides

_THREAD_SHAPES = ((8, 4), (7, 4), (4, 4), (2, 4), (1, 4), (4, 8), (2, 8))
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_BLOCK_THREADS = (64, 128, 256)

_as_filter = lru_cache(maxsize=16)(FilterProblem.of)


@lru_cache(maxsize=4096)
def _lay_out(problem: FpropProblem, target: Target, config: FilterConfig) -> Layout:
    return Layout(_as_filter(problem), target, config)


def _work(problem: FilterProblem, target: Target, config: FilterConfig, layout: Layout) -> Work:
    height, width = output_tile.lattices(problem)
    x, size, warps = problem.input, problem.accumulator_type.size_bytes, layout.threads // 32
    accumulators, rows = config.thread_h * config.thread_w, (config.thread_h - 1) * height.step + layout.chunk_h
    multiply_adds, reads = (
        warps * accumulators * problem.taps,
        warps * layout.chunks * rows * layout.row_cells * size / 16,
    )
    others = warps * layout.chunks * rows * (0 if layout.unrolled else 4 + config.thread_h * (3 + layout.chunk_w / 4))
    if layout.separable:
        parts = ceil_div(config.planes * layout.middle_h * layout.middle_w, 128 * layout.middle_thread_h)
        first, second = (layout.chunk_h, layout.chunk_w)[:: 1 if layout.vertical_first else -1]
        multiply_adds = parts * 4 * layout.middle_thread_h * first + warps * accumulators * second
        vertical = (
            (2 * layout.middle_thread_h + first) * parts,
            (config.thread_h + second) * config.thread_w / 4 * warps,
        )
        horizontal = config.thread_h * layout.row_cells / 4 * warps, (1 + layout.row_cells / 4) * parts
        order = 0 if layout.vertical_first else 1
        reads = (vertical[order] + horizontal[order]) * size / 4

    def run_bytes(tensor: TensorSpec, columns: int, spacing: int) -> int:
        if not tensor.is_planar:
            return tensor.dtype.size_bytes * config.planes * (columns if config.planes == tensor.shape[1] else 1)
        return tensor.dtype.size_bytes * (columns if abs(tensor.strides[-1]) * spacing == 1 else 1)

    read_bytes, cells = run_bytes(x, layout.patch_w, width.dilation), config.planes * layout.patch_w // layout.vector
    able = target.has(Feature.CP_ASYNC) and x.dtype is problem.accumulator_type
    patch = Transfer.of(layout.threads, layout.patch_h, cells, layout.vector * x.dtype.size_bytes, read_bytes, able)
    weights = Transfer.of(layout.threads, config.planes, sum(layout.weight_cells) or 1, x.dtype.size_bytes, 128, able)
    vector, result_bytes = 1 if layout.interleaves_columns else layout.result_vector, problem.output.dtype.size_bytes
    together = (
        config.tile_w // config.thread_w if layout.interleaves_columns else vector
    )  # pixels in one store of a warp
    together = config.tile_w if vector == config.thread_w else together
    written = run_bytes(problem.output, together, width.spacing)
    stores, sectors = warps * accumulators / vector, 32 * vector * result_bytes / min(written, SECTOR_BYTES)
    if layout.interleaves_columns:
        reads += warps * accumulators / 2
    return Work(
        layout.blocks,
        layout.blocks,
        layout.threads,
        (target.jit_target or target).resident_blocks(layout.threads, layout.registers, layout.shared_bytes),
        "once",
        1,
        weights if any(layout.weight_cells) else Transfer(0, 0, 0, 0),
        Transfer(*(layout.chunks * part for part in patch)),
        32 * multiply_adds / (target.rates.float64_macs if size == 8 else target.rates.float32_macs),
        others + reads,
        4 * reads * math.gcd(config.thread_w * width.step * size // 16, 8),
        stores,
        stores * sectors,
        read_bytes,
    )


def _upload(problem: FilterProblem, scalars: range, **labels: Any) -> Iterator[KernelSpec]:
    """The launches that write these of the call's scalars to the start of the workspace."""
    dtype, most = problem.accumulator_type, SCALAR_BYTES // problem.accumulator_type.size_bytes
    most = ceil_div(len(scalars), ceil_div(len(scalars), most))
    for done in range(0, len(scalars), most):
        done = min(done, len(scalars) - most)  # the last launch overlaps the one before, and so needs no other binary
        place = fields.view(len(problem.tensors), offset_bytes=done * dtype.size_bytes)
        block = ParameterBlock.of(
            {"list": place, "scalars": fields.scalars(most, dtype, scalars[done]), "count": fields.integer(most)}
        )
        name, types = f"upload_constants_{dtype.cuda_name}", {"Compute": dtype.cuda_name}
        source = assemble(
            name=name, header="support/upload_constants.cuh", types=types, constants={}, parameters=block, threads=32
        )
        yield KernelSpec(name, source=source, parameters=block, grid=(1, 1, 1), threads=32, **labels)


def _constants(problem: FilterProblem, config: FilterConfig, layout: Layout, has_fill: bool) -> Constants:
    firsts = [each.start if taken else -1 for each, taken in zip(problem.weight_scalars, layout.by_value, strict=True)]
    first_axis = ("height" if layout.vertical_first else "width") if layout.separable else "none"
    return {
        # The epilogue sees each plane as a group of one filter.
        **dict.fromkeys(("GROUPS", "K", "TILE_N"), 1),
        "MULTIPLIER": problem.k,
        "PLANES": config.planes,
        "THREAD_H": config.thread_h,
        "THREAD_W": config.thread_w,
        "CHUNK_H": layout.chunk_h,
        "CHUNK_W": layout.chunk_w,
        "UNROLLED": layout.unrolled,
        "X_VECTOR": layout.vector,
        "Y_PIXEL_VECTOR": 1 if layout.interleaves_columns else layout.result_vector,
        "INTERLEAVES_COLUMNS": layout.interleaves_columns,
        "LEAD": layout.lead,
        "PATCH_H": layout.patch_h,
        "PATCH_W": layout.patch_w,
        "ROW_BYTES": layout.row_bytes,
        "PLANE_BYTES": layout.plane_bytes,
        "HAS_FILL": has_fill,
        "SKIPS_ZEROS": problem.skips_zeros,
        "FIRST_AXIS": Code(f"FirstAxis::{first_axis}"),
        "TRUNCATES_BETWEEN": problem.truncates_between,
        "MIDDLE_OFFSET": layout.middle,
        "MIDDLE_THREAD_H": layout.middle_thread_h,
        "MIDDLE_ROW_BYTES": layout.middle_w * problem.accumulator_type.size_bytes,
        "MIDDLE_PLANE_BYTES": layout.middle_plane_bytes,
        "WEIGHTS_OFFSET": layout.weights,
        "ROW_WEIGHTS_OFFSET": layout.row_weights,
        "WEIGHT_SCALAR": firsts[0],
        "ROW_WEIGHT_SCALAR": firsts[-1],
    }


class Filter(ConvFamily[FpropProblem, FilterConfig]):
    name = "filter"
    config_type = FilterConfig

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if problem.input.dtype in EIGHT_BIT and not isinstance(problem, FilterProblem):
            return "it takes no 8-bit convolutions"
        if problem.c > 1:
            return f"it takes one channel to a group, not {problem.c}"
        if problem.groups_along_channels:
            return "it takes a weight whose filters are evenly spaced"
        return output_tile.why_unsupported(problem)

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[FilterConfig]:
        (height, width), (images, channels) = output_tile.lattices(problem), problem.output.shape[:2]
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        interleaved = min(channels, 16) if not (problem.input.is_planar and problem.output.is_planar) else 1
        for thread_h, thread_w in sorted({(min(h, height.outputs), w) for h, w in _THREAD_SHAPES}):
            for tile_h, tile_w in product(height.sides(thread_h, _COUNTS), width.sides(thread_w, _COUNTS)):
                plane_threads = tile_h * tile_w // (thread_h * thread_w)
                whole = tile_h >= height.outputs and tile_w >= width.outputs
                counts = {
                    interleaved,
                    *(max(n // plane_threads, 1) for n in _BLOCK_THREADS if whole or interleaved > 4),
                }
                for planes in sorted({min(count, images * channels) for count in counts}):
                    if (1 if whole else _BLOCK_THREADS[0] * 3 // 4) <= planes * plane_threads <= _BLOCK_THREADS[-1]:
                        rows.append(FilterConfig(tile_h, tile_w, planes, thread_h, thread_w, prefetch))
        # These tiles fit the longest filters into the smallest shared memory.
        rows += [FilterConfig(side, 2 * side, 1, 1, 4, prefetch) for side in (8, 2)]
        return map(FilterConfig._make, pins.applied(FilterConfig._fields, rows))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: FilterConfig) -> str | None:
        if config.thread_w % 4 or config.tile_w % config.thread_w or config.tile_h % config.thread_h:
            return "thread_w must be a multiple of 4, and thread_h and thread_w must divide tile_h and tile_w"
        layout = _lay_out(problem, target, config)
        if layout.threads > 1024 or layout.blocks > conv_config.MAX_GRID_X:
            return f"{layout.blocks} blocks of {layout.threads} threads are more than a grid holds"
        if layout.shared_bytes > target.shared_bytes_per_block:
            return f"the patches do not fit the shared memory of {target.arch}"
        return (
            None
            if layout.resident and config.thread_h * config.thread_w <= 64
            else "the tile does not fit the registers"
        )

    def estimate(self, problem: FpropProblem, target: Target, config: FilterConfig) -> float:
        work = _work(_as_filter(problem), target, config, _lay_out(problem, target, config))
        return cost.estimate(problem, target, work, self.name)

    def variants(self, config: FilterConfig) -> list[FilterConfig]:
        return [config._replace(prefetch=not config.prefetch)]

    def approach(self, config: FilterConfig) -> object:
        return config.thread_h, config.thread_w

    def build(self, problem: FpropProblem, target: Target, config: FilterConfig) -> Program:
        layout, own = _lay_out(problem, target, config), _as_filter(problem)
        is_image_filter = isinstance(problem, FilterProblem)
        labels: dict[str, Any] = {"family": self.name, "config": config._asdict()}
        planes = math.prod(own.output.shape[:2])
        tile = output_tile.Tile(config.tile_h, config.tile_w)
        wide = conv_config.needs_wide_counts(own) or planes >= output_tile.MAX_TILES
        parameters = {
            **output_tile.parameters(own, target, tile, layout.blocks, config.prefetch),
            "row_f": fields.view(len(own.tensors) - 1, own.weights[-1].strides),
            "planes": fields.integer(planes, wide),
            "channels": fields.divisor(own.output.shape[1]),
            "plane_tiles": fields.divisor(layout.plane_tiles),
        }
        if is_image_filter:
            taken = sum(
                len(each) for each, by_value in zip(own.weight_scalars, layout.by_value, strict=True) if by_value
            )
            parameters["scalars"] = fields.scalars(FIRST_WEIGHT + taken, own.accumulator_type)
        launches: list[KernelSpec] = []
        spilled = range(0) if layout.by_value[0] else own.weight_scalars[0]
        if spilled:
            launches += _upload(own, spilled, **labels)
            parameters["f"] = fields.view(WEIGHT, (0, 0, *dense_strides(own.weight.shape[2:])))
        types = {"Weight": own.weight.dtype.cuda_name, "RowWeight": own.weights[-1].dtype.cuda_name}
        main = conv_config.kernel(
            own,
            name=f"filter_{own.input.dtype.cuda_name}_{config.tile_h}x{config.tile_w}x{config.planes}",
            header="direct/filter/fprop.cuh",
            types=types | {"Count": "i64" if wide else "int"},
            constants={
                **output_tile.constants(own, target, tile, own.borders),
                **_constants(own, config, layout, has_fill=is_image_filter),
                "SATURATES": problem.saturates,
            },
            parameters=parameters,
            threads=layout.threads,
            blocks_per_sm=layout.resident,
            grid=(layout.blocks, 1, 1),
            shared_bytes=target.shared_bytes_to_spread(layout.blocks, layout.shared_bytes),
            multiply_adds=own.output.size * (own.height.taps + own.width.taps if layout.separable else own.taps),
            dependent=target.has(Feature.PDL),
            **labels,
        )
        launches.append(main.relocated({WEIGHT: Address(len(own.tensors))}) if spilled else main)
        return Program.of(problem, launches, round_up(len(spilled) * own.accumulator_type.size_bytes, 16))
