// A ring of shared-memory stages between one TMA producer and the warps that consume it.

// Each thread keeps its own position. A stage has two transaction barriers: `full` flips when its bytes have landed,
// `empty` when every consuming warp has let go. A ring that is KEPT is filled once and then only read.
// If it is REFINED, a warp works on each full stage first, and a third barrier says when that is `ready`.
template <int STAGES_, int STAGE_BYTES, bool KEPT, bool REFINED>
struct Ring {
  static constexpr int STAGES = STAGES_;
  u32 stages, barriers;
  u32 stage = 0, lap = 0;

  DEVICE void initialise(int consuming_warps) const {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      ptx::mbarrier_init(full() + 8 * i, 1);
      if constexpr (!KEPT) ptx::mbarrier_init(empty() + 8 * i, consuming_warps);
      if constexpr (REFINED) ptx::mbarrier_init(ready() + 8 * i, 1);
    }
    ptx::fence_async_proxy();
  }

  DEVICE u32 data() const { return stages + stage * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + 8 * stage; }
  DEVICE u32 empty() const { return barriers + 8 * (STAGES + stage); }
  DEVICE u32 ready() const { return REFINED ? barriers + 8 * (2 * STAGES + stage) : full(); }

  DEVICE void advance() {
    if (++stage < STAGES) return;
    stage = 0;
    if constexpr (!KEPT) lap ^= 1;
  }
  DEVICE void skip(u32 count) {
    if constexpr (!KEPT) lap ^= (stage + count) / STAGES & 1;
    stage = (stage + count) % STAGES;
  }

  // The producer's side. On the first lap the wait falls through: a new barrier counts its previous phase as over.
  DEVICE void claim(int bytes) const {
    if constexpr (!KEPT) ptx::mbarrier_wait(empty(), lap ^ 1);
    ptx::mbarrier_arrive_expecting(full(), bytes);
  }

  // The refining warp's side.
  template <class Refine>
  DEVICE void refine(Refine work) const {
    ptx::mbarrier_wait(full(), lap);
    work(ptx::shared_memory() + (data() - ptx::shared_address(ptx::shared_memory())));
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(ready());
  }

  // The consumers' side. A stage is released once it is read, which may be after the position has moved past it.
  DEVICE void await() const { ptx::mbarrier_wait(ready(), lap); }
  DEVICE void release() const {
    if (!KEPT && threadIdx.x % 32 == 0) ptx::mbarrier_arrive(empty());
  }
  DEVICE void release_previous() const {
    if (!KEPT && threadIdx.x % 32 == 0) ptx::mbarrier_arrive(stage ? empty() - 8 : empty() + 8 * (STAGES - 1));
  }
};
