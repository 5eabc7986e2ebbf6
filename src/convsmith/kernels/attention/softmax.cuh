// The online softmax of a warp's 16 queries. It sees one tile of scores at a time, from the last keys to the first.
//
// Each row keeps its maximum so far, and the sum of its weights relative to that maximum. When the maximum rises, the
// sum and the caller's partial result are scaled down. The last tile comes first, so that only this one call has to
// deal with the end of the keys, and it can stand before the mainloop.
//
// Config:
//   FOLDS_SCALE: whether scaling a score and subtracting the maximum are one multiply-add. It needs a positive scale
//     and no mask. Otherwise the maximum is subtracted exactly, which a mask of -1e9 on a whole row requires.
//   VALID_KEYS: how many columns of the last tile are known at compile time to be keys.
//   MASK_VECTOR: the elements of the mask in one load, 1 or 2.
//   ZEROES_MASKED_ROWS: whether a query that sees no key gives zeros, and not NaN.
// Params:
//   scale: the factor of the scores. If FOLDS_SCALE, it includes log2(e).
#include "attention/tile.cuh"
#include "core/shuffle.cuh"

template <class Config>
struct OnlineSoftmax {
  using Params = typename Config::Params;
  using Compute = typename Config::Compute;
  using Scores = Compute[Config::TILE_KEYS / 2];
  static constexpr int COUNT = Config::TILE_KEYS / 2;
  static constexpr Compute LOWEST = sizeof(Compute) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

  // The maximum starts finite, so that scores of minus infinity give weights of zero, and not NaN.
  Compute maximum[2] = {LOWEST, LOWEST};
  Compute sum[2] = {};  // of this lane's columns only, until `finish`
  Compute residue[2] = {};
  Compute correction[2];

  // Replaces the scores of the keys from `first_key` on with their weights, which are not yet divided by their sum.
  template <bool LAST_TILE>
  DEVICE void update(const Params& params, const AttentionTile<Config>& tile, int first_query, int first_key,
                     Scores& scores) {
    if constexpr (!Config::FOLDS_SCALE) scale_and_mask<LAST_TILE>(params, tile, first_query, first_key, scores);
    if constexpr (Config::CAUSAL) {
      if (LAST_TILE || first_key + Config::TILE_KEYS - 1 > first_query) {
        hide_from<0>(first_key, scores,
                     [&](int half) { return math::min(first_query + lane_row(half) + 1, params.keys); });
      }
    } else if constexpr (LAST_TILE) {
      hide_from<Config::VALID_KEYS>(first_key, scores, [&](int) { return params.keys; });
    }

    Compute tile_maximum[2];
    reduce_rows(scores, tile_maximum, [](Compute a, Compute b) { return ptx::maximum(a, b); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Compute highest = ptx::maximum(maximum[half], tile_maximum[half]);
      highest = ptx::maximum(highest, shuffle_xor(highest, 1));
      highest = ptx::maximum(highest, shuffle_xor(highest, 2));
      if constexpr (Config::FOLDS_SCALE) exponentiate_folded(params.scale[0], half, highest, scores);
      else exponentiate(half, highest, scores);
      maximum[half] = highest;
    }

    Compute tile_sum[2];
    reduce_rows(scores, tile_sum, [](Compute a, Compute b) { return a + b; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum[half] = LAST_TILE ? tile_sum[half] : ptx::fma(sum[half], correction[half], tile_sum[half]);
    }
  }

  // Sets the correction to the reciprocal of each row's sum.
  DEVICE void finish() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Compute total = sum[half] + shuffle_xor(sum[half], 1);
      total += shuffle_xor(total, 2);
      if constexpr (sizeof(Compute) == 4) correction[half] = ptx::reciprocal(total);
      else correction[half] = 1 / total;
      if (Config::ZEROES_MASKED_ROWS && total == 0) correction[half] = 0;
    }
  }

  // Applies the correction of the latest `update` or `finish` to a fragment of the result.
  template <int N>
  DEVICE void rescale(Compute (&result)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] *= correction[fragment_half(i)];
  }

 private:
  static DEVICE f32 natural_exp(f32 x) { return ptx::exp2(x * 1.442695041f); }
  static DEVICE f64 natural_exp(f64 x) { return ptx::exp(x); }

  DEVICE void exponentiate(int half, Compute highest, Scores& scores) {
    correction[half] = natural_exp(maximum[half] - highest);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (fragment_half(i) == half) scores[i] = natural_exp(scores[i] - highest);
    }
  }

  // The product of the maximum and the scale is rounded, which multiplies all the row's weights by 2^residue. The
  // correction accounts for that. A product above 2^23 would leave a residue that can overflow a 16-bit weight, so the
  // row's scale is then lowered. Such scores are so large that their own rounding errors are as big as that change.
  DEVICE void exponentiate_folded(f32 scale, int half, f32 highest, Scores& scores) {
    const u32 magnitude = bit_cast<u32>(ptx::maximum(ptx::abs(highest), 1.0f));
    const f32 row_scale = ptx::minimum(scale, bit_cast<f32>(0x8a800000 - magnitude));  // about 2^23 / magnitude
    const f32 offset = ptx::fma(-highest, row_scale, 0.0f), new_residue = ptx::fma(highest, row_scale, offset);
    correction[half] = ptx::exp2(ptx::fma(maximum[half] - highest, scale, new_residue - residue[half]));
    residue[half] = new_residue;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (fragment_half(i) == half) scores[i] = ptx::exp2(ptx::fma(scores[i], row_scale, offset));
    }
  }

  // Of this lane's columns. Each row has two chains of operations, which hide each other's latency.
  template <class Combine>
  static DEVICE void reduce_rows(const Scores& scores, Compute (&rows)[2], Combine combine) {
    Compute chains[] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < COUNT; ++i) chains[i % 4] = combine(chains[i % 4], scores[i]);
    rows[0] = combine(chains[0], chains[1]);
    rows[1] = combine(chains[2], chains[3]);
  }

  // Queries and keys past the end read the last ones' mask. Their scores are hidden, or their results not stored.
  template <bool LAST_TILE>
  static DEVICE void scale_and_mask(const Params& params, const AttentionTile<Config>& tile, int first_query,
                                    int first_key, Scores& scores) {
    using Mask = typename Config::Mask;
    if constexpr (is_same_v<Mask, void>) {
#pragma unroll
      for (Compute& score : scores) score *= params.scale[0];
    } else {
      constexpr int VECTOR = Config::MASK_VECTOR;
      const auto mask = tile.template matrix<MASK, const Mask>(params);
#pragma unroll
      for (int i = 0; i < COUNT; i += VECTOR) {
        const int query = math::min(first_query + lane_row(fragment_half(i)), params.queries - 1);
        int key = first_key + lane_column() + fragment_column(i);
        if (LAST_TILE && fragment_column(i) >= Config::VALID_KEYS) key = math::min(key, params.keys - VECTOR);
        const auto entries = Vec<Mask, VECTOR>::load(mask.template at<VECTOR>(query, key));
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
          Compute bias = entries.template get<Compute>(j);
          if constexpr (is_same_v<Mask, bool>) bias = bias ? 0 : minus_infinity();
          scores[i + j] = ptx::fma(scores[i + j], params.scale[0], bias);
        }
      }
    }
  }

  // Hides each row's keys from `end(half)` on. The columns before FIRST_COLUMN are known to be visible.
  template <int FIRST_COLUMN, class End>
  static DEVICE void hide_from(int first_key, Scores& scores, End end) {
    const int visible[] = {end(0) - first_key - lane_column(), end(1) - first_key - lane_column()};
#pragma unroll
    for (int i = FIRST_COLUMN / 2; i < COUNT; ++i) {
      if (fragment_column(i) >= visible[fragment_half(i)]) scores[i] = minus_infinity();
    }
  }

  static DEVICE Compute minus_infinity() { return bit_cast<f32>(0xff800000); }
};
