// The way from wgmma's accumulators to the result that takes any epilogue, any strides, and split-K.
//
// Config:
//   STAGING_PITCH: the accumulators from one pixel to the next in shared memory.
//   LOADS_IN_FLIGHT: how many of those a thread has registers to read back at a time.
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/consumer.cuh"

// Writes the raw accumulators over the pipeline stages, with one pixel in each row, and runs the general epilogue from
// there. So a block can compute only one tile. With split-K, each block of the cluster takes some of the rows, and adds
// the accumulators of all blocks through distributed shared memory, in rank order.
template <class Config, class Epilogue, class Tile>
struct StagedStore {
  using Accumulator = typename Config::Accumulator;
  using Coords = ConsumerCoords<Config>;
  static constexpr int SPLIT_K = Config::SPLIT_K, THREADS = Coords::CONSUMER_THREADS;
  // Longer runs take fewer instructions, but a small tile needs short ones to give every thread some. A run of over 16
  // bytes takes two accesses that each use half of every sector, which doubles the traffic to other SMs and to L2.
  static constexpr bool MOVES_WORDS = SPLIT_K > 1 || sizeof(typename Config::Result) >= 4;
  static constexpr int RUN = !MOVES_WORDS && Config::TILE_M * Config::TILE_N >= 16 * THREADS ? 8 : 4;
  static constexpr int COLUMNS = Config::TILE_N / RUN, ROW_STEP = THREADS / COLUMNS;
  static constexpr int ROWS_PER_PASS = ROW_STEP * SPLIT_K, PASSES = ceil_div(Config::TILE_M, ROWS_PER_PASS);
  // The passes whose loads are in flight together.
  static constexpr int BATCH = math::min(PASSES, ceil_div(Config::LOADS_IN_FLIGHT / RUN, SPLIT_K));
  using Out = Output<Config, Epilogue, RUN>;
  const typename Config::Params& params;
  const Coords coords;
  typename Out::Channels channels;

  DEVICE void prepare(const Tile& tile) {
    channels = Out::channels(params, tile.group, tile.first_filter + own_filter());
  }

  DEVICE void store(const Tile& tile, const typename Coords::Accumulators& acc) const {
    ptx::barrier_sync(STORE_BARRIER, THREADS);  // no warp still multiplies from the pipeline stages
    write_staged(acc);
    if constexpr (SPLIT_K > 1) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    } else {
      ptx::barrier_sync(STORE_BARRIER, THREADS);
    }

#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass += BATCH) {
      const auto row = [&](int i) -> int { return ((pass + i) * SPLIT_K + own_rank()) * ROW_STEP + own_row(); };
      const auto valid = [&](int i) { return row(i) < Config::TILE_M && tile.pixels.has_row(params, row(i)); };
      typename Out::Value values[BATCH][RUN];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int clamped_row = valid(i) ? row(i) : 0;  // no branch, so that the loads overlap
        Accumulator reduced[RUN];
        reduce_splits(clamped_row, valid(i), reduced);
        Out::apply(params, tile.pixels.pixel(params, clamped_row), channels, reduced, values[i]);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (valid(i)) Out::store(params, tile.pixels.pixel(params, row(i)).offset_in(params.y), channels, values[i]);
      }
    }
  }

  // No block may exit while another reads its shared memory. A relaxed arrival does not wait for loads in flight, but
  // there is none: a remote value is loaded only if it is stored, and a store is issued only once its value has come.
  static DEVICE void consumer_tail() {
    if constexpr (SPLIT_K > 1) {
      ptx::sync_warp();
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();
    }
  }

  // The cluster barrier counts every warp, so the producers must pass it as often as the consumers do.
  static DEVICE void producer_tail() {
    consumer_tail();
    consumer_tail();
  }

 private:
  static DEVICE u32 own_rank() { return Config::WGRAD ? blockIdx.y % SPLIT_K : blockIdx.y; }
  // Consecutive threads follow the result's contiguous axis.
  static DEVICE u32 own_row() { return Config::Y_BY_PIXEL ? threadIdx.x % ROW_STEP : threadIdx.x / COLUMNS; }
  static DEVICE u32 own_filter() { return (Config::Y_BY_PIXEL ? threadIdx.x / ROW_STEP : threadIdx.x % COLUMNS) * RUN; }

  static DEVICE Accumulator* staged(int row, int filter) {
    return reinterpret_cast<Accumulator*>(ptx::shared_memory()) + row * Config::STAGING_PITCH + filter;
  }

  DEVICE void write_staged(const typename Coords::Accumulators& acc) const {
    const int first_row = coords.part_m() * Config::WARPGROUP_M + coords.lane % 4 * 2;
    Accumulator* const corner = staged(first_row, coords.filter(0, 0));
#pragma unroll
    for (int atom = 0; atom < Coords::ATOMS; ++atom) {
#pragma unroll
      for (int i = 0; i < Config::WARPGROUP_M / 2; ++i) {
        corner[(i / 4 * 8 + i % 2) * Config::STAGING_PITCH + atom * 64 + i / 2 % 2 * 8] = acc[atom][i];
      }
    }
  }

  DEVICE void reduce_splits(int row, bool valid, Accumulator (&reduced)[RUN]) const {
#pragma unroll
    for (int first = 0; first < RUN; first += 4) {
      const Accumulator* const own = staged(row, own_filter() + first);
      [[maybe_unused]] const bool stored = valid && Out::valid(channels, first);
#pragma unroll
      for (int rank = 0; rank < SPLIT_K; ++rank) {
        Vec<Accumulator, 4> partial{};
        if constexpr (SPLIT_K > 1) ptx::load_from_rank(partial.words, ptx::shared_address(own), rank, stored);
        else partial = partial.load(own);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          reduced[first + i] = rank > 0 ? reduced[first + i] + partial.words[i] : partial.words[i];
        }
      }
    }
  }
};
