// The epilogue of any layer, on a warp's fragment. It reads only shared memory, so it never waits for L2.
//
// The operands that vary by channel are copied there once. Values that are stored pass through a pipeline stage: TMA
// loads their residual into it, each lane replaces its own elements, and each warp has TMA store its 16 rows.
#include "core/fragment.cuh"
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/back_to_back.cuh"

// The layer has CHANNELS results, of which a fragment holds COLUMNS. Its operands' lines begin at OFFSET in shared
// memory, and its scalars at FIRST_SCALAR.
template <class Config, class Function, int CHANNELS, int COLUMNS, int ROW_BYTES, int OFFSET, int FIRST_SCALAR>
struct StagedEpilogue {
  using Element = typename Config::Element;
  using Stage = BoxedStage<64 * Config::WARPGROUPS, COLUMNS, ROW_BYTES>;
  using Accumulators = f32[COLUMNS / 2];
  using Packed = u32[COLUMNS / 16][4];
  static constexpr int LINE = round_up(CHANNELS, COLUMNS), BOX_COLUMNS = ROW_BYTES / 2;
  char* const rows;  // the warp's, in the stage

  DEVICE StagedEpilogue(u32 stage, int warp)
      : rows(ptx::shared_memory() + (stage - ptx::shared_address(ptx::shared_memory())) + 16 * ROW_BYTES * warp) {}

  // For all the consumers' threads.
  static DEVICE void load_operands(const View* views) {
    Function::each_operand([&](auto operand) {
      using Source = typename decltype(operand)::Element;
      if constexpr (!decltype(operand)::BY_PIXEL) {
        const View& view = views[operand.INDEX];
        for (int c = threadIdx.x; c < LINE; c += 128 * Config::WARPGROUPS) {
          const Source* const element = static_cast<const Source*>(view.data) + math::min(c, CHANNELS - 1) * view.c;
          line(operand.INDEX)[c] = Vec<Source, 1>::load(element).template get<f32>(0);
        }
      }
    });
  }

  DEVICE void apply(const typename Config::Params& params, int first_channel, Accumulators& acc, Packed& packed) const {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i += 2) {
      const int channel = first_channel + lane_column() + fragment_column(i);
      OperandValues<f32, Function::OPERANDS> operands[2];
      Function::each_operand([&](auto operand) {
        constexpr bool IS_RESIDUAL = decltype(operand)::BY_PIXEL;
        using Pair = Vec<conditional_t<IS_RESIDUAL, Element, f32>, 2>;
        const Pair pair = Pair::load(IS_RESIDUAL ? pair_at(i) : line(operand.INDEX) + channel);
        operands[0].set(operand, pair, 0);
        operands[1].set(operand, pair, 1);
      });
      // A hidden channel past the last has weights of zero, but its epilogue might make it NaN.
      const bool exists = CHANNELS == LINE || channel < CHANNELS;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        acc[i + j] = exists ? Function::apply(acc[i + j], operands[j], params.scalars + FIRST_SCALAR) : 0;
      }
    }
    pack_fragment<Element>(acc, packed);
  }

  // Leaves the values in the stage, for TMA or wgmma to read after a barrier.
  DEVICE void write(const Packed& packed) const {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) *static_cast<u32*>(pair_at(2 * i)) = packed[i / 4][i % 4];
    ptx::fence_async_proxy();
  }

  DEVICE void store(const TensorMap& map, int first_pixel, int first_channel, const Packed& packed) const {
    write(packed);
    ptx::sync_warp();
    if (threadIdx.x % 32 > 0) return;
#pragma unroll
    for (int box = 0; box < Stage::BOXES; ++box) {
      ptx::tma_store(ptx::shared_address(rows) + box * Stage::BOX_BYTES, map,
                     {first_channel + BOX_COLUMNS * box, first_pixel, 0, 0});
    }
    ptx::tma_store_commit();
  }

  // Returns once TMA has read the warp's rows.
  static DEVICE void await_store() {
    if (threadIdx.x % 32 == 0) ptx::tma_store_wait<0>();
    ptx::sync_warp();
  }

 private:
  static DEVICE f32* line(int operand) {
    return reinterpret_cast<f32*>(ptx::shared_memory() + OFFSET) + operand * LINE;
  }

  // Elements i and i + 1 of the lane's fragment. The swizzle permutes the 16-byte pieces of each row.
  DEVICE void* pair_at(int i) const {
    constexpr int PIECES = ROW_BYTES / 16;
    const int column = fragment_column(i), piece = column / 8 % PIECES ^ lane_row(0) * ROW_BYTES / 128 % PIECES;
    return rows + column / BOX_COLUMNS * Stage::BOX_BYTES + lane_row(fragment_half(i)) * ROW_BYTES + 16 * piece +
           2 * lane_column();
  }
};
