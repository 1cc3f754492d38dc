// Kernels that work on one token's row at a time: norms, gating, rotation and the cache write.
#include <cmath>

#include "row_math.h"
#include "team.h"

namespace {

// May work in place. Not inlined, so that every caller rounds alike.
__attribute__((noinline)) void rotate(const float* x, const float* cos_sin, float* out, i64 head_dim, i64 rotary_dim) {
  const i64 half = rotary_dim / 2;
  for (i64 i = 0; i < half; i += LANES) {
    const i64 left = half - i;
    const Floats cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    const Floats first = load(x + i, left), second = load(x + half + i, left);
    store(out + i, first * cos - second * sin, left);
    store(out + half + i, second * cos + first * sin, left);
  }
  for (i64 i = rotary_dim; i < head_dim; i++) out[i] = x[i];
}

struct Heads {
  const float* data;
  i64 token_stride, head_stride;
  const float* at(i64 token, i64 head) const { return data + token * token_stride + head * head_stride; }
};

struct Cache {
  void *keys, *values;
  i64 dtype, kv_heads, head_dim, block_size;

  void write(i64 slot, i64 head, const float* key, const float* value) const {
    with_cache_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      const i64 dim = head_dim + SCALE_BYTES<T>, key_dim = dim + exponent_features(dtype), offset = slot % block_size;
      const i64 start = (slot / block_size * kv_heads + head) * block_size;
      static thread_local Scratch scratch;
      T *narrow_key = scratch.get<T>(key_dim), *key_column = static_cast<T*>(keys) + start * key_dim + offset;
      T* narrow_value = static_cast<T*>(values) + (start + offset) * dim;
      if (dtype == SCALED_FLOAT16) {
        Half* half_key = reinterpret_cast<Half*>(narrow_key);
        store(half_key + dim, Floats{scale_down(key, half_key), scale_down(value, reinterpret_cast<Half*>(narrow_value))}, 2);
      } else {
        narrow(key, narrow_key), narrow(value, narrow_value);
      }
      for (i64 d = 0; d < key_dim; d++) key_column[d * block_size] = narrow_key[d];
    });
  }

  // Returns the exponent that compilation/ops/cache.py describes.
  float scale_down(const float* x, Half* to) const {
    const float most = largest_magnitude(x, head_dim);
    const bool fits = (most >= 0x1p-12f && most <= largest(Half{})) || most == 0 || !std::isfinite(most);
    const int exponent = fits ? 0 : std::max(std::ilogb(most) - 14, -126);
    const float factor = fits ? 1 : std::ldexp(1.f, -exponent);
    for (i64 d = 0; d < head_dim; d += LANES) store(to + d, load(x + d, head_dim - d) * factor, head_dim - d);
    return exponent;
  }

  template <class T> void narrow(const float* x, T* to) const {
    for (i64 d = 0; d < head_dim; d += LANES)
      store(to + d, clamp(load(x + d, head_dim - d), -largest(T{}), largest(T{})), head_dim - d);
  }

  void narrow(const float* x, int8_t* to) const {
    const float scale = round_to_int8(x, head_dim, to);
    std::memcpy(to + head_dim, &scale, sizeof scale);
  }
};

}  // namespace

extern "C" void rms_norm(const float* x, i64 token_stride, i64 head_stride, const float* weight, float* out, i64 tokens,
                         i64 heads, i64 size, i64 threads, float eps) {
  const Heads rows{x, token_stride, head_stride};
  for_each_row(tokens, heads * size, threads, [&](i64 token) {
    for (i64 head = 0; head < heads; head++)
      normalise(rows.at(token, head), weight, out + (token * heads + head) * size, size, eps);
  });
}

extern "C" void add_rms_norm(const float* x, i64 x_stride, const float* residual, i64 residual_stride,
                             const float* weight, float* out, float* total, i64 tokens, i64 size, i64 threads, float eps) {
  for_each_row(tokens, size, threads, [&](i64 token) {
    const float *a = x + token * x_stride, *b = residual + token * residual_stride;
    float* sum = total + token * size;
    for (i64 i = 0; i < size; i += LANES) store(sum + i, load(a + i, size - i) + load(b + i, size - i), size - i);
    normalise(sum, weight, out + token * size, size, eps);
  });
}

extern "C" void gated_activation(const float* x, i64 x_stride, float* out, i64 tokens, i64 size, i64 activation,
                                 i64 threads) {
  for_each_row(tokens, size, threads, [&](i64 token) {
    const float *gate = x + token * x_stride, *up = gate + size;
    for (i64 i = 0; i < size; i += LANES)
      store(out + token * size + i, activate(load(gate + i, size - i), activation) * load(up + i, size - i), size - i);
  });
}

extern "C" void rotary_embedding(const float* x, i64 token_stride, i64 head_stride, const i64* positions,
                                 const float* cos_sin, float* out, i64 tokens, i64 heads, i64 head_dim, i64 rotary_dim,
                                 i64 threads) {
  const Heads rows{x, token_stride, head_stride};
  for_each_row(tokens, heads * head_dim, threads, [&](i64 token) {
    for (i64 head = 0; head < heads; head++)
      rotate(rows.at(token, head), cos_sin + positions[token] * rotary_dim, out + (token * heads + head) * head_dim,
             head_dim, rotary_dim);
  });
}

extern "C" void write_kv_cache(const float* key, i64 key_token_stride, i64 key_head_stride, const float* value,
                               i64 value_token_stride, i64 value_head_stride, void* key_cache, void* value_cache,
                               i64 dtype, i64 kv_heads, i64 head_dim, i64 block_size, const i64* slots, i64 tokens,
                               i64 threads) {
  const Heads keys{key, key_token_stride, key_head_stride}, values{value, value_token_stride, value_head_stride};
  const Cache cache{key_cache, value_cache, dtype, kv_heads, head_dim, block_size};
  for_each_row(tokens, 2 * kv_heads * head_dim, threads, [&](i64 token) {
    if (slots[token] < 0) return;
    for (i64 head = 0; head < kv_heads; head++) cache.write(slots[token], head, keys.at(token, head), values.at(token, head));
  });
}

extern "C" void rope_and_cache(const float* query, i64 query_token_stride, i64 query_head_stride, const float* key,
                               i64 key_token_stride, i64 key_head_stride, const float* value, i64 value_token_stride,
                               i64 value_head_stride, void* key_cache, void* value_cache, i64 dtype, i64 kv_heads,
                               i64 head_dim, i64 block_size, const i64* slots, const i64* positions, const float* cos_sin,
                               const float* query_norm, const float* key_norm, float* out, i64 tokens, i64 heads,
                               i64 rotary_dim, i64 threads, float eps) {
  const Heads queries{query, query_token_stride, query_head_stride}, keys{key, key_token_stride, key_head_stride};
  const Heads values{value, value_token_stride, value_head_stride};
  const Cache cache{key_cache, value_cache, dtype, kv_heads, head_dim, block_size};
  for_each_row(tokens, (heads + 2 * kv_heads) * head_dim, threads, [&](i64 token) {
    auto prepare = [&](const float* x, const float* norm, float* to) {
      if (norm) normalise(x, norm, to, head_dim, eps);
      rotate(norm ? to : x, cos_sin + positions[token] * rotary_dim, to, head_dim, rotary_dim);
    };
    for (i64 head = 0; head < heads; head++)
      prepare(queries.at(token, head), query_norm, out + (token * heads + head) * head_dim);
    if (slots[token] < 0) return;
    static thread_local Scratch scratch;
    float* rotated = scratch.get<float>(head_dim);
    for (i64 head = 0; head < kv_heads; head++) {
      prepare(keys.at(token, head), key_norm, rotated);
      cache.write(slots[token], head, rotated, values.at(token, head));
    }
  });
}
