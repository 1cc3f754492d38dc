// Matmuls over quantized weights of one CODING, with rows in fp32 or rounded to int8.
#include "quantized_floats.h"
#include "quantized_integers.h"
#include "self_check.h"
#if defined(AMX)
#include "quantized_amx.h"
#endif

namespace {

// The template keeps the products that a coding cannot use out of its library.
template <bool HAS_INTEGER_LEVELS = LEVELS != E4M3> void multiply_quantized(const Problem& p, i64 threads) {
  if constexpr (HAS_INTEGER_LEVELS) {
#if defined(AMX)
    if (!HAS_HALVES && p.input != FLOAT_INPUT && p.rows >= p.tuning.amx_rows) return multiply_all<AmxIntegerProduct>(p, threads);
#endif
    if (p.input != FLOAT_INPUT) return multiply_all<IntegerProduct>(p, threads);
  }
  multiply_all<DecodedProduct>(p, threads);
}

// The level of input k, from one feature's words.
float plain_level(const uint32_t* column, i64 k) {
  auto field = [&](i64 word, int shift, int bits) { return column[(k / BLOCK * BITS + word) * WIDTH] >> (k % 4 * 8 + shift) & ((1 << bits) - 1); };
  const int q = k % BLOCK / 4;
  if (BITS == 8) {
    const int byte = field(q, 0, 8), exponent = byte >> 3 & 15;
    if (LEVELS == LINEAR) return int8_t(byte);
    return std::ldexp((byte & 7) + (exponent ? 8 : 0), std::max(exponent, 1) - 10) * (byte & 128 ? -1 : 1);
  }
  if (BITS == 5 && q < 5) return int(field(q, 0, 5)) - LIFT;
  if (BITS == 5) return int(field(q - 5, 5, 3) | (q < 7 ? field(q - 2, 5, 2) : field(3, 7, 1) | field(4, 7, 1) << 1) << 3) - LIFT;
  const int code = field(q / 2, q % 2 * 4, 4) | (BITS == 6 ? field(4 + q / 4, q % 4 * 2, 2) << 4 : 0);
  return (LEVELS == NORMAL ? LIFTED_NORMAL[code] : LEVELS == E2M1 ? LIFTED_E2M1[code] : code) - LIFT;
}

}  // namespace

// Every stored scale, multiplier, minimum and zero point is 1.
extern "C" bool passes_self_check() {
  using namespace self_check;
  constexpr i64 WORDS = DEPTH / BLOCK * BITS;
  std::vector<uint32_t> words(FEATURES * WORDS);
  for (size_t i = 0; i < words.size(); i++) words[i] = (i * i + i) * 2654435761u >> 7 & (LEVELS == E4M3 ? 0xbf : 0xff) * EACH_BYTE;
  std::vector<uint16_t> scales(FEATURES * DEPTH / BLOCK * SPAN_ENTRIES, SCALING == EXPONENT ? 0x8080 : 0x3c00);
  for (size_t i = 0; IS_NESTED && i < scales.size(); i++)
    if (i / WIDTH % SPAN_ENTRIES > HAS_OFFSETS) scales[i] = 0x0101;
  constexpr int OFFSET = SCALING == MINIMUM ? LIFT + 1 : SCALING == NESTED_MINIMUM ? LIFT - 1 : -HAS_OFFSETS;
  Problem p{};
  p.input = LEVELS == E4M3 ? FLOAT_INPUT : ROUND_INPUT;
  p.weight = words.data(), p.dtype = FLOAT16, p.scales = scales.data(), p.group = BLOCK;
  return agrees(p, multiply_quantized<>, [&](i64 feature, i64 k) {
    return plain_level(&words[feature / WIDTH * WORDS * WIDTH + feature % WIDTH], k) + OFFSET;
  });
}

extern "C" void quantized_linear(MATMUL_PARAMETERS) { multiply_quantized(MATMUL_PROBLEM, threads); }

extern "C" void quantize_activations(const float* x, i64 x_stride, char* out, i64 rows, i64 depth, i64 threads) {
  for_each_row(rows, depth, threads, [&](i64 row) {
    char* to = out + row * ceil_div(depth, BLOCK) * ROUNDED_BYTES;
    for (i64 k = 0; k < depth; k += BLOCK, to += ROUNDED_BYTES) round_block(x + row * x_stride + k, depth - k, to);
  });
}

extern "C" void quantized_rows(const void* weight, i64 dtype, const void* scales, i64 group, const i64* features, float* out,
                               i64 rows, i64 depth, i64 threads) {
  Problem p{};
  p.weight = weight, p.dtype = dtype, p.scales = scales, p.group = group, p.depth = depth;
  for_each_row(rows, depth * WIDTH, threads, [&](i64 row) {
    alignas(64) float wide[NEST * WIDTH];
    for (i64 k = 0; k < depth; k += NEST) {
      const i64 count = std::min<i64>(NEST, depth - k);
      DecodedProduct::widen(p, features[row] / WIDTH, k, count, wide);
      for (i64 i = 0; i < count; i++) out[row * depth + k + i] = wide[i * WIDTH + features[row] % WIDTH];
    }
  });
}
