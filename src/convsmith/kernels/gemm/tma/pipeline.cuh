// A circular buffer of pipeline stages in shared memory, between one TMA producer and the warps that consume it.
//
// Each thread keeps its own position: a stage, and the phase bit of its mbarriers. A stage's `full` barrier flips when
// its bytes have arrived, and its `empty` barrier when every consumer warp has released it. A RESIDENT pipeline is
// filled once and then only read. If there are TRANSFORM_WARPS, they rewrite each full stage, and consumers wait for a
// third barrier, `ready`.

template <int STAGES_, int STAGE_BYTES, bool RESIDENT, int TRANSFORM_WARPS = 0>
struct Pipeline {
  static constexpr int STAGES = STAGES_;
  u32 stages, barriers;  // addresses in shared memory
  u32 stage = 0, phase_bit = 0;

  DEVICE void initialise(int consumer_warps) const {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      ptx::mbarrier_init(full() + 8 * i, 1);
      if constexpr (!RESIDENT) ptx::mbarrier_init(empty() + 8 * i, consumer_warps);
      if constexpr (TRANSFORM_WARPS > 0) ptx::mbarrier_init(ready() + 8 * i, 32 * TRANSFORM_WARPS);
    }
    ptx::fence_async_proxy();
  }

  DEVICE u32 data() const { return stages + stage * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + 8 * stage; }
  DEVICE u32 empty() const { return barriers + 8 * (STAGES + stage); }
  DEVICE u32 ready() const { return TRANSFORM_WARPS > 0 ? barriers + 8 * (2 * STAGES + stage) : full(); }

  DEVICE void advance() {
    if (++stage < STAGES) return;
    stage = 0;
    if constexpr (!RESIDENT) phase_bit ^= 1;
  }
  DEVICE void skip(u32 count) {
    if constexpr (!RESIDENT) phase_bit ^= (stage + count) / STAGES & 1;
    stage = (stage + count) % STAGES;
  }

  // The first use of a stage does not wait, because a new mbarrier counts the phase before its first as complete.
  DEVICE void producer_acquire(int bytes) const {
    if constexpr (!RESIDENT) ptx::mbarrier_wait(empty(), phase_bit ^ 1);
    ptx::mbarrier_arrive_expecting(full(), bytes);
  }

  template <class Transform>
  DEVICE void transform(const Transform& transform) const {
    ptx::mbarrier_wait(full(), phase_bit);
    transform.apply(ptx::shared_memory() + (data() - ptx::shared_address(ptx::shared_memory())));
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(ready());
  }

  DEVICE void consumer_wait() const { ptx::mbarrier_wait(ready(), phase_bit); }
  DEVICE void consumer_release() const {
    if (!RESIDENT && threadIdx.x % 32 == 0) ptx::mbarrier_arrive(empty());
  }
  // For an asynchronous MMA, which is known to have read a stage only after the position has moved past it.
  DEVICE void consumer_release_previous() const {
    if (!RESIDENT && threadIdx.x % 32 == 0) ptx::mbarrier_arrive(stage ? empty() - 8 : empty() + 8 * (STAGES - 1));
  }
};
