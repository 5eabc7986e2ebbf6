// Classifies a picture with a saved engine of an ImageNet model, from C, with no Python and no CUDA runtime:
//
//   convsmith build resnet50.onnx --in-shapes 1x3x224x224 --dtype float16 -o resnet50.engine
//   convsmith runtime -o runtime
//   cc -c -Iruntime -I/usr/local/cuda/include examples/classify.c
//   c++ -O2 -std=c++17 classify.o runtime/convsmith_runtime.cpp -lcuda -ldl -o classify
//   magick cat.jpg -resize 224x224^ -gravity center -extent 224x224 -depth 8 cat.rgb
//   ./classify resnet50.engine cat.rgb
//
// The picture is rows of red, green and blue bytes, at the engine's size. Only this program needs cuda.h, for its own
// memory and stream.

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "convsmith_runtime.h"

static void require(int holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "error: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(convsmith_status status) { require(status == CONVSMITH_OK, convsmith_last_error()); }

static void check_cuda(CUresult status) {
  const char* name = "unknown CUDA error";
  if (status != CUDA_SUCCESS) cuGetErrorName(status, &name);
  require(status == CUDA_SUCCESS, name);
}

// Normalises the picture, and lays it out with the strides that the engine takes.
static void read_picture(const char* path, const convsmith_tensor* input, float* values) {
  static const float MEAN[] = {0.485f, 0.456f, 0.406f}, DEVIATION[] = {0.229f, 0.224f, 0.225f};
  FILE* file = fopen(path, "rb");
  require(file != NULL, "the picture cannot be opened");
  for (int64_t y = 0; y < input->sizes[2]; ++y) {
    for (int64_t x = 0; x < input->sizes[3]; ++x) {
      for (int c = 0; c < 3; ++c) {
        const int64_t at = c * input->strides[1] + y * input->strides[2] + x * input->strides[3];
        values[at] = ((float)fgetc(file) / 255 - MEAN[c]) / DEVIATION[c];
      }
    }
  }
  require(!feof(file) && fgetc(file) == EOF, "the picture is not of the size that the engine takes");
  fclose(file);
}

int main(int argc, char** argv) {
  require(argc == 3, "usage: classify ENGINE PICTURE.rgb");
  convsmith_engine* engine;
  convsmith_context* context;
  convsmith_tensor input, output;
  check(convsmith_load(argv[1], 0, &engine));
  check(convsmith_create_context(engine, &context));
  check(convsmith_get_input(context, 0, &input));
  check(convsmith_get_output(context, 0, &output));
  require(convsmith_input_count(engine) == 1 && convsmith_output_count(engine) == 1 && input.rank == 4 &&
              input.sizes[0] == 1 && input.sizes[1] == 3 && !strcmp(input.type, "float32") &&
              !strcmp(output.type, "float32"),
          "the engine must take one 1x3xHxW picture and give one row of scores, both in float32");

  float *picture = malloc(input.size_bytes), *scores = malloc(output.size_bytes);
  require(picture && scores, "out of memory");
  read_picture(argv[2], &input, picture);

  CUdevice device;
  CUcontext primary;
  CUstream stream;
  CUdeviceptr x, y;
  check_cuda(cuDeviceGet(&device, 0));
  check_cuda(cuDevicePrimaryCtxRetain(&primary, device));
  check_cuda(cuCtxPushCurrent(primary));
  check_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  check_cuda(cuMemAlloc(&x, input.size_bytes));
  check_cuda(cuMemAlloc(&y, output.size_bytes));

  check_cuda(cuMemcpyHtoDAsync(x, picture, input.size_bytes, stream));
  check(convsmith_run(context, (const void*[]){(void*)x}, (void*[]){(void*)y}, stream));
  check_cuda(cuMemcpyDtoHAsync(scores, y, output.size_bytes, stream));
  check_cuda(cuStreamSynchronize(stream));

  int best = 0;
  for (int i = 1; i < output.size_bytes / output.element_bytes; ++i) {
    if (scores[i] > scores[best]) best = i;
  }
  printf("class %d, with the score %.9g\n", best, scores[best]);

  check_cuda(cuMemFree(x));
  check_cuda(cuMemFree(y));
  check_cuda(cuStreamDestroy(stream));
  check_cuda(cuCtxPopCurrent(&primary));
  check_cuda(cuDevicePrimaryCtxRelease(device));
  convsmith_destroy_context(context);
  convsmith_destroy_engine(engine);
  free(picture);
  free(scores);
  return EXIT_SUCCESS;
}
