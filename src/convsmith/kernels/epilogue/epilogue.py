"""The host side of epilogue.cuh: what a kernel is told about its result, and the C++ functor of its epilogue."""

from convsmith.kernels.codegen.expressions import statements
from convsmith.kernels.codegen.source import Constants
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.spec.conv import FIRST_OPERAND, OUTPUT
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.expression import Expression, Instruction
from convsmith.spec.tensor import TensorSpec


def varies_by_pixel(operand: TensorSpec) -> bool:
    return bool(operand.strides[0] or any(operand.strides[2:]))


def pixel_vector(tensor: TensorSpec) -> int:
    """How many pixels of a row one aligned access can move, with none left over."""
    return tensor.vector_width(-1, tensor.shape[-1])


def strides_of(tensor: TensorSpec, even: bool) -> tuple[int, ...]:
    """With EVEN_RESULT a kernel steps through all the pixels along the width, even if that has length one."""
    return (*tensor.strides[:-1], tensor.pixel_stride or 0) if even else tensor.strides


def types(spec: EpilogueSpec) -> dict[str, str]:
    return {
        "Compute": spec.compute_type.cuda_name,
        "Accumulator": spec.accumulator_type.cuda_name,
        "Result": spec.result.dtype.cuda_name,
    }


def constants(spec: EpilogueSpec, filters: int, even: bool) -> Constants:
    """For a result with so many filters to a group."""
    return {
        "K": filters,
        "SATURATES": spec.saturates,
        "EVEN_RESULT": even,
        "Y_VECTOR": spec.result.vector_width(1, filters),
        "Y_BY_PIXEL": spec.result.is_planar,
        "Y_PIXEL_VECTOR": pixel_vector(spec.result.flattened()),
    }


def parameters(spec: EpilogueSpec, even: bool) -> dict[str, Field]:
    return {
        "y": fields.view(OUTPUT, strides_of(spec.result, even)),
        "operands": fields.views(FIRST_OPERAND, [strides_of(operand, even) for operand in spec.operands]),
        "scalars": fields.scalars(spec.expression.scalar_count, spec.compute_type),
    }


def _operand_type(spec: EpilogueSpec, index: int, filters: int) -> str:
    """The Operand of epilogue.cuh."""
    operand = spec.operands[index]
    flags = (varies_by_pixel(operand), spec.keeps_integer(operand))
    arguments = (index, operand.dtype.cuda_name, operand.vector_width(1, filters), *flags)
    return f"Operand<{', '.join(map(str, arguments)).lower()}>"


def _stored(spec: EpilogueSpec) -> tuple[Expression, int]:
    """The expression to print, and the instruction whose value is stored.

    ptxas 13.0 folds a ReLU into the conversion to uint8, and an H100 rejects that instruction as illegal. A last ReLU
    is left to the saturation, and any other is kept apart by an addition of zero.
    """
    instructions, (last,) = spec.expression.instructions, spec.expression.results
    if spec.result.dtype is DType.uint8 and spec.saturates:
        while instructions[last].name == "relu":
            (last,) = instructions[last].inputs
        has_relu = any(each.name in ("relu", "relu6") for each in instructions[: last + 1])
        if has_relu and last not in spec.integer_instructions:
            return Expression((*instructions, Instruction("plus_zero", (last,)))), len(instructions)
    return spec.expression, last


def functor(spec: EpilogueSpec, filters: int, name: str = "Epilogue") -> str:
    count, (expression, last), integers = len(spec.operands), _stored(spec), spec.integer_instructions
    accumulator = spec.accumulator_type.cuda_name
    visits = "".join(f"    visit({_operand_type(spec, index, filters)}{{}});\n" for index in range(count))
    return f"""struct {name} {{
  using Compute = Config::Compute;
  using Value = {"i32" if last in integers else "Compute"};
  static constexpr int OPERANDS = {count};

  template <class Visit>
  static DEVICE void each_operand([[maybe_unused]] Visit visit) {{
{visits}  }}

  static DEVICE Value apply({accumulator} acc, const OperandValues<Compute, OPERANDS>& operands,
                            const Compute* scalars) {{
{statements(expression, last, integers, "operands.floats")}  }}
}};

"""
