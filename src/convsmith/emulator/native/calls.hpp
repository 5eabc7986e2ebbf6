// What an emulated kernel calls in the emulator's runtime. Kernels include this, so it needs no standard header.
#pragma once

struct EmulatedIndex {
  unsigned x, y, z;
};

// The formats of tensor cores' factors and accumulators.
enum class EmulatedType { f16, bf16, e4m3, tf32, i8, u8, f32, i32 };
struct EmulatedTypes {
  EmulatedType a, b, sum;
};

extern "C" {
// scheduler.cpp
EmulatedIndex emulated_thread_index();
EmulatedIndex emulated_block_index();
EmulatedIndex emulated_grid_size();

// memory.cpp
char* emulated_shared_memory();
unsigned emulated_shared_address(const void* pointer);
void emulated_load_from_rank(void* destination, unsigned address, int rank);
void emulated_fence_async_proxy();
void emulated_grid_dependency_wait();
void emulated_prefetch(const void* source, unsigned bytes);

// barriers.cpp
void emulated_sync_warp();
int emulated_shuffle(int value, int lane);
bool emulated_elect_one();
void emulated_barrier(int id, int threads, bool wait);
void emulated_sync_block();
void emulated_cluster_arrive(bool release);
void emulated_cluster_wait();
void emulated_mbarrier_init(unsigned barrier, int arrivals);
void emulated_mbarrier_arrive(unsigned barrier, int expected_bytes);
void emulated_mbarrier_wait(unsigned barrier, unsigned parity);

// copies.cpp
void emulated_cp_async(unsigned destination, const void* source, int bytes, bool inside);
void emulated_cp_async_commit();
void emulated_cp_async_wait(int pending);
void emulated_tma_load(unsigned destination, const void* map, unsigned barrier, int rank, const int* at,
                       const int* im2col_offsets);
void emulated_tma_store(unsigned source, const void* map, int rank, const int* at);
void emulated_tma_store_commit();
void emulated_tma_store_wait(int pending);

// numbers.cpp
float emulated_upcast(unsigned bits, EmulatedType type);
unsigned short emulated_downcast(float value, EmulatedType type);
unsigned emulated_to_tf32(unsigned bits);

// matrices.cpp
void emulated_ldmatrix(unsigned* registers, unsigned row, bool transposed);
void emulated_stmatrix_transposed(unsigned row, const unsigned* registers);
void emulated_mma(void* d, const unsigned* a, const unsigned* b, int bytes, EmulatedTypes types);
void emulated_wgmma(void* d, int n, const unsigned* a_registers, unsigned long long a, unsigned long long b,
                    bool accumulate, EmulatedTypes types, bool a_transposed, bool b_transposed);
void emulated_wgmma_fence();
void emulated_wgmma_commit();
void emulated_wgmma_wait(int pending);
}
