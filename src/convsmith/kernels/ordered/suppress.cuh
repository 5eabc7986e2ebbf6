// Greedy non-maximum suppression. A block takes one class of one image, and its boxes in order of score, THREADS at a
// time.
//
// Each thread tests its box against all that are kept so far. It also notes, as bits, which earlier boxes of this round
// overlap it. One thread then goes through the round in order, and needs only those bits to tell which boxes stay.
//
// Config:
//   Second, Third, Fourth: the elements of the scores, of their order, and of the two limits.
// Params:
//   classes, candidates, limit: the classes of an image, its boxes, and the most that a class may keep.
//   kept: room in the workspace for the boxes that each block keeps.
#include "ordered/elements.cuh"

template <class Compute>
struct alignas(16) Box {
  Compute ends[4];

  DEVICE Compute area() const { return (ends[2] - ends[0]) * (ends[3] - ends[1]); }
  DEVICE Compute overlap(const Box& other) const {
    const auto side = [&](int axis) {
      const Compute low = ptx::maximum(ends[axis], other.ends[axis]);
      return ptx::maximum(ptx::minimum(ends[axis + 2], other.ends[axis + 2]) - low, Compute(0));
    };
    const Compute shared = side(0) * side(1);
    return shared / (area() + other.area() - shared);
  }
};

template <class Compute, int THREADS>
struct Round {
  Box<Compute> boxes[THREADS];
  u32 overlaps[THREADS][THREADS / 32];
  int places[THREADS];  // among the kept boxes; negative for one that is dropped
  int kept;
  bool has_low_score;
};

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Compute = typename Config::Compute;
  constexpr int THREADS = Config::THREADS, WORDS = THREADS / 32;
  auto& round = *reinterpret_cast<Round<Compute, THREADS>*>(ptx::shared_memory());
  Box<Compute>* const kept = static_cast<Box<Compute>*>(params.kept.data) + blockIdx.x * params.limit;
  const int thread = threadIdx.x;
  int image = blockIdx.x, count = 0;
  const int label = params.classes.divmod(image);
  const auto result = [&](i64 at) { return element_at<typename Config::Result>(params.arrays[0], image, label, at); };
  const auto limit_at = [&](int at) {
    return read<Compute>(element_at<typename Config::Fourth>(params.arrays[4], at));
  };
  Pdl<Config>::sync();
  const Compute most_overlap = limit_at(0), least_score = limit_at(1);

  for (i64 first = 0; first < params.candidates && count < params.limit; first += THREADS) {
    const i64 rank = math::min(first + thread, params.candidates - 1);
    const i64 index = read<i64>(element_at<typename Config::Third>(params.arrays[3], image, label, rank));
    const Compute score = read<Compute>(element_at<typename Config::Second>(params.arrays[2], image, label, index));
    Box<Compute> box;
#pragma unroll
    for (int end = 0; end < 4; ++end) {
      box.ends[end] = read<Compute>(element_at<typename Config::First>(params.arrays[1], image, index, end));
    }
    bool stays = rank == first + thread && score > least_score;
    for (int other = 0; other < count && stays; ++other) stays = !(box.overlap(kept[other]) > most_overlap);
    round.boxes[thread] = box;
    round.places[thread] = stays ? 0 : -1;
    if (thread == THREADS - 1) round.has_low_score = score <= least_score;
    ptx::sync_block();

    for (int word = 0; word < WORDS && stays; ++word) {
      u32 bits = 0;
      for (int other = 32 * word; other < math::min(32 * word + 32, thread); ++other) {
        bits |= box.overlap(round.boxes[other]) > most_overlap ? 1u << other % 32 : 0;
      }
      round.overlaps[thread][word] = bits;
    }
    ptx::sync_block();

    if (thread == 0) {
      u32 chosen[WORDS] = {};
#pragma unroll
      for (int own = 0; own < WORDS; ++own) {
        for (int at = 32 * own; at < 32 * own + 32; ++at) {
          if (round.places[at] < 0) continue;
          u32 rivals = 0;
#pragma unroll
          for (int word = 0; word <= own; ++word) rivals |= round.overlaps[at][word] & chosen[word];
          const bool is_kept = rivals == 0 && count < params.limit;
          round.places[at] = is_kept ? count++ : -1;
          chosen[own] |= is_kept ? 1u << at % 32 : 0;
        }
      }
      round.kept = count;
    }
    ptx::sync_block();

    if (const int place = round.places[thread]; place >= 0) {
      kept[place] = box;
      write(result(place), index);
    }
    count = round.kept;
    const bool is_last = round.has_low_score;
    ptx::sync_block();  // the next round reads the kept boxes, and overwrites this one's
    if (is_last) break;
  }
  for (i64 at = count + thread; at < params.limit; at += THREADS) write(result(at), i64(-1));
}
