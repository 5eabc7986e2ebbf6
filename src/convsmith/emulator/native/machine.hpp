// The state of an emulated launch. One cluster runs at a time, each of its threads a fibre.
//
// Races are found by vector clocks, so they show whichever order the threads happened to take: each byte of shared
// memory remembers its last write and its last read, and a conflicting access must come after them by some barrier.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "calls.hpp"

namespace emulator {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;

constexpr int WARP = 32;
constexpr u32 SHARED_BASE = 1024;  // the address of a block's first dynamic byte, as on sm_80 and later
constexpr u8 POISON = 0xff;        // NaN in every float type

// ---- What device.py passes; its ctypes structures mirror these ----

struct Buffer {
  const u8* lowest;
  u64 span_bytes;
  const u8* mask;  // nonzero for each byte of the span that belongs to the view; null if all do
  u64 writable;
  u64 fixed;                  // no launch writes it
  mutable u64 read, written;  // set by the launch
};

struct Launch {
  void (*kernel)(const void* parameters);
  const u8* parameters;
  const Buffer* buffers;
  u64 parameter_bytes, buffer_count;
  u64 grid[3], cluster[3], threads, shared_bytes, dependent, seed;
};

// ---- Order ----

// For each thread of the cluster, the latest of its moments that is known to be past.
struct Clock : std::vector<u32> {
  void join(const Clock& other) {
    resize(std::max(size(), other.size()));
    for (size_t i = 0; i < other.size(); ++i) (*this)[i] = std::max((*this)[i], other[i]);
  }
};

// Operations that complete in groups, oldest first.
template <class Operation>
struct Groups {
  std::vector<Operation> open;
  std::deque<std::vector<Operation>> committed;

  void commit() {
    committed.push_back(std::move(open));
    open.clear();
  }
  template <class Complete>
  void wait(size_t pending, Complete complete) {
    for (; committed.size() > pending; committed.pop_front()) {
      for (Operation& operation : committed.front()) complete(operation);
    }
  }
  bool idle() const {
    return open.empty() && std::all_of(committed.begin(), committed.end(), [](auto& group) { return group.empty(); });
  }
};

// ---- Threads, warps and blocks ----

struct Block;
struct Warp;

// Up to 16 bytes on their way into shared memory, or out of it to `global`.
struct Parcel {
  u32 address, bytes;
  u8 data[16];
  u8* global;
};

struct Thread {
  int id, index;  // in the cluster, and in the block
  Block* block;
  Warp* warp;
  char* stack;
  void* context;
  bool exited = false, awaited_earlier_grids = false;
  const char* blocked_on = nullptr;  // a format for `blocked_detail`
  u32 blocked_detail = 0;
  Clock clock;
  u32 fenced_until = 0, cluster_arrivals = 0;
  Groups<Parcel> copies, stores;

  // Makes what this thread has done so far known to whoever later joins `into`.
  void release(Clock& into) {
    into.join(clock);
    ++clock[id];
  }
};

// The accumulators of wgmma instructions in flight. The threads' own registers hold poison until the last wait.
struct Accumulator {
  float* registers[WARP];
  std::vector<float> sums;
  int in_flight = 0;
};

struct Product {
  float* accumulator;                                 // lane 0's registers
  std::vector<u32> operands;                          // addresses of 16-byte pieces
  std::vector<std::pair<const u32*, u32>> registers;  // those that hold A, each with its value at the issue
};

struct Warp {
  Thread* lanes;
  const char* instruction = nullptr;
  int arrived = 0;
  void* arguments[WARP];
  bool fenced = false;
  std::map<float*, Accumulator> accumulators;
  Groups<Product> products;
};

struct Barrier {
  int arrived = 0, expected = 0;
  Clock clock;
  std::vector<Thread*> waiting;
};

struct Transfer {
  Thread* issuer;
  u32 issued_at;
  std::vector<Parcel> parcels;
};

struct Mbarrier {
  int arrivals, pending;
  i64 pending_bytes = 0;
  u32 phase = 0;
  Clock gathering, completed;
  std::vector<Transfer> transfers;
  std::vector<Thread*> waiting;
};

enum class Content : u8 { unwritten, in_flight, written, written_by_tma, mbarrier };

struct Cell {
  u32 written_at = 0, read_at = 0;
  u16 writer = 0, reader = 0, holders = 0;  // holders: wgmma instructions and TMA stores that may still read it
  Content content = Content::unwritten;
};

struct Block {
  EmulatedIndex index;
  int live_threads;
  u8* shared;
  std::vector<Cell> cells;
  Barrier barriers[16];
  std::map<u32, Mbarrier> mbarriers;
};

struct Cluster {
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  Barrier barrier;
  u32 barrier_phase = 0;
  Clock barrier_completed;
};

// ---- scheduler.cpp ----

constexpr size_t STACK_BYTES = 256 << 10;
extern const Launch* launch;
extern Cluster* cluster;
extern Thread* current;

// Ends the launch with a finding about `thread`.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(const Thread& thread, const char* format, ...);
std::string name_of(const Thread& thread);
void suspend(const char* reason, u32 detail = 0);
void resume(std::vector<Thread*>& threads);
void count_access();

// ---- memory.cpp ----

enum class Proxy { generic, async };

void check_alignment(const Thread& thread, const char* what, u64 address, u64 bytes);
void check_global(const Thread& thread, const void* address, size_t bytes, bool write);
Cell* cells_at(const Thread& thread, Block& block, u32 address, size_t bytes);
// Each checks an access, records it, and returns where the bytes are.
const u8* read_shared(const Thread& thread, Block& block, u32 address, size_t bytes, Proxy proxy = Proxy::generic);
u8* write_shared(const Thread& thread, u32 address, size_t bytes, Content content = Content::written);
// An asynchronous write poisons its destination at once, and lands later.
void begin_write(const Thread& thread, const Parcel& parcel);
void land(Block& block, const Parcel& parcel, const Thread& writer, u32 moment, Content content);
// An asynchronous read holds its source until it is awaited.
const u8* hold(const Thread& thread, u32 address, size_t bytes);
void let_go(const Thread& thread, u32 address, size_t bytes);

// ---- barriers.cpp ----

// Blocks until all 32 lanes have come; true in the last, which does the work for all and then calls `dismiss`.
bool assemble(const char* instruction, void* arguments);
void dismiss();
void order_lanes(Warp& warp);
Mbarrier& mbarrier_at(u32 address);

// Runs `work(warp, each lane's arguments)` once, when all the lanes have reached this instruction.
template <class Arguments, class Work>
void warp_wide(const char* instruction, Arguments& arguments, Work work) {
  if (!assemble(instruction, &arguments)) return;
  work(*current->warp, reinterpret_cast<Arguments* const*>(current->warp->arguments));
  dismiss();
}

// The address of a byte under a swizzle whose rows are `span` bytes long: bits 7 and up select the 16-byte piece.
inline u32 swizzled(u32 address, u32 span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

}  // namespace emulator
