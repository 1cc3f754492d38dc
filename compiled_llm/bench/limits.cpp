// The fastest that this processor reads memory and multiplies, with nothing else to do.

#include <cstdint>

typedef float Floats __attribute__((vector_size(4 * VECTOR_LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * VECTOR_LANES)));

// The compiler must take the value as read and changed here, so it cannot drop or merge the work around it.
template <class T> static inline T opaque(T value) {
  asm volatile("" : "+m"(value));
  return value;
}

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
    opaque(seen);
  }
  return length * streams * threads;
}

// Enough independent sums to fill the pipelines, and few enough to stay in registers. Returns the operations.
extern "C" int64_t multiply_and_add(int64_t steps, int threads) {
  constexpr int SUMS = VECTOR_LANES == 8 ? 12 : 24;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; thread++) {
    const Floats half = opaque(Floats{} + 0.5f);
    Floats sums[SUMS];
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = opaque(half);
    for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 24
      for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * half + half;
    }
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) opaque(sums[i]);
  }
  return 2 * steps * SUMS * VECTOR_LANES * threads;
}
