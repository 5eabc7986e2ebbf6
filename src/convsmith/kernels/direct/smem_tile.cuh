// The two ways that channels-last pixels come to lie in shared memory.
#include "direct/output_tile.cuh"

template <class Config, int VECTOR>
DEVICE auto padding_cell([[maybe_unused]] const typename Config::Params& params) {
  using Cell = Pack<typename Config::Element, VECTOR>;
  if constexpr (Config::HAS_FILL) return Cell::repeating(params.fill);
  else return Cell{};
}

// Each pixel is RUNS runs of RUN_C channels, cut or filled up with zeros to RUN_PITCH. The source
// has CHANNELS in all, and is read VECTOR at a time.
template <int ROWS_, int COLUMNS_, int RUNS_, int RUN_C_, int RUN_PITCH_, int PIXEL_BYTES_, int ROW_BYTES_,
          int CHANNELS_, int VECTOR_, bool BY_PIXEL_>
struct PixelTable {
  static constexpr int ROWS = ROWS_, PIXEL_BYTES = PIXEL_BYTES_, ROW_BYTES = ROW_BYTES_, LEAD = 0;
  static constexpr u32 COLUMNS = COLUMNS_, RUN_C = RUN_C_, RUN_PITCH = RUN_PITCH_, CHANNELS = CHANNELS_;
  static constexpr u32 VECTOR = VECTOR_, CELLS = RUNS_ * RUN_PITCH / VECTOR;
  static constexpr bool BY_PIXEL = BY_PIXEL_;

  template <class Config, class RowAt, class ColumnAt>
  static DEVICE void load(const typename Config::Params& params, char* table, const View& source, int image,
                          int first_channel, RowAt row_at, ColumnAt column_at) {
    using Element = typename Config::Element;
    copy_table<Config, ROWS, ROW_BYTES, COLUMNS * CELLS>(
        table, static_cast<const Element*>(source.data), padding_cell<Config, VECTOR>(params), row_at, [&](u32 j) {
          const u32 pixel = BY_PIXEL ? j % COLUMNS : j / CELLS, element = (BY_PIXEL ? j / COLUMNS : j % CELLS) * VECTOR;
          const u32 c = element % RUN_PITCH, channel = first_channel + element / RUN_PITCH * RUN_C + c;
          const Line<Config> line =
              Line<Config>::at(image, source.n) + column_at(pixel) +
              Line<Config>::at(channel, VECTOR > 1 ? 1 : source.c, c < RUN_C && channel < CHANNELS);
          return Column<Config>{line, u32(pixel * PIXEL_BYTES + element * sizeof(Element))};
        });
  }

  template <class Config>
  static DEVICE void load_patch(const typename Config::Params& params, char* table, int image, int first_channel,
                                const Rectangle<Config>& rectangle) {
    load<Config>(
        params, table, params.x, image, first_channel, [&](int i) { return rectangle.row(params, i); },
        [&](int j) { return rectangle.column(params, j); });
  }
};

// Gapless rows of few channels, copied in aligned vectors that take no notice of where a pixel ends. A row of the
// image is whole vectors, so each is all image or all padding. The first begins LEAD elements ahead of the patch.
template <int ROWS, int VECTORS, int PIXEL_BYTES_, int ROW_BYTES_, int VECTOR, int LEAD_>
struct RowTable {
  static constexpr int PIXEL_BYTES = PIXEL_BYTES_, ROW_BYTES = ROW_BYTES_, LEAD = LEAD_;

  template <class Config>
  static DEVICE void load_patch(const typename Config::Params& params, char* table, int image, int,
                                const Rectangle<Config>& rectangle) {
    using Element = typename Config::Element;
    copy_table<Config, ROWS, ROW_BYTES, VECTORS>(
        table, static_cast<const Element*>(params.x.data), padding_cell<Config, VECTOR>(params),
        [&](int i) { return rectangle.row(params, i); },
        [&](int j) {
          const i64 element = i64(rectangle.w(params, 0)) * Config::C + (j * VECTOR - LEAD);
          const Line<Config> line = Line<Config>::at(image, params.x.n) +
                                    Line<Config>::at(element, 1, within(element, i64(params.w) * Config::C));
          return Column<Config>{line, u32(j * VECTOR * sizeof(Element))};
        });
  }
};
