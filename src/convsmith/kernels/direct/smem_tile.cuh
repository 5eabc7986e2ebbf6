// The layouts of channels-last pixels in shared memory. All have this interface:
//     static constexpr int PIXEL_BYTES, ROW_BYTES, PLANE_BYTES;     the strides
//     static constexpr int LEAD;                                    the elements in each row before its first pixel
//     static void load_patch(params, char* tile, int image, int first_channel, const OutputTile&);
//
// A copy takes the columns of all PLANES planes side by side, so that the walk down each costs what it does in 2-D.
#include "direct/output_tile.cuh"

template <class Config, int VECTOR>
DEVICE auto padding_cell([[maybe_unused]] const typename Config::Params& params) {
  using Cell = Vec<typename Config::Element, VECTOR>;
  if constexpr (Config::HAS_FILL) return Cell::splat(params.fill);
  else return Cell{};
}

// Copied pixel by pixel. A pixel is RUNS runs of RUN_C channels, each cut or padded with zeros to RUN_PITCH. The source
// has CHANNELS in all, and is read VECTOR channels at a time. If it is contiguous BY_PIXEL, the threads follow pixels.
template <int ROWS_, int COLUMNS_, int RUNS_, int RUN_C_, int RUN_PITCH_, int PIXEL_BYTES_, int ROW_BYTES_,
          int CHANNELS_, int VECTOR_, bool BY_PIXEL_, int PLANES>
struct PixelSmemTile {
  static constexpr int ROWS = ROWS_, PIXEL_BYTES = PIXEL_BYTES_, ROW_BYTES = ROW_BYTES_, LEAD = 0;
  static constexpr int PLANE_BYTES = ROWS * ROW_BYTES;
  static constexpr u32 COLUMNS = COLUMNS_, RUN_C = RUN_C_, RUN_PITCH = RUN_PITCH_, CHANNELS = CHANNELS_;
  static constexpr u32 VECTOR = VECTOR_, CELLS = RUNS_ * RUN_PITCH / VECTOR;
  static constexpr bool BY_PIXEL = BY_PIXEL_;

  template <class Config, class PlaneAt, class RowAt, class ColumnAt>
  static DEVICE void load(const typename Config::Params& params, char* tile, const View& source, int image,
                          int first_channel, PlaneAt plane_at, RowAt row_at, ColumnAt column_at) {
    using Element = typename Config::Element;
    using Offset = PartialOffset<Config>;
    copy_to_smem<Config, ROWS, ROW_BYTES, PLANES * COLUMNS * CELLS>(
        tile, static_cast<const Element*>(source.data), padding_cell<Config, VECTOR>(params), row_at, [&](u32 column) {
          const u32 plane = PLANES > 1 ? column / (COLUMNS * CELLS) : 0, j = column - plane * (COLUMNS * CELLS);
          const u32 pixel = BY_PIXEL ? j % COLUMNS : j / CELLS, element = (BY_PIXEL ? j / COLUMNS : j % CELLS) * VECTOR;
          const u32 c = element % RUN_PITCH, channel = first_channel + element / RUN_PITCH * RUN_C + c;
          const Offset offset = Offset::at(image, source.n) + plane_at(plane) + column_at(pixel) +
                                Offset::at(channel, VECTOR > 1 ? 1 : source.c, c < RUN_C && channel < CHANNELS);
          return CopyColumn<Config>{offset, u32(plane * PLANE_BYTES + pixel * PIXEL_BYTES + element * sizeof(Element))};
        });
  }

  template <class Config>
  static DEVICE void load_patch(const typename Config::Params& params, char* tile, int image, int first_channel,
                                const OutputTile<Config>& outputs) {
    load<Config>(
        params, tile, params.x, image, first_channel, [&](int k) { return outputs.input_plane(params, k); },
        [&](int i) { return outputs.input_row(params, i); }, [&](int j) { return outputs.input_column(params, j); });
  }
};

// Copied row by row, for dense rows of few channels, in aligned vectors that ignore where a pixel ends. A row of the
// image is a whole number of vectors, so each vector is either all image or all padding.
template <int ROWS, int VECTORS, int PIXEL_BYTES_, int ROW_BYTES_, int VECTOR, int LEAD_, int PLANES>
struct RowSmemTile {
  static constexpr int PIXEL_BYTES = PIXEL_BYTES_, ROW_BYTES = ROW_BYTES_, PLANE_BYTES = ROWS * ROW_BYTES, LEAD = LEAD_;

  template <class Config>
  static DEVICE void load_patch(const typename Config::Params& params, char* tile, int image, int,
                                const OutputTile<Config>& outputs) {
    using Element = typename Config::Element;
    using Offset = PartialOffset<Config>;
    copy_to_smem<Config, ROWS, ROW_BYTES, PLANES * VECTORS>(
        tile, static_cast<const Element*>(params.x.data), padding_cell<Config, VECTOR>(params),
        [&](int i) { return outputs.input_row(params, i); },
        [&](u32 column) {
          const int plane = PLANES > 1 ? column / VECTORS : 0, j = column - plane * VECTORS;
          const i64 element = i64(outputs.w(params, 0)) * Config::C + (j * VECTOR - LEAD);
          const Offset offset = Offset::at(image, params.x.n) + outputs.input_plane(params, plane) +
                                Offset::at(element, 1, within(element, i64(params.w) * Config::C));
          return CopyColumn<Config>{offset, u32(plane * PLANE_BYTES + j * VECTOR * sizeof(Element))};
        });
  }
};

// For dense rows of three 8-bit channels, where a window need not begin on a word. Each pixel is widened to a word, so
// a cell is four pixels: three words in the image, and four in shared memory. It is either all image or all padding.
template <int ROWS, int CELLS, int PIXEL_BYTES_, int ROW_BYTES_, int VECTOR, int LEAD_, int PLANES>
struct WidenedSmemTile {
  static constexpr int PIXEL_BYTES = PIXEL_BYTES_, ROW_BYTES = ROW_BYTES_, PLANE_BYTES = ROWS * ROW_BYTES, LEAD = LEAD_;
  static_assert(PIXEL_BYTES == 4 && VECTOR == 16 && ROW_BYTES == CELLS * VECTOR, "the cells lie one after another");

  template <class Config>
  static DEVICE void load_patch(const typename Config::Params& params, char* tile, int image, int,
                                const OutputTile<Config>& outputs) {
    using Offset = PartialOffset<Config>;
    constexpr u32 ALL = PLANES * ROWS * CELLS,
                  BATCH = math::min(ceil_div(ALL, Config::THREADS), Config::HELD_WORDS / 3);
    const u32 fill = padding_cell<Config, 4>(params).words[0];
#pragma unroll 1
    for (u32 first = threadIdx.x; first < ALL; first += BATCH * Config::THREADS) {
      u32 held[BATCH][3];
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 cell = first + i * Config::THREADS;
        const int w = outputs.w(params, 0) + int(cell % CELLS * 4) - LEAD / 4;
        const Offset offset = Offset::at(image, params.x.n) + outputs.input_plane(params, cell / CELLS / ROWS) +
                              outputs.input_row(params, cell / CELLS % ROWS) + Offset::at(w, 3, within(w, params.w));
        const auto* const words = reinterpret_cast<const u32*>(offset.from(static_cast<const u8*>(params.x.data)));
#pragma unroll
        for (int j = 0; j < 3; ++j) held[i][j] = offset.inside && cell < ALL ? words[j] : fill;
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 cell = first + i * Config::THREADS;
        if (cell < ALL) widened<typename Config::Element>(held[i]).store(tile + VECTOR * cell);
      }
    }
  }

 private:
  // A pixel's last byte meets a weight of zero. That is enough for an integer, but a float8 there could be NaN.
  template <class Element>
  static DEVICE Vec<u32, 4> widened(const u32 (&words)[3]) {
    constexpr u32 KEPT = is_integer<Element> ? ~0u : 0xffffff;
    return {{words[0] & KEPT, ptx::permute_bytes(words[0], words[1], 0x6543) & KEPT,
             ptx::permute_bytes(words[1], words[2], 0x5432) & KEPT, words[2] >> 8}};
  }
};
