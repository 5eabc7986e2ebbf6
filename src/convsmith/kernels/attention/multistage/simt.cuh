// The simt family of attention: plain multiply-adds, for float32, float64, and bfloat16 on Turing. Nothing is rounded
// to fewer bits than the compute type has.
#include "attention/multistage/mainloop.cuh"

template <class Config>
struct SimtAttentionAtom {
  using Element = typename Config::Element;
  using Compute = typename Config::Compute;
  static constexpr int FRAGMENTS = Config::FRAGMENTS, KEY_PITCH = Config::KEY_PITCH, VALUE_PITCH = Config::VALUE_PITCH;
  static constexpr int ROWS = 2 * FRAGMENTS;  // of one lane
  using Scores = Compute[Config::TILE_KEYS / 2];
  using Results = Compute[Config::TILE_VALUES / 2];

  // A lane reads 16 bytes of each of its queries and keys at a time.
  static DEVICE void scores(const char* queries, const char* keys, Scores (&scores)[FRAGMENTS]) {
    constexpr int RUN = 16 / sizeof(Element);
#pragma unroll 2
    for (int byte = 0; byte < KEY_PITCH - 16; byte += 16) {
      Compute query[ROWS][RUN];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) read_run<Element>(queries + lane_row(row) * KEY_PITCH + byte, query[row]);
#pragma unroll
      for (int column = 0; column < Config::TILE_KEYS / 4; ++column) {
        const int first = column / 2 * 4 + column % 2;  // its element in the upper row of a fragment
        Compute key[RUN];
        read_run<Element>(keys + (lane_column() + fragment_column(first)) * KEY_PITCH + byte, key);
#pragma unroll
        for (int i = 0; i < RUN * ROWS; ++i) {
          Compute& score = scores[i % ROWS / 2][first + i % 2 * 2];
          score = ptx::fma(query[i % ROWS][i / ROWS], key[i / ROWS], score);
        }
      }
    }
  }

  // A row's weights are spread over the lanes of a quad, so each lane in turn hands its own to the other three.
  static DEVICE void accumulate(const Scores (&weights)[FRAGMENTS], const char* values, Results (&results)[FRAGMENTS]) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
      const char* const own_values = values + 2 * owner * VALUE_PITCH + lane_column() * sizeof(Element);
      unrolled<Config::TILE_KEYS / 4>([&](auto each) {
        constexpr int FIRST = decltype(each)::VALUE / 2 * 4 + decltype(each)::VALUE % 2;
        Compute weight[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          weight[row] = shuffle(weights[row / 2][FIRST + row % 2 * 2], threadIdx.x % 32 / 4 * 4 + owner);
        }
#pragma unroll
        for (int column = 0; column < Config::TILE_VALUES; column += 8) {
          Compute value[2];
          read_run<Element>(own_values + fragment_column(FIRST) * VALUE_PITCH + column * sizeof(Element), value);
#pragma unroll
          for (int i = 0; i < 2 * ROWS; ++i) {
            Compute& result = results[i / 4][column / 2 + i % 4];
            result = ptx::fma(weight[i / 2], value[i % 2], result);
          }
        }
      });
    }
  }
};

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  MultistageAttention<Config, SimtAttentionAtom<Config>>{params}.run();
}
