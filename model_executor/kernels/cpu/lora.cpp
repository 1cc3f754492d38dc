// Adds each row's adapter to a layer's output (see model_executor/lora/ops.py).
//
// Rows that share a slot are gathered into tiles, so an adapter is read once for several rows wherever they
// stand. Every sum is one chain of multiply-adds, so a row's result does not depend on its batch.
#include "team.h"

namespace {

constexpr int PANEL = 16, VECTORS = PANEL / LANES;
constexpr int TILE_ROWS = std::min(8, (REGISTERS - 4) / VECTORS);
constexpr int MAX_SOURCES = 3;
constexpr int TASK_PANELS = 64;
// Weights come from memory into L2, which keeps more requests in flight than L1.
constexpr int PREFETCH_BYTES = 4096, PREFETCH_ROW = 4 * PANEL;

struct Tile {
  i64 slot, count, rows[TILE_ROWS];
};

struct Problem {
  const float *base, *x;
  const void *down, *up;
  const int32_t* ranks;
  // `narrow` has the rows between the two matrices, as [tile][source][rank][row].
  float *out, *narrow;
  i64 base_stride, x_stride, depth, sources, blocks, widths[MAX_SOURCES];
  i64 features = 0, panels = 0;

  i64 rank(const Tile& tile, i64 source) const { return tile.slot < 0 ? 0 : ranks[tile.slot * sources + source]; }
  i64 max_rank() const { return blocks * PANEL; }
  float* narrow_rows(i64 tile, i64 source) const { return narrow + (tile * sources + source) * TILE_ROWS * max_rank(); }
};

// Calls body with a value of the weights' type, and the count as a constant.
template <int ROWS = TILE_ROWS, class Body> INLINE void specialised(i64 dtype, i64 count, Body body) {
  if constexpr (ROWS > 1)
    if (count < ROWS) return specialised<ROWS - 1>(dtype, count, body);
  if (dtype == FLOAT16) body(Half{}, std::integral_constant<int, ROWS>());
  else body(float{}, std::integral_constant<int, ROWS>());
}

template <int ROWS, class T, class Input>
INLINE void accumulate(Floats (&sums)[ROWS][VECTORS], const T* weights, i64 depth, Input input) {
  for (i64 k = 0; k < depth; k++, weights += PANEL) {
    __builtin_prefetch(weights + PREFETCH_BYTES / sizeof(T), 0, 2);
    Floats wide[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) wide[v] = load(weights + v * LANES);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const Floats value = splat(input(r, k));
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += value * wide[v];
    }
  }
}

template <class T, int ROWS> void shrink(const Problem& p, const Tile& tile, i64 source, i64 block, float* narrow) {
  const float* x[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) x[r] = p.x + tile.rows[r] * p.x_stride;
  const T* weights = static_cast<const T*>(p.down) + ((tile.slot * p.sources + source) * p.blocks + block) * p.depth * PANEL;
  Floats sums[ROWS][VECTORS] = {};
  accumulate(sums, weights, p.depth, [&](int r, i64 k) { return x[r][k]; });
  // Rank by rank, so that `expand` reads all rows through one pointer.
  float values[ROWS][PANEL];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(values[r] + v * LANES, sums[r][v]);
  for (int j = 0; j < PANEL; j++)
    UNROLL for (int r = 0; r < ROWS; r++) narrow[(block * PANEL + j) * ROWS + r] = values[r][j];
}

// Writes `width` features from `column` on, whose weights begin at `panel`.
template <class T, int ROWS>
void expand(const Problem& p, const Tile& tile, const float* narrow, i64 rank, i64 panel, i64 column, i64 width) {
  const float* base[ROWS];
  float* out[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    base[r] = p.base + tile.rows[r] * p.base_stride + column;
    out[r] = p.out + tile.rows[r] * p.features + column;
    if (rank == 0) std::memcpy(out[r], base[r], width * sizeof(float));
  }
  if (rank == 0) return;
  const i64 panel_size = p.max_rank() * PANEL;
  const T* weights = static_cast<const T*>(p.up) + (tile.slot * p.panels + panel) * panel_size;
  auto write = [&](i64 feature, i64 left) __attribute__((always_inline)) {
    Floats sums[ROWS][VECTORS] = {};
    accumulate(sums, weights, rank, [&](int r, i64 j) { return narrow[j * ROWS + r]; });
    UNROLL for (int r = 0; r < ROWS; r++) {
      __builtin_prefetch(base[r] + feature + PREFETCH_ROW);
      __builtin_prefetch(out[r] + feature + PREFETCH_ROW, 1);
      UNROLL for (int v = 0; v < VECTORS; v++)
        if (const i64 at = feature + v * LANES, lanes = left - v * LANES; lanes > 0)
          store(out[r] + at, load(base[r] + at, lanes) + sums[r][v], lanes);
    }
  };
  i64 feature = 0;
  for (; feature + PANEL <= width; feature += PANEL, weights += panel_size) write(feature, PANEL);
  if (feature < width) write(feature, width - feature);
}

// A slot's tiles are neighbours, so that a thread finds their weights in its cache.
void gather(const int32_t* slots, i64 rows, i64 num_slots, std::vector<Tile>& tiles) {
  tiles.clear();
  for (i64 slot = -1; slot < num_slots; slot++)
    for (i64 row = 0; row < rows; row++) {
      if (slots[row] != slot) continue;
      if (tiles.empty() || tiles.back().slot != slot || tiles.back().count == TILE_ROWS) tiles.push_back({slot, 0, {}});
      tiles.back().rows[tiles.back().count++] = row;
    }
}

}  // namespace

extern "C" void add_lora(const float* base, i64 base_stride, const float* x, i64 x_stride, const int32_t* slots,
                         const int32_t* ranks, const void* down, const void* up, float* out, i64 dtype, i64 rows,
                         i64 depth, i64 num_slots, i64 sources, i64 blocks, i64 width0, i64 width1, i64 width2,
                         i64 threads) {
  static thread_local std::vector<Tile> own_tiles;
  static thread_local Scratch scratch;
  gather(slots, rows, num_slots, own_tiles);
  const Tile* tiles = own_tiles.data();
  const i64 num_tiles = own_tiles.size();
  float* narrow = scratch.get<float>(num_tiles * sources * TILE_ROWS * blocks * PANEL);
  Problem p{base, x, down, up, ranks, out, narrow, base_stride, x_stride, depth, sources, blocks, {width0, width1, width2}};
  i64 tile_tasks = 0;
  for (i64 width : p.widths) {
    p.features += width, p.panels += ceil_div(width, PANEL);
    tile_tasks += ceil_div(width, TASK_PANELS * PANEL);
  }

  for_each_row(num_tiles * sources * blocks, depth * PANEL, threads, [&](i64 task) {
    const i64 index = task / (sources * blocks), source = task / blocks % sources, block = task % blocks;
    const Tile& tile = tiles[index];
    if (block * PANEL >= p.rank(tile, source)) return;
    specialised(dtype, tile.count, [&](auto type, auto count) {
      shrink<decltype(type), count()>(p, tile, source, block, p.narrow_rows(index, source));
    });
  });
  for_each_row(num_tiles * tile_tasks, p.features * PANEL / tile_tasks, threads, [&](i64 task) {
    const i64 index = task / tile_tasks;
    const Tile& tile = tiles[index];
    i64 source = 0, panel = 0, column = 0, first = task % tile_tasks * TASK_PANELS * PANEL;
    for (; first >= p.widths[source]; source++) {
      first -= round_up(p.widths[source], TASK_PANELS * PANEL);
      panel += ceil_div(p.widths[source], PANEL), column += p.widths[source];
    }
    const i64 width = std::min<i64>(TASK_PANELS * PANEL, p.widths[source] - first);
    specialised(dtype, tile.count, [&](auto type, auto count) {
      expand<decltype(type), count()>(p, tile, p.narrow_rows(index, source), p.rank(tile, source),
                                      panel + first / PANEL, column + first, width);
    });
  });
}
