// The wgmma family's kernel for wgrad.
#include "gemm/sm90/wgrad_tile.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  WarpSpecialisedGemm<Config, Epilogue, WgradTile<Config>, WindowBorderOf<Config, WgradTile<Config>>>{params}.run();
}
