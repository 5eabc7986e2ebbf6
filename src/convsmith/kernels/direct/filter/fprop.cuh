// The filter family: each plane of the result is one plane of the input under one filter. It serves image filters,
// one-channel convolutions, and depthwise layers in NCHW.
//
// A block computes one output tile of PLANES planes. Their patches are converted to the accumulator's type on the way
// into shared memory, and each thread then computes THREAD_H x THREAD_W outputs of one plane. A separable filter is
// applied along its first axis into an intermediate tile in shared memory, and along the other axis from there. A
// filter with a depth is applied one plane after another, each to a patch of its own, into the same accumulators.
//
// Config:
//   PLANES, MULTIPLIER: the planes of a block, and the planes of the result for each plane of the input.
//   PATCH_H, PATCH_W, ROW_BYTES, PLANE_BYTES: the size of a patch, and its strides.
//   X_VECTOR, LEAD: the pixels in one load. A patch starts LEAD columns early, so that those loads are aligned.
//   INTERLEAVES_COLUMNS: whether the threads of a row exchange accumulators before they store them.
//   SKIPS_ZEROS: whether a weight of zero is no part of the window, as in SciPy, and so passes on no NaN.
//   FIRST_AXIS: the axis that a separable filter takes first, or FirstAxis::none.
//   TRUNCATES_BETWEEN: whether the intermediate tile is truncated to the result's type.
//   MIDDLE_OFFSET, MIDDLE_ROW_BYTES, MIDDLE_PLANE_BYTES: where the intermediate tile begins, and its strides.
//   MIDDLE_THREAD_H: the rows of it that a thread computes at a time.
//   WEIGHT_SCALAR, WEIGHTS_OFFSET: the FIRST_SCALAR and SMEM_OFFSET of the Weights, or of a separable filter's column.
//   RowWeight, ROW_WEIGHT_SCALAR, ROW_WEIGHTS_OFFSET: the type of a separable filter's row, and the same two for it.
// Params:
//   row_f: a separable filter's row.
//   planes, channels, plane_tiles: the result's planes, those in one image, and the blocks that they take.
#include "core/pdl.cuh"
#include "direct/filter/weights.cuh"
#include "direct/output_tile.cuh"
#include "direct/stencil.cuh"

enum class FirstAxis { none, height, width };

// A thread's accumulators, in one plane. It is a Fragment.
template <class Accumulator, int HEIGHT, int WIDTH>
struct ThreadTile {
  static constexpr int ROWS = HEIGHT * WIDTH, RUNS = 1, RUN = 1, ADJACENT = 4, BATCH = WIDTH;
  Accumulator acc[ROWS];

  DEVICE void read(int i, int, Accumulator (&value)[1]) const { value[0] = acc[i]; }

  // Accumulates `rows` (at most R) by S taps. The first window starts LEAD cells after `corner`, which is aligned.
  template <int R, int S, int STEP_H, int STEP_W, int LEAD, int ROW_BYTES, bool UNROLLED, class Weight>
  DEVICE void add(const char* corner, int rows, Weight weight) {
    struct Row {
      Accumulator cells[round_up(LEAD + (WIDTH - 1) * STEP_W + S, 4)];
    };
    slide_down<HEIGHT, STEP_H, R, UNROLLED>(
        rows,
        [&](int i) {
          Row row;
          read_run<Accumulator>(corner + i * ROW_BYTES, row.cells);
          return row;
        },
        [&](const Row& row, int t, int r) {
#pragma unroll
          for (int s = 0; s < S; ++s) {
            const Accumulator factor = weight(r, s);
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) {
              acc[t * WIDTH + j] = ptx::fma(row.cells[LEAD + j * STEP_W + s], factor, acc[t * WIDTH + j]);
            }
          }
        });
  }
};

template <class Config, class Epilogue>
struct PlaneFilter {
  using Element = typename Config::Element;
  using Accumulator = typename Config::Accumulator;
  using Count = typename Config::Count;
  using Offset = PartialOffset<Config>;
  using Out = Output<Config, Epilogue, 1>;
  static constexpr int R = Config::R, S = Config::S, HEIGHT = Config::THREAD_H, WIDTH = Config::THREAD_W;
  static constexpr int LEAD = Config::LEAD, ROW_BYTES = Config::ROW_BYTES;
  static constexpr u32 PLANES = Config::PLANES, ACROSS = Config::TILE_W / WIDTH, DOWN = Config::TILE_H / HEIGHT;
  static constexpr bool SEPARABLE = Config::FIRST_AXIS != FirstAxis::none;
  using Fragment = ThreadTile<Accumulator, HEIGHT, WIDTH>;
  // If the filter is separable, these are its column and its row.
  using Window =
      Weights<Config, typename Config::Weight, Config::WEIGHT_SCALAR, R, SEPARABLE ? 1 : S, Config::WEIGHTS_OFFSET>;
  using RowWindow =
      Weights<Config, typename Config::RowWeight, Config::ROW_WEIGHT_SCALAR, 1, S, Config::ROW_WEIGHTS_OFFSET>;

  // A plane of the result.
  struct Plane {
    Count n, channel;
    bool valid;
  };

  const typename Config::Params& params;
  OutputTile<Config> tile;
  Count first_plane;
  // Consecutive threads, and consecutive blocks, follow the result's contiguous axis.
  const u32 thread_in_plane = Config::Y_BY_PIXEL ? threadIdx.x % (ACROSS * DOWN) : threadIdx.x / PLANES;
  const u32 own_plane = Config::Y_BY_PIXEL ? threadIdx.x / (ACROSS * DOWN) : threadIdx.x % PLANES;
  const int top = thread_in_plane / ACROSS * HEIGHT, left = thread_in_plane % ACROSS * WIDTH;

  static DEVICE PlaneFilter of_block(const typename Config::Params& params) {
    int index = blockIdx.x;
    const int inner_plane_tile = Config::Y_BY_PIXEL ? 0 : params.plane_tiles.divmod(index);
    const auto tile = OutputTile<Config>::take(params, index);
    return {params, tile, Count(Config::Y_BY_PIXEL ? index : inner_plane_tile) * Count(PLANES)};
  }

  DEVICE void run() const {
    const Plane own = plane(own_plane);
    const bool computes = has_thread_tile() && own.valid && tile.pixel(params, own.n, top, left).valid;
    Fragment fragment{};
    Pdl<Config>::prefetch_and_sync(params);
    const typename Out::Channels runs[] = {Out::channels(params, own.channel, 0)};
    if constexpr (SEPARABLE) add_each_axis(fragment, computes);
    else each_filter_plane([&](int t) { add_each_chunk(fragment, computes, t); });
    if constexpr (Config::SKIPS_ZEROS) recompute_nans(fragment, own);
    if constexpr (Config::INTERLEAVES_COLUMNS) interleave_columns(fragment);
    if (Config::INTERLEAVES_COLUMNS ? !has_thread_tile() || !own.valid : !computes) return;

    if constexpr (is_integer<typename Config::Result> && !Config::SATURATES) {
#pragma unroll
      for (Accumulator& acc : fragment.acc) {
        acc = Epilogue::OPERANDS > 0 ? Accumulator(ptx::truncate(nudged(acc))) : nudged(acc);
      }
    }
    store_fragment<Config, Epilogue, true>(params, fragment, runs, [&](int i) {
      return tile.pixel(params, own.n, top + i / WIDTH, stored_column(i % WIDTH));
    });
  }

 private:
  // An image filter's first two scalars are its fill value and a small relative nudge. Rounding can leave a value just
  // below an integer. The nudge lifts it above, so that truncation keeps a flat region at its level.
  DEVICE Accumulator fill() const { return Config::HAS_FILL ? params.scalars[0] : Accumulator(0); }
  DEVICE Accumulator nudged(Accumulator acc) const { return ptx::fma(acc, params.scalars[1], acc); }

  // A block is whole warps, so its last threads may only help to load.
  static DEVICE bool has_thread_tile() { return threadIdx.x < PLANES * ACROSS * DOWN; }
  DEVICE int stored_column(int j) const { return Config::INTERLEAVES_COLUMNS ? left / WIDTH + j * ACROSS : left + j; }

  DEVICE Plane plane(int index) const {
    Count n = math::min<Count>(first_plane + index, params.planes - 1);
    const Count channel = params.channels.divmod(n);
    return {n, channel, first_plane + index < params.planes};
  }
  DEVICE Offset input_of(const Plane& plane) const {
    return Offset::at(plane.n, params.x.n) + Offset::at(plane.channel / Config::MULTIPLIER, params.x.c);
  }
  DEVICE auto channel_of() const {
    return [this](int index) { return plane(index).channel; };
  }

  template <class Visit>
  static DEVICE void each_filter_plane(Visit visit) {
    if constexpr (Config::T == 1) {
      visit(0);
    } else {
#pragma unroll 1
      for (int t = 0; t < Config::T; ++t) visit(t);
    }
  }
  DEVICE Window window(int t) const { return {params, params.f, t, depth_stride(params.f)}; }

  // Loads the patch for the chunk that begins at tap (t, r0, s0). Vectors that the image's edge cuts are loaded one
  // element at a time.
  DEVICE void load_patch(int t, int r0, int s0) const {
    constexpr int VECTOR = Config::X_VECTOR;
    const auto uncut = [&](int j) {
      const Count w = tile.w(params, s0 - LEAD + j / VECTOR * VECTOR);
      return VECTOR > 1 && w >= 0 && w + VECTOR <= params.w;
    };
    if constexpr (VECTOR > 1) load_cells<VECTOR>(t, r0, s0, uncut);
    if (!uncut(0) || !uncut(Config::PATCH_W - 1)) load_cells<1>(t, r0, s0, [&](int j) { return !uncut(j); });
  }

  template <int VECTOR, class Wanted>
  DEVICE void load_cells(int t, int r0, int s0, Wanted wanted) const {
    constexpr u32 CELLS = Config::PATCH_W / VECTOR;
    Vec<Accumulator, VECTOR> filled;
#pragma unroll
    for (Accumulator& word : filled.words) word = fill();
    copy_to_smem<Config, Config::PATCH_H, ROW_BYTES, PLANES * CELLS>(
        ptx::shared_memory(), static_cast<const Element*>(params.x.data), filled,
        [&](int i) { return tile.input_row(params, r0 + i); },
        [&](u32 index) {
          const u32 which = Config::X_BY_PIXEL ? index / CELLS : index % PLANES;
          const int j = (Config::X_BY_PIXEL ? index % CELLS : index / PLANES) * VECTOR;
          const auto column =
              VECTOR > 1 ? Offset::at(tile.w(params, s0 - LEAD + j), 1) : tile.input_column(params, s0 - LEAD + j);
          return CopyColumn<Config>{input_of(plane(which)) + tile.input_plane(params, t) + column,
                                    u32(which * Config::PLANE_BYTES + j * sizeof(Accumulator)), wanted(j)};
        });
  }

  DEVICE void add_each_chunk(Fragment& fragment, bool computes, int t) const {
    constexpr int CHUNK_H = Config::CHUNK_H, CHUNK_W = Config::CHUNK_W, STEP_H = Config::STEP_H;
    const Window weights = window(t);
    const char* const corner = ptx::shared_memory() + own_plane * Config::PLANE_BYTES + top * STEP_H * ROW_BYTES +
                               left * Config::STEP_W * sizeof(Accumulator);
#pragma unroll 1
    for (int r0 = 0; r0 < R; r0 += CHUNK_H) {
#pragma unroll 1
      for (int s0 = 0; s0 < S; s0 += CHUNK_W) {
        if (t || r0 || s0) ptx::sync_block();  // no thread still reads the previous chunk
        load_patch(t, r0, s0);
        weights.load(r0, s0, channel_of());
        wait_for_copies<Config>();
        const auto add = [&](auto columns) {
          fragment.template add<CHUNK_H, columns.VALUE, STEP_H, Config::STEP_W, LEAD, ROW_BYTES, Config::UNROLLED>(
              corner, R % CHUNK_H ? math::min(CHUNK_H, R - r0) : CHUNK_H, weights.of(own_plane, r0, s0));
        };
        if (!computes) continue;
        if (S % CHUNK_W == 0 || s0 + CHUNK_W <= S) add(Constant<CHUNK_W>{});
        else add(Constant<S % CHUNK_W>{});
      }
    }
  }

  DEVICE void add_each_axis(Fragment& fragment, bool computes) const {
    constexpr int PITCH = Config::MIDDLE_ROW_BYTES;
    const Window column{params, params.f};
    const RowWindow row{params, params.row_f};
    load_patch(0, 0, 0);
    column.load(0, 0, channel_of());
    row.load(0, 0, channel_of());
    wait_for_copies<Config>();
    compute_middle(column, row);
    ptx::sync_block();  // the intermediate tile is complete
    if (!computes) return;
    const char* const corner = middle(own_plane, top, left);
    if constexpr (Config::FIRST_AXIS == FirstAxis::height) {
      fragment.template add<1, S, 1, 1, LEAD, PITCH, true>(corner, 1, row.of(own_plane, 0, 0));
    } else {
      fragment.template add<R, 1, 1, 1, 0, PITCH, true>(corner, R, column.of(own_plane, 0, 0));
    }
  }

  static DEVICE char* middle(int plane, int i, int j) {
    return ptx::shared_memory() + Config::MIDDLE_OFFSET + plane * Config::MIDDLE_PLANE_BYTES +
           i * Config::MIDDLE_ROW_BYTES + j * sizeof(Accumulator);
  }

  // Computes the intermediate tile, with the halo that the second axis needs. It is what a separate pass would leave:
  // it has the fill value outside the image, and may be truncated to the result's type.
  DEVICE void compute_middle(const Window& column, const RowWindow& row) const {
    constexpr bool VERTICAL = Config::FIRST_AXIS == FirstAxis::height;
    constexpr int ROWS = Config::MIDDLE_THREAD_H, VECTOR = 16 / sizeof(Accumulator);
    constexpr u32 WIDE = (VERTICAL ? Config::PATCH_W : Config::TILE_W) / 4;
    constexpr u32 HIGH = (VERTICAL ? Config::TILE_H : Config::PATCH_H) / ROWS;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < PLANES * HIGH * WIDE; item += Config::THREADS) {
      const int which = item / (HIGH * WIDE), i = item / WIDE % HIGH * ROWS, j = item % WIDE * 4;
      const char* const corner =
          ptx::shared_memory() + which * Config::PLANE_BYTES + i * ROW_BYTES + j * sizeof(Accumulator);
      ThreadTile<Accumulator, ROWS, 4> part{};
      if constexpr (VERTICAL) part.template add<R, 1, 1, 1, 0, ROW_BYTES, true>(corner, R, column.of(which, 0, 0));
      else part.template add<1, S, 1, 1, LEAD, ROW_BYTES, true>(corner, 1, row.of(which, 0, 0));
#pragma unroll
      for (int k = 0; k < 4 * ROWS; ++k) {
        Accumulator& acc = part.acc[k];
        if constexpr (Config::TRUNCATES_BETWEEN) acc = Accumulator(typename Config::Result(ptx::truncate(nudged(acc))));
        const Offset at = VERTICAL ? tile.input_column(params, j + k % 4 - LEAD) : tile.input_row(params, i + k / 4);
        if (!at.inside) acc = fill();
      }
#pragma unroll
      for (int k = 0; k < 4 * ROWS; k += VECTOR) {
        Vec<Accumulator, VECTOR>::cast(part.acc + k).store(middle(which, i + k / 4, j + k % 4));
      }
    }
  }

  // If the result takes no vector stores, a thread's adjacent columns would scatter each store of the warp. So the
  // threads of a row exchange accumulators through the patch's memory, after which consecutive threads hold
  // consecutive columns.
  DEVICE void interleave_columns(Fragment& fragment) const {
    constexpr int VECTOR = 16 / sizeof(Accumulator);
    const auto cell = [&](int i, int j) {
      char* const row = ptx::shared_memory() + own_plane * Config::PLANE_BYTES + (top + i) * ROW_BYTES;
      return reinterpret_cast<Accumulator*>(row) + j;
    };
    if constexpr (!SEPARABLE) ptx::sync_block();  // no thread still reads the patch
#pragma unroll
    for (int i = 0; i < Fragment::ROWS; i += VECTOR) {
      if (has_thread_tile()) Vec<Accumulator, VECTOR>::cast(fragment.acc + i).store(cell(i / WIDTH, left + i % WIDTH));
    }
    ptx::sync_block();  // all accumulators are written
#pragma unroll
    for (int i = 0; i < Fragment::ROWS; ++i) {
      if (has_thread_tile()) fragment.acc[i] = *cell(i / WIDTH, stored_column(i % WIDTH));
    }
  }

  // A zero weight times a NaN or an infinity is NaN, although that input is no part of the window. This is rare, so
  // such accumulators are simply computed again, from global memory.
  DEVICE void recompute_nans(Fragment& fragment, const Plane& own) const {
    static_assert(Fragment::ROWS <= 64, "one word must mark the NaNs");
    Accumulator sum = 0;
#pragma unroll
    for (const Accumulator acc : fragment.acc) sum += acc;
    if (sum == sum) return;
    u64 nans = 0;
#pragma unroll
    for (int i = 0; i < Fragment::ROWS; ++i) nans |= u64(fragment.acc[i] != fragment.acc[i]) << i;
#pragma unroll 1
    for (int at = 0; at < Fragment::ROWS; ++at) {
      if (!(nans >> at & 1)) continue;
      const Accumulator acc = window_without_zeros(own, top + at / WIDTH, left + at % WIDTH);
#pragma unroll
      for (int i = 0; i < Fragment::ROWS; ++i) fragment.acc[i] = i == at ? acc : fragment.acc[i];
    }
  }

  DEVICE Accumulator window_without_zeros(const Plane& own, int i, int j) const {
    const Element* const x = static_cast<const Element*>(params.x.data);
    Accumulator acc = 0;
#pragma unroll 1
    for (int index = 0; index < Tap<Config>::COUNT && acc == acc; ++index) {
      const auto [r, s, t] = Tap<Config>::at(index);
      const Accumulator weight = window(t).fetch(r, s);
      if (weight == 0) continue;
      const auto at = input_of(own) + tile.input_plane(params, t) + tile.input_row(params, i + r) +
                      tile.input_column(params, j + s);
      Accumulator value = fill();
      if (at.inside) value = Vec<Element, 1>::load(at.from(x)).template get<Accumulator>(0);
      acc = ptx::fma(value, weight, acc);
    }
    return acc;
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  PlaneFilter<Config, Epilogue>::of_block(params).run();
}
