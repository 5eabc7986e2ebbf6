// Runs a launch cluster by cluster. A thread runs until it blocks; the seed picks the next among those that can run.
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <random>

#include "fibre.hpp"
#include "machine.hpp"

namespace emulator {

const Launch* launch;
Cluster* cluster;
Thread* current;

namespace {

constexpr size_t MAX_CLUSTER_THREADS = 8 * 1024, MAX_SHARED_BYTES = 256 << 10;
constexpr u64 MAX_ACCESSES_WITHOUT_BLOCKING = 1 << 28;

void* scheduler_context;
std::vector<Thread*> runnable;
std::string finding;
u64 accesses;

// Pages are touched only as they are used, and kept for later launches.
char* reserve(size_t bytes) {
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(memory);
}

char* stack_of(size_t thread) {
  static char* stacks[MAX_CLUSTER_THREADS];
  return stacks[thread] ? stacks[thread] : stacks[thread] = reserve(STACK_BYTES);
}

// Each block's memory has an unused gap on either side, so that a stray access lands in no neighbour.
u8* shared_memory_of(size_t rank) {
  static char* const all = reserve(8 * 4 * MAX_SHARED_BYTES);
  return reinterpret_cast<u8*>(all) + (4 * rank + 1) * MAX_SHARED_BYTES;
}

[[noreturn]] void leave() {
  fibre_switch(&current->context, scheduler_context);
  __builtin_unreachable();
}

void run_thread() {
  launch->kernel(launch->parameters);
  Thread& thread = *current;
  if (!thread.stores.idle()) fault(thread, "exits before its TMA stores have read their shared memory");
  if (!thread.warp->products.idle()) fault(thread, "exits with a wgmma in flight");
  if (--thread.block->live_threads == 0) {
    for (const auto& [address, barrier] : thread.block->mbarriers) {
      if (!barrier.transfers.empty())
        fault(thread, "ends its block with a TMA load in flight, on mbarrier 0x%x", address);
    }
  }
  thread.exited = true;
  leave();
}

void populate(Cluster& fresh, u64 position) {
  const u64* const shape = launch->cluster;
  const u64 across = launch->grid[0] / shape[0], down = launch->grid[1] / shape[1];
  const u64 corner[] = {position % across * shape[0], position / across % down * shape[1],
                        position / across / down * shape[2]};
  fresh.blocks.resize(shape[0] * shape[1] * shape[2]);
  fresh.threads.resize(fresh.blocks.size() * launch->threads);
  fresh.warps.resize(fresh.threads.size() / WARP);

  for (size_t rank = 0; rank < fresh.blocks.size(); ++rank) {
    Block& block = fresh.blocks[rank];
    block.index = {u32(corner[0] + rank % shape[0]), u32(corner[1] + rank / shape[0] % shape[1]),
                   u32(corner[2] + rank / shape[0] / shape[1])};
    block.live_threads = launch->threads;
    block.shared = shared_memory_of(rank);
    std::memset(block.shared, POISON, launch->shared_bytes);
    block.cells.resize(launch->shared_bytes);
  }
  runnable.clear();
  for (size_t id = 0; id < fresh.threads.size(); ++id) {
    Thread& thread = fresh.threads[id];
    thread.id = id;
    thread.index = id % launch->threads;
    thread.block = &fresh.blocks[id / launch->threads];
    thread.warp = &fresh.warps[id / WARP];
    if (id % WARP == 0) thread.warp->lanes = &thread;
    thread.stack = stack_of(id);
    thread.context = fibre_create(thread.stack, STACK_BYTES, run_thread);
    thread.clock.resize(fresh.threads.size());
    thread.clock[id] = 1;
    runnable.push_back(&thread);
  }
}

std::string describe_deadlock() {
  std::map<std::string, std::vector<const Thread*>> stuck;
  for (const Thread& thread : cluster->threads) {
    if (thread.exited) continue;
    char reason[128];
    std::snprintf(reason, sizeof reason, thread.blocked_on, thread.blocked_detail);
    stuck[reason].push_back(&thread);
  }
  std::string text;
  for (const auto& [reason, threads] : stuck) {
    text += (text.empty() ? "deadlock: " : "; ") + name_of(*threads[0]);
    text += threads.size() > 1 ? " and " + std::to_string(threads.size() - 1) + " more wait at " : " waits at ";
    text += reason;
  }
  return text;
}

void run_grid() {
  std::mt19937_64 random(launch->seed);
  u64 count = 1;
  for (int axis = 0; axis < 3; ++axis) count *= launch->grid[axis] / launch->cluster[axis];
  std::vector<u64> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  for (const u64 position : order) {
    Cluster fresh;
    cluster = &fresh;
    populate(fresh, position);
    while (!runnable.empty() && finding.empty()) {
      std::swap(runnable[(random() >> 32) * runnable.size() >> 32], runnable.back());
      current = runnable.back();
      runnable.pop_back();
      accesses = 0;
      fibre_switch(&scheduler_context, current->context);
    }
    if (finding.empty()) finding = describe_deadlock();
    if (!finding.empty()) return;
  }
}

}  // namespace

std::string name_of(const Thread& thread) {
  const auto [x, y, z] = thread.block->index;
  char name[80];
  std::snprintf(name, sizeof name, "thread %d of block (%u, %u, %u)", thread.index, x, y, z);
  return name;
}

// The fibre is abandoned where it stands.
void fault(const Thread& thread, const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  finding = name_of(thread) + " " + text;
  leave();
}

void suspend(const char* reason, u32 detail) {
  current->blocked_on = reason;
  current->blocked_detail = detail;
  fibre_switch(&current->context, scheduler_context);
}

void resume(std::vector<Thread*>& threads) {
  runnable.insert(runnable.end(), threads.begin(), threads.end());
  threads.clear();
}

void count_access() {
  if (++accesses > MAX_ACCESSES_WITHOUT_BLOCKING) fault(*current, "seems to loop for ever, without reaching a barrier");
}

}  // namespace emulator

using namespace emulator;

EmulatedIndex emulated_thread_index() { return {u32(current->index), 0, 0}; }
EmulatedIndex emulated_block_index() { return current->block->index; }
EmulatedIndex emulated_grid_size() { return {u32(launch->grid[0]), u32(launch->grid[1]), u32(launch->grid[2])}; }

// Returns the first finding, or an empty text. One launch at a time.
extern "C" const char* emulator_run(const Launch* requested) {
  launch = requested;
  finding.clear();
  try {
    run_grid();
  } catch (const std::bad_alloc&) {
    finding = "the emulator ran out of memory";
  }
  return finding.c_str();
}
