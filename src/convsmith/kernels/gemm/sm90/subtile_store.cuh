// The way from wgmma's accumulators to the result in a persistent kernel.
//
// Config:
//   TMA_STORE: whether TMA stores the subtiles. If not, the threads do.
//   STORE_OFFSET, STORE_BUFFERS, SUBTILE_BYTES: where the subtile buffers begin, a warpgroup's number, and their size.
//   STORE_ROWS: the pixels in one box of the result's tensor map.
//   RESIDUALS: how many epilogue operands vary by pixel and by filter, and are loaded by TMA; up to three.
//   RESIDUAL_BARRIERS: where their mbarriers begin, one for each warpgroup.
// Params:
//   y_map, residual_map, second_residual_map, third_residual_map: the tensor maps of the result and the residuals.
#include "gemm/sm90/row_operands.cuh"
#include "gemm/tma/load.cuh"

// It gathers nothing. The classes of statistics.cuh derive from it, and replace what they need.
struct NoStatistics {
  static constexpr bool READS_SUBTILES = false;
  template <class... Any>
  DEVICE NoStatistics(const Any&...) {}
  template <class... Any>
  DEVICE void add(const Any&...) {}
  template <class... Any>
  DEVICE void add_subtile(const Any&...) const {}
  template <class... Any>
  DEVICE void write(const Any&...) const {}
};

// Applies the epilogue in registers, and writes subtiles of 64 filters by SUBTILE_M pixels to swizzled buffers in
// shared memory, whose rows follow the result's contiguous axis. If it can, TMA stores them from there and clips the
// edges; the warpgroup is then free for its next tile as soon as the last subtile is in shared memory. Otherwise the
// threads copy the rows out themselves.
//
// Three epilogue operands may vary by pixel, as a residual does. Each subtile then has a buffer for each, into which
// TMA loads it during the mainloop. A warp reads its part of them, and overwrites that of the first with the results.
template <class Config, class Epilogue, class Tile, class Statistics>
struct SubtileStore {
  using Result = typename Config::Result;
  using Accumulator = typename Config::Accumulator;
  using Coords = ConsumerCoords<Config>;
  using Out = Output<Config, Epilogue, 1>;
  using OfRows = typename RowOperands<Config, Epilogue>::TwoGroups;
  static constexpr int SIZE = sizeof(Result), SIDE = SIZE == 4 ? 32 : 64;
  // If 64 results are longer than the widest swizzle, a row continues in a second box.
  static constexpr int ROW_BYTES = math::min(64 * SIZE, 128), COLUMNS = ROW_BYTES / SIZE;
  static constexpr int ATOMS = Coords::ATOMS, BUFFERS = Config::STORE_BUFFERS;
  static constexpr int SUBTILE_M = math::min(SIDE, Config::WARPGROUP_M);
  static constexpr int SUBTILES = ceil_div(Config::WARPGROUP_M, SUBTILE_M);  // in an atom
  static constexpr int RESIDUALS = Config::RESIDUALS;
  static constexpr bool HAS_RESIDUAL = RESIDUALS > 0;
  static constexpr int RESIDUAL_PITCH = ATOMS * SUBTILES * Config::SUBTILE_BYTES;  // from one's buffer to the next's
  static_assert(!HAS_RESIDUAL || (Config::TMA_STORE && BUFFERS == RESIDUALS * ATOMS * SUBTILES));
  const typename Config::Params& params;
  const Coords coords;
  u32 buffer = 0, residual_phase_bit = 0;
  typename Out::Channels channels[ATOMS][2];
  RowOperands<Config, Epilogue> row_operands;

  // With TMA_STORE, one thread calls this before a barrier of the whole block.
  static DEVICE void set_up(const typename Config::Params& params) {
    ptx::prefetch_map(params.y_map);
    if constexpr (HAS_RESIDUAL) {
      unrolled<RESIDUALS>([&](auto residual) { ptx::prefetch_map(residual_map(params, residual)); });
      for (int warpgroup = 0; warpgroup < Config::CONSUMERS * Coords::CONSUMER_THREADS / 128; ++warpgroup) {
        ptx::mbarrier_init(residual_barrier(warpgroup), 1);
      }
      ptx::fence_async_proxy();
    }
  }

  DEVICE void prepare(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2 * ATOMS; ++i) {
      channels[i / 2][i % 2] = Out::channels(params, tile.group, tile.first_filter + coords.filter(i / 2, i % 2));
    }
    row_operands.load(params, tile, coords);
    if constexpr (HAS_RESIDUAL) {
      if (coords.warp == 0 && has_atom(tile, 0) && ptx::elect_one()) load_residual(tile);
    }
  }

  DEVICE void store(const Tile& tile, const typename Coords::Accumulators& acc) {
    if constexpr (HAS_RESIDUAL) {
      if (!has_atom(tile, 0)) return;
      ptx::mbarrier_wait(residual_barrier(coords.warpgroup), residual_phase_bit);
      residual_phase_bit ^= 1;
      buffer = 0;
    }
    row_operands.share(coords);
    auto next_rows = row_operands.of_groups(coords, 0);
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      const int filter = tile.first_filter + coords.atom_filter(atom);
      if (!has_atom(tile, atom)) break;
      Statistics statistics(params, tile, coords);
#pragma unroll
      for (int first = 0; first < Config::WARPGROUP_M; first += SUBTILE_M) {
        const int rows = math::min(SUBTILE_M, Config::WARPGROUP_M - first);
        char* const subtile = buffer_at(buffer);
        buffer = buffer + 1 < BUFFERS ? buffer + 1 : 0;
#pragma unroll
        for (int row = 0; row < rows; row += 16) {
          const Accumulator* const own = acc[atom] + (first + row) / 2;
          const OfRows of_rows = next_rows;  // read a step ahead, since no load can pass the stores to the subtile
          next_rows = row_operands.of_groups(coords, (first + row + 16) % Config::WARPGROUP_M / 8);
          if constexpr (SIZE == 2) write_pairs(subtile, row, atom, own, of_rows, statistics, (first + row) / 8);
          else write_elements(subtile, row, atom, own, of_rows);
        }
        const int first_row = coords.part_m() * Config::WARPGROUP_M + first;
        if constexpr (Config::TMA_STORE) store_by_tma(tile, subtile, filter, first_row, rows);
        else if constexpr (Config::Y_BY_PIXEL) copy_filter_rows(tile, subtile, filter, first_row, rows);
        else copy_pixel_rows(tile, subtile, filter, first_row, rows);
        statistics.add_subtile(params, tile, subtile, filter, first_row, rows);
      }
      statistics.write(params, tile, coords, atom);
    }
    // The next tile's residuals will overwrite the buffers.
    if constexpr (HAS_RESIDUAL && Statistics::READS_SUBTILES) ptx::barrier_sync(STORE_BARRIER + coords.warpgroup, 128);
  }

  // Shared memory must outlive TMA's reads of it.
  DEVICE void consumer_tail() const {
    if (Config::TMA_STORE && coords.warp == 0 && ptx::elect_one()) ptx::tma_store_wait<0>();
  }
  static DEVICE void producer_tail() {}

 private:
  // The offset of an element in a buffer, in bytes.
  static DEVICE u32 swizzled(u32 row, u32 element) {
    const u32 box = SIZE == 4 ? element / COLUMNS * (SUBTILE_M * ROW_BYTES) : 0;
    const u32 column = SIZE == 4 ? element % COLUMNS : element;
    return box + row * ROW_BYTES + (column * SIZE ^ row % 8 / (128 / ROW_BYTES) * 16);
  }
  static DEVICE u32 residual_barrier(u32 warpgroup) {
    return ptx::shared_address(ptx::shared_memory()) + Config::RESIDUAL_BARRIERS + 8 * warpgroup;
  }
  template <int RESIDUAL>
  static DEVICE const TensorMap& residual_map(const typename Config::Params& params, Constant<RESIDUAL>) {
    if constexpr (RESIDUAL == 0) return params.residual_map;
    else if constexpr (RESIDUAL == 1) return params.second_residual_map;
    else return params.third_residual_map;
  }
  DEVICE char* buffer_at(u32 index) const {
    return ptx::shared_memory() + Config::STORE_OFFSET + (coords.warpgroup * BUFFERS + index) * Config::SUBTILE_BYTES;
  }
  DEVICE bool has_atom(const Tile& tile, int atom) const {
    return Config::K % Config::TILE_N == 0 || tile.first_filter + coords.atom_filter(atom) < Config::K;
  }

  DEVICE void load_residual(const Tile& tile) const {
    const int atoms = ATOMS > 1 && has_atom(tile, 1) ? 2 : 1;
    ptx::tma_store_wait<0>();  // the previous tile has left the buffers
    const u32 barrier = residual_barrier(coords.warpgroup);
    ptx::mbarrier_arrive_expecting(barrier, RESIDUALS * atoms * Config::WARPGROUP_M * 64 * SIZE);
    for (int atom = 0; atom < atoms; ++atom) {
      const int filter = tile.group * Config::K + tile.first_filter + coords.atom_filter(atom);
#pragma unroll
      for (int row = 0; row < Config::WARPGROUP_M; row += Config::STORE_ROWS) {
        const auto at = tile.pixels.box(params, filter, coords.part_m() * Config::WARPGROUP_M + row);
        const u32 subtile = ptx::shared_address(buffer_at(atom * SUBTILES + row / SUBTILE_M));
#pragma unroll
        for (int column = 0; column < 64; column += COLUMNS) {
          unrolled<RESIDUALS>([&](auto residual) {
            const u32 box = subtile + decltype(residual)::VALUE * RESIDUAL_PITCH + swizzled(row % SUBTILE_M, column);
            at.plus_channels(column).load(box, residual_map(params, residual), barrier);
          });
        }
      }
    }
  }

  // `read(operand, residual)` gives a Vec of the residual with that number, of which the element at `index` is used.
  // `of_rows` holds the row operands of the thread's two pixels, and this is for the one that `pixel` numbers.
  template <class Read, class Pair>
  DEVICE auto operands_of(int atom, int half, Read read, int index, const Pair& of_rows, int pixel) const {
    auto operands = channels[atom][half].operands[0];
    [[maybe_unused]] int residual = 0, row_operand = 0;
    Epilogue::each_operand([&](auto operand) {
      using Array = decltype(operand);
      if constexpr (is_row_operand<Config, Array>) operands.set(operand, of_rows, 2 * row_operand++ + pixel);
      else if constexpr (Array::BY_PIXEL) operands.set(operand, read(operand, residual++), index);
    });
    return operands;
  }

  // This and write_pairs write the warp's 16 filters at 16 pixels, from pixel `first` of the subtile on.
  //
  // stmatrix moves only 16-bit values. For a channels-last result, these scalar accesses have no bank conflicts.
  DEVICE void write_elements(char* subtile, int first, int atom, const Accumulator* acc, const OfRows& of_rows) const {
    const auto address = [&](int i) {
      const u32 pixel = coords.lane % 4 * 2 + i % 2, filter = 16 * coords.warp + coords.lane / 4 + i / 2 % 2 * 8;
      if constexpr (Config::Y_BY_PIXEL) return subtile + swizzled(filter, first + i / 4 * 8 + pixel);
      else return subtile + (first + i / 4 * 8) * ROW_BYTES + swizzled(pixel, filter);
    };
    typename Out::Value values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto read = [&](auto operand, int residual) {
        return Vec<typename decltype(operand)::Element, 1>::load(address(i) + residual * RESIDUAL_PITCH);
      };
      values[i] =
          Epilogue::apply(acc[i], operands_of(atom, i / 2 % 2, read, 0, of_rows.pairs[i / 4], i % 2), params.scalars);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) Out::template downcast<1>(values + i).store(address(i));
  }

  DEVICE void write_pairs(char* subtile, int first, int atom, const Accumulator* acc, const OfRows& of_rows,
                          Statistics& statistics, int first_group) const {
    const u32 own_row = ptx::shared_address(subtile) + first * ROW_BYTES +
                        swizzled(coords.lane / 16 * 8 + coords.lane % 8, 16 * coords.warp + (coords.lane & 8));
    u32 pairs[4], residuals[math::max(RESIDUALS, 1)][4];
    unrolled<RESIDUALS>([&](auto residual) {
      constexpr int R = decltype(residual)::VALUE;
      ptx::ldmatrix_x4_transposed(residuals[R], own_row + R * RESIDUAL_PITCH);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto read = [&](auto operand, int residual) {
        return Vec<typename decltype(operand)::Element, 2>{{residuals[residual][i]}};
      };
      OperandValues<typename Config::Compute, Epilogue::OPERANDS> operands[2];
      typename Out::Value values[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        operands[j] = operands_of(atom, i % 2, read, j, of_rows.pairs[i / 2], j);
        values[j] = Epilogue::apply(acc[2 * i + j], operands[j], params.scalars);
      }
      const auto results = Out::template downcast<2>(values);
      statistics.add(first_group + i / 2, i % 2, results, operands, params.scalars);
      pairs[i] = results.words[0];
    }
    if constexpr (Config::Y_BY_PIXEL) {
      char* const rows = subtile + coords.warp * 16 * ROW_BYTES;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 offset = swizzled(coords.lane / 4, first + i / 2 * 8 + coords.lane % 4 * 2) + i % 2 * 8 * ROW_BYTES;
        *reinterpret_cast<u32*>(rows + offset) = pairs[i];
      }
    } else {
      ptx::stmatrix_x4_transposed(own_row, pairs);
    }
  }

  DEVICE void store_by_tma(const Tile& tile, const char* subtile, int filter, int first, int rows) const {
    ptx::fence_async_proxy();
    // One barrier says both that this buffer is written and that TMA has read the next one.
    if constexpr (!HAS_RESIDUAL) {
      if (coords.warp == 0 && ptx::elect_one()) ptx::tma_store_wait<BUFFERS - 2>();
    }
    ptx::barrier_sync(STORE_BARRIER + coords.warpgroup, 128);
    if (coords.warp == 0 && ptx::elect_one()) {
#pragma unroll
      for (int row = 0; row < rows; row += Config::STORE_ROWS) {
        const auto at = tile.pixels.box(params, tile.group * Config::K + filter, first + row);
#pragma unroll
        for (int column = 0; column < 64; column += COLUMNS) {
          at.plus_channels(column).store(ptx::shared_address(subtile) + swizzled(row, column), params.y_map);
        }
      }
      ptx::tma_store_commit();
    }
  }

  // For a channels-last result. A row of the buffer is a pixel, and holds filters from all four warps.
  DEVICE void copy_pixel_rows(const Tile& tile, const char* subtile, int filter, int first, int rows) const {
    constexpr u32 WIDTH = math::min(Config::Y_VECTOR, 8), LANES = math::min(32u, 64 / WIDTH), ROW_STEP = 128 / LANES;
    const u32 thread = coords.warp * 32 + coords.lane, column = thread % LANES * WIDTH;
    Result* const y = static_cast<Result*>(params.y.data) + tile.group * Config::K + filter + column;
    ptx::barrier_sync(STORE_BARRIER + coords.warpgroup, 128);  // this buffer is written, and the next one is read
#pragma unroll 4
    for (int pass = 0; pass < rows / ROW_STEP; ++pass) {
      const int row = pass * ROW_STEP + thread / LANES;
      const bool valid = tile.pixels.has_row(params, first + row);
      Result* const run = y + tile.pixels.pixel(params, valid ? first + row : 0).offset_in(params.y);
#pragma unroll
      for (int at = 0; at < 64; at += LANES * WIDTH) {
        const auto vec = Vec<Result, WIDTH>::load(subtile + swizzled(row, column + at));
        if (valid && filter + column + at < Config::K) vec.store(run + at);
      }
    }
  }

  // For an NCHW result. A row of the buffer is a filter, so each warp copies the 16 rows that it wrote.
  DEVICE void copy_filter_rows(const Tile& tile, const char* subtile, int filter, int first, int rows) const {
    using Offset = typename Config::Offset;
    constexpr u32 WIDTH = Config::Y_PIXEL_VECTOR, LANES = math::min(32u, SIDE / WIDTH), ROW_STEP = 32 / LANES;
    const int own = coords.warp * 16 + coords.lane / LANES;
    ptx::sync_warp();  // this buffer is written, and the next one is read
#pragma unroll
    for (int at = 0; at < rows; at += LANES * WIDTH) {
      const int column = at + coords.lane % LANES * WIDTH;
      if (column >= rows || !tile.pixels.has_row(params, first + column)) continue;
      Result* const y =
          static_cast<Result*>(params.y.data) + tile.pixels.pixel(params, first + column).offset_in(params.y);
#pragma unroll 4
      for (int pass = 0; pass < 16 / ROW_STEP; ++pass) {
        const int row = own + pass * ROW_STEP;
        const auto vec = Vec<Result, WIDTH>::load(subtile + swizzled(row, column));
        if (Config::K % 64 == 0 || filter + row < Config::K) {
          vec.store(y + Offset(tile.group * Config::K + filter + row) * Offset(params.y.c));
        }
      }
    }
  }
};
