// Loads one k-tile of an operand from global into shared memory.
//
// The layout in shared memory is made of lines of chunks. A line is a row of the operand, and a chunk is CHUNK adjacent
// positions of the reduction. In a TRANSPOSED layout, a line is one position, and a chunk is CHUNK adjacent rows.
//     static constexpr bool TRANSPOSED;
//     static constexpr int ROWS, CHUNK, BYTES;
//     static int source_row(int row);                  the row of the operand that goes to this row of the tile
//     static int offset(int line, int chunk);          in bytes
//     static void store(char* chunk, const Vec (&pieces)[]);
#include "core/vector.cuh"
#include "gemm/multistage/iterators.cuh"

// Each thread loads REPEATS chunks of every LINE_STEP-th line, one in each pass. It takes more than one chunk of a line
// only if the threads would not cover whole lines otherwise. `load` issues the global loads. If ASYNC they are
// cp.async, and go straight to shared memory. Otherwise they wait in registers until `store`.
template <class Config, class Iterator, class Layout, bool ASYNC>
struct TileLoader {
  using Element = typename Iterator::Element;
  static constexpr bool TRANSPOSED = Layout::TRANSPOSED;
  static constexpr int LINES = TRANSPOSED ? Config::TILE_K : Layout::ROWS;
  static constexpr int CHUNKS = (TRANSPOSED ? Layout::ROWS : Config::TILE_K) / Layout::CHUNK;
  static constexpr int COLUMNS = math::gcd(CHUNKS, Config::THREADS), REPEATS = CHUNKS / COLUMNS;
  static constexpr int LINE_STEP = Config::THREADS / COLUMNS, PASSES = ceil_div(LINES, LINE_STEP) * REPEATS;
  // A chunk takes several loads if the operand's alignment allows no wider one.
  static constexpr int WIDTH = Iterator::VECTOR, PIECES = Layout::CHUNK / WIDTH;
  static constexpr int OWN_ROWS = TRANSPOSED ? REPEATS * PIECES : PASSES;
  using Piece = Vec<Element, WIDTH>;

  Iterator iterator;
  int first_line, column;
  typename Iterator::Row rows[OWN_ROWS];
  Piece held[PASSES][PIECES];

  DEVICE TileLoader(const Iterator& iterator) : iterator(iterator) {
    constexpr bool ACROSS_LINES = Iterator::CONTIGUOUS == (TRANSPOSED ? Axis::reduction : Axis::rows);
    const u32 thread = threadIdx.x;
    first_line = ACROSS_LINES ? thread % LINE_STEP : thread / COLUMNS;
    column = ACROSS_LINES ? thread / LINE_STEP : thread % COLUMNS;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      rows[i] = iterator.row(TRANSPOSED ? along_line(i / PIECES, i % PIECES) : Layout::source_row(line(i)));
    }
  }

  DEVICE void load(int k_tile, char* tile) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const auto k = iterator.k(k_tile, TRANSPOSED ? line(pass) : along_line(pass, piece));
        if (!has_line(pass)) continue;
        const auto [address, inside] = iterator.locate(rows[TRANSPOSED ? pass % REPEATS * PIECES + piece : pass], k);
        if constexpr (ASYNC) {
          const u32 chunk = ptx::shared_address(tile) + chunk_offset(pass);
          if (Iterator::HAS_FILL && !inside) fill().store(tile + chunk_offset(pass) + piece * sizeof(Piece));
          else ptx::cp_async<sizeof(Piece)>(chunk + piece * sizeof(Piece), address, inside);
        } else {
          held[pass][piece] = fill();
          if (inside) held[pass][piece] = Piece::load(address);
        }
      }
    }
  }

  DEVICE void store(char* tile) const {
    if constexpr (!ASYNC) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (has_line(pass)) Layout::store(tile + chunk_offset(pass), held[pass]);
      }
    }
  }

 private:
  DEVICE Piece fill() const {
    if constexpr (Iterator::HAS_FILL) return Piece::splat(iterator.params.fill);
    else return {};
  }
  static DEVICE int lines_down(int pass) { return pass / REPEATS * LINE_STEP; }
  static DEVICE int chunks_across(int pass) { return pass % REPEATS * COLUMNS; }
  DEVICE int line(int pass) const { return first_line + lines_down(pass); }
  DEVICE int along_line(int pass, int piece) const {
    return (column + chunks_across(pass)) * Layout::CHUNK + piece * WIDTH;
  }
  DEVICE bool has_line(int pass) const { return lines_down(pass) + LINE_STEP <= LINES || line(pass) < LINES; }

  // A layout repeats every 8 lines, so usually one address register serves all passes.
  DEVICE int chunk_offset(int pass) const {
    if constexpr (LINE_STEP % 8) return Layout::offset(line(pass), column + chunks_across(pass));
    else return Layout::offset(first_line, column) + Layout::offset(lines_down(pass), chunks_across(pass));
  }
};
