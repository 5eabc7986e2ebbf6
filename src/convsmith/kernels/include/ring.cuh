// A ring of shared-memory stages between one TMA producer and the warps that consume it.

// Each thread keeps its own position. A stage has two transaction barriers: `full` flips when its bytes have landed,
// `empty` when every consuming warp has let go. A ring that is KEPT is filled once and then only read.
template <int STAGES_, int STAGE_BYTES, bool KEPT = false>
struct Ring {
  static constexpr int STAGES = STAGES_;
  u32 stages, barriers;
  u32 stage = 0, lap = 0;

  DEVICE void initialise(int consuming_warps) const {
#pragma unroll
    for (int i = 0; i < (KEPT ? STAGES : 2 * STAGES); ++i) {
      ptx::mbarrier_init(barriers + 8 * i, i < STAGES ? 1 : consuming_warps);
    }
    ptx::fence_async_proxy();
  }

  DEVICE u32 data() const { return stages + stage * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + 8 * stage; }
  DEVICE u32 empty() const { return barriers + 8 * (STAGES + stage); }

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

  // The consumers' side. A stage is released after the position has moved past it.
  DEVICE void await() const { ptx::mbarrier_wait(full(), lap); }
  DEVICE void release_previous() const {
    if (!KEPT && threadIdx.x % 32 == 0) ptx::mbarrier_arrive(stage ? empty() - 8 : empty() + 8 * (STAGES - 1));
  }
};
