// The sequence family: 1-D layers in NCW that have one channel or few filters in a group, on ordinary multiply-adds.
//
// A thread computes a run of RUN adjacent outputs of one row. It holds their inputs in registers and uses no shared
// memory; the halo that it shares with its neighbours comes from L1. Rows of any length are both read and written in
// aligned vectors. For that, the runs of a row begin wherever the result is aligned, and the inputs are loaded from the
// aligned address before them and then shifted within the registers.
//
// Config:
//   RUN, STORE_WIDTH: a thread's outputs, and how many of them one store takes.
//   SPAN: the inputs that their windows cover.
//   THREAD_K: the filters that a thread takes in turn. With one channel, it loads its inputs once for all of them.
//   FILTER_STEP: how far apart those filters are. Their rows of the result are all aligned alike.
//   FILTER_TILES: the threads that divide the filters of one group.
//   CHANNEL_BATCH: the channels whose loads are in flight together. It divides C.
//   TAP_STRIDE: the weight's stride along its taps.
// Params:
//   runs, outputs: how many of each there are in one row of the result.
//   threads: how many have a run.
#include "core/pdl.cuh"
#include "epilogue/epilogue.cuh"

// SPAN consecutive inputs of one row.
template <class Config>
struct InputSpan {
  using Element = typename Config::Element;
  static constexpr int VECTOR = 16 / sizeof(Element), PER_WORD = 4 / sizeof(Element);
  static constexpr int VECTORS = ceil_div(Config::SPAN + VECTOR - 1, VECTOR), WORDS = 4 * VECTORS;
  using Vector = Vec<Element, VECTOR>;
  using Word = typename Vector::Word;
  const Element* row;
  int size, origin;  // the row's length, and the aligned position of the first word, which may lie in the padding
  u32 skew;          // from there to the first input
  Word words[WORDS];

  // Loads the vectors that are wholly inside the row. It has no branch, so the loads of several spans overlap.
  static DEVICE InputSpan begin(const Element* row, int size, int first) {
    const u32 skew = (u32(reinterpret_cast<u64>(row) / sizeof(Element)) + first) % VECTOR;
    InputSpan span{row, size, first - int(skew), skew};
    const Element* const aligned = ptx::pinned_global(row + span.origin);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) span.set(v, span.is_whole(v) ? Vector::load(aligned + v * VECTOR) : Vector{});
    return span;
  }

  // Loads the other vectors, and moves the first input to the front.
  DEVICE void finish() {
    if (!is_whole(0) || !is_whole(VECTORS - 1)) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        const bool has_inputs = FOLDS || (start(v) + VECTOR > 0 && start(v) < size);
        if (!is_whole(v) && has_inputs) set(v, across_the_edge(start(v)));
      }
    }
    shift_down(skew);
  }

  DEVICE f32 operator[](int i) const {
    return Vec<Element, PER_WORD>{{words[i / PER_WORD]}}.template get<f32>(i % PER_WORD);
  }

 private:
  static constexpr bool FOLDS = Config::PADDED && Config::PADDING != Padding::zeros;

  DEVICE int start(int v) const { return origin + v * VECTOR; }
  DEVICE bool is_whole(int v) const { return start(v) >= 0 && start(v) + VECTOR <= size; }
  DEVICE void set(int v, Vector vector) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[4 * v + i] = vector.words[i];
  }

  DEVICE Vector across_the_edge(int first) const {
    Vec<Element, 1> elements[VECTOR] = {};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int x = FOLDS ? fold_coordinate<Config::PADDING>(first + i, size) : first + i;
      if (within(x, size)) elements[i] = Vec<Element, 1>::load(row + x);
    }
    return Vector::concat(elements);
  }

  template <int STEP>
  DEVICE void shift_words(bool wanted) {
#pragma unroll
    for (int i = 0; i < WORDS - STEP; ++i) {
      const Word kept = words[i], shifted = words[i + STEP];
      words[i] = wanted ? shifted : kept;
    }
  }

  // Registers cannot be indexed by a variable, so this takes one step for each bit of `count`.
  DEVICE void shift_down(u32 count) {
    shift_words<2>(count & 2 * PER_WORD);
    shift_words<1>(count & PER_WORD);
    if constexpr (PER_WORD == 2) {
      const u32 selector = count % 2 ? 0x5432 : 0x3210;
#pragma unroll
      for (int i = 0; i < WORDS - 1; ++i) words[i] = ptx::permute_bytes(words[i], words[i + 1], selector);
    }
  }
};

template <class Config, class Epilogue>
struct SequenceFprop {
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  using Offset = typename Config::Offset;
  using PhaseW = typename Config::PhaseW;
  using Span = InputSpan<Config>;
  using Out = Output<Config, Epilogue, 1>;
  static constexpr int RUN = Config::RUN, WIDTH = Config::STORE_WIDTH, PHASES = PhaseW::INPUT_DILATION;
  static_assert(RUN % WIDTH == 0 && RUN % PHASES == 0, "every run must begin on a vector, and with the first phase");
  const typename Config::Params& params;
  int n, group, first_output;

  static DEVICE void run(const typename Config::Params& params) {
    int index = blockIdx.x * Config::THREADS + threadIdx.x;
    const bool has_run = index < params.threads;
    const int run = params.runs.divmod(index);
    const u32 tile = u32(index) % Config::FILTER_TILES, row = u32(index) / Config::FILTER_TILES;
    const int first_filter =
        tile / Config::FILTER_STEP * (Config::FILTER_STEP * Config::THREAD_K) + tile % Config::FILTER_STEP;
    SequenceFprop thread{params, int(row / Config::GROUPS), int(row % Config::GROUPS)};
    const u32 skew = reinterpret_cast<u64>(thread.result_row(first_filter)) / sizeof(Result) % WIDTH;
    thread.first_output = run * RUN - int(skew);
    Pdl<Config>::prefetch_and_sync(params);
    if (has_run && thread.first_output < params.outputs) thread.compute(first_filter);
  }

 private:
  DEVICE void compute(int first_filter) const {
    [[maybe_unused]] Span only;
    if constexpr (Config::C == 1) {
      only = begin_span(0);
      only.finish();
    }
#pragma unroll 1
    for (int i = 0, filter = first_filter; i < Config::THREAD_K && filter < Config::K;
         ++i, filter += Config::FILTER_STEP) {
      f32 acc[RUN] = {};
      if constexpr (Config::C == 1) accumulate(acc, only, filter, 0);
      else accumulate_channels(acc, filter);
      store(acc, filter);
    }
  }

  DEVICE void accumulate_channels(f32 (&acc)[RUN], int filter) const {
    constexpr int BATCH = Config::CHANNEL_BATCH;
#pragma unroll 1
    for (int first = 0; first < Config::C; first += BATCH) {
      Span spans[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) spans[i] = begin_span(first + i);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        spans[i].finish();
        accumulate(acc, spans[i], filter, first + i);
      }
    }
  }

  DEVICE Span begin_span(int channel) const {
    const Offset row = n * Offset(params.x.n) + (group * Config::C + channel) * Offset(params.x.c);
    const int first = first_output / PHASES * Config::STRIDE_W - params.pad_left;
    return Span::begin(static_cast<const Element*>(params.x.data) + row, params.w, first);
  }

  DEVICE void accumulate(f32 (&acc)[RUN], const Span& inputs, int filter, int channel) const {
    const Element* const taps = static_cast<const Element*>(params.f.data) +
                                (filter_offset<Config>(params.f, group, filter) + channel * Offset(params.f.c));
#pragma unroll
    for (int index = 0; index < PHASES; ++index) {
      const PhaseW phase = PhaseW::at(index);
#pragma unroll
      for (int s = 0; s < Config::S; ++s) {
        if (s >= phase.taps) continue;
        const Element* const tap = taps + phase.template weight<Config::FLIP>(s) * Offset(Config::TAP_STRIDE);
        const f32 weight = Vec<Element, 1>::load(tap).template get<f32>(0);
#pragma unroll
        for (int i = 0; i < RUN / PHASES; ++i) {
          f32& sum = acc[i * PHASES + index];
          sum = ptx::fma(inputs[i * Config::STRIDE_W + phase.shift + s * Config::DILATION_W], weight, sum);
        }
      }
    }
  }

  DEVICE Result* result_row(int filter) const {
    const Offset row = n * Offset(params.y.n) + (group * Config::K + filter) * Offset(params.y.c);
    return static_cast<Result*>(params.y.data) + row;
  }

  // Only the first and the last run of a row can overhang it. Without the pin, the compiler would share an address
  // between the two branches, and then split the vector store.
  DEVICE void store(const f32 (&acc)[RUN], int filter) const {
    const auto channel = Out::channels(params, group, filter);
    typename Out::Value values[RUN][1];
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const int q = within(first_output + i, params.outputs) ? first_output + i : 0;
      Out::apply(params, {n, 0, q}, channel, {acc[i]}, values[i]);
    }
    Result* const outputs = result_row(filter) + first_output;
#pragma unroll
    for (int first = 0; first < RUN; first += WIDTH) {
      typename Out::Value vector[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) vector[i] = values[first + i][0];
      if (first_output + first >= 0 && first_output + first + WIDTH <= params.outputs) {
        Out::template downcast<WIDTH>(vector).store(ptx::pinned_global(outputs + first));
      } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          if (within(first_output + first + i, params.outputs))
            Out::template downcast<1>(vector + i).store(outputs + first + i);
        }
      }
    }
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  SequenceFprop<Config, Epilogue>::run(params);
}
