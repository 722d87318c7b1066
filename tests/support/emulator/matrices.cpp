// The tensor cores: their number formats, the warp-wide instructions, and wgmma.
//
// In every fragment, lane 4 g + t holds parts of rows g and g + 8, and word t of each 16 bytes of such a row.

#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

float widen_half(u16 bits) {
  u32 magnitude = bits & 0x7fff;
  u32 normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  return as_float((magnitude < 0x400 ? as_bits(int(magnitude) * 0x1p-24f) : normal) | u32(bits & 0x8000) << 16);
}

float widen_e4m3(unsigned char bits) {
  return (bits & 0x7f) == 0x7f ? NAN : widen_half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

// In E4M3 the tensor cores cut the products, and the sum so far, 13 bits below the largest one's first.
float add_e4m3(float sum, const float* a, const float* b, int b_stride) {
  float largest = std::abs(sum);
  for (int k = 0; k < 32; k++) largest = std::fmax(largest, std::abs(a[k] * b[k * b_stride]));
  const float last_place = std::fmax(as_float(as_bits(largest) & 0x7f800000) * 0x1p-13f, 0x1p-100f);
  float places = std::trunc(sum / last_place);
  for (int k = 0; k < 32; k++) places += std::trunc(a[k] * b[k * b_stride] / last_place);
  return places * last_place;
}

// Elements in 16 bytes. Every product is 32 bytes deep.
int per_chunk(Element type) { return type == Element::tf32 ? 4 : type == Element::e4m3 ? 16 : 8; }
constexpr int MOST_DEPTH = 32, MOST_COLUMNS = 256;

// Widens the elements of `BYTES` bytes into every `stride`-th float.
template <int BYTES>
void widen(Element type, const void* from, float* to, int stride = 1) {
  u32 words[BYTES / 4];
  u16 halves[BYTES / 2];
  memcpy(words, from, BYTES), memcpy(halves, from, BYTES);
  if (type == Element::tf32)
    for (int i = 0; i < BYTES / 4; i++) to[i * stride] = as_float(words[i] & ~0x1fffu);
  else if (type == Element::e4m3)
    for (int i = 0; i < BYTES; i++) to[i * stride] = widen_e4m3(words[i / 4] >> i % 4 * 8);
  else if (type == Element::half)
    for (int i = 0; i < BYTES / 2; i++) to[i * stride] = widen_half(halves[i]);
  else
    for (int i = 0; i < BYTES / 2; i++) to[i * stride] = as_float(u32(halves[i]) << 16);
}

// ---- ldmatrix and stmatrix.

struct MatrixLane {
  u32* words;
  u32 row;
  int count;
  bool transpose;
};

// Where element (row, column) of matrix m lies among the lanes' registers.
char* element_in(void* const* lanes, int m, int row, int column) {
  if (static_cast<MatrixLane*>(lanes[0])->transpose) std::swap(row, column);
  return reinterpret_cast<char*>(static_cast<MatrixLane*>(lanes[4 * row + column / 2])->words + m) + column % 2 * 2;
}

// ---- wgmma.

// A matrix descriptor. The layouts are the canonical ones of the PTX manual, in chunks of 16 bytes.
struct Descriptor {
  u32 start, leading, stride, span;

  explicit Descriptor(u64 bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        span(bits >> 62 ? 256 >> (bits >> 62) : 0) {
    if (bits & ~0xc0003fff3fff3fffull) fail("the descriptor %016llx has a base offset or reserved bits", bits);
  }

  // Chunk 0 or 1 of the depth of one row.
  const char* k_major(int row, int chunk) const {
    return read(row / 8 * stride + (span ? row % 8 * span + chunk * 16 : row % 8 * 16 + chunk * leading));
  }
  // Rows 8 chunk to 8 chunk + 7, at depth k.
  const char* mn_major(int chunk, int k) const {
    if (!span) return read(chunk * stride + k % 8 * 16 + k / 8 * leading);
    return read(chunk * 16 % span + chunk * 16 / span * leading + k % 8 * span + k / 8 * stride);
  }
  const char* read(u32 offset) const { return shared_to_read(swizzled(start + offset, span), 16, Proxy::async); }
};

struct ProductLane {
  Element type;
  bool transpose_a, transpose_b;
  int columns;
  u64 a, b;
  bool add;
  float* d;
  const u32* fragment;  // in the place of `a`, if not null
};

struct Product {
  ProductLane common;
  float* accumulators[WARPGROUP];
  const u32* fragments[WARPGROUP];

  void finish() const {
    static float a[64][MOST_DEPTH], b[MOST_DEPTH][MOST_COLUMNS];
    const Descriptor from_a(common.a), from_b(common.b);
    const int half = per_chunk(common.type), columns = common.columns;
    if (common.fragment) {
      for (int i = 0; i < WARPGROUP; i++)
        for (int w = 0; w < 4; w++)
          widen<4>(common.type, fragments[i] + w,
                   &a[i / WARP * 16 + i % WARP / 4 + w % 2 * 8][w / 2 * half + i % 4 * half / 4]);
    } else if (common.transpose_a) {
      for (int k = 0; k < 2 * half; k++)
        for (int chunk = 0; chunk < 8; chunk++)
          widen<16>(common.type, from_a.mn_major(chunk, k), &a[8 * chunk][k], MOST_DEPTH);
    } else {
      for (int row = 0; row < 64; row++)
        for (int chunk : {0, 1}) widen<16>(common.type, from_a.k_major(row, chunk), &a[row][chunk * half]);
    }
    if (common.transpose_b) {
      for (int k = 0; k < 2 * half; k++)
        for (int chunk = 0; chunk < columns / 8; chunk++)
          widen<16>(common.type, from_b.mn_major(chunk, k), &b[k][8 * chunk]);
    } else {
      for (int column = 0; column < columns; column++)
        for (int chunk : {0, 1})
          widen<16>(common.type, from_b.k_major(column, chunk), &b[chunk * half][column], MOST_COLUMNS);
    }
    for (int row = 0; row < 64; row++) {
      float* const* lanes = accumulators + row / 16 * WARP + row % 8 * 4;
      for (int column = 0; column < columns; column += 8) {
        using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));
        Eight sums = {};
        for (int k = 0; k < 2 * half; k++) sums += a[row][k] * *reinterpret_cast<Eight*>(&b[k][column]);
        for (int i = 0; i < 8; i++) {
          float& d = lanes[i / 2][column / 2 + row % 16 / 8 * 2 + i % 2];
          if (!common.add) d = 0;
          d = common.type == Element::e4m3 ? add_e4m3(d, a[row], &b[0][column + i], MOST_COLUMNS) : d + sums[i];
        }
      }
    }
  }
};

struct TensorCore {
  bool fenced;
  Groups<Product> products;
} tensor_cores[MOST_THREADS / WARPGROUP];

TensorCore& this_warpgroup() { return tensor_cores[position.thread / WARPGROUP]; }

}  // namespace

float half_to_float(u16 bits) { return widen_half(bits); }

u32 round_to(Element type, float value) {
  u32 bits = as_bits(value);
  if (std::isnan(value)) return type == Element::tf32 ? 0x7fffffff : type == Element::e4m3 ? 0x7f : 0x7fff;
  if (type == Element::tf32) return bits + 0x1000;
  if (type == Element::e4m3) {
    const u32 size = as_bits(std::fmin(std::abs(value), 448));
    const u32 normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    return (bits >> 24 & 0x80) | (std::abs(value) < 0x1p-6f ? u32(std::rint(std::abs(value) * 0x1p9f)) : normal);
  }
  if (type == Element::bfloat) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  u32 sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (std::abs(value) >= 65520) return sign | 0x7c00;
  if (std::abs(value) < 0x1p-14f) return sign | u32(std::rint(std::abs(value) * 0x1p24f));
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

void load_matrices(u32* words, u32 row, int count, bool transpose, bool every_row_valid) {
  if (every_row_valid || position.thread % WARP < 8 * count) shared_to_read(row, 16);
  MatrixLane mine = {words, row, count, transpose};
  meet_all(WARP, "load_matrices", &mine, [](void* const* lanes) {
    for (int i = 0; i < 8 * static_cast<MatrixLane*>(lanes[0])->count; i++) {
      const char* from = shared_to_read(static_cast<MatrixLane*>(lanes[i])->row, 16);
      for (int column = 0; column < 8; column++) memcpy(element_in(lanes, i / 8, i % 8, column), from + 2 * column, 2);
    }
  });
}

void store_matrices(u32 row, u32* words, bool transpose) {
  shared_to_write(row, 16);
  MatrixLane mine = {words, row, 4, transpose};
  meet_all(WARP, "store_matrices", &mine, [](void* const* lanes) {
    for (int i = 0; i < WARP; i++) {
      u16 values[8];
      for (int column = 0; column < 8; column++) memcpy(values + column, element_in(lanes, i / 8, i % 8, column), 2);
      store_shared(static_cast<MatrixLane*>(lanes[i])->row, values, 16);
    }
  });
}

void mma(Element type, float* d, const u32* a, const u32* b) {
  struct Lane {
    Element type;
    float* d;
    const u32 *a, *b;
  } mine = {type, d, a, b};
  meet_all(WARP, "mma", &mine, [](void* const* lanes) {
    const Element type = static_cast<Lane*>(lanes[0])->type;
    const int half = per_chunk(type);
    float a[16][MOST_DEPTH], b[MOST_DEPTH][8];
    for (int i = 0; i < WARP; i++) {
      const Lane& lane = *static_cast<Lane*>(lanes[i]);
      int g = i / 4, k = i % 4 * half / 4;
      for (int w = 0; w < 4; w++) widen<4>(type, lane.a + w, &a[g + w % 2 * 8][w / 2 * half + k]);
      for (int w = 0; w < 2; w++) widen<4>(type, lane.b + w, &b[w * half + k][g], 8);
    }
    for (int row = 0; row < 16; row++) {
      float sums[8] = {};
      for (int k = 0; k < 2 * half; k++)
        for (int i = 0; i < 8; i++) sums[i] += a[row][k] * b[k][i];
      for (int i = 0; i < 8; i++) {
        float& d = static_cast<Lane*>(lanes[row % 8 * 4 + i / 2])->d[row / 8 * 2 + i % 2];
        d = type == Element::e4m3 ? add_e4m3(d, a[row], &b[0][i], 8) : d + sums[i];
      }
    }
  });
}

void wgmma_fence() {
  meet_all(WARPGROUP, "wgmma_fence", nullptr, [](void* const*) { this_warpgroup().fenced = true; });
}

void wgmma(Element type, bool transpose_a, bool transpose_b, int columns, float* d, u64 a, u64 b, bool add,
           const u32* fragment) {
  if (!this_warpgroup().fenced) fail("wgmma before any wgmma_fence");
  ProductLane mine = {type, transpose_a, transpose_b, columns, a, b, add, d, fragment};
  meet_all(WARPGROUP, "wgmma", &mine, [](void* const* lanes) {
    Product product = {*static_cast<ProductLane*>(lanes[0])};
    for (int i = 0; i < WARPGROUP; i++) {
      const ProductLane& lane = *static_cast<ProductLane*>(lanes[i]);
      if (lane.a != product.common.a || lane.b != product.common.b || lane.add != product.common.add)
        fail("threads 0 and %d of a warpgroup give wgmma different operands", i);
      product.accumulators[i] = lane.d, product.fragments[i] = lane.fragment;
    }
    this_warpgroup().products.add(product);
  });
}

void wgmma_commit() {
  meet_all(WARPGROUP, "wgmma_commit", nullptr, [](void* const*) { this_warpgroup().products.commit(); });
}

void wgmma_wait(int pending_groups) {
  meet_all(WARPGROUP, "wgmma_wait", &pending_groups,
           [](void* const* lanes) { this_warpgroup().products.wait(*static_cast<int*>(lanes[0])); });
}

void finish_products() {
  for (TensorCore& warpgroup : tensor_cores) {
    if (!warpgroup.products.empty()) fail("the block ends with a wgmma in flight");
    warpgroup.fenced = false;
  }
}

}  // namespace emulator
