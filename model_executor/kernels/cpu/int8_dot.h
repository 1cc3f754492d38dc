// Dot products of four 8-bit pairs in each 32-bit lane, exact on every instruction set.
#pragma once

#include "vec.h"

#if VECTOR_LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Native;
#elif VECTOR_LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
typedef __m256i Native;
#endif

#if VECTOR_LANES == 16 && defined(__AVX512VNNI__)
#define VNNI _mm512_dpbusd_epi32
#elif VECTOR_LANES == 8 && defined(__AVXVNNI__)
#define VNNI _mm256_dpbusd_avx_epi32
#endif

#if defined(__ARM_FEATURE_DOTPROD) && !defined(PLAIN)
#define SDOT
#endif

#if defined(X86) || defined(SDOT)
#define UNROLL_DOTS UNROLL
#else
#define UNROLL_DOTS _Pragma("GCC unroll 1")
#endif

// A sum begins at `start`, takes four products a lane with each `add`, and is read with `total`. The inputs are
// signed. The first two products of a lane count as low, and the other two as high.
//
// `add` takes weights from 0 to 127. `add_bytes` takes any byte, which is signed if SIGNED_BYTES, and its sum
// needs no `total`.
namespace dot {

#if defined(X86) && !defined(VNNI)

// In `add`, the low and the high products have a 16-bit sum each. That may wrap on the way, but its end must fit.
constexpr bool SIGNED_BYTES = true;

INLINE int32_t start(int32_t low, int32_t high) { return uint16_t(low) | uint32_t(high) << 16; }
INLINE Ints add(Ints sum, Words weights, Ints x) {
  sum = (Ints)X86(add_epi16)((Native)sum, X86(maddubs_epi16)((Native)weights, (Native)x));
  asm volatile("" : "+v"(sum));  // or GCC regroups the additions, and runs out of registers
  return sum;
}
INLINE Ints multiplier(Ints factor) { return (factor & 0xffff) | (Ints)((Words)factor << 16); }
INLINE Ints total(Ints sum, Ints multiplier) { return (Ints)X86(madd_epi16)((Native)sum, (Native)multiplier); }

// Two products of 255 by 127 would overflow 16 bits, so the weight's sign moves to the input.
INLINE Ints add_bytes(Ints sum, Words weights, Ints x) {
#if VECTOR_LANES == 16
  const Native with_sign = _mm512_mask_sub_epi8((Native)x, _mm512_movepi8_mask((Native)weights), Native{}, (Native)x);
#else
  const Native with_sign = _mm256_sign_epi8((Native)x, (Native)weights);
#endif
  sum += (Ints)X86(madd_epi16)(X86(maddubs_epi16)(X86(abs_epi8)((Native)weights), with_sign), X86(set1_epi16)(1));
  asm volatile("" : "+v"(sum));
  return sum;
}

#else

#if defined(SDOT)
constexpr bool SIGNED_BYTES = true;
#else
constexpr bool SIGNED_BYTES = false;
#endif

INLINE int32_t start(int32_t low, int32_t high) { return low + high; }
INLINE Ints add(Ints sum, Words weights, Ints x) {
#if defined(SDOT)
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(x));
#elif defined(VNNI)
  sum = (Ints)VNNI((Native)sum, (Native)weights, (Native)x);
#else
  UNROLL for (int byte = 0; byte < 4; byte++) sum += (Ints)(weights >> 8 * byte & 255) * ((Ints)((Words)x << (24 - 8 * byte)) >> 24);
#endif
  return sum;
}
INLINE Ints add_bytes(Ints sum, Words weights, Ints x) { return add(sum, weights, x); }
INLINE Ints multiplier(Ints factor) { return factor; }
INLINE Ints total(Ints sum, Ints multiplier) { return sum * multiplier; }

#endif

}  // namespace dot

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
#if defined(X86) && VECTOR_LANES == 16
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (Native)indices);
#elif defined(X86)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (Native)indices);
#elif defined(__aarch64__) && !defined(PLAIN)
  asm("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(indices) : "w"(read<Words>(table)));
  return indices;
#else
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<Words>(bytes);
#endif
}
