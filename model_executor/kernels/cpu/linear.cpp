// The matmul over fp16 and fp32 weights.
#include "float_tiles.h"

namespace {

// Indexed by (rows - 1) * MAX_STREAMS + panels - 1.
template <class T, size_t... I> constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{
      &multiply<T, I / MAX_STREAMS + 1, std::min<int>(I % MAX_STREAMS + 1, streams_for(I / MAX_STREAMS + 1))>...};
}

template <class T> struct FloatProduct : FloatRows {
  static i64 streams(const Problem& p, i64 rows) { return std::min<i64>(streams_for(rows), p.tuning.streams); }
  static constexpr i64 bytes_per_input() { return WIDTH * sizeof(T); }

  static const T* at(const Problem& p, i64 visit, i64 k) {
    return static_cast<const T*>(p.weight) + (p.stored_panel(visit) * p.depth + k) * WIDTH;
  }

  static void widen(const Problem& p, i64 visit, i64 k, i64 depth, float* to) {
    for (const T *from = at(p, visit, k), *end = from + depth * WIDTH; from < end; from += WIDTH, to += WIDTH)
      load_pair(from, *reinterpret_cast<Floats*>(to), *reinterpret_cast<Floats*>(to + LANES));
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    if (block.rows >= p.tuning.widen_rows) return compute_widened<FloatProduct>(p, block, first_visit, visits);
    static constexpr auto kernels = tile_table<T>(std::make_index_sequence<TILE_ROWS * MAX_STREAMS>());
    const i64 step = ceil_div(bytes_per_input(), block.tiles);
    for_each_stretch(p, block, visits, streams(p, block.rows), [&](i64 k, i64 depth, i64 begin, i64 end, i64 next_visit, i64 next_k) {
      const T* panels[MAX_STREAMS];
      for (i64 visit = begin; visit < end; visit++) panels[visit - begin] = at(p, first_visit + visit, k);
      // The tiles share the fetching of the next weights, so that memory works while they compute.
      const char* later = reinterpret_cast<const char*>(at(p, first_visit + next_visit, next_k));
      for (i64 t = 0; t < block.tiles; t++, later += step * depth)
        kernels[(block.tile_rows(t) - 1) * MAX_STREAMS + end - begin - 1](
            {x_at(block, t, k), panels, depth, block.tile_sums(t, begin), k > 0, p.tuning.prefetch_bytes, later, step});
    });
  }
};

template <class Body> void with_float_dtype(i64 dtype, Body body) { dtype == FLOAT32 ? body(float{}) : body(Half{}); }

}  // namespace

extern "C" void packed_linear(MATMUL_PARAMETERS) {
  const Problem p = MATMUL_PROBLEM;
  with_float_dtype(dtype, [&](auto type) { multiply_all<FloatProduct<decltype(type)>>(p, threads); });
}

extern "C" void packed_rows(const void* weight, i64 dtype, const i64* features, float* out, i64 rows, i64 depth,
                            i64 threads) {
  with_float_dtype(dtype, [&](auto type) {
    for_each_row(rows, depth * WIDTH, threads, [&](i64 row) {
      const i64 column = features[row] % WIDTH;
      const auto* half = static_cast<const decltype(type)*>(weight) + (features[row] - column) * depth + column / LANES * LANES;
      for (i64 k = 0; k < depth; k++) out[row * depth + k] = load(half + k * WIDTH)[column % LANES];
    });
  });
}
