// wgrad on Hopper with a prologue, so that a training step need not save what a norm and its activation give.
//
// The input is wgmma's first operand here, which may come from registers. So a consumer loads its fragments, applies
// the function, and writes nothing back. A thread holds two channels of each atom, at 16 of a k-tile's pixels. The
// layer is 1x1, and has no padding.
#include "gemm/sm90/prologue.cuh"
#include "gemm/sm90/wgrad_tile.cuh"

template <class Config, class Function>
struct FragmentPrologue {
  using Coords = ConsumerCoords<Config>;
  using Channel = ChannelFunction<Config, Function, 1>;
  using Pair = Vec<typename Config::Element, 2>;
  static constexpr bool GIVES_FRAGMENTS = true;
  static constexpr int ATOMS = Coords::ATOMS, K_BLOCKS = WgradTile<Config>::K_BLOCKS;
  using Fragments = u32[ATOMS][K_BLOCKS][4];
  const typename Config::Params& params;
  const Coords coords;
  int image = -1;          // whose operands are loaded
  int in_image, existing;  // how many pixels, from the k-tile's first on, are of that image and of any
  Channel own[ATOMS][2], next_images[ATOMS][2];

  // Comes before the wait for the stage, which hides its loads. A k-tile holds pixels of two images at most.
  DEVICE void prepare(const WgradTile<Config>& tile, int k_tile) {
    const int first = tile.first_pixel(params, k_tile), earlier = image;
    image = varies_by_image<Function>() ? Pixel<Config>::at(params, first).n : 0;
    existing = params.pixels - first;
    in_image = varies_by_image<Function>() ? (image + 1) * image_pixels<Config>(params) - first : existing;
    if (image == earlier) return;
#pragma unroll
    for (int i = 0; i < 2 * ATOMS; ++i) {
      const int channel = math::min(tile.first_filter + coords.filter(i / 2, i % 2), Config::C - 1);
      own[i / 2][i % 2].load(params, image, channel);
      if (varies_by_image<Function>()) next_images[i / 2][i % 2].load(params, image + 1, channel);
    }
  }

  DEVICE void read(u32 stage, Fragments& fragments) const {
    const u32 row = coords.lane / 16 * 8 + coords.lane % 8, chunk = 2 * coords.warp + coords.lane / 8 % 2;
    const u32 corner =
        stage + coords.atom_filter(0) * Config::ROW_BYTES + swizzled_chunk<Config::ROW_BYTES>(row, chunk);
#pragma unroll
    for (int i = 0; i < ATOMS * K_BLOCKS; ++i) {
      ptx::ldmatrix_x4_transposed(fragments[i / K_BLOCKS][i % K_BLOCKS], corner + 16 * i * Config::ROW_BYTES);
    }
    if (in_image < Config::TILE_K) apply<true>(fragments);
    else apply<false>(fragments);
  }

 private:
  // Past the last pixel, the gradient is zero, but the function of zero may be infinite.
  template <bool IMAGE_ENDS>
  DEVICE void apply(Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < ATOMS * K_BLOCKS * 4; ++i) {
      const int atom = i / (4 * K_BLOCKS), k_block = i / 4 % K_BLOCKS, half = i % 2;
      u32& word = fragments[atom][k_block][i % 4];
      f32 values[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int pixel = 16 * k_block + i / 2 % 2 * 8 + coords.lane % 4 * 2 + j;
        const Channel function = own[atom][half].or_of(next_images[atom][half], IMAGE_ENDS && pixel >= in_image);
        const f32 value = function.of(params, Pair{{word}}.template get<f32>(j), 0);
        values[j] = IMAGE_ENDS && pixel >= existing ? 0 : value;
      }
      word = Pair::cast(values).words[0];
      ptx::pin_register(word);  // so that it is written before the wgmma's fence
    }
  }
};

struct Prologue;

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Fragments = FragmentPrologue<Config, Prologue>;
  WarpSpecialisedGemm<Config, Epilogue, WgradTile<Config>, NoTransform<Config>, Fragments>{params}.run();
}
