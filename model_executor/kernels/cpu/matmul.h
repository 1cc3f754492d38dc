// What all matmuls over packed weights share (see compilation/ops/packing.py): how the work is cut up, and
// what is done to a row before and after. A Product does the multiplying.
//
// Every output is one chain of multiply-adds in the order of K, whatever the tile, the row count or the
// thread count. A row's result therefore does not depend on its batch.
#pragma once

#include "row_math.h"
#include "team.h"

constexpr int WIDTH = 2 * LANES;  // output features in a panel
constexpr int MAX_STREAMS = 4;    // panels read side by side, to hide memory latency
constexpr int GROUP = 8;          // panels whose sums are kept between slices of K
constexpr int SUMS_STRIDE = GROUP * WIDTH + 16;
constexpr int MAX_BLOCK_ROWS = 384;
constexpr int SPARE_ROWS = 16;  // AMX reads and writes whole tiles, however few rows are left

// The codes that matmul.py passes.
enum Input : i64 { FLOAT_INPUT, ROUND_INPUT, ROUNDED_INPUT };

// What -O3 chooses by measurement. None of it changes a result.
struct Tuning {
  i64 streams, prefetch_bytes;
  // A block of rows by a slice of K stays in the L2 cache while the weights stream past it.
  i64 block_rows, slice;
  // From this many rows on, weights are widened once into the L1 cache, and not by each tile.
  i64 widen_rows;
  // The most rows in a tile, and in one that unpacks bf16 weights for others. 0 leaves it to the kernel.
  i64 tile_rows, first_rows;
  // From this many rows on, int8 rows go to AMX.
  i64 amx_rows;
};

#define TUNING_PARAMETERS \
  i64 streams, i64 prefetch_bytes, i64 block_rows, i64 slice, i64 widen_rows, i64 tile_rows, i64 first_rows, i64 amx_rows
#define TUNING_ARGUMENTS streams, prefetch_bytes, block_rows, slice, widen_rows, tile_rows, first_rows, amx_rows

struct Problem;

// A further term of the layer's output, which is added to the sums while they are in the cache.
struct Addend {
  // Comes first, with the number of blocks that the rows are `cut` into.
  virtual void prepare(const Problem& p, i64 blocks, i64 threads) = 0;
  // Adds `width` of the layer's features, from `column` on, to the rows of a block. Those lie `stride` apart.
  virtual void add(i64 block, i64 column, i64 width, float* to, i64 stride) const = 0;
};

struct Problem {
  const void* x;
  i64 x_stride, input;
  const void* weight;
  // Of the weight or, if it is quantized, of its scales.
  i64 dtype;
  // With 12 bits, the spill.
  const void* scales;
  i64 bits, group;
  i64 centered;
  const float *norm, *norm_bias, *input_scales, *bias, *residual;
  i64 residual_stride;
  Addend* addend;
  float* out;
  i64 rows, depth, parts, part_features, activation;
  Tuning tuning;
  float eps;
  // The rows to compute, if not all.
  const i64* chosen = nullptr;
  // The tasks are cut into this many runs, which are visited in turn, and `run` is the length of each.
  uint32_t ways = 1, run = 0;

  bool has_norm() const { return norm || centered; }
  bool gated() const { return activation != NO_ACTIVATION && parts == 2; }
  i64 out_features() const { return gated() ? part_features : parts * part_features; }
  i64 row(i64 index) const { return chosen ? chosen[index] : index; }
  const void* x_row(i64 index) const { return static_cast<const char*>(x) + row(index) * x_stride; }
  i64 part_panels() const { return ceil_div(part_features, WIDTH); }
  i64 slices(i64 block_rows) const { return ceil_div(block_rows * depth, tuning.block_rows * tuning.slice); }
  i64 stored_task(uint32_t task) const { return task < ways * run ? task % ways * run + task / ways : task; }
  // A gate panel is followed by its up panel.
  i64 stored_panel(i64 visit) const { return gated() ? visit % 2 * part_panels() + stored_task(visit / 2) : stored_task(visit); }
};

// The entry point of each library of matmuls, as matmul.py calls it.
#define MATMUL_PARAMETERS                                                                                          \
  const void *x, i64 x_stride, i64 input, const void *weight, i64 dtype, const void *scales, i64 bits, i64 group,  \
      i64 centered, const float *norm, const float *norm_bias, const float *input_scales, const float *bias,       \
      const float *residual, i64 residual_stride, const bool *needed, Addend *addend, float *out, i64 rows,        \
      i64 depth, i64 parts, i64 part_features, i64 activation, TUNING_PARAMETERS, i64 threads, float eps
#define MATMUL_PROBLEM                                                                                             \
  only_needed({x, x_stride, input, weight, dtype, scales, bits, group, centered, norm, norm_bias, input_scales,    \
               bias, residual, residual_stride, addend, out, rows, depth, parts, part_features, activation,        \
               {TUNING_ARGUMENTS}, eps},                                                                           \
              needed)

namespace {

// The other rows are zeroed.
inline Problem only_needed(Problem p, const bool* needed) {
  if (!needed) return p;
  static thread_local Scratch scratch;
  i64 *chosen = scratch.get<i64>(p.rows), count = 0;
  for (i64 row = 0; row < p.rows; row++)
    if (needed[row]) chosen[count++] = row;
    else std::fill_n(p.out + row * p.out_features(), p.out_features(), 0.f);
  p.chosen = chosen, p.rows = count;
  return p;
}

inline void apply_norm(const Problem& p, const float* row, float* to) {
  if (p.centered) standardise(row, p.norm, p.norm_bias, to, p.depth, p.eps);
  else normalise(row, p.norm, to, p.depth, p.eps);
}

// A thread's copy of some rows, in tiles. It is kept from one task to the next.
struct Block {
  i64 first_row = -1, part = 0, rows = 0, tiles = 0, row_bytes = 0, starts[MAX_BLOCK_ROWS / 2];
  float* sums = nullptr;
  // What each row's sums must be multiplied by.
  float scales[MAX_BLOCK_ROWS];
  char* x = nullptr;

  i64 tile_rows(i64 tile) const { return starts[tile + 1] - starts[tile]; }
  char* tile_x(i64 tile) const { return x + starts[tile] * row_bytes; }
  float* tile_sums(i64 tile, i64 visit) const { return sums + starts[tile] * SUMS_STRIDE + visit * WIDTH; }
};

// What most Products share.
template <int MOST_ROWS> struct EvenTiles {
  static constexpr int TILE_ROWS = MOST_ROWS;
  // Lives while a thread works on a matmul.
  struct Setup {};
  // What `copy_row` has divided a row by.
  static float scale_of(const Problem&, const Block&, i64, i64) { return 1; }

  static i64 next_tile(const Problem& p, i64 done, i64 rows) {
    return ceil_div(rows - done, ceil_div(rows - done, p.tuning.tile_rows ? std::clamp<i64>(p.tuning.tile_rows, 4, MOST_ROWS) : MOST_ROWS));
  }
};

template <class Product> void take_rows(const Problem& p, Block& block, i64 first, i64 end, i64 part) {
  if (first == block.first_row && part == block.part) return;
  static thread_local Scratch sums, rows, prepared;
  block.first_row = first, block.part = part, block.rows = end - first;
  block.starts[block.tiles = 0] = 0;
  for (i64 done = 0; done < block.rows;) block.starts[++block.tiles] = done += Product::next_tile(p, done, block.rows);
  block.row_bytes = Product::row_bytes(p);
  block.sums = sums.get<float>((block.rows + SPARE_ROWS) * SUMS_STRIDE);
  block.x = rows.get<char>(block.rows * block.row_bytes + SPARE_ROWS * 64);
  float* spare = prepared.get<float>(p.depth);
  for (i64 tile = 0; tile < block.tiles; tile++) {
    for (i64 r = 0; r < block.tile_rows(tile); r++) {
      const i64 index = first + block.starts[tile] + r;
      const void* row = p.x_row(index);
      if (index + 1 < end && p.input != ROUNDED_INPUT) fetch_all(static_cast<const float*>(p.x_row(index + 1)), p.depth);
      if (p.has_norm()) apply_norm(p, static_cast<const float*>(row), spare), row = spare;
      if (p.input_scales) {
        const float *from = static_cast<const float*>(row), *scales = p.input_scales + part * p.depth;
        for (i64 k = 0, left = p.depth; left > 0; k += LANES, left -= LANES)
          store(spare + k, load(from + k, left) * load(scales + k, left), left);
        row = spare;
      }
      Product::copy_row(p, row, block.tile_x(tile), r, block.tile_rows(tile));
      block.scales[index - first] = Product::scale_of(p, block, tile, r);
    }
  }
}

// The bias goes first, as it does when the addend is an op of its own.
inline void add_bias_and_addend(const Problem& p, const Block& block, i64 index, i64 first_visit, i64 visits) {
  for (i64 visit = 0; visit < visits; visit++) {
    const i64 panel = p.stored_panel(first_visit + visit), feature = panel % p.part_panels() * WIDTH;
    const i64 column = panel / p.part_panels() * p.part_features + feature;
    const i64 width = std::min<i64>(WIDTH, p.part_features - feature);
    float* sums = block.sums + visit * WIDTH;
    for (i64 j = 0; j < width; j += LANES) {
      const Floats bias = p.bias ? load(p.bias + column + j, width - j) : Floats{};
      for (i64 r = 0; r < block.rows; r++)
        store(sums + r * SUMS_STRIDE + j, add_fused(bias, load(sums + r * SUMS_STRIDE + j), splat(block.scales[r])));
    }
    p.addend->add(index, column, width, sums, SUMS_STRIDE);
  }
}

// Row by row: a column's lines lie so far apart that they would compete for a few sets of the cache.
inline void write_outputs(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
  constexpr int TOGETHER = 4;
  struct Piece { Floats bias, up_bias; i64 sums, column, left; } pieces[2 * GROUP];
  const bool gated = p.gated();
  auto bias_at = [&](i64 column, i64 left) { return p.bias && !p.addend ? load(p.bias + column, left) : Floats{}; };
  i64 count = 0;
  for (i64 visit = 0; visit < visits; visit += 1 + gated) {
    const i64 panel = p.stored_panel(first_visit + visit), part = panel / p.part_panels(), first = panel % p.part_panels() * WIDTH;
    for (i64 feature = first; feature < std::min(first + WIDTH, p.part_features); feature += LANES) {
      const i64 column = part * p.part_features + feature, left = p.part_features - feature;
      pieces[count++] = {bias_at(column, left), gated ? bias_at(p.part_features + column, left) : Floats{},
                         visit * WIDTH + feature - first, column, left};
    }
  }
  for (; count % TOGETHER; count++) pieces[count] = pieces[count - 1];  // writing one again does no harm
  constexpr i64 ROWS_AHEAD = 4;
  const i64 out_stride = p.out_features(), activation = p.activation;
  for (i64 r = 0; r < block.rows; r++) {
    const i64 row = p.row(block.first_row + r), ahead = r + ROWS_AHEAD < block.rows ? ROWS_AHEAD : 0;
    const float *sums = block.sums + r * SUMS_STRIDE, *residual = p.residual ? p.residual + row * p.residual_stride : nullptr;
    const Floats scale = splat(p.addend ? 1 : block.scales[r]);
    float* out = p.out + row * out_stride;
    for (const Piece* some = pieces; some < pieces + count; some += TOGETHER) {
      Floats values[TOGETHER];
      UNROLL for (int i = 0; i < TOGETHER; i++) values[i] = add_fused(some[i].bias, load(sums + some[i].sums), scale);
      if (activation) activate_each(values, activation);
      if (gated) UNROLL for (int i = 0; i < TOGETHER; i++) values[i] *= add_fused(some[i].up_bias, load(sums + some[i].sums + WIDTH), scale);
      if (residual)
        UNROLL for (int i = 0; i < TOGETHER; i++) {
          if (i * LANES % 16 == 0) __builtin_prefetch(residual + ahead * p.residual_stride + some[i].column);
          values[i] += load(residual + some[i].column, some[i].left);
        }
      UNROLL for (int i = 0; i < TOGETHER; i++) {
        if (i * LANES % 16 == 0) __builtin_prefetch(out + ahead * out_stride + some[i].column, 1);
        store(out + some[i].column, values[i], some[i].left);
      }
    }
  }
}

// Another core had these lines last, and takes as long to hand one over as a few rows take to compute.
inline void fetch_outputs(const Problem& p, const Block& block, i64 first_task, i64 tasks) {
  for (i64 task = first_task; task < first_task + tasks; task++) {
    const i64 panel = p.stored_task(task), column = panel / p.part_panels() * p.part_features + panel % p.part_panels() * WIDTH;
    for (i64 r = 0; r < block.rows; r++)
      UNROLL for (int line = 0; line < WIDTH; line += 16) {
        const i64 row = p.row(block.first_row + r);
        __builtin_prefetch(p.out + row * p.out_features() + column + line, 1);
        if (p.residual) __builtin_prefetch(p.residual + row * p.residual_stride + column + line);
      }
  }
}

// Makes the panels that are read side by side lie far apart, so that each stream runs on through memory without
// a jump. Returns how many visits then go together.
inline i64 spread_streams(Problem& p, i64 streams, i64 threads) {
  const i64 task_visits = 1 + p.gated(), tasks = p.parts * p.part_panels() / task_visits;
  p.ways = std::max<i64>(1, std::min(streams / task_visits, tasks / threads));
  p.run = p.ways > 1 ? tasks / p.ways : 0;
  p.tuning.streams = std::min(streams, p.ways * task_visits);
  return p.ways * task_visits;
}

template <class Product> void note_streams(const Problem& p, i64 first_visit, i64 count, i64 threads) {
  const void* streams[MAX_STREAMS];
  for (i64 i = 0; i < count; i++) streams[i] = Product::at(p, first_visit + i, 0);
  const i64 panel_bytes = reinterpret_cast<const char*>(Product::at(p, count, 0)) - static_cast<const char*>(p.weight);
  stream_noter(streams, count, panel_bytes * (p.parts * p.part_panels() / count / threads));
}

template <class Product> void multiply_all(const Problem& given, i64 threads) {
  if (given.rows == 0) return;
  Problem p = given;
  // A task is one block of rows by one panel, or by one gate and up pair.
  const i64 task_visits = 1 + p.gated(), block_tasks = p.parts * p.part_panels() / task_visits;
  const i64 alike_tasks = p.input_scales ? p.part_panels() : block_tasks;  // that read the same inputs
  // Many threads and few panels call for more blocks, though each then reads the weights again.
  const i64 wanted_blocks = std::min(ceil_div(2 * threads, block_tasks), p.rows / Product::TILE_ROWS);
  const i64 blocks = std::max(ceil_div(p.rows, std::min<i64>(p.tuning.block_rows, MAX_BLOCK_ROWS)), wanted_blocks);
  const i64 block_rows = ceil_div(p.rows, blocks), tasks = blocks * block_tasks;
  const i64 visits = p.slices(block_rows) > 1 ? GROUP : Product::streams(p, block_rows);
  // Each weight is read once, so memory sets the pace.
  const i64 streams = blocks == 1 && visits < GROUP && !p.input_scales ? spread_streams(p, visits, threads) : 0;
  if (p.addend) p.addend->prepare(p, blocks, threads);
  const Shares shares(ceil_div(tasks, p.ways), threads, streams ? 1 : visits / task_visits, GROUP / (streams ? streams : task_visits));
  parallel(threads, [&](i64 thread) {
    [[maybe_unused]] const typename Product::Setup setup{};
    Block block;
    if (streams && stream_noter) note_streams<Product>(p, shares.first_of(thread) * streams, streams, threads);
    shares.take(thread, [&](i64 task, i64 end) {
      for (task *= p.ways, end = std::min(end * p.ways, tasks); task < end;) {
        const i64 index = task / block_tasks, first = task % block_tasks;
        const i64 count = std::min(alike_tasks - first % alike_tasks, end - task);
        take_rows<Product>(p, block, cut(p.rows, blocks, index), cut(p.rows, blocks, index + 1), first / alike_tasks);
        if (streams && block.tiles == 1) fetch_outputs(p, block, first, count);
        Product::compute(p, block, first * task_visits, count * task_visits);
        if (p.addend) add_bias_and_addend(p, block, index, first * task_visits, count * task_visits);
        write_outputs(p, block, first * task_visits, count * task_visits);
        task += count;
      }
    });
  });
}

// Calls body(k, depth, begin, end, next_visit, next_k) for each slice of K, and each few of the visits.
template <class Body>
INLINE void for_each_stretch(const Problem& p, const Block& block, i64 visits, i64 streams, Body body) {
  const i64 slice = round_up(ceil_div(p.depth, p.slices(block.rows)), 128);
  for (i64 k = 0; k < p.depth; k += slice)
    for (i64 begin = 0; begin < visits; begin += streams) {
      const i64 end = std::min(begin + streams, visits);
      const bool wraps = end == visits && k + slice < p.depth;
      body(k, std::min(slice, p.depth - k), begin, end, wraps ? 0 : end, wraps ? k + slice : end < visits ? k : 0);
    }
}

}  // namespace
