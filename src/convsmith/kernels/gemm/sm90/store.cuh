// The two ways from wgmma's accumulators to the result.
//
// wgmma computes the transposed tile, 64 filters by WARPGROUP_M pixels to an instruction. In each such band a thread
// holds filters `lane / 4` and 8 above, of its warp's 16, at pixels `2 * (lane % 4)` and 1 above, of every 8.
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/wgrad.cuh"

// A consumer thread's place in its tile.
template <class Config>
struct Seat {
  static constexpr int BANDS = Config::WARPGROUP_N / 64;
  static constexpr int PARTS_N = Config::TILE_N / Config::WARPGROUP_N, PARTS_M = Config::TILE_M / Config::WARPGROUP_M;
  static constexpr int TEAM_THREADS = 128 * PARTS_N * PARTS_M;
  using Sums = typename Config::Sum[BANDS][Config::WARPGROUP_M / 2];
  u32 warpgroup, warp, lane;

  DEVICE int team() const { return warpgroup / (PARTS_N * PARTS_M); }
  DEVICE int part() const { return warpgroup / PARTS_N % PARTS_M; }
  DEVICE int band_filter(int band) const { return warpgroup % PARTS_N * Config::WARPGROUP_N + band * 64; }
  DEVICE int filter(int band, int half) const { return band_filter(band) + warp * 16 + half * 8 + lane / 4; }
};

// Named barriers; 0 is the whole block's.
enum NamedBarrier : int { STORE_BARRIER = 1, TURN_BARRIER = 5 };

// Applies the epilogue in registers, and lays pieces of 64 filters by SIDE pixels in swizzled buffers, in rows that
// follow the result's contiguous axis. TMA takes them from there if it can, and clips the edges; the warpgroup is then
// free for its next tile as soon as the last piece is in shared memory. Otherwise the threads copy the rows out
// themselves.
//
// One operand may vary by pixel, as a residual does. Each piece then has a buffer of its own, into which TMA brings
// that operand during the multiplication; a warp reads its part and lays the results over it.
template <class Config, class Epilogue>
struct PieceStore {
  using Result = typename Config::Result;
  using Sum = typename Config::Sum;
  using Out = Output<Config, Epilogue, 1>;
  static constexpr int SIZE = sizeof(Result), SIDE = SIZE == 4 ? 32 : 64;
  // A row of 64 results that is longer than a swizzle spans goes on in a second box.
  static constexpr int ROW_BYTES = lesser(64 * SIZE, 128), COLUMNS = ROW_BYTES / SIZE;
  static constexpr int BANDS = Seat<Config>::BANDS, BUFFERS = Config::STORE_BUFFERS;
  static constexpr int PIECE = lesser(SIDE, Config::WARPGROUP_M), PIECES = ceil_div(Config::WARPGROUP_M, PIECE);
  static constexpr bool HAS_RESIDUAL = Config::Residual::INDEX >= 0;
  static_assert(!HAS_RESIDUAL || (Config::TMA_STORE && BUFFERS == BANDS * PIECES), "each piece needs its buffer");
  const typename Config::Params& params;
  const Seat<Config> seat;
  u32 buffer = 0, residual_lap = 0;
  typename Out::Filters filters[BANDS][2];

  // For the TMA store: by one thread, ahead of a barrier of the whole block.
  static DEVICE void set_up(const typename Config::Params& params) {
    ptx::prefetch_map(params.y_map);
    if constexpr (HAS_RESIDUAL) {
      ptx::prefetch_map(params.residual_map);
      for (int warpgroup = 0; warpgroup < Config::THREADS / 128; ++warpgroup) ptx::mbarrier_init(landed(warpgroup), 1);
      ptx::fence_async_proxy();
    }
  }

  // Called before the multiplication, which hides these loads.
  DEVICE void prepare(const Tile<Config>& tile) {
#pragma unroll
    for (int i = 0; i < 2 * BANDS; ++i) {
      filters[i / 2][i % 2] = Out::filters(params, tile.group, tile.first_filter + seat.filter(i / 2, i % 2));
    }
    if constexpr (HAS_RESIDUAL) {
      if (seat.warp == 0 && has_band(tile, 0) && ptx::elect_one()) fetch_residual(tile);
    }
  }

  DEVICE void store(const Tile<Config>& tile, const typename Seat<Config>::Sums& sums) {
    if constexpr (HAS_RESIDUAL) {
      if (!has_band(tile, 0)) return;
      ptx::mbarrier_wait(landed(seat.warpgroup), residual_lap);
      residual_lap ^= 1;
      buffer = 0;
    }
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const int filter = tile.first_filter + seat.band_filter(band);
      if (!has_band(tile, band)) break;
#pragma unroll
      for (int first = 0; first < Config::WARPGROUP_M; first += PIECE) {
        const int rows = lesser(PIECE, Config::WARPGROUP_M - first);
        char* const piece = buffer_at(buffer);
        buffer = buffer + 1 < BUFFERS ? buffer + 1 : 0;
#pragma unroll
        for (int row = 0; row < rows; row += 16) lay(piece, row, band, sums[band] + (first + row) / 2);
        const int first_row = seat.part() * Config::WARPGROUP_M + first;
        if constexpr (Config::TMA_STORE) hand_to_tma(tile, piece, filter, first_row, rows);
        else if constexpr (Config::Y_BY_PIXEL) copy_filter_rows(tile, piece, filter, first_row, rows);
        else copy_pixel_rows(tile, piece, filter, first_row, rows);
      }
    }
  }

  // Shared memory must outlive TMA's reads.
  DEVICE void drain() const {
    if (Config::TMA_STORE && seat.warp == 0 && ptx::elect_one()) ptx::tma_store_wait<0>();
  }
  static DEVICE void accompany() {}

 private:
  static DEVICE u32 cell(u32 row, u32 element) {
    const u32 box = SIZE == 4 ? element / COLUMNS * (PIECE * ROW_BYTES) : 0,
              column = SIZE == 4 ? element % COLUMNS : element;
    return box + row * ROW_BYTES + (column * SIZE ^ row % 8 / (128 / ROW_BYTES) * 16);
  }
  static DEVICE u32 landed(u32 warpgroup) {
    return ptx::shared_address(ptx::shared_memory()) + Config::RESIDUAL_BARRIERS + 8 * warpgroup;
  }
  DEVICE char* buffer_at(u32 index) const {
    return ptx::shared_memory() + Config::STORE_BUFFER + (seat.warpgroup * BUFFERS + index) * Config::PIECE_BYTES;
  }
  DEVICE bool has_band(const Tile<Config>& tile, int band) const {
    return Config::K % Config::TILE_N == 0 || tile.first_filter + seat.band_filter(band) < Config::K;
  }

  DEVICE void fetch_residual(const Tile<Config>& tile) const {
    const int bands = BANDS > 1 && has_band(tile, 1) ? 2 : 1;
    ptx::tma_store_wait<0>();  // the last tile has left the buffers
    ptx::mbarrier_arrive_expecting(landed(seat.warpgroup), bands * Config::WARPGROUP_M * 64 * SIZE);
    for (int band = 0; band < bands; ++band) {
      const int filter = tile.group * Config::K + tile.first_filter + seat.band_filter(band);
#pragma unroll
      for (int row = 0; row < Config::WARPGROUP_M; row += Config::STORE_ROWS) {
        const Box at = tile.pixels.box(params, filter, seat.part() * Config::WARPGROUP_M + row);
        const u32 piece = ptx::shared_address(buffer_at(band * PIECES + row / PIECE));
#pragma unroll
        for (int column = 0; column < 64; column += COLUMNS) {
          ptx::tma_load(piece + cell(row % PIECE, column), params.residual_map, landed(seat.warpgroup), at.c + column,
                        at.w, at.h, at.n);
        }
      }
    }
  }

  // Writes 16 pixels of the warp's 16 filters.
  DEVICE void lay(char* piece, int first, int band, const Sum* sums) const {
    if constexpr (SIZE == 2) lay_pairs(piece, first, band, sums);
    else lay_singly(piece, first, band, sums);
  }

  template <class Residuals>
  DEVICE auto finished(int band, int half, Sum sum, const Residuals& residuals, int which) const {
    auto operands = filters[band][half].operands[0];
    if constexpr (HAS_RESIDUAL) operands.take(typename Config::Residual{}, residuals, which);
    return Epilogue::apply(sum, operands, params.numbers);
  }

  // The matrix instructions move only 16-bit values. These accesses at least share no bank, in a pixel's row.
  DEVICE void lay_singly(char* piece, int first, int band, const Sum* sums) const {
    const auto place = [&](int i) {
      const u32 pixel = seat.lane % 4 * 2 + i % 2, filter = 16 * seat.warp + seat.lane / 4 + i / 2 % 2 * 8;
      if constexpr (Config::Y_BY_PIXEL) return piece + cell(filter, first + i / 4 * 8 + pixel);
      else return piece + (first + i / 4 * 8) * ROW_BYTES + cell(pixel, filter);
    };
    Pack<typename Config::Residual::Element, 1> residuals[8];
    if constexpr (HAS_RESIDUAL) {
#pragma unroll
      for (int i = 0; i < 8; ++i) residuals[i] = residuals[i].load(place(i));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto value = finished(band, i / 2 % 2, sums[i], residuals[i], 0);
      Out::template narrowed<1>(&value).store(place(i));
    }
  }

  DEVICE void lay_pairs(char* piece, int first, int band, const Sum* sums) const {
    const u32 own_row = ptx::shared_address(piece) + first * ROW_BYTES +
                        cell(seat.lane / 16 * 8 + seat.lane % 8, 16 * seat.warp + (seat.lane & 8));
    u32 pairs[4];
    if constexpr (HAS_RESIDUAL) ptx::ldmatrix_x4_transposed(pairs, own_row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pack<typename Config::Residual::Element, 2> residuals{{HAS_RESIDUAL ? pairs[i] : 0}};
      typename Out::Value values[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) values[j] = finished(band, i % 2, sums[2 * i + j], residuals, j);
      pairs[i] = Out::template narrowed<2>(values).words[0];
    }
    if constexpr (Config::Y_BY_PIXEL) {
      char* const rows = piece + seat.warp * 16 * ROW_BYTES;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 place = cell(seat.lane / 4, first + i / 2 * 8 + seat.lane % 4 * 2) + i % 2 * 8 * ROW_BYTES;
        *reinterpret_cast<u32*>(rows + place) = pairs[i];
      }
    } else {
      ptx::stmatrix_x4_transposed(own_row, pairs);
    }
  }

  DEVICE void hand_to_tma(const Tile<Config>& tile, const char* piece, int filter, int first, int rows) const {
    ptx::fence_async_proxy();
    // One barrier says both that this buffer is written and that TMA has read the next one.
    if constexpr (!HAS_RESIDUAL) {
      if (seat.warp == 0 && ptx::elect_one()) ptx::tma_store_wait<BUFFERS - 2>();
    }
    ptx::barrier_sync(STORE_BARRIER + seat.warpgroup, 128);
    if (seat.warp == 0 && ptx::elect_one()) {
#pragma unroll
      for (int row = 0; row < rows; row += Config::STORE_ROWS) {
        const Box at = tile.pixels.box(params, tile.group * Config::K + filter, first + row);
#pragma unroll
        for (int column = 0; column < 64; column += COLUMNS) {
          ptx::tma_store(ptx::shared_address(piece) + cell(row, column), params.y_map, at.c + column, at.w, at.h, at.n);
        }
      }
      ptx::tma_store_commit();
    }
  }

  // A row is a pixel, and holds filters from all four warps.
  DEVICE void copy_pixel_rows(const Tile<Config>& tile, const char* piece, int filter, int first, int rows) const {
    constexpr u32 WIDTH = lesser(Config::Y_VECTOR, 8), LANES = lesser(32u, 64 / WIDTH), ROW_STEP = 128 / LANES;
    const u32 thread = seat.warp * 32 + seat.lane, column = thread % LANES * WIDTH;
    Result* const y = static_cast<Result*>(params.y.data) + tile.group * Config::K + filter + column;
    ptx::barrier_sync(STORE_BARRIER + seat.warpgroup, 128);  // this buffer is written, and the next one read
#pragma unroll 4
    for (int pass = 0; pass < rows / ROW_STEP; ++pass) {
      const int row = pass * ROW_STEP + thread / LANES;
      const bool holds = tile.pixels.holds(params, first + row);
      Result* const run = y + tile.pixels.pixel(params, holds ? first + row : 0).offset_in(params.y);
#pragma unroll
      for (int at = 0; at < 64; at += LANES * WIDTH) {
        const auto pack = Pack<Result, WIDTH>::load(piece + cell(row, column + at));
        if (holds && filter + column + at < Config::K) pack.store(run + at);
      }
    }
  }

  // A row is a filter, so each warp copies the 16 that it wrote.
  DEVICE void copy_filter_rows(const Tile<Config>& tile, const char* piece, int filter, int first, int rows) const {
    using Offset = typename Config::Offset;
    constexpr u32 WIDTH = Config::Y_PIXEL_VECTOR, LANES = lesser(32u, SIDE / WIDTH), ROW_STEP = 32 / LANES;
    const int own = seat.warp * 16 + seat.lane / LANES;
    ptx::sync_warp();  // this buffer is written, and the next one read
#pragma unroll
    for (int at = 0; at < rows; at += LANES * WIDTH) {
      const int column = at + seat.lane % LANES * WIDTH;
      if (column >= rows || !tile.pixels.holds(params, first + column)) continue;
      Result* const y =
          static_cast<Result*>(params.y.data) + tile.pixels.pixel(params, first + column).offset_in(params.y);
#pragma unroll 4
      for (int pass = 0; pass < 16 / ROW_STEP; ++pass) {
        const int row = own + pass * ROW_STEP;
        const auto pack = Pack<Result, WIDTH>::load(piece + cell(row, column));
        if (Config::K % 64 == 0 || filter + row < Config::K) {
          pack.store(y + Offset(tile.group * Config::K + filter + row) * Offset(params.y.c));
        }
      }
    }
  }
};

// Lays the sums over the spent rings, a pixel to a row, and sends them through the general output map. With
// split-K, each block of the cluster takes some rows and adds all the blocks' sums, in rank order. One tile to a block.
template <class Config, class Epilogue>
struct StagedStore {
  static constexpr int SPLIT_K = Config::SPLIT_K, THREADS = Seat<Config>::TEAM_THREADS;
  // Longer runs take fewer instructions, but a small tile needs short ones to give every thread some.
  static constexpr int RUN = Config::TILE_M * Config::TILE_N >= 16 * THREADS * SPLIT_K ? 8 : 4;
  static constexpr int COLUMNS = Config::TILE_N / RUN, ROW_STEP = THREADS / COLUMNS;
  static constexpr int ROWS_PER_PASS = ROW_STEP * SPLIT_K, PASSES = ceil_div(Config::TILE_M, ROWS_PER_PASS);
  // The passes whose loads are in flight together.
  static constexpr int BATCH = lesser(PASSES, ceil_div(Config::SUMS_IN_FLIGHT / RUN, SPLIT_K));
  using Sum = typename Config::Sum;
  using Out = Output<Config, Epilogue, RUN>;
  const typename Config::Params& params;
  const Seat<Config> seat;
  typename Out::Filters filters;

  DEVICE void prepare(const Tile<Config>& tile) {
    filters = Out::filters(params, tile.group, tile.first_filter + own_filter());
  }

  DEVICE void store(const Tile<Config>& tile, const typename Seat<Config>::Sums& sums) const {
    ptx::barrier_sync(STORE_BARRIER, THREADS);  // no warp still multiplies from the rings
    spread(sums);
    if constexpr (SPLIT_K > 1) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    } else {
      ptx::barrier_sync(STORE_BARRIER, THREADS);
    }

#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass += BATCH) {
      const auto row = [&](int i) -> int { return ((pass + i) * SPLIT_K + own_rank()) * ROW_STEP + own_row(); };
      const auto exists = [&](int i) { return row(i) < Config::TILE_M && tile.pixels.holds(params, row(i)); };
      typename Out::Value values[BATCH][RUN];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int safe_row = exists(i) ? row(i) : 0;  // no branch, so that the loads overlap
        Sum totals[RUN];
        collect(safe_row, exists(i), totals);
        Out::finish(params, tile.pixels.pixel(params, safe_row), filters, totals, values[i]);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (exists(i)) Out::write(params, tile.pixels.pixel(params, row(i)).offset_in(params.y), filters, values[i]);
      }
    }
  }

  // No block may leave while another reads its shared memory. A relaxed arrival does not wait for loads in flight, but
  // there is none: a remote value is loaded only if it is stored, and each store was issued with its value in hand.
  static DEVICE void drain() {
    if constexpr (SPLIT_K > 1) {
      ptx::sync_warp();
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();
    }
  }

  // The cluster barrier counts the producer warps too.
  static DEVICE void accompany() {
    drain();
    drain();
  }

 private:
  static DEVICE u32 own_rank() { return Config::WGRAD ? blockIdx.y % SPLIT_K : blockIdx.y; }
  // Neighbouring threads follow the result's contiguous axis.
  static DEVICE u32 own_row() { return Config::Y_BY_PIXEL ? threadIdx.x % ROW_STEP : threadIdx.x / COLUMNS; }
  static DEVICE u32 own_filter() { return (Config::Y_BY_PIXEL ? threadIdx.x / ROW_STEP : threadIdx.x % COLUMNS) * RUN; }

  static DEVICE Sum* cell(int row, int filter) {
    return reinterpret_cast<Sum*>(ptx::shared_memory()) + row * Config::STAGING_PITCH + filter;
  }

  DEVICE void spread(const typename Seat<Config>::Sums& sums) const {
    Sum* const corner = cell(seat.part() * Config::WARPGROUP_M + seat.lane % 4 * 2, seat.filter(0, 0));
#pragma unroll
    for (int band = 0; band < Seat<Config>::BANDS; ++band) {
#pragma unroll
      for (int i = 0; i < Config::WARPGROUP_M / 2; ++i) {
        corner[(i / 4 * 8 + i % 2) * Config::STAGING_PITCH + band * 64 + i / 2 % 2 * 8] = sums[band][i];
      }
    }
  }

  DEVICE void collect(int row, bool wanted, Sum (&total)[RUN]) const {
#pragma unroll
    for (int first = 0; first < RUN; first += 4) {
      const Sum* const piece = cell(row, own_filter() + first);
      [[maybe_unused]] const bool stored = wanted && Out::exists(filters, first);
#pragma unroll
      for (int rank = 0; rank < SPLIT_K; ++rank) {
        Pack<Sum, 4> share{};
        if constexpr (SPLIT_K > 1) ptx::load_from_rank(share.words, ptx::shared_address(piece), rank, stored);
        else share = share.load(piece);
#pragma unroll
        for (int i = 0; i < 4; ++i) total[first + i] = rank ? total[first + i] + share.words[i] : share.words[i];
      }
    }
  }
};
