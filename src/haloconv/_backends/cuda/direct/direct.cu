// Convolution by a sliding window, on the FMA units.
// The block's filters are in shared memory, as floats: [input channel][tap][BLOCK_CHANNELS].
#include "direct/window.cuh"
#include "common/register_epilogue.cuh"

struct alignas(64) Params {
  Problem problem;
  Threads threads;
};

// Lanes go along a filter, as OIHW has it. FILTER_PITCH leaves a gap after each row, which spreads them over the banks.
DEVICE void stage_filters(const Problem& p, Index first_channel) {
  const u32 count = (Config::DEPTHWISE ? ALL_TAPS : u32(p.terms)) * BLOCK_CHANNELS;
#pragma unroll 8
  for (u32 first = 0; first < count; first += Config::THREADS) {
    const u32 i = lesser(first + thread_index(), count - 1), tap = i % ALL_TAPS;
    Index filter = i / ALL_TAPS;
    const Index input = Config::DEPTHWISE ? 0 : p.in_channels.peel(filter);
    Index offset = weight_offset(p, lesser<Index>(first_channel + filter, Index(p.out_channels) - 1)) +
                   input * Index(p.weight_strides.channel);
    u32 rest = tap;
#pragma unroll
    for (int axis = X; axis >= 0; rest /= Config::TAPS(axis--))
      offset += Index(axis ? rest % Config::TAPS(axis) : rest) * Index(p.weight_strides.axis[axis]);
    const float weight = load_float(p.weight + offset);
    if (first + thread_index() < count)
      store_shared<4>(shared_base() + 4 * ((input * ALL_TAPS + tap) * Config::FILTER_PITCH + filter),
                      {as_bits(weight)});
  }
  sync_block();
}

using Accumulators = float[Config::ROWS][Config::CHANNELS][Config::COLUMNS];

DEVICE void convolve(Accumulators& acc, const Problem& p, const Window& window, Index channel, u32 filters) {
  constexpr int RUN = Config::CHANNELS % 4 == 0 ? 4 : Config::CHANNELS % 2 == 0 ? 2 : 1;
  Bits<4 * RUN> weights[Config::INNER_TAPS(Y)][Config::INNER_TAPS(X)][FILTER_CHANNELS][Config::CHANNELS / RUN];
  window.slide(p, channel, [&](int row, int k, int column, int r, int s, int c, float pixel) {
    auto& weight = weights[r][s][c][k / RUN];
    if (row == 0 && column == 0 && k % RUN == 0)
      weight =
          load_shared<4 * RUN>(filters + 4 * ((c * ALL_TAPS + r * Config::TAPS(X) + s) * Config::FILTER_PITCH + k));
    acc[row][k][column] = fmaf(widen<float>(weight, k % RUN), pixel, acc[row][k][column]);
  });
}

KERNEL(Config::THREADS, Config::RESIDENT_BLOCKS) haloconv_direct(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  Index number = block_index();
  const Index block_channel = params.threads.channel_tiles.peel(number) * BLOCK_CHANNELS;
  const Index channel = block_channel + Threads::channel() * Config::CHANNELS;
  const Pixel corner = params.threads.corner(p, number * PIXEL_THREADS + Threads::pixel());
  const int inputs = Config::DEPTHWISE ? 1 : p.in_channels.value;
  const Index first_input = params.threads.first_input(p, channel);
  wait_for_predecessor();
  stage_filters(p, block_channel);
  if (corner.sample >= Index(p.batch) || channel >= Index(p.out_channels)) return;

  Accumulators acc = {};
#pragma unroll 1
  for (int block = 0; block < TAP_BLOCKS; block++) {
    const Window window(p, corner, block);
    if ((TAP_BLOCKS > 1 || Y > 0) && window.is_padding()) continue;
#pragma unroll 1
    for (int c = 0; c < inputs; c += FILTER_CHANNELS) {
      const int row = c * ALL_TAPS + window.taps.first_tap;
      convolve(acc, p, window, first_input + c,
               shared_base() + 4 * (row * Config::FILTER_PITCH + Threads::channel() * Config::CHANNELS));
    }
  }
  admit_successor();
#pragma unroll
  for (int row = 0; row < Config::ROWS; row++) {
    if (corner.at[Y] + row >= int(p.out_size[Y].value)) break;
    store_block(p, acc[row], 0, channel, Index(p.out_size[X].value) - corner.at[X], [&](int j) {
      Pixel pixel = corner;
      pixel.at[Y] += row, pixel.at[X] += j;
      return pixel;
    });
  }
}
