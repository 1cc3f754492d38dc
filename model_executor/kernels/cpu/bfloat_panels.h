// Reads and writes panels of bf16 weights, in 16 bits or in 12. compilation/ops/bfloat.py has the layouts.
#pragma once

#include <numeric>

#include "matmul.h"
#include "pairs.h"

#if defined(__SSSE3__)
#include "intrinsics.h"
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

constexpr int VECTOR_BYTES = 4 * LANES;
constexpr int STEP_INPUTS = 4;  // a step has two halves, each with one pair of every feature
typedef uint8_t Octets __attribute__((vector_size(VECTOR_BYTES)));

constexpr i64 stored_depth(i64 depth) { return round_up(depth, 32); }

struct PairRow {
  Words halves[2];
};

// Each lane of 16 bytes works by itself, as the instructions do.
#if VECTOR_LANES == 16 && defined(__AVX512BW__) && !defined(PLAIN)
#define BYTEWISE(name, a, b) _mm512_##name##_epi8((__m512i)(a), (__m512i)(b))
INLINE Octets read_table(const uint8_t* from) { return (Octets)_mm512_broadcast_i32x4(read<__m128i>(from)); }
#elif VECTOR_LANES == 8 && defined(__AVX2__) && !defined(PLAIN)
#define BYTEWISE(name, a, b) _mm256_##name##_epi8((__m256i)(a), (__m256i)(b))
INLINE Octets read_table(const uint8_t* from) { return (Octets)_mm256_broadcastsi128_si256(read<__m128i>(from)); }
#else
INLINE Octets read_table(const uint8_t* from) {
  uint8_t copies[VECTOR_BYTES];
  for (int i = 0; i < VECTOR_BYTES; i += 16) std::memcpy(copies + i, from, 16);
  return read<Octets>(copies);
}
#endif

#if defined(BYTEWISE)
INLINE Octets look_up(Octets table, Octets codes) { return (Octets)BYTEWISE(shuffle, table, codes); }
INLINE PairRow join(Octets low, Octets high) { return {{(Words)BYTEWISE(unpacklo, low, high), (Words)BYTEWISE(unpackhi, low, high)}}; }
#elif defined(__aarch64__) && !defined(PLAIN)
INLINE Octets look_up(Octets table, Octets codes) { return vqtbl1q_u8(table, codes); }
INLINE PairRow join(Octets low, Octets high) { return {{(Words)vzip1q_u8(low, high), (Words)vzip2q_u8(low, high)}}; }
#else
__attribute__((noinline, unused)) Octets look_up(Octets table, Octets codes) {
  for (int i = 0; i < VECTOR_BYTES; i++) codes[i] = table[codes[i]];
  return codes;
}
__attribute__((noinline, unused)) PairRow join(Octets low, Octets high) {
  uint16_t values[2][VECTOR_BYTES / 2];
  for (int i = 0; i < VECTOR_BYTES; i++) values[i / 8 % 2][i / 16 * 8 + i % 8] = low[i] | high[i] << 8;
  return read<PairRow>(values);
}
#endif

// Undoes `join`, for the byte of each value that begins at bit `shift`.
INLINE Octets bytes_of(const PairRow& row, int shift) {
  typedef uint16_t Eight __attribute__((vector_size(16)));
  typedef uint8_t EightBytes __attribute__((vector_size(8)));
  EightBytes parts[VECTOR_BYTES / 8];
  UNROLL for (int i = 0; i < VECTOR_BYTES / 8; i++)
    parts[i] = __builtin_convertvector(read<Eight>(reinterpret_cast<const char*>(row.halves + i % 2) + i / 2 * 16) >> shift, EightBytes);
  return read<Octets>(parts);
}

// Walks one panel step by step. Only a step that `next_careful` names needs a CAREFUL read.
template <int BITS> struct Reader;

template <> struct Reader<16> {
  static constexpr i64 STEP_BYTES = 4 * VECTOR_BYTES;
  static i64 header_bytes(i64) { return 0; }

  Reader() = default;
  Reader(const uint8_t* panel, const uint8_t*, i64, i64) : steps(panel) {}

  i64 next_careful(i64) const { return INT64_MAX; }
  template <bool CAREFUL> INLINE PairRow half(i64 step, int which) {
    const uint8_t* from = steps + step * STEP_BYTES + which * sizeof(PairRow);
    return {{read<Words>(from), read<Words>(from + VECTOR_BYTES)}};
  }

  const uint8_t* steps;
};

struct Header {
  uint8_t table[16];
  uint32_t spilled, count;
  // Each is a value's place in the order of the low bytes, and below that its high byte. They are sorted.
  uint32_t corrections[];
};

template <> struct Reader<12> {
  static constexpr i64 STEP_BYTES = 3 * VECTOR_BYTES;
  static i64 header_bytes(i64 depth) { return round_up(sizeof(Header) + depth * WIDTH / 128, 64); }

  Reader() = default;
  Reader(const uint8_t* panel, const uint8_t* own_spill, i64 depth, i64 first_step)
      : steps(panel + header_bytes(depth)), table(panel) {
    const Header& header = *reinterpret_cast<const Header*>(panel);
    spill = header.spilled ? own_spill : nullptr, last = header.corrections + header.count;
    next = first_step ? std::lower_bound(header.corrections, last, first_step * 2 * VECTOR_BYTES << 8) : header.corrections;
  }

  i64 next_careful(i64 step) const { return spill ? step : next == last ? INT64_MAX : (*next >> 8) / (2 * VECTOR_BYTES); }

  template <bool CAREFUL> INLINE PairRow half(i64 step, int which) {
    const uint8_t* from = steps + step * STEP_BYTES;
    const Octets codes = nibbles(from + 2 * VECTOR_BYTES, which);
    Octets high = look_up(read_table(table), codes);
    if constexpr (CAREFUL) {
      if (spill) high = codes | (Octets)((Words)nibbles(spill + step * VECTOR_BYTES, which) << 4);
      for (; next != last && (*next >> 8) / VECTOR_BYTES == 2 * step + which; next++) {
        const Octets places = (Octets)(lane_numbers() * 0x04040404 + 0x03020100);
        high = places == uint8_t((*next >> 8) % VECTOR_BYTES) ? uint8_t(*next) + Octets{} : high;
      }
    }
    return join(read<Octets>(from + which * VECTOR_BYTES), high);
  }

  INLINE static Octets nibbles(const uint8_t* from, int which) { return (Octets)(read<Words>(from) >> 4 * which & 0x0f0f0f0f); }

  const uint8_t *steps, *table, *spill;
  const uint32_t *next, *last;
};

template <int BITS> i64 panel_bytes(i64 depth) {
  return Reader<BITS>::header_bytes(depth) + depth / STEP_INPUTS * Reader<BITS>::STEP_BYTES;
}

// `depth` is the stored one.
template <int BITS> Reader<BITS> open_panel(const void* weight, const void* spill, i64 depth, i64 panel, i64 first_step = 0) {
  return {static_cast<const uint8_t*>(weight) + panel * panel_bytes<BITS>(depth),
          static_cast<const uint8_t*>(spill) + panel * depth * WIDTH / 2, depth, first_step};
}

// Calls body(step, half) for each step up to `end`, where half(reader, which) reads that half of the step.
// The body is built twice, with careful reads and without. A LONG one can afford a branch, and is built once.
template <bool LONG, int BITS, int COUNT, class Body>
INLINE void for_each_step(Reader<BITS> (&readers)[COUNT], i64 step, i64 end, Body body) {
  auto quick = [&](int i, int which) __attribute__((always_inline)) { return readers[i].template half<false>(step, which); };
  auto careful = [&](int i, int which) __attribute__((always_inline)) { return readers[i].template half<true>(step, which); };
  if constexpr (LONG && BITS == 12) {
    static_assert(COUNT == 1);
    _Pragma("GCC unroll 1") for (i64 stop = readers[0].next_careful(step); step < end; step++) {
      PairRow halves[2];
      if (__builtin_expect(step < stop, true)) halves[0] = quick(0, 0), halves[1] = quick(0, 1);
      else halves[0] = careful(0, 0), halves[1] = careful(0, 1), stop = readers[0].next_careful(step + 1);
      body(step, [&](int, int which) __attribute__((always_inline)) { return halves[which]; });
    }
  } else {
    while (step < end) {
      i64 stop = end;
      UNROLL for (int i = 0; i < COUNT; i++) stop = std::min(stop, readers[i].next_careful(step));
      _Pragma("GCC unroll 1") for (; step < stop; step++) body(step, quick);
      if constexpr (BITS == 12)
        if (step < end) body(step, careful), step++;
    }
  }
}

template <int BITS> INLINE void fetch_ahead(const Reader<BITS>& reader, i64 step, i64 ahead) {
  UNROLL for (int line = 0; line < Reader<BITS>::STEP_BYTES; line += 64)
    __builtin_prefetch(reader.steps + step * Reader<BITS>::STEP_BYTES + ahead + line);
}

// Gives the steps in the layout of 16 bits.
template <int BITS> void unpack(Reader<BITS> reader, i64 first, i64 end, PairRow* to, i64 ahead = 1024) {
  Reader<BITS> readers[] = {reader};
  for_each_step<false>(readers, first, end, [&](i64 step, auto half) __attribute__((always_inline)) {
    fetch_ahead(readers[0], step, ahead);
    UNROLL for (int which = 0; which < 2; which++) *to++ = half(0, which);
  });
}

// The table has both signs of the eight commonest magnitudes in a sample.
inline void choose_table(const PairRow* rows, i64 count, uint8_t* table) {
  int seen[128] = {}, order[128];
  const auto* values = reinterpret_cast<const uint16_t*>(rows);
  for (i64 i = 0, stride = count * VECTOR_BYTES / 1024 | 1; i < count * VECTOR_BYTES; i += stride) seen[values[i] >> 8 & 127]++;
  const int commonest = std::max_element(seen + 1, seen + 128) - seen;
  // Of those that the sample missed, the ones just below are the likeliest.
  auto rank = [&](int magnitude) { return seen[magnitude] * 128 - (commonest + 128 - magnitude) % 128; };
  std::iota(order, order + 128, 0);
  std::partial_sort(order, order + 8, order + 128, [&](int a, int b) { return rank(a) > rank(b); });
  for (int i = 0; i < 8; i++) table[i] = order[i], table[8 + i] = order[i] | 128;
}

inline void pack_in_12_bits(const PairRow* rows, i64 depth, uint8_t* panel, uint8_t* spill) {
  Header& header = *reinterpret_cast<Header*>(panel);
  const i64 header_bytes = Reader<12>::header_bytes(depth), room = (header_bytes - sizeof header) / sizeof(uint32_t);
  std::memset(panel, 0, header_bytes);
  choose_table(rows, depth / 2, header.table);
  const Octets table = read_table(header.table);
  auto step_at = [&](i64 step) { return panel + header_bytes + step * Reader<12>::STEP_BYTES; };
  auto write = [](uint8_t* to, Octets bytes) { std::memcpy(to, &bytes, sizeof bytes); };
  for (i64 step = 0; step < depth / STEP_INPUTS; step++) {
    Octets codes[2];
    UNROLL for (int which = 0; which < 2; which++) {
      write(step_at(step) + which * VECTOR_BYTES, bytes_of(rows[2 * step + which], 0));
      const Octets high = bytes_of(rows[2 * step + which], 8);
      codes[which] = (Octets)(high > 127) & 8;
      UNROLL for (uint8_t code = 1; code < 8; code++) codes[which] |= (Octets)((high & 127) == header.table[code]) & code;
      const Octets missed = look_up(table, codes[which]) ^ high;
      uint64_t any = 0;
      UNROLL for (int i = 0; i < VECTOR_BYTES; i += 8) any |= read<uint64_t>(reinterpret_cast<const char*>(&missed) + i);
      for (int i = 0; any && i < VECTOR_BYTES; i++) {
        if (!missed[i]) continue;
        const i64 place = (2 * step + which) * VECTOR_BYTES + i;
        if (header.count == room || place >> 24) header.spilled = true;
        else header.corrections[header.count++] = place << 8 | high[i];
      }
    }
    write(step_at(step) + 2 * VECTOR_BYTES, codes[0] | codes[1] << 4);
  }
  if (!header.spilled) return;
  header.count = 0;
  for (i64 step = 0; step < depth / STEP_INPUTS; step++) {
    const Octets first = bytes_of(rows[2 * step], 8), second = bytes_of(rows[2 * step + 1], 8);
    write(step_at(step) + 2 * VECTOR_BYTES, (first & 15) | second << 4);
    write(spill + step * VECTOR_BYTES, first >> 4 | (second & 0xf0));
  }
}

}  // namespace
