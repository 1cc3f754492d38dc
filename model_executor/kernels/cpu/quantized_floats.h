// The matmul of fp32 rows and quantized weights.
#pragma once

#include "float_tiles.h"
#include "quantized_panels.h"

namespace {

// Each weight becomes the same fp32 value, whether a tile decodes it or it is widened first.
struct DecodedProduct : FloatRows {
  static constexpr int DECODING_ROWS = 4;

  static i64 streams(const Problem& p, i64 rows) { return std::min<i64>(rows == 1 ? 2 : 1, p.tuning.streams); }
  static constexpr i64 bytes_per_input() { return Walk::BLOCK_BYTES / BLOCK; }
  static const void* at(const Problem& p, i64 visit, i64 k) { return Walk::at(p, visit, k); }

  INLINE static Factors of_half(Factors f, int half) {
    if (HAS_HALVES) f.scale *= __builtin_convertvector(f.multipliers[half], Floats), f.lowest = f.scale * float(-LIFT);
    return f;
  }

  // Of the quad's input j.
  INLINE static Floats weight(Words quad, int j, const Factors& f) {
    if (LEVELS != E4M3) return add_fused(f.lowest, __builtin_convertvector((Ints)(quad >> 8 * j & 255), Floats), f.scale);
    return from_fp8((quad ^ 0x80 * EACH_BYTE) << (24 - 8 * j)) * f.scale;
  }

  template <int ROWS, int PANELS> static void tile(Walk walk, const float* x, i64 depth, float* out, bool resume) {
    Floats sums[ROWS][2 * PANELS];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2 * PANELS; c++) sums[r][c] = resume ? load(out + r * SUMS_STRIDE + c * LANES) : Floats{};
    for (i64 k = 0; k < depth; k += BLOCK, x += BLOCK * ROWS, walk.next_block()) {
      Walk::Here here[PANELS];
      UNROLL for (int panel = 0; panel < PANELS; panel++) here[panel] = walk.here(panel);
      _Pragma("GCC unroll 1") for (unsigned half = 0; half <= HAS_HALVES; half++) {
        Factors factors[2 * PANELS];
        UNROLL for (int c = 0; c < 2 * PANELS; c++) factors[c] = of_half(here[c / 2].factors(c % 2), half);
        _Pragma("GCC unroll 1") for (unsigned pair = 2 * half; pair < (HAS_HALVES ? 2 * half + 2 : 4); pair++)
          UNROLL for (unsigned second = 0; second < 2; second++) {
            const unsigned q = 2 * pair + second;
            const float* inputs = x + 4 * q / LANES * LANES * ROWS + 4 * q % LANES;
            UNROLL for (int c = 0; c < 2 * PANELS; c++) {
              const Words quad = here[c / 2].quad(c % 2, q);
              UNROLL for (int j = 0; j < 4; j++) {
                const Floats decoded = weight(quad, j, factors[c]);
                UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] = add_fused(sums[r][c], splat(inputs[r * LANES + j]), decoded);
              }
            }
          }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2 * PANELS; c++) store(out + r * SUMS_STRIDE + c * LANES, sums[r][c]);
  }

  static void widen(const Problem& p, i64 visit, i64 k, i64 depth, float* to) {
    for (Walk walk(p, visit, 1, k); depth > 0; depth -= BLOCK, to += BLOCK * WIDTH, walk.next_block()) {
      const Walk::Here here = walk.here(0);
      for (int c = 0; c < 2; c++) {
        const Factors whole = here.factors(c), halves[2] = {of_half(whole, 0), of_half(whole, 1)};
        UNROLL_DOTS for (int q = 0; q < QUADS; q++) {
          const Words quad = here.quad(c, q);
          UNROLL for (int j = 0; j < 4; j++) store(to + (4 * q + j) * WIDTH + c * LANES, weight(quad, j, halves[q / 4]));
        }
      }
    }
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    if (block.rows > DECODING_ROWS || block.tiles > 1) return compute_widened<DecodedProduct>(p, block, first_visit, visits);
    static constexpr std::array kernels{&tile<1, 2>, &tile<1, 1>, &tile<2, 1>, &tile<3, 1>, &tile<4, 1>};
    for_each_stretch(p, block, visits, streams(p, block.rows), [&](i64 k, i64 depth, i64 begin, i64 end, i64, i64) {
      kernels[end - begin == 2 ? 0 : block.rows](Walk(p, first_visit + begin, end - begin, k), x_at(block, 0, k), depth,
                                                 block.tile_sums(0, begin), k > 0);
    });
  }
};

}  // namespace
