// Matmuls over int8 and int4 weights (see compilation/ops/quantized.py), with rows in fp32 or rounded to int8.
#include "float_tiles.h"
#include "int8_dot.h"
#include "self_check.h"
#if defined(AMX)
#include "quantized_amx.h"
#endif

namespace {

constexpr int BLOCK = 32;  // inputs that share an activation's scale; a weight's group is a multiple of it
constexpr int ROUNDED_BYTES = BLOCK + sizeof(float);

// Walks the blocks of a few panels.
template <int BITS> struct Panels {
  static constexpr int PER_WORD = 32 / BITS, BLOCK_WORDS = BLOCK / PER_WORD;

  static const uint32_t* at(const Problem& p, i64 visit, i64 k) {
    return static_cast<const uint32_t*>(p.weight) + (p.stored_panel(visit) * round_up(p.depth, BLOCK) + k) / PER_WORD * WIDTH;
  }

  Panels(const Problem& p, i64 first_visit, i64 count, i64 k)
      : half(p.dtype == FLOAT16), scale_step(WIDTH * (half ? 2 : 4)), group_blocks(p.group / BLOCK),
        blocks_left(group_blocks - k % p.group / BLOCK), ahead(p.tuning.prefetch_bytes) {
    for (i64 i = 0; i < count; i++) {
      words[i] = at(p, first_visit + i, k);
      const i64 group = p.stored_panel(first_visit + i) * ceil_div(p.depth, p.group) + k / p.group;
      scales[i] = static_cast<const char*>(p.scales) + group * scale_step;
    }
  }

  // Vector c holds half of the features of panel c / 2.
  INLINE Words word(int c, int index) const {
    const uint32_t* from = words[c / 2] + index * WIDTH + c % 2 * LANES;
    if ((index * WIDTH + c % 2 * LANES) % 16 == 0) __builtin_prefetch(reinterpret_cast<const char*>(from) + ahead);
    return read<Words>(from);
  }

  INLINE Floats scale(int c) const {
    if (c % 2 == 0) __builtin_prefetch(scales[c / 2] + 4 * scale_step);
    return half ? load(reinterpret_cast<const Half*>(scales[c / 2]) + c % 2 * LANES)
                : load(reinterpret_cast<const float*>(scales[c / 2]) + c % 2 * LANES);
  }

  template <int COUNT> INLINE void next_block() {
    const bool new_group = --blocks_left == 0;
    if (new_group) blocks_left = group_blocks;
    UNROLL for (int i = 0; i < COUNT; i++) words[i] += BLOCK_WORDS * WIDTH, scales[i] += new_group ? scale_step : 0;
  }

  // Of the word's input j.
  INLINE static Floats code(Words word, int j) {
    const int shift = BITS == 8 ? 8 * j : 8 * (j % 4) + 4 * (j / 4);
    return __builtin_convertvector((Ints)((BITS == 8 ? word : word ^ 0x88888888) << (32 - BITS - shift)) >> (32 - BITS), Floats);
  }

  const uint32_t* words[MAX_STREAMS];
  const char* scales[MAX_STREAMS];
  bool half;
  i64 scale_step, group_blocks, blocks_left, ahead;
};

// Indexed by (rows - 1) * MAX_STREAMS + panels - 1.
template <class Product, size_t... I> constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{&Product::template tile<I / MAX_STREAMS + 1,
                                            std::min<int>(I % MAX_STREAMS + 1, Product::most_streams(I / MAX_STREAMS + 1))>...};
}

// Each weight becomes the same fp32 value, whether a tile decodes it or it is widened first.
template <int BITS> struct DecodedProduct : FloatRows {
  using Walk = Panels<BITS>;
  static constexpr int DECODING_ROWS = REGISTERS / 4;

  static constexpr int most_streams(int rows) { return std::clamp(REGISTERS / 4 / (rows + 1), 1, MAX_STREAMS); }
  static i64 streams(const Problem& p, i64 rows) { return std::min<i64>(most_streams(rows), p.tuning.streams); }
  static constexpr i64 bytes_per_input() { return WIDTH * BITS / 8; }
  static const void* at(const Problem& p, i64 visit, i64 k) { return Walk::at(p, visit, k); }

  template <int ROWS, int PANELS> static void tile(Walk walk, const float* x, i64 depth, float* out, bool resume) {
    Floats sums[ROWS][2 * PANELS];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2 * PANELS; c++) sums[r][c] = resume ? load(out + r * SUMS_STRIDE + c * LANES) : Floats{};
    for (i64 k = 0; k < depth; k += BLOCK, x += BLOCK * ROWS, walk.template next_block<PANELS>()) {
      Floats scales[2 * PANELS];
      UNROLL for (int c = 0; c < 2 * PANELS; c++) scales[c] = walk.scale(c);
      _Pragma("GCC unroll 1") for (unsigned index = 0; index < Walk::BLOCK_WORDS; index++) {
        const float* inputs = x + index * Walk::PER_WORD / LANES * LANES * ROWS + index * Walk::PER_WORD % LANES;
        UNROLL for (int c = 0; c < 2 * PANELS; c++) {
          const Words word = walk.word(c, index);
          UNROLL for (int j = 0; j < Walk::PER_WORD; j++) {
            const Floats weight = Walk::code(word, j) * scales[c];
            UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] += splat(inputs[(j / LANES * ROWS + r) * LANES + j % LANES]) * weight;
          }
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < 2 * PANELS; c++) store(out + r * SUMS_STRIDE + c * LANES, sums[r][c]);
  }

  static void widen(const Problem& p, i64 visit, i64 k, i64 depth, float* to) {
    for (Walk walk(p, visit, 1, k); depth > 0; depth -= BLOCK, walk.template next_block<1>()) {
      const Floats scales[2] = {walk.scale(0), walk.scale(1)};
      for (int index = 0; index < Walk::BLOCK_WORDS; index++, to += Walk::PER_WORD * WIDTH)
        UNROLL for (int c = 0; c < 2; c++) {
          const Words word = walk.word(c, index);
          UNROLL for (int j = 0; j < Walk::PER_WORD; j++) store(to + j * WIDTH + c * LANES, Walk::code(word, j) * scales[c]);
        }
    }
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    if (block.rows > DECODING_ROWS || block.tiles > 1) return compute_widened<DecodedProduct>(p, block, first_visit, visits);
    static constexpr auto kernels = tile_table<DecodedProduct>(std::make_index_sequence<DECODING_ROWS * MAX_STREAMS>());
    for_each_stretch(p, block, visits, streams(p, block.rows), [&](i64 k, i64 depth, i64 begin, i64 end, i64, i64) {
      kernels[(block.rows - 1) * MAX_STREAMS + end - begin - 1](Walk(p, first_visit + begin, end - begin, k), x_at(block, 0, k),
                                                                depth, block.tile_sums(0, begin), k > 0);
    });
  }
};

// Rounds `left` inputs, or a block of them if there are more.
INLINE void round_block(const float* x, i64 left, void* to) {
  if (left < BLOCK) std::memset(to, 0, BLOCK);
  int8_t* codes = static_cast<int8_t*>(to);
  const float scale = left >= BLOCK ? round_to_int8(x, BLOCK, codes) : round_to_int8(x, left, codes);
  std::memcpy(codes + BLOCK, &scale, sizeof scale);
}

// A block's products are summed exactly as integers, and the blocks are then added in order.
template <int BITS> struct IntegerProduct : EvenTiles<REGISTERS / 4> {
  using Walk = Panels<BITS>;

  struct Rounded {
    int8_t codes[BLOCK];
    float scale;
    int32_t correction;  // takes the Dot's offset out again
  };

  static constexpr int most_streams(int rows) { return std::clamp(TILE_ROWS / rows, 1, MAX_STREAMS); }
  static i64 streams(const Problem& p, i64 rows) { return std::min<i64>(most_streams(rows), p.tuning.streams); }
  static const void* at(const Problem& p, i64 visit, i64 k) { return Walk::at(p, visit, k); }
  static i64 row_bytes(const Problem& p) { return ceil_div(p.depth, BLOCK) * sizeof(Rounded); }

  // A tile is [blocks][rows].
  static void copy_row(const Problem& p, const void* row, char* tile, i64 r, i64 rows) {
    Rounded* to = reinterpret_cast<Rounded*>(tile) + r;
    for (i64 k = 0; k < p.depth; k += BLOCK, to += rows) {
      if (p.input == ROUND_INPUT) round_block(static_cast<const float*>(row) + k, p.depth - k, to);
      else std::memcpy(to, static_cast<const char*>(row) + k / BLOCK * ROUNDED_BYTES, ROUNDED_BYTES);
      Floats sum = {};
      UNROLL for (int i = 0; i < BLOCK; i += LANES) sum += load(to->codes + i);
      to->correction = -Dot<BITS>::OFFSET * int32_t(sum_of(sum));
    }
  }

  static void clear_sums(const Block& block, i64 visits) {
    for (i64 r = 0; r < block.rows; r++)
      for (i64 c = 0; c < visits * WIDTH; c += LANES) store(block.sums + r * SUMS_STRIDE + c, Floats{});
  }

  INLINE static void add_block(float* sum, Ints total, Floats scale, const Rounded& x) {
    store(sum, load(sum) + __builtin_convertvector(total, Floats) * (scale * x.scale));
  }

  template <int ROWS, int PANELS>
  static void tile(Walk walk, const Rounded* x, i64 depth, float* out, const char* later, i64 later_step) {
    for (i64 k = 0; k < depth; k += BLOCK, x += ROWS, later += later_step, walk.template next_block<PANELS>()) {
      if (PANELS == 1)
        for (i64 line = 0; line < later_step; line += 64) __builtin_prefetch(later + line, 0, 2);
      Ints sums[ROWS][2 * PANELS] = {};
      _Pragma("GCC unroll 1") for (int index = 0; index < Walk::BLOCK_WORDS; index++)
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
          const Words words[2] = {walk.word(2 * panel, index), walk.word(2 * panel + 1, index)};
          UNROLL for (int half = 0; half < 8 / BITS; half++) {
            const Dot<BITS> first(BITS == 8 ? words[0] : words[0] >> 4 * half & 0x0f0f0f0f);
            const Dot<BITS> second(BITS == 8 ? words[1] : words[1] >> 4 * half & 0x0f0f0f0f);
            UNROLL for (int r = 0; r < ROWS; r++) {
              const Ints inputs = read<int32_t>(x[r].codes + index * Walk::PER_WORD + 4 * half) + Ints{};
              sums[r][2 * panel] = first.add(sums[r][2 * panel], inputs);
              sums[r][2 * panel + 1] = second.add(sums[r][2 * panel + 1], inputs);
            }
          }
        }
      UNROLL for (int c = 0; c < 2 * PANELS; c++) {
        const Floats scale = walk.scale(c);
        UNROLL for (int r = 0; r < ROWS; r++) {
          const Ints total = Dot<BITS>::total(sums[r][c]) + (Dot<BITS>::OFFSET ? x[r].correction : 0);
          add_block(out + r * SUMS_STRIDE + c * LANES, total, scale, x[r]);
        }
      }
    }
  }

  static void compute(const Problem& p, const Block& block, i64 first_visit, i64 visits) {
    static constexpr auto kernels = tile_table<IntegerProduct>(std::make_index_sequence<TILE_ROWS * MAX_STREAMS>());
    clear_sums(block, visits);
    const i64 step = ceil_div(BLOCK * WIDTH * BITS / 8, block.tiles);
    for_each_stretch(p, block, visits, streams(p, block.rows), [&](i64 k, i64 depth, i64 begin, i64 end, i64 next_visit, i64 next_k) {
      const Walk walk(p, first_visit + begin, end - begin, k);
      const char* later = reinterpret_cast<const char*>(Walk::at(p, first_visit + next_visit, next_k));
      for (i64 t = 0; t < block.tiles; t++, later += step * (depth / BLOCK))
        kernels[(block.tile_rows(t) - 1) * MAX_STREAMS + end - begin - 1](
            walk, reinterpret_cast<const Rounded*>(block.tile_x(t)) + k / BLOCK * block.tile_rows(t), depth,
            block.tile_sums(t, begin), later, step);
    });
  }
};

template <int BITS> void multiply_quantized(const Problem& p, i64 threads) {
  if (p.input == FLOAT_INPUT) multiply_all<DecodedProduct<BITS>>(p, threads);
#if defined(AMX)
  else if (p.rows >= p.tuning.amx_rows) multiply_all<AmxIntegerProduct<BITS, IntegerProduct<BITS>>>(p, threads);
#endif
  else multiply_all<IntegerProduct<BITS>>(p, threads);
}

template <int BITS> bool agrees_with_plain_loops() {
  using namespace self_check;
  constexpr i64 PER_WORD = Panels<BITS>::PER_WORD;
  std::vector<uint32_t> words(FEATURES * DEPTH / PER_WORD);
  const std::vector<float> ones(FEATURES * DEPTH / BLOCK, 1);
  for (i64 feature = 0; feature < FEATURES; feature++)
    for (i64 k = 0; k < DEPTH; k++) {
      const uint32_t code = BITS == 8 ? uint8_t(int(small(feature, k))) : int(small(feature, k)) + 8;
      words[(feature / WIDTH * DEPTH + k) / PER_WORD * WIDTH + feature % WIDTH] |= code << (k % 4 * 8 + k % PER_WORD / 4 * 4);
    }
  Problem p{};
  p.input = ROUND_INPUT, p.weight = words.data(), p.dtype = FLOAT32, p.scales = ones.data(), p.bits = BITS, p.group = BLOCK;
  return agrees(p, multiply_quantized<BITS>, small);
}

}  // namespace

extern "C" bool passes_self_check() { return agrees_with_plain_loops<8>() && agrees_with_plain_loops<4>(); }

extern "C" void quantized_linear(MATMUL_PARAMETERS) {
  (bits == 8 ? multiply_quantized<8> : multiply_quantized<4>)(MATMUL_PROBLEM, threads);
}

extern "C" void quantize_activations(const float* x, i64 x_stride, char* out, i64 rows, i64 depth, i64 threads) {
  for_each_row(rows, depth, threads, [&](i64 row) {
    char* to = out + row * ceil_div(depth, BLOCK) * ROUNDED_BYTES;
    for (i64 k = 0; k < depth; k += BLOCK, to += ROUNDED_BYTES) round_block(x + row * x_stride + k, depth - k, to);
  });
}

extern "C" void quantized_rows(const uint32_t* weight, i64 dtype, const void* scales, i64 bits, i64 group,
                               const i64* features, float* out, i64 rows, i64 depth, i64 threads) {
  const i64 per_word = 32 / bits, words = round_up(depth, BLOCK) / per_word, groups = ceil_div(depth, group);
  for_each_row(rows, depth * WIDTH, threads, [&](i64 row) {
    const i64 panel = features[row] / WIDTH, column = features[row] % WIDTH;
    float scale = 0;
    for (i64 k = 0; k < depth; k++) {
      if (k % BLOCK == 0)
        with_dtype(dtype, [&](auto type) {
          const auto* of_group = static_cast<const decltype(type)*>(scales) + (panel * groups + k / group) * WIDTH;
          scale = load(of_group + column / LANES * LANES)[column % LANES];
        });
      const uint32_t word = weight[(panel * words + (bits == 8 ? k / 4 : k / 8)) * WIDTH + column] >> k % 4 * 8;
      out[row * depth + k] = (bits == 8 ? int8_t(word) : int(word >> (k & 4) & 15) - 8) * scale;
    }
  });
}
