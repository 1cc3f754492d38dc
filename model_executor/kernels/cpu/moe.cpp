// A mixture of experts. Rows are grouped by expert, so that each expert's weights are read once a step.
//
// A row's results are added in the order of the experts, so its sum does not depend on its batch.
#include <cmath>

#include "vec.h"

extern "C" void packed_linear(const float* x, i64 x_stride, const void* weight, i64 dtype, const float* bias, float* out,
                              i64 rows, i64 depth, i64 parts, i64 part_features, i64 activation, i64 threads);

namespace {

// Below this many rows, waking the other threads to route or copy costs more than they save.
constexpr i64 PARALLEL_ROWS = 16;

struct Choice {
  i64 row, expert;
  float weight;
};

// Always picks `top_k` different experts, even among NaN: a padding row may hold anything.
void route(i64 row, const float* logits, i64 experts, i64 top_k, bool renormalize, Choice* best) {
  for (i64 expert = 0; expert < experts; expert++) {
    i64 place = std::min(expert, top_k);
    for (; place > 0 && logits[expert] > logits[best[place - 1].expert]; place--)
      if (place < top_k) best[place] = best[place - 1];
    if (place < top_k) best[place] = {row, expert, 0};
  }
  const float largest = logits[best[0].expert];
  float total = 0;
  for (i64 k = 0; k < top_k; k++) total += best[k].weight = std::exp(logits[best[k].expert] - largest);
  if (!renormalize) {
    total = 0;
    for (i64 expert = 0; expert < experts; expert++) total += std::exp(logits[expert] - largest);
  }
  for (i64 k = 0; k < top_k; k++) best[k].weight /= total;
}

// A counting sort. Afterwards expert e has grouped[starts[e]] up to grouped[starts[e + 1]].
void group_by_expert(const Choice* choices, i64 count, i64 experts, Choice* grouped, i64* starts) {
  std::fill_n(starts, experts + 1, 0);
  for (i64 i = 0; i < count; i++) starts[choices[i].expert]++;
  for (i64 expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
  for (i64 i = count; i-- > 0;) grouped[--starts[choices[i].expert]] = choices[i];
}

}  // namespace

extern "C" void mixture_of_experts(const float* x, i64 x_stride, const float* logits, i64 logits_stride,
                                   const char* gate_up, i64 gate_up_bytes, const char* down, i64 down_bytes, i64 dtype,
                                   float* out, i64 rows, i64 hidden, i64 inner, i64 experts, i64 top_k, i64 renormalize,
                                   i64 activation, i64 threads) {
  static thread_local Scratch choice_scratch, start_scratch, row_scratch;
  Choice* choices = choice_scratch.get<Choice>(2 * rows * top_k);
  Choice* grouped = choices + rows * top_k;
  i64* starts = start_scratch.get<i64>(experts + 1);
  float* outer_rows = row_scratch.get<float>(rows * (hidden + inner));  // an expert's inputs, then its outputs
  float* inner_rows = outer_rows + rows * hidden;

#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (i64 row = 0; row < rows; row++) {
    route(row, logits + row * logits_stride, experts, top_k, renormalize, choices + row * top_k);
    std::fill_n(out + row * hidden, hidden, 0.f);
  }
  group_by_expert(choices, rows * top_k, experts, grouped, starts);

  for (i64 expert = 0; expert < experts; expert++) {
    const Choice* group = grouped + starts[expert];
    const i64 count = starts[expert + 1] - starts[expert];
    if (count == 0) continue;
#pragma omp parallel for num_threads(threads) if (count >= PARALLEL_ROWS)
    for (i64 i = 0; i < count; i++) std::copy_n(x + group[i].row * x_stride, hidden, outer_rows + i * hidden);
    packed_linear(outer_rows, hidden, gate_up + expert * gate_up_bytes, dtype, nullptr, inner_rows, count, hidden, 2, inner,
                  activation, threads);
    packed_linear(inner_rows, inner, down + expert * down_bytes, dtype, nullptr, outer_rows, count, inner, 1, hidden,
                  NO_ACTIVATION, threads);
#pragma omp parallel for num_threads(threads) if (count >= PARALLEL_ROWS)
    for (i64 i = 0; i < count; i++) {
      const float* result = outer_rows + i * hidden;
      float* sum = out + group[i].row * hidden;
      for (i64 j = 0; j < hidden; j += LANES)
        store(sum + j, load(sum + j, hidden - j) + group[i].weight * load(result + j, hidden - j), hidden - j);
    }
  }
}
