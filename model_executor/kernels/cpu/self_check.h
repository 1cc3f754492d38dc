// Compares a matmul with plain loops. It runs once, in a process of its own, when a library is built.
#pragma once

#include <cmath>

#include "matmul.h"
#if defined(AMX)
#include "amx.h"
#endif

namespace {
namespace self_check {

constexpr i64 FEATURES = 5 * WIDTH, DEPTH = 1184, MOST_ROWS = 101;

// From -7 to 7, which every format holds.
inline float small(i64 a, i64 b) { return (a * 131 + b * 71 + a * b % 29) % 15 - 7; }

// `p` has the weights that weight_at(feature, k) gives.
template <class Multiply, class Weight> bool agrees(Problem p, Multiply multiply, Weight weight_at) {
#if defined(AMX)
  if (!amx::permit()) return false;
#endif
  std::vector<float> x(MOST_ROWS * DEPTH), weights(FEATURES * DEPTH), out(MOST_ROWS * FEATURES);
  // With this as the largest in each block, rounding the rows changes nothing.
  const float largest = p.input == ROUND_INPUT ? 127 : 128;
  for (i64 i = 0; i < MOST_ROWS * DEPTH; i++) x[i] = i % 32 == i / DEPTH % 32 ? largest : small(i % DEPTH, i / DEPTH);
  for (i64 i = 0; i < FEATURES * DEPTH; i++) weights[i] = weight_at(i / DEPTH, i % DEPTH);
  p.x = x.data(), p.x_stride = DEPTH * sizeof(float), p.out = out.data();
  p.depth = DEPTH, p.parts = 1, p.part_features = FEATURES;
  p.tuning = {4, 1024, 48, 512, 1 << 30, 0, 0, 8};
  for (i64 rows : {1, 2, 3, 5, 12, 16, 17, 40, int(MOST_ROWS)}) {
    p.rows = rows;
    std::fill(out.begin(), out.end(), NAN);
    multiply(p, 1);
    for (i64 i = 0; i < rows * FEATURES; i++) {
      double sum = 0;
      for (i64 k = 0; k < DEPTH; k++) sum += x[i / FEATURES * DEPTH + k] * weights[i % FEATURES * DEPTH + k];
      if (!(std::abs(out[i] - sum) < 0.1)) return false;
    }
  }
  return true;
}

}  // namespace self_check
}  // namespace
