// Kernels that work on one token's row at a time: lookup, norms, gating, softcap, rotation and the cache write.
#include <cmath>
#include <exception>

#include "row_math.h"
#include "team.h"

namespace {

// Of a head's features, `size` turn, from `offset` on.
struct Rotation {
  i64 head_dim, size, interleaved, offset;
};

// May work in place. Not inlined, so that every caller rounds alike.
__attribute__((noinline)) void rotate(const float* x, const float* cos_sin, float* out, const Rotation& rotation) {
  const auto [head_dim, size, interleaved, offset] = rotation;
  for (i64 i = 0; i < offset; i++) out[i] = x[i];
  for (i64 i = offset + size; i < head_dim; i++) out[i] = x[i];
  x += offset, out += offset;
  const i64 half = size / 2;
  if (interleaved) {
    for (i64 i = 0; i < half; i++) {
      const float cos = cos_sin[i], sin = cos_sin[half + i], first = x[2 * i], second = x[2 * i + 1];
      out[2 * i] = first * cos - second * sin, out[2 * i + 1] = second * cos + first * sin;
    }
    return;
  }
  for (i64 i = 0; i < half; i += LANES) {
    const i64 left = half - i;
    const Floats cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    const Floats first = load(x + i, left), second = load(x + half + i, left);
    store(out + i, first * cos - second * sin, left);
    store(out + half + i, second * cos + first * sin, left);
  }
}

struct Heads {
  const float* data;
  i64 token_stride, head_stride;
  const float* at(i64 token, i64 head) const { return data + token * token_stride + head * head_stride; }
};

struct Cache {
  void *keys, *values;
  i64 dtype, kv_heads, head_dim, value_dim, block_size;

  void write(i64 slot, i64 head, const float* key, const float* value) const {
    with_cache_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      const i64 dim = head_dim * (dtype == DOUBLE_INT8 ? 2 : 1) + SCALE_BYTES<T>;
      const i64 key_dim = dim + exponent_features(dtype), offset = slot % block_size;
      const i64 start = (slot / block_size * kv_heads + head) * block_size;
      static thread_local Scratch scratch;
      T *narrow_key = scratch.get<T>(key_dim), *key_column = static_cast<T*>(keys) + start * key_dim + offset;
      T* narrow_value = static_cast<T*>(values) + (start + offset) * (value_dim + SCALE_BYTES<T>);
      if (dtype == SCALED_FLOAT16) {
        Half *half_key = reinterpret_cast<Half*>(narrow_key), *half_value = reinterpret_cast<Half*>(narrow_value);
        store(half_key + dim, Floats{scale_down(key, head_dim, half_key), scale_down(value, value_dim, half_value)}, 2);
      } else if (dtype == DOUBLE_INT8) {
        narrow_twice(key, head_dim, reinterpret_cast<int8_t*>(narrow_key)), narrow(value, value_dim, narrow_value);
      } else {
        narrow(key, head_dim, narrow_key), narrow(value, value_dim, narrow_value);
      }
      for (i64 d = 0; d < key_dim; d++) key_column[d * block_size] = narrow_key[d];
    });
  }

  // Returns the exponent that compilation/ops/cache.py describes.
  static float scale_down(const float* x, i64 size, Half* to) {
    const float most = largest_magnitude(x, size);
    const bool fits = (most >= 0x1p-12f && most <= largest(Half{})) || most == 0 || !std::isfinite(most);
    const int exponent = fits ? 0 : std::max(std::ilogb(most) - 14, -126);
    const float factor = fits ? 1 : std::ldexp(1.f, -exponent);
    for (i64 d = 0; d < size; d += LANES) store(to + d, load(x + d, size - d) * factor, size - d);
    return exponent;
  }

  template <class T> static void narrow(const float* x, i64 size, T* to) {
    for (i64 d = 0; d < size; d += LANES)
      store(to + d, clamp(load(x + d, size - d), -largest(T{}), largest(T{})), size - d);
  }

  static void narrow(const float* x, i64 size, int8_t* to) {
    const float scale = round_to_int8(x, size, to);
    std::memcpy(to + size, &scale, sizeof scale);
  }

  static void narrow(const float* x, i64 size, Fp8* to) {
    const float scale = round_to_fp8(x, size, to);
    std::memcpy(to + size, &scale, sizeof scale);
  }

  static void narrow_twice(const float* x, i64 size, int8_t* to) {
    const float scale = round_to_int8(x, size, to), factor = scale > 1e-32f ? 1 / scale : 0;
    for (i64 d = 0; d < size; d++) to[size + d] = std::lrint(std::clamp((x[d] * factor - to[d]) * FINE_STEPS, -127.f, 127.f));
    std::memcpy(to + 2 * size, &scale, sizeof scale);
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

extern "C" void layer_norm(const float* x, i64 x_stride, const float* weight, const float* bias, float* out, i64 tokens,
                           i64 size, i64 threads, float eps) {
  for_each_row(tokens, size, threads,
               [&](i64 token) { standardise(x + token * x_stride, weight, bias, out + token * size, size, eps); });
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

extern "C" void table_rows(const void* table, i64 dtype, i64 count, i64 id_stride, const i64* ids, float* out, i64 tokens,
                           i64 size, i64 threads) {
  struct OutOfRange : std::exception {
    const char* what() const noexcept override { return "an index is out of range for its embedding"; }
  };
  for (i64 token = 0; token < tokens; token++)
    if (ids[token * id_stride] < 0 || ids[token * id_stride] >= count) throw OutOfRange();
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    for_each_row(tokens, size, threads, [&](i64 token) {
      const T* row = static_cast<const T*>(table) + ids[token * id_stride] * size;
      i64 i = 0;
      for (; i + LANES <= size; i += LANES) store(out + token * size + i, load(row + i));
      T rest[LANES] = {};
      std::memcpy(rest, row + i, (size - i) * sizeof(T));
      store(out + token * size + i, load(rest), size - i);
    });
  });
}

extern "C" void softcap(const float* x, i64 x_stride, float* out, i64 tokens, i64 size, i64 threads, float cap) {
  constexpr i64 STRETCH = 4096;  // one row of logits is work for all threads
  const i64 stretches = ceil_div(size, STRETCH);
  for_each_row(tokens * stretches, std::min(size, STRETCH), threads, [&](i64 task) {
    const i64 token = task / stretches, first = task % stretches * STRETCH;
    for (i64 i = first; i < std::min(size, first + STRETCH); i += LANES)
      store(out + token * size + i, tanh(load(x + token * x_stride + i, size - i) / cap) * cap, size - i);
  });
}

extern "C" void rotary_embedding(const float* x, i64 token_stride, i64 head_stride, const i64* positions,
                                 const float* cos_sin, float* out, i64 tokens, i64 heads, i64 head_dim, i64 rotary_dim,
                                 i64 interleaved, i64 offset, i64 threads) {
  const Heads rows{x, token_stride, head_stride};
  for_each_row(tokens, heads * head_dim, threads, [&](i64 token) {
    for (i64 head = 0; head < heads; head++)
      rotate(rows.at(token, head), cos_sin + positions[token] * rotary_dim, out + (token * heads + head) * head_dim,
             {head_dim, rotary_dim, interleaved, offset});
  });
}

extern "C" void write_kv_cache(const float* key, i64 key_token_stride, i64 key_head_stride, const float* value,
                               i64 value_token_stride, i64 value_head_stride, void* key_cache, void* value_cache,
                               i64 dtype, i64 kv_heads, i64 head_dim, i64 value_dim, i64 block_size, const i64* slots,
                               i64 tokens, i64 threads) {
  const Heads keys{key, key_token_stride, key_head_stride}, values{value, value_token_stride, value_head_stride};
  const Cache cache{key_cache, value_cache, dtype, kv_heads, head_dim, value_dim, block_size};
  for_each_row(tokens, 2 * kv_heads * head_dim, threads, [&](i64 token) {
    if (slots[token] < 0) return;
    for (i64 head = 0; head < kv_heads; head++) cache.write(slots[token], head, keys.at(token, head), values.at(token, head));
  });
}

extern "C" void rope_and_cache(const float* query, i64 query_token_stride, i64 query_head_stride, const float* key,
                               i64 key_token_stride, i64 key_head_stride, const float* value, i64 value_token_stride,
                               i64 value_head_stride, void* key_cache, void* value_cache, i64 dtype, i64 kv_heads,
                               i64 head_dim, i64 value_dim, i64 block_size, const i64* slots, const i64* positions,
                               const float* cos_sin, const float* query_norm, const float* key_norm, float* out, i64 tokens,
                               i64 heads, i64 rotary_dim, i64 interleaved, i64 offset, i64 threads, float eps) {
  const Heads queries{query, query_token_stride, query_head_stride}, keys{key, key_token_stride, key_head_stride};
  const Heads values{value, value_token_stride, value_head_stride};
  const Cache cache{key_cache, value_cache, dtype, kv_heads, head_dim, value_dim, block_size};
  for_each_row(tokens, (heads + 2 * kv_heads) * head_dim, threads, [&](i64 token) {
    if (token + 1 < tokens) {
      for (i64 head = 0; head < heads; head++) fetch_all(queries.at(token + 1, head), head_dim);
      fetch_all(out + (token + 1) * heads * head_dim, heads * head_dim);
      for (i64 head = 0; head < kv_heads; head++) fetch_all(keys.at(token + 1, head), head_dim), fetch_all(values.at(token + 1, head), value_dim);
    }
    auto prepare = [&](const float* x, const float* norm, float* to) {
      if (norm) normalise(x, norm, to, head_dim, eps);
      rotate(norm ? to : x, cos_sin + positions[token] * rotary_dim, to, {head_dim, rotary_dim, interleaved, offset});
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
