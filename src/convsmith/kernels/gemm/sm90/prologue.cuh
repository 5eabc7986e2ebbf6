// Applies a function to each stage of pixels in shared memory, between its load and the wgmma that reads it.
//
// Config:
//   FIRST_PROLOGUE_SCALAR: where the function's scalars begin, after those of the epilogue.
// Params:
//   prologue_operands: the arrays that the function reads. One that is BY_PIXEL varies by image.
//
// The Function has the form of an Epilogue, and takes an element of the input in place of an accumulator.
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/transform.cuh"
#include "gemm/tma/load.cuh"

template <class Function>
DEVICE bool varies_by_image() {
  bool varies = false;
  Function::each_operand([&](auto operand) { varies |= operand.BY_PIXEL; });
  return varies;
}

// The number of pixels in one image of the result.
template <class Config>
DEVICE int image_pixels(const typename Config::Params& params) {
  const int in_plane = int(params.p.value) * int(params.q.value);
  if constexpr (Config::RANK == 3) return in_plane * int(params.z.value);
  else return in_plane;
}

// The function on RUN adjacent channels of one image.
template <class Config, class Function, int RUN>
struct ChannelFunction {
  using Params = typename Config::Params;
  using Offset = typename Config::Offset;
  using Run = Vec<typename Config::Element, RUN>;
  OperandValues<f32, Function::OPERANDS> operands[RUN];

  // The zeros that TMA puts past the last channel must stay zeros.
  static DEVICE bool has_channel(int channel) { return Config::C % Config::TILE_K == 0 || channel < Config::C; }

  DEVICE void load(const Params& params, int image, int channel) {
    Function::each_operand([&](auto operand) {
      using Array = decltype(operand);
      constexpr int WIDTH = math::gcd(RUN, Array::VECTOR);
      const View& view = params.prologue_operands[Array::INDEX];
      const Offset start = Array::BY_PIXEL ? math::min(image, params.n - 1) * Offset(view.n) : 0;
      const auto* const row = static_cast<const typename Array::Element*>(view.data) + start;
#pragma unroll
      for (int i = 0; i < RUN; i += WIDTH) {
        const auto piece =
            Vec<typename Array::Element, WIDTH>::load(row + (channel + i) * (WIDTH > 1 ? 1 : Offset(view.c)));
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) operands[i + j].set(operand, piece, j);
      }
    });
  }

  // With the operands of the other image, if that is `wanted`.
  DEVICE ChannelFunction or_of(const ChannelFunction& other, bool wanted) const {
    ChannelFunction chosen = *this;
    Function::each_operand([&](auto operand) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (operand.BY_PIXEL && wanted)
          chosen.operands[i].floats[operand.INDEX] = other.operands[i].floats[operand.INDEX];
      }
    });
    return chosen;
  }

  // Of an element in the run's channel i.
  DEVICE f32 of(const Params& params, f32 value, int i) const {
    return Function::apply(value, operands[i], params.scalars + Config::FIRST_PROLOGUE_SCALAR);
  }
  DEVICE Run of(const Params& params, const Run& run) const {
    f32 values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = of(params, run.template get<f32>(i), i);
    return Run::cast(values);
  }
};

// For the im2col load, where each k-tile has a stage of its own, and so the work needs all the consumer's threads.
//
// The consumer does it while its previous k-tile is still on the tensor cores. A thread takes 4 channels of some
// consecutive rows. The function's operands are the same for all of those, unless a new image begins among them, which
// happens once at most. The convolution has no padding, so every row that matters is a pixel of the input.
template <class Config, class Function>
struct StagePrologue {
  static constexpr bool GIVES_FRAGMENTS = false;
  static constexpr int RUN = 4, BATCH = 4, THREADS = ConsumerCoords<Config>::CONSUMER_THREADS;
  using Channels = ChannelFunction<Config, Function, RUN>;
  using Run = typename Channels::Run;
  static constexpr u32 LANES = Config::ROW_BYTES / sizeof(Run);  // on one row
  static constexpr int ROWS = ceil_div(Config::TILE_M * LANES, THREADS);
  const typename Config::Params& params;
  const u32 lane = threadIdx.x % LANES, first_row = threadIdx.x % THREADS / LANES * ROWS;
  int channel, rows_in_image;
  bool spans_images;
  Channels function, next_images;

  // Comes before the wait for the stage, which hides its loads.
  template <class Tile>
  DEVICE void prepare(const Tile& tile, int load) {
    const int pixels = image_pixels<Config>(params), pixel = tile.pixels.first + first_row;
    const int image = Pixel<Config>::at(params, pixel).n;
    channel = KTile<Config>::at(tile.phase, load).channel + RUN * lane;
    rows_in_image = (image + 1) * pixels - pixel;
    // All threads agree on this, so no warp takes both paths.
    spans_images =
        varies_by_image<Function>() && tile.pixels.first + Config::TILE_M > (tile.pixels.corner.n + 1) * pixels;
    if (Channels::has_channel(channel)) {
      function.load(params, image, channel);
      if (varies_by_image<Function>()) next_images.load(params, image + 1, channel);
    }
  }

  DEVICE void apply(u32 stage, int consumer) const {
    char* const rows = ptx::shared_memory() + (stage - ptx::shared_address(ptx::shared_memory()));
    if (Channels::has_channel(channel)) {
      if (spans_images) rewrite<true>(rows);
      else rewrite<false>(rows);
    }
    ptx::fence_async_proxy();
    ptx::barrier_sync(PROLOGUE_BARRIER + consumer, THREADS);
  }

 private:
  DEVICE bool has_row(int row) const {
    return Config::TILE_M * LANES % THREADS == 0 || first_row + row < Config::TILE_M;
  }

  // Of this thread's run in one of its rows. The swizzle repeats every 8 rows.
  DEVICE u32 offset(int row) const {
    const u32 in_period = (ROWS % 8 ? first_row + row : row) % 8;
    return (first_row + row) * Config::ROW_BYTES + (lane * sizeof(Run) ^ in_period / (128 / Config::ROW_BYTES) * 16);
  }

  // The loads of a batch come before its stores, so that they overlap.
  template <bool SPANS_IMAGES>
  DEVICE void rewrite(char* rows) const {
#pragma unroll 2
    for (int first = 0; first < ROWS; first += BATCH) {
      const auto exists = [&](int i) { return (ROWS % BATCH == 0 || first + i < ROWS) && has_row(first + i); };
      Run runs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (exists(i)) runs[i] = Run::load(rows + offset(first + i));
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Channels own = function.or_of(next_images, SPANS_IMAGES && first + i >= rows_in_image);
        if (exists(i)) own.of(params, runs[i]).store(rows + offset(first + i));
      }
    }
  }
};

// For a patch or a row, which serves every tap in a plane of the filter. That leaves time enough for two warps to do
// the work, while the consumers multiply the stage before. The padding stays zero, as only the image's pixels are
// written.
//
// A thread takes 8 channels of one pixel in each round. A round covers one period of the swizzle.
template <class Config, class Function>
struct PatchPrologue : NoTransform<Config> {
  using Patch = PixelsOf<Config>;
  using Channels = ChannelFunction<Config, Function, 8>;
  using Run = typename Channels::Run;
  static constexpr int WARPS = 2, THREADS = 32 * WARPS, BATCH = 4, ROUND_BYTES = THREADS * sizeof(Run);
  static constexpr u32 LANES = Config::ROW_BYTES / sizeof(Run), ROUND_PIXELS = THREADS / LANES;
  static constexpr u32 PIXELS = Patch::ROWS * Patch::COLUMNS, ROUNDS = ceil_div(PIXELS, ROUND_PIXELS);
  static constexpr bool READS_GLOBAL_MEMORY = true;
  static_assert(ROUNDS < 64, "each round needs a bit of the mask");
  const u32 lane = threadIdx.x % LANES, first_pixel = threadIdx.x % THREADS / LANES;
  u64 in_image = 0;  // bit i says that this thread rewrites its pixel of round i
  Channels function;

  template <class Tile>
  DEVICE void prepare(const Tile& tile, int load) {
    const auto& params = this->params;
    const auto k = KTile<Config>::at(tile.phase, load * Patch::K_TILES_PER_LOAD);
    const auto& corner = tile.pixels.corner;
    const int channel = k.channel + 8 * lane;
    if (!Channels::has_channel(channel)) return;
    function.load(params, corner.n, channel);
    if (within(plane_at<Config>(params, corner, k.tap), input_planes<Config>(params))) {
      in_image = pixels_in_image(corner.p - params.pad_top, corner.q - params.pad_left);
    }
  }

  // The loads of the next batch overlap with the arithmetic of this one.
  DEVICE void apply(char* stage) const {
    char* own = stage + swizzled_chunk<Config::ROW_BYTES>(first_pixel, lane);
    u64 wanted = in_image;
    Run next[BATCH] = {};
    load_batch(own, wanted, next);
#pragma unroll 2
    for (u32 round = 0; round < ROUNDS; round += BATCH, own += BATCH * ROUND_BYTES, wanted >>= BATCH) {
      Run runs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) runs[i] = next[i];
      load_batch(own + BATCH * ROUND_BYTES, wanted >> BATCH, next);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        runs[i] = function.of(this->params, runs[i]);
        for (u32& word : runs[i].words) ptx::pin_register(word);  // or each run would get a branch of its own
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (u32(wanted) >> i & 1) runs[i].store(own + i * ROUND_BYTES);
      }
    }
  }

 private:
  static DEVICE void load_batch(const char* first, u32 wanted, Run (&runs)[BATCH]) {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (wanted >> i & 1) runs[i] = Run::load(first + i * ROUND_BYTES);
    }
  }

  DEVICE u64 pixels_in_image(int top, int left) const {
    const auto& params = this->params;
    const u64 in_patch = (u64(1) << ceil_div(PIXELS - first_pixel, ROUND_PIXELS)) - 1;
    if (top >= 0 && left >= 0 && top + Patch::ROWS <= params.h && left + Patch::COLUMNS <= params.w) return in_patch;
    u64 mask = 0;
#pragma unroll
    for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 pixel = round * ROUND_PIXELS + first_pixel;
      const int h = top + int(pixel / Patch::COLUMNS), w = left + int(pixel % Patch::COLUMNS);
      if (within(h, params.h) && within(w, params.w)) mask |= u64(1) << round;
    }
    return mask & in_patch;
  }
};
