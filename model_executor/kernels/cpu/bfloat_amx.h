// The matmul of bf16 rows and weights on AMX. Any number of rows takes it, since it sums in an order of its own.
#pragma once

#include "amx.h"
#include "bfloat_tiles.h"

namespace {

template <int BITS> struct AmxProduct : PairRows {
  static constexpr int TILE_ROWS = 2 * amx::ROWS, CHUNK_INPUTS = 512;

  static amx::Config tile_shapes() {
    amx::Config config;
    for (int tile = 0; tile < 8; tile++) config.set(tile, amx::ROWS, 64);
    return config;
  }
  using Setup = amx::InUse<tile_shapes>;

  static i64 streams(const Problem&, i64) { return 1; }
  static const void* at(const Problem& p, i64 visit, i64 k) { return address_of<BITS>(p, visit, k); }
  // Only the last may be short, as the sums of the rows that it lacks are written too.
  static i64 next_tile(const Problem&, i64 done, i64 rows) { return std::min<i64>(TILE_ROWS, rows - done); }

  // Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
  template <bool TALL>
  static void tile(const float* x, i64 rows, const PairRow* weights, i64 depth, float* sums, bool resume, const uint8_t*& later,
                   i64 later_lines) {
    constexpr i64 STRIDE = SUMS_STRIDE * sizeof(float), LOWER = amx::ROWS * SUMS_STRIDE;
    if (resume) amx::load<0>(sums, STRIDE), amx::load<1>(sums + LANES, STRIDE);
    else amx::zero<0>(), amx::zero<1>();
    if (TALL && resume) amx::load<2>(sums + LOWER, STRIDE), amx::load<3>(sums + LOWER + LANES, STRIDE);
    else if (TALL) amx::zero<2>(), amx::zero<3>();
    for (i64 k = 0; k < depth; k += 32, x += rows * LANES, weights += 16) {
      for (i64 line = 0; line < later_lines; line++, later += 64) __builtin_prefetch(later, 0, 2);
      amx::load<4>(x, 64), amx::load<6>(weights->halves, sizeof(PairRow)), amx::add_bfloat<0, 4, 6>();
      amx::load<7>(weights->halves + 1, sizeof(PairRow)), amx::add_bfloat<1, 4, 7>();
      if (TALL) amx::load<5>(x + amx::ROWS * LANES, 64), amx::add_bfloat<2, 5, 6>(), amx::add_bfloat<3, 5, 7>();
    }
    amx::store<0>(sums, STRIDE), amx::store<1>(sums + LANES, STRIDE);
    if (TALL) amx::store<2>(sums + LOWER, STRIDE), amx::store<3>(sums + LOWER + LANES, STRIDE);
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    PairRow unpacked[BITS == 12 ? CHUNK_INPUTS / 2 : 1];
    const i64 later_lines = ceil_div(32 / STEP_INPUTS * Reader<BITS>::STEP_BYTES / 64, block.tiles);
    for_each_stretch(p, block, visits, 1, [&](i64 start, i64 slice, i64 visit, i64, i64 next_visit, i64 next_k) {
      const uint8_t* later = address_of<BITS>(p, first_visit + next_visit, next_k);
      for (i64 k = start, end = stored_depth(start + slice); k < end; k += CHUNK_INPUTS) {
        const i64 depth = std::min<i64>(CHUNK_INPUTS, end - k);
        const Reader<BITS> reader = reader_of<BITS>(p, first_visit + visit, k);
        if (BITS == 12) unpack(reader, k / STEP_INPUTS, (k + depth) / STEP_INPUTS, unpacked, p.tuning.prefetch_bytes);
        const PairRow* weights = BITS == 12 ? unpacked : reinterpret_cast<const PairRow*>(reader.steps) + k / 2;
        for (i64 t = 0; t < block.tiles; t++)
          (block.tile_rows(t) > amx::ROWS ? tile<true> : tile<false>)(x_at(block, t, k), block.tile_rows(t), weights, depth,
                                                                      block.tile_sums(t, visit), k > 0, later, later_lines);
      }
    });
  }
};

}  // namespace
