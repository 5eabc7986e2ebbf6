// The epilogue operands that have one value for each pixel, such as the scale and the shift of a layer norm.
//
// A thread's results lie at many pixels. So each thread loads the values of one or two pixels before the mainloop,
// which hides their latency, and afterwards the warpgroup shares them through a table in shared memory.
//
// Config:
//   ROW_OPERANDS: a mask with a bit for each such operand. There are two at most.
//   ROW_TABLES: where the warpgroups' tables begin.
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/consumer.cuh"

template <class Config, class Array>
constexpr bool is_row_operand = Array::INDEX < 31 && Config::ROW_OPERANDS >> Array::INDEX % 31 & 1;

template <class Config, class Epilogue>
struct RowOperands {
  using Coords = ConsumerCoords<Config>;
  static constexpr bool ANY = Config::ROW_OPERANDS != 0;
  static constexpr int COUNT = Config::ROW_OPERANDS & (Config::ROW_OPERANDS - 1) ? 2 : 1;
  static constexpr int PASSES = ceil_div(Config::WARPGROUP_M, 128);
  using Pair = Vec<f32, 2 * COUNT>;  // an entry of the table: each operand at two adjacent pixels
  struct TwoGroups {
    Pair pairs[2];
  };
  f32 held[PASSES][COUNT];

  template <class Tile>
  DEVICE void load(const typename Config::Params& params, const Tile& tile, const Coords& coords) {
    [[maybe_unused]] int slot = 0;
    Epilogue::each_operand([&](auto operand) {
      if constexpr (is_row_operand<Config, decltype(operand)>) {
        using Element = typename decltype(operand)::Element;
        const auto& view = params.operands[operand.INDEX];
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int row = coords.part_m() * Config::WARPGROUP_M + math::min(own_row(coords, pass), LAST_ROW);
          const auto pixel = tile.pixels.pixel(params, tile.pixels.has_row(params, row) ? row : 0);
          const Element* const address = static_cast<const Element*>(view.data) + pixel.offset_in(view);
          held[pass][slot] = Vec<Element, 1>::load(address).template get<f32>(0);
        }
        ++slot;
      }
    });
  }

  // The barrier of the previous tile's last subtile has ended all reads of the table.
  DEVICE void share(const Coords& coords) const {
    if constexpr (ANY) {
#pragma unroll
      for (int i = 0; i < PASSES * COUNT; ++i) {
        const int row = own_row(coords, i / COUNT);
        if (row <= LAST_ROW) table(coords)[row / 2].words[2 * (i % COUNT) + row % 2] = held[i / COUNT][i % COUNT];
      }
      ptx::barrier_sync(STORE_BARRIER + coords.warpgroup, 128);
    }
  }

  // At this thread's pixels, in a group of 8 and in the next.
  DEVICE TwoGroups of_groups(const Coords& coords, int first) const {
    if constexpr (!ANY) return {};
    const Pair* const own = table(coords) + 4 * first + coords.lane % 4;
    return {{Pair::load(own), Pair::load(own + 4)}};
  }

 private:
  static constexpr int LAST_ROW = Config::WARPGROUP_M - 1;
  static DEVICE int own_row(const Coords& coords, int pass) { return 128 * pass + 32 * coords.warp + coords.lane; }
  static DEVICE Pair* table(const Coords& coords) {
    return reinterpret_cast<Pair*>(ptx::shared_memory() + Config::ROW_TABLES) +
           coords.warpgroup * (Config::WARPGROUP_M / 2);
  }
};
