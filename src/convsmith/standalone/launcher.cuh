// The host's side of a standalone file: what its launcher uses to test a call, fill a kernel's parameters and launch.

using i64 = long long;

// Sizes and strides go batch, channel, row, column; a weight's go filter, channel, row, column.
struct Array {
  const void* data;
  i64 sizes[4], strides[4];
};

struct Call {
  Array x, weight, y, bias;
  cudaStream_t stream;

  i64 n() const { return x.sizes[0]; }
  i64 p() const { return y.sizes[2]; }
  i64 q() const { return y.sizes[3]; }
  i64 pixels() const { return n() * p() * q(); }
};

struct Axis {
  i64 extent, stride, before, after;

  i64 padded(i64 size) const { return before + size + after; }
  i64 outputs(i64 size) const { return size < 1 || padded(size) < extent ? 0 : (padded(size) - extent) / stride + 1; }
  bool exceeds_padding(i64 size) const { return size > before && size > after; }
};

// What a kernel needs of an array. Each stride is this one if it is fixed, or else a multiple of it.
struct Demand {
  i64 strides[4];
  bool fixed[4];
  unsigned alignment_bytes;

  bool met_by(const Array& array) const {
    for (int i = 0; i < 4; ++i) {
      if (array.sizes[i] > 1 && (fixed[i] ? array.strides[i] != strides[i] : array.strides[i] % strides[i]))
        return false;
    }
    return reinterpret_cast<uintptr_t>(array.data) % alignment_bytes == 0;
  }

  // An axis of length one may come with any stride.
  template <class View>
  void fill(View& view, const Array& array) const {
    i64* const fields[] = {&view.n, &view.c, &view.h, &view.w};
    for (int i = 0; i < 4; ++i) *fields[i] = array.sizes[i] > 1 ? array.strides[i] : fixed[i] ? strides[i] : 0;
  }
};

constexpr i64 MAX_COUNT = 1 << 30;

// Whether 32 bits hold the offsets of an array with so many rows and columns.
bool is_near(const Array& array, i64 rows, i64 columns) {
  const i64 sizes[] = {array.sizes[0], array.sizes[1], rows, columns};
  double reach = 0;
  for (int i = 0; i < 4; ++i) reach += (sizes[i] - 1.0) * std::abs(double(array.strides[i]));
  return reach < 2.0 * MAX_COUNT;
}

i64 tiles_of(i64 count, i64 side, i64 spacing = 1) {
  return count / (side * spacing) * spacing + std::min(count % (side * spacing), spacing);
}

// Granlund and Montgomery's round-up multiplier.
template <class Divisor>
void divide_by(Divisor& divisor, i64 value) {
  unsigned shift = 0;
  while ((1LL << shift) < value) ++shift;
  divisor = {value, unsigned((((1ULL << shift) - value) << 32) / value + 1), shift};
}

void put_address(void* params, int offset, const Array& array, i64 bytes_past) {
  const char* address = static_cast<const char*>(array.data) + bytes_past;
  std::memcpy(static_cast<char*>(params) + offset, &address, sizeof address);
}

const char* message_of(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

template <class Params>
struct Kernel {
  void (*function)(Params);
  unsigned threads, shared_bytes, cluster_y;
  bool dependent;  // It may start while the launch ahead still runs, and waits for that one itself.

  cudaError_t reserve_shared_memory() const {
    if (shared_bytes <= 48 * 1024) return cudaSuccess;
    return cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }

  // How many blocks the GPU holds at once. On an error it is 0, and the launch then reports that error.
  i64 slots() const {
    int device = 0, sms = 0, resident = 0;
    reserve_shared_memory();
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, function, threads, shared_bytes);
    return i64(sms) * resident;
  }

  const char* launch(const Params& params, i64 blocks, unsigned grid_y, cudaStream_t stream) const {
    if (blocks > MAX_COUNT) return "the call has over 2^30 tiles; take the batch in parts";
    if (const char* message = message_of(reserve_shared_memory())) return message;
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {dim3(unsigned(blocks), grid_y), dim3(threads), shared_bytes, stream, attributes, 0};
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (dependent && driver >= 12030) {  // An older driver cannot capture such a launch into a graph.
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_y > 1) {
      attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[config.numAttrs++].val.clusterDim = {1, cluster_y, 1};
    }
    return message_of(cudaLaunchKernelEx(&config, function, params));
  }
};
