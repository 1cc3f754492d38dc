// The ops of compilation/ops/recurrent.py.
//
// A prompt goes through the same arithmetic as single tokens, so a result does not depend on how it is chunked.
// The part of a state that a task works on stays in the L1 cache for a stretch of tokens.
#include <cmath>

#include "team.h"

namespace {

constexpr int GO_ON = -2;

// Rows that go on from one another.
struct Run {
  i64 first, end, read_slot;
};

struct Runs {
  std::vector<Run> prompts, decodes;
};

// Zeroes the other rows: stale bytes there could be denormals, which slow every later matmul.
const Runs& find_runs(const int32_t* read_slots, const int32_t* query_starts, const int32_t* seq_lens, i64 sequences, float* out,
                      i64 tokens, i64 width) {
  constexpr i64 MOST_DECODED = 8;
  static thread_local Runs runs;
  runs.prompts.clear(), runs.decodes.clear();
  for (i64 s = 0, after; s < sequences; s = after) {
    for (after = s + 1; after < sequences && read_slots[after] == GO_ON;) after++;
    const Run run{query_starts[s], query_starts[after], read_slots[s]};
    if (seq_lens[s] == 0) std::fill(out + run.first * width, out + run.end * width, 0.f);
    else (run.end - run.first > MOST_DECODED ? runs.prompts : runs.decodes).push_back(run);
  }
  std::fill(out + query_starts[sequences] * width, out + tokens * width, 0.f);
  return runs;
}

// Calls body(run, head, first, end) for stretches of each head's columns, which are independent.
// `depth` is about how many elements a token touches in one column.
template <class Body> void for_each_part(const Runs& runs, i64 heads, i64 columns, i64 depth, i64 widest, i64 threads, Body body) {
  for (const std::vector<Run>* some : {&runs.prompts, &runs.decodes}) {
    if (some->empty()) continue;
    i64 width = widest;
    while (width > 4 * LANES && i64(some->size()) * heads * ceil_div(columns, width) < 2 * threads) width /= 2;
    const i64 parts = ceil_div(columns, width), tasks = some->size() * heads * parts;
    auto work = [&](i64 task) {
      body((*some)[task / parts / heads], task / parts % heads, task % parts * width, std::min((task % parts + 1) * width, columns));
    };
    std::atomic<i64> taken{0};
    if (some == &runs.decodes) for_each_row(tasks, depth * width, threads, work);
    else  // Prompts differ in length, so their tasks are not shared out beforehand.
      parallel(threads, [&](i64) {
        for (i64 task; (task = taken++) < tasks;) work(task);
      });
  }
}

struct Rows {
  const float* data;
  i64 token_stride, head_stride;
  const float* at(i64 token, i64 head) const { return data + token * token_stride + head * head_stride; }
};

struct Scan {
  Rows query, key, value, log_decay, beta;
  // 0 where the decay is the same for all keys, or for all values.
  i64 decay_key_stride, decay_value_stride;
  const float* rates;
  float* states;
  const i64* write_slots;
  float* out;
  i64 heads, groups, key_size, value_size, normalize;
  float scale;

  bool decays_by_key() const { return !rates && !decay_value_stride; }
  float* state(i64 slot, i64 head) const { return states + (slot * heads + head) * key_size * value_size; }
};

constexpr int TILE_VECTORS = 4, TILE = TILE_VECTORS * LANES, STRETCH = 16, TASK_COLUMNS = 256;
// What a token has for each key.
enum Factor { QUERY, KEY, DECAY, DECAYED_KEY, FACTORS };

void prepare(const Scan& p, i64 row, i64 head, float* factors) {
  const i64 size = p.key_size, stride = round_up(size, LANES), group = head / (p.heads / p.groups);
  for (const Factor which : {QUERY, KEY}) {
    const float* x = (which == QUERY ? p.query : p.key).at(row, group);
    Floats squares = {};
    for (i64 k = 0; p.normalize && k < size; k += LANES) squares += load(x + k, size - k) * load(x + k, size - k);
    const float factor = (which == QUERY ? p.scale : 1) / (p.normalize ? std::sqrt(sum_of(squares) + 1e-6f) : 1);
    for (i64 k = 0; k < size; k += LANES) store(factors + which * stride + k, load(x + k, size - k) * factor);
  }
  if (!p.decays_by_key()) return;
  const float* logs = p.log_decay.at(row, head);
  Floats decay = exp(splat(*logs));
  for (i64 k = 0; k < size; k += LANES) {
    if (p.decay_key_stride) decay = exp(load(logs + k, size - k));
    store(factors + DECAY * stride + k, decay);
    store(factors + DECAYED_KEY * stride + k, decay * load(factors + KEY * stride + k));
  }
}

struct Columns {
  float* data;
  i64 stride;
};

// One token's work on `left` columns of a state, or on VECTORS whole vectors of them. `later` is read next.
template <int VECTORS, bool BY_KEY>
void advance(const Scan& p, i64 row, i64 head, i64 column, i64 left, const float* factors, Columns from, Columns to, const float* later) {
  if (VECTORS > 1) left = TILE;
  const i64 size = p.key_size, stride = round_up(size, LANES);
  const float* logs = p.log_decay.at(row, head) + column * p.decay_value_stride;
  const float* rates = p.rates ? p.rates + head * size * p.value_size + column : nullptr;
  auto at = [&](const float* x, int v) __attribute__((always_inline)) { return load(x + v * LANES, left - v * LANES); };
  auto decayed = [&](i64 k, Floats (&state)[VECTORS]) __attribute__((always_inline)) {
    const float* own = logs + k * p.decay_key_stride;
    UNROLL for (int v = 0; v < VECTORS; v++)
      if (BY_KEY) state[v] = splat(factors[DECAY * stride + k]);
      else state[v] = (p.decay_value_stride ? at(own, v) : splat(*own)) * (rates ? at(rates + k * p.value_size, v) : splat(1));
    if (!BY_KEY) exp_each(state);
    UNROLL for (int v = 0; v < VECTORS; v++) state[v] *= at(from.data + k * from.stride, v);
  };

  Floats added[VECTORS], state[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) added[v] = at(p.value.at(row, head) + column, v);
  if (p.beta.data) {
    // Two sums for each column hide the latency of adding.
    Floats even[VECTORS] = {}, odd[VECTORS] = {};
    auto recall = [&](i64 k, Floats (&sums)[VECTORS]) __attribute__((always_inline)) {
      if (!BY_KEY) decayed(k, state);
      const Floats key = splat(factors[(BY_KEY ? DECAYED_KEY : KEY) * stride + k]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = add_fused(sums[v], key, BY_KEY ? at(from.data + k * from.stride, v) : state[v]);
    };
    for (i64 k = 0; k + 1 < size; k += 2) recall(k, even), recall(k + 1, odd);
    if (size % 2) recall(size - 1, even);
    UNROLL for (int v = 0; v < VECTORS; v++) added[v] = (added[v] - (even[v] + odd[v])) * *p.beta.at(row, head);
  }
  Floats sums[VECTORS] = {};
  for (i64 k = 0; k < size; k++) {
    if (later) UNROLL for (int line = 0; line < VECTORS * LANES; line += 16) __builtin_prefetch(later + k * VECTORS * LANES + line, 0, 2);
    decayed(k, state);
    const Floats key = splat(factors[KEY * stride + k]), query = splat(factors[QUERY * stride + k]);
    UNROLL for (int v = 0; v < VECTORS; v++) {
      state[v] = add_fused(state[v], key, added[v]);
      store(to.data + k * to.stride + v * LANES, state[v], left - v * LANES);
      sums[v] = add_fused(sums[v], query, state[v]);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; v++) store(p.out + (row * p.heads + head) * p.value_size + column + v * LANES, sums[v], left - v * LANES);
}

void scan_columns(const Scan& p, const Run& run, i64 head, i64 first_column, i64 end_column) {
  static thread_local Scratch scratch;
  const i64 size = p.key_size, row_floats = FACTORS * round_up(size, LANES);
  float *factors = scratch.get<float>(STRETCH * row_floats + size * TASK_COLUMNS), *own = factors + STRETCH * row_floats;
  if (run.read_slot < 0) std::fill_n(own, size * round_up(end_column - first_column, LANES), 0.f);
  for (i64 first = run.first; first < run.end; first += STRETCH) {
    const i64 end = std::min(first + STRETCH, run.end);
    for (i64 row = first, group = head / (p.heads / p.groups); row < end; row++) {
      fetch_all(p.query.at(row, group), size), fetch_all(p.key.at(row, group), size);
      fetch_all(p.value.at(row, head) + first_column, end_column - first_column);
      fetch_all(p.out + (row * p.heads + head) * p.value_size + first_column, end_column - first_column);
    }
    for (i64 row = first; row < end; row++) prepare(p, row, head, factors + (row - first) * row_floats);
    for (i64 column = first_column, width; column < end_column; column += width) {
      const i64 left = end_column - column;
      width = left >= TILE ? TILE : LANES;
      const auto step = width == TILE ? (p.decays_by_key() ? advance<TILE_VECTORS, true> : advance<TILE_VECTORS, false>)
                                      : (p.decays_by_key() ? advance<1, true> : advance<1, false>);
      // A state is in its slot if it has one, and is otherwise the task's own.
      auto place = [&](i64 slot) {
        return slot < 0 ? Columns{own + (column - first_column) * size, width} : Columns{p.state(slot, head) + column, p.value_size};
      };
      for (i64 row = first; row < end; row++) {
        const i64 slot = row == run.first ? run.read_slot : p.write_slots[row - 1];
        // Decoding waits on memory, and this thread will probably go on with the next head.
        const float* later = row == run.first && slot >= 0 ? p.state(slot, head + 1) + column * size : nullptr;
        step(p, row, head, column, left, factors + (row - first) * row_floats, place(slot), place(p.write_slots[row]), later);
      }
    }
  }
}

struct Filter {
  const float *taps, *bias;
  i64 tap_stride, width, activation;
};

// One row's channels from `first` on: `left` of them, or VECTORS whole vectors, whose long chains then overlap.
template <int VECTORS> INLINE void convolve(const Filter f, const float* const* inputs, i64 first, i64 left, float* to) {
  if (VECTORS > 1) left = TILE;
  auto at = [&](const float* x, int v) __attribute__((always_inline)) { return load(x + first + v * LANES, left - v * LANES); };
  Floats sums[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = f.bias ? at(f.bias, v) : Floats{};
  for (i64 tap = 0; tap < f.width; tap++)
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = add_fused(sums[v], at(f.taps + tap * f.tap_stride, v), at(inputs[tap], v));
  if (f.activation) activate_each(sums, f.activation);
  UNROLL for (int v = 0; v < VECTORS; v++) store(to + first + v * LANES, sums[v], left - v * LANES);
}

}  // namespace

extern "C" void conv(const float* x, i64 x_stride, const float* taps, const float* bias, float* history, const int32_t* read_slots,
                     const i64* write_slots, const int32_t* query_starts, const int32_t* seq_lens, float* out, i64 tokens,
                     i64 sequences, i64 channels, i64 width, i64 kept, i64 dilation, i64 activation, i64 threads) {
  constexpr i64 TASK_CHANNELS = 512;
  const Runs& runs = find_runs(read_slots, query_starts, seq_lens, sequences, out, tokens, channels);
  for_each_part(runs, 1, channels, width, TASK_CHANNELS, threads, [&](const Run& run, i64, i64 first, i64 end) {
    const i64 count = end - first;
    auto in_slot = [&](i64 slot, i64 index) { return history + (slot * kept + index) * channels + first; };
    // A copy, since the run may overwrite the slot before its last rows have read it.
    static thread_local Scratch scratch, pointers;
    float* before = scratch.get<float>(kept * TASK_CHANNELS);
    for (i64 i = 0; i < kept; i++)
      if (run.read_slot < 0) std::fill_n(before + i * TASK_CHANNELS, count, 0.f);
      else std::copy_n(in_slot(run.read_slot, i), count, before + i * TASK_CHANNELS);
    auto input = [&](i64 row) { return row < run.first ? before + (row - run.first + kept) * TASK_CHANNELS : x + row * x_stride + first; };
    const Filter filter{taps + first, bias ? bias + first : nullptr, channels, width, activation};
    const float** inputs = pointers.get<const float*>(width);
    for (i64 row = run.first; row < run.end; row++) {
      for (i64 tap = 0; tap < width; tap++) inputs[tap] = input(row - (width - 1 - tap) * dilation);
      float* to = out + row * channels + first;
      // A prompt's rows lie too far apart for the processor to foresee.
      const i64 later = std::min(row + 2, run.end - 1);
      const float *later_x = input(later), *later_out = out + later * channels + first;
      i64 c = 0;
      for (; c + TILE <= count; c += TILE) {
        UNROLL for (int line = 0; line < TILE; line += 16) __builtin_prefetch(later_x + c + line), __builtin_prefetch(later_out + c + line, 1);
        convolve<TILE_VECTORS>(filter, inputs, c, TILE, to);
      }
      for (; c < count; c += LANES) convolve<1>(filter, inputs, c, count - c, to);
      for (i64 i = 0; write_slots[row] >= 0 && i < kept; i++) std::copy_n(input(row + 1 - kept + i), count, in_slot(write_slots[row], i));
    }
  });
}

extern "C" void scan(const float* query, i64 query_token_stride, i64 query_head_stride, const float* key, i64 key_token_stride,
                     i64 key_head_stride, const float* value, i64 value_token_stride, i64 value_head_stride, const float* log_decay,
                     i64 decay_token_stride, i64 decay_head_stride, i64 decay_key_stride, i64 decay_value_stride, const float* beta,
                     i64 beta_token_stride, const float* rates, float* states, const int32_t* read_slots, const i64* write_slots,
                     const int32_t* query_starts, const int32_t* seq_lens, float* out, i64 tokens, i64 sequences, i64 heads,
                     i64 groups, i64 key_size, i64 value_size, i64 normalize, i64 threads, float scale) {
  const Scan p{{query, query_token_stride, query_head_stride}, {key, key_token_stride, key_head_stride},
               {value, value_token_stride, value_head_stride}, {log_decay, decay_token_stride, decay_head_stride},
               {beta, beta_token_stride, 1}, decay_key_stride, decay_value_stride, rates, states, write_slots, out,
               heads, groups, key_size, value_size, normalize, scale};
  const Runs& runs = find_runs(read_slots, query_starts, seq_lens, sequences, out, tokens, heads * value_size);
  for_each_part(runs, heads, value_size, key_size, TASK_COLUMNS, threads,
                [&](const Run& run, i64 head, i64 first, i64 end) { scan_columns(p, run, head, first, end); });
}
