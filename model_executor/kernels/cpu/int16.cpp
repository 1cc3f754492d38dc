// The matmul over 16-bit integers, as compilation/ops/int16.py defines it.
#include <array>
#include <utility>

#include "int8_dot.h"
#include "self_check.h"

namespace {

constexpr i64 INPUTS = 128, WORDS = INPUTS / 2;
// A row's group: its words, and then its scale.
constexpr i64 ROW_WORDS = WORDS + 4;
// So many groups of a panel stay in the L1 cache for all tiles.
constexpr i64 KEPT_GROUPS = 64 / WIDTH;

// Adds both products of each lane's pairs.
INLINE Ints add_pairs(Ints sum, Ints weights, Ints x) {
#if defined(PLAIN) || !defined(VNNI)
  auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return sum + low(weights) * low(x) + (weights >> 16) * (x >> 16);
#elif VECTOR_LANES == 16
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
#else
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
  return sum;
#endif
}

// Adds a pair's products with a panel to a row's sums.
INLINE void add_products(Ints (&sums)[2], const int32_t* x, Ints first, Ints second) {
#if defined(X86) && !defined(VNNI) && !defined(PLAIN)
  // Left to itself, GCC reorders these and keeps sums in memory.
  Ints left = sums[0], right = sums[1], pair, product;
  asm volatile("vpbroadcastd %4, %2\n vpmaddwd %5, %2, %3\n vpmaddwd %6, %2, %2\n vpaddd %3, %0, %0\n vpaddd %2, %1, %1"
               : "+v"(left), "+v"(right), "=&v"(pair), "=&v"(product)
               : "m"(*x), "v"(first), "v"(second));
  sums[0] = left, sums[1] = right;
#else
  const Ints pair = read<int32_t>(x) + Ints{};
  sums[0] = add_pairs(sums[0], first, pair), sums[1] = add_pairs(sums[1], second, pair);
#endif
}

struct Tile {
  const int32_t *x, *weights;  // [groups][rows][ROW_WORDS] and [groups][WORDS][WIDTH]
  const float* scales;
  i64 groups;
  float* sums;
  bool resume;  // the sums hold earlier groups
  const char* later;  // weights to fetch for the tiles that follow
  i64 later_step;
};

constexpr int STEPS = 4;

alignas(64) constexpr float NO_SUMS[WIDTH] = {};

template <int ROWS> void multiply(const Tile& tile) {
  const int32_t *x = tile.x, *weights = tile.weights;
  const float *scales = tile.scales, *earlier = tile.resume ? tile.sums : NO_SUMS;
  float* out = tile.sums;
  const char* later = tile.later;
  i64 earlier_stride = tile.resume ? SUMS_STRIDE : 0;
  for (i64 left = tile.groups, later_step = tile.later_step; left; left--) {
    Ints sums[ROWS][2];
    UNROLL for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = Ints{};
    const int32_t* next_x = x + ROWS * ROW_WORDS;
    _Pragma("GCC unroll 1") for (const int32_t* end = x + WORDS; x != end; x += STEPS, weights += STEPS * WIDTH) {
      __builtin_prefetch(later, 0, 2), later += later_step;
      UNROLL for (int i = 0; i < STEPS * ROWS; i += 16) __builtin_prefetch(next_x + i);
      next_x += STEPS * ROWS + ROWS / 4;
      UNROLL for (int step = 0; step < STEPS; step++) {
        const Ints first = read<Ints>(weights + step * WIDTH), second = read<Ints>(weights + step * WIDTH + LANES);
        UNROLL for (int r = 0; r < ROWS; r++) add_products(sums[r], x + r * ROW_WORDS + step, first, second);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2; c++) {
        const Floats scale = load(scales + c * LANES) * read<float>(x + r * ROW_WORDS);
        const Floats before = load(earlier + r * earlier_stride + c * LANES);
        store(out + r * SUMS_STRIDE + c * LANES, add_fused(before, __builtin_convertvector(sums[r][c], Floats), scale));
      }
    x += ROWS * ROW_WORDS - WORDS, scales += WIDTH, earlier = out, earlier_stride = SUMS_STRIDE;
  }
}

template <size_t... I> constexpr auto tiles(std::index_sequence<I...>) { return std::array{&multiply<I + 1>...}; }

// `x` has a whole group.
INLINE void round_group(const float* x, int32_t* to) {
  constexpr float LONGEST = 46300, STRIDE = 128, MOST_STRIDES = 255, SMALLEST = 1e-15f;
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats squares[2] = {};
  UNROLL for (int i = 0; i < INPUTS / LANES; i++) squares[i % 2] = add_fused(squares[i % 2], load(x + i * LANES), load(x + i * LANES));
  const float largest = largest_magnitude(x, INPUTS), length = __builtin_sqrtf(sum_of(squares[0] + squares[1]));
  const float top = std::min(std::floor(largest / length * (LONGEST / STRIDE)), MOST_STRIDES) * STRIDE;
  const float factor = largest < SMALLEST ? 0 : top / largest, scale = largest < SMALLEST ? 0 : largest / top;
  UNROLL for (int i = 0; i < INPUTS; i += LANES) {
    const Shorts codes = __builtin_convertvector((Words)add_fused(splat(ROUNDER), load(x + i), splat(factor)), Shorts);
    std::memcpy(to + i / 2, &codes, sizeof codes);
  }
  std::memcpy(to + WORDS, &scale, sizeof scale);
}

struct Product : EvenTiles<REGISTERS == 32 ? 12 : 6> {
  static i64 groups(const Problem& p) { return ceil_div(p.depth, INPUTS); }
  static i64 row_bytes(const Problem& p) { return groups(p) * ROW_WORDS * sizeof(int32_t); }
  // A task takes several panels, so that what is written of a row fills whole lines.
  static i64 streams(const Problem&, i64) { return GROUP; }

  static const int32_t* at(const Problem& p, i64 visit, i64 k) {
    return static_cast<const int32_t*>(p.weight) + (p.stored_panel(visit) * groups(p) * WORDS + k / 2) * WIDTH;
  }

  static void copy_row(const Problem& p, const void* row, char* tile, i64 r, i64 rows) {
    const float* from = static_cast<const float*>(row);
    int32_t* to = reinterpret_cast<int32_t*>(tile) + r * ROW_WORDS;
    i64 left = p.depth;
    for (; left >= INPUTS; left -= INPUTS, from += INPUTS, to += rows * ROW_WORDS) round_group(from, to);
    if (!left) return;
    float padded[INPUTS] = {};
    std::copy_n(from, left, padded);
    round_group(padded, to);
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    static constexpr auto kernels = tiles(std::make_index_sequence<TILE_ROWS>());
    // The tiles share the fetching of the next weights, so that memory works while they compute.
    const i64 step = ceil_div(STEPS * WIDTH * sizeof(int32_t), block.tiles);
    for_each_stretch(p, block, visits, 1, [&](i64 start, i64 slice, i64 visit, i64, i64 next_visit, i64 next_k) {
      const float* scales = static_cast<const float*>(p.scales) + p.stored_panel(first_visit + visit) * groups(p) * WIDTH;
      for (i64 group = start / INPUTS, end = ceil_div(start + slice, INPUTS); group < end; group += KEPT_GROUPS) {
        const i64 count = std::min(KEPT_GROUPS, end - group);
        const int32_t* weights = at(p, first_visit + visit, group * INPUTS);
        const int32_t* next = group + count < end ? weights + count * WORDS * WIDTH : at(p, first_visit + next_visit, next_k);
        const char* later = reinterpret_cast<const char*>(next);
        for (i64 t = 0; t < block.tiles; t++, later += step * count * WORDS / STEPS) {
          const int32_t* x = reinterpret_cast<const int32_t*>(block.tile_x(t)) + group * block.tile_rows(t) * ROW_WORDS;
          kernels[block.tile_rows(t) - 1]({x, weights, scales + group * WIDTH, count, block.tile_sums(t, visit), group > 0, later, step});
        }
      }
    });
  }
};

}  // namespace

extern "C" void int16_linear(MATMUL_PARAMETERS) { multiply_all<Product>(MATMUL_PROBLEM, threads); }

extern "C" bool passes_self_check() {
  using namespace self_check;
  constexpr i64 GROUPS = ceil_div(DEPTH, INPUTS), STORED = GROUPS * INPUTS;
  // The check's rows are whole numbers, which a group's scale does not keep, so small weights hold the error down.
  constexpr float SCALE = 0x1p-6f;
  std::vector<int16_t> codes(FEATURES * STORED);
  for (i64 feature = 0; feature < FEATURES; feature++)
    for (i64 k = 0; k < DEPTH; k++)
      codes[(feature / WIDTH * STORED + k / 2 * 2) * WIDTH + feature % WIDTH * 2 + k % 2] = small(feature, k) * 512;
  const std::vector<float> scales(FEATURES * GROUPS, SCALE / 512);
  Problem p{};
  p.weight = codes.data(), p.scales = scales.data();
  return agrees(p, multiply_all<Product>, [](i64 feature, i64 k) { return small(feature, k) * SCALE; });
}
