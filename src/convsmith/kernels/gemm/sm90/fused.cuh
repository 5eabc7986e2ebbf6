// fprop on Hopper with what a network may fuse into it: a prologue or a second input, and statistics.
//
// Config:
//   HAS_PROLOGUE: whether the host has generated a Prologue.
#include "gemm/sm90/border.cuh"
#include "gemm/sm90/fprop_tile.cuh"
#include "gemm/sm90/prologue.cuh"
#include "gemm/sm90/statistics.cuh"

struct Prologue;

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Rewrite = conditional_t<Config::HAS_PROLOGUE, StagePrologue<Config, Prologue>, BorderOf<Config>>;
  using Statistics =
      conditional_t<Config::GATHERS_SUM || Config::GATHERS_SQUARES, SliceStatistics<Config>, NoStatistics>;
  WarpSpecialisedGemm<Config, Epilogue, FpropTile<Config>, Rewrite, Statistics>{params}.run();
}
