// What every kernel with wgmma needs: descriptors of operands in shared memory, and a workaround for one compiler.

// Where an MMA operand lies in shared memory. The swizzle follows the absolute address, so the first row may be any row
// of a stage.
struct SmemOperand {
  u32 address;
  u32 stride_bytes;        // from one group of 8 rows to the next
  u32 leading_bytes = 16;  // for a transposed operand: from one box to the next
  int shift_bytes = 0;     // is added to the address, and kept apart from it because it is often a constant
};

// wgmma's shared-memory matrix descriptor, for swizzled rows of ROW_BYTES. It counts addresses in units of 16 bytes.
template <int ROW_BYTES>
DEVICE u64 matrix_descriptor(SmemOperand operand) {
  constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  const u64 descriptor = SWIZZLE << 62 | u64(operand.stride_bytes >> 4) << 32 | operand.leading_bytes >> 4 << 16 |
                         (operand.address & 0x3ffff) >> 4;
  return descriptor + (operand.shift_bytes >> 4);
}

// A tile's first wgmma ignores its accumulators, so they need no initial value. The ptxas of CUDA 12.8 takes such an
// undefined register for a write in the middle of the pipeline, and then serialises every wgmma (its warning C7515).
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
constexpr bool PTXAS_NEEDS_ZEROED_ACCUMULATORS = true;
#else
constexpr bool PTXAS_NEEDS_ZEROED_ACCUMULATORS = false;
#endif
