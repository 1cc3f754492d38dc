// The matmul of int8 rows and quantized weights. A block's products are summed exactly as integers, and the
// blocks are then added in order.
#pragma once

#include <array>
#include <utility>

#include "quantized_panels.h"

namespace {

constexpr int ROUNDED_BYTES = BLOCK + sizeof(float);

// Rounds `left` inputs, or a block of them if there are more.
INLINE void round_block(const float* x, i64 left, void* to) {
  if (left < BLOCK) std::memset(to, 0, BLOCK);
  int8_t* codes = static_cast<int8_t*>(to);
  const float scale = left >= BLOCK ? round_to_int8(x, BLOCK, codes) : round_to_int8(x, left, codes);
  std::memcpy(codes + BLOCK, &scale, sizeof scale);
}

constexpr bool WHOLE_BYTES = LIFT == 128;

struct IntegerProduct : EvenTiles<REGISTERS == 32 ? 8 : WHOLE_BYTES ? 4 : 6> {
  // 16-bit sums hold 32 inputs of 5-bit levels, or 16 of 6-bit ones.
  static constexpr int HALVES = 1 + HAS_HALVES, HALF_QUADS = QUADS / HALVES;
  static constexpr int OPERAND_LIFT = WHOLE_BYTES && dot::SIGNED_BYTES ? 0 : LIFT;
  static_assert(HAS_HALVES ? LIFT <= 32 : LIFT != 32);
  // Up to here, a tile unpacks the weights as it multiplies. More rows share them in the L1 cache.
  static constexpr int UNPACKING_ROWS = 4, UNPACKED_BLOCKS = 128 / LANES;

  struct Rounded {
    int8_t codes[BLOCK];
    float scale;
    // Where each half's sum begins, which takes the levels' lift out again.
    int32_t starts[2];
    // Of what the codes stand for.
    float sum;
  };

  // What a block's integer sums are multiplied by, and what each input is besides.
  struct Finish {
    Floats scale, offset;
    Ints multipliers[2];

    Finish() = default;
    INLINE explicit Finish(const Factors& f) : scale(f.scale) {
      if (HAS_OFFSETS) offset = add_fused(f.lowest, f.scale, splat(LIFT));
      if (HAS_HALVES) multipliers[0] = dot::multiplier(f.multipliers[0]), multipliers[1] = dot::multiplier(f.multipliers[1]);
    }

    INLINE void add(float* to, Ints total, const Rounded& x) const {
      Floats sum = add_fused(load(to), __builtin_convertvector(total, Floats), scale * x.scale);
      if (HAS_OFFSETS) sum = add_fused(sum, offset, splat(x.sum));
      store(to, sum);
    }
  };

  // The weights of one block of one panel, as they are stored.
  struct Packed {
    Walk::Here here;

    INLINE Words operand(int c, int q) const { return here.quad(c, q) ^ (OPERAND_LIFT ? 0 : 0x80 * EACH_BYTE); }
    INLINE Finish finish(int c) const { return Finish(here.factors(c)); }
  };

  struct Unpacked {
    Words operands[QUADS][2];
    Finish finishes[2];

    INLINE Words operand(int c, int q) const { return operands[q][c]; }
    INLINE const Finish& finish(int c) const { return finishes[c]; }
  };

  static i64 streams(const Problem& p, i64 rows) { return std::min(std::max<i64>(MAX_STREAMS / rows, 1), p.tuning.streams); }
  static const void* at(const Problem& p, i64 visit, i64 k) { return Walk::at(p, visit, k); }
  static i64 row_bytes(const Problem& p) { return ceil_div(p.depth, BLOCK) * sizeof(Rounded); }

  // The sums of the low and of the high codes, in the sense of `dot`.
  template <int COUNT> INLINE static std::pair<int32_t, int32_t> sums_of(const int8_t* codes) {
    constexpr uint64_t EVEN = 0x00ff00ff00ff00ff;
    uint64_t pairs = 0;
    UNROLL for (int i = 0; i < COUNT; i += 8) {
      const uint64_t lifted = read<uint64_t>(codes + i) ^ 0x8080808080808080;
      pairs += (lifted & EVEN) + (lifted >> 8 & EVEN);
    }
    pairs += pairs >> 32;
    return {int32_t(pairs & 0xffff) - 64 * COUNT, int32_t(pairs >> 16 & 0xffff) - 64 * COUNT};
  }

  // A tile is [blocks][rows].
  static void copy_row(const Problem& p, const void* row, char* tile, i64 r, i64 rows) {
    Rounded* to = reinterpret_cast<Rounded*>(tile) + r;
    for (i64 k = 0; k < p.depth; k += BLOCK, to += rows) {
      if (p.input == ROUND_INPUT) round_block(static_cast<const float*>(row) + k, p.depth - k, to);
      else std::memcpy(to, static_cast<const char*>(row) + k / BLOCK * ROUNDED_BYTES, ROUNDED_BYTES);
      UNROLL for (int half = 0; half < HALVES; half++) {
        const auto [low, high] = sums_of<BLOCK / HALVES>(to->codes + 16 * half);
        to->starts[half] = dot::start(-OPERAND_LIFT * low, -OPERAND_LIFT * high);
        if (HAS_OFFSETS) to->sum = to->scale * (low + high);
      }
    }
  }

  static void clear_sums(const Block& block, i64 visits) {
    for (i64 r = 0; r < block.rows; r++)
      for (i64 c = 0; c < visits * WIDTH; c += LANES) store(block.sums + r * SUMS_STRIDE + c, Floats{});
  }

  template <int ROWS, class Weights> INLINE static void add_block(const Weights& weights, const Rounded* x, float* out) {
    Ints totals[ROWS][2];
    UNROLL for (int half = 0; half < HALVES; half++) {
      Ints sums[ROWS][2];
      UNROLL for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = (OPERAND_LIFT ? x[r].starts[half] : 0) + Ints{};
      UNROLL_DOTS for (int q = half * HALF_QUADS; q < (half + 1) * HALF_QUADS; q++) {
        const Words operands[2] = {weights.operand(0, q), weights.operand(1, q)};
        UNROLL for (int r = 0; r < ROWS; r++) {
          const Ints inputs = read<int32_t>(x[r].codes + 4 * q) + Ints{};
          UNROLL for (int c = 0; c < 2; c++)
            sums[r][c] = WHOLE_BYTES ? dot::add_bytes(sums[r][c], operands[c], inputs) : dot::add(sums[r][c], operands[c], inputs);
        }
      }
      UNROLL for (int c = 0; c < 2; c++) {
        const Finish& finish = weights.finish(c);
        const Ints multiplier = HAS_HALVES ? finish.multipliers[half] : dot::multiplier(1 + Ints{});
        UNROLL for (int r = 0; r < ROWS; r++) {
          totals[r][c] = (WHOLE_BYTES ? sums[r][c] : dot::total(sums[r][c], multiplier)) + (half ? totals[r][c] : Ints{});
          if (half == HALVES - 1) finish.add(out + r * SUMS_STRIDE + c * LANES, totals[r][c], x[r]);
        }
      }
    }
  }

  template <int ROWS> static void packed_tile(Walk walk, const Rounded* x, i64 depth, float* out) {
    for (i64 k = 0; k < depth; k += BLOCK, x += ROWS, walk.next_block())
      _Pragma("GCC unroll 1") for (i64 panel = 0; panel < walk.count; panel++) {
        const Rounded* inputs = x;
        asm volatile("" : "+r"(inputs));  // or GCC copies them to the stack for all the panels
        add_block<ROWS>(Packed{walk.here(panel)}, inputs, out + panel * WIDTH);
      }
  }

  template <int ROWS>
  static void unpacked_tile(const Unpacked* weights, i64 blocks, const Rounded* x, float* out, const char* later, i64 later_step) {
    for (const Unpacked* end = weights + blocks; weights != end; weights++, x += ROWS, later += later_step) {
      for (i64 line = 0; line < later_step; line += 64) __builtin_prefetch(later + line, 0, 2);
      asm volatile("" : "+r"(out));  // or GCC moves the sums to the stack and back
      add_block<ROWS>(*weights, x, out);
    }
  }

  template <size_t... I> static constexpr auto unpacked_tiles(std::index_sequence<I...>) { return std::array{&unpacked_tile<I + 1>...}; }

  static void unpack(Walk& walk, Walk& next, i64 blocks, Unpacked* to) {
    for (; blocks > 0; blocks--, to++, walk.next_block(), next.next_block()) {
      const Packed packed{walk.here(0)};
      next.fetch_scales(0, 0);
      UNROLL for (int c = 0; c < 2; c++) {
        UNROLL_DOTS for (int q = 0; q < QUADS; q++) to->operands[q][c] = packed.operand(c, q);
        to->finishes[c] = packed.finish(c);
      }
    }
  }

  static const Rounded* x_at(const Block& block, i64 tile, i64 k) {
    return reinterpret_cast<const Rounded*>(block.tile_x(tile)) + k / BLOCK * block.tile_rows(tile);
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    clear_sums(block, visits);
    if (block.rows > UNPACKING_ROWS) return compute_unpacked(p, block, first_visit, visits);
    static constexpr std::array kernels{&packed_tile<1>, &packed_tile<2>, &packed_tile<3>, &packed_tile<4>};
    for_each_stretch(p, block, visits, streams(p, block.rows), [&](i64 k, i64 depth, i64 begin, i64 end, i64, i64) {
      kernels[block.rows - 1](Walk(p, first_visit + begin, end - begin, k), x_at(block, 0, k), depth, block.tile_sums(0, begin));
    });
  }

  static void compute_unpacked(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    static constexpr auto kernels = unpacked_tiles(std::make_index_sequence<TILE_ROWS>());
    Unpacked unpacked[UNPACKED_BLOCKS];
    const i64 step = ceil_div(Walk::BLOCK_BYTES, block.tiles);
    for_each_stretch(p, block, visits, 1, [&](i64 start, i64 slice, i64 visit, i64, i64 next_visit, i64 next_k) {
      Walk walk(p, first_visit + visit, 1, start), next(p, first_visit + next_visit, 1, next_k);
      const char* later = Walk::at(p, first_visit + next_visit, next_k);
      for (i64 k = start; k < start + slice; k += UNPACKED_BLOCKS * BLOCK) {
        const i64 blocks = std::min<i64>(UNPACKED_BLOCKS, ceil_div(start + slice - k, BLOCK));
        unpack(walk, next, blocks, unpacked);
        for (i64 t = 0; t < block.tiles; t++, later += step * blocks)
          kernels[block.tile_rows(t) - 1](unpacked, blocks, x_at(block, t, k), block.tile_sums(t, visit), later, step);
      }
    });
  }
};

}  // namespace
