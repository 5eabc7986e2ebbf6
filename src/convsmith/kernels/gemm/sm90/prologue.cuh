// Applies a function to each stage of pixels in shared memory, between its load and the wgmma that reads it.
//
// The consumer does this itself, while its previous k-tile is still on the tensor cores. A thread takes 4 channels of
// some consecutive rows. The function's operands are the same for all of those, unless a new image begins among them.
// The convolution has no padding, so every row that matters is a pixel of the input.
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
  static constexpr u32 LANES = Config::ROW_BYTES / sizeof(Run);  // on one row
  static constexpr int ROWS = ceil_div(Config::TILE_M * LANES, THREADS);
  const typename Config::Params& params;
  const u32 lane = threadIdx.x % LANES, first_row = threadIdx.x % THREADS / LANES * ROWS;
  int channel, image, rows_in_image;
  OperandValues<f32, Function::OPERANDS> operands[RUN];

  // Comes before the wait for the stage, which hides its loads.
  template <class Tile>
  DEVICE void prepare(const Tile& tile, int load) {
    const int pixel = tile.pixels.first + first_row;
    channel = KTile<Config>::at(tile.phase, load).channel + RUN * lane;
    image = Pixel<Config>::at(params, pixel).n;
    rows_in_image = (image + 1) * image_pixels() - pixel;
    if (has_channel()) load_operands<true>();
  }

  DEVICE void apply(u32 stage, int consumer) {
    char* const rows = ptx::shared_memory() + (stage - ptx::shared_address(ptx::shared_memory()));
    if (has_channel()) {
      if (!varies_by_image() || rows_in_image >= ROWS) rewrite_rows(rows);
      else rewrite_rows_across_images(rows);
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
  DEVICE int image_pixels() const { return int(params.p.value) * int(params.q.value); }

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

  template <bool ALL>
  DEVICE void load_operands() {
    Function::each_operand([&](auto operand) {
      using Array = decltype(operand);
      if constexpr (ALL || Array::BY_PIXEL) {
        constexpr int WIDTH = math::gcd(RUN, Array::VECTOR);
        const View& view = params.prologue_operands[Array::INDEX];
        const Offset stride = WIDTH > 1 ? 1 : Offset(view.c);
        const Offset start = Array::BY_PIXEL ? math::min(image, params.n - 1) * Offset(view.n) : 0;
#pragma unroll
        for (int i = 0; i < RUN; i += WIDTH) {
          using Piece = Vec<typename Array::Element, WIDTH>;
          const auto piece =
              Piece::load(static_cast<const typename Array::Element*>(view.data) + start + (channel + i) * stride);
#pragma unroll
          for (int j = 0; j < WIDTH; ++j) operands[i + j].set(operand, piece, j);
        }
      }
    });
  }

  DEVICE Run applied(const Run& run) const {
    f32 values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      values[i] =
          Function::apply(run.template get<f32>(i), operands[i], params.scalars + Config::FIRST_PROLOGUE_SCALAR);
    }
    return Run::cast(values);
  }

  // The loads of a batch come before its stores, so that they overlap.
  DEVICE void rewrite_rows(char* rows) const {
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
        if (exists(i)) applied(runs[i]).store(rows + offset(first + i));
      }
    }
  }

  DEVICE void rewrite_rows_across_images(char* rows) {
#pragma unroll 1
    for (int row = 0; row < ROWS && has_row(row); ++row) {
      if (row == rows_in_image) {
        ++image;
        rows_in_image += image_pixels();
        load_operands<false>();
      }
      applied(Run::load(rows + offset(row))).store(rows + offset(row));
    }
  }
};
