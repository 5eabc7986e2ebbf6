// Applies a function to each stage of pixels in shared memory, between its load and the wgmma that reads it.
//
// The consumer does this itself, while its previous k-tile is still on the tensor cores. A thread takes 4 channels of
// some consecutive rows. The function's operands are the same for all of those, unless a new image begins among them,
// which happens once at most. The convolution has no padding, so every row that matters is a pixel of the input.
//
// Config:
//   FIRST_PROLOGUE_SCALAR: where the function's scalars begin, after those of the epilogue.
// Params:
//   prologue_operands: the arrays that the function reads. One that is BY_PIXEL varies by image.
//
// The Function has the form of an Epilogue, and takes an element of the input in place of an accumulator.
#include "gemm/sm90/store.cuh"

template <class Config, class Function>
struct StagePrologue {
  using Element = typename Config::Element;
  using Offset = typename Config::Offset;
  static constexpr int RUN = 4, BATCH = 4, THREADS = ConsumerCoords<Config>::CONSUMER_THREADS;
  using Run = Vec<Element, RUN>;
  using Operands = OperandValues<f32, Function::OPERANDS>;
  static constexpr u32 LANES = Config::ROW_BYTES / sizeof(Run);  // on one row
  static constexpr int ROWS = ceil_div(Config::TILE_M * LANES, THREADS);
  const typename Config::Params& params;
  const u32 lane = threadIdx.x % LANES, first_row = threadIdx.x % THREADS / LANES * ROWS;
  int channel, rows_in_image;
  bool spans_images;
  Operands operands[RUN], next_images[RUN];

  // Comes before the wait for the stage, which hides its loads.
  template <class Tile>
  DEVICE void prepare(const Tile& tile, int load) {
    int image_pixels = int(params.p.value) * int(params.q.value);
    if constexpr (Config::RANK == 3) image_pixels *= int(params.z.value);
    const int pixel = tile.pixels.first + first_row;
    const int image = Pixel<Config>::at(params, pixel).n;
    channel = KTile<Config>::at(tile.phase, load).channel + RUN * lane;
    rows_in_image = (image + 1) * image_pixels - pixel;
    // All threads agree on this, so no warp takes both paths.
    spans_images = varies_by_image() && tile.pixels.first + Config::TILE_M > (tile.pixels.corner.n + 1) * image_pixels;
    if (has_channel()) {
      load_operands(image, operands);
      if (varies_by_image()) load_operands(image + 1, next_images);
    }
  }

  DEVICE void apply(u32 stage, int consumer) const {
    char* const rows = ptx::shared_memory() + (stage - ptx::shared_address(ptx::shared_memory()));
    if (has_channel()) {
      if (spans_images) rewrite<true>(rows);
      else rewrite<false>(rows);
    }
    ptx::fence_async_proxy();
    ptx::barrier_sync(PROLOGUE_BARRIER + consumer, THREADS);
  }

 private:
  // The zeros that TMA puts past the last channel must stay zeros.
  DEVICE bool has_channel() const { return Config::C % Config::TILE_K == 0 || channel < Config::C; }
  DEVICE bool has_row(int row) const {
    return Config::TILE_M * LANES % THREADS == 0 || first_row + row < Config::TILE_M;
  }

  static DEVICE bool varies_by_image() {
    bool varies = false;
    Function::each_operand([&](auto operand) { varies |= operand.BY_PIXEL; });
    return varies;
  }

  // Of this thread's run in one of its rows. The swizzle repeats every 8 rows.
  DEVICE u32 offset(int row) const {
    const u32 in_period = (ROWS % 8 ? first_row + row : row) % 8;
    return (first_row + row) * Config::ROW_BYTES + (lane * sizeof(Run) ^ in_period / (128 / Config::ROW_BYTES) * 16);
  }

  DEVICE void load_operands(int image, Operands (&values)[RUN]) const {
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
        for (int j = 0; j < WIDTH; ++j) values[i + j].set(operand, piece, j);
      }
    });
  }

  DEVICE Run applied(const Run& run, bool in_next_image) const {
    f32 values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      Operands own = operands[i];
      Function::each_operand([&](auto operand) {
        if (operand.BY_PIXEL && in_next_image) own.floats[operand.INDEX] = next_images[i].floats[operand.INDEX];
      });
      values[i] = Function::apply(run.template get<f32>(i), own, params.scalars + Config::FIRST_PROLOGUE_SCALAR);
    }
    return Run::cast(values);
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
        if (exists(i)) applied(runs[i], SPANS_IMAGES && first + i >= rows_in_image).store(rows + offset(first + i));
      }
    }
  }
};
