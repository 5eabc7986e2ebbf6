// The output map: from sums to the result, through the epilogue, for any strides and type.
#include "core/conv_coords.cuh"
#include "core/vector.cuh"

// How a generated Epilogue describes an array that it reads. VECTOR filters can be loaded at once. A WHOLE one is
// an integer that the epilogue takes as it is.
template <int INDEX_, class Element_, int VECTOR_, bool BY_PIXEL_, bool WHOLE_>
struct Operand {
  using Element = Element_;
  static constexpr int INDEX = INDEX_, VECTOR = VECTOR_;
  static constexpr bool BY_PIXEL = BY_PIXEL_, WHOLE = WHOLE_;
};

// The operands' values for one result. Each takes a register in one of the two arrays.
template <class Real, int COUNT>
struct Operands {
  Real reals[greater(COUNT, 1)];
  i32 wholes[greater(COUNT, 1)];

  template <class Array, class AnyPack>
  DEVICE void take(Array, const AnyPack& pack, int i) {
    if constexpr (Array::WHOLE) wholes[Array::INDEX] = pack.template get<i32>(i);
    else reals[Array::INDEX] = pack.template get<Real>(i);
  }
};

// Works on a run of RUN neighbouring filters at one pixel. `finish` only loads and `write` only stores. An operand may
// be the result itself, so no load can move above a store: finish many runs, then write them, and the loads overlap.
template <class Config, class Epilogue, int RUN>
struct Output {
  using Sum = typename Config::Sum;
  using Value = typename Epilogue::Value;
  using Result = typename Config::Result;
  using Offset = typename Config::Offset;
  using Params = typename Config::Params;

  // One run's filters, with the epilogue operands that depend on nothing else, such as the bias.
  struct Filters {
    int group, first;
    Operands<typename Config::Real, Epilogue::OPERANDS> operands[RUN];
  };

  static DEVICE Filters filters(const Params& params, int group, int first) {
    Filters run{group, first};
    Epilogue::each_operand([&](auto operand) {
      if constexpr (!decltype(operand)::BY_PIXEL) load(params, operand, 0, run);
    });
    return run;
  }

  static DEVICE void finish(const Params& params, const Pixel<Config>& pixel, Filters run, const Sum (&sums)[RUN],
                            Value (&values)[RUN]) {
    Epilogue::each_operand([&](auto operand) {
      if constexpr (decltype(operand)::BY_PIXEL)
        load(params, operand, pixel.offset_in(params.operands[operand.INDEX]), run);
    });
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = Epilogue::apply(sums[i], run.operands[i], params.numbers);
  }

  template <int WIDTH>
  static DEVICE Pack<Result, WIDTH> narrowed(const Value* values) {
    if constexpr (Config::SATURATES) return Pack<Result, WIDTH>::nearest(values);
    else return Pack<Result, WIDTH>::of(values);
  }

  static DEVICE void write(const Params& params, Offset pixel_offset, const Filters& run, const Value (&values)[RUN]) {
    constexpr int WIDTH = common_divisor(RUN, Config::Y_VECTOR);
    Result* const row = static_cast<Result*>(params.y.data) + (pixel_offset + start<Config::Y_VECTOR>(params.y, run));
#pragma unroll
    for (int i = 0; i < RUN; i += WIDTH) {
      if (exists(run, i)) narrowed<WIDTH>(values + i).store(row + i * stride<Config::Y_VECTOR>(params.y));
    }
  }

  // For a result whose pixels are contiguous: writes the run at each of WIDTH neighbouring pixels, a filter at a time.
  template <int WIDTH>
  static DEVICE void write_across(const Params& params, Offset pixel_offset, const Filters& run,
                                  const Value (&values)[WIDTH][RUN]) {
    Result* const row = static_cast<Result*>(params.y.data) + (pixel_offset + start<1>(params.y, run));
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      Value across[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) across[j] = values[j][i];
      if (exists(run, i)) narrowed<WIDTH>(across).store(row + i * stride<1>(params.y));
    }
  }

  // Every vector width divides K, so a vector is wholly inside or wholly outside.
  static DEVICE bool exists(const Filters& run, int i) {
    return Config::K % Config::TILE_N == 0 || run.first + i < Config::K;
  }

 private:
  template <int VECTOR>
  static DEVICE Offset stride(const View& view) {
    return VECTOR > 1 ? 1 : Offset(view.c);
  }
  template <int VECTOR>
  static DEVICE Offset start(const View& view, const Filters& run) {
    return Offset(run.group * Config::K + (exists(run, 0) ? run.first : 0)) * stride<VECTOR>(view);
  }

  template <class Array>
  static DEVICE void load(const Params& params, Array, Offset pixel_offset, Filters& run) {
    using Element = typename Array::Element;
    constexpr int WIDTH = common_divisor(RUN, Array::VECTOR);
    const View& view = params.operands[Array::INDEX];
    const Element* const row =
        static_cast<const Element*>(view.data) + (pixel_offset + start<Array::VECTOR>(view, run));
#pragma unroll
    for (int i = 0; i < RUN; i += WIDTH) {
      Pack<Element, WIDTH> pack{};
      if (exists(run, i)) pack = pack.load(row + i * stride<Array::VECTOR>(view));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) run.operands[i + j].take(Array{}, pack, j);
    }
  }
};
