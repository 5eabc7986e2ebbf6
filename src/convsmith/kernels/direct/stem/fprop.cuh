// fprop and dgrad in the stem family.
#include "direct/stem/tile_op.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  direct_fprop<Config, StemFprop<Config, Epilogue>>(params);
}
