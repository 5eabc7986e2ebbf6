// CUDA's keywords and built-in variables, for the host compiler. This goes ahead of a kernel's text.

#define __device__
#define __global__
#define __grid_constant__ &  // the parameters stay where the host put them
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (emulated_thread_index())
#define blockIdx (emulated_block_index())
#define gridDim (emulated_grid_size())
