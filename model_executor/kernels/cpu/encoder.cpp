// The op of compilation/ops/encoder.py.
//
// Each lane holds one query. A softmax then needs no sum across lanes, keys and values need no transposing,
// and a query's result does not depend on its batch.
#include <cmath>

#include "team.h"

namespace {

constexpr i64 QUERIES = 2 * LANES;
// The scores of so many keys stay in the L1 cache.
constexpr i64 KEYS = 132;
// So many queries share one copy of a head's keys and values: as many as leave each thread a few tasks.
constexpr i64 FEWEST_TASK_QUERIES = 256, MOST_TASK_QUERIES = 1024, TASKS_PER_THREAD = 4;
constexpr int TILE = REGISTERS == 32 ? 12 : 6;

using Lanes = Floats[2];

// sums[n] = sum over k of a[n * stride + k * step] * b[k], on top of sums[n] * kept if that is given.
template <int N> INLINE void tile(const float* a, i64 stride, i64 step, const Lanes* b, i64 depth, const Floats* kept, Lanes* sums) {
  Floats total[N][2];
  UNROLL for (int n = 0; n < N; n++)
    UNROLL for (int v = 0; v < 2; v++) total[n][v] = kept ? sums[n][v] * kept[v] : Floats{};
  _Pragma("GCC unroll 4") for (i64 k = 0; k < depth; k++, a += step) {
    Floats first = b[k][0], second = b[k][1];
#if VECTOR_LANES == 8 && defined(__AVX2__)
    asm("" : "+x"(first), "+x"(second));  // or GCC loads them again for each row
#endif
    UNROLL for (int n = 0; n < N; n++) {
      const Floats x = splat(a[n * stride]);
      total[n][0] = add_fused(total[n][0], x, first);
      total[n][1] = add_fused(total[n][1], x, second);
    }
  }
  UNROLL for (int n = 0; n < N; n++) sums[n][0] = total[n][0], sums[n][1] = total[n][1];
}

INLINE void product(const float* a, i64 count, i64 stride, i64 step, const Lanes* b, i64 depth, const Floats* kept, Lanes* sums) {
  i64 n = 0;
  // Two tiles of 4 keep the multipliers busier than one of 6 and two of 1.
  for (; count - n >= TILE && count - n != 8; n += TILE) tile<TILE>(a + n * stride, stride, step, b, depth, kept, sums + n);
  for (; count - n >= 4; n += 4) tile<4>(a + n * stride, stride, step, b, depth, kept, sums + n);
  for (; count - n >= 2; n += 2) tile<2>(a + n * stride, stride, step, b, depth, kept, sums + n);
  for (; n < count; n++) tile<1>(a + n * stride, stride, step, b, depth, kept, sums + n);
}

// Turns scores into weights, and returns in `kept` the factor for all that earlier keys have added.
INLINE void soften(Lanes* scores, i64 count, Lanes& highest, Lanes& total, Lanes& kept) {
  Floats top[4] = {highest[0], highest[1], highest[0], highest[1]};
  if (count % 2) scores[count][0] = scores[count][1] = splat(-INFINITY);
  Floats* flat = scores[0];
  for (i64 k = 0; k < 2 * count; k += 4)
    UNROLL for (int i = 0; i < 4; i++) top[i] = max(top[i], flat[k + i]);
  UNROLL for (int v = 0; v < 2; v++) {
    top[v] = max(top[v], top[v + 2]);
    kept[v] = exp(highest[v] - top[v]);
    highest[v] = top[v];
  }
  Floats sums[2] = {total[0] * kept[0], total[1] * kept[1]};
  for (i64 k = 0; k < 2 * count; k += 4) {
    Floats weights[4];
    UNROLL for (int i = 0; i < 4; i++) weights[i] = flat[k + i] - top[i % 2];
    exp_each(weights);
    UNROLL for (int i = 0; i < 4; i++) sums[i % 2] += flat[k + i] = weights[i];
  }
  total[0] = sums[0], total[1] = sums[1];
}

struct Rows {
  const float* data;
  i64 token_stride, head_stride;
  const float* at(i64 token, i64 head) const { return data + token * token_stride + head * head_stride; }
};

// Queries from `first` up to `end`, of the sequence from `start` up to `stop`.
struct Span {
  i64 start, stop, first, end;
};

struct Attention {
  Rows query, key, value;
  const float* bias;
  float* out;
  i64 heads, kv_heads, size, reach, window;
  float scale;

  i64 first_key(const Span& span, i64 query) const { return window ? std::max(span.start, query - window + 1) : span.start; }
  i64 end_key(const Span& span, i64 end) const { return window ? std::min(span.stop, end + window - 1) : span.stop; }

  float added(i64 head, i64 distance) const {
    if (window && std::abs(distance) >= window) return -INFINITY;
    return bias ? bias[head * (2 * reach + 1) + reach + std::clamp(distance, -reach, reach)] : 0;
  }

  // A head's part of each row is too short for the processor to see a stream in it.
  void fetch(const float* from, i64 stride, i64 rows) const {
    for (i64 row = 0; row < rows; row++)
      for (i64 d = 0; d < size; d += 16) __builtin_prefetch(from + row * stride + d, 0, 2);
  }

  void run(const Span& span, i64 head) const {
    static thread_local Scratch copies, lanes;
    const i64 low = first_key(span, span.first), count = end_key(span, span.end) - low;
    const i64 distances = bias || window ? count + round_up(span.end - span.first, QUERIES) : 0;
    // In place, a head's rows lie so far apart that they compete for a few sets of the cache.
    float *keys = copies.get<float>(2 * count * size + distances), *values = keys + count * size, *terms = values + count * size;
    for (i64 k = 0, own = head / (heads / kv_heads); k < count; k++)
      for (i64 d = 0; d < size; d += LANES) {
        store(keys + k * size + d, load(key.at(low + k, own) + d, size - d), size - d);
        store(values + k * size + d, load(value.at(low + k, own) + d, size - d), size - d);
      }
    // From the last key and the first query on, so that neighbouring queries read neighbouring terms.
    const i64 farthest = low + count - 1 - span.first;
    for (i64 i = 0; i < distances; i++) terms[i] = added(head, farthest - i);

    Lanes *queries = lanes.get<Lanes>(2 * size + KEYS + 1), *sums = queries + size, *scores = sums + size;
    for (i64 first = span.first; first < span.end; first += QUERIES) {
      const i64 rows = std::min(QUERIES, span.end - first), begin = first_key(span, first), end = end_key(span, first + rows);
      const float* from[QUERIES];
      for (i64 q = 0; q < QUERIES; q++) from[q] = query.at(first + std::min(q, rows - 1), head);
      for (i64 d = 0; d < size; d++)
        UNROLL for (int v = 0; v < 2; v++) {
          Floats column;
          UNROLL for (int q = 0; q < LANES; q++) column[q] = from[v * LANES + q][d];
          queries[d][v] = column * scale;
        }
      Lanes highest = {splat(-1e30f), splat(-1e30f)}, total = {}, kept;
      // This thread's next task is most likely the next head.
      const i64 next = std::min(head + 1, heads - 1), next_own = next / (heads / kv_heads);
      for (i64 k = begin; k < end; k += KEYS) {
        const i64 seen = std::min(KEYS, end - k), ahead = k == begin ? rows : 0;
        fetch(out + (first * heads + head) * size, heads * size, ahead);
        product(keys + (k - low) * size, seen, size, 1, queries, size, nullptr, scores);
        fetch(query.at(first, next), query.token_stride, ahead);
        for (i64 i = 0; distances && i < seen; i++)
          UNROLL for (int v = 0; v < 2; v++) scores[i][v] += load(terms + farthest - (k + i - first) + v * LANES);
        soften(scores, seen, highest, total, kept);
        fetch(key.at(first, next_own), key.token_stride, ahead);
        product(values + (k - low) * size, size, 1, size, scores, seen, k > begin ? kept : nullptr, sums);
        fetch(value.at(first, next_own), value.token_stride, ahead);
      }
      const Lanes share = {1.f / total[0], 1.f / total[1]};
      for (i64 d = 0; d < size; d++) sums[d][0] *= share[0], sums[d][1] *= share[1];
      const float* across = reinterpret_cast<float*>(sums);
      for (i64 q = 0; q < rows; q++) {
        float* row = out + ((first + q) * heads + head) * size;
        for (i64 d = 0; d < size; d++) row[d] = across[d * QUERIES + q];
      }
    }
  }
};

}  // namespace

extern "C" void encoder_attention(const float* query, i64 query_tokens, i64 query_heads, const float* key, i64 key_tokens,
                                  i64 key_heads, const float* value, i64 value_tokens, i64 value_heads, const float* bias,
                                  const int32_t* query_starts, float* out, i64 tokens, i64 sequences, i64 heads, i64 kv_heads,
                                  i64 size, i64 reach, i64 window, i64 threads, float scale) {
  const Attention attention{{query, query_tokens, query_heads}, {key, key_tokens, key_heads}, {value, value_tokens, value_heads},
                            bias, out, heads, kv_heads, size, reach, window, scale};
  static thread_local std::vector<Span> all;
  std::vector<Span>& spans = all;  // other threads must read this thread's
  spans.clear();
  i64 most = MOST_TASK_QUERIES;
  while (most > FEWEST_TASK_QUERIES && tokens * heads < most * threads * TASKS_PER_THREAD) most /= 2;
  for (i64 s = 0; s < sequences; s++)
    for (i64 start = query_starts[s], stop = query_starts[s + 1], first = start; first < stop; first += most)
      spans.push_back({start, stop, first, std::min(first + most, stop)});
  // Stale bytes in rows of padding could be denormals, which slow every later matmul.
  std::fill(out + query_starts[sequences] * heads * size, out + tokens * heads * size, 0.f);
  const Shares shares(spans.size() * heads, threads, 1);
  parallel(threads, [&](i64 thread) {
    shares.take(thread, [&](i64 task, i64 end) {
      for (; task < end; task++) attention.run(spans[task / heads], task % heads);
    });
  });
}
