// Convolution by a sliding window.
#include "common/register_epilogue.cuh"
#include "direct/filters.cuh"
#ifdef QUADS
#include "direct/quads.cuh"
#else
#include "direct/lanes.cuh"
#endif

struct alignas(64) Params {
  Problem problem;
  Threads threads;
};

// Where one window is all of a thread's work, its loads are in flight together with those of the filters.
constexpr bool ONE_WINDOW = OWN_INPUTS && TAP_BLOCKS == 1;
// Otherwise a thread may leave work out, unless its warp multiplies together.
constexpr bool MAY_SKIP = !ONE_WINDOW && !Config::QUAD_GROUP_CHANNELS;

KERNEL(Config::THREADS, Config::RESIDENT_BLOCKS) haloconv_direct(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  Index number = block_index();
  const Index block_channel = params.threads.channel_tiles.peel(number) * BLOCK_CHANNELS;
  const Index channel = block_channel + Threads::channel() * Config::CHANNELS;
  const Pixel corner = params.threads.corner(p, number * PIXEL_THREADS + Threads::pixel());
  const int inputs = OWN_INPUTS ? 1 : p.in_channels.value;
  const Index first_input = params.threads.first_input(p, channel);
  const bool exists = corner.sample < Index(p.batch) && channel < Index(p.out_channels);
  wait_for_predecessor();
  if constexpr (!ONE_WINDOW) stage_filters(p, block_channel);
  if (MAY_SKIP && !exists) return;

  Products products;
#pragma unroll 1
  for (int block = 0; block < TAP_BLOCKS; block++) {
    Window window(p, corner, block);
    if constexpr (!MAY_SKIP) window.load_only_if(exists);
    if (MAY_SKIP && (TAP_BLOCKS > 1 || Y > 0) && window.is_padding()) continue;
#pragma unroll 1
    for (int c = 0; c < inputs; c += FILTER_CHANNELS) {
      products.add(p, window, first_input + c, c, [&] {
        if constexpr (ONE_WINDOW) stage_filters(p, block_channel);
      });
    }
  }
  const Outputs& outputs = products.finish();
  admit_successor();
  if (!exists) return;
#pragma unroll
  for (int row = 0; row < Config::ROWS; row++) {
    const bool has_row = corner.at[Y] + row < int(p.out_size[Y].value);
    store_block(p, outputs[row], 0, channel, has_row ? Index(p.out_size[X].value) - corner.at[X] : 0, [&](int j) {
      Pixel pixel = corner;
      pixel.at[Y] += row, pixel.at[X] += j;
      return pixel;
    });
  }
}
