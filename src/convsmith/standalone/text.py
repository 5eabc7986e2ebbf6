"""The text of a standalone file and of its header."""

import struct
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from convsmith.errors import Unsupported
from convsmith.kernels.codegen import conv_config
from convsmith.program.launch import FIRST_DRIVER_FOR_PDL, KernelSpec
from convsmith.program.tensor_map import FAULTY_BIT, LAST_FAULTY_DRIVER, TensorMap
from convsmith.settings import Options
from convsmith.spec.conv import FpropProblem
from convsmith.spec.problem import Problem
from convsmith.spec.target import Feature, Target
from convsmith.standalone.destination import MARK, launcher_name, require_replaceable
from convsmith.standalone.expressions import printed
from convsmith.standalone.kernels import ARRAYS, Kernel, kernels_for

_SIZES = {
    "batch": "call.x.sizes[0]",
    "height": "call.x.sizes[2]",
    "width": "call.x.sizes[3]",
    "sm_count": "current_sms()",
}
_WIDTH = 120


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(str(value).lower() for value in values)}}}"


def _filled(text: str, indent: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def _function(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n{textwrap.indent(chr(10).join(lines), '  ')}\n}}\n"


def _recipe(recipe: TensorMap) -> str:
    lists, walk = (recipe.sizes, recipe.strides_bytes, recipe.box, recipe.element_strides), recipe.im2col
    corners = f"true, {_braced(walk.lower)}, {_braced(walk.upper)}" if walk else "false, {}, {}"
    return (
        f"MapRecipe{{CU_TENSOR_MAP_DATA_TYPE_{recipe.element_type}, CU_TENSOR_MAP_SWIZZLE_{recipe.row_bytes}B,\n"
        f"               {', '.join(map(_braced, lists))}, {corners}, {str(recipe.is_small).lower()}}}"
    )


def _conditions(kernel: Kernel) -> list[str]:
    problem = kernel.problem
    conditions = [f"{name.upper()}.met_by(call.{name})" for name in ARRAYS[: len(kernel.demands)]]
    if not kernel.any_size:
        return [*(f"call.x.sizes[{axis}] == {problem.input.shape[axis]}" for axis in (0, 2, 3)), *conditions]
    if problem.padding_mode in ("reflect", "circular"):
        conditions += ["HEIGHT.exceeds_padding(call.x.sizes[2])", "WIDTH.exceeds_padding(call.x.sizes[3])"]
    if not conv_config.needs_wide_offsets(problem):
        conditions.append("is_near(call.x, HEIGHT.padded(call.x.sizes[2]), WIDTH.padded(call.x.sizes[3]))")
        conditions.append("is_near(call.y, call.p(), call.q())")
    return conditions


def _size_in_call(name: str) -> str:
    """Where the launcher finds one of the sizes that `opened` leaves open."""
    array, is_stride, axis = name.partition("_stride_")
    return f"call.{array}.stride({axis})" if is_stride else _SIZES[name]


def _run(launch: KernelSpec) -> list[str]:
    """Fills in what the parameters' image lacks, as BoundParameters does, and launches."""
    block = launch.parameters

    def field_at(offset: int) -> str:
        return next(name for name, start in reversed(block.offsets) if start <= offset)

    names, shared, (blocks, *values) = printed([launch.grid[0], *(patch.value for patch in block.patches)])
    lines = [*(f"const i64 {name} = {_size_in_call(name)};" for name in names), *shared]
    lines += ["Config::Params params;", "std::memcpy(&params, PARAMS, sizeof params);"]
    for (offset, size_bytes, _), value in zip(block.patches, values, strict=True):
        lines.append(f"put<int{8 * size_bytes}_t>(&params, {offset}, {value});  // in {field_at(offset)}")
    for offset, (buffer, past) in block.pointers:
        lines.append(f"put<const char*>(&params, {offset}, call.{ARRAYS[buffer]}.at({past}));")
    for offset, recipe in block.tensor_maps:
        address = f"call.{ARRAYS[recipe.address.buffer]}.at({recipe.address.offset_bytes})"
        lines.append(f"if (!{_recipe(recipe)}\n         .encode(&params.{field_at(offset)}, {address})) {{")
        lines += ['  return "the driver could not encode a tensor map; this kernel needs a Hopper GPU";', "}"]
    return [*lines, f"return KERNEL.launch(params, {blocks}, {launch.grid[1]}, call.stream);"]


def _namespace(kernel: Kernel, scalars: Sequence[float]) -> str:
    launch, image = kernel.launch, kernel.launch.parameters.with_scalars(scalars).image
    words = ", ".join(map(hex, struct.unpack(f"{len(image) // 8}Q", image)))
    manner = _braced((launch.threads, launch.shared_bytes, launch.cluster[1], launch.dependent))[1:]
    return "\n".join(
        [
            f"namespace {kernel.name} {{\n",
            launch.source.replace('extern "C" __global__', "__global__"),
            "// ---- on the host ----",
            f"constexpr Kernel<Config::Params> KERNEL = {{{launch.name}, {manner};",
            *(
                f"constexpr Demand {name.upper()} = {{{_braced(d.strides)}, {_braced(d.fixed)}, {d.alignment_bytes}}};"
                for name, d in zip(ARRAYS, kernel.demands, strict=False)
            ),
            f"// The parameters for {kernel.problem}, without its addresses.",
            f"constexpr u64 PARAMS[] = {{\n{_filled(words, '    ')}}};\n",
            _function("bool takes(const Call& call)", ["return " + " &&\n       ".join(_conditions(kernel)) + ";"]),
            _function("const char* run(const Call& call)", _run(launch)),
            f"}}  // namespace {kernel.name}\n",
        ]
    )


def _signatures(name: str, problem: FpropProblem) -> tuple[str, str]:
    rows = [
        "const void* x, const int64_t x_strides[4], const void* weight, const int64_t weight_strides[4],",
        f"{'const void* bias, ' * len(problem.operands)}void* y, const int64_t y_strides[4],",
        "int64_t batch, int64_t height, int64_t width, cudaStream_t stream)",
    ]
    return (
        f"const char* {name}(\n" + textwrap.indent("\n".join(rows), "    "),
        f"void {name}_result_size(int64_t height, int64_t width, int64_t* rows, int64_t* columns)",
    )


def _launcher(name: str, problem: FpropProblem, kernels: Sequence[Kernel]) -> str:
    def array(pointer: str, sizes: Iterable[object]) -> str:
        return f"    {{{pointer}, {_braced(sizes)}, {_braced(f'{pointer}_strides[{i}]' for i in range(4))}}},"

    channels, filters = problem.input.shape[1], problem.output.shape[1]
    pointers = " || ".join(f"!{each}" for each in ARRAYS[: len(problem.tensors)])
    refusal = "an address is no multiple of its element's size"
    if problem.padding_mode in ("reflect", "circular"):
        refusal += ", or the image is no larger than its padding"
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


def _header(name: str, problem: FpropProblem, target: Target, file: str) -> str:
    height, width, (x, weight, y, *bias) = problem.height, problem.width, problem.tensors
    arch = f"{target.capability}{'a' if target.has(Feature.WGMMA) else ''}"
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
    path: Path, problem: Problem, scalars: Sequence[float], target: Target, options: Options
) -> dict[Path, str]:
    """The .cu file at this path, whose stem names the launcher, and the header beside it."""
    name, header = launcher_name(path), path.with_suffix(".h")
    require_replaceable(path)
    require_replaceable(header)
    if not isinstance(problem, FpropProblem) or problem.transposed:
        raise Unsupported(f"a standalone kernel is a forward convolution, not {problem.kind}")
    if problem.has_depth:
        raise Unsupported("a standalone kernel has one or two dimensions; drop --standalone for a 3-D kernel's source")
    kernels = kernels_for(problem, target, options)
    has_maps = bool(kernels[0].launch.parameters.tensor_maps)
    parts = ["launcher.cuh", "tensor_maps.cuh"] if has_maps else ["launcher.cuh"]
    headers = ["algorithm", "cmath", "cstring", *(["cuda.h"] if has_maps else [])]
    source = [
        f"{MARK}: three kernels, and at the end the launcher that {header.name} describes.",
        f'#include "{header.name}"\n',
        "".join(f"#include <{each}>\n" for each in headers),
        "#pragma nv_diag_suppress 177, 550  // no kernel uses all that its headers offer\n",
        "namespace {\n",
        f"constexpr int FIRST_DRIVER_FOR_PDL = {FIRST_DRIVER_FOR_PDL}, LAST_FAULTY_DRIVER = {LAST_FAULTY_DRIVER};",
        f"constexpr unsigned long long FAULTY_BIT = {FAULTY_BIT:#x};\n",
        *(Path(__file__).with_name(part).read_text(encoding="utf-8") for part in parts),
        *(
            f"constexpr Axis {label} = {_braced((axis.extent, axis.stride, axis.before, axis.after))};"
            for label, axis in (("HEIGHT", problem.height), ("WIDTH", problem.width))
        ),
        "",
        *(_namespace(kernel, scalars) for kernel in kernels),
        "}  // namespace\n",
        _launcher(name, problem, kernels),
    ]
    return {header: _header(name, problem, target, path.name), path: "\n".join(source)}
