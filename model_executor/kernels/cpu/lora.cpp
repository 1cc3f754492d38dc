// Adds each row's adapter to a layer's output (see compilation/ops/lora.py), inside the matmul or after it.
//
// Rows that share a slot are gathered into tiles, so an adapter is read once for several rows wherever they
// stand. Every sum is one chain of multiply-adds, so a row's result does not depend on its batch.
#include "matmul.h"

// As matmul.py passes them.
#define ADAPTER_PARAMETERS                                                                                         \
  const int32_t *slots, const int32_t *ranks, const void *down, const void *up, i64 adapter_dtype, i64 num_slots, \
      i64 sources, i64 rank_panels, i64 width0, i64 width1, i64 width2
#define ADAPTER_WEIGHTS {slots, ranks, down, up, adapter_dtype, num_slots, sources, rank_panels, {width0, width1, width2}}

namespace {

constexpr int PANEL = 16, VECTORS = PANEL / LANES;
constexpr int TILE_ROWS = std::min(8, (REGISTERS - 4) / VECTORS);
constexpr int MAX_SOURCES = 3;
// Weights come from memory into L2, which keeps more requests in flight than L1.
constexpr int PREFETCH_BYTES = 2048;

struct Weights {
  const int32_t *slots, *ranks;
  const void *down, *up;
  i64 dtype, num_slots, sources, rank_panels, widths[MAX_SOURCES];
};

struct Tile {
  // `rows` count from `first`, the start of their block.
  i64 slot, first, count, rows[TILE_ROWS];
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
  _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++, weights += PANEL) {
    __builtin_prefetch(weights + PREFETCH_BYTES / sizeof(T), 0, 2);
    Floats wide[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) wide[v] = load(weights + v * LANES);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const Floats value = splat(input(r, k));
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = add_fused(sums[r][v], value, wide[v]);
    }
  }
}

// Writes a panel of `narrow` as [rank][row], so that `expand` reads all rows through one pointer.
template <class T, int ROWS> void shrink(const float* const* rows, const T* weights, i64 depth, float* narrow) {
  const float* x[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) x[r] = rows[r];
  Floats sums[ROWS][VECTORS] = {};
  accumulate(sums, weights, depth, [&](int r, i64 k) { return x[r][k]; });
  float values[ROWS][PANEL];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(values[r] + v * LANES, sums[r][v]);
  for (int j = 0; j < PANEL; j++)
    UNROLL for (int r = 0; r < ROWS; r++) narrow[j * ROWS + r] = values[r][j];
}

// Some features of one source, and where the first of them goes in the first row of a block.
struct Stretch {
  i64 begin, end;
  float* to;
  i64 stride;
};

template <class T, int ROWS>
void expand(const Tile& tile, const float* narrow, i64 rank, const T* weights, i64 panel_size, const Stretch& s) {
  for (i64 first = s.begin / PANEL * PANEL; first < s.end; first += PANEL) {
    Floats sums[ROWS][VECTORS] = {};
    accumulate(sums, weights + first / PANEL * panel_size, rank, [&](int r, i64 j) { return narrow[j * ROWS + r]; });
    if (first >= s.begin && first + PANEL <= s.end) {
      UNROLL for (int r = 0; r < ROWS; r++) {
        float* to = s.to + tile.rows[r] * s.stride + (first - s.begin);
        UNROLL for (int v = 0; v < VECTORS; v++) store(to + v * LANES, load(to + v * LANES) + sums[r][v]);
      }
      continue;
    }
    float values[ROWS][PANEL];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) store(values[r] + v * LANES, sums[r][v]);
    for (int r = 0; r < ROWS; r++)
      for (i64 j = std::max(first, s.begin); j < std::min(first + PANEL, s.end); j++)
        s.to[tile.rows[r] * s.stride + j - s.begin] += values[r][j - first];
  }
}

class Adapters final : public Addend {
 public:
  explicit Adapters(const Weights& weights) : w_(weights), max_rank_(w_.rank_panels * PANEL) {
    for (i64 width : w_.widths) panels_ += ceil_div(width, PANEL);
  }

  void prepare(const Problem& p, i64 blocks, i64 threads) override {
    gather(p, blocks);
    const i64 num_tiles = block_starts_[blocks], tile_tasks = w_.sources * w_.rank_panels;
    if (num_tiles == 0) return;
    static thread_local Scratch scratch;
    narrow_ = scratch.get<float>(num_tiles * w_.sources * max_rank_ * TILE_ROWS);
    const Shares shares(num_tiles * tile_tasks, threads, 1);
    parallel(threads, [&](i64 thread) {
      const float* rows[TILE_ROWS];
      i64 held = -1;
      shares.take(thread, [&](i64 task, i64) {
        const i64 index = task / tile_tasks, source = task % tile_tasks / w_.rank_panels, panel = task % w_.rank_panels;
        const Tile& tile = tiles_[index];
        if (panel * PANEL >= rank(tile, source)) return;
        if (index != held) take_inputs(p, tile, rows), held = index;
        specialised(w_.dtype, tile.count, [&](auto type, auto count) {
          using T = decltype(type);
          const T* weights = static_cast<const T*>(w_.down) + (tile.slot * tile_tasks + task % tile_tasks) * p.depth * PANEL;
          shrink<T, count()>(rows, weights, p.depth, narrow(index, source) + panel * PANEL * count());
        });
      });
    });
  }

  void add(i64 block, i64 column, i64 width, float* to, i64 stride) const override {
    for (i64 source = 0, start = 0, panel = 0; start < column + width; source++) {
      const i64 begin = std::max(column, start), end = std::min(column + width, start + w_.widths[source]);
      if (begin < end) add_source(block, source, panel, {begin - start, end - start, to + (begin - column), stride});
      start += w_.widths[source], panel += ceil_div(w_.widths[source], PANEL);
    }
  }

 private:
  i64 rank(const Tile& tile, i64 source) const { return w_.ranks[tile.slot * w_.sources + source]; }
  float* narrow(i64 tile, i64 source) const { return narrow_ + (tile * w_.sources + source) * max_rank_ * TILE_ROWS; }

  // Within a block a slot's tiles are neighbours, so that a thread finds their weights in its cache.
  void gather(const Problem& p, i64 blocks) {
    static thread_local Scratch tiles, starts;
    tiles_ = tiles.get<Tile>(p.rows), block_starts_ = starts.get<i64>(blocks + 1);
    i64 count = block_starts_[0] = 0;
    for (i64 block = 0; block < blocks; block_starts_[++block] = count) {
      const i64 first = cut(p.rows, blocks, block), end = cut(p.rows, blocks, block + 1);
      for (i64 slot = 0; slot < w_.num_slots; slot++) {
        Tile* open = nullptr;
        for (i64 row = first; row < end; row++) {
          if (w_.slots[p.row(row)] != slot) continue;
          if (!open || open->count == TILE_ROWS) *(open = tiles_ + count++) = {slot, first, 0, {}};
          open->rows[open->count++] = row - first;
        }
      }
    }
  }

  static void take_inputs(const Problem& p, const Tile& tile, const float** rows) {
    static thread_local Scratch scratch;
    const i64 stride = round_up(p.depth, 32) + 16;  // an odd number of lines, so that rows share no cache set
    for (i64 r = 0; r < tile.count; r++) {
      const char* row = static_cast<const char*>(p.x) + p.row(tile.first + tile.rows[r]) * p.x_stride;
      rows[r] = reinterpret_cast<const float*>(row);
      if (!p.has_norm()) continue;
      float* normalised = scratch.get<float>(TILE_ROWS * stride) + r * stride;
      apply_norm(p, rows[r], normalised);
      rows[r] = normalised;
    }
  }

  void add_source(i64 block, i64 source, i64 first_panel, const Stretch& stretch) const {
    const i64 panel_size = max_rank_ * PANEL;
    for (i64 index = block_starts_[block]; index < block_starts_[block + 1]; index++) {
      const Tile& tile = tiles_[index];
      if (rank(tile, source) == 0) continue;
      specialised(w_.dtype, tile.count, [&](auto type, auto count) {
        using T = decltype(type);
        const T* weights = static_cast<const T*>(w_.up) + (tile.slot * panels_ + first_panel) * panel_size;
        expand<T, count()>(tile, narrow(index, source), rank(tile, source), weights, panel_size, stretch);
      });
    }
  }

  const Weights w_;
  const i64 max_rank_;
  i64 panels_ = 0;
  Tile* tiles_ = nullptr;
  i64* block_starts_ = nullptr;
  // The rows between the two matrices, as [tile][source][rank][row].
  float* narrow_ = nullptr;
};

}  // namespace

extern "C" void adapted_linear(void (*matmul)(MATMUL_PARAMETERS), ADAPTER_PARAMETERS, MATMUL_PARAMETERS) {
  Adapters adapters(ADAPTER_WEIGHTS);
  matmul(x, x_stride, input, weight, dtype, scales, bits, group, centered, norm, norm_bias, input_scales, bias, residual,
         residual_stride, needed, &adapters, out, rows, depth, parts, part_features, activation, TUNING_ARGUMENTS, threads, eps);
}

extern "C" void add_lora(ADAPTER_PARAMETERS, const float* base, i64 base_stride, const float* x, i64 x_stride, float* out,
                         i64 rows, i64 depth, i64 threads) {
  constexpr i64 BLOCK_ROWS = 32, TASK_FEATURES = 512;
  const i64 features = width0 + width1 + width2, blocks = ceil_div(rows, BLOCK_ROWS), block_tasks = ceil_div(features, TASK_FEATURES);
  Problem p{x, x_stride * i64(sizeof(float))};
  p.rows = rows, p.depth = depth;
  Adapters adapters(ADAPTER_WEIGHTS);
  adapters.prepare(p, blocks, threads);
  for_each_row(blocks * block_tasks, std::min(rows, BLOCK_ROWS) * TASK_FEATURES, threads, [&](i64 task) {
    const i64 block = task / block_tasks, first = cut(rows, blocks, block), column = task % block_tasks * TASK_FEATURES;
    const i64 width = std::min(TASK_FEATURES, features - column);
    for (i64 row = first; row < cut(rows, blocks, block + 1); row++)
      std::copy_n(base + row * base_stride + column, width, out + row * features + column);
    adapters.add(block, column, width, out + first * features + column, features);
  });
}
