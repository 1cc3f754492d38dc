// The fastest that this processor reads memory and multiplies, with nothing else to do.

#include <cstdint>

typedef float Floats __attribute__((vector_size(4 * VECTOR_LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * VECTOR_LANES)));

// Each thread reads its share as `streams` sequences side by side. Returns the bytes that were read.
extern "C" int64_t read_memory(const char* data, int64_t bytes, int threads, int streams, int ahead) {
  const int64_t length = bytes / threads / streams / 64 * 64;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; thread++) {
    Words seen = {};
    for (int64_t offset = 0; offset < length; offset += 64) {
      for (int stream = 0; stream < streams; stream++) {
        const char* line = data + (thread * streams + stream) * length + offset;
        if (ahead) __builtin_prefetch(line + ahead);
        seen ^= *reinterpret_cast<const Words*>(line);  // a part of a cache line brings in all of it
      }
    }
    [[maybe_unused]] volatile Words kept = seen;
  }
  return length * streams * threads;
}

// Enough independent sums to fill the pipelines, and few enough to stay in registers. Returns the operations.
extern "C" int64_t multiply_and_add(int64_t steps, int threads) {
  constexpr int kSums = VECTOR_LANES == 8 ? 12 : 24;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; thread++) {
    volatile Floats unknown = Floats{} + 0.5f;
    const Floats left = unknown, right = unknown;
    Floats sums[kSums];
#pragma GCC unroll 24
    for (int i = 0; i < kSums; i++) sums[i] = unknown;
    for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; i++) sums[i] = sums[i] * left + right;
    }
#pragma GCC unroll 24
    for (int i = 0; i < kSums; i++) unknown = sums[i];
  }
  return 2 * steps * kSums * VECTOR_LANES * threads;
}
