// Moves a source's rows into a shared-memory tile, one step of the reduction at a time.
#include "pack.cuh"
#include "sources.cuh"

// Each thread serves one chunk (Tile::CHUNK neighbouring terms) of every ROW_STEP-th row. `fetch` starts a step's
// loads. With ASYNC they go straight to shared memory; otherwise they wait in registers until `land`.
template <class Config, class Source, class Tile, bool ASYNC>
struct Loader {
  using Element = typename Config::Element;
  static constexpr int COLUMNS = Config::TILE_K / Tile::CHUNK, ROW_STEP = Config::THREADS / COLUMNS;
  static constexpr int PASSES = ceil_div(Tile::ROWS, ROW_STEP);
  static constexpr int WIDTH = lesser(Source::VECTOR, Tile::CHUNK), PIECES = Tile::CHUNK / WIDTH;
  static_assert(Config::THREADS % COLUMNS == 0, "a pass must cover whole rows");
  using Piece = Pack<Element, WIDTH>;

  Source source;
  int first_row, column;
  typename Source::Row rows[PASSES];
  Piece held[PASSES][PIECES];

  DEVICE Loader(const Source& source) : source(source) {
    const u32 thread = threadIdx.x;
    first_row = Source::CONTIGUOUS == Axis::rows ? thread % ROW_STEP : thread / COLUMNS;
    column = Source::CONTIGUOUS == Axis::rows ? thread / ROW_STEP : thread % COLUMNS;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) rows[pass] = source.row(Tile::source_row(row(pass)));
  }

  DEVICE void fetch(int step, char* tile) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const auto term = Term<Config>::at(step, column * Tile::CHUNK + piece * WIDTH);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (!serves(pass)) continue;
        const auto [address, inside] = source.locate(rows[pass], term);
        if constexpr (ASYNC) {
          const u32 chunk = ptx::shared_address(tile) + chunk_offset(pass);
          ptx::cp_async<sizeof(Piece)>(chunk + piece * sizeof(Piece), address, inside);
        } else {
          held[pass][piece] = Piece{};
          if (inside) held[pass][piece] = Piece::load(address);
        }
      }
    }
  }

  DEVICE void land(char* tile) const {
    if constexpr (!ASYNC) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (serves(pass)) Tile::store(tile + chunk_offset(pass), held[pass]);
      }
    }
  }

 private:
  DEVICE int row(int pass) const { return first_row + pass * ROW_STEP; }
  DEVICE bool serves(int pass) const { return (pass + 1) * ROW_STEP <= Tile::ROWS || row(pass) < Tile::ROWS; }

  // A tile's layout repeats every 8 rows, so all passes share one address register.
  DEVICE int chunk_offset(int pass) const {
    static_assert(ROW_STEP % 8 == 0, "a pass must cover whole periods of the layout");
    return Tile::offset(first_row, column) + Tile::offset(pass * ROW_STEP, 0);
  }
};
