"""Prints the inline assembly of one wgmma instruction, whose operand list grows with the tile."""

from convsmith.spec.dtype import DType


def wgmma_wrapper(a: DType, b: DType, width: int, a_transposed: bool, b_transposed: bool) -> str:
    """The specialisation of ptx::wgmma for these types and this width. Only 16-bit operands can be transposed."""
    count, size = width // 2, a.size_bytes
    accumulator_type, constraint = ("i32", "r") if a.is_integer else ("f32", "f")
    transposed = "0, 0" if size != 2 else f"{int(a_transposed)}, {int(b_transposed)}"
    types = ".".join(
        {"i32": "s32", "i8": "s8"}.get(name, name) for name in (accumulator_type, *map(_factor_name, (a, b)))
    )
    immediates = "" if a.is_integer else f", 1, 1, {transposed}" if size == 2 else ", 1, 1"
    registers, operands = _accumulators(count, constraint)
    return f"""template <>
DEVICE void ptx::wgmma<{a.cuda_name}, {b.cuda_name}, {width}, {transposed}, {accumulator_type}>(
    {accumulator_type} (&d)[{count}], u64 a, u64 b, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{width}k{32 // size}.{types} {{"
      "{registers}}}, %{count}, %{count + 1}, p{immediates}; }}"
      : {operands}
      : "l"(a), "l"(b), "r"(int(accumulate)));
}}
"""


def wgmma_from_registers_wrapper(dtype: DType, width: int, b_transposed: bool) -> str:
    """The specialisation of ptx::wgmma_from_registers for this type and width."""
    count, name = width // 2, dtype.cuda_name
    registers, operands = _accumulators(count, "f")
    a = ", ".join(f"%{count + i}" for i in range(4))
    return f"""template <>
DEVICE void ptx::wgmma_from_registers<{name}, {width}, {int(b_transposed)}>(
    f32 (&d)[{count}], const u32 (&a)[4], u64 b) {{
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{name}.{name} {{"
      "{registers}}}, {{{a}}}, %{count + 4}, 1, 1, 1, {int(b_transposed)};"
      : {operands}
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"""


def _accumulators(count: int, constraint: str) -> tuple[str, str]:
    """Their list in the instruction, and their list among its operands."""

    def wrapped(items: list[str], separator: str) -> str:
        return separator.join(", ".join(items[i : i + 8]) for i in range(0, count, 8))

    registers = wrapped([f"%{i}" for i in range(count)], ', "\n      "')
    return registers, wrapped([f'"+{constraint}"(d[{i}])' for i in range(count)], ",\n        ")


def _factor_name(dtype: DType) -> str:
    return "tf32" if dtype is DType.float32 else dtype.cuda_name
