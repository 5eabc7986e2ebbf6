// Everything that makes threads wait for each other: warps, named barriers, the cluster barrier and mbarriers.
#include "machine.hpp"

namespace emulator {

bool assemble(const char* instruction, void* arguments) {
  Warp& warp = *current->warp;
  if (warp.arrived && warp.instruction != instruction) {
    fault(*current, "reaches %s while other lanes of its warp are at %s", instruction, warp.instruction);
  }
  warp.instruction = instruction;
  warp.arguments[current->index % WARP] = arguments;
  if (++warp.arrived == WARP) return true;
  suspend(instruction);
  return false;
}

void dismiss() {
  static std::vector<Thread*> others;
  Warp& warp = *current->warp;
  warp.arrived = 0;
  for (Thread* lane = warp.lanes; lane < warp.lanes + WARP; ++lane) {
    if (lane != current) others.push_back(lane);
  }
  resume(others);
}

void order_lanes(Warp& warp) {
  Clock all;
  for (int lane = 0; lane < WARP; ++lane) warp.lanes[lane].release(all);
  for (int lane = 0; lane < WARP; ++lane) warp.lanes[lane].clock.join(all);
}

Mbarrier& mbarrier_at(u32 address) {
  const Cell& cell = *cells_at(*current, *current->block, address, 8);
  const auto found = current->block->mbarriers.find(address);
  if (found == current->block->mbarriers.end() || cell.written_at > current->clock[cell.writer]) {
    fault(*current, "uses mbarrier 0x%x with no barrier since its initialisation, if it had one", address);
  }
  return found->second;
}

namespace {

void complete_if_due(Mbarrier& barrier) {
  if (barrier.pending || barrier.pending_bytes) return;
  barrier.completed = barrier.gathering;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
  resume(barrier.waiting);
}

// TMA is as slow as it may be: its bytes land only once a thread waits for nothing else.
void land_transfers(Mbarrier& barrier) {
  if (barrier.pending || barrier.transfers.empty()) return;
  for (const Transfer& transfer : barrier.transfers) {
    for (const Parcel& parcel : transfer.parcels) {
      land(*current->block, parcel, *transfer.issuer, transfer.issued_at, Content::written_by_tma);
      barrier.pending_bytes -= parcel.bytes;
    }
  }
  barrier.transfers.clear();
  complete_if_due(barrier);
}

}  // namespace

}  // namespace emulator

using namespace emulator;

void emulated_sync_warp() {
  int nothing;
  warp_wide("__syncwarp", nothing, [](Warp& warp, auto) { order_lanes(warp); });
}

int emulated_shuffle(int value, int lane) {
  struct {
    int value, lane, result;
  } own{value, lane, 0};
  warp_wide("a shuffle", own, [](Warp&, auto lanes) {
    for (int i = 0; i < WARP; ++i) lanes[i]->result = lanes[lanes[i]->lane & (WARP - 1)]->value;
  });
  return own.result;
}

// The manual promises the same lane each time, not which.
bool emulated_elect_one() {
  int nothing;
  warp_wide("elect.sync", nothing, [](Warp&, auto) {});
  return u64(current->index % WARP) == launch->seed % WARP;
}

void emulated_barrier(int id, int threads, bool wait) {
  if (id < 0 || id >= 16 || threads <= 0 || threads % WARP) {
    fault(*current, "uses barrier %d for %d threads; there are 16, for whole warps", id, threads);
  }
  Barrier& barrier = current->block->barriers[id];
  if (barrier.arrived && barrier.expected != threads) {
    fault(*current, "counts %d threads at barrier %d, where others count %d", threads, id, barrier.expected);
  }
  barrier.expected = threads;
  current->release(barrier.clock);
  if (++barrier.arrived < threads) {
    if (!wait) return;
    barrier.waiting.push_back(current);
    return suspend("barrier %u", id);
  }
  for (Thread* thread : barrier.waiting) thread->clock.join(barrier.clock);
  if (wait) current->clock.join(barrier.clock);
  resume(barrier.waiting);
  barrier = {};
}

void emulated_sync_block() { emulated_barrier(0, launch->threads, true); }

void emulated_cluster_arrive(bool release) {
  Barrier& barrier = cluster->barrier;
  if (current->cluster_arrivals++ != cluster->barrier_phase) fault(*current, "arrives twice at the cluster barrier");
  if (release) current->release(barrier.clock);
  if (size_t(++barrier.arrived) < cluster->threads.size()) return;
  ++cluster->barrier_phase;
  cluster->barrier_completed = barrier.clock;
  resume(barrier.waiting);
  barrier = {};
}

void emulated_cluster_wait() {
  if (current->cluster_arrivals > cluster->barrier_phase) {
    cluster->barrier.waiting.push_back(current);
    suspend("the cluster barrier");
  }
  current->clock.join(cluster->barrier_completed);
}

void emulated_mbarrier_init(unsigned address, int arrivals) {
  check_alignment(*current, "mbarrier.init", address, 8);
  if (arrivals < 1 || arrivals >= 1 << 20) fault(*current, "gives mbarrier 0x%x a count of %d", address, arrivals);
  write_shared(*current, address, 8, Content::mbarrier);
  current->block->mbarriers[address] = {arrivals, arrivals};
}

void emulated_mbarrier_arrive(unsigned address, int expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (!barrier.pending) fault(*current, "arrives at mbarrier 0x%x, whose phase has all its arrivals", address);
  current->release(barrier.gathering);
  barrier.pending_bytes += expected_bytes;
  --barrier.pending;
  complete_if_due(barrier);
  if (!barrier.transfers.empty()) resume(barrier.waiting);
}

void emulated_mbarrier_wait(unsigned address, unsigned parity) {
  Mbarrier& barrier = mbarrier_at(address);
  while (barrier.phase % 2 == parity) {
    land_transfers(barrier);
    if (barrier.phase % 2 != parity) break;
    barrier.waiting.push_back(current);
    suspend("mbarrier 0x%x", address);
  }
  current->clock.join(barrier.completed);
}
