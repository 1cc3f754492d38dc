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

// Adds an input's products with a panel to a row's sums. Left to itself, GCC reorders these and keeps sums in memory.
template <class Weight> INLINE void add_in_order(Floats& first, Floats& second, const float* x, const Floats (&weights)[2]) {
#if defined(__FMA__) && (VECTOR_LANES == 8 || defined(__AVX512F__))
  if constexpr (!std::is_same_v<Weight, Pair>) {
    Floats left = first, right = second, input;
    asm volatile("vbroadcastss %3, %2\n vfmadd231ps %4, %2, %0\n vfmadd231ps %5, %2, %1"
                 : "+v"(left), "+v"(right), "=&v"(input)
                 : "m"(*x), "v"(weights[0]), "v"(weights[1]));
    first = left, second = right;
    return;
  }
#elif defined(__aarch64__) && defined(BFLOAT_DOTS)
  if constexpr (std::is_same_v<Weight, Pair>) {  // the form that picks a pair needs no broadcast
    Floats left = first, right = second, input;
    asm volatile("ldr %s2, %3\n bfdot %0.4s, %4.8h, %2.2h[0]\n bfdot %1.4s, %5.8h, %2.2h[0]"
                 : "+w"(left), "+w"(right), "=&w"(input)
                 : "m"(*x), "w"(weights[0]), "w"(weights[1]));
    first = left, second = right;
    return;
  }
#endif
  first = add_product<Weight>(first, x, weights[0], false), second = add_product<Weight>(second, x, weights[1], false);
}

template <class T, int ROWS, int PANELS, bool CACHED>
INLINE void step(Floats (&sums)[ROWS][2 * PANELS], const T* (&weights)[PANELS], const float* x, i64 ahead) {
  UNROLL for (int p = 0; p < PANELS; p++) {
    Floats both[2];
    load_pair(weights[p], both[0], both[1]);
#if VECTOR_LANES == 8 && defined(__AVX2__)
    asm("" : "+x"(both[0]), "+x"(both[1]));  // or GCC loads them again for each row
#endif
    // The tallest tiles are slow enough for the processor's own prefetching.
    UNROLL for (size_t line = 0; line < (ROWS <= 10 && !CACHED ? WIDTH * sizeof(T) : 0); line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(weights[p]) + ahead + line);
    weights[p] += WIDTH;
    UNROLL for (int r = 0; r < ROWS; r++)
      if ((REGISTERS == 16 && PANELS == 1) || std::is_same_v<T, Pair>) add_in_order<T>(sums[r][2 * p], sums[r][2 * p + 1], x + r * LANES, both);
      else UNROLL for (int c = 0; c < 2; c++)
        sums[r][2 * p + c] = add_product<T>(sums[r][2 * p + c], x + r * LANES, both[c], PANELS == 1 && r % 4 < 2);
  }
}

// CACHED weights are in the core's own caches.
template <class T, int ROWS, int PANELS, bool CACHED = false> void multiply(const Tile<T>& tile) {
  float* const out = tile.sums;
  Floats sums[ROWS][2 * PANELS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2 * PANELS; c++) sums[r][c] = tile.resume ? load(out + r * SUMS_STRIDE + c * LANES) : Floats{};
  const T* weights[PANELS];
  UNROLL for (int p = 0; p < PANELS; p++) weights[p] = tile.panels[p];
  constexpr int FETCH_STEPS = LANES == 16 ? 1 : 2;  // so that no line is skipped
  const i64 ahead = tile.prefetch_bytes, later_step = tile.later_step * FETCH_STEPS;
  const float* x = tile.x;
  const char* later = tile.later;
  // A full tile does 96 multiply-adds in a turn of the loop. With fewer, the counting gets in their way.
  constexpr int STEPS = PANELS > 1 ? 1 : REGISTERS == 16 ? LANES : 4;
  _Pragma("GCC unroll 1") for (const float* end = x + tile.depth / LANES * LANES * ROWS; x != end; x += ROWS * LANES)
    _Pragma("GCC unroll 1") for (int first = 0; first < LANES; first += STEPS)
      UNROLL for (int k = 0; k < STEPS; k++) {
        if (PANELS == 1 && k % FETCH_STEPS == 0) __builtin_prefetch(later, 0, 2), later += later_step;
        if (PANELS == 1 && 16 * k < STEPS * ROWS) __builtin_prefetch(x + (LANES + first) * ROWS + 16 * k);
        step<T, ROWS, PANELS, CACHED>(sums, weights, x + first + k, ahead);
      }
  _Pragma("GCC unroll 1") for (int k = 0; k < tile.depth % LANES; k++) step<T, ROWS, PANELS, CACHED>(sums, weights, x + k, ahead);
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2 * PANELS; c++) store(out + r * SUMS_STRIDE + c * LANES, sums[r][c]);
}

constexpr int streams_for(int rows) { return std::clamp((REGISTERS - 4 - rows) / (2 * rows), 1, MAX_STREAMS); }

template <class T, int ROW_GRAIN = 1, size_t... I> constexpr auto cached_tiles(std::index_sequence<I...>) {
  return std::array{&multiply<T, (I + 1) * ROW_GRAIN, 1, true>...};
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
