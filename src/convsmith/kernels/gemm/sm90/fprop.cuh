// The wgmma family's kernel for fprop and dgrad.
#include "gemm/sm90/fprop_tile.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  WarpSpecialisedGemm<Config, Epilogue, FpropTile<Config>, FpropTransform<Config>, PatchBorderOf<Config>>{params}.run();
}
