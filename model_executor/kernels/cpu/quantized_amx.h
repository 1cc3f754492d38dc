// The matmul of int8 rows and quantized weights on AMX. Its sums are exact, so it equals the vector kernel.
#pragma once

#include "amx.h"
#include "quantized_integers.h"

namespace {

struct AmxIntegerProduct : IntegerProduct {
  static constexpr int TILE_ROWS = amx::ROWS, INPUTS = sizeof(Rounded::codes);

  // Tiles 0 to 3 hold the sums of two blocks, 4 the rows, and 6 and 7 the weights.
  static amx::Config tile_shapes() {
    amx::Config config;
    for (int tile = 0; tile < 4; tile++) config.set(tile, amx::ROWS, 64);
    config.set(4, amx::ROWS, INPUTS), config.set(6, INPUTS / 4, 64), config.set(7, INPUTS / 4, 64);
    return config;
  }
  using Setup = amx::InUse<tile_shapes>;

  static i64 streams(const Problem&, i64) { return 1; }
  static i64 next_tile(const Problem&, i64 done, i64 rows) { return std::min<i64>(TILE_ROWS, rows - done); }

  template <int FIRST> INLINE static void multiply(const Rounded* x, Ints (&totals)[2][amx::ROWS]) {
    amx::load<4>(x, sizeof(Rounded));
    amx::zero<FIRST>(), amx::add_int8<FIRST, 4, 6>(), amx::zero<FIRST + 1>(), amx::add_int8<FIRST + 1, 4, 7>();
    amx::store<FIRST>(totals[0], 64), amx::store<FIRST + 1>(totals[1], 64);
  }

  INLINE static void load_weights(const Walk::Here& here) {
    Words unpacked[INPUTS / 4][2];
    UNROLL for (int index = 0; index < INPUTS / 4; index++)
      // Takes the lift off each byte, without a borrow from the next.
      UNROLL for (int c = 0; c < 2; c++) unpacked[index][c] = (here.quad(c, index) + (128 - LIFT) * EACH_BYTE) ^ 0x80 * EACH_BYTE;
    amx::load<6>(unpacked[0], 128), amx::load<7>(unpacked[0] + 1, 128);
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    clear_sums(block, visits);
    for_each_stretch(p, block, visits, 1, [&](i64 start, i64 depth, i64 visit, i64, i64, i64) {
      Walk walk(p, first_visit + visit, 1, start);
      for (i64 k = start; k < start + depth; k += INPUTS, walk.next_block()) {
        const Walk::Here here = walk.here(0);
        load_weights(here);
        const Finish finishes[2] = {Finish(here.factors(0)), Finish(here.factors(1))};
        auto x_of = [&](i64 t) { return x_at(block, t, k); };
        // A tile's sums are scaled while the next tile's are computed.
        Ints totals[2][2][amx::ROWS];
        for (i64 t = -1; t < block.tiles; t++) {
          if (t + 1 < block.tiles) t % 2 ? multiply<0>(x_of(t + 1), totals[0]) : multiply<2>(x_of(t + 1), totals[1]);
          for (i64 r = 0; t >= 0 && r < block.tile_rows(t); r++)
            UNROLL for (int c = 0; c < 2; c++)
              finishes[c].add(block.tile_sums(t, visit) + r * SUMS_STRIDE + c * LANES, totals[t % 2][c][r], x_of(t)[r]);
        }
      }
    });
  }
};

}  // namespace
