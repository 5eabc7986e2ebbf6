// A block's threads copy a table from any strides into shared memory, with a fill value where there is nothing to read.
#include "core/vector.cuh"

// One part of an address, in elements. It is unsigned because it may wrap where there is nothing to read.
template <class Config>
struct Line {
  using Offset = Choose<sizeof(typename Config::Offset) == 4, u32, u64>;
  Offset offset;
  bool inside;

  static DEVICE Line at(i64 index, i64 stride, bool inside = true) { return {Offset(index) * Offset(stride), inside}; }
  DEVICE Line operator+(const Line& other) const { return {offset + other.offset, inside && other.inside}; }
  template <class Element>
  DEVICE const Element* from(const Element* origin) const {
    return origin + typename Config::Offset(offset);
  }
};

template <class Config>
struct Column {
  Line<Config> line;
  u32 place;  // in bytes, from the start of its row in shared memory
  bool wanted = true;
};

// A cell is WIDTH elements, converted to Stored. A thread works out a Column once and walks down it, so a cell costs
// few instructions even when it is a single element. The copy is complete after `await_tables`.
template <class Config, int ROWS, int ROW_BYTES, int COLUMNS, class Element, class Stored, int WIDTH, class RowAt,
          class ColumnAt>
DEVICE void copy_table(char* table, const Element* source, Pack<Stored, WIDTH> fill, RowAt row_at, ColumnAt column_at) {
  using Cell = Pack<Element, WIDTH>;
  constexpr bool VERBATIM = same_type<Element, Stored>, ASYNC = Config::CP_ASYNC && VERBATIM && sizeof(Cell) >= 4;
  // If there are fewer columns than threads, each is cut into bands. A batch's loads are in flight together.
  constexpr int SHARE = ceil_div(ROWS, greater(Config::THREADS / COLUMNS, 1));
  constexpr int MOST = ASYNC ? 12 : Config::HELD_WORDS / ceil_div(sizeof(Cell), 4);
  constexpr int BATCH = ceil_div(SHARE, ceil_div(SHARE, MOST)), BAND = round_up(SHARE, BATCH);

#pragma unroll 1
  for (u32 item = threadIdx.x; item < COLUMNS * ceil_div(ROWS, BAND); item += Config::THREADS) {
    const Column<Config> column = column_at(item % COLUMNS);
    if (!column.wanted) continue;
    // Left to itself, the compiler would work out every row ahead of the loops, and redo the column for each.
    const Element* const origin = ptx::pinned_global(column.line.from(source));
    int first = BAND < ROWS ? item / COLUMNS * BAND : 0;
    ptx::pin_register(first);
    const int end = lesser(first + BAND, ROWS);
#pragma unroll 1
    do {
      const auto exists = [&](int i) { return ROWS % BATCH == 0 || i < ROWS % BATCH || first + BATCH <= ROWS; };
      char* const places = table + column.place + first * ROW_BYTES;
      [[maybe_unused]] Cell held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Line<Config> row = row_at(first + i);
        const bool inside = row.inside && column.line.inside;
        if constexpr (ASYNC) {
          const u32 place = ptx::shared_address(places) + i * ROW_BYTES;
          if (exists(i) && (inside || !Config::HAS_FILL)) ptx::cp_async<sizeof(Cell)>(place, row.from(origin), inside);
          if (exists(i) && !inside && Config::HAS_FILL) fill.store(places + i * ROW_BYTES);
        } else {
          if constexpr (VERBATIM) held[i] = fill;
          else held[i] = Cell{};
          if (exists(i) && inside) held[i] = Cell::load(row.from(origin));
        }
      }
      if constexpr (!ASYNC) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          Pack<Stored, WIDTH> cell;
          if constexpr (VERBATIM) {
            cell = held[i];
          } else {
            const bool filled = Config::HAS_FILL && !(row_at(first + i).inside && column.line.inside);
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) cell.words[j] = filled ? fill.words[j] : held[i].template get<Stored>(j);
          }
          if (exists(i)) cell.store(places + i * ROW_BYTES);
        }
      }
    } while (BATCH < BAND && (first += BATCH) < end);
  }
}

template <class Config>
DEVICE void await_tables() {
  if constexpr (Config::CP_ASYNC) {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }
  ptx::sync_block();
}
