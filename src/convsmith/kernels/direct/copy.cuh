// A block's threads copy a 2-D tile from any strides into shared memory, with a fill value where nothing can be read.
//
// Config:
//   CP_ASYNC: whether the GPU has cp.async.
//   THROUGH_L1: whether its copies are cached in L1.
//   HELD_WORDS: without cp.async, the registers that a thread fills with loads before it stores any.
#include "core/vector.cuh"

// What one axis adds to an address, in elements. It is unsigned because it may wrap where it is not `inside`.
template <class Config>
struct PartialOffset {
  using Offset = make_unsigned_t<typename Config::Offset>;
  Offset offset;
  bool inside;

  static DEVICE PartialOffset at(i64 index, i64 stride, bool inside = true) {
    return {Offset(index) * Offset(stride), inside};
  }
  DEVICE PartialOffset operator+(const PartialOffset& other) const {
    return {offset + other.offset, inside && other.inside};
  }
  template <class Element>
  DEVICE const Element* from(const Element* origin) const {
    return origin + typename Config::Offset(offset);
  }
};

// One column of a copy.
template <class Config>
struct CopyColumn {
  PartialOffset<Config> source;
  u32 smem_offset;  // in bytes, from the start of a row
  bool wanted = true;
};

// Copies ROWS x COLUMNS cells. A cell is WIDTH elements, and is converted to Stored. `row_at(i)` returns a row's
// PartialOffset, and `column_at(j)` a CopyColumn. A thread computes a column once and then walks down it, so a cell
// costs few instructions even if it is a single element. The copy is complete after `wait_for_copies`.
// If only some of a block's threads take part, Config::THREADS counts those, and `thread` is the index among them.
template <class Config, int ROWS, int ROW_BYTES, int COLUMNS, class Element, class Stored, int WIDTH, class RowAt,
          class ColumnAt>
DEVICE void copy_to_smem(char* tile, const Element* source, Vec<Stored, WIDTH> fill, RowAt row_at, ColumnAt column_at,
                         u32 thread = threadIdx.x) {
  using Cell = Vec<Element, WIDTH>;
  constexpr bool VERBATIM = is_same_v<Element, Stored>, ASYNC = Config::CP_ASYNC && VERBATIM && sizeof(Cell) >= 4;
  // If there are fewer columns than threads, each column is cut into segments. A batch's loads are in flight together.
  constexpr int ROWS_PER_THREAD = ceil_div(ROWS, math::max(Config::THREADS / COLUMNS, 1));
  constexpr int MAX_BATCH = ASYNC ? 12 : Config::HELD_WORDS / ceil_div(sizeof(Cell), 4);
  constexpr int BATCH = ceil_div(ROWS_PER_THREAD, ceil_div(ROWS_PER_THREAD, MAX_BATCH));
  constexpr int SEGMENT = round_up(ROWS_PER_THREAD, BATCH);

#pragma unroll 1
  for (u32 item = thread; item < COLUMNS * ceil_div(ROWS, SEGMENT); item += Config::THREADS) {
    const CopyColumn<Config> column = column_at(item % COLUMNS);
    if (!column.wanted) continue;
    // Without the pins, the compiler would hoist every row's offset out of the loops, and redo the column for each.
    const Element* const origin = ptx::pinned_global(column.source.from(source));
    int first = SEGMENT < ROWS ? item / COLUMNS * SEGMENT : 0;
    ptx::pin_register(first);
    const int end = math::min(first + SEGMENT, ROWS);
#pragma unroll 1
    do {
      const auto valid = [&](int i) { return ROWS % BATCH == 0 || i < ROWS % BATCH || first + BATCH <= ROWS; };
      char* const destination = tile + column.smem_offset + first * ROW_BYTES;
      [[maybe_unused]] Cell held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const PartialOffset<Config> row = row_at(first + i);
        const bool inside = row.inside && column.source.inside;
        if constexpr (ASYNC) {
          const u32 address = ptx::shared_address(destination) + i * ROW_BYTES;
          if (valid(i) && (inside || !Config::HAS_FILL)) {
            ptx::cp_async<sizeof(Cell), Config::THROUGH_L1>(address, row.from(origin), inside);
          }
          if (valid(i) && !inside && Config::HAS_FILL) fill.store(destination + i * ROW_BYTES);
        } else {
          if constexpr (VERBATIM) held[i] = fill;
          else held[i] = Cell{};
          if (valid(i) && inside) held[i] = Cell::load(row.from(origin));
        }
      }
      if constexpr (!ASYNC) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          Vec<Stored, WIDTH> cell;
          if constexpr (VERBATIM) {
            cell = held[i];
          } else {
            const bool filled = Config::HAS_FILL && !(row_at(first + i).inside && column.source.inside);
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) cell.words[j] = filled ? fill.words[j] : held[i].template get<Stored>(j);
          }
          if (valid(i)) cell.store(destination + i * ROW_BYTES);
        }
      }
    } while (BATCH < SEGMENT && (first += BATCH) < end);
  }
}

template <class Config>
DEVICE void wait_for_copies() {
  if constexpr (Config::CP_ASYNC) {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }
  ptx::sync_block();
}
