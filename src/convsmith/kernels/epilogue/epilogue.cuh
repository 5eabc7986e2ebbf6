// Takes accumulators through the epilogue and into the result, for any strides and type.
//
// Config:
//   Accumulator, Compute, Result: the types of the accumulators, of the epilogue's arithmetic, and of the result.
//   K: the result's channels in one group.
//   TILE_N: how many of them a block computes. If it divides K, no channel needs a bounds check.
//   SATURATES: whether an integer result is rounded and saturated. If not, it is truncated and wraps.
//   EVEN_RESULT: whether one stride leads from each pixel to the next, in the result and in every epilogue operand.
//   Y_VECTOR, Y_PIXEL_VECTOR: how many channels, or else pixels, of the result one aligned access can store.
//   Y_BY_PIXEL: whether the result is contiguous along its pixels (NCHW), and not along its channels.
// Params:
//   y: the result.
//   operands, scalars: the arrays and the scalars that the epilogue reads.
//
// epilogue.py generates the Epilogue of each kernel:
//     using Value;                          Compute, or i32 if the whole expression is exact in integers
//     static constexpr int OPERANDS;
//     static void each_operand(visit);      calls visit(Operand<...>{}) for each array
//     static Value apply(Accumulator, const OperandValues&, const Compute* scalars);
#include "core/conv_coords.cuh"
#include "core/vector.cuh"

// An array that the epilogue reads. One access can load VECTOR channels. It may vary BY_PIXEL, as a residual does, or
// only by channel, as a bias does. An INTEGER operand is used as it is, and any other is converted to Compute.
template <int INDEX_, class Element_, int VECTOR_, bool BY_PIXEL_, bool INTEGER_>
struct Operand {
  using Element = Element_;
  static constexpr int INDEX = INDEX_, VECTOR = VECTOR_;
  static constexpr bool BY_PIXEL = BY_PIXEL_, INTEGER = INTEGER_;
};

// The operands' values for one element of the result. Each operand takes a register in only one of the two arrays.
template <class Compute, int COUNT>
struct OperandValues {
  Compute floats[math::max(COUNT, 1)];
  i32 integers[math::max(COUNT, 1)];

  template <class Array, class AnyVec>
  DEVICE void set(Array, const AnyVec& vec, int i) {
    if constexpr (Array::INTEGER) integers[Array::INDEX] = vec.template get<i32>(i);
    else floats[Array::INDEX] = vec.template get<Compute>(i);
  }
};

// Works on a run of RUN adjacent channels at one pixel. `apply` only loads, and `store` only stores. An operand may
// alias the result, so the compiler cannot move a load above a store. Callers therefore apply many runs before they
// store any, and the loads overlap.
template <class Config, class Epilogue, int RUN>
struct Output {
  using Accumulator = typename Config::Accumulator;
  using Value = typename Epilogue::Value;
  using Result = typename Config::Result;
  using Offset = typename Config::Offset;
  using Params = typename Config::Params;

  // The channels of one run, with the values of the operands that do not vary by pixel.
  struct Channels {
    int group, first;
    OperandValues<typename Config::Compute, Epilogue::OPERANDS> operands[RUN];
  };

  static DEVICE Channels channels(const Params& params, int group, int first) {
    Channels run{group, first};
    Epilogue::each_operand([&](auto operand) {
      if constexpr (!decltype(operand)::BY_PIXEL) load(params, operand, 0, run);
    });
    return run;
  }

  static DEVICE void apply(const Params& params, const Pixel<Config>& pixel, Channels run,
                           const Accumulator (&acc)[RUN], Value (&values)[RUN]) {
    Epilogue::each_operand([&](auto operand) {
      if constexpr (decltype(operand)::BY_PIXEL) {
        load(params, operand, pixel.offset_in(params.operands[operand.INDEX]), run);
      }
    });
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = Epilogue::apply(acc[i], run.operands[i], params.scalars);
  }

  template <int WIDTH>
  static DEVICE Vec<Result, WIDTH> downcast(const Value* values) {
    if constexpr (Config::SATURATES) return Vec<Result, WIDTH>::saturate(values);
    else return Vec<Result, WIDTH>::cast(values);
  }

  static DEVICE void store(const Params& params, Offset pixel_offset, const Channels& run, const Value (&values)[RUN]) {
    constexpr int WIDTH = math::gcd(RUN, Config::Y_VECTOR);
    Result* const row = static_cast<Result*>(params.y.data) + (pixel_offset + start<Config::Y_VECTOR>(params.y, run));
#pragma unroll
    for (int i = 0; i < RUN; i += WIDTH) {
      if (valid(run, i)) downcast<WIDTH>(values + i).store(row + i * stride<Config::Y_VECTOR>(params.y));
    }
  }

  // For a result whose pixels are contiguous: stores the run at WIDTH adjacent pixels, one vector for each channel.
  template <int WIDTH>
  static DEVICE void store_transposed(const Params& params, Offset pixel_offset, const Channels& run,
                                      const Value (&values)[WIDTH][RUN]) {
    Result* const row = static_cast<Result*>(params.y.data) + (pixel_offset + start<1>(params.y, run));
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      Value pixels[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) pixels[j] = values[j][i];
      if (valid(run, i)) downcast<WIDTH>(pixels).store(row + i * stride<1>(params.y));
    }
  }

  // Every vector width divides K, so a vector is either wholly inside the result or wholly outside.
  static DEVICE bool valid(const Channels& run, int i) {
    return Config::K % Config::TILE_N == 0 || run.first + i < Config::K;
  }

 private:
  template <int VECTOR>
  static DEVICE Offset stride(const View& view) {
    return VECTOR > 1 ? 1 : Offset(view.c);
  }
  template <int VECTOR>
  static DEVICE Offset start(const View& view, const Channels& run) {
    return Offset(run.group * Config::K + (valid(run, 0) ? run.first : 0)) * stride<VECTOR>(view);
  }

  template <class Array>
  static DEVICE void load(const Params& params, Array, Offset pixel_offset, Channels& run) {
    using Element = typename Array::Element;
    constexpr int WIDTH = math::gcd(RUN, Array::VECTOR);
    const View& view = params.operands[Array::INDEX];
    const Element* const row =
        static_cast<const Element*>(view.data) + (pixel_offset + start<Array::VECTOR>(view, run));
#pragma unroll
    for (int i = 0; i < RUN; i += WIDTH) {
      Vec<Element, WIDTH> vec{};
      if (valid(run, i)) vec = vec.load(row + i * stride<Array::VECTOR>(view));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) run.operands[i + j].set(Array{}, vec, j);
    }
  }
};
