// The mma family of attention: both products on tensor cores through mma.sync, for float16 and bfloat16.
//
// Config:
//   MMA_BYTES: the bytes along the reduction in one instruction. It is 16 on Turing, and 32 later.
#include "attention/multistage/mainloop.cuh"

template <class Config>
struct MmaAttentionAtom {
  static constexpr int FRAGMENTS = Config::FRAGMENTS, KEY_PITCH = Config::KEY_PITCH, VALUE_PITCH = Config::VALUE_PITCH;
  using Scores = f32[Config::TILE_KEYS / 2];
  using Results = f32[Config::TILE_VALUES / 2];

  static DEVICE void scores(const char* queries, const char* keys, Scores (&scores)[FRAGMENTS]) {
    const u32 lane = threadIdx.x % 32;
    const u32 query_row = ptx::shared_address(queries) + lane % 16 * KEY_PITCH + lane / 16 * 16;
    const u32 key_row = ptx::shared_address(keys) + (lane / 16 * 8 + lane % 8) * KEY_PITCH + lane / 8 % 2 * 16;
#pragma unroll(Config::WIDTH <= 128 ? 8 : 4)
    for (int byte = 0; byte < KEY_PITCH - 16; byte += 32) {
      u32 a[FRAGMENTS][4];
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f) ptx::ldmatrix_x4(a[f], query_row + 16 * f * KEY_PITCH + byte);
#pragma unroll
      for (int key = 0; key < Config::TILE_KEYS; key += 16) {
        u32 b[4];
        ptx::ldmatrix_x4(b, key_row + key * KEY_PITCH + byte);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) mma_16_columns(scores[f] + key / 2, a[f], b);
      }
    }
  }

  static DEVICE void accumulate(const Scores (&weights)[FRAGMENTS], const char* values, Results (&results)[FRAGMENTS]) {
    const u32 lane = threadIdx.x % 32;
    const u32 value_row = ptx::shared_address(values) + lane % 16 * VALUE_PITCH + lane / 16 * 16;
    u32 a[FRAGMENTS][Config::TILE_KEYS / 16][4];
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) pack_fragment<typename Config::Element>(weights[f], a[f]);
    unrolled<Config::TILE_KEYS / 16>([&](auto each) {
      constexpr int K_BLOCK = decltype(each)::VALUE;
#pragma unroll
      for (int column = 0; column < Config::TILE_VALUES; column += 16) {
        u32 b[4];
        ptx::ldmatrix_x4_transposed(b, value_row + 16 * K_BLOCK * VALUE_PITCH + 2 * column);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) mma_16_columns(results[f] + column / 2, a[f][K_BLOCK], b);
      }
    });
  }

 private:
  // Accumulates one k-block into 16 columns of a fragment.
  static DEVICE void mma_16_columns(f32* fragment, const u32 (&a)[4], const u32 (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      f32(&acc)[4] = reinterpret_cast<f32(&)[4]>(fragment[4 * i]);
      if constexpr (Config::MMA_BYTES == 32) {
        ptx::mma_32_bytes<typename Config::Element>(acc, a, b[2 * i], b[2 * i + 1]);
      } else {
        ptx::mma_16_bytes(acc, a[0], a[1], b[2 * i]);
        ptx::mma_16_bytes(acc, a[2], a[3], b[2 * i + 1]);
      }
    }
  }
};

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  MultistageAttention<Config, MmaAttentionAtom<Config>>{params}.run();
}
