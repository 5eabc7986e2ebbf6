// The epilogue of any layer, on a warp's fragment. It reads only shared memory, so it never waits for L2.
//
// The operands that vary by channel are copied there once. Values that are stored pass through a pipeline stage: TMA
// loads their residual into it, each lane replaces its own elements, and each warp has TMA store its 16 rows.
#include "chain/sm90/filters.cuh"
#include "core/fragment.cuh"
#include "epilogue/epilogue.cuh"

// The layer has CHANNELS results of type Stored, of which a fragment holds COLUMNS. Its operands' lines begin at OFFSET
// in shared memory, and its scalars at FIRST_SCALAR.
template <class Config, class Function, class Stored, int CHANNELS, int COLUMNS, int ROW_BYTES, int OFFSET,
          int FIRST_SCALAR>
struct StagedEpilogue {
  static constexpr int SIZE = sizeof(Stored), RUN = 4 / SIZE;  // a word holds a run of channels
  static constexpr int WORDS = COLUMNS / 2 / RUN, LINE = round_up(CHANNELS, COLUMNS);
  using Stage = BoxedStage<64 * Config::WARPGROUPS, COLUMNS, ROW_BYTES, SIZE>;
  using Accumulators = typename Config::Accumulator[COLUMNS / 2];
  using Packed = u32[WORDS / 4][4];  // the A fragments of the next product
  char* const rows;                  // the warp's, in the stage

  DEVICE StagedEpilogue(u32 stage, int warp)
      : rows(ptx::shared_memory() + (stage - ptx::shared_address(ptx::shared_memory())) + 16 * ROW_BYTES * warp) {}

  // For all the consumers' threads.
  static DEVICE void load_operands(const View* views) {
    Function::each_operand([&](auto operand) {
      using Array = decltype(operand);
      using Source = typename Array::Element;
      if constexpr (!Array::BY_PIXEL) {
        const View& view = views[operand.INDEX];
#pragma unroll 4
        for (int first = 0; first < LINE; first += 128 * Config::WARPGROUPS) {
          const int c = first + threadIdx.x;
          const Source* const element = static_cast<const Source*>(view.data) + math::min(c, CHANNELS - 1) * view.c;
          const auto value = Vec<Source, 1>::load(element).template get<InLine<Array>>(0);
          if (c < LINE) line(operand)[c] = value;
        }
      }
    });
  }

  DEVICE void apply(const typename Config::Params& params, int first_channel, const Accumulators& acc,
                    Packed& packed) const {
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const int channel = first_channel + (word / 2 * 4 + threadIdx.x % 4) * RUN;
      OperandValues<f32, Function::OPERANDS> operands[RUN];
      Function::each_operand([&](auto operand) {
        using Array = decltype(operand);
        using Run = Vec<conditional_t<Array::BY_PIXEL, typename Array::Element, InLine<Array>>, RUN>;
        const Run run = Run::load(Array::BY_PIXEL ? word_at(word) : line(operand) + channel);
#pragma unroll
        for (int j = 0; j < RUN; ++j) operands[j].set(operand, run, j);
      });
      // A hidden channel past the last has weights of zero, but its epilogue might make it NaN.
      const bool exists = CHANNELS == LINE || channel < CHANNELS;
      typename Function::Value values[RUN];
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        values[j] = Function::apply(acc[accumulator_in<COLUMNS>(word, j)], operands[j], params.scalars + FIRST_SCALAR);
      }
      packed[word / 4][word % 4] = exists ? Vec<Stored, RUN>::saturate(values).words[0] : 0;
    }
  }

  // Leaves the values in the stage, for TMA or wgmma to read after a barrier.
  DEVICE void write(const Packed& packed) const {
#pragma unroll
    for (int word = 0; word < WORDS; ++word) *static_cast<u32*>(word_at(word)) = packed[word / 4][word % 4];
    ptx::fence_async_proxy();
  }

  DEVICE void store(const TensorMap& map, int first_pixel, int first_channel, const Packed& packed) const {
    write(packed);
    ptx::sync_warp();
    if (threadIdx.x % 32 > 0) return;
#pragma unroll
    for (int box = 0; box < Stage::BOXES; ++box) {
      ptx::tma_store(ptx::shared_address(rows) + box * Stage::BOX_BYTES, map,
                     {first_channel + ROW_BYTES / SIZE * box, first_pixel, 0, 0});
    }
    ptx::tma_store_commit();
  }

  // Returns once TMA has read the warp's rows.
  static DEVICE void await_store() {
    if (threadIdx.x % 32 == 0) ptx::tma_store_wait<0>();
    ptx::sync_warp();
  }

 private:
  template <class Array>
  using InLine = conditional_t<Array::INTEGER, i32, f32>;

  template <class Array>
  static DEVICE InLine<Array>* line(Array) {
    return reinterpret_cast<InLine<Array>*>(ptx::shared_memory() + OFFSET) + Array::INDEX * LINE;
  }

  // A quad's four words make a 16-byte piece of a row, and the swizzle permutes those pieces.
  DEVICE void* word_at(int word) const {
    constexpr int PIECES = ROW_BYTES / 16;
    const int piece = word / 2 % PIECES ^ lane_row(0) * ROW_BYTES / 128 % PIECES;
    return rows + word / 2 / PIECES * Stage::BOX_BYTES + lane_row(word % 2) * ROW_BYTES + 16 * piece +
           threadIdx.x % 4 * 4;
  }
};
