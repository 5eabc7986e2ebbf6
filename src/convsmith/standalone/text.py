"""The text of a standalone file and of its header."""

import struct
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from convsmith.errors import Unsupported
from convsmith.kernels import conv, rectangles
from convsmith.kernels.arithmetic import ceil_div
from convsmith.kernels.patches import PatchFamily
from convsmith.kernels.tensor_map import TensorMap
from convsmith.settings import Options
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Feature, Target
from convsmith.standalone.destination import MARK, launcher_name, require_replaceable
from convsmith.standalone.kernels import Kernel, kernels_for

_ARRAYS = ("x", "weight", "y", "bias")
_VIEWS = ("x", "f", "y")
_WIDTH = 120


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(str(value).lower() for value in values)}}}"


def _filled(text: str, indent: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def _function(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n{textwrap.indent(chr(10).join(lines), '  ')}\n}}\n"


def _recipe(recipe: TensorMap) -> str:
    element, walk = "TFLOAT32" if recipe.rounds_to_tf32 else f"UINT{8 * recipe.element_bytes}", recipe.im2col
    lists = (recipe.sizes, recipe.strides_bytes, recipe.box, (1, *(walk.steps if walk else (1, 1)), 1))
    corners = f", true, {_braced(walk.lower)}, {_braced(walk.upper)}" if walk else ", false, {}, {}"
    return (
        f"MapRecipe{{CU_TENSOR_MAP_DATA_TYPE_{element}, CU_TENSOR_MAP_SWIZZLE_{recipe.row_bytes}B,\n"
        f"               {', '.join(map(_braced, lists))}{corners}}}"
    )


def _conditions(kernel: Kernel) -> list[str]:
    problem = kernel.problem
    conditions = [f"{name.upper()}.met_by(call.{name})" for name in _ARRAYS[: len(kernel.demands)]]
    if not kernel.any_size:
        return [*(f"call.x.sizes[{axis}] == {problem.input.shape[axis]}" for axis in (0, 2, 3)), *conditions]
    if problem.padding_mode in ("reflect", "circular"):
        conditions += ["HEIGHT.exceeds_padding(call.x.sizes[2])", "WIDTH.exceeds_padding(call.x.sizes[3])"]
    if not conv.needs_wide_offsets(problem):
        conditions.append("is_near(call.x, HEIGHT.padded(call.x.sizes[2]), WIDTH.padded(call.x.sizes[3]))")
        conditions.append("is_near(call.y, call.p(), call.q())")
    return conditions


def _sized(kernel: Kernel) -> list[str]:
    """Sets the parameters that depend on sizes and strides, as the family's `build` does, and counts the blocks."""
    problem, family, config = kernel.problem, kernel.choice.kernels, kernel.choice.config
    lines = [
        *(f"{name.upper()}.fill(params.{view}, call.{name});" for name, view in zip(_ARRAYS, _VIEWS, strict=False)),
        "params.pixels = call.pixels();",
        "params.n = call.n();",
        "params.h = call.x.sizes[2];",
        "params.w = call.x.sizes[3];",
        "divide_by(params.p, call.p());",
        "divide_by(params.q, call.q());",
    ]
    if family.name in ("mma", "simt"):
        across = ceil_div(problem.k, config.tile_n) * problem.groups
        return [*lines, f"const i64 blocks = tiles_of(call.pixels(), Config::TILE_M) * {across};"]
    height, width = rectangles.lattices(problem)
    lines += [
        "params.x_prefetch.bytes = 0;",
        f"divide_by(params.tiles_down, tiles_of(call.p(), Config::TILE_H, {height.spacing}));",
        f"divide_by(params.tiles_across, tiles_of(call.q(), Config::TILE_W, {width.spacing}));",
        "const i64 rectangles = params.tiles_down.value * params.tiles_across.value;",
    ]
    if isinstance(family, PatchFamily):
        busy = "std::min(call.n() * rectangles, std::max(KERNEL.slots() / Config::SLABS, 1LL))"
        return [
            *lines,
            "params.tiles = call.n() * rectangles;",
            f"const i64 blocks = {'call.n() * rectangles' if config.schedule == 'once' else busy} * Config::SLABS;",
        ]
    return [
        *lines,
        "params.planes = call.n() * call.y.sizes[1];",
        "divide_by(params.plane_tiles, tiles_of(params.planes, Config::PLANES));",
        "const i64 blocks = params.plane_tiles.value * rectangles;",
    ]


def _namespace(kernel: Kernel, numbers: Sequence[float]) -> str:
    launch, block = kernel.launch, kernel.launch.parameters
    image = bytearray(block.image)
    if block.numbers:
        offset, layout, which = block.numbers
        struct.pack_into(layout, image, offset, *numbers[which])
    words = ", ".join(map(hex, struct.unpack(f"{len(image) // 8}Q", image)))
    lines = ["Config::Params params;", "std::memcpy(&params, PARAMS, sizeof params);"]
    for offset, buffer, past in block.pointers:
        buffer, past = launch.place_of(buffer, past)
        lines.append(f"put_address(&params, {offset}, call.{_ARRAYS[buffer]}, {past});")
    for offset, recipe in block.tensor_maps:
        (buffer, past), field = (
            launch.place_of(recipe.buffer),
            next(n for n, at in block.offsets.items() if at == offset),
        )
        lines.append(f"if (!{_recipe(recipe)}\n         .encode(&params.{field}, call.{_ARRAYS[buffer]}, {past})) {{")
        lines += ['  return "the driver could not encode a tensor map; this kernel needs a Hopper GPU";', "}"]
    lines += _sized(kernel) if kernel.any_size else [f"const i64 blocks = {launch.grid[0]};"]
    lines.append(f"return KERNEL.launch(params, blocks, {launch.grid[1]}, call.stream);")
    manner = _braced((launch.threads, launch.shared_bytes, launch.cluster[1], launch.dependent))[1:]
    return "\n".join(
        [
            f"namespace {kernel.name} {{\n",
            launch.source.replace('extern "C" __global__', "__global__"),
            "// ---- on the host ----",
            f"constexpr Kernel<Config::Params> KERNEL = {{{launch.name}, {manner};",
            *(
                f"constexpr Demand {name.upper()} = {{{_braced(d.strides)}, {_braced(d.fixed)}, {d.alignment_bytes}}};"
                for name, d in zip(_ARRAYS, kernel.demands, strict=False)
            ),
            f"// The parameters for {kernel.problem}, without its addresses.",
            f"constexpr u64 PARAMS[] = {{\n{_filled(words, '    ')}}};\n",
            _function("bool takes(const Call& call)", ["return " + " &&\n       ".join(_conditions(kernel)) + ";"]),
            _function("const char* run(const Call& call)", lines),
            f"}}  // namespace {kernel.name}\n",
        ]
    )


def _signatures(name: str, problem: ConvProblem) -> tuple[str, str]:
    rows = [
        "const void* x, const int64_t x_strides[4], const void* weight, const int64_t weight_strides[4],",
        f"{'const void* bias, ' * len(problem.operands)}void* y, const int64_t y_strides[4],",
        "int64_t batch, int64_t height, int64_t width, cudaStream_t stream)",
    ]
    return (
        f"const char* {name}(\n" + textwrap.indent("\n".join(rows), "    "),
        f"void {name}_result_size(int64_t height, int64_t width, int64_t* rows, int64_t* columns)",
    )


def _launcher(name: str, problem: ConvProblem, kernels: Sequence[Kernel]) -> str:
    def array(pointer: str, sizes: Iterable[object]) -> str:
        return f"    {{{pointer}, {_braced(sizes)}, {_braced(f'{pointer}_strides[{i}]' for i in range(4))}}},"

    channels, filters = problem.input.shape[1], problem.output.shape[1]
    pointers = " || ".join(f"!{each}" for each in _ARRAYS[: len(problem.tensors)])
    refusal = "an address is no multiple of its element's size"
    refusal += ", or the image is no larger than its padding" * (problem.padding_mode in ("reflect", "circular"))
    run, result_size = _signatures(name, problem)
    lines = [
        'if (std::min({batch, height, width}) < 0) return "a size is negative";',
        'if (std::max(height, width) >= MAX_COUNT / 2) return "the height and width must be below 2^29";',
        "const i64 p = HEIGHT.outputs(height), q = WIDTH.outputs(width);",
        'if (!p || !q) return "the filter is larger than the padded image";',
        "if (!batch) return nullptr;",
        f"if (double(batch) * std::max(p * q, {filters}LL) >= MAX_COUNT) {{",
        '  return "the result has 2^30 pixels or planes, or more; take the batch in parts";',
        "}",
        f'if ({pointers} || !x_strides || !weight_strides || !y_strides) return "a pointer is null";',
        'if (x == y) return "y is x; write to another array";',
        "const Call call = {",
        array("x", ("batch", channels, "height", "width")),
        array("weight", problem.weight.shape),
        array("y", ("batch", filters, "p", "q")),
        f"    {{bias, {{1, {filters}, 1, 1}}, {{0, 1, 0, 0}}}}," if problem.operands else "    {},",
        "    stream};",
        *(f"if ({kernel.name}::takes(call)) return {kernel.name}::run(call);" for kernel in kernels),
        f'return "{refusal}";',
    ]
    sizes = ["*rows = HEIGHT.outputs(height);", "*columns = WIDTH.outputs(width);"]
    return f"{_function(result_size, sizes)}\n{_function(run, lines)}"


def _header(name: str, problem: ConvProblem, target: Target, file: str) -> str:
    height, width, (x, weight, y, *bias) = problem.height, problem.width, problem.tensors
    arch = f"{target.capability}{'a' * target.has(Feature.WGMMA)}"
    facts = (
        f"A {'true convolution' if problem.flip else 'cross-correlation'} from {x.shape[1]} channels of {x.dtype} to "
        f"{y.shape[1]} of {y.dtype}, with a {'x'.join(map(str, weight.shape))} weight of {weight.dtype}"
        f"{''.join(f', a bias of {each.dtype} without gaps' for each in bias)}, stride {height.stride}x{width.stride}, "
        f"dilation {height.dilation}x{width.dilation}, and padding by {problem.padding_mode!r}: {height.before} above, "
        f"{height.after} below, {width.before} left and {width.after} right."
    )
    contract = (
        "Launches on the stream, and does not wait. Returns NULL, or a message that says why nothing was launched. "
        "The arrays are on the current GPU, and y overlaps neither itself nor the others. Strides count elements, and "
        "go batch, channel, row, column, whatever the order in memory; the weight's go filter, channel, row, column."
    )
    speed = (
        f"It is fastest for x of {x}; weight strides {weight.strides}; y strides {y.strides}; and addresses that are "
        "multiples of 16. Other sizes, and other distances between rows and images that keep them as aligned, take a "
        "second kernel, and anything else a third, which is slower."
    )
    run, result_size = _signatures(name, problem)
    return f"""\
{MARK}. Build with: nvcc -gencode arch=compute_{arch},code=sm_{arch} -c {file}
//
{_filled(facts, "// ")}
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{_filled(contract, "// ")}
//
{_filled(speed, "// ")}
{run};

// The size of y for an input of this size; 0 where the filter does not fit.
{result_size};

#ifdef __cplusplus
}}
#endif
"""


def files_for(
    path: Path, problem: ConvProblem, numbers: Sequence[float], target: Target, options: Options
) -> dict[Path, str]:
    """The .cu file at this path, whose stem names the launcher, and the header beside it."""
    name, header = launcher_name(path), path.with_suffix(".h")
    require_replaceable(path)
    require_replaceable(header)
    if problem.direction != "fprop":
        raise Unsupported(f"a standalone kernel is a forward convolution, not {problem.direction}")
    kernels = kernels_for(problem, target, options)
    has_maps = bool(kernels[0].launch.parameters.tensor_maps)
    parts = ["launcher.cuh", *["tensor_maps.cuh"] * has_maps]
    headers = ["algorithm", "cmath", "cstring", *["cuda.h"] * has_maps]
    source = [
        f"{MARK}: three kernels, and at the end the launcher that {header.name} describes.",
        f'#include "{header.name}"\n',
        "".join(f"#include <{each}>\n" for each in headers),
        "#pragma nv_diag_suppress 177, 550  // no kernel uses all that its headers offer\n",
        "namespace {\n",
        *(Path(__file__).with_name(part).read_text(encoding="utf-8") for part in parts),
        *(
            f"constexpr Axis {label} = {_braced((axis.extent, axis.stride, axis.before, axis.after))};"
            for label, axis in (("HEIGHT", problem.height), ("WIDTH", problem.width))
        ),
        "",
        *(_namespace(kernel, numbers) for kernel in kernels),
        "}  // namespace\n",
        _launcher(name, problem, kernels),
    ]
    return {header: _header(name, problem, target, path.name), path: "\n".join(source)}
