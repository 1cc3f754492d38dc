// Reads panels of quantized weights (see compilation/ops/quantized.py). A library is built for one CODING.
#pragma once

#include "int8_dot.h"
#include "matmul.h"

namespace {

enum Levels { LINEAR, NORMAL, E2M1, E4M3 };
enum Scaling { SCALE, MINIMUM, ZERO_POINT, EXPONENT, NESTED, NESTED_HALVES, NESTED_MINIMUM };

constexpr int BITS = CODING & 31;
constexpr Levels LEVELS = Levels(CODING >> 5 & 7);
constexpr Scaling SCALING = Scaling(CODING >> 8 & 7);
constexpr int BLOCK = 32, QUADS = BLOCK / 4, NEST = 256;
constexpr bool IS_NESTED = SCALING >= NESTED, HAS_HALVES = SCALING == NESTED_HALVES;
constexpr bool HAS_OFFSETS = SCALING == MINIMUM || SCALING == ZERO_POINT || SCALING == NESTED_MINIMUM;
constexpr int SPAN_ENTRIES = SCALING == NESTED ? 5 : HAS_HALVES ? 9 : SCALING == NESTED_MINIMUM ? 10 : 1 + HAS_OFFSETS;
// Added to a level, it gives an unsigned byte.
constexpr int LIFT = LEVELS == NORMAL ? 128 : LEVELS == E2M1 ? 16 : 1 << (BITS - 1);
constexpr uint32_t EACH_BYTE = 0x01010101;

constexpr uint8_t LIFTED_NORMAL[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t LIFTED_E2M1[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// A weight is its lifted level times `scale`, plus `lowest`. With halves, the multiplier of its half scales both.
struct Factors {
  Floats scale, lowest;
  Ints multipliers[2];
};

// Walks the blocks of a few panels side by side. Vector c holds half of a panel's features.
class Walk {
 public:
  static constexpr int BLOCK_BYTES = BITS * WIDTH * 4;

  static const char* at(const Problem& p, i64 visit, i64 k) {
    return static_cast<const char*>(p.weight) + (p.stored_panel(visit) * ceil_div(p.depth, BLOCK) + k / BLOCK) * BLOCK_BYTES;
  }

  Walk(const Problem& p, i64 first_visit, i64 count, i64 k) : count(count), half_(p.dtype == FLOAT16), ahead_(p.tuning.prefetch_bytes) {
    const i64 span = IS_NESTED ? NEST : p.group;
    span_blocks_ = span / BLOCK, block_ = k % span / BLOCK;
    for (i64 i = 0; i < count; i++) {
      words_[i] = at(p, first_visit + i, k);
      scales_[i] = static_cast<const char*>(p.scales) + (p.stored_panel(first_visit + i) * ceil_div(p.depth, span) + k / span) * span_bytes();
    }
  }

  // One block of one panel.
  struct Here {
    const char *words, *scales;
    i64 block;
    bool half;

    // Four inputs of each feature, as lifted levels.
    INLINE Words quad(int c, int q) const {
      if (BITS == 8) return word(c, q) ^ 0x80 * EACH_BYTE;
      if (BITS == 5) {
        if (q < 5) return word(c, q) & 31 * EACH_BYTE;
        const Words low = word(c, q - 5) >> 5 & 7 * EACH_BYTE;
        if (q < 7) return low | (word(c, q - 2) >> 2 & 24 * EACH_BYTE);
        return low | (word(c, 3) >> 4 & 8 * EACH_BYTE) | (word(c, 4) >> 3 & 16 * EACH_BYTE);
      }
      const Words low = word(c, q / 2) >> q % 2 * 4 & 15 * EACH_BYTE;
      if (LEVELS != LINEAR) return look_up(LEVELS == NORMAL ? LIFTED_NORMAL : LIFTED_E2M1, low);
      if (BITS == 4) return low;
      const int shift = q % 4 * 2 - 4;
      const Words high = word(c, 4 + q / 4);
      return low | ((shift < 0 ? high << -shift : high >> shift) & 48 * EACH_BYTE);
    }

    INLINE Factors factors(int c) const {
      Factors f;
      if constexpr (IS_NESTED) {
        const Ints pair = load_shorts(entry<int16_t>(c, SCALING == NESTED ? 1 + block / 2 : 1 + HAS_OFFSETS + block));
        f.multipliers[0] = (Ints)((Words)pair << (SCALING == NESTED ? 24 - block % 2 * 8 : 24)) >> 24, f.multipliers[1] = pair >> 8;
        f.scale = load(entry<Half>(c, 0));
        if (!HAS_HALVES) f.scale *= __builtin_convertvector(f.multipliers[0], Floats);
        if (HAS_OFFSETS) f.lowest = -load(entry<Half>(c, 1)) * __builtin_convertvector(f.multipliers[1], Floats);
      } else if constexpr (SCALING == EXPONENT) {
        f.scale = (Floats)(((Words)widen(entry<int8_t>(c, 0)) & 255) << 23) * 0.5f;
      } else {
        f.scale = number(c, 0);
        if (HAS_OFFSETS) f.lowest = SCALING == MINIMUM ? number(c, 1) : -(number(c, 1) + float(LIFT)) * f.scale;
      }
      if (!HAS_OFFSETS) f.lowest = f.scale * float(-LIFT);
      return f;
    }

    INLINE Words word(int c, int index) const { return read<Words>(words + (index * WIDTH + c * LANES) * 4); }
    template <class T> INLINE const T* entry(int c, i64 index) const { return reinterpret_cast<const T*>(scales) + index * WIDTH + c * LANES; }
    INLINE Floats number(int c, int index) const { return half ? load(entry<Half>(c, index)) : load(entry<float>(c, index)); }

    INLINE static Ints load_shorts(const int16_t* from) {
#if defined(X86)
      typedef long long HalfNative __attribute__((vector_size(LANES * 2)));
      return (Ints)X86(cvtepi16_epi32)(read<HalfNative>(from));
#else
      return (Ints)(__builtin_convertvector(read<Shorts>(from), Words) << 16) >> 16;
#endif
    }
  };

  // Also fetches what comes later in that panel.
  INLINE Here here(i64 panel) const {
    const Here found{words_[panel] + word_offset_, scales_[panel] + scale_offset_, block_, half_};
    UNROLL for (int line = 0; line < BLOCK_BYTES; line += 64) __builtin_prefetch(found.words + ahead_ + line);
    fetch_scales(panel, IS_NESTED ? 1 : 4);
    return found;
  }

  INLINE void fetch_scales(i64 panel, i64 spans_ahead) const {
    constexpr int BYTES_A_BLOCK = IS_NESTED ? SPAN_ENTRIES * WIDTH * 2 / (NEST / BLOCK) : 0;
    const char* later = scales_[panel] + scale_offset_ + spans_ahead * span_bytes() + block_ * BYTES_A_BLOCK;
    __builtin_prefetch(later);
    if (HAS_OFFSETS && span_bytes() > (IS_NESTED ? 512 : 64)) __builtin_prefetch(later + 64);
  }

  INLINE void next_block() {
    const bool new_span = ++block_ == (IS_NESTED ? NEST / BLOCK : span_blocks_);
    word_offset_ += BLOCK_BYTES, scale_offset_ += new_span ? span_bytes() : 0, block_ = new_span ? 0 : block_;
  }

  const i64 count;

 private:
  INLINE i64 span_bytes() const { return SPAN_ENTRIES * WIDTH * (SCALING == EXPONENT ? 1 : IS_NESTED || half_ ? 2 : 4); }

  const bool half_;
  const i64 ahead_;
  const char *words_[MAX_STREAMS], *scales_[MAX_STREAMS];
  i64 span_blocks_, block_, word_offset_ = 0, scale_offset_ = 0;
};

}  // namespace
