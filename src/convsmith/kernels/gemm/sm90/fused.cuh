// fprop on Hopper with what a network may fuse into it: a prologue or a second input, and statistics or a pool.
//
// Config:
//   HAS_PROLOGUE: whether the host has generated a Prologue.
//   HAS_SUMMANDS: whether it has generated a FirstSummand and a SecondSummand.
#include "gemm/sm90/fprop_tile.cuh"
#include "gemm/sm90/prologue.cuh"
#include "gemm/sm90/statistics.cuh"

struct Prologue;
struct FirstSummand;
struct SecondSummand;

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  constexpr bool IM2COL = Config::LOAD == Load::im2col;
  using Transform =
      conditional_t<Config::HAS_PROLOGUE && !IM2COL, PatchPrologue<Config, Prologue>, FpropTransform<Config>>;
  using Rewrite = conditional_t<Config::HAS_PROLOGUE && IM2COL, StagePrologue<Config, Prologue>, PatchBorderOf<Config>>;
  using Gatherer =
      conditional_t<Config::GATHERS_ROWS, RowStatistics<Config>, SliceStatistics<Config, FirstSummand, SecondSummand>>;
  using Statistics = conditional_t<Config::GATHERS_SUM || Config::GATHERS_SQUARES, Gatherer, NoStatistics>;
  WarpSpecialisedGemm<Config, Epilogue, FpropTile<Config>, Transform, Rewrite, Statistics>{params}.run();
}
