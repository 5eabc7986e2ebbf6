// A team's tile of outputs, and the patch of input that it reads. A team is the SPLIT warps that share a tile.
//
// An mma.sync tile has 16 rows, of which a quad of four lanes holds two. Pixels are assigned to rows so that each quad
// holds adjacent pixels: OUTPUTS of every row of the tile, and INPUTS of every row of the patch. Most of a window is
// then in the lane's own registers, and the rest is in the next quads.
//
// Config:
//   TILE_H, TILE_W: the outputs in a tile. The last quads have no whole window, so TILE_W may be below 16 * MMAS_M.
//   MMAS_M: the mma.sync tiles along a row of outputs.
//   SPLIT: the warps of a team.
//   PATCH_C, PIXEL_BYTES: the channels of a pixel in shared memory, padded with zeros, and the stride of the pixels.
//   X_VECTOR: the channels of the input that one aligned load can take.
// Params:
//   tiles_down, tiles_across: the tiles along the height and the width of one image.
#include "direct/copy.cuh"
#include "epilogue/store_fragment.cuh"

template <class Config>
struct Team : Config {
  static constexpr int THREADS = 32 * Config::SPLIT, COUNT = Config::THREADS / THREADS;

  // A shuffle tells the compiler that all lanes have the same value.
  static DEVICE int index() { return ptx::shuffle(threadIdx.x / THREADS, 0); }
  static DEVICE int warp() { return Config::SPLIT > 1 ? ptx::shuffle(thread() / 32, 0) : 0; }
  static DEVICE u32 thread() { return threadIdx.x % THREADS; }

  // A barrier whose number is not a constant would reserve all 16 of a block, and some SMs have no more than that.
  static DEVICE void sync() {
    if constexpr (Config::SPLIT == 1) {
      ptx::sync_warp();
    } else {
      const int own = index();
      unrolled<COUNT>([&](auto team) {
        if (COUNT == 1 || own == team.VALUE) ptx::barrier_sync(1 + team.VALUE, THREADS);
      });
    }
  }
};

template <class Config>
struct ChainTile {
  using Params = typename Config::Params;
  using Element = typename Config::Element;
  static constexpr int OUTPUTS = 2 * Config::MMAS_M, INPUTS = OUTPUTS * Config::STRIDE_W;
  static constexpr int ROWS = (Config::TILE_H - 1) * Config::STRIDE_H + Config::R,
                       COLUMNS = 8 * INPUTS;  // of the patch
  static constexpr int ROW_BYTES = COLUMNS * Config::PIXEL_BYTES;
  int n, p, q;  // its first output
  int slice;    // its index among the tiles of its image

  static DEVICE ChainTile at(const Params& params, int index) {
    const int across = params.tiles_across.divmod(index), down = params.tiles_down.divmod(index);
    return {index, down * Config::TILE_H, across * Config::TILE_W, down * int(params.tiles_across.value) + across};
  }

  static DEVICE int quad() { return threadIdx.x % 32 / 4; }

  // The coordinates in the input of the patch's row i and column j.
  DEVICE int h(const Params& params, int i) const { return p * Config::STRIDE_H - params.pad_top + i; }
  DEVICE int w(const Params& params, int j) const { return q * Config::STRIDE_W - params.pad_left + j; }

  // The quad's output j in row i of the tile.
  DEVICE PredicatedPixel<Config> pixel(const Params& params, int i, int j) const {
    const int column = quad() * OUTPUTS + j, at_p = p + i, at_q = q + column;
    const bool has_row = at_p < params.p, has_column = column < Config::TILE_W && at_q < params.q;
    return {{n, at_p, at_q}, {n, has_row ? at_p : 0, has_column ? at_q : 0}, has_row && has_column};
  }

  // Where column j lies in a row of shared memory. A row holds every quad's first pixel, then every quad's second, and
  // so on. This is the order of mma.sync's rows, and it lets the quads read without bank conflicts.
  static DEVICE u32 place(u32 j) { return j % INPUTS * 8 + j / INPUTS; }

  // Copies the patch's pixels of an array that has CHANNELS, and WIDTH of them from the first on. They are complete
  // after `wait_for_patch`.
  template <int CHANNELS, u32 WIDTH, u32 PIXEL_BYTES, u32 VECTOR>
  DEVICE void load(const Params& params, const View& array, char* patch, int first_channel) const {
    using Offset = PartialOffset<Team<Config>>;
    copy_to_smem<Team<Config>, ROWS, COLUMNS * PIXEL_BYTES, COLUMNS * WIDTH / VECTOR>(
        patch, static_cast<const Element*>(array.data), Vec<Element, VECTOR>{},
        [&](int i) { return Offset::at(h(params, i), array.h, within(h(params, i), params.h)); },
        [&](u32 cell) {
          const u32 j = cell / (WIDTH / VECTOR), c = cell % (WIDTH / VECTOR) * VECTOR;
          const Offset offset = Offset::at(n, array.n) +
                                Offset::at(w(params, j), array.w, within(w(params, j), params.w)) +
                                Offset::at(first_channel + c, VECTOR > 1 ? 1 : array.c, first_channel + c < CHANNELS);
          return CopyColumn<Team<Config>>{offset, u32(place(j) * PIXEL_BYTES + c * sizeof(Element))};
        },
        Team<Config>::thread());
  }

  static DEVICE void wait_for_patch() {
    if constexpr (Config::CP_ASYNC) {
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
    }
    Team<Config>::sync();
  }
};
