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

// A Dot holds four weights a lane: signed 8-bit codes, or 4-bit ones plus 8. Its sums, of up to 32 inputs, come
// out as if every code were larger by OFFSET.
#if defined(X86) && !defined(VNNI)

template <int BITS> struct Dot;

// 32 products of 15 by 127 just fit two 16-bit sums, so they are widened only once.
template <> struct Dot<4> {
  static constexpr int OFFSET = 8;
  Native codes;

  INLINE explicit Dot(Words words) : codes((Native)words) {}
  INLINE Ints add(Ints sum, Ints x) const { return (Ints)X86(add_epi16)((Native)sum, X86(maddubs_epi16)(codes, (Native)x)); }
  INLINE static Ints total(Ints sum) { return (Ints)X86(madd_epi16)((Native)sum, X86(set1_epi16)(1)); }
};

// Two products of 255 by 127 would overflow 16 bits, so the weight's sign moves to the input.
template <> struct Dot<8> {
  static constexpr int OFFSET = 0;
  Native magnitudes;
#if VECTOR_LANES == 16
  __mmask64 negative;

  INLINE explicit Dot(Words words) : magnitudes(_mm512_abs_epi8((Native)words)), negative(_mm512_movepi8_mask((Native)words)) {}
  INLINE Native with_sign(Native x) const { return _mm512_mask_sub_epi8(x, negative, Native{}, x); }
#else
  Native codes;

  INLINE explicit Dot(Words words) : magnitudes(_mm256_abs_epi8((Native)words)), codes((Native)words) {}
  INLINE Native with_sign(Native x) const { return _mm256_sign_epi8(x, codes); }
#endif
  INLINE Ints add(Ints sum, Ints x) const {
    return sum + (Ints)X86(madd_epi16)(X86(maddubs_epi16)(magnitudes, with_sign((Native)x)), X86(set1_epi16)(1));
  }
  INLINE static Ints total(Ints sum) { return sum; }
};

#elif defined(__ARM_FEATURE_DOTPROD) && !defined(PLAIN)

template <int BITS> struct Dot {
  static constexpr int OFFSET = BITS == 4 ? 8 : 0;
  Words codes;

  INLINE explicit Dot(Words words) : codes(words) {}
  INLINE Ints add(Ints sum, Ints x) const {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(x));
    return sum;
  }
  INLINE static Ints total(Ints sum) { return sum; }
};

#else

template <int BITS> struct Dot {
  static constexpr int OFFSET = BITS == 4 ? 8 : 128;
  Words codes;

  INLINE explicit Dot(Words words) : codes(BITS == 4 ? words : words ^ 0x80808080) {}
  INLINE Ints add(Ints sum, Ints x) const {
#if defined(VNNI)
    return (Ints)VNNI((Native)sum, (Native)codes, (Native)x);
#else
    UNROLL for (int byte = 0; byte < 4; byte++) sum += (Ints)(codes >> 8 * byte & 255) * ((Ints)((Words)x << (24 - 8 * byte)) >> 24);
    return sum;
#endif
  }
  INLINE static Ints total(Ints sum) { return sum; }
};

#endif
