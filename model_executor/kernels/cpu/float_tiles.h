// The register tile that multiplies fp32 rows by fp16 or fp32 panels, or pairs of bf16 by pairs.
#pragma once

#include <array>
#include <utility>

#include "matmul.h"
#include "pairs.h"

namespace {

template <class T> INLINE void load_pair(const T* from, Floats& first, Floats& second) {
  first = load(from);
  second = load(from + LANES);
}
INLINE void load_pair(const Pair* from, Floats& first, Floats& second) {
  load_pair(reinterpret_cast<const float*>(from), first, second);
}

template <class T> struct Tile {
  const float* x;  // [K / LANES][rows][LANES], one stream for all rows
  const T* const* panels;
  i64 depth;
  float* sums;
  bool resume;  // the sums hold earlier slices of K
  i64 prefetch_bytes;
  const char* later;  // weights to fetch for the tiles that follow
  i64 later_step;
};

// AVX-512 can broadcast inside the multiply-add. That is a load more but an instruction less, and where another
// thread shares the core, instructions are what runs out. Half of the rows do it, which suits both cases.
template <class T> INLINE Floats add_product(Floats sum, const float* x, Floats weights, bool folded) {
  if constexpr (std::is_same_v<T, Pair>) return add_pairs(sum, (Words)weights, read<uint32_t>(x) + Words{});
#if VECTOR_LANES == 16 && defined(__AVX512F__)
  if (folded) {
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(*x));
    return sum;
  }
#endif
  return sum + splat(*x) * weights;
}

template <class T, int ROWS, int PANELS, bool CACHED>
INLINE void step(Floats (&sums)[ROWS][2 * PANELS], const T* (&weights)[PANELS], const float* x, i64 ahead) {
  UNROLL for (int p = 0; p < PANELS; p++) {
    Floats first, second;
    load_pair(weights[p], first, second);
#if VECTOR_LANES == 8 && defined(__AVX2__)
    asm("" : "+x"(first), "+x"(second));  // or GCC loads them again for each row
#endif
    // The tallest tiles are slow enough for the processor's own prefetching.
    UNROLL for (size_t line = 0; line < (ROWS <= 10 && !CACHED ? WIDTH * sizeof(T) : 0); line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(weights[p]) + ahead + line);
    weights[p] += WIDTH;
    UNROLL for (int r = 0; r < ROWS; r++) {
      const bool folded = PANELS == 1 && r % 4 < 2;
      sums[r][2 * p] = add_product<T>(sums[r][2 * p], x + r * LANES, first, folded);
      sums[r][2 * p + 1] = add_product<T>(sums[r][2 * p + 1], x + r * LANES, second, folded);
    }
  }
}

// CACHED weights are in the L1 cache.
template <class T, int ROWS, int PANELS, bool CACHED = false> void multiply(const Tile<T>& tile) {
  Floats sums[ROWS][2 * PANELS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2 * PANELS; c++)
      sums[r][c] = tile.resume ? load(tile.sums + r * SUMS_STRIDE + c * LANES) : Floats{};
  const T* weights[PANELS];
  UNROLL for (int p = 0; p < PANELS; p++) weights[p] = tile.panels[p];
  const i64 ahead = tile.prefetch_bytes;
  const float* x = tile.x;
  constexpr int STEPS = PANELS == 1 ? 4 : 1;
  const char* later = tile.later;
  const i64 later_step = tile.later_step * STEPS;
  for (i64 left = tile.depth; left > 0; left -= LANES, x += (ROWS - 1) * LANES) {
    const float *end = x + std::min<i64>(left, LANES) / STEPS * STEPS, *next_chunk = x + ROWS * LANES;
    _Pragma("GCC unroll 1") while (x != end) {
      if (PANELS == 1) {
        UNROLL for (int line = 0; line < 2; line++) __builtin_prefetch(later + 64 * line, 0, 2);
        later += later_step;
        UNROLL for (int i = 0; i < STEPS * ROWS; i += 16) __builtin_prefetch(next_chunk + i);
        next_chunk += STEPS * ROWS;
      }
      step<T, ROWS, PANELS, CACHED>(sums, weights, x++, ahead);
      if (PANELS == 1) {  // GCC will not unroll a loop here
        step<T, ROWS, PANELS, CACHED>(sums, weights, x++, ahead);
        step<T, ROWS, PANELS, CACHED>(sums, weights, x++, ahead);
        step<T, ROWS, PANELS, CACHED>(sums, weights, x++, ahead);
      }
    }
    if (STEPS > 1 && left < LANES)
      _Pragma("GCC unroll 1") for (left %= STEPS; left > 0; left--) step<T, ROWS, PANELS, CACHED>(sums, weights, x++, ahead);
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2 * PANELS; c++) store(tile.sums + r * SUMS_STRIDE + c * LANES, sums[r][c]);
}

constexpr int streams_for(int rows) { return std::clamp((REGISTERS - 4 - rows) / (2 * rows), 1, MAX_STREAMS); }

template <class T, size_t... I> constexpr auto cached_tiles(std::index_sequence<I...>) {
  return std::array{&multiply<T, I + 1, 1, true>...};
}

// The part of a Product that takes its rows in fp32. A tile's sums for one panel fit in registers.
struct FloatRows : EvenTiles<REGISTERS == 32 ? 12 : 6> {
  using Weight = float;
  static constexpr int INPUTS_PER_WORD = 1;

  // With zeros up to a whole block of a quantized weight.
  static i64 row_bytes(const Problem& p) { return round_up(p.depth, 32) * sizeof(float); }

  static void copy_row(const Problem& p, const void* row, char* tile, i64 r, i64 rows) {
    float* to = reinterpret_cast<float*>(tile) + r * LANES;
    for (i64 k = 0; k < round_up(p.depth, 32); k += LANES, to += rows * LANES)
      store(to, k < p.depth ? load(static_cast<const float*>(row) + k, p.depth - k) : Floats{});
  }

  static const float* x_at(const Block& block, i64 tile, i64 k) {
    return reinterpret_cast<const float*>(block.tile_x(tile)) + k * block.tile_rows(tile);
  }

  // Weights has at(p, visit, k), the address of a panel's input k, and widen(p, visit, k, depth, to).
  template <class Weights> static void compute_widened(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    static constexpr auto kernels = cached_tiles<float>(std::make_index_sequence<TILE_ROWS>());
    constexpr i64 DEPTH = 128;
    alignas(64) float wide[DEPTH * WIDTH];
    const float* panel = wide;
    const i64 step = ceil_div(Weights::bytes_per_input(), block.tiles);
    for_each_stretch(p, block, visits, 1, [&](i64 start, i64 slice, i64 visit, i64, i64 next_visit, i64 next_k) {
      const char* later = reinterpret_cast<const char*>(Weights::at(p, first_visit + next_visit, next_k));
      for (i64 k = start; k < start + slice; k += DEPTH) {
        const i64 depth = std::min(DEPTH, start + slice - k);
        Weights::widen(p, first_visit + visit, k, depth, wide);
        for (i64 t = 0; t < block.tiles; t++, later += step * depth)
          kernels[block.tile_rows(t) - 1]({x_at(block, t, k), &panel, depth, block.tile_sums(t, visit), k > 0, 0, later, step});
      }
    });
  }
};

}  // namespace
