// The fastest that this processor reads memory and multiplies, with nothing else to do.

#include "../../model_executor/kernels/cpu/int8_dot.h"
#include "../../model_executor/kernels/cpu/pairs.h"
#if defined(AMX)
#include "../../model_executor/kernels/cpu/amx.h"
#endif

#if defined(__x86_64__)
#define VECTOR_REGISTER "v"
#else
#define VECTOR_REGISTER "w"
#endif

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

// Enough independent sums to fill the pipelines, and few enough to stay in registers. Returns their products.
template <class Sum, class Add> static int64_t repeat(int64_t steps, int products_in_a_lane, Add add) {
  constexpr int SUMS = REGISTERS * 3 / 4;
  const Sum value = opaque(Sum{});
  Sum sums[SUMS];
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = opaque(value);
  for (int64_t step = 0; step < steps; step++) _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = add(sums[i], value);
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) opaque(sums[i]);
  return steps * SUMS * LANES * products_in_a_lane;
}

static int64_t count_products(int64_t steps) {
#if defined(AMX)
  amx::Config config;
  for (int tile = 0; tile < 8; tile++) config.set(tile, amx::ROWS, 64);
  amx::configure(config);
  for (int64_t step = 0; step < steps / 8; step++)
    if (INPUT_BITS == 8) amx::add_int8<0, 4, 6>(), amx::add_int8<1, 4, 7>(), amx::add_int8<2, 5, 6>(), amx::add_int8<3, 5, 7>();
    else amx::add_bfloat<0, 4, 6>(), amx::add_bfloat<1, 4, 7>(), amx::add_bfloat<2, 5, 6>(), amx::add_bfloat<3, 5, 7>();
  amx::release();
  return steps / 8 * 4 * amx::ROWS * LANES * (512 / INPUT_BITS);
#else
  if (INPUT_BITS == 8) return repeat<Ints>(steps, 4, [](Ints sum, Ints x) {
    asm volatile("" : "+" VECTOR_REGISTER(x));  // or one product would serve all sums
    return dot::add(sum, (Words)x, x);
  });
  if (INPUT_BITS == 16) return repeat<Floats>(steps, 2, [](Floats sum, Floats x) { return add_pairs(sum, (Words)x, (Words)x); });
  return repeat<Floats>(steps, 1, [](Floats sum, Floats x) { return sum * x + x; });
#endif
}

// With the fastest instruction for inputs of INPUT_BITS. Returns the operations.
extern "C" int64_t multiply_and_add(int64_t steps, int threads) {
  int64_t products = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : products)
  for (int thread = 0; thread < threads; thread++) products += count_products(steps);
  return 2 * products;
}
