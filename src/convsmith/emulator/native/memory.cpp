// Checks on every access. The host compiler's sanitizers route a kernel's own loads and stores to the hooks below.
#include <dlfcn.h>

#include "machine.hpp"

namespace emulator {

namespace {

bool within(const void* address, size_t bytes, const void* start, size_t length) {
  const u64 offset = reinterpret_cast<u64>(address) - reinterpret_cast<u64>(start);
  return offset <= length && bytes <= length - offset;
}

bool covers(const Buffer& buffer, const void* address, size_t bytes) {
  if (!within(address, bytes, buffer.lowest, buffer.span_bytes)) return false;
  return !buffer.mask || !std::memchr(buffer.mask + (static_cast<const u8*>(address) - buffer.lowest), 0, bytes);
}

u64 distance_bytes(const Buffer& buffer, const void* address) {
  const i64 offset = static_cast<const u8*>(address) - buffer.lowest;
  return offset < 0 ? -offset : u64(offset) < buffer.span_bytes ? 0 : offset - buffer.span_bytes + 1;
}

bool is_kernel_constant(const void* address) {
  Dl_info own, kernel;
  return dladdr(address, &own) && dladdr(reinterpret_cast<void*>(launch->kernel), &kernel) &&
         own.dli_fbase == kernel.dli_fbase;
}

void check_bounds(const Thread& thread, const void* address, size_t bytes, bool write, const char* verb) {
  int read_only = -1;
  for (size_t i = 0; i < launch->buffer_count; ++i) {
    const Buffer& buffer = launch->buffers[i];
    if (covers(buffer, address, bytes)) {
      (write ? buffer.written : buffer.read) = true;
      if (buffer.writable || !write) return;
      read_only = i;
    }
  }
  if (read_only >= 0) fault(thread, "writes to buffer %d, which is read-only", read_only);
  if (!write && is_kernel_constant(address)) return;
  const Buffer* nearest =
      std::min_element(launch->buffers, launch->buffers + launch->buffer_count,
                       [&](auto& a, auto& b) { return distance_bytes(a, address) < distance_bytes(b, address); });
  fault(thread, "%s %zu bytes out of bounds, at byte %td of buffer %td", verb, bytes,
        static_cast<const u8*>(address) - nearest->lowest, nearest - launch->buffers);
}

void check_order(const Thread& thread, const char* verb, u32 address, u16 other, u32 moment, const char* its_verb) {
  if (moment <= thread.clock[other]) return;
  fault(thread, "%s shared address 0x%x, which %s %s, with no barrier between them", verb, address,
        name_of(cluster->threads[other]).c_str(), its_verb);
}

void check_access(const void* address, size_t bytes, bool write) {
  count_access();
  const Thread& thread = *current;
  if (within(address, bytes, thread.stack, STACK_BYTES)) return;
  if (!write && within(address, bytes, launch->parameters, launch->parameter_bytes)) return;
  constexpr size_t MARGIN = 256 << 10;  // the gap around a block's memory
  if (within(address, bytes, thread.block->shared - MARGIN, 3 * MARGIN)) {
    if (write) write_shared(thread, emulated_shared_address(address), bytes);
    else read_shared(thread, *thread.block, emulated_shared_address(address), bytes);
  } else {
    check_global(thread, address, bytes, write);
  }
}

}  // namespace

void check_alignment(const Thread& thread, const char* what, u64 address, u64 bytes) {
  if (address % bytes)
    fault(thread, "gives %s the misaligned address 0x%lx; it needs a multiple of %lu", what, address, bytes);
}

void check_global(const Thread& thread, const void* address, size_t bytes, bool write) {
  check_bounds(thread, address, bytes, write, write ? "writes" : "reads");
  if (!launch->dependent || thread.awaited_earlier_grids || is_kernel_constant(address)) return;
  for (size_t i = 0; i < launch->buffer_count; ++i) {
    if (launch->buffers[i].fixed && covers(launch->buffers[i], address, bytes)) return;
  }
  fault(thread, "touches global memory before it has waited for earlier grids");
}

Cell* cells_at(const Thread& thread, Block& block, u32 address, size_t bytes) {
  if (address < SHARED_BASE || address - SHARED_BASE + bytes > block.cells.size()) {
    fault(thread, "goes out of bounds at byte %d of the %zu bytes of shared memory", int(address - SHARED_BASE),
          block.cells.size());
  }
  return &block.cells[address - SHARED_BASE];
}

const u8* read_shared(const Thread& thread, Block& block, u32 address, size_t bytes, Proxy proxy) {
  Cell* const cells = cells_at(thread, block, address, bytes);
  for (size_t i = 0; i < bytes; ++i) {
    Cell& cell = cells[i];
    if (cell.content == Content::unwritten) {
      fault(thread, "reads shared address 0x%zx, which nothing has written yet; is a barrier missing?", address + i);
    }
    if (cell.content == Content::in_flight) {
      fault(thread, "reads shared address 0x%zx before the asynchronous copy to it was waited for", address + i);
    }
    check_order(thread, "reads", address + i, cell.writer, cell.written_at, "wrote");
    if (proxy == Proxy::async && cell.content == Content::written &&
        cell.written_at > cluster->threads[cell.writer].fenced_until) {
      fault(thread, "hands shared address 0x%zx to TMA or wgmma, but its writer ran no proxy fence", address + i);
    }
    cell.reader = thread.id;
    cell.read_at = thread.clock[thread.id];
  }
  return block.shared + (address - SHARED_BASE);
}

u8* write_shared(const Thread& thread, u32 address, size_t bytes, Content content) {
  Cell* const cells = cells_at(thread, *thread.block, address, bytes);
  for (size_t i = 0; i < bytes; ++i) {
    Cell& cell = cells[i];
    const char* const user = cell.holders                         ? "wgmma or a TMA store may still read"
                             : cell.content == Content::in_flight ? "an asynchronous copy is still filling"
                             : cell.content == Content::mbarrier  ? "holds an mbarrier"
                                                                  : nullptr;
    if (user) fault(thread, "overwrites shared address 0x%zx, which %s", address + i, user);
    check_order(thread, "overwrites", address + i, cell.writer, cell.written_at, "wrote");
    check_order(thread, "overwrites", address + i, cell.reader, cell.read_at, "read");
    cell = {thread.clock[thread.id], 0, u16(thread.id), 0, 0, content};
  }
  return thread.block->shared + (address - SHARED_BASE);
}

void begin_write(const Thread& thread, const Parcel& parcel) {
  std::memset(write_shared(thread, parcel.address, parcel.bytes, Content::in_flight), POISON, parcel.bytes);
}

void land(Block& block, const Parcel& parcel, const Thread& writer, u32 moment, Content content) {
  std::memcpy(block.shared + (parcel.address - SHARED_BASE), parcel.data, parcel.bytes);
  std::fill_n(&block.cells[parcel.address - SHARED_BASE], parcel.bytes, Cell{moment, 0, u16(writer.id), 0, 0, content});
}

const u8* hold(const Thread& thread, u32 address, size_t bytes) {
  const u8* const data = read_shared(thread, *thread.block, address, bytes, Proxy::async);
  for (size_t i = 0; i < bytes; ++i) ++thread.block->cells[address - SHARED_BASE + i].holders;
  return data;
}

void let_go(const Thread& thread, u32 address, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    Cell& cell = thread.block->cells[address - SHARED_BASE + i];
    --cell.holders;
    cell.reader = thread.id;
    cell.read_at = thread.clock[thread.id];
  }
}

}  // namespace emulator

using namespace emulator;

char* emulated_shared_memory() { return reinterpret_cast<char*>(current->block->shared); }

unsigned emulated_shared_address(const void* pointer) {
  return SHARED_BASE + (static_cast<const u8*>(pointer) - current->block->shared);
}

void emulated_load_from_rank(void* destination, unsigned address, int rank) {
  if (size_t(rank) >= cluster->blocks.size()) fault(*current, "reads from rank %d, which the cluster lacks", rank);
  Block& block = cluster->blocks[rank];
  if (!block.live_threads) fault(*current, "reads the shared memory of rank %d, which has exited", rank);
  check_alignment(*current, "a cluster load", address, 16);
  std::memcpy(destination, read_shared(*current, block, address, 16), 16);
}

void emulated_fence_async_proxy() { current->fenced_until = current->clock[current->id]++; }

void emulated_grid_dependency_wait() { current->awaited_earlier_grids = true; }

void emulated_prefetch(const void* source, unsigned bytes) {
  check_alignment(*current, "a bulk prefetch", reinterpret_cast<u64>(source) | bytes, 16);
  // It reads no value, so it may cross a view's gaps.
  for (size_t i = 0; i < launch->buffer_count; ++i) {
    if (within(source, bytes, launch->buffers[i].lowest, launch->buffers[i].span_bytes)) return;
  }
  check_bounds(*current, source, bytes, false, "prefetches");
}

// ---- The sanitizers' hooks ----

extern "C" {

#define ACCESS_HOOKS(BYTES)                                                                       \
  void __asan_load##BYTES##_noabort(const void* address) { check_access(address, BYTES, false); } \
  void __asan_store##BYTES##_noabort(const void* address) { check_access(address, BYTES, true); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __asan_loadN_noabort(const void* address, size_t bytes) { check_access(address, bytes, false); }
void __asan_storeN_noabort(const void* address, size_t bytes) { check_access(address, bytes, true); }
void __asan_handle_no_return() {}

// Each report begins with its place in the source.
struct Report {
  const char* file;
  u32 line, column;
};
void __ubsan_handle_type_mismatch_v1(const Report* report, u64 address) {
  fault(*current, "makes a misaligned access to 0x%lx, at line %u", address, report->line);
}
void __ubsan_handle_out_of_bounds(const Report* report, i64 index) {
  fault(*current, "indexes an array out of bounds, with %d, at line %u", int(index), report->line);
}
void __ubsan_handle_divrem_overflow(const Report* report) {
  fault(*current, "divides by zero, at line %u", report->line);
}
#define OVERFLOW_HOOK(OPERATION)                                             \
  void __ubsan_handle_##OPERATION##_overflow(const Report* report) {         \
    fault(*current, "overflows a signed integer, at line %u", report->line); \
  }
OVERFLOW_HOOK(add)
OVERFLOW_HOOK(sub)
OVERFLOW_HOOK(mul)
OVERFLOW_HOOK(negate)
}
