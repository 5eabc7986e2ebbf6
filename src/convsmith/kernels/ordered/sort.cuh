// A stable merge sort of each row, which gives the indices of the first keys in order.
//
// The first launch sorts runs of RUN keys in shared memory, by a bitonic network. Each later launch merges FAN_IN runs
// into one: a key's new place is the number of keys before it, which a binary search of each other run finds. A run
// keeps only as many keys as the result has, so a top-k does little work after its first launch.
//
// Config:
//   RUN: for the first launch, a power of two. It is 0 for a merge.
//   FAN_IN, DESCENDING: as above.
//   IS_LAST: whether the launch writes the result. The others write entries to the workspace.
// Params:
//   length: the keys in a row.
//   runs, kept: the runs in a row that the launch reads, and the most entries that each has.
//   span: the keys of the row that such a run was made from.
//   places: for a merge, how many entries there is room for in all the runs of all the rows.
//   written_runs, written_kept: `runs` and `kept` of what it writes.
//   source, destination: the entries in the workspace.
#include "ordered/elements.cuh"

template <class Config>
struct alignas(sizeof(typename Config::Compute) * 2) Entry {
  typename Config::Compute key;
  int index;  // negative for what only fills up a run

  // A NaN is the greatest key, and of two equal keys the earlier comes first.
  DEVICE bool is_before(const Entry& other) const {
    if (index < 0 || other.index < 0) return index >= 0;
    const auto is_less = [](auto a, auto b) { return a < b || (b != b && a == a); };
    const bool below = is_less(key, other.key), above = is_less(other.key, key);
    return below == above ? index < other.index : Config::DESCENDING ? above : below;
  }
};

template <class Config>
DEVICE void store(const typename Config::Params& params, i64 row, i64 run, i64 place, Entry<Config> entry) {
  if (place >= params.written_kept || entry.index < 0) return;
  if constexpr (Config::IS_LAST) {
    write(element_at<typename Config::Result>(params.arrays[0], row, place), i64(entry.index));
  } else {
    static_cast<Entry<Config>*>(
        params.destination.data)[(row * params.written_runs + run) * params.written_kept + place] = entry;
  }
}

template <class Config>
DEVICE void sort_run(const typename Config::Params& params) {
  using Compute = typename Config::Compute;
  constexpr int RUN = Config::RUN;
  Entry<Config>* const entries = reinterpret_cast<Entry<Config>*>(ptx::shared_memory());
  int row = blockIdx.x;
  const int run = params.runs.divmod(row);
  for (int at = threadIdx.x; at < RUN; at += Config::THREADS) {
    const int index = run * RUN + at;
    entries[at] = {0, -1};
    if (index < params.length) {
      entries[at] = {read<Compute>(element_at<typename Config::First>(params.arrays[1], row, index)), index};
    }
  }
  ptx::sync_block();
  for (int size = 2; size <= RUN; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < RUN / 2; pair += Config::THREADS) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const Entry<Config> a = entries[low], b = entries[high];
        if (low & size ? a.is_before(b) : b.is_before(a)) entries[low] = b, entries[high] = a;
      }
      ptx::sync_block();
    }
  }
  for (int at = threadIdx.x; at < RUN; at += Config::THREADS) store<Config>(params, row, run, at, entries[at]);
}

template <class Config>
DEVICE void merge_runs(const typename Config::Params& params) {
  const i64 thread = i64(blockIdx.x) * Config::THREADS + threadIdx.x;
  if (thread >= params.places) return;
  i64 row = thread;
  const i64 at = params.kept.divmod(row), run = params.runs.divmod(row), kept = params.kept.value;
  const auto entries_in = [&](i64 other) { return math::min(params.length - other * params.span, kept); };
  if (at >= entries_in(run)) return;

  const Entry<Config>* const entries =
      static_cast<const Entry<Config>*>(params.source.data) + row * params.runs.value * kept;
  const Entry<Config> own = entries[run * kept + at];
  i64 place = at;
#pragma unroll
  for (int member = 0; member < Config::FAN_IN; ++member) {
    const i64 other = run - run % Config::FAN_IN + member;
    const int count = other == run ? 0 : int(math::max<i64>(entries_in(other), 0));
    place += partition_point(count, [&](int index) { return entries[other * kept + index].is_before(own); });
  }
  store<Config>(params, row, run / Config::FAN_IN, place, own);
}

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  Pdl<Config>::sync();
  if constexpr (Config::RUN > 0) {
    sort_run<Config>(params);
  } else {
    merge_runs<Config>(params);
  }
}
