// The filter family: each plane of the result is one plane of the input under one small filter. It serves image
// filters, one-channel convolutions, and depthwise layers whose channels are planes.
//
// A block owns a rectangle of PLANES planes. Their patches are widened on the way into shared memory, and a thread then
// computes THREAD_H by THREAD_W outputs of one plane. A filter too large for one patch is taken in chunks of CHUNK_H by
// CHUNK_W taps. A separable one is applied along FIRST_AXIS into a second table, and along the other from there.
#include "core/pdl.cuh"
#include "direct/output_tile.cuh"
#include "direct/stencil.cuh"

enum class FirstAxis { none, height, width };

// A thread's sums, in one plane.
template <class Sum, int HEIGHT, int WIDTH>
struct Block {
  static constexpr int ROWS = HEIGHT * WIDTH, RUNS = 1, RUN = 1, ADJACENT = 4, BATCH = WIDTH;
  Sum sums[ROWS];

  DEVICE void read(int i, int, Sum (&value)[1]) const { value[0] = sums[i]; }

  // Adds `rows` (at most R) by S taps. The first window starts LEAD cells after `corner`, which is aligned.
  template <int R, int S, int STEP_H, int STEP_W, int LEAD, int ROW_BYTES, bool UNROLLED, class Weight>
  DEVICE void add(const char* corner, int rows, Weight weight) {
    struct Row {
      Sum cells[round_up(LEAD + (WIDTH - 1) * STEP_W + S, 4)];
    };
    slide_down<HEIGHT, STEP_H, R, UNROLLED>(
        rows,
        [&](int i) {
          Row row;
          read_run<Sum>(corner + i * ROW_BYTES, row.cells);
          return row;
        },
        [&](const Row& row, int t, int r) {
#pragma unroll
          for (int s = 0; s < S; ++s) {
            const Sum factor = weight(r, s);
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) {
              sums[t * WIDTH + j] = ptx::fma(row.cells[LEAD + j * STEP_W + s], factor, sums[t * WIDTH + j]);
            }
          }
        });
  }
};

// ROWS by COLUMNS weights, of which a chunk is in use at a time. They came as numbers, from FIRST_NUMBER on, or else as
// an array of Element. Unrolled code takes numbers as constant operands; otherwise they go to shared memory, at PLACE.
template <class Config, class Element, int FIRST_NUMBER, int ROWS, int COLUMNS, int PLACE>
struct Weights {
  using Sum = typename Config::Sum;
  static constexpr int CHUNK_H = lesser(ROWS, Config::CHUNK_H), CHUNK_W = lesser(COLUMNS, Config::CHUNK_W);
  static constexpr int PITCH = COLUMNS > 1 ? round_up(CHUNK_W, 4) : 1, PLANE = round_up(CHUNK_H * PITCH, 4);
  static constexpr bool OPERANDS = FIRST_NUMBER >= 0 && Config::UNROLLED;
  const typename Config::Params& params;
  const View& view;

  template <class ChannelOf>
  DEVICE void load(int r0, int s0, ChannelOf channel_of) const {
    if constexpr (FIRST_NUMBER < 0) {
      copy_table<Config, Config::PLANES, PLANE * sizeof(Sum), PLANE>(
          ptx::shared_memory() + PLACE, static_cast<const Element*>(view.data), Pack<Sum, 1>{},
          [&](int plane) { return Line<Config>::at(channel_of(plane), view.n); },
          [&](u32 j) {
            const int r = r0 + j / PITCH, s = s0 + j % PITCH;
            return Column<Config>{tap(r, s), u32(j * sizeof(Sum))};
          });
    } else if constexpr (!OPERANDS) {
      // Read as ordinary memory, they all arrive together. The constant cache would miss on one line after another.
      const Sum* const numbers = ptx::pinned(params.numbers + FIRST_NUMBER);
      Sum held[ceil_div(PLANE, Config::THREADS)];
#pragma unroll
      for (int i = 0; i * Config::THREADS < PLANE; ++i) {
        const u32 j = i * Config::THREADS + threadIdx.x;
        held[i] = numbers[lesser<int>(r0 + j / PITCH, ROWS - 1) * COLUMNS + lesser<int>(s0 + j % PITCH, COLUMNS - 1)];
      }
#pragma unroll
      for (int i = 0; i * Config::THREADS < PLANE; ++i) {
        const u32 j = i * Config::THREADS + threadIdx.x;
        if (j < PLANE) reinterpret_cast<Sum*>(ptx::shared_memory() + PLACE)[j] = held[i];
      }
    }
  }

  // A function of the tap within the chunk.
  DEVICE auto of(int plane, int r0, int s0) const {
    return [=, numbers = params.numbers](int r, int s) {
      if constexpr (OPERANDS) {
        return numbers[FIRST_NUMBER + (r0 + r) * COLUMNS + s0 + s];
      } else {
        constexpr int WIDTH = 16 / sizeof(Sum);
        const int at = COLUMNS > 1 ? s : r;  // a constant, so that neighbours share one load
        const Sum* const line =
            reinterpret_cast<const Sum*>(ptx::shared_memory() + PLACE) + (FIRST_NUMBER < 0) * plane * PLANE;
        return Pack<Sum, WIDTH>::load(line + (COLUMNS > 1 ? r * PITCH : 0) + at / WIDTH * WIDTH).words[at % WIDTH];
      }
    };
  }

  // Any weight of an image filter, whatever is in shared memory.
  DEVICE Sum fetch(int r, int s) const {
    if constexpr (FIRST_NUMBER >= 0) return params.numbers[FIRST_NUMBER + r * COLUMNS + s];
    else return Pack<Element, 1>::load(tap(r, s).from(static_cast<const Element*>(view.data))).template get<Sum>(0);
  }

 private:
  DEVICE Line<Config> tap(int r, int s) const {
    return Line<Config>::at(Config::FLIP ? ROWS - 1 - r : r, view.h, r < ROWS) +
           Line<Config>::at(Config::FLIP ? COLUMNS - 1 - s : s, view.w, s < COLUMNS);
  }
};

template <class Config, class Epilogue>
struct PlaneFilter {
  using Element = typename Config::Element;
  using Sum = typename Config::Sum;
  using Count = typename Config::Count;
  using Area = Rectangle<Config>;
  static constexpr int R = Config::R, S = Config::S, HEIGHT = Config::THREAD_H, WIDTH = Config::THREAD_W;
  static constexpr int LEAD = Config::LEAD, ROW_BYTES = Config::ROW_BYTES;
  static constexpr u32 PLANES = Config::PLANES, ACROSS = Config::TILE_W / WIDTH, DOWN = Config::TILE_H / HEIGHT;
  static constexpr bool SEPARABLE = Config::FIRST_AXIS != FirstAxis::none;
  using Sums = Block<Sum, HEIGHT, WIDTH>;
  // If the filter is separable, these are its column and its row.
  using Window = Weights<Config, typename Config::Weight, Config::WEIGHT_NUMBER, R, SEPARABLE ? 1 : S, Config::WEIGHTS>;
  using RowWindow = Weights<Config, typename Config::RowWeight, Config::ROW_WEIGHT_NUMBER, 1, S, Config::ROW_WEIGHTS>;

  // One of the result's.
  struct Plane {
    Count n, channel;
    bool exists;
  };

  const typename Config::Params& params;
  Area area;
  Count first_plane;
  // Neighbouring threads, and blocks, follow the axis along which the result is contiguous.
  const u32 seat = Config::Y_BY_PIXEL ? threadIdx.x % (ACROSS * DOWN) : threadIdx.x / PLANES;
  const u32 own = Config::Y_BY_PIXEL ? threadIdx.x / (ACROSS * DOWN) : threadIdx.x % PLANES;
  const int top = seat / ACROSS * HEIGHT, left = seat % ACROSS * WIDTH;

  static DEVICE PlaneFilter of_block(const typename Config::Params& params) {
    int index = blockIdx.x;
    const int interleaved = Config::Y_BY_PIXEL ? 0 : params.plane_tiles.split(index);
    const Area area = Area::split(params, index);
    return {params, area, Count(Config::Y_BY_PIXEL ? index : interleaved) * Count(PLANES)};
  }

  DEVICE void run() const {
    const Plane mine = plane(own);
    const bool works = seated() && mine.exists && area.site(params, mine.n, top, left).exists;
    Sums block{};
    await_earlier_grids<Config>(params);
    const typename Output<Config, Epilogue, 1>::Filters runs[] = {
        Output<Config, Epilogue, 1>::filters(params, mine.channel, 0)};
    if constexpr (SEPARABLE) add_each_axis(block, works);
    else add_each_chunk(block, works);
    if constexpr (Config::SKIPS_ZEROS) mend_nans(block, mine);
    if constexpr (Config::DEALS_COLUMNS) deal_columns(block);
    if (Config::DEALS_COLUMNS ? !seated() || !mine.exists : !works) return;

    if constexpr (is_integer<typename Config::Result> && !Config::SATURATES) {
#pragma unroll
      for (Sum& sum : block.sums) sum = Epilogue::OPERANDS ? Sum(ptx::truncate(nudged(sum))) : nudged(sum);
    }
    store_fragment<Config, Epilogue, true>(params, block, runs, [&](int i) {
      return area.site(params, mine.n, top + i / WIDTH, stored_column(i % WIDTH));
    });
  }

 private:
  // An image filter's numbers begin with these two. The nudge lifts a sum that rounding has left just short of a whole
  // number over it, so that truncation leaves a flat region at its level.
  DEVICE Sum fill() const { return Config::HAS_FILL ? params.numbers[0] : Sum(0); }
  DEVICE Sum nudged(Sum sum) const { return ptx::fma(sum, params.numbers[1], sum); }

  static DEVICE bool seated() { return threadIdx.x < PLANES * ACROSS * DOWN; }
  DEVICE int stored_column(int j) const { return Config::DEALS_COLUMNS ? left / WIDTH + j * ACROSS : left + j; }

  DEVICE Plane plane(int index) const {
    Count n = lesser<Count>(first_plane + index, params.planes - 1);
    const Count channel = params.channels.split(n);
    return {n, channel, first_plane + index < params.planes};
  }
  DEVICE Line<Config> input_of(const Plane& plane) const {
    return Line<Config>::at(plane.n, params.x.n) + Line<Config>::at(plane.channel / Config::MULTIPLIER, params.x.c);
  }
  DEVICE auto channel_of() const {
    return [this](int index) { return plane(index).channel; };
  }

  // The patch for the taps from (r0, s0) on. It starts LEAD columns early, so that its vectors are aligned in the input
  // too. Those that an edge cuts are loaded an element at a time.
  DEVICE void load_patch(int r0, int s0) const {
    constexpr int VECTOR = Config::X_VECTOR;
    const auto whole = [&](int j) {
      const Count w = area.w(params, s0 - LEAD + j / VECTOR * VECTOR);
      return VECTOR > 1 && w >= 0 && w + VECTOR <= params.w;
    };
    if constexpr (VECTOR > 1) load_cells<VECTOR>(r0, s0, whole);
    if (!whole(0) || !whole(Config::PATCH_W - 1)) load_cells<1>(r0, s0, [&](int j) { return !whole(j); });
  }

  template <int VECTOR, class Wanted>
  DEVICE void load_cells(int r0, int s0, Wanted wanted) const {
    constexpr u32 CELLS = Config::PATCH_W / VECTOR;
    Pack<Sum, VECTOR> filled;
#pragma unroll
    for (Sum& word : filled.words) word = fill();
    copy_table<Config, Config::PATCH_H, ROW_BYTES, PLANES * CELLS>(
        ptx::shared_memory(), static_cast<const Element*>(params.x.data), filled,
        [&](int i) { return area.row(params, r0 + i); },
        [&](u32 index) {
          const u32 which = Config::X_BY_PIXEL ? index / CELLS : index % PLANES;
          const int j = (Config::X_BY_PIXEL ? index % CELLS : index / PLANES) * VECTOR;
          const auto line =
              VECTOR > 1 ? Line<Config>::at(area.w(params, s0 - LEAD + j), 1) : area.column(params, s0 - LEAD + j);
          return Column<Config>{input_of(plane(which)) + line, u32(which * Config::PLANE_BYTES + j * sizeof(Sum)),
                                wanted(j)};
        });
  }

  DEVICE void add_each_chunk(Sums& block, bool works) const {
    constexpr int CHUNK_H = Config::CHUNK_H, CHUNK_W = Config::CHUNK_W;
    const Window weights{params, params.f};
    const char* const corner = ptx::shared_memory() + own * Config::PLANE_BYTES + top * Config::STEP_H * ROW_BYTES +
                               left * Config::STEP_W * sizeof(Sum);
#pragma unroll 1
    for (int r0 = 0; r0 < R; r0 += CHUNK_H) {
#pragma unroll 1
      for (int s0 = 0; s0 < S; s0 += CHUNK_W) {
        if (r0 || s0) ptx::sync_block();  // no thread still reads the last chunk's tables
        load_patch(r0, s0);
        weights.load(r0, s0, channel_of());
        await_tables<Config>();
        const auto add = [&](auto columns) {
          block.template add<CHUNK_H, columns.VALUE, Config::STEP_H, Config::STEP_W, LEAD, ROW_BYTES, Config::UNROLLED>(
              corner, R % CHUNK_H ? lesser(CHUNK_H, R - r0) : CHUNK_H, weights.of(own, r0, s0));
        };
        if (!works) continue;
        if (S % CHUNK_W == 0 || s0 + CHUNK_W <= S) add(Constant<CHUNK_W>{});
        else add(Constant<S % CHUNK_W>{});
      }
    }
  }

  DEVICE void add_each_axis(Sums& block, bool works) const {
    constexpr int PITCH = Config::MIDDLE_ROW_BYTES;
    const Window column{params, params.f};
    const RowWindow row{params, params.row_f};
    load_patch(0, 0);
    column.load(0, 0, channel_of());
    row.load(0, 0, channel_of());
    await_tables<Config>();
    fill_middle(column, row);
    ptx::sync_block();  // the middle table is complete
    if (!works) return;
    const char* const corner = middle(own, top, left);
    if constexpr (Config::FIRST_AXIS == FirstAxis::height) {
      block.template add<1, S, 1, 1, LEAD, PITCH, true>(corner, 1, row.of(own, 0, 0));
    } else {
      block.template add<R, 1, 1, 1, 0, PITCH, true>(corner, R, column.of(own, 0, 0));
    }
  }

  static DEVICE char* middle(int plane, int i, int j) {
    return ptx::shared_memory() + Config::MIDDLE + plane * Config::MIDDLE_PLANE_BYTES + i * Config::MIDDLE_ROW_BYTES +
           j * sizeof(Sum);
  }

  // The first axis's results, as a pass of its own would leave them: with the halo that the second axis needs, the
  // fill value outside the image, and if TRUNCATES_BETWEEN in the result's type.
  DEVICE void fill_middle(const Window& column, const RowWindow& row) const {
    constexpr bool VERTICAL = Config::FIRST_AXIS == FirstAxis::height;
    constexpr int ROWS = Config::MIDDLE_THREAD_H, VECTOR = 16 / sizeof(Sum);
    constexpr u32 WIDE = (VERTICAL ? Config::PATCH_W : Config::TILE_W) / 4;
    constexpr u32 HIGH = (VERTICAL ? Config::TILE_H : Config::PATCH_H) / ROWS;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < PLANES * HIGH * WIDE; item += Config::THREADS) {
      const int which = item / (HIGH * WIDE), i = item / WIDE % HIGH * ROWS, j = item % WIDE * 4;
      const char* const corner = ptx::shared_memory() + which * Config::PLANE_BYTES + i * ROW_BYTES + j * sizeof(Sum);
      Block<Sum, ROWS, 4> part{};
      if constexpr (VERTICAL) part.template add<R, 1, 1, 1, 0, ROW_BYTES, true>(corner, R, column.of(which, 0, 0));
      else part.template add<1, S, 1, 1, LEAD, ROW_BYTES, true>(corner, 1, row.of(which, 0, 0));
#pragma unroll
      for (int k = 0; k < 4 * ROWS; ++k) {
        Sum& sum = part.sums[k];
        if constexpr (Config::TRUNCATES_BETWEEN) sum = Sum(typename Config::Result(ptx::truncate(nudged(sum))));
        if (!(VERTICAL ? area.column(params, j + k % 4 - LEAD) : area.row(params, i + k / 4)).inside) sum = fill();
      }
#pragma unroll
      for (int k = 0; k < 4 * ROWS; k += VECTOR) {
        Pack<Sum, VECTOR>::of(part.sums + k).store(middle(which, i + k / 4, j + k % 4));
      }
    }
  }

  // If the result takes no vectors, a thread's neighbouring columns would scatter each of a warp's stores. So the
  // threads of a row swap sums through the spent patch, and end up with its columns dealt out in turn.
  DEVICE void deal_columns(Sums& block) const {
    constexpr int VECTOR = 16 / sizeof(Sum);
    const auto cell = [&](int i, int j) {
      return reinterpret_cast<Sum*>(ptx::shared_memory() + own * Config::PLANE_BYTES + (top + i) * ROW_BYTES) + j;
    };
    if constexpr (!SEPARABLE) ptx::sync_block();  // no thread still reads the patch
#pragma unroll
    for (int i = 0; i < Sums::ROWS; i += VECTOR) {
      if (seated()) Pack<Sum, VECTOR>::of(block.sums + i).store(cell(i / WIDTH, left + i % WIDTH));
    }
    ptx::sync_block();  // all sums are there
#pragma unroll
    for (int i = 0; i < Sums::ROWS; ++i) {
      if (seated()) block.sums[i] = *cell(i / WIDTH, stored_column(i % WIDTH));
    }
  }

  // A weight of zero is no part of the window, yet has let a NaN or an infinity spoil the sum. That is rare, so such
  // sums are simply made again, from the input itself.
  DEVICE void mend_nans(Sums& block, const Plane& mine) const {
    static_assert(Sums::ROWS <= 64, "one word must mark the spoiled sums");
    Sum total = 0;
#pragma unroll
    for (const Sum sum : block.sums) total += sum;
    if (total == total) return;
    u64 spoiled = 0;
#pragma unroll
    for (int i = 0; i < Sums::ROWS; ++i) spoiled |= u64(block.sums[i] != block.sums[i]) << i;
#pragma unroll 1
    for (int at = 0; at < Sums::ROWS; ++at) {
      if (!(spoiled >> at & 1)) continue;
      const Sum sum = sum_without_zeros(mine, top + at / WIDTH, left + at % WIDTH);
#pragma unroll
      for (int i = 0; i < Sums::ROWS; ++i) block.sums[i] = i == at ? sum : block.sums[i];
    }
  }

  DEVICE Sum sum_without_zeros(const Plane& mine, int i, int j) const {
    const Element* const x = static_cast<const Element*>(params.x.data);
    Sum sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < R * S && sum == sum; ++tap) {
      const Sum weight = Window{params, params.f}.fetch(tap / S, tap % S);
      if (weight == 0) continue;
      const auto line = input_of(mine) + area.row(params, i + tap / S) + area.column(params, j + tap % S);
      Sum value = fill();
      if (line.inside) value = Pack<Element, 1>::load(line.from(x)).template get<Sum>(0);
      sum = ptx::fma(value, weight, sum);
    }
    return sum;
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  PlaneFilter<Config, Epilogue>::of_block(params).run();
}
