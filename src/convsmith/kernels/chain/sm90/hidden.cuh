// What happens to a chunk of hidden values between the two products: the first layer's epilogue, and the rounding.
//
// If a later step reads the values too, they pass through a stage in shared memory. TMA loads their residual into it,
// each lane replaces its own elements, and each warp has TMA store its 16 rows. The second product never reads them.
//
// Config:
//   HIDDEN, TILE_HIDDEN: the channels between the layers, and those of one chunk.
//   STORES_HIDDEN: whether the values are stored.
//   FIRST_SOURCE_SCALAR: where the scalars of the first layer's epilogue begin.
// Params:
//   source_operands: the arrays that this epilogue reads.
//   hidden_map: the tensor map of the stored values, whose box has 16 rows.
#include "core/fragment.cuh"
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/back_to_back.cuh"

template <class Config, class Function>
struct HiddenChunk {
  using Params = typename Config::Params;
  using Element = typename Config::Element;
  using Stage = BoxedStage<64 * Config::WARPGROUPS, Config::TILE_HIDDEN, 128>;
  using Accumulators = f32[Config::TILE_HIDDEN / 2];
  using Packed = u32[Config::TILE_HIDDEN / 16][4];

  // `rows` is where the warp's rows begin in the stage.
  static DEVICE void activate(const Params& params, int first_channel, char* rows, Accumulators& acc, Packed& packed) {
#pragma unroll
    for (int i = 0; i < Config::TILE_HIDDEN / 2; i += 2) {
      const int channel = first_channel + lane_column() + fragment_column(i);
      // A channel past the last has weights of zero, but its epilogue might make it NaN.
      const bool exists = Config::HIDDEN % Config::TILE_HIDDEN == 0 || channel < Config::HIDDEN;
      OperandValues<f32, Function::OPERANDS> operands[2];
      Function::each_operand([&](auto operand) {
        const auto pair = read(operand, params, exists ? channel : 0, pair_at(rows, i));
        operands[0].set(operand, pair, 0);
        operands[1].set(operand, pair, 1);
      });
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        acc[i + j] =
            exists ? Function::apply(acc[i + j], operands[j], params.scalars + Config::FIRST_SOURCE_SCALAR) : 0;
      }
    }
    pack_fragment<Element>(acc, packed);
  }

  static DEVICE void store(const Params& params, int first_pixel, int first_channel, char* rows, const Packed& packed) {
#pragma unroll
    for (int i = 0; i < Config::TILE_HIDDEN / 4; ++i) *static_cast<u32*>(pair_at(rows, 2 * i)) = packed[i / 4][i % 4];
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (threadIdx.x % 32 > 0) return;
#pragma unroll
    for (int box = 0; box < Stage::BOXES; ++box) {
      ptx::tma_store(ptx::shared_address(rows) + box * Stage::BOX_BYTES, params.hidden_map,
                     {first_channel + 64 * box, first_pixel, 0, 0});
    }
    ptx::tma_store_commit();
  }

 private:
  // Elements i and i + 1 of the lane's fragment, in the swizzled stage.
  static DEVICE void* pair_at(char* rows, int i) {
    const int row = lane_row(fragment_half(i)), column = fragment_column(i);
    return rows + column / 64 * Stage::BOX_BYTES + row * 128 + (column / 8 % 8 ^ row % 8) * 16 + 2 * lane_column();
  }

  // The operands that vary only by channel are constants, and stay in L1.
  template <class Array>
  static DEVICE auto read(Array, const Params& params, int channel, const void* in_stage) {
    using Pair = Vec<typename Array::Element, 2>;
    const auto* const data = static_cast<const typename Array::Element*>(params.source_operands[Array::INDEX].data);
    return Pair::load(Array::BY_PIXEL ? in_stage : data + channel);
  }
};
