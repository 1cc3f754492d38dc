// Routing and experts. Rows are grouped by expert, so that each expert's weights are read once a step.
//
// A row's results are added in the order of the experts, so its sum does not depend on its batch.
#include <cmath>

#include "matmul.h"

namespace {

struct Choice {
  i64 row, expert;
  float weight;
};

// Sets best(0) to best(k - 1) to the indices of the largest, in falling order. As in torch, NaN is the largest.
// They always differ, though a padding row may hold anything.
template <class Best> void find_largest(const float* x, i64 stride, i64 size, i64 k, Best best) {
  auto beats = [](float a, float b) { return !(a <= b) && b == b; };
  for (i64 index = 0; index < size; index++) {
    i64 place = std::min(index, k);
    for (; place > 0 && beats(x[index * stride], x[best(place - 1) * stride]); place--)
      if (place < k) best(place) = best(place - 1);
    if (place < k) best(place) = index;
  }
}

void route(i64 row, const float* logits, i64 experts, i64 top_k, bool renormalize, Choice* best) {
  std::fill_n(best, top_k, Choice{row, 0, 0});
  find_largest(logits, 1, experts, top_k, [&](i64 place) -> i64& { return best[place].expert; });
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

// The experts' weights and scales, each with the bytes that one expert takes, and the matmul that reads them.
#define STACK_PARAMETERS(name)                                                                                       \
  void (*name##_matmul)(MATMUL_PARAMETERS), const char *name##_weights, i64 name##_bytes, const char *name##_scales, \
      i64 name##_scale_bytes, i64 name##_dtype, i64 name##_bits, i64 name##_group
#define STACK(name) {name##_matmul, name##_weights, name##_bytes, name##_scales, name##_scale_bytes, name##_dtype, name##_bits, name##_group}

struct Stack {
  void (*matmul)(MATMUL_PARAMETERS);
  const char* weights;
  i64 weight_bytes;
  const char* scales;
  i64 scale_bytes, dtype, bits, group;
};

struct Multiplier {
  i64 input, threads;
  Tuning tuning;

  void operator()(const float* x, const Stack& stack, i64 expert, float* out, i64 rows, i64 depth, i64 features, i64 gate) const {
    const auto [TUNING_ARGUMENTS] = tuning;
    stack.matmul(x, depth * sizeof(float), input, stack.weights + expert * stack.weight_bytes, stack.dtype,
                 stack.scales + expert * stack.scale_bytes, stack.bits, stack.group, false, nullptr, nullptr, nullptr, nullptr,
                 nullptr, 0, nullptr, nullptr, out, rows, depth, gate ? 2 : 1, features, gate, TUNING_ARGUMENTS, threads, 0);
  }
};

}  // namespace

extern "C" void top_k(const float* x, i64 token_stride, i64 group_stride, i64 stride, float* values, i64* indices,
                      i64 tokens, i64 groups, i64 size, i64 k, i64 threads) {
  for_each_row(tokens * groups, size, threads, [&](i64 row) {
    const float* from = x + row / groups * token_stride + row % groups * group_stride;
    find_largest(from, stride, size, k, [&](i64 place) -> i64& { return indices[row * k + place]; });
    for (i64 i = row * k; i < (row + 1) * k; i++) values[i] = from[indices[i] * stride];
  });
}

// A pick is one of a token's `top_k` experts, and a row of `out`. One whose id names no expert gives zeros.
extern "C" void routed_linear(const float* x, i64 token_stride, i64 pick_stride, const i64* ids, i64 id_token_stride,
                              i64 id_pick_stride, STACK_PARAMETERS(stack), i64 input, float* out,
                              i64 tokens, i64 top_k, i64 features, i64 depth, i64 experts, TUNING_PARAMETERS, i64 threads) {
  const Multiplier multiply{input, threads, {TUNING_ARGUMENTS}};
  static thread_local Scratch choice_scratch, start_scratch, row_scratch;
  Choice* choices = choice_scratch.get<Choice>(2 * tokens * top_k);
  Choice* grouped = choices + tokens * top_k;
  i64 *starts = start_scratch.get<i64>(experts + 1), routed = 0;
  for (i64 pick = 0; pick < tokens * top_k; pick++) {
    const i64 expert = ids[pick / top_k * id_token_stride + pick % top_k * id_pick_stride];
    if (expert >= 0 && expert < experts) choices[routed++] = {pick, expert, 0};
    else std::fill_n(out + pick * features, features, 0.f);
  }
  group_by_expert(choices, routed, experts, grouped, starts);

  for (i64 expert = 0; expert < experts; expert++) {
    const Choice* group = grouped + starts[expert];
    const i64 count = starts[expert + 1] - starts[expert];
    if (count == 0) continue;
    float* inputs = row_scratch.get<float>(count * (depth + features));
    float* results = inputs + count * depth;
    for_each_row(count, depth, threads, [&](i64 i) {
      std::copy_n(x + group[i].row / top_k * token_stride + group[i].row % top_k * pick_stride, depth, inputs + i * depth);
    });
    multiply(inputs, STACK(stack), expert, results, count, depth, features, NO_ACTIVATION);
    for_each_row(count, features, threads, [&](i64 i) { std::copy_n(results + i * features, features, out + group[i].row * features); });
  }
}

extern "C" void mixture_of_experts(const float* x, i64 x_stride, const float* logits, i64 logits_stride,
                                   STACK_PARAMETERS(gate_up), STACK_PARAMETERS(down), i64 input, float* out, i64 rows,
                                   i64 hidden, i64 inner, i64 experts, i64 top_k, i64 renormalize, i64 activation,
                                   TUNING_PARAMETERS, i64 threads) {
  const Multiplier multiply{input, threads, {TUNING_ARGUMENTS}};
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
    multiply(outer_rows, STACK(gate_up), expert, inner_rows, count, hidden, inner, activation);
    multiply(inner_rows, STACK(down), expert, outer_rows, count, inner, hidden, NO_ACTIVATION);
    for_each_row(count, hidden, threads, [&](i64 i) {
      const float* result = outer_rows + i * hidden;
      float* sum = out + group[i].row * hidden;
      for (i64 j = 0; j < hidden; j += LANES)
        store(sum + j, load(sum + j, hidden - j) + group[i].weight * load(result + j, hidden - j), hidden - j);
    });
  }
}
