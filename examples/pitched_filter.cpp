// Filters the rows of a pitched image from C++, with kernels that convsmith wrote out:
//
//   convsmith source 1x1x1024x1111 1x1x1x5 --padding same --flip --arch sm_90 --standalone -o row_filter.cu
//   nvcc -gencode arch=compute_90a,code=sm_90a -I. row_filter.cu examples/pitched_filter.cpp -o pitched_filter
//   ./pitched_filter

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "row_filter.h"

namespace {

void check(const char* message) {
  if (!message) return;
  std::fprintf(stderr, "error: %s\n", message);
  std::exit(EXIT_FAILURE);
}

void check(cudaError_t status) { check(status == cudaSuccess ? nullptr : cudaGetErrorString(status)); }

void* upload(const std::vector<float>& values, cudaStream_t stream) {
  void* copy = nullptr;
  check(cudaMalloc(&copy, values.size() * sizeof(float)));
  check(cudaMemcpyAsync(copy, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice, stream));
  return copy;
}

}  // namespace

int main() {
  constexpr int64_t SIDE = 10, PITCH = 128;
  constexpr float GAP = -1;
  std::vector<float> image(SIDE * PITCH, 0), result(SIDE * PITCH, GAP);
  const float rows[2][SIDE] = {{0, 1, 4, 4, 4, 2}, {4, 4, 3, 1, 3}};
  for (int row = 0; row < 2; ++row) std::copy_n(rows[row], SIDE, &image[row * PITCH]);

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  void *x = upload(image, stream), *taps = upload({1, 1, 1, 1, 1}, stream), *y = upload(result, stream);
  const int64_t pitched[4] = {0, 0, PITCH, 1}, tap_strides[4] = {0, 0, 0, 1};
  check(row_filter(x, pitched, taps, tap_strides, y, pitched, 1, SIDE, SIDE, stream));
  check(cudaMemcpyAsync(result.data(), y, result.size() * sizeof(float), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));

  for (int row = 0; row < 2; ++row) {
    for (int column = 0; column < SIDE; ++column) {
      std::printf("%g%c", result[row * PITCH + column], column + 1 < SIDE ? ' ' : '\n');
    }
  }
  std::printf("%td elements between the rows are as they were.\n", std::count(result.begin(), result.end(), GAP));
  for (void* each : {x, taps, y}) check(cudaFree(each));
  check(cudaStreamDestroy(stream));
}
