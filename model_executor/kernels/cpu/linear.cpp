// The matmul over packed weights (see compilation/ops/packing.py).
//
// Every output is one chain of multiply-adds in the order of K, whatever the tile, the row count or the
// thread count. A row's result therefore does not depend on its batch.
#include <array>
#include <utility>

#include "vec.h"

namespace {

constexpr int WIDTH = 2 * LANES;                     // output features in a panel
constexpr int TILE_ROWS = REGISTERS == 32 ? 12 : 6;  // rows x panels whose sums fit in registers
constexpr int MAX_STREAMS = 4;                       // panels read side by side, to hide memory latency
constexpr int GROUP = 8;                             // panels whose sums are kept between slices of K
// A block of rows by a slice of K stays in the L2 cache while the weights stream past it.
constexpr int BLOCK_ROWS = 96, SLICE = 1024;
constexpr int SUMS_STRIDE = GROUP * WIDTH + 16;
constexpr int PREFETCH_BYTES = 1024;

template <class T> INLINE void load_pair(const T* from, Floats& first, Floats& second) {
  first = load(from);
  second = load(from + LANES);
}
INLINE void load_pair(const BFloat* from, Floats& first, Floats& second) {
  Words words = read<Words>(from);
  first = (Floats)(words << 16);
  second = (Floats)(words & 0xffff0000);
}

template <class T> struct Tile {
  const float* x;  // [K / LANES][rows][LANES], one stream for all rows
  const T* const* panels;
  i64 depth;
  float* sums;
  bool resume;        // the sums hold earlier slices of K
  const char* later;  // weights to fetch for the tiles that follow
  i64 later_step;
};

template <class T, int ROWS, int PANELS> void multiply(const Tile<T>& tile) {
  Floats sums[ROWS][2 * PANELS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2 * PANELS; c++)
      sums[r][c] = tile.resume ? load(tile.sums + r * SUMS_STRIDE + c * LANES) : Floats{};
  const T* weights[PANELS];
  UNROLL for (int p = 0; p < PANELS; p++) weights[p] = tile.panels[p];
  const char* later = tile.later;
  const i64 later_step = tile.later_step;
  const float* chunk = tile.x;
  for (i64 left = tile.depth; left > 0; left -= LANES, chunk += ROWS * LANES) {
    const float* end = chunk + std::min<i64>(left, LANES);
    const float* next_chunk = chunk + ROWS * LANES;
    _Pragma("GCC unroll 1") for (const float* x = chunk; x != end; x++) {
      if (PANELS == 1) {
        __builtin_prefetch(later, 0, 2);
        later += later_step;
        __builtin_prefetch(next_chunk);
        next_chunk += ROWS;
      }
      UNROLL for (int p = 0; p < PANELS; p++) {
        Floats first, second;
        load_pair(weights[p], first, second);
        UNROLL for (size_t line = 0; line < WIDTH * sizeof(T); line += 64)
          __builtin_prefetch(reinterpret_cast<const char*>(weights[p]) + PREFETCH_BYTES + line);
        weights[p] += WIDTH;
        UNROLL for (int r = 0; r < ROWS; r++) {
          Floats value = splat(x[r * LANES]);
          sums[r][2 * p] += value * first;
          sums[r][2 * p + 1] += value * second;
        }
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2 * PANELS; c++) store(tile.sums + r * SUMS_STRIDE + c * LANES, sums[r][c]);
}

constexpr int streams_for(int rows) { return std::clamp((REGISTERS - 4 - rows) / (2 * rows), 1, MAX_STREAMS); }

// Indexed by (rows - 1) * MAX_STREAMS + panels - 1.
template <class T, size_t... I> constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{
      &multiply<T, I / MAX_STREAMS + 1, std::min<int>(I % MAX_STREAMS + 1, streams_for(I / MAX_STREAMS + 1))>...};
}

// The start of share `index` when `total` is cut into `shares` nearly equal ones.
constexpr i64 cut(i64 total, i64 shares, i64 index) { return total * index / shares; }

struct Problem {
  const float* x;
  i64 x_stride;
  const void* weight;
  const float* bias;
  float* out;
  i64 rows, depth, parts, part_features, activation;

  bool gated() const { return activation != NO_ACTIVATION; }
  i64 part_panels() const { return ceil_div(part_features, WIDTH); }
  i64 slices(i64 block_rows) const { return ceil_div(block_rows * depth, BLOCK_ROWS * SLICE); }
  // Panels are visited in storage order, except that a gate panel is followed by its up panel.
  i64 stored_panel(i64 visit) const { return gated() ? visit % 2 * part_panels() + visit / 2 : visit; }
};

void interleave_rows(const Problem& p, i64 first_row, i64 rows, float* to) {
  for (i64 k = 0; k < p.depth; k += LANES)
    for (i64 r = 0; r < rows; r++, to += LANES) store(to, load(p.x + (first_row + r) * p.x_stride + k, p.depth - k));
}

void write_outputs(const Problem& p, const float* sums, i64 first_row, i64 rows, i64 first_visit, i64 visits) {
  const i64 out_stride = p.gated() ? p.part_features : p.parts * p.part_features;
  for (i64 visit = 0; visit < visits; visit += 1 + p.gated()) {
    const i64 panel = p.stored_panel(first_visit + visit);
    for (int half = 0; half < WIDTH; half += LANES) {
      const i64 feature = panel % p.part_panels() * WIDTH + half, left = p.part_features - feature;
      if (left <= 0) break;
      const i64 column = panel / p.part_panels() * p.part_features + feature;
      const Floats bias = p.bias ? load(p.bias + column, left) : Floats{};
      const Floats up_bias = p.bias && p.gated() ? load(p.bias + p.part_features + column, left) : Floats{};
      for (i64 r = 0; r < rows; r++) {
        const float* sum = sums + r * SUMS_STRIDE + visit * WIDTH + half;
        Floats value = load(sum) + bias;
        if (p.gated()) value = activate(value, p.activation) * (load(sum + WIDTH) + up_bias);
        store(p.out + (first_row + r) * out_stride + column, value, left);
      }
    }
  }
}

// One thread's work on a block of rows. It keeps its copy of them from one task to the next.
template <class T> class Block {
 public:
  explicit Block(const Problem& problem) : p(problem), padded_depth(round_up(p.depth, LANES)) {}

  void take_rows(i64 first, i64 end) {
    if (first == first_row) return;
    static thread_local Scratch scratch;
    first_row = first, rows = end - first, tiles = ceil_div(rows, TILE_ROWS);
    sums = scratch.get<float>(rows * (SUMS_STRIDE + padded_depth));
    x = sums + rows * SUMS_STRIDE;
    for (i64 t = 0; t < tiles; t++) {
      const i64 row = tile_starts[t];
      tile_starts[t + 1] = cut(rows, tiles, t + 1);
      interleave_rows(p, first_row + row, tile_starts[t + 1] - row, x + row * padded_depth);
    }
  }

  void compute(i64 first_visit, i64 visits) {
    static constexpr auto kernels = tile_table<T>(std::make_index_sequence<TILE_ROWS * MAX_STREAMS>());
    const i64 streams = tiles == 1 ? streams_for(rows) : 1, step = ceil_div(WIDTH * sizeof(T), tiles);
    const i64 slice = round_up(ceil_div(p.depth, p.slices(rows)), LANES);
    for (i64 k = 0; k < p.depth; k += slice) {
      const i64 depth = std::min(slice, p.depth - k);
      for (i64 begin = 0; begin < visits; begin += streams) {
        const i64 end = std::min(begin + streams, visits);
        const T* panels[MAX_STREAMS];
        for (i64 visit = begin; visit < end; visit++) panels[visit - begin] = weights_at(first_visit + visit, k);
        // The tiles share the fetching of the next weights, so that memory works while they compute.
        const T* next = end == visits && k + slice < p.depth ? weights_at(first_visit, k + slice)
                                                             : weights_at(first_visit + end, end < visits ? k : 0);
        for (i64 t = 0; t < tiles; t++) {
          const i64 row = tile_starts[t], tile_rows = tile_starts[t + 1] - row;
          kernels[(tile_rows - 1) * MAX_STREAMS + end - begin - 1](
              {x + row * padded_depth + k * tile_rows, panels, depth, sums + row * SUMS_STRIDE + begin * WIDTH, k > 0,
               reinterpret_cast<const char*>(next) + t * step * depth, step});
        }
      }
    }
    write_outputs(p, sums, first_row, rows, first_visit, visits);
  }

 private:
  const T* weights_at(i64 visit, i64 k) const {
    return static_cast<const T*>(p.weight) + (p.stored_panel(visit) * p.depth + k) * WIDTH;
  }

  const Problem& p;
  const i64 padded_depth;
  i64 first_row = -1, rows = 0, tiles = 0, tile_starts[BLOCK_ROWS / TILE_ROWS + 1] = {};
  float *sums = nullptr, *x = nullptr;
};

struct alignas(64) Share {
  i64 next, end;
};

template <class T> void multiply_all(const Problem& p, i64 threads) {
  // A task is one block of rows by one panel, or by one gate and up pair.
  const i64 task_visits = 1 + p.gated(), block_tasks = p.parts * p.part_panels() / task_visits;
  const i64 blocks = ceil_div(p.rows, BLOCK_ROWS), tasks = blocks * block_tasks, block_rows = ceil_div(p.rows, blocks);
  const i64 visits = p.slices(block_rows) > 1 ? GROUP : streams_for(block_rows);
  const i64 per_thread = ceil_div(tasks, threads);
  const i64 bite = ceil_div(per_thread, ceil_div(per_thread, std::max<i64>(1, visits / task_visits)));

  static thread_local Scratch scratch;
  Share* shares = scratch.get<Share>(threads);
  for (i64 i = 0; i < threads; i++) shares[i] = {cut(tasks, threads, i), cut(tasks, threads, i + 1)};
#pragma omp parallel num_threads(threads)
  {
    // Each thread streams through its own share, then helps the next few: cores seldom run equally fast.
    Block<T> block(p);
    const i64 helped = omp_get_num_threads() < threads ? threads : std::min<i64>(threads, 4);
    for (i64 i = 0; i < helped; i++) {
      Share& share = shares[(omp_get_thread_num() + i) % threads];
      for (i64 task; (task = __atomic_fetch_add(&share.next, bite, __ATOMIC_RELAXED)) < share.end;)
        for (const i64 end = std::min(task + bite, share.end); task < end;) {
          const i64 index = task / block_tasks, first = task % block_tasks;
          const i64 count = std::min(block_tasks - first, end - task);
          block.take_rows(cut(p.rows, blocks, index), cut(p.rows, blocks, index + 1));
          block.compute(first * task_visits, count * task_visits);
          task += count;
        }
    }
  }
}

template <class T> float widened(const T* panel_row, i64 column) {
  Floats halves[2];
  load_pair(panel_row, halves[0], halves[1]);
  return halves[column / LANES][column % LANES];
}

}  // namespace

extern "C" void packed_linear(const float* x, i64 x_stride, const void* weight, i64 dtype, const float* bias, float* out,
                              i64 rows, i64 depth, i64 parts, i64 part_features, i64 activation, i64 threads) {
  if (rows == 0) return;
  const Problem p{x, x_stride, weight, bias, out, rows, depth, parts, part_features, activation};
  with_dtype(dtype, [&](auto type) { multiply_all<decltype(type)>(p, threads); });
}

extern "C" void packed_rows(const void* weight, i64 dtype, const i64* features, float* out, i64 rows, i64 depth,
                            i64 threads) {
  with_dtype(dtype, [&](auto type) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (i64 row = 0; row < rows; row++) {
      const auto* panel = static_cast<const decltype(type)*>(weight) + features[row] / WIDTH * depth * WIDTH;
      for (i64 k = 0; k < depth; k++) out[row * depth + k] = widened(panel + k * WIDTH, features[row] % WIDTH);
    }
  });
}
