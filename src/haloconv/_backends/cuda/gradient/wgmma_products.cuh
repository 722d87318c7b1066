// A warpgroup's share of a filter's gradient on Hopper, straight from the stages. A wgmma transposes only 16 bits.
#include "common/descriptor.cuh"

struct Products {
  static constexpr int COUNT = Config::SLABS / Config::PRODUCT_SLABS;  // one takes slabs that are evenly spaced
  int thread;
  float acc[COUNT][32 * Config::PRODUCT_SLABS];

  DEVICE Products(int thread) : thread(thread) {}

  // 16 positions of a stage. Where slots hold channels, the matrix is a transposed one.
  template <bool PIXEL_MAJOR, int OCTET_SLOTS>
  static DEVICE u64 positions(u32 stage, int first, u32 slab_bytes = 16) {
    if constexpr (PIXEL_MAJOR) return descriptor<128>(stage + first / 64 * 64 * 128 + first % 64 * 2, 8 * 128);
    return descriptor<128>(stage + first / 8 * OCTET_SLOTS * 128, OCTET_SLOTS * 128, slab_bytes);
  }

  // One piece. When it returns, the whole warp has read the stages.
  DEVICE void add(u32 gradients, u32 inputs, const u32 (&slabs)[Config::SLABS], bool is_first) {
    if constexpr (input::Config::LOADER == input::CP_ASYNC || gradient::Config::LOADER == gradient::CP_ASYNC)
      fence_async_proxy();
    wgmma_fence();
#pragma unroll
    for (int n = 0; n < input::Config::PIECE_PIXELS / 16 * COUNT; n++) {
      const int first = n / COUNT * 16, i = n % COUNT;
      const u64 a = positions<gradient::Config::PIXEL_MAJOR, gradient::OCTET_SLOTS>(gradients, first);
      const u64 b =
          positions<input::Config::PIXEL_MAJOR, input::OCTET_SLOTS>(inputs + slabs[i], first, Config::SLAB_APART_BYTES);
      wgmma<Input, !gradient::Config::PIXEL_MAJOR, !input::Config::PIXEL_MAJOR>(acc[i], a, b, first || !is_first);
    }
    wgmma_commit(), wgmma_wait<0>();
  }

  // Calls `visit(slab, row, column, sums)` for the thread's runs of adjacent columns.
  template <class Visit>
  DEVICE void for_each_run(Visit visit) {
#pragma unroll
    for (int n = 0; n < 32 * Config::SLABS; n++) pin_register(acc[n % COUNT][n / COUNT]);
#pragma unroll
    for (int n = 0; n < 32 * Config::SLABS; n += 2) {
      const float* pair = acc[n / (32 * Config::PRODUCT_SLABS)] + n % (32 * Config::PRODUCT_SLABS);
      const float sums[2] = {pair[0], pair[1]};
      visit(n / 32, thread / 32 * 16 + thread % 32 / 4 + n / 2 % 2 * 8, n % 32 / 4 * 8 + thread % 4 * 2, sums);
    }
  }
};
