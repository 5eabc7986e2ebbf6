// The accumulator layout of tensor cores, which mma.sync and wgmma share. A fragment is a warp's 16 rows by N columns,
// of which each lane holds N / 2 elements.

// Where element i of a lane's fragment lies. The four lanes of a quad share two rows.
DEVICE constexpr int fragment_half(int i) { return i / 2 % 2; }
DEVICE constexpr int fragment_column(int i) { return i / 4 * 8 + i % 2; }
DEVICE int lane_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
DEVICE int lane_column() { return threadIdx.x % 4 * 2; }

// Rounds a fragment to 16 bits. Each 16 of its columns are then one k-block of an MMA's A operand.
template <class Element, int K_BLOCKS>
DEVICE void pack_fragment(const f32 (&fragment)[8 * K_BLOCKS], u32 (&packed)[K_BLOCKS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * K_BLOCKS; ++i) {
    packed[i / 4][i % 4] = ptx::downcast_pair<Element>(fragment[2 * i], fragment[2 * i + 1]);
  }
}
