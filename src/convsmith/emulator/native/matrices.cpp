// The matrix instructions. The lane maps follow the PTX manual's fragment figures, and share
// nothing with the kernels. There, "group" is lane / 4 and "member" is lane % 4.
#include <cmath>

#include "machine.hpp"

namespace emulator {
namespace {

int size_of(EmulatedType type) { return type == EmulatedType::tf32 ? 4 : type <= EmulatedType::bf16 ? 2 : 1; }

// The elements of some words, `stride` apart.
void unpack(const u32* words, int count, EmulatedType type, float* out, int stride) {
  const int size = size_of(type);
  for (int byte = 0; byte < 4 * count; byte += size, out += stride) {
    *out = emulated_upcast(words[byte / 4] >> byte % 4 * 8, type);
  }
}

// Where element i of a lane's accumulator lies in its warp's 16 rows: the same for mma and for wgmma.
int sum_row(int lane, int i) { return lane / 4 + (i & 2 ? 8 : 0); }
int sum_column(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + (i & 1); }

constexpr int MAX_TERMS = 32;

// A lane's words of A go down the rows first. Each is the `member`-th of 16 bytes along K.
void unpack_a(const u32* words, int lane, int bytes, EmulatedType type, float (&a)[16][MAX_TERMS]) {
  for (int i = 0; i < bytes / 8; ++i) {
    unpack(words + i, 1, type, &a[lane / 4 + i % 2 * 8][(i / 2 * 16 + lane % 4 * 4) / size_of(type)], 1);
  }
}

// sums[16][n] += a[16][k] * b[k][n]. Integer accumulators are held as float bits; one instruction's sum is exact.
void multiply(float* __restrict sums, const float (&a)[16][MAX_TERMS], const float* __restrict b, int n, int k,
              bool integers) {
  for (int row = 0; row < 16; ++row, sums += n) {
    float own[256];
    std::fill_n(own, n, 0.0f);
    for (int term = 0; term < k; ++term) {
      for (int column = 0; column < n; ++column) own[column] += a[row][term] * b[term * n + column];
    }
    for (int column = 0; column < n; ++column) {
      float& sum = sums[column];
      sum = integers ? __builtin_bit_cast(float, __builtin_bit_cast(u32, sum) + int(own[column])) : sum + own[column];
    }
  }
}

// A wgmma operand in shared memory. What is read of it is held until the instruction is awaited.
struct Descriptor {
  u32 start, leading_offset, stride_offset, span;

  Descriptor(const Thread& thread, u64 bits)
      : start((bits & 0x3fff) << 4),
        leading_offset((bits >> 16 & 0x3fff) << 4),
        stride_offset((bits >> 32 & 0x3fff) << 4),
        span(256 >> (bits >> 62)) {
    if (bits >> 62 == 0 || (bits >> 49 & 7)) fault(thread, "uses a wgmma descriptor that is not modelled: 0x%lx", bits);
  }

  void read_piece(const Thread& thread, u32 offset, EmulatedType type, Product& product, float* out, int stride) const {
    const u32 address = swizzled(start + offset, span);
    u32 words[4];
    std::memcpy(words, hold(thread, address, 16), 16);
    product.operands.push_back(address);
    unpack(words, 4, type, out, stride);
  }
};

// The 32 bytes of one row of a K-major operand.
void read_operand_row(const Thread& thread, u64 bits, int row, EmulatedType type, Product& product, float* out,
                      int stride) {
  const Descriptor operand(thread, bits);
  for (int piece = 0; piece < 2; ++piece) {
    const u32 offset = row / 8 * operand.stride_offset + row % 8 * operand.span + piece * 16;
    operand.read_piece(thread, offset, type, product, out + piece * 16 / size_of(type) * stride, stride);
  }
}

// A k-block of 8 rows of an MN-major operand. There the leading offset leads to the next span of rows, and the
// stride offset to the next 8 values of k.
void read_transposed_rows(const Thread& thread, u64 bits, int row, EmulatedType type, Product& product, float* out,
                          int stride) {
  const Descriptor operand(thread, bits);
  const u32 along = 2 * row / operand.span * operand.leading_offset + 2 * row % operand.span;
  for (int term = 0; term < 16; ++term) {
    const u32 offset = along + term / 8 * operand.stride_offset + term % 8 * operand.span;
    operand.read_piece(thread, offset, type, product, out + term * stride, 1);
  }
}

struct WgmmaArguments {
  float* d;
  const u32* a_registers;
  u64 a, b;
  bool accumulate;
};

// Takes the accumulators out of the threads' registers, unless an instruction in flight already has.
Accumulator& claim_accumulator(Warp& warp, WgmmaArguments* const* lanes, int n) {
  Accumulator& accumulator = warp.accumulators[lanes[0]->d];
  if (accumulator.in_flight++) return accumulator;
  if (!warp.fenced) fault(warp.lanes[0], "issues a wgmma with no wgmma.fence since its registers were last in use");
  accumulator.sums.resize(16 * n);
  for (int lane = 0; lane < WARP; ++lane) {
    float* const d = accumulator.registers[lane] = lanes[lane]->d;
    for (int i = 0; i < n / 2; ++i) accumulator.sums[sum_row(lane, i) * n + sum_column(lane, i)] = d[i];
    std::fill_n(d, n / 2, NAN);
  }
  return accumulator;
}

void retire(Warp& warp, const Product& product) {
  for (const auto& [word, value] : product.registers) {
    if (*word != value) fault(warp.lanes[0], "changes a register that a wgmma in flight reads");
  }
  for (const u32 address : product.operands) let_go(warp.lanes[0], address, 16);
  Accumulator& accumulator = warp.accumulators[product.accumulator];
  if (--accumulator.in_flight) return;
  const int n = accumulator.sums.size() / 16;
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0; i < n / 2; ++i)
      accumulator.registers[lane][i] = accumulator.sums[sum_row(lane, i) * n + sum_column(lane, i)];
  }
  warp.accumulators.erase(product.accumulator);
  warp.fenced = false;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

// Lane 8m + r names row r of matrix m; each lane receives elements 2 * member and the next, of row `group`, or if
// `transposed` of that column.
void emulated_ldmatrix(unsigned* registers, unsigned row, bool transposed) {
  struct {
    u32* registers;
    u32 row;
  } own{registers, row};
  warp_wide("ldmatrix", own, [=](Warp& warp, auto lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
      const Thread& thread = warp.lanes[lane];
      check_alignment(thread, "ldmatrix", lanes[lane]->row, 16);
      const u8* const data = read_shared(thread, *thread.block, lanes[lane]->row, 16);
      for (int column = 0; column < 8; ++column) {
        const int group = transposed ? column : lane % 8, element = transposed ? lane % 8 : column;
        u32* const pair = &lanes[4 * group + element / 2]->registers[lane / 8];
        std::memcpy(reinterpret_cast<u16*>(pair) + element % 2, data + 2 * column, 2);
      }
    }
  });
}

// The reverse, with each matrix transposed: the stored row r is the fragment's column r.
void emulated_stmatrix_transposed(unsigned row, const unsigned* registers) {
  struct {
    const u32* registers;
    u32 row;
  } own{registers, row};
  warp_wide("stmatrix", own, [](Warp& warp, auto lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
      const int matrix = lane / 8, column = lane % 8;
      u16 values[8];
      for (int group = 0; group < 8; ++group) {
        values[group] = lanes[4 * group + column / 2]->registers[matrix] >> column % 2 * 16;
      }
      check_alignment(warp.lanes[lane], "stmatrix", lanes[lane]->row, 16);
      std::memcpy(write_shared(warp.lanes[lane], lanes[lane]->row, 16), values, 16);
    }
  });
}

// As with A, a lane's word of B is the `member`-th of 16 bytes along K.
void emulated_mma(void* d, const unsigned* a, const unsigned* b, int bytes, EmulatedTypes types) {
  struct {
    float* d;
    const u32 *a, *b;
  } own{static_cast<float*>(d), a, b};
  warp_wide("mma.sync", own, [=](Warp&, auto lanes) {
    const int size = size_of(types.a);
    const bool in_pairs = types.sum == EmulatedType::f16;
    float left[16][MAX_TERMS], right[MAX_TERMS * 8], sums[16 * 8];
    for (int lane = 0; lane < WARP; ++lane) {
      const int group = lane / 4;
      unpack_a(lanes[lane]->a, lane, bytes, types.a, left);
      for (int half = 0; half < bytes / 16; ++half) {
        const int term = (16 * half + lane % 4 * 4) / size;
        unpack(lanes[lane]->b + half, 1, types.b, right + term * 8 + group, 8);
      }
      float values[4];
      if (in_pairs) unpack(reinterpret_cast<u32*>(lanes[lane]->d), 2, types.sum, values, 1);
      else std::memcpy(values, lanes[lane]->d, sizeof values);
      for (int i = 0; i < 4; ++i) sums[sum_row(lane, i) * 8 + sum_column(lane, i)] = values[i];
    }
    multiply(sums, left, right, 8, bytes / size, types.sum == EmulatedType::i32);
    for (int lane = 0; lane < WARP; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const float sum = sums[sum_row(lane, i) * 8 + sum_column(lane, i)];
        if (in_pairs) reinterpret_cast<u16*>(lanes[lane]->d)[i] = emulated_downcast(sum, types.sum);
        else lanes[lane]->d[i] = sum;
      }
    }
  });
}

// Each warp of the warpgroup does its own 16 rows, at its own pace: one warp's wait says nothing of the others.
// A comes from `a_registers` if there are any, and otherwise from the descriptor `a`.
void emulated_wgmma(void* d, int n, const unsigned* a_registers, unsigned long long a, unsigned long long b,
                    bool accumulate, EmulatedTypes types, bool a_transposed, bool b_transposed) {
  WgmmaArguments own{static_cast<float*>(d), a_registers, a, b, accumulate};
  warp_wide("wgmma", own, [=](Warp& warp, auto lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
      if (lanes[lane]->a != a || lanes[lane]->b != b || lanes[lane]->accumulate != accumulate) {
        fault(warp.lanes[lane], "disagrees with its warp on the operands of a wgmma");
      }
    }
    const Thread& thread = warp.lanes[0];
    Accumulator& accumulator = claim_accumulator(warp, lanes, n);
    if (!accumulate) std::fill(accumulator.sums.begin(), accumulator.sums.end(), 0.0f);

    Product product{lanes[0]->d};
    const int terms = 32 / size_of(types.a);
    float left[16][MAX_TERMS], right[MAX_TERMS * 256];
    if (a_registers) {
      for (int lane = 0; lane < WARP; ++lane) {
        const u32* const words = lanes[lane]->a_registers;
        unpack_a(words, lane, 32, types.a, left);
        for (int i = 0; i < 4; ++i) product.registers.emplace_back(words + i, words[i]);
      }
    } else {
      float by_term[MAX_TERMS * 16];
      const int first_row = thread.index / WARP % 4 * 16;
      for (int row = 0; row < 16; row += a_transposed ? 8 : 1) {
        (a_transposed ? read_transposed_rows : read_operand_row)(thread, a, first_row + row, types.a, product,
                                                                 by_term + row, 16);
      }
      for (int i = 0; i < terms * 16; ++i) left[i % 16][i / 16] = by_term[i];
    }
    for (int column = 0; column < n; column += b_transposed ? 8 : 1) {
      (b_transposed ? read_transposed_rows : read_operand_row)(thread, b, column, types.b, product, right + column, n);
    }
    multiply(accumulator.sums.data(), left, right, n, terms, types.sum == EmulatedType::i32);
    warp.products.open.push_back(std::move(product));
  });
}

void emulated_wgmma_fence() {
  int nothing;
  warp_wide("wgmma.fence", nothing, [](Warp& warp, auto) { warp.fenced = true; });
}

void emulated_wgmma_commit() {
  int nothing;
  warp_wide("wgmma.commit_group", nothing, [](Warp& warp, auto) { warp.products.commit(); });
}

void emulated_wgmma_wait(int pending) {
  warp_wide("wgmma.wait_group", pending, [=](Warp& warp, auto) {
    warp.products.wait(pending, [&](const Product& product) { retire(warp, product); });
    order_lanes(warp);
  });
}
