// Asynchronous copies: cp.async, and TMA in its tiled and im2col modes.
#include "machine.hpp"

namespace emulator {
namespace {

// The emulator's own form of a tensor map; device.py packs it. Axes go from the innermost out.
struct Map {
  u8* address;
  i64 sizes[5], strides_bytes[4];
  short box[5], lower[3], upper[3], steps[3];
  short rank, element_bytes, im2col, swizzle_bytes, rounds_to_tf32;
};

const Map& map_at(const void* address, int rank) {
  const u64 offset = static_cast<const u8*>(address) - launch->parameters;
  if (offset >= launch->parameter_bytes)
    fault(*current, "gives TMA a copy of a tensor map, not the kernel's parameter");
  check_alignment(*current, "a tensor map", offset, 64);
  const Map& map = *static_cast<const Map*>(address);
  if (map.rank != rank) fault(*current, "gives %d coordinates to a tensor map of rank %d", rank, map.rank);
  return map;
}

// Calls `visit(shared address, global address, bytes in bounds)` for each 16-byte piece of one innermost row.
template <class Visit>
void each_piece(const Map& map, u32 row_address, const i64 (&at)[5], Visit visit) {
  bool inside = true;
  i64 offset = 0;
  for (int axis = 1; axis < map.rank; ++axis) {
    inside &= at[axis] >= 0 && at[axis] < map.sizes[axis];
    offset += at[axis] * map.strides_bytes[axis - 1];
  }
  check_alignment(*current, "TMA's innermost axis", at[0] * map.element_bytes, 16);
  for (int byte = 0; byte < map.box[0] * map.element_bytes; byte += 16) {
    const i64 start = at[0] * map.element_bytes + byte;
    const i64 bytes = inside && start >= 0 ? std::clamp<i64>(map.sizes[0] * map.element_bytes - start, 0, 16) : 0;
    visit(swizzled(row_address + byte, map.swizzle_bytes), map.address + offset + start, u32(bytes));
  }
}

template <class Visit>
void walk_box(const Map& map, u32 shared, const int* corner, Visit visit) {
  if (map.im2col) fault(*current, "uses an im2col map in tiled mode");
  const int rows = map.box[1] * map.box[2] * map.box[3] * map.box[4];
  for (int row = 0; row < rows; ++row, shared += map.swizzle_bytes) {
    i64 at[5] = {corner[0]};
    for (int axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      at[axis] = i64(corner[axis]) + rest % map.box[axis];
    }
    each_piece(map, shared, at, visit);
  }
}

// The window's position runs along W, then H, then any D, then N, within the corners; the offsets pick the tap.
template <class Visit>
void walk_windows(const Map& map, u32 shared, const int* start, const int* offsets, Visit visit) {
  if (!map.im2col) fault(*current, "uses a tiled map in im2col mode");
  const int axes = map.rank - 2, largest_offset = axes == 2 ? 255 : 31;
  i64 position[4];
  std::copy_n(start + 1, axes + 1, position);
  const auto past_the_end = [&](int axis) { return position[axis] >= map.sizes[axis + 1] + map.upper[axis]; };
  for (int axis = 0; axis < axes; ++axis) {
    if (position[axis] < map.lower[axis] || past_the_end(axis))
      fault(*current, "starts an im2col load outside its corners");
    if (offsets[axis] > largest_offset)
      fault(*current, "gives an im2col load the offset %d; the limit is %d", offsets[axis], largest_offset);
  }
  for (int pixel = 0; pixel < map.box[1]; ++pixel, shared += map.swizzle_bytes) {
    i64 at[5] = {start[0]};
    for (int axis = 0; axis <= axes; ++axis) at[axis + 1] = position[axis] + (axis < axes ? offsets[axis] : 0);
    each_piece(map, shared, at, visit);
    int axis = 0;
    for (; axis < axes && (position[axis] += map.steps[axis], past_the_end(axis)); ++axis)
      position[axis] = map.lower[axis];
    if (axis == axes) ++position[axes];
  }
}

// Reads the source now; the rest of the parcel is zeros.
Parcel fetch(u32 destination, u32 bytes, const void* source, u32 source_bytes) {
  Parcel parcel{destination, bytes};
  if (source_bytes) {
    check_global(*current, source, source_bytes, false);
    std::memcpy(parcel.data, source, source_bytes);
  }
  begin_write(*current, parcel);
  return parcel;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

void emulated_cp_async(unsigned destination, const void* source, int bytes, bool inside) {
  check_alignment(*current, "cp.async", destination, bytes);
  check_alignment(*current, "cp.async", reinterpret_cast<u64>(source), bytes);
  current->copies.open.push_back(fetch(destination, bytes, source, inside ? bytes : 0));
}

void emulated_cp_async_commit() { current->copies.commit(); }

void emulated_cp_async_wait(int pending) {
  current->copies.wait(pending, [](const Parcel& parcel) {
    land(*current->block, parcel, *current, current->clock[current->id], Content::written);
  });
}

void emulated_tma_load(unsigned destination, const void* map, unsigned barrier_address, int rank, const int* at,
                       const int* offsets) {
  check_alignment(*current, "a TMA load", destination, 128);
  Transfer transfer{current, current->clock[current->id]};
  const auto load = [&](u32 shared, const u8* global, u32 bytes) {
    transfer.parcels.push_back(fetch(shared, 16, global, bytes));
    for (int i = 0; i < 16 * map_at(map, rank).rounds_to_tf32; i += 4) {
      u32& word = reinterpret_cast<u32&>(transfer.parcels.back().data[i]);
      word = emulated_to_tf32(word);
    }
  };
  if (offsets) walk_windows(map_at(map, rank), destination, at, offsets, load);
  else walk_box(map_at(map, rank), destination, at, load);

  Mbarrier& barrier = mbarrier_at(barrier_address);
  current->release(barrier.gathering);
  barrier.transfers.push_back(std::move(transfer));
  resume(barrier.waiting);
}

void emulated_tma_store(unsigned source, const void* map, int rank, const int* at) {
  check_alignment(*current, "a TMA store", source, 128);
  if (*std::min_element(at, at + rank) < 0) fault(*current, "gives a TMA store a negative coordinate");
  walk_box(map_at(map, rank), source, at, [](u32 shared, u8* global, u32 bytes) {
    if (!bytes) return;
    check_global(*current, global, bytes, true);
    Parcel parcel{shared, bytes, {}, global};
    std::memcpy(parcel.data, hold(*current, shared, bytes), bytes);
    current->stores.open.push_back(parcel);
  });
}

void emulated_tma_store_commit() { current->stores.commit(); }

void emulated_tma_store_wait(int pending) {
  current->stores.wait(pending, [](const Parcel& parcel) {
    std::memcpy(parcel.global, parcel.data, parcel.bytes);
    let_go(*current, parcel.address, parcel.bytes);
  });
}
