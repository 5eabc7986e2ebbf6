// The output map: from sums to the result, through the epilogue, for any strides and type.
#include "geometry.cuh"
#include "pack.cuh"

// How a generated Epilogue describes an array that it reads. VECTOR filters can be loaded at once.
template <int INDEX_, class Element_, int VECTOR_, bool BY_PIXEL_>
struct Operand {
  using Element = Element_;
  static constexpr int INDEX = INDEX_, VECTOR = VECTOR_;
  static constexpr bool BY_PIXEL = BY_PIXEL_;
};

// Works on a run of RUN neighbouring filters at one pixel. `finish` only loads and `write` only stores. An operand may
// be the result itself, so no load can move above a store: finish many runs, then write them, and the loads overlap.
template <class Config, class Epilogue, int RUN>
struct Output {
  using Sum = typename Config::Sum;
  using Offset = typename Config::Offset;
  using Params = typename Config::Params;

  // One run's filters, with the epilogue operands that depend on nothing else, such as the bias.
  struct Filters {
    int group, first;
    Sum operands[RUN][Epilogue::OPERANDS ? Epilogue::OPERANDS : 1];
  };

  static DEVICE Filters filters(const Params& params, int group, int first) {
    Filters run{group, first};
    Epilogue::each_operand([&](auto operand) {
      if constexpr (!decltype(operand)::BY_PIXEL) load(params, operand, 0, run);
    });
    return run;
  }

  static DEVICE void finish(const Params& params, const Pixel<Config>& pixel, Filters run, Sum (&sums)[RUN]) {
    Epilogue::each_operand([&](auto operand) {
      if constexpr (decltype(operand)::BY_PIXEL)
        load(params, operand, pixel.offset_in(params.operands[operand.INDEX]), run);
    });
#pragma unroll
    for (int i = 0; i < RUN; ++i) sums[i] = Epilogue::apply(sums[i], run.operands[i], params.numbers);
  }

  static DEVICE void write(const Params& params, Offset pixel_offset, const Filters& run, const Sum (&sums)[RUN]) {
    using Result = typename Config::Result;
    constexpr int WIDTH = common_divisor(RUN, Config::Y_VECTOR);
    Result* const row = static_cast<Result*>(params.y.data) + (pixel_offset + start<Config::Y_VECTOR>(params.y, run));
#pragma unroll
    for (int i = 0; i < RUN; i += WIDTH) {
      if (exists(run, i)) Pack<Result, WIDTH>::of(sums + i).store(row + i * stride<Config::Y_VECTOR>(params.y));
    }
  }

  // For a result whose pixels are contiguous: writes the run at each of WIDTH neighbouring pixels, a filter at a time.
  template <int WIDTH>
  static DEVICE void write_across(const Params& params, Offset pixel_offset, const Filters& run,
                                  const Sum (&sums)[WIDTH][RUN]) {
    using Result = typename Config::Result;
    Result* const row = static_cast<Result*>(params.y.data) + (pixel_offset + start<1>(params.y, run));
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      Sum across[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) across[j] = sums[j][i];
      if (exists(run, i)) Pack<Result, WIDTH>::of(across).store(row + i * stride<1>(params.y));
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
      for (int j = 0; j < WIDTH; ++j) run.operands[i + j][Array::INDEX] = pack.template get<Sum>(j);
    }
  }
};
