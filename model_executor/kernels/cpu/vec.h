// One vector type for AVX-512, AVX2, SSE and NEON, through the compiler's vector extensions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__F16C__)
#include "intrinsics.h"
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using i64 = int64_t;

constexpr int LANES = VECTOR_LANES;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Shorts __attribute__((vector_size(LANES * 2)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
struct Fp8 { uint8_t bits; };  // E4M3

// The codes that arguments.py has.
enum Dtype : i64 { FLOAT32, FLOAT16, BFLOAT16, INT8, SCALED_FLOAT16, FP8, DOUBLE_INT8 };
enum Activation : i64 { NO_ACTIVATION, SILU, GELU_TANH, GELU, RELU, RELU2 };

template <class Body> INLINE void with_dtype(i64 dtype, Body body) {
  if (dtype == FLOAT32) body(float{});
  else if (dtype == FLOAT16) body(Half{});
  else body(BFloat{});
}

template <class Body> INLINE void with_cache_dtype(i64 dtype, Body body) {
  if (dtype == INT8 || dtype == DOUBLE_INT8) body(int8_t{});
  else if (dtype == FP8) body(Fp8{});
  else with_dtype(dtype == SCALED_FLOAT16 ? FLOAT16 : dtype, body);
}

// In a scaled cache, a key is followed by its exponent and its value's, as if they were more features.
constexpr i64 exponent_features(i64 dtype) { return dtype == SCALED_FLOAT16 ? 2 : 0; }

// With DOUBLE_INT8, a key's codes are followed by as many more, for what rounding left, in steps this much finer.
constexpr float FINE_STEPS = 254;

// An 8-bit key or value is followed by the bytes of its scale, as if they were more features.
template <class T> constexpr i64 SCALE_BYTES = sizeof(T) == 1 ? sizeof(float) : 0;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class V> INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Asks for all of these at once, so that their waits for memory or for another core overlap.
template <class T> INLINE void fetch_all(const T* from, i64 count) {
  for (i64 line = 0; line < count * i64(sizeof(T)); line += 64) __builtin_prefetch(reinterpret_cast<const char*>(from) + line);
}

INLINE Floats splat(float x) { return x - Floats{}; }
// sum + a * b, rounded alike in every tile. For some processors, GCC would not fuse a lone chain of them.
INLINE Floats add_fused(Floats sum, Floats a, Floats b) {
#if VECTOR_LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif VECTOR_LANES == 8 && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#elif VECTOR_LANES == 4 && defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return sum + a * b;
#endif
}
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
// NaN passes through, so that a fault upstream stays visible.
INLINE Floats clamp(Floats x, float low, float high) { return x < low ? splat(low) : x > high ? splat(high) : x; }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Ints widen(const int8_t* from) {
#if VECTOR_LANES == 16 && defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif VECTOR_LANES == 8 && defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<i64>(from)));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}
INLINE Floats load(const int8_t* from) { return __builtin_convertvector(widen(from), Floats); }
INLINE Floats load(const BFloat* from) { return (Floats)(__builtin_convertvector(read<Shorts>(from), Words) << 16); }
INLINE Floats load(const Half* from) {
#if VECTOR_LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif VECTOR_LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  typedef __fp16 Halves __attribute__((vector_size(LANES * 2)));
  return __builtin_convertvector(read<Halves>(from), Floats);
#else
  Words bits = __builtin_convertvector(read<Shorts>(from), Words);
  Floats magnitude = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;  // moves the exponent's bias from 15 to 127
  Words finite_or_not = (Words)magnitude | ((Words)(magnitude >= 65536.f) & 0x7f800000);
  return (Floats)(finite_or_not | (bits & 0x8000) << 16);
#endif
}

// Of the top byte in each lane. It makes no subnormal fp32 on the way, since those are slow to multiply.
INLINE Floats from_fp8(Words top) {
  const Floats normal = (Floats)((top >> 4 & 0x07f00000) + (120 << 23)), subnormal = 2.f * normal - 0x1p-6f;
  return (Floats)((Words)(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
}
// Divided by 256, which is what the same bits mean in float16.
INLINE Floats load(const Fp8* from) {
#if VECTOR_LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7) & _mm256_set1_epi16(~0x4000));
#elif VECTOR_LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<i64>(from))), 7) & _mm_set1_epi16(~0x4000));
#else
  return from_fp8((Words)widen(reinterpret_cast<const int8_t*>(from)) << 24) * 0x1p-8f;
#endif
}

INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }
INLINE void store(BFloat* to, Floats v) {
  Words bits = (Words)v;
  Shorts nearest_even = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts);
  std::memcpy(to, &nearest_even, sizeof nearest_even);
}
INLINE void store(Half* to, Floats v) {
#if VECTOR_LANES == 16 && defined(__AVX512F__)
  __m256i narrow = _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif VECTOR_LANES == 8 && defined(__F16C__)
  __m128i narrow = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  typedef __fp16 Halves __attribute__((vector_size(LANES * 2)));
  Halves narrow = __builtin_convertvector(v, Halves);
#else
  Words bits = (Words)((Floats)((Words)v & 0x7fffffff) * 0x1p-112f);
  Words rounded = (bits + 0xfff + (bits >> 13 & 1)) >> 13 & 0x7fff;
  Shorts narrow = __builtin_convertvector(rounded | ((Words)v >> 16 & 0x8000), Shorts);
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

// The largest finite value of a type.
constexpr float largest(float) { return 0x1.fffffep127f; }
constexpr float largest(BFloat) { return 0x1.fep127f; }
constexpr float largest(Half) { return 65504.f; }

// Seldom called, and a copy at every use would take the compiler a while.
__attribute__((noinline, cold, unused)) static Floats load_part(const float* from, i64 count) {
  float lanes[LANES] = {};
  std::memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}
template <class T> __attribute__((noinline, cold)) static void store_part(T* to, Floats v, i64 count) {
  T lanes[LANES];
  store(lanes, v);
  std::memcpy(to, lanes, count * sizeof(T));
}

// `left` elements remain in the row; a load fills the lanes past them with zeros.
INLINE Floats load(const float* from, i64 left) { return left >= LANES ? load(from) : load_part(from, left); }
template <class T> INLINE void store(T* to, Floats v, i64 left) { left >= LANES ? store(to, v) : store_part(to, v, left); }

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

template <class Vector, class Combine> INLINE auto reduce(Vector v, Combine combine) {
  typedef std::decay_t<decltype(v[0])> Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  std::memcpy(parts, &v, sizeof v);
  UNROLL for (int i = 1; i < LANES / 4; i++) parts[0] = combine(parts[0], parts[i]);
  return combine(combine(parts[0][0], parts[0][1]), combine(parts[0][2], parts[0][3]));
}
INLINE float sum_of(Floats v) { return reduce(v, [](auto a, auto b) { return a + b; }); }
INLINE float max_of(Floats v) { return reduce(v, [](auto a, auto b) { return a > b ? a : b; }); }

// For x up to 88; within 2 ulp. exp(0) is exactly 1, and anything under -87 gives exactly 0.
// Each is one long chain of operations, so several side by side are faster than one after the other.
template <int N> INLINE void exp_each(Floats (&x)[N]) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats shifted[N], r[N], series[N];
  UNROLL for (int i = 0; i < N; i++) shifted[i] = x[i] * 1.44269504f + ROUNDER;
  UNROLL for (int i = 0; i < N; i++) {
    const Floats n = shifted[i] - ROUNDER;
    r[i] = (x[i] - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
    series[i] = splat(1.f / 5040);
  }
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    UNROLL for (int i = 0; i < N; i++) series[i] = series[i] * r[i] + term;
  UNROLL for (int i = 0; i < N; i++) x[i] = x[i] < -87.f ? Floats{} : series[i] * (Floats)(((Words)shifted[i] + 127) << 23);
}

INLINE Floats exp(Floats x) {
  Floats values[] = {x};
  exp_each(values);
  return values[0];
}

INLINE Floats negated_for_exp(Floats x) { return x < -87.f ? splat(87.f) : -x; }
INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(negated_for_exp(x))); }

INLINE Floats tanh(Floats x) {
  // Near zero the sigmoid form cancels its own digits.
  Floats square = x * x;
  Floats series = x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < 0.0625f ? series : 2.f * sigmoid(2.f * x) - 1.f;
}

// Several side by side are faster, as in exp_each.
template <int N> INLINE void activate_each(Floats (&x)[N], i64 activation) {
  auto positive = [](Floats value) { return value < 0.f ? Floats{} : value; };
  if (activation > GELU) {
    UNROLL for (int i = 0; i < N; i++) x[i] = activation == RELU ? positive(x[i]) : positive(x[i]) * positive(x[i]);
    return;
  }
  Floats powers[N];
  UNROLL for (int i = 0; i < N; i++) powers[i] = x[i];
  if (activation == GELU_TANH) UNROLL for (int i = 0; i < N; i++) powers[i] = 1.59576912f * (x[i] + 0.044715f * x[i] * x[i] * x[i]);
  if (activation == GELU) UNROLL for (int i = 0; i < N; i++) powers[i] = -0.5f * x[i] * x[i];
  else UNROLL for (int i = 0; i < N; i++) powers[i] = negated_for_exp(powers[i]);
  exp_each(powers);
  if (activation != GELU) {
    UNROLL for (int i = 0; i < N; i++) x[i] *= 1.f / (1.f + powers[i]);
    return;
  }
  // The share of the normal distribution above |x|, within 1e-7 (Abramowitz and Stegun, 26.2.17).
  Floats t[N], series[N] = {};
  UNROLL for (int i = 0; i < N; i++) t[i] = 1.f / (1.f + 0.2316419f * max(x[i], -x[i]));
  UNROLL for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    UNROLL for (int i = 0; i < N; i++) series[i] = (series[i] + term) * t[i];
  UNROLL for (int i = 0; i < N; i++) x[i] = positive(x[i]) - max(x[i], -x[i]) * (0.39894228f * series[i] * powers[i]);
}

INLINE Floats activate(Floats x, i64 activation) {
  Floats values[] = {x};
  activate_each(values, activation);
  return values[0];
}

// Grows to the largest request and is kept, so that a step allocates nothing.
class Scratch {
 public:
  template <class T> T* get(i64 count) {
    size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > memory_.size()) memory_.resize(lines);
    return reinterpret_cast<T*>(memory_.data());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::vector<Line> memory_;
};
