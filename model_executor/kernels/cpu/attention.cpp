// Paged attention for prefill, decode and mixed batches.
//
// Keys are stored [block][head][D][block_size], so a vector holds one feature of many keys and scores need no
// horizontal sums. Values are [block][head][block_size][D]. Keys are taken in partitions that are fixed by
// absolute position and merged in order, so a row's result does not depend on its batch or on the threads.
#include <array>
#include <cmath>
#include <utility>

#include "team.h"

namespace {

constexpr int PARTITION = 128, RUNS = PARTITION / LANES;  // a run is LANES consecutive keys
constexpr int TILE_ROWS = 6, MOST_VECTORS = 4, EXP_VECTORS = 4;
// A tile needs about twelve sums to keep the multipliers busy.
template <int ROWS> constexpr int TILE_VECTORS = ROWS <= 3 ? MOST_VECTORS : REGISTERS / 8;
// How far decode prefetches. AVX-512 gets through its runs so fast that more would crowd the core's queue.
constexpr i64 RUNS_AHEAD = LANES == 16 ? MOST_VECTORS : RUNS;
constexpr int TASK_ROWS = 48;  // query rows (tokens x heads of one group) that share a pass over the keys

// The types of cache that this build reads, as flags. library.py calls it for no other.
#ifndef CACHE_TYPES
#define CACHE_TYPES 31
#endif
template <class T>
constexpr bool IS_BUILT = CACHE_TYPES & (std::is_same_v<T, float> | std::is_same_v<T, Half> << 1 | std::is_same_v<T, BFloat> << 2 |
                                         std::is_same_v<T, int8_t> << 3 | std::is_same_v<T, Fp8> << 4);

struct Problem {
  const float* query;
  i64 token_stride, head_stride;
  const void *keys, *values;
  const int32_t* block_tables;
  i64 table_stride;
  const float *sinks, *slopes, *latent_query;
  i64 latent_token_stride, latent_head_stride;
  const int32_t* ahead;
  float* out;
  // With DOUBLE_INT8, `head_dim` counts both codes of a feature, and the query is repeated to match.
  i64 heads, kv_heads, head_dim, query_dim, value_dim, block_size, window, chunk, exponents;
  float scale, softcap;

  i64 group() const { return heads / kv_heads; }
  // A latent query follows the other.
  i64 query_stride() const { return round_up(head_dim, LANES) + (latent_query ? padded_dim() : 0); }
  i64 padded_dim() const { return round_up(value_dim, LANES); }
  // A row's state: the weighted sum of values, then the largest score and the sum of weights.
  i64 state_stride() const { return padded_dim() + LANES; }
  i64 keys_ahead(i64 token) const { return ahead ? ahead[token] : 0; }
  i64 first_visible(i64 position) const {
    return std::max(window ? position + 1 - window : 0, chunk ? position - position % chunk : 0);
  }
};

struct Task {
  i64 sequence, kv_head, first_token, tokens, first_position, end_key, first_partition, partitions;
  float* states = nullptr;  // where a task that was split by partition leaves its result
};

template <class T> struct Runs {
  const T *keys[RUNS + MOST_VECTORS], *values[RUNS];
  i64 first_key, count, key_stride, value_stride;
  // Of 8-bit codes, and of float16 where any exponent is not 0.
  bool scaled;
  // What to prefetch while reading each run of keys, and then each run of values.
  const T *after_keys[RUNS + MOST_VECTORS], *after_values[RUNS];
  Floats key_scales[RUNS], value_scales[RUNS];
};

template <int VECTORS, class T> INLINE void fetch(const T* from) {
  UNROLL for (size_t line = 0; line < VECTORS * LANES * sizeof(T); line += 64) __builtin_prefetch(reinterpret_cast<const char*>(from) + line, 0, 2);
}

// Adds each row's number times each vector(v). The fewer of the two stay in registers meanwhile.
template <int ROWS, int VECTORS, class Vector>
INLINE void add_products(Floats (&sums)[ROWS][VECTORS], const float* numbers, i64 stride, Vector vector) {
  if constexpr (ROWS < VECTORS) {
    Floats held[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) held[r] = splat(numbers[r * stride]);
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Floats values = vector(v);
      UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] = add_fused(sums[r][v], held[r], values);
    }
  } else {
    Floats held[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) held[v] = vector(v);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const Floats number = splat(numbers[r * stride]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = add_fused(sums[r][v], number, held[v]);
    }
  }
}

template <class T, int ROWS>
void score_tile(const float* query, i64 query_stride, i64 head_dim, const Runs<T>& runs, float* scores) {
  constexpr int VECTORS = TILE_VECTORS<ROWS>;
  for (i64 run = 0; run * LANES < runs.count; run += VECTORS) {
    Floats sums[ROWS][VECTORS] = {};
    for (i64 d = 0; d < head_dim; d++) {
      // Few rows mean decode, which waits on memory.
      if (ROWS < TILE_ROWS) fetch<VECTORS>(runs.after_keys[run + size_t(d) % VECTORS] + size_t(d) / VECTORS * VECTORS * LANES);
      add_products(sums, query + d, query_stride, [&](int v) { return load(runs.keys[run + v] + d * runs.key_stride); });
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) store(scores + r * PARTITION + (run + v) * LANES, sums[r][v]);
  }
}

template <class T, int ROWS, int VECTORS>
INLINE void value_columns(const float* weights, const Runs<T>& runs, i64 d, float* states, i64 state_stride) {
  Floats sums[ROWS][VECTORS] = {};
  for (i64 first = 0; first < runs.count; first += LANES) {
    const T* row = runs.values[first / LANES] + d;
    const T* later = runs.after_values[first / LANES] + d;
    const i64 end = std::min(first + LANES, runs.count);
    _Pragma("GCC unroll 1") for (i64 key = first; key < end; key++, row += runs.value_stride, later += runs.value_stride) {
      if (ROWS < TILE_ROWS) fetch<VECTORS>(later);
      add_products(sums, weights + key, PARTITION, [&](int v) { return load(row + v * LANES); });
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(states + r * state_stride + d + v * LANES, sums[r][v]);
}

template <class T, int ROWS>
void value_tile(const float* weights, i64 padded_dim, const Runs<T>& runs, float* states, i64 state_stride) {
  i64 d = 0;
  for (; d + TILE_VECTORS<ROWS> * LANES <= padded_dim; d += TILE_VECTORS<ROWS> * LANES)
    value_columns<T, ROWS, TILE_VECTORS<ROWS>>(weights, runs, d, states, state_stride);
  for (; d < padded_dim; d += LANES) value_columns<T, ROWS, 1>(weights, runs, d, states, state_stride);
}

// Adds the products of queries with the values, whose features lie along a vector.
template <class T, int ROWS>
void latent_tile(const float* query, i64 query_stride, i64 padded_dim, const Runs<T>& runs, float* scores) {
  for (i64 key = 0; key < runs.count; key += 2) {
    const T* values = runs.values[key / LANES] + key % LANES * runs.value_stride;
    Floats sums[ROWS][2] = {};
    for (i64 d = 0; d < padded_dim; d += LANES) {
      const Floats pair[] = {load(values + d), load(values + runs.value_stride + d)};
      UNROLL for (int r = 0; r < ROWS; r++) {
        const Floats own = load(query + r * query_stride + d);
        UNROLL for (int i = 0; i < 2; i++) sums[r][i] = add_fused(sums[r][i], own, pair[i]);
      }
    }
    UNROLL for (int i = 0; i < 2; i++) {
      const float scale = runs.scaled ? runs.value_scales[key / LANES][key % LANES + i] : 1;
      UNROLL for (int r = 0; r < ROWS; r++) scores[r * PARTITION + key + i] = std::fma(sum_of(sums[r][i]), scale, scores[r * PARTITION + key + i]);
    }
  }
}

template <class T, size_t... I> constexpr auto latent_tiles(std::index_sequence<I...>) { return std::array{&latent_tile<T, I + 1>...}; }

template <class T, size_t... I> constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{std::pair{&score_tile<T, I + 1>, &value_tile<T, I + 1>}...};
}

// Where a thread goes on after a partition.
struct Later {
  const Task& task;
  i64 partition;
};

// Points at the keys first_key to end_key. Sizes that whole vectors do not divide go through a padded copy.
template <class T> void find_runs(const Problem& p, const Task& task, i64 first_key, i64 end_key, Later later, Runs<T>& runs) {
  const int32_t* table = p.block_tables + task.sequence * p.table_stride;
  const i64 dim = p.value_dim + SCALE_BYTES<T>, key_dim = p.head_dim + SCALE_BYTES<T> + p.exponents;
  const uint32_t block_size = p.block_size;  // dividing 32 bits is far faster
  auto head_of = [&](uint32_t key) { return (table[key / block_size] * p.kv_heads + task.kv_head) * block_size; };
  auto key_at = [&](uint32_t key) { return static_cast<const T*>(p.keys) + head_of(key) * key_dim + key % block_size; };
  auto value_at = [&](uint32_t key) { return static_cast<const T*>(p.values) + (head_of(key) + key % block_size) * dim; };
  runs.first_key = first_key, runs.count = end_key - first_key, runs.key_stride = p.block_size, runs.value_stride = dim;
  const i64 used = ceil_div(runs.count, LANES);
  if (p.block_size % LANES == 0 && p.value_dim % LANES == 0) {
    for (i64 run = 0; run < used; run++) {
      runs.keys[run] = key_at(first_key + run * LANES);
      runs.values[run] = value_at(first_key + run * LANES);
    }
  } else {
    static thread_local Scratch scratch;
    runs.key_stride = PARTITION, runs.value_stride = round_up(dim, LANES);
    T* keys = scratch.get<T>(PARTITION * (key_dim + runs.value_stride));
    T* values = keys + PARTITION * key_dim;
    std::fill_n(keys, PARTITION * (key_dim + runs.value_stride), T{});
    // A block before the window may have been given back.
    for (i64 i = std::max<i64>(p.first_visible(task.first_position) - first_key, 0); i < runs.count; i++) {
      const T* key = key_at(first_key + i);
      for (i64 d = 0; d < key_dim; d++) keys[d * PARTITION + i] = key[d * p.block_size];
      std::copy_n(value_at(first_key + i), dim, values + i * runs.value_stride);
    }
    for (i64 run = 0; run < used; run++) {
      runs.keys[run] = keys + run * LANES;
      runs.values[run] = values + run * LANES * runs.value_stride;
    }
  }
  // A block's keys for one head lie together, so this divides them among its runs as the values are.
  const int32_t* later_table = p.block_tables + later.task.sequence * p.table_stride;
  const i64 last_key = later.task.end_key - 1, ahead = std::min(used, RUNS_AHEAD);
  const T* later_keys[RUNS];
  for (i64 run = 0; run < RUNS; run++) {
    const uint32_t key = std::min(later.partition * PARTITION + run * LANES, last_key / LANES * LANES);
    const i64 head = later_table[key / block_size] * p.kv_heads + later.task.kv_head;
    later_keys[run] = static_cast<const T*>(p.keys) + (head * block_size + key % block_size) * key_dim;
    __builtin_prefetch(later_keys[run] + p.head_dim * LANES, 0, 2);  // their exponents or scales are read first
  }
  for (i64 run = 0, next = ahead; run < used; run++, next++) {
    runs.after_keys[run] = next < used ? runs.keys[next] : runs.values[next - used];
    runs.after_values[run] = next < used ? runs.values[next] : later_keys[next - used];
  }
  runs.scaled = SCALE_BYTES<T> > 0;
  if (p.exponents) {
    Floats magnitudes = {};
    auto power_at = [&](const T* at) {
      const Floats exponents = load(at);
      magnitudes += exponents * exponents;
      return (Floats)(((Words)__builtin_convertvector(exponents, Ints) + 127) << 23);
    };
    for (i64 run = 0; run < used; run++) {
      runs.key_scales[run] = power_at(runs.keys[run] + p.head_dim * runs.key_stride);
      runs.value_scales[run] = power_at(runs.keys[run] + (p.head_dim + 1) * runs.key_stride);
    }
    runs.scaled = sum_of(magnitudes) != 0;
  }
  if constexpr (SCALE_BYTES<T> > 0)
    for (i64 run = 0; run < used; run++) {
      Words bits = {};
      for (int i = 0; i < SCALE_BYTES<T>; i++)
        bits |= ((Words)widen(reinterpret_cast<const int8_t*>(runs.keys[run]) + (p.head_dim + i) * runs.key_stride) & 255) << 8 * i;
      runs.key_scales[run] = (Floats)bits;
      for (int i = 0; i < LANES; i++) runs.value_scales[run][i] = read<float>(runs.values[run] + i * runs.value_stride + p.value_dim);
      if (std::is_same_v<T, Fp8>) runs.key_scales[run] *= 256.f, runs.value_scales[run] *= 256.f;
    }
  // A tile that overhangs the last run reads it again; softmax never looks at those scores.
  std::fill_n(runs.keys + used, MOST_VECTORS, runs.keys[used - 1]);
  std::fill_n(runs.after_keys + used, MOST_VECTORS, runs.values[used - 1]);
}

INLINE void rescale(float* scores, const Floats* scales, i64 count) {
  for (i64 i = 0; i < count; i += LANES) store(scores + i, load(scores + i) * scales[i / LANES]);
}

INLINE void cap(float* scores, i64 count, float softcap) {
  for (i64 i = 0; i < count; i += LANES) store(scores + i, tanh(load(scores + i) / softcap) * softcap);
}

// The row's own key is the one at `last`.
INLINE void subtract_ages(float* scores, i64 count, i64 last, float slope) {
  for (i64 i = 0; i < count; i += LANES)
    store(scores + i, load(scores + i) - slope * __builtin_convertvector(int32_t(last - i) - lane_numbers(), Floats));
}

// Keys outside first..last get a weight of exactly 0, whatever they hold. Returns the largest score.
INLINE float mask(float* scores, i64 count, i64 first, i64 last) {
  if (first > 0 || last < round_up(count, EXP_VECTORS * LANES) - 1)
    for (i64 i = 0; i < round_up(count, EXP_VECTORS * LANES); i += LANES) {
      const Ints key = lane_numbers() + int32_t(i);
      store(scores + i, (key >= int32_t(first)) & (key <= int32_t(last)) ? load(scores + i) : splat(-INFINITY));
    }
  Floats largest[EXP_VECTORS];
  UNROLL for (int v = 0; v < EXP_VECTORS; v++) largest[v] = splat(-1e30f);  // finite, even if no key is visible
  for (i64 i = 0; i < count; i += EXP_VECTORS * LANES)
    UNROLL for (int v = 0; v < EXP_VECTORS; v++) largest[v] = max(load(scores + i + v * LANES), largest[v]);
  UNROLL for (int v = 1; v < EXP_VECTORS; v++) largest[0] = max(largest[0], largest[v]);
  return max_of(largest[0]);
}

// Turns masked scores into weights in place, and returns their sum.
INLINE float exponentiate(float* scores, i64 count, float largest) {
  Floats total = {};
  for (i64 i = 0; i < count; i += EXP_VECTORS * LANES) {
    Floats weights[EXP_VECTORS];
    UNROLL for (int v = 0; v < EXP_VECTORS; v++) weights[v] = load(scores + i + v * LANES) - largest;
    exp_each(weights);
    UNROLL for (int v = 0; v < EXP_VECTORS; v++) store(scores + i + v * LANES, weights[v]), total += weights[v];
  }
  return sum_of(total);
}

template <class T>
void attend_partition(const Problem& p, const Task& task, i64 partition, Later later, const float* query, float* states) {
  static constexpr auto tiles = tile_table<T>(std::make_index_sequence<TILE_ROWS>());
  static constexpr auto latent = latent_tiles<T>(std::make_index_sequence<TILE_ROWS>());
  const i64 first_key = std::max(partition * PARTITION, p.first_visible(task.first_position) / LANES * LANES);
  const i64 end_key = std::min((partition + 1) * PARTITION, task.end_key);
  Runs<T> runs;
  find_runs(p, task, first_key, end_key, later, runs);
  const i64 group = p.group(), rows = task.tokens * group, dim = p.padded_dim(), stride = p.state_stride();
  alignas(64) float scores[TILE_ROWS * PARTITION];
  i64 position = task.first_position, head = 0;
  for (i64 row = 0; row < rows; row += TILE_ROWS) {
    const i64 tile_rows = std::min<i64>(TILE_ROWS, rows - row);
    tiles[tile_rows - 1].first(query + row * p.query_stride(), p.query_stride(), p.head_dim, runs, scores);
    for (i64 r = 0; runs.scaled && r < tile_rows; r++) rescale(scores + r * PARTITION, runs.key_scales, runs.count);
    if (p.latent_query) latent[tile_rows - 1](query + (row + 1) * p.query_stride() - dim, p.query_stride(), dim, runs, scores);
    for (i64 r = 0; r < tile_rows; r++) {
      float* own = scores + r * PARTITION;
      if (p.softcap != 0) cap(own, runs.count, p.softcap);
      if (p.slopes) subtract_ages(own, runs.count, position - first_key, p.slopes[task.kv_head * group + head]);
      const i64 last = position + p.keys_ahead(task.first_token + position - task.first_position);
      states[(row + r) * stride + dim] = mask(own, runs.count, p.first_visible(position) - first_key, std::min(last, end_key - 1) - first_key);
      if (++head == group) head = 0, position++;
    }
    for (i64 r = 0; r < tile_rows; r++) {
      float* statistics = states + (row + r) * stride + dim;
      statistics[1] = exponentiate(scores + r * PARTITION, runs.count, statistics[0]);
      if (runs.scaled) rescale(scores + r * PARTITION, runs.value_scales, runs.count);
    }
    tiles[tile_rows - 1].second(scores, dim, runs, states + row * stride, stride);
  }
}

// Not inlined: split and whole tasks must round alike.
__attribute__((noinline)) void merge(const Problem& p, i64 rows, float* states, const float* next) {
  const i64 dim = p.padded_dim();
  for (i64 row = 0; row < rows; row++, states += p.state_stride(), next += p.state_stride()) {
    const float largest = std::max(states[dim], next[dim]);
    const Floats old_share = exp(splat(states[dim] - largest)), new_share = exp(splat(next[dim] - largest));
    for (i64 d = 0; d < dim; d += LANES) store(states + d, load(states + d) * old_share + load(next + d) * new_share);
    states[dim] = largest;
    states[dim + 1] = states[dim + 1] * old_share[0] + next[dim + 1] * new_share[0];
  }
}

void write_rows(const Problem& p, const Task& task, const float* states) {
  const i64 group = p.group();
  for (i64 token = task.first_token; token < task.first_token + task.tokens; token++) {
    for (i64 head = task.kv_head * group; head < (task.kv_head + 1) * group; head++, states += p.state_stride()) {
      float* out = p.out + (token * p.heads + head) * p.value_dim;
      const float largest = states[p.padded_dim()], total = states[p.padded_dim() + 1];
      const float scale = 1 / (p.sinks ? total + std::exp(p.sinks[head] - largest) : total);
      for (i64 d = 0; d < p.value_dim; d += LANES) store(out + d, load(states + d) * scale, p.value_dim - d);
    }
  }
}

template <class T> void run_task(const Problem& p, const Task& task, const Task& next_task) {
  static thread_local Scratch scratch;
  const i64 group = p.group(), rows = task.tokens * group, dim = p.query_stride(), size = rows * p.state_stride();
  float* query = scratch.get<float>(rows * dim + 2 * size);
  float *states = task.states ? task.states : query + rows * dim, *next = query + rows * dim + size;
  float* scaled = query;
  for (i64 token = task.first_token; token < task.first_token + task.tokens; token++)
    for (i64 head = task.kv_head * group; head < (task.kv_head + 1) * group; head++, scaled += dim) {
      const float* row = p.query + token * p.token_stride + head * p.head_stride;
      for (i64 d = 0; d < p.query_dim; d += LANES) store(scaled + d, load(row + d, p.query_dim - d) * p.scale);
      for (i64 d = p.query_dim; d < p.head_dim; d++) scaled[d] = scaled[d - p.query_dim] / FINE_STEPS;
      if (!p.latent_query) continue;
      row = p.latent_query + token * p.latent_token_stride + head * p.latent_head_stride;
      for (i64 d = 0; d < p.value_dim; d += LANES) store(scaled + dim - p.padded_dim() + d, load(row + d, p.value_dim - d) * p.scale);
    }
  for (i64 token = next_task.first_token; token < next_task.first_token + next_task.tokens; token++)
    for (i64 head = next_task.kv_head * group; head < (next_task.kv_head + 1) * group; head++)
      fetch_all(p.query + token * p.token_stride + head * p.head_stride, p.query_dim);
  for (i64 i = 0; i < task.partitions; i++) {
    const i64 partition = task.first_partition + i;
    const Later later = i + 1 < task.partitions ? Later{task, partition + 1} : Later{next_task, next_task.first_partition};
    attend_partition<T>(p, task, partition, later, query, i ? next : states);
    if (i) merge(p, rows, states, next);
  }
  if (!task.states) write_rows(p, task, states);
}

}  // namespace

extern "C" void paged_attention(const float* query, i64 token_stride, i64 head_stride, const void* keys,
                                const void* values, i64 dtype, const int32_t* block_tables, i64 table_stride,
                                const int32_t* query_starts, const int32_t* seq_lens, const float* sinks, const float* slopes,
                                const float* latent_query, i64 latent_token_stride, i64 latent_head_stride, const int32_t* ahead,
                                float* out, i64 tokens, i64 sequences, i64 heads, i64 kv_heads, i64 head_dim, i64 value_dim,
                                i64 block_size, i64 window, i64 chunk, i64 threads, float scale, float softcap) {
  const Problem p{query, token_stride, head_stride, keys, values, block_tables, table_stride, sinks, slopes,
                  latent_query, latent_token_stride, latent_head_stride, ahead, out, heads,
                  kv_heads, head_dim * (dtype == DOUBLE_INT8 ? 2 : 1), head_dim, value_dim, block_size, window, chunk,
                  exponent_features(dtype), scale, softcap};
  // Padding rows are zeroed: stale bytes there could be denormals, which slow every later matmul.
  auto zero_rows = [&](i64 first, i64 end) { std::fill(out + first * heads * value_dim, out + end * heads * value_dim, 0.f); };
  zero_rows(query_starts[sequences], tokens);

  static thread_local std::vector<Task> task_storage, split_storage;
  static thread_local Scratch split_states;
  std::vector<Task>&whole = task_storage, &split = split_storage;  // the workers must see this thread's
  whole.clear();
  split.clear();
  const i64 task_tokens = std::max<i64>(1, TASK_ROWS / p.group());
  i64 split_size = 0;
  for (i64 s = 0; s < sequences; s++) {
    const i64 start = query_starts[s], end = query_starts[s + 1];
    if (seq_lens[s] == 0) {
      zero_rows(start, end);
      continue;
    }
    // Last tokens first: they see the most keys, and short tasks balance the threads at the end.
    for (i64 stop = end; stop > start; stop -= task_tokens) {
      const i64 count = std::min(task_tokens, stop - start), position = seq_lens[s] - (end - stop) - count;
      const i64 end_key = std::min<i64>(position + count + p.keys_ahead(stop - 1), seq_lens[s]);
      const i64 first = p.first_visible(position) / PARTITION, partitions = ceil_div(end_key, PARTITION) - first;
      for (i64 head = 0; head < kv_heads; head++) whole.push_back({s, head, stop - count, count, position, end_key, first, partitions});
      split_size += kv_heads * partitions * count * p.group() * p.state_stride();
    }
  }
  if (threads > 1 && i64(whole.size()) < 4 * threads) {
    float* states = split_states.get<float>(split_size);
    for (Task& task : whole) {
      task.states = states;
      for (i64 i = 0; i < task.partitions; i++, states += task.tokens * p.group() * p.state_stride())
        split.push_back({task.sequence, task.kv_head, task.first_token, task.tokens, task.first_position, task.end_key,
                         task.first_partition + i, 1, states});
    }
  }

  const std::vector<Task>& tasks = split.empty() ? whole : split;
  std::atomic<size_t> taken{0};
  parallel(threads, [&](i64) {
    for (size_t i = taken++, next; i < tasks.size(); i = next) {
      // While there is work for all, a thread takes its next task early, so as to prefetch for it.
      const bool early = i + 2 * threads < tasks.size();
      next = early ? taken++ : i;
      with_cache_dtype(dtype, [&](auto type) {
        if constexpr (IS_BUILT<decltype(type)>) run_task<decltype(type)>(p, tasks[i], tasks[std::min(next, tasks.size() - 1)]);
      });
      if (!early) next = taken++;
    }
  });

  if (split.empty()) return;
  for (const Task& task : whole) {
    const i64 rows = task.tokens * p.group();
    for (i64 i = 1; i < task.partitions; i++) merge(p, rows, task.states, task.states + i * rows * p.state_stride());
    write_rows(p, task, task.states);
  }
}
