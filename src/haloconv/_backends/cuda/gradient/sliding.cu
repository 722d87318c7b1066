// A filter's gradient by the sliding window of the `direct` family. A thread holds the sums of one block of taps, for
// its filters and one run of their inputs, and goes through its block's part of the outputs. Then threads add up.
#include "gradient/parts.cuh"
#include "direct/window.cuh"

struct alignas(64) Params {
  Problem problem;  // the convolution's, but its `weight` is the output's gradient and its `output` the filter's
  Threads threads;
  GradientParts destination;
  Divisor input_runs;  // of a group
  i64 turns;           // of a part
};

constexpr int TERMS = Config::INNER_TAPS(Y) * Config::INNER_TAPS(X) * FILTER_CHANNELS;
using Sums = float[Config::CHANNELS][TERMS];  // [k][r][s][c]

DEVICE void add_products(Sums& sums, const Problem& p, const Window& window, const Pixel& corner, Index filter,
                         Index input) {
  constexpr int CHANNEL_RUN = Config::CHANNELS_LAST_OUTPUT ? Config::OUTPUT_RUN : 1,
                PIXEL_RUN = Config::OUTPUT_RUN / CHANNEL_RUN, BYTES = Config::OUTPUT_RUN * sizeof(Input);
  const Strides& strides = p.output_strides;
  const Input* first = p.weight + (corner.offset(strides) + filter * Index(strides.channel));
  Bits<BYTES> gradients[Config::ROWS][Config::CHANNELS / CHANNEL_RUN][Config::COLUMNS / PIXEL_RUN];
#pragma unroll
  for (int n = 0; n < Config::ROWS * Config::CHANNELS * Config::COLUMNS; n++) {
    const int column = n % Config::COLUMNS, k = n / Config::COLUMNS % Config::CHANNELS,
              row = n / Config::COLUMNS / Config::CHANNELS;
    if (k % CHANNEL_RUN || column % PIXEL_RUN) continue;
    const bool exists = corner.at[Y] + row < int(p.out_size[Y].value) &&
                        corner.at[X] + column < int(p.out_size[X].value) &&
                        (k == 0 || filter + k < Index(p.out_channels));
    const Index offset = row * Index(strides.axis[Y]) + column * Index(strides.axis[X]) + k * Index(strides.channel);
    gradients[row][k / CHANNEL_RUN][column / PIXEL_RUN] = load_global<BYTES>(first + offset, exists);
  }
  auto nothing = [] {};
  window.slide(p, input, nothing, [&](int row, int k, int column, int r, int s, int c, float pixel) {
    const float gradient =
        widen<Input>(gradients[row][k / CHANNEL_RUN][column / PIXEL_RUN], k % CHANNEL_RUN + column % PIXEL_RUN);
    float& sum = sums[k][(r * Config::INNER_TAPS(X) + s) * FILTER_CHANNELS + c];
    sum = fmaf(gradient, pixel, sum);
  });
}

// For one k at a time, shared memory is [term][pixel thread][channel thread], with a gap after each term.
DEVICE u32 place(int term, int pixel_thread, int channel_thread) {
  return shared_base() + 4 * ((term * (PIXEL_THREADS + 1) + pixel_thread) * Config::CHANNEL_THREADS + channel_thread);
}

KERNEL(Config::THREADS, Config::RESIDENT_BLOCKS) haloconv_sliding_gradient(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  Index part = block_index();
  const Index block_filter = params.threads.channel_tiles.peel(part) * BLOCK_CHANNELS;
  const Index channel = params.input_runs.peel(part) * FILTER_CHANNELS;
  const TapBlock taps(part % TAP_BLOCKS);
  part /= TAP_BLOCKS;
  const Index filter = block_filter + Threads::channel() * Config::CHANNELS;
  const Index input = params.threads.first_input(p, filter) + channel;
  const Index turns = filter < Index(p.out_channels) ? params.turns : 0;
  wait_for_predecessor();

  Sums sums = {};
#pragma unroll 1
  for (Index turn = 0; turn < turns; turn++) {
    const Pixel corner = params.threads.corner(p, (part * turns + turn) * PIXEL_THREADS + Threads::pixel());
    if (corner.sample >= Index(p.batch)) break;
    const Window window(p, corner, taps);
    if (!window.is_padding()) add_products(sums, p, window, corner, filter, input);
  }
  admit_successor();

#pragma unroll
  for (int k = 0; k < Config::CHANNELS; k++) {
    if (k) sync_block();
#pragma unroll
    for (int term = 0; term < TERMS; term++)
      store_shared<4>(place(term, Threads::pixel(), Threads::channel()), {as_bits(sums[k][term])});
    sync_block();
#pragma unroll 1
    for (u32 task = thread_index(); task < TERMS * Config::CHANNEL_THREADS; task += Config::THREADS) {
      const int term = task / Config::CHANNEL_THREADS, owner = task % Config::CHANNEL_THREADS;
      float totals[4] = {};
#pragma unroll 16
      for (int i = 0; i < PIXEL_THREADS; i++) totals[i % 4] += widen<float>(load_shared<4>(place(term, i, owner)));
      const Index row = block_filter + owner * Config::CHANNELS + k;
      const int tap = term / FILTER_CHANNELS;
      const float total[1] = {totals[0] + totals[1] + (totals[2] + totals[3])};
      params.destination.storing(p.output, p.workspace, part, [&](auto store) {
        store(row, taps.first_tap + tap, channel + term % FILTER_CHANNELS, total,
              row < Index(p.out_channels) && taps.has_column(tap % Config::INNER_TAPS(X)));
      });
    }
  }
}
