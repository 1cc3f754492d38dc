// The tile instructions of Intel's AMX or, under AMX_MODEL, a model of them that follows Intel's manual.
#pragma once

#include "vec.h"

#if defined(AMX_MODEL)
#include <cstdlib>
#else
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace amx {
namespace {

static_assert(LANES == 16, "a row of a tile is one vector");
constexpr int ROWS = 16;

struct alignas(64) Config {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  void set(int tile, int height, int width) { rows[tile] = height, row_bytes[tile] = width; }
};

#if !defined(AMX_MODEL)

// Linux kills a process that uses the tiles without asking.
inline bool permit() {
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

// GCC's own wrappers do not say that they touch memory.
INLINE void configure(const Config& config) { asm volatile("ldtilecfg (%0)" ::"r"(&config) : "memory"); }
INLINE void release() { asm volatile("tilerelease"); }
template <int T> INLINE void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(T)); }
template <int T> INLINE void load(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}
template <int T> INLINE void store(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(T) : "memory");
}
template <int SUMS, int X, int WEIGHTS> INLINE void add_bfloat() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(WEIGHTS), "i"(X), "i"(SUMS));
}
template <int SUMS, int X, int WEIGHTS> INLINE void add_int8() {
  asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(WEIGHTS), "i"(X), "i"(SUMS));
}

#else

thread_local Config shape;
thread_local char tiles[8][ROWS][64];

// Where the processor would raise an exception.
inline void require(bool holds) {
  if (!holds) std::abort();
}

inline bool permit() { return true; }
inline void configure(const Config& config) {
  for (int tile = 0; tile < 16; tile++) require(config.rows[tile] <= (tile < 8 ? ROWS : 0) && config.row_bytes[tile] <= 64);
  shape = config;
}
inline void release() { shape = {}; }
template <int T> void zero() {
  require(shape.rows[T]);
  std::memset(tiles[T], 0, sizeof tiles[T]);
}
template <int T> void load(const void* from, i64 stride) {
  zero<T>();
  for (int r = 0; r < shape.rows[T]; r++) std::memcpy(tiles[T][r], static_cast<const char*>(from) + r * stride, shape.row_bytes[T]);
}
template <int T> void store(void* to, i64 stride) {
  require(shape.rows[T]);
  for (int r = 0; r < shape.rows[T]; r++) std::memcpy(static_cast<char*>(to) + r * stride, tiles[T][r], shape.row_bytes[T]);
}

// term(x, weights, i) is the product of the values number i in each word.
template <class Vector, int SUMS, int X, int WEIGHTS, int VALUES, class Term> void add(Term term) {
  require(shape.rows[SUMS] && shape.rows[SUMS] == shape.rows[X] && shape.row_bytes[X] == 4 * shape.rows[WEIGHTS] &&
          shape.row_bytes[SUMS] == shape.row_bytes[WEIGHTS]);
  for (int r = 0; r < shape.rows[SUMS]; r++) {
    Vector totals[VALUES] = {};
    for (int k = 0; k < shape.rows[WEIGHTS]; k++)
      for (int i = 0; i < VALUES; i++) totals[i] += term(read<uint32_t>(tiles[X][r] + 4 * k) + Words{}, read<Words>(tiles[WEIGHTS][k]), i);
    for (int i = 1; i < VALUES; i++) totals[0] += totals[i];
    totals[0] += read<Vector>(tiles[SUMS][r]);
    std::memcpy(tiles[SUMS][r], totals, 64);
  }
}
template <int SUMS, int X, int WEIGHTS> void add_bfloat() {
  add<Floats, SUMS, X, WEIGHTS, 2>([](Words x, Words w, int i) { return (Floats)(x >> 16 * i << 16) * (Floats)(w >> 16 * i << 16); });
}
template <int SUMS, int X, int WEIGHTS> void add_int8() {
  add<Ints, SUMS, X, WEIGHTS, 4>([](Words x, Words w, int i) { return ((Ints)(x << 8 * i) >> 24) * ((Ints)(w << 8 * i) >> 24); });
}

#endif

// Other libraries in the process may use the tiles too, so a thread sets them up for each matmul.
template <Config (*make)()> struct InUse {
  InUse() { configure(make()); }
  ~InUse() { release(); }
};

}  // namespace
}  // namespace amx
