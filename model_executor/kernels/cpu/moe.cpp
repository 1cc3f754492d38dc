// A mixture of experts. Rows are grouped by expert, so that each expert's weights are read once a step.
//
// A row's results are added in the order of the experts, so its sum does not depend on its batch.
#include <cmath>

#include "matmul.h"

namespace {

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

// Each stack of weights or scales comes with the bytes that one expert takes in it.
extern "C" void mixture_of_experts(void (*matmul)(MATMUL_PARAMETERS), const float* x, i64 x_stride, const float* logits,
                                   i64 logits_stride, const char* gate_up, i64 gate_up_bytes, const char* gate_up_scales,
                                   i64 gate_up_scale_bytes, const char* down, i64 down_bytes, const char* down_scales,
                                   i64 down_scale_bytes, i64 dtype, i64 bits, i64 scale_group, float* out, i64 rows,
                                   i64 hidden, i64 inner, i64 experts, i64 top_k, i64 renormalize, i64 activation,
                                   i64 streams, i64 prefetch_bytes, i64 block_rows, i64 slice, i64 widen_rows, i64 threads) {
  auto multiply = [&](const float* from, const char* weight, const char* scales, float* to, i64 count, i64 depth,
                      i64 features, i64 gate) {
    matmul(from, depth * sizeof(float), FLOAT_INPUT, weight, dtype, scales, bits, scale_group, nullptr, nullptr, nullptr,
           nullptr, 0, nullptr, nullptr, to, count, depth, gate ? 2 : 1, features, gate, streams, prefetch_bytes, block_rows,
           slice, widen_rows, threads, 0);
  };
  static thread_local Scratch choice_scratch, start_scratch, row_scratch;
  Choice* choices = choice_scratch.get<Choice>(2 * rows * top_k);
  Choice* grouped = choices + rows * top_k;
  i64* starts = start_scratch.get<i64>(experts + 1);
  float* outer_rows = row_scratch.get<float>(rows * (hidden + inner));  // an expert's inputs, then its outputs
  float* inner_rows = outer_rows + rows * hidden;

  for_each_row(rows, hidden, threads, [&](i64 row) {
    route(row, logits + row * logits_stride, experts, top_k, renormalize, choices + row * top_k);
    std::fill_n(out + row * hidden, hidden, 0.f);
  });
  group_by_expert(choices, rows * top_k, experts, grouped, starts);

  for (i64 expert = 0; expert < experts; expert++) {
    const Choice* group = grouped + starts[expert];
    const i64 count = starts[expert + 1] - starts[expert];
    if (count == 0) continue;
    for_each_row(count, hidden, threads, [&](i64 i) { std::copy_n(x + group[i].row * x_stride, hidden, outer_rows + i * hidden); });
    multiply(outer_rows, gate_up + expert * gate_up_bytes, gate_up_scales + expert * gate_up_scale_bytes, inner_rows, count,
             hidden, inner, activation);
    multiply(inner_rows, down + expert * down_bytes, down_scales + expert * down_scale_bytes, outer_rows, count, inner,
             hidden, NO_ACTIVATION);
    for_each_row(count, hidden, threads, [&](i64 i) {
      const float* result = outer_rows + i * hidden;
      float* sum = out + group[i].row * hidden;
      for (i64 j = 0; j < hidden; j += LANES)
        store(sum + j, load(sum + j, hidden - j) + group[i].weight * load(result + j, hidden - j), hidden - j);
    });
  }
}
