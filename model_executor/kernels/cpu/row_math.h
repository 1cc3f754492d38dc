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
  return reduce((Floats)magnitudes, [](auto a, auto b) { return (a > b) | (a != a) ? a : b; });
}

// Writes `size` codes, and returns their scale.
INLINE float round_to_int8(const float* x, i64 size, int8_t* codes) {
  const float largest = largest_magnitude(x, size);
  const float factor = largest > 1e-30f ? 1 / largest * 127 : 0;
  for (i64 i = 0; i < size; i += LANES) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    // The clamp keeps the product from being fused with the sum, which would round otherwise than the reference.
    const Bytes rounded = __builtin_convertvector((Ints)(clamp(load(x + i, size - i) * factor, -127, 127) + ROUNDER), Bytes);
    if (size - i >= LANES) std::memcpy(codes + i, &rounded, LANES);
    else std::memcpy(codes + i, &rounded, size - i);
  }
  return largest / 127;
}

}  // namespace
