"""Prints the inline assembly of one wgmma instruction, whose operand list grows with the tile."""

from convsmith.spec.dtype import DType


def wgmma_wrapper(a: DType, b: DType, width: int, a_transposed: bool, b_transposed: bool) -> str:
    """The specialisation of ptx::wgmma for these types and this width. Only 16-bit operands can be transposed."""
    count, accumulator_type = width // 2, _accumulator_name(a)
    transposed = "0, 0" if a.size_bytes != 2 else f"{int(a_transposed)}, {int(b_transposed)}"
    registers, operands = _accumulators(count, a)
    return f"""template <>
DEVICE void ptx::wgmma<{a.cuda_name}, {b.cuda_name}, {width}, {transposed}, {accumulator_type}>(
    {accumulator_type} (&d)[{count}], u64 a, u64 b, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "
      "{_instruction(a, b, width)} {{"
      "{registers}}}, %{count}, %{count + 1}, p{_immediates(a, transposed)}; }}"
      : {operands}
      : "l"(a), "l"(b), "r"(int(accumulate)));
}}
"""


def wgmma_from_registers_wrapper(a: DType, b: DType, width: int, b_transposed: bool) -> str:
    """The specialisation of ptx::wgmma_from_registers for these types and this width."""
    count, accumulator_type, transposed = width // 2, _accumulator_name(a), str(int(b_transposed))
    registers, operands = _accumulators(count, a)
    fragment = ", ".join(f"%{count + i}" for i in range(4))
    return f"""template <>
DEVICE void ptx::wgmma_from_registers<{a.cuda_name}, {b.cuda_name}, {width}, {transposed}, {accumulator_type}>(
    {accumulator_type} (&d)[{count}], const u32 (&a)[4], u64 b) {{
  asm volatile(
      "{_instruction(a, b, width)} {{"
      "{registers}}}, {{{fragment}}}, %{count + 4}, 1{_immediates(a, transposed)};"
      : {operands}
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"""


def _accumulator_name(factor: DType) -> str:
    return "i32" if factor.is_integer else "f32"


def _instruction(a: DType, b: DType, width: int) -> str:
    in_ptx = {"i32": "s32", "i8": "s8"}
    factors = ("tf32" if each is DType.float32 else each.cuda_name for each in (a, b))
    types = ".".join(in_ptx.get(name, name) for name in (_accumulator_name(a), *factors))
    return f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // a.size_bytes}.{types}"


def _immediates(factor: DType, transposed: str) -> str:
    """Floats take a sign for each factor, and those of 16 bits then say which factors are transposed."""
    return "" if factor.is_integer else f", 1, 1, {transposed}" if factor.size_bytes == 2 else ", 1, 1"


def _accumulators(count: int, factor: DType) -> tuple[str, str]:
    """Their list in the instruction, and their list among its operands."""

    def wrapped(items: list[str], separator: str) -> str:
        return separator.join(", ".join(items[i : i + 8]) for i in range(0, count, 8))

    registers, constraint = wrapped([f"%{i}" for i in range(count)], ', "\n      "'), "r" if factor.is_integer else "f"
    return registers, wrapped([f'"+{constraint}"(d[{i}])' for i in range(count)], ",\n        ")
