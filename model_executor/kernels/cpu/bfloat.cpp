// The matmul over bf16 weights. It is built for one WEIGHT_BITS, and with ROUND_ROWS or without.
#include "bfloat_tiles.h"
#include "self_check.h"

#if defined(AMX)
#include "bfloat_amx.h"
using Product = AmxProduct<WEIGHT_BITS>;
#else
using Product = BFloatProduct<WEIGHT_BITS, std::conditional_t<ROUND_ROWS, PairRows, FloatRows>>;
#endif

extern "C" void bfloat_linear(MATMUL_PARAMETERS) { multiply_all<Product>(MATMUL_PROBLEM, threads); }

extern "C" bool passes_self_check() {
  using namespace self_check;
  // Some need a correction, and the last panel has so many that it spills.
  auto weight_at = [](i64 feature, i64 k) { return small(feature, k) * (k % 97 == 0 && feature == 3 ? 0x1p-20f : 1); };
  auto spread = [&](i64 feature, i64 k) { return feature < FEATURES - WIDTH ? weight_at(feature, k) : std::ldexp(small(feature, k), -2 * (k % 12)); };
  Scratch pairs, packed, spilled;
  uint8_t* weight = packed.get<uint8_t>(FEATURES / WIDTH * panel_bytes<WEIGHT_BITS>(DEPTH));
  uint8_t* spill = spilled.get<uint8_t>(FEATURES * DEPTH / 2);
  for (i64 panel = 0; panel < FEATURES / WIDTH; panel++) {
    uint8_t* to = weight + panel * panel_bytes<WEIGHT_BITS>(DEPTH);
    uint16_t* values = WEIGHT_BITS == 16 ? reinterpret_cast<uint16_t*>(to) : pairs.get<uint16_t>(DEPTH * WIDTH);
    for (i64 i = 0; i < DEPTH * WIDTH; i++) {
      const float value = spread(panel * WIDTH + i / 2 % WIDTH, i / 2 / WIDTH * 2 + i % 2);
      values[i] = read<uint32_t>(&value) >> 16;
    }
    if (WEIGHT_BITS == 12) pack_in_12_bits(reinterpret_cast<PairRow*>(values), DEPTH, to, spill + panel * DEPTH * WIDTH / 2);
  }
  Problem p{};
  p.weight = weight, p.scales = spill;
  return agrees(p, multiply_all<Product>, spread);
}
