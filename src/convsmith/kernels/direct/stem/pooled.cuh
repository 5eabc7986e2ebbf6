// The stem family with a max pool of stride 2 in its epilogue. Only the pool's result is stored.
//
// A warp computes the strip of the convolution's outputs that its windows cover, and pools it in registers: first down
// each column, and then across the lanes. Where windows overlap, so do the strips, by one row and one column.
//
// The pool's padding is stated as further outputs of the convolution, which are left out of every maximum. TILE_H and
// TILE_W are the steps from tile to tile, and the patch is large enough for the overlap.
//
// Config:
//   POOL_R, POOL_S: the height and the width of the pool's window, 2 or 3.
//   POOL_TOP, POOL_LEFT: the pool's padding before each axis.
//   POOLS_FIRST: whether the epilogue never decreases. It then runs after the pool, on a quarter of the values.
// Params:
//   pool_h, pool_w: the height and the width of the pool's input, without that padding.
#include "core/shuffle.cuh"
#include "direct/stem/tile_op.cuh"

template <class Config, class Epilogue>
struct PooledStem : StemFprop<Config, Epilogue> {
  using Stem = StemFprop<Config, Epilogue>;
  using Fragment = typename Stem::Fragment;
  using Out = Output<Config, Epilogue, Fragment::RUN>;
  using Stem::params;
  static constexpr int RUN = Fragment::RUN;
  // The pool's outputs in one strip.
  static constexpr int ROWS = (Config::WARP_H - Config::POOL_R) / 2 + 1, COLUMNS = (16 - Config::POOL_S) / 2 + 1;
  static constexpr u32 ACROSS = Config::TILE_W / (2 * COLUMNS), DOWN = Config::TILE_H / (2 * ROWS);

  DEVICE void compute(const char* weights, const char* patch, int n, const OutputTile<Config>& tile) const {
#pragma unroll 1
    for (u32 strip = threadIdx.x / 32; strip < ACROSS * DOWN; strip += Config::THREADS / 32) {
      const int left = strip % ACROSS * 2 * COLUMNS, top = strip / ACROSS * 2 * ROWS;
      if (!tile.pixel(params, n, top, left).valid) continue;
      Fragment fragment{};
      Stem::mma(fragment, Phase<Config>{}, weights,
                patch + top * Config::STEP_H * Config::Patch::ROW_BYTES + left * Stem::WINDOW_BYTES);

      typename Out::Channels runs[Fragment::RUNS];
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        runs[j] = Out::channels(params, 0, Stem::first_filter() + (4 * j + threadIdx.x % 4) * RUN);
      }
      Strip values[Fragment::RUNS];
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) read(fragment, j, runs[j], values[j]);
      leave_out_padding(values, tile.p + top - Config::POOL_TOP, tile.q + left - Config::POOL_LEFT);
#pragma unroll
      for (int i = 0; i < ROWS * Fragment::RUNS; ++i) {
        const int row = i / Fragment::RUNS, j = i % Fragment::RUNS;
        pool_and_store(values[j], row, runs[j], {n, (tile.p + top) / 2 + row, (tile.q + left) / 2});
      }
    }
  }

 private:
  using Value = conditional_t<Config::POOLS_FIRST, typename Config::Accumulator, typename Out::Value>;
  using Strip = Value[2 * Config::WARP_H][RUN];  // one run of filters, at the columns `quad` and `quad + 8` of each row

  static DEVICE int quad() { return threadIdx.x % 32 / 4; }

  DEVICE void read(const Fragment& fragment, int run, const typename Out::Channels& channels, Strip& values) const {
#pragma unroll
    for (int i = 0; i < 2 * Config::WARP_H; ++i) {
      if constexpr (Config::POOLS_FIRST) {
        fragment.read(i, run, values[i]);
      } else {
        typename Config::Accumulator acc[RUN];
        fragment.read(i, run, acc);
        Out::apply(params, Pixel<Config>{}, channels, acc, values[i]);
      }
    }
  }

  // For a strip that begins at row h and column w of the pool's input. Most strips have no padding.
  DEVICE void leave_out_padding(Strip (&values)[Fragment::RUNS], int h, int w) const {
    if (h >= 0 && w >= 0 && h + Config::WARP_H <= params.pool_h && w + 16 <= params.pool_w) return;
#pragma unroll
    for (int i = 0; i < 2 * Config::WARP_H; ++i) {
      if (within(h + i / 2, params.pool_h) && within(w + quad() + i % 2 * 8, params.pool_w)) continue;
#pragma unroll
      for (int k = 0; k < Fragment::RUNS * RUN; ++k) values[k / RUN][i][k % RUN] = lowest();
    }
  }

  // `pixel` is the first of the pool's outputs in this row of the strip.
  DEVICE void pool_and_store(const Strip& values, int row, const typename Out::Channels& channels,
                             Pixel<Config> pixel) const {
    Value pooled[RUN];
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      Value columns[] = {values[4 * row][k], values[4 * row + 1][k]};
#pragma unroll
      for (int i = 2; i < 2 * Config::POOL_R; ++i)
        columns[i % 2] = ptx::maximum(columns[i % 2], values[4 * row + i][k]);
      pooled[k] = across_lanes(columns);
    }
    const int column = quad() / 2 + quad() % 2 * 4;
    pixel.q += column;
    if (column >= COLUMNS || 2 * pixel.p >= params.p.value || 2 * pixel.q >= params.q.value) return;
    if constexpr (Config::POOLS_FIRST) {
      typename Out::Value results[RUN];
      Out::apply(params, pixel, channels, pooled, results);
      Out::store(params, pixel.offset_in(params.y), channels, results);
    } else {
      Out::store(params, pixel.offset_in(params.y), channels, pooled);
    }
  }

  // Neighbouring quads swap a column, so that an even quad holds two adjacent ones of the strip's left half, and an odd
  // quad two of its right half. A third column is the first of the next window.
  static DEVICE Value across_lanes(const Value (&columns)[2]) {
    const bool is_odd = quad() % 2;
    const Value received = shuffle_xor(is_odd ? columns[0] : columns[1], 4);
    const Value first = is_odd ? received : columns[0], second = is_odd ? columns[1] : received;
    if constexpr (Config::POOL_S == 2) return ptx::maximum(first, second);
    const int next_quad = quad() == 6 ? 1 : (quad() + 2) % 8;
    return ptx::maximum(ptx::maximum(first, second), shuffle(first, 4 * next_quad + threadIdx.x % 4));
  }

  static DEVICE Value lowest() {
    if constexpr (is_integer<Value>) return -2147483647 - 1;
    else return bit_cast<f32>(0xff800000u);  // minus infinity
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  direct_fprop<Config, PooledStem<Config, Epilogue>>(params);
}
