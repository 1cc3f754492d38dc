// Puts bf16 weights into panels, and reads single features back.
#include "bfloat_panels.h"

namespace {

Pair* whole_panel(const void* weight, const void* spill, i64 bits, i64 depth, i64 panel, bool read_it) {
  static thread_local Scratch scratch;
  PairRow* rows = scratch.get<PairRow>(depth / 2);
  if (read_it && bits == 12) unpack(open_panel<12>(weight, spill, depth, panel), 0, depth / STEP_INPUTS, rows);
  if (read_it && bits == 16) unpack(open_panel<16>(weight, spill, depth, panel), 0, depth / STEP_INPUTS, rows);
  return reinterpret_cast<Pair*>(rows);
}

// Input k of a feature.
uint16_t& value_in(Pair* panel, i64 column, i64 k) { return reinterpret_cast<uint16_t*>(panel + k / 2 * WIDTH + column)[k % 2]; }

}  // namespace

// Writes `count` features of one part, from `first` on. The others keep their values.
extern "C" void pack_bfloat(const uint16_t* rows, i64 stride, uint8_t* weight, uint8_t* spill, i64 bits, i64 first, i64 count,
                            i64 part_features, i64 depth, i64 threads) {
  const i64 stored = stored_depth(depth), first_panel = first / WIDTH;
  for_each_row(ceil_div(first + count, WIDTH) - first_panel, stored * WIDTH, threads, [&](i64 index) {
    const i64 panel = first_panel + index, start = panel * WIDTH, used = std::min<i64>(WIDTH, part_features - start);
    const i64 begin = std::max<i64>(first - start, 0), end = std::min<i64>(first + count - start, WIDTH);
    Pair* pairs = whole_panel(weight, spill, bits, stored, panel, begin > 0 || end < used);
    // A few inputs at a time, so that their part of the panel stays in the cache.
    for (i64 chunk = 0; chunk < stored; chunk += 128) {
      const i64 stop = std::min(chunk + 128, stored);
      for (i64 column = begin; column < end; column++) {
        const uint16_t* row = rows + (start + column - first) * stride;
        i64 k = chunk;
        for (const i64 whole = std::min(stop, depth) - 1; k < whole; k += 2) pairs[k / 2 * WIDTH + column] = read<Pair>(row + k);
        for (; k < stop; k++) value_in(pairs, column, k) = k < depth ? row[k] : 0;
      }
      for (i64 k = chunk; used < WIDTH && k < stop; k += 2) std::fill_n(pairs + k / 2 * WIDTH + used, WIDTH - used, Pair{});
    }
    if (bits == 16) std::memcpy(weight + panel * panel_bytes<16>(stored), pairs, panel_bytes<16>(stored));
    else
      pack_in_12_bits(reinterpret_cast<PairRow*>(pairs), stored, weight + panel * panel_bytes<12>(stored),
                      spill + panel * stored * WIDTH / 2);
  });
}

extern "C" void bfloat_rows(const void* weight, const void* spill, i64 bits, const i64* features, float* out, i64 rows, i64 depth,
                            i64 threads) {
  for_each_row(rows, depth * WIDTH, threads, [&](i64 row) {
    Pair* pairs = whole_panel(weight, spill, bits, stored_depth(depth), features[row] / WIDTH, true);
    for (i64 k = 0; k < depth; k++) {
      const uint32_t wide = uint32_t(value_in(pairs, features[row] % WIDTH, k)) << 16;
      out[row * depth + k] = read<float>(&wide);
    }
  });
}
