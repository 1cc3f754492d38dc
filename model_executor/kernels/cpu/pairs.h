// bf16 values in pairs: a word holds two that are neighbours in K, the first in its low half.
#pragma once

#include "vec.h"

#if defined(BFLOAT_DOTS) && !defined(__AVX512BF16__) && !defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#error "this compiler does not know the processor's bf16 instructions"
#endif

struct Pair { uint32_t bits; };

INLINE Floats first_of(Words pairs) { return (Floats)(pairs << 16); }
INLINE Floats second_of(Words pairs) { return (Floats)(pairs & 0xffff0000); }

INLINE void store_rounded(BFloat* to, Floats first, Floats second) {
#if defined(BFLOAT_DOTS) && defined(__x86_64__)
  const __m512bh both = _mm512_cvtne2ps_pbh(second, first);
  std::memcpy(to, &both, sizeof both);
#else
  store(to, first), store(to + LANES, second);
#endif
}

// Adds both products of each lane's pairs.
INLINE Floats add_pairs(Floats sum, Words weights, Words x) {
#if defined(BFLOAT_DOTS) && defined(__x86_64__)
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)x);
#elif defined(BFLOAT_DOTS)
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(weights), "w"(x));
  return sum;
#else
  // A model of vdpbf16ps, but for its flushing of denormals. The products are exact.
  return (sum + second_of(weights) * second_of(x)) + first_of(weights) * first_of(x);
#endif
}
