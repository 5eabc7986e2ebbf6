// Moves a source into a shared-memory tile, one step of the reduction at a time.
#include "core/vector.cuh"
#include "gemm/multistage/iterators.cuh"

// A tile is loaded in lines of chunks. A line is one of the source's rows, and a chunk some neighbouring terms; or if
// the tile is TURNED, a line is one term, and a chunk some neighbouring rows.
//
// Each thread serves one chunk of every LINE_STEP-th line. `fetch` starts a step's loads. With ASYNC they go straight
// to shared memory; otherwise they wait in registers until `land`.
template <class Config, class Source, class Tile, bool ASYNC>
struct Loader {
  using Element = typename Source::Element;
  static constexpr bool TURNED = Tile::TURNED;
  static constexpr int LINES = TURNED ? Config::TILE_K : Tile::ROWS;
  static constexpr int COLUMNS = (TURNED ? Tile::ROWS : Config::TILE_K) / Tile::CHUNK;
  static constexpr int LINE_STEP = Config::THREADS / COLUMNS, PASSES = ceil_div(LINES, LINE_STEP);
  static constexpr int WIDTH = lesser(Source::VECTOR, Tile::CHUNK), PIECES = Tile::CHUNK / WIDTH;
  static_assert(Config::THREADS % COLUMNS == 0, "a pass must cover whole lines");
  using Piece = Pack<Element, WIDTH>;

  Source source;
  int first_line, column;
  typename Source::Row rows[TURNED ? PIECES : PASSES];
  Piece held[PASSES][PIECES];

  DEVICE Loader(const Source& source) : source(source) {
    constexpr bool ACROSS_LINES = Source::CONTIGUOUS == (TURNED ? Axis::reduction : Axis::rows);
    const u32 thread = threadIdx.x;
    first_line = ACROSS_LINES ? thread % LINE_STEP : thread / COLUMNS;
    column = ACROSS_LINES ? thread / LINE_STEP : thread % COLUMNS;
#pragma unroll
    for (int i = 0; i < (TURNED ? PIECES : PASSES); ++i) {
      rows[i] = source.row(TURNED ? along_line(i) : Tile::source_row(line(i)));
    }
  }

  DEVICE void fetch(int step, char* tile) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const auto term = source.term(step, TURNED ? line(pass) : along_line(piece));
        if (!serves(pass)) continue;
        const auto [address, inside] = source.locate(rows[TURNED ? piece : pass], term);
        if constexpr (ASYNC) {
          const u32 chunk = ptx::shared_address(tile) + chunk_offset(pass);
          if (Source::HAS_FILL && !inside) fill().store(tile + chunk_offset(pass) + piece * sizeof(Piece));
          else ptx::cp_async<sizeof(Piece)>(chunk + piece * sizeof(Piece), address, inside);
        } else {
          held[pass][piece] = fill();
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
  DEVICE Piece fill() const {
    if constexpr (Source::HAS_FILL) return Piece::repeating(source.params.fill);
    else return {};
  }
  DEVICE int line(int pass) const { return first_line + pass * LINE_STEP; }
  DEVICE int along_line(int piece) const { return column * Tile::CHUNK + piece * WIDTH; }
  DEVICE bool serves(int pass) const { return (pass + 1) * LINE_STEP <= LINES || line(pass) < LINES; }

  // A tile's layout repeats every 8 lines, so mostly all passes share one address register.
  DEVICE int chunk_offset(int pass) const {
    if constexpr (LINE_STEP % 8) return Tile::offset(line(pass), column);
    else return Tile::offset(first_line, column) + Tile::offset(pass * LINE_STEP, 0);
  }
};
