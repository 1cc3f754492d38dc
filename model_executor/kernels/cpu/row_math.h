// Work on one row that several kernels do, and must do alike.
#pragma once

#include <cmath>

#include "vec.h"

namespace {

// Not inlined, so that every caller rounds alike.
__attribute__((noinline, unused)) void normalise(const float* x, const float* weight, float* out, i64 size, float eps) {
  Floats squares = {};
  for (i64 i = 0; i < size; i += LANES) {
    const Floats value = load(x + i, size - i);
    squares += value * value;
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / size + eps);
  for (i64 i = 0; i < size; i += LANES)
    store(out + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
}

// LayerNorm. The weight and the bias may be null.
__attribute__((noinline, unused)) void standardise(const float* x, const float* weight, const float* bias, float* out,
                                                   i64 size, float eps) {
  Floats sums = {}, squares = {};
  for (i64 i = 0; i < size; i += LANES) sums += load(x + i, size - i);
  const float mean = sum_of(sums) / size;
  for (i64 i = 0; i < size; i += LANES) {
    const Floats value = lane_numbers() < int32_t(size - i) ? load(x + i, size - i) - mean : Floats{};
    squares += value * value;
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / size + eps);
  for (i64 i = 0, left = size; left > 0; i += LANES, left -= LANES) {
    const Floats value = (load(x + i, left) - mean) * scale;
    store(out + i, value * (weight ? load(weight + i, left) : splat(1)) + (bias ? load(bias + i, left) : Floats{}), left);
  }
}

INLINE float largest_magnitude(const float* x, i64 size) {
  // Compared as integers, NaN is the largest, and so reaches the result.
  Ints magnitudes = {};
  for (i64 i = 0; i < size; i += LANES) {
    const Ints bits = (Ints)load(x + i, size - i) & 0x7fffffff;
    magnitudes = bits > magnitudes ? bits : magnitudes;
  }
  const int32_t bits = reduce(magnitudes, [](auto a, auto b) { return a > b ? a : b; });
  return read<float>(&bits);
}

INLINE Bytes low_bytes(Ints x) {
#if VECTOR_LANES == 8 && defined(__AVX2__)  // GCC would move them one by one
  const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// Writes `size` codes, and returns their scale.
INLINE float round_to_int8(const float* x, i64 size, int8_t* codes) {
  const float largest = largest_magnitude(x, size);
  const float factor = largest > 1e-30f ? 1 / largest * 127 : 0;
  for (i64 i = 0; i < size; i += LANES) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    // The clamp keeps the product from being fused with the sum, which would round otherwise than the reference.
    const Bytes rounded = low_bytes((Ints)(clamp(load(x + i, size - i) * factor, -127, 127) + ROUNDER));
    if (size - i >= LANES) std::memcpy(codes + i, &rounded, LANES);
    else std::memcpy(codes + i, &rounded, size - i);
  }
  return largest / 127;
}

INLINE float round_to_fp8(const float* x, i64 size, Fp8* codes) {
  const float largest = largest_magnitude(x, size);
  const float factor = largest > 1e-30f ? 1 / largest * 448 : 0;
  for (i64 i = 0; i < size; i += LANES) {
    const Words bits = (Words)clamp(load(x + i, size - i) * factor, -448, 448), magnitude = bits & 0x7fffffff;
    const Words normal = (magnitude + 0x7ffff + (magnitude >> 20 & 1) - (120 << 23)) >> 20;
    const Words subnormal = (Words)((Floats)magnitude + 0x1p14f);  // whose last bit is worth 2^-9
    const Bytes rounded = low_bytes((Ints)((((Floats)magnitude < 0x1p-6f ? subnormal : normal) & 127) | (bits >> 24 & 128)));
    std::memcpy(codes + i, &rounded, std::min<i64>(LANES, size - i));
  }
  return largest / 448;
}

}  // namespace
