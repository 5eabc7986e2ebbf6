// The host's side of a standalone file: what its launcher uses to test a call, fill a kernel's parameters and launch.

using i64 = long long;

// Sizes and strides go batch, channel, row, column; a weight's go filter, channel, row, column.
struct Array {
  const void* data;
  i64 sizes[4], strides[4];

  // An axis of length one may come with any stride.
  i64 stride(int axis) const { return sizes[axis] > 1 ? strides[axis] : 0; }
  const char* at(i64 offset_bytes) const { return static_cast<const char*>(data) + offset_bytes; }
};

struct Call {
  Array x, weight, y, bias;
  cudaStream_t stream;

  i64 p() const { return y.sizes[2]; }
  i64 q() const { return y.sizes[3]; }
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
};

constexpr i64 MAX_COUNT = 1 << 30;

// Whether 32 bits hold the offsets of an array with so many rows and columns.
bool is_near(const Array& array, i64 rows, i64 columns) {
  const i64 sizes[] = {array.sizes[0], array.sizes[1], rows, columns};
  double reach = 0;
  for (int i = 0; i < 4; ++i) reach += (sizes[i] - 1.0) * std::abs(double(array.strides[i]));
  return reach < 2.0 * MAX_COUNT;
}

// These two are operations of the size expressions. Every divisor is positive.
i64 floor_div(i64 a, i64 b) { return a / b - (a % b < 0 ? 1 : 0); }

i64 bit_length(i64 value) {
  i64 length = 0;
  while (value >> length) ++length;
  return length;
}

// On an error it is 1, and the launch then reports that error.
i64 current_sms() {
  int device = 0, sms = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
  return sms;
}

template <class Field, class Value>
void put(void* params, int offset, Value value) {
  const Field field = static_cast<Field>(value);
  std::memcpy(static_cast<char*>(params) + offset, &field, sizeof field);
}

const char* message_of(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

template <class Params>
struct Kernel {
  void (*function)(Params);
  unsigned threads, shared_bytes, cluster_y;
  bool dependent;  // With PDL, it may start while the previous launch still runs, and waits for that one itself.

  cudaError_t reserve_shared_memory() const {
    if (shared_bytes <= 48 * 1024) return cudaSuccess;
    return cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }

  const char* launch(const Params& params, i64 blocks, unsigned grid_y, cudaStream_t stream) const {
    if (blocks > MAX_COUNT) return "the call has over 2^30 tiles; take the batch in parts";
    if (const char* message = message_of(reserve_shared_memory())) return message;
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {dim3(unsigned(blocks), grid_y), dim3(threads), shared_bytes, stream, attributes, 0};
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (dependent && driver >= FIRST_DRIVER_FOR_PDL) {  // An older driver cannot capture such a launch into a graph.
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
