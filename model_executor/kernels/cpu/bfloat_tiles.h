// The register tiles over bf16 weights, with rows in fp32 or rounded to bf16.
//
// A block's first tile unpacks the weights while it multiplies, which costs little as the two keep different
// parts of a core busy. It leaves them in the core's caches for the other tiles.
#pragma once

#include "bfloat_panels.h"
#include "float_tiles.h"

namespace {

// The part of a Product that takes its rows in bf16. A pair takes the place of a float in FloatRows.
//
// A row is first divided by its largest magnitude, which is thus kept exactly. Models have a few features far
// larger than the rest, so that takes away about a third of what the rounding does to their results.
struct PairRows : FloatRows {
  using Weight = Pair;
  static constexpr int INPUTS_PER_WORD = 2;

  // One more vector holds that magnitude.
  static i64 row_bytes(const Problem& p) { return stored_depth(p.depth) * sizeof(BFloat) + VECTOR_BYTES; }

  static void copy_row(const Problem& p, const void* row, char* tile, i64 r, i64 rows) {
    const float *from = static_cast<const float*>(row), largest = largest_magnitude(from, p.depth);
    const float factor = largest > 1e-30f ? 1 / largest : 0;
    BFloat* to = reinterpret_cast<BFloat*>(tile) + r * WIDTH;
    auto scaled = [&, depth = p.depth](i64 k) { return k < depth ? load(from + k, depth - k) * factor : Floats{}; };
    for (i64 k = 0, end = stored_depth(p.depth); k < end; k += WIDTH) store_rounded(to + k * rows, scaled(k), scaled(k + LANES));
    store(reinterpret_cast<float*>(to + stored_depth(p.depth) * rows), splat(largest));
  }

  static float scale_of(const Problem& p, const Block& block, i64 tile, i64 r) { return x_at(block, tile, stored_depth(p.depth))[r * LANES]; }

  static const float* x_at(const Block& block, i64 tile, i64 k) { return FloatRows::x_at(block, tile, k / 2); }
};

template <int BITS> Reader<BITS> reader_of(const Problem& p, i64 visit, i64 k) {
  return open_panel<BITS>(p.weight, p.scales, stored_depth(p.depth), p.stored_panel(visit), k / STEP_INPUTS);
}

// For prefetching, so it reads nothing. The header goes with the first inputs.
template <int BITS> const uint8_t* address_of(const Problem& p, i64 visit, i64 k) {
  return static_cast<const uint8_t*>(p.weight) + p.stored_panel(visit) * panel_bytes<BITS>(stored_depth(p.depth)) +
         k / STEP_INPUTS * Reader<BITS>::STEP_BYTES;
}

template <int BITS, class Rows> struct BFloatProduct : Rows {
  using Weight = typename Rows::Weight;
  static constexpr bool ROUNDS = Rows::INPUTS_PER_WORD == 2;
  static constexpr int STEP_WORDS = STEP_INPUTS / Rows::INPUTS_PER_WORD;
  // Each height of tile lengthens a first start, and 32 registers allow many. So there the later tiles have only three.
  static constexpr int ROW_GRAIN = REGISTERS == 32 ? 4 : 1, LEAST_FIRST_ROWS = REGISTERS == 32 ? 5 : 3;
  static constexpr int FETCHES = ceil_div(Reader<BITS>::STEP_BYTES, 2 * 64);
  // Starting a tile costs more than reading its weights from the L2 cache.
  static constexpr i64 KEPT_WORDS = 16384, CHUNK_INPUTS = KEPT_WORDS / WIDTH * Rows::INPUTS_PER_WORD;

  // Unpacking needs registers too.
  static constexpr int most_streams(int rows) { return std::clamp(REGISTERS / 4 / rows, 1, MAX_STREAMS); }
  static i64 streams(const Problem& p, i64 rows) {
    // With 16 registers, a fourth panel gains less than threads lose on coarser shares of a narrow matrix.
    const bool narrow = REGISTERS == 16 && !p.gated() && p.parts * p.part_panels() < 128;
    return std::min<i64>({most_streams(rows), p.tuning.streams, narrow ? 3 : MAX_STREAMS});
  }

  static const void* at(const Problem& p, i64 visit, i64 k) { return address_of<BITS>(p, visit, k); }

  static i64 next_tile(const Problem& p, i64 done, i64 rows) {
    const i64 even = Rows::next_tile(p, done, rows);
    if (even == rows) return even;
    if (done) return round_up(even, ROW_GRAIN);
    // With 16 registers, a full tile has none left for unpacking, so the first takes the rows that are left over.
    const i64 usual = REGISTERS == 16 ? rows % Rows::TILE_ROWS : even;
    // Fewer than 8 rows have too few sums to keep a core busy, which the first tile makes up for by unpacking.
    const i64 most = REGISTERS == 16 ? even : std::min(even, rows - 8);
    const i64 wanted = std::max<i64>(LEAST_FIRST_ROWS, std::min(p.tuning.first_rows ? p.tuning.first_rows : usual, most));
    const i64 first = wanted + (rows - wanted) % ROW_GRAIN;
    return first > Rows::TILE_ROWS ? first - ROW_GRAIN : first;
  }

  template <int ROWS, int PANELS, bool KEEPS>
  static void first_tile(const Problem& p, i64 visit, i64 k, i64 depth, const float* x, float* out, float* kept,
                         const char* later, i64 later_step) {
    Reader<BITS> readers[PANELS];
    UNROLL for (int i = 0; i < PANELS; i++) readers[i] = reader_of<BITS>(p, visit + i, k);
    Floats sums[ROWS][2 * PANELS];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2 * PANELS; c++) sums[r][c] = k ? load(out + r * SUMS_STRIDE + c * LANES) : Floats{};
    // Where registers are too few for all streams, those that are left keep as many bytes on their way.
    const i64 ahead = p.tuning.prefetch_bytes * (BITS == 12 && REGISTERS == 16 && PANELS > 1 ? MAX_STREAMS : PANELS) / PANELS;
    const i64 first = k / STEP_INPUTS, end = first + ceil_div(depth, STEP_INPUTS);
    constexpr bool IS_LONG = REGISTERS == 32 && most_streams(ROWS) == 1;
    for_each_step<IS_LONG>(readers, first, end, [&](i64 step, auto half) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < PANELS; i++) fetch_ahead(readers[i], step, ahead);
      UNROLL for (int i = 0; i < KEEPS * FETCHES; i++) __builtin_prefetch(later, 0, 2), later += later_step * STEP_WORDS / FETCHES;
      UNROLL for (int which = 0; which < 2; which++)
        UNROLL for (int i = 0; i < PANELS; i++) {
          const PairRow pairs = half(i, which);
          UNROLL for (int j = which * STEP_WORDS / 2; j < (which + 1) * STEP_WORDS / 2; j++) {
            Floats weights[2];
            UNROLL for (int c = 0; c < 2; c++)
              weights[c] = ROUNDS ? (Floats)pairs.halves[c] : j % 2 ? second_of(pairs.halves[c]) : first_of(pairs.halves[c]);
            if (KEEPS) store(kept, weights[0]), store(kept + LANES, weights[1]), kept += WIDTH;
            UNROLL for (int r = 0; r < ROWS; r++) add_in_order<Weight>(sums[r][2 * i], sums[r][2 * i + 1], x + r * LANES + j, weights);
          }
        }
      x += STEP_WORDS;
      if (reinterpret_cast<uintptr_t>(x) % VECTOR_BYTES == 0) x += (ROWS - 1) * LANES;
    });
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2 * PANELS; c++) store(out + r * SUMS_STRIDE + c * LANES, sums[r][c]);
  }

  // Indexed by (rows - 1) * MAX_STREAMS + panels - 1.
  template <size_t... I> static constexpr auto lone_tiles(std::index_sequence<I...>) {
    return std::array{&first_tile<I / MAX_STREAMS + 1, std::min<int>(I % MAX_STREAMS + 1, most_streams(I / MAX_STREAMS + 1)), false>...};
  }
  template <size_t... I> static constexpr auto keeping_tiles(std::index_sequence<I...>) {
    return std::array{&first_tile<std::max<int>(I + 1, LEAST_FIRST_ROWS), 1, true>...};
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    static constexpr auto lone = lone_tiles(std::make_index_sequence<Rows::TILE_ROWS * MAX_STREAMS>());
    static constexpr auto keeping = keeping_tiles(std::make_index_sequence<Rows::TILE_ROWS>());
    static constexpr auto others = cached_tiles<Weight, ROW_GRAIN>(std::make_index_sequence<Rows::TILE_ROWS / ROW_GRAIN>());
    alignas(64) float kept[KEPT_WORDS];
    const Weight* panel = reinterpret_cast<const Weight*>(kept);
    const bool alone = block.tiles == 1;
    // The tiles share the fetching of the next weights, so that memory works all the time.
    const i64 later_step = ceil_div(Reader<BITS>::STEP_BYTES / STEP_WORDS, block.tiles);
    for_each_stretch(p, block, visits, alone ? streams(p, block.rows) : 1, [&](i64 start, i64 slice, i64 begin, i64 end, i64 next_visit, i64 next_k) {
      if (alone)
        return lone[(block.rows - 1) * MAX_STREAMS + end - begin - 1](p, first_visit + begin, start, slice, Rows::x_at(block, 0, start),
                                                                      block.tile_sums(0, begin), nullptr, nullptr, 0);
      const char* later = reinterpret_cast<const char*>(address_of<BITS>(p, first_visit + next_visit, next_k));
      for (i64 k = start; k < start + slice; k += CHUNK_INPUTS) {
        const i64 depth = std::min(CHUNK_INPUTS, start + slice - k), words = ceil_div(depth, STEP_INPUTS) * STEP_WORDS;
        keeping[block.tile_rows(0) - 1](p, first_visit + begin, k, depth, Rows::x_at(block, 0, k), block.tile_sums(0, begin), kept,
                                        later, later_step);
        later += later_step * words;
        for (i64 t = 1; t < block.tiles; t++, later += later_step * words)
          others[block.tile_rows(t) / ROW_GRAIN - 1]({Rows::x_at(block, t, k), &panel, words, block.tile_sums(t, begin), k > 0, 0, later, later_step});
      }
    });
  }
};

}  // namespace
