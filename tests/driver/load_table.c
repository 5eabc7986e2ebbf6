/* Reads an engine file's program table by docs/engine-format.md alone, with no library, and prints its launches. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const unsigned char* at;

static long long word(void) {
  int64_t value;
  memcpy(&value, at, 8);
  at += 8;
  return value;
}

static void skip(long long words) { at += 8 * words; }

/* Prints the bytes, if asked to, and returns their count. */
static long long bytes(int printed) {
  const long long size = word();
  if (printed) printf("%.*s", (int)size, (const char*)at);
  skip((size + 7) / 8);
  return size;
}

static void launch(const unsigned char* file, const long long* blob_offsets, const long long* values) {
  printf("%.4s ", (const char*)file + blob_offsets[word()]);
  bytes(1);
  for (int i = 0; i < 4; ++i) printf(" %lld", values[word()]); /* the grid and shared memory */
  for (int i = 0; i < 5; ++i) printf(" %lld", word());         /* threads, cluster and PDL */
  printf(" %lld", bytes(0));
  skip(3 * word()); /* patches */
  for (long long pointers = word(); pointers--;) {
    skip(1);
    printf(" %lld", word());
    printf("+%lld", values[word()]);
  }
  for (long long maps = word(); maps--;) {
    skip(5);
    const long long rank = word();
    printf(" map:%lld", values[word()]);
    skip(2 * rank - 2);
    skip(word());
    if (word()) skip(3 * (rank - 2));
  }
  puts("");
}

int main(int count, char** arguments) {
  FILE* stream = fopen(arguments[count - 1], "rb");
  fseek(stream, 0, SEEK_END);
  const long size = ftell(stream);
  unsigned char* file = (unsigned char*)malloc(size);
  rewind(stream);
  if (fread(file, size, 1, stream) != 1 || memcmp(file + size - 24, "CSMITHPT", 8)) return 1;
  at = file + size - 16;
  at = file + word() + 8;
  if (word() != 1) return 1;
  printf("sm_%lld\n", word());

  const long long blobs = word();
  long long *offsets = (long long*)calloc(blobs, 8), *sizes = (long long*)calloc(blobs, 8);
  for (long long i = 0; i < blobs; ++i) bytes(0), offsets[i] = word(), sizes[i] = word();
  for (long long programs = word(); programs--;) {
    skip(1);
    if (word()) return 1; /* open sizes */
    const long long value_count = word();
    long long* values = (long long*)calloc(value_count, 8);
    for (long long i = 0; i < value_count; ++i) skip(1), values[i] = word(), skip(1);
    for (long long tensors = word(); tensors--;) bytes(0), bytes(0), skip(2), skip(2 * word());
    printf("arena %lld\n", values[word()]);
    for (long long constants = word(); constants--;) {
      const long long blob = word();
      long long total = 0;
      for (long long i = 0; i < sizes[blob]; ++i) total += file[offsets[blob] + i];
      printf("constant %lld\n", total);
    }
    for (long long launches = word(); launches--;) launch(file, offsets, values);
  }
  return 0;
}
