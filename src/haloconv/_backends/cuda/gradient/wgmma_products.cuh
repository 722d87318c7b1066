// A warpgroup's share of a filter's gradient on Hopper, straight from the stages. A wgmma transposes only 16 bits.
#include "common/descriptor.cuh"

struct Products {
  static constexpr int COUNT = Config::SLABS / Config::PRODUCT_SLABS;  // one takes slabs that are evenly spaced
  static constexpr int SLAB_SUMS = Config::SLAB_COLUMNS / 2, PRODUCT_SUMS = SLAB_SUMS * Config::PRODUCT_SLABS;
  int thread;
  float acc[COUNT][PRODUCT_SUMS];

  // A first wgmma needs no zeros. But without them, NVRTC 12 makes each wait for the one before.
  DEVICE Products(int thread) : thread(thread) {
#pragma unroll
    for (int n = 0; COMPILER_VERSION < 13 && n < COUNT * PRODUCT_SUMS; n++) acc[n % COUNT][n / COUNT] = 0;
  }

  // 16 positions of a stage. Where slots hold channels, the matrix is a transposed one.
  template <class Stage, int OCTET_SLOTS>
  static DEVICE u64 positions(u32 stage, int first, u32 slab_bytes = 16) {
    constexpr int OCTET_BYTES = OCTET_SLOTS * Stage::ROW_BYTES;
    if constexpr (Stage::PIXEL_MAJOR) return descriptor<128>(stage, first / 64 * 64 * 128 + first % 64 * 2, 8 * 128);
    return descriptor<Stage::ROW_BYTES>(stage, first / 8 * OCTET_BYTES, OCTET_BYTES, slab_bytes);
  }

  // STEPS times 16 positions.
  template <int STEPS>
  DEVICE void issue(u32 gradients, u32 inputs, const u32 (&slabs)[Config::SLABS], int from, bool is_first) {
    wgmma_fence();
#pragma unroll
    for (int n = 0; n < STEPS * COUNT; n++) {
      const int first = from + n / COUNT * 16, i = n % COUNT;
      const u64 a = positions<gradient::Config, gradient::OCTET_SLOTS>(gradients, first);
      const u64 b = positions<input::Config, input::OCTET_SLOTS>(inputs + slabs[i], first, Config::SLAB_APART_BYTES);
      wgmma<Input, !gradient::Config::PIXEL_MAJOR, !input::Config::PIXEL_MAJOR>(acc[i], a, b, first || !is_first);
    }
    wgmma_commit();
  }

  // A branch between two wgmmas stalls the second, so a narrowed piece goes in as few runs as its count has bits.
  template <int STEPS = 16>
  DEVICE void issue_bits(u32 gradients, u32 inputs, const u32 (&slabs)[Config::SLABS], int count, bool is_first) {
    if constexpr (16 * STEPS < input::Config::PIECE_PIXELS) {
      if (count & 16 * STEPS) issue<STEPS>(gradients, inputs, slabs, count & -32 * STEPS, is_first);
    }
    if constexpr (STEPS > 1) issue_bits<STEPS / 2>(gradients, inputs, slabs, count, is_first);
  }

  // The first `count` positions of a piece. When it returns, the whole warp has read its stages; or where pieces
  // OVERLAP, those of the piece before.
  DEVICE void add(u32 gradients, u32 inputs, const u32 (&slabs)[Config::SLABS], int count, bool is_first) {
    if constexpr (input::Config::LOADER == input::CP_ASYNC || gradient::Config::LOADER == gradient::CP_ASYNC)
      fence_async_proxy();
    if (count == input::Config::PIECE_PIXELS)
      issue<input::Config::PIECE_PIXELS / 16>(gradients, inputs, slabs, 0, is_first);
    else
      issue_bits(gradients, inputs, slabs, count, is_first);
    wgmma_wait<Config::OVERLAP>();
  }

  // Calls `visit(slab, row, column, sums)` for the thread's runs of four adjacent columns.
  template <class Visit>
  DEVICE void for_each_run(Visit visit) {
    wgmma_wait<0>();
#pragma unroll
    for (int n = 0; n < SLAB_SUMS * Config::SLABS; n++) pin_register(acc[n % COUNT][n / COUNT]);
#pragma unroll
    for (int n = 0; n < SLAB_SUMS * Config::SLABS; n += 4) {
      const int first = n / 8 * 8, upper = n / 4 % 2;
      const float* pair = acc[first / PRODUCT_SUMS] + first % PRODUCT_SUMS + 2 * upper;
      float sums[4] = {pair[0], pair[1], pair[4], pair[5]};
      const int column = first % SLAB_SUMS * 2 + trade_pairs(sums);
      visit(n / SLAB_SUMS, thread / 32 * 16 + thread % 32 / 4 + upper * 8, column, sums);
    }
  }
};
