// A sliding window on the FMA units, for layers with few channels in a group, where tensor cores would mostly multiply
// padding. A thread has CHANNELS x ROWS x COLUMNS outputs and loads each input of their windows once.
// With DEPTHWISE its channels are as many groups; otherwise they are of one group, whose inputs it loops over.
//
// The block's filters are in shared memory, as floats: [input channel][tap][BLOCK_CHANNELS]. To the epilogue the
// problem has one group, so `out_channels` counts all filters.
#include "common/steps.cuh"
#include "common/register_epilogue.cuh"

struct alignas(64) Params {
  Problem problem;
  Divisor channel_tiles, columns, rows;  // the last two count threads across an image
  Divisor group_filters;
};

constexpr int BLOCK_CHANNELS = Config::CHANNEL_THREADS * Config::CHANNELS,
              PIXEL_THREADS = Config::THREADS / Config::CHANNEL_THREADS;
constexpr int LOAD_CHANNELS = Config::INPUT_ALONG_CHANNELS ? Config::INPUT_RUN : 1,
              LOAD_PIXELS = Config::INPUT_ALONG_CHANNELS ? 1 : Config::INPUT_RUN;
constexpr int FILTER_CHANNELS = Config::DEPTHWISE ? 1 : LOAD_CHANNELS;
constexpr int span(int axis, int outputs) {
  return (outputs - 1) * Config::STRIDE(axis) + (Config::TAPS(axis) - 1) * Config::DILATION(axis) + 1;
}
// Runs of pixels are aligned in memory, so the first one starts LEAD pixels before the window.
constexpr int ROW_LOADS = ceil_div(Config::LEAD + span(1, Config::COLUMNS), LOAD_PIXELS);

// The tap with which an output reads an input, both counted from the thread's corner; -1 if none does.
constexpr int tap_between(int axis, int output, int input) {
  const int reach = input - output * Config::STRIDE(axis);
  return reach >= 0 && reach % Config::DILATION(axis) == 0 && reach / Config::DILATION(axis) < Config::TAPS(axis)
             ? reach / Config::DILATION(axis)
             : -1;
}

// Lanes go along a filter, as OIHW has it. FILTER_PITCH leaves a gap after each row, which spreads them over the banks.
DEVICE void stage_filters(const Params& params, Index first_channel) {
  const Problem& p = params.problem;
  const Strides& strides = p.weight_strides;
  const u32 count = (Config::DEPTHWISE ? ALL_TAPS : u32(p.terms)) * BLOCK_CHANNELS;
#pragma unroll 8
  for (u32 first = 0; first < count; first += Config::THREADS) {
    const u32 i = lesser(first + thread_index(), count - 1), tap = i % ALL_TAPS;
    Index filter = i / ALL_TAPS;
    const Index input = Config::DEPTHWISE ? 0 : p.in_channels.peel(filter);
    const Index row = lesser<Index>(first_channel + filter, Index(p.out_channels) - 1);
    const Index offset = weight_offset(p, row) + input * Index(strides.channel) +
                         Index(tap / Config::TAPS(1)) * Index(strides.axis[0]) +
                         Index(tap % Config::TAPS(1)) * Index(strides.axis[1]);
    const float weight = load_float(p.weight + offset);
    if (first + thread_index() < count)
      store_shared<4>(shared_base() + 4 * ((input * ALL_TAPS + tap) * Config::FILTER_PITCH + filter),
                      {as_bits(weight)});
  }
  sync_block();
}

// The coordinates of one axis of a thread's window, as offsets.
template <int COUNT>
struct Line {
  Index offset[COUNT];
  bool exists[COUNT];

  DEVICE Line(const Problem& p, int axis, int first, int step) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      int at = first + i * step;
      exists[i] = unpad(p, axis, at, true);
      offset[i] = at * (axis == 1 && Config::DENSE_ROWS ? 1 : Index(p.input_strides.axis[axis]));
    }
  }
};

using Accumulators = float[Config::ROWS][Config::CHANNELS][Config::COLUMNS];

DEVICE void convolve(Accumulators& acc, const Problem& p, Index sample, Index channel,
                     const Line<span(0, Config::ROWS)>& rows, const Line<ROW_LOADS>& columns, u32 filters) {
  constexpr int FILTER_RUN = Config::CHANNELS % 4 == 0 ? 4 : Config::CHANNELS % 2 == 0 ? 2 : 1;
  Bits<4 * FILTER_RUN> weights[Config::TAPS(0)][Config::TAPS(1) * FILTER_CHANNELS][Config::CHANNELS / FILTER_RUN];
  Bits<Config::INPUT_RUN * sizeof(Input)> window[span(0, Config::ROWS)][ROW_LOADS];
  const Index image = sample * Index(p.input_strides.outer) + channel * Index(p.input_strides.channel);
  auto fetch = [&](int y) {
#pragma unroll
    for (int x = 0; x < ROW_LOADS; x++)
      window[y][x] = load_input<Config::INPUT_RUN, Config::INPUT_ALONG_CHANNELS>(
          p, image + rows.offset[y] + columns.offset[x], sample, channel, rows.exists[y] && columns.exists[x]);
  };
#pragma unroll
  for (int y = 0; y < Config::ROWS_AHEAD; y++) fetch(y);
#pragma unroll
  for (int y = 0; y < span(0, Config::ROWS); y++) {
    if (y + Config::ROWS_AHEAD < span(0, Config::ROWS)) fetch(y + Config::ROWS_AHEAD);
#pragma unroll
    for (int row = 0; row < Config::ROWS; row++) {
      const int r = tap_between(0, row, y);
      if (r < 0) continue;
#pragma unroll
      for (int n = 0; n < Config::TAPS(1) * FILTER_CHANNELS; n++) {
        const int s = n % Config::TAPS(1), c = n / Config::TAPS(1);
#pragma unroll
        for (int k = 0; k < Config::CHANNELS; k++) {
          auto& weight = weights[r][n][k / FILTER_RUN];
          if (row == 0 && k % FILTER_RUN == 0)
            weight = load_shared<4 * FILTER_RUN>(
                filters + 4 * ((c * ALL_TAPS + r * Config::TAPS(1) + s) * Config::FILTER_PITCH + k));
#pragma unroll
          for (int column = 0; column < Config::COLUMNS; column++) {
            const int x = Config::LEAD + column * Config::STRIDE(1) + s * Config::DILATION(1);
            const float pixel =
                widen<Input>(window[y][x / LOAD_PIXELS],
                             Config::INPUT_ALONG_CHANNELS ? (Config::DEPTHWISE ? k : c) : x % LOAD_PIXELS);
            acc[row][k][column] = fmaf(widen<float>(weight, k % FILTER_RUN), pixel, acc[row][k][column]);
          }
        }
      }
    }
  }
}

KERNEL(Config::THREADS, Config::RESIDENT_BLOCKS) haloconv_direct(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  const int channel_thread =
      Config::CHANNELS_LAST_OUTPUT ? thread_index() % Config::CHANNEL_THREADS : thread_index() / PIXEL_THREADS;
  const int pixel_thread =
      Config::CHANNELS_LAST_OUTPUT ? thread_index() / Config::CHANNEL_THREADS : thread_index() % PIXEL_THREADS;
  Index sample = block_index();
  const Index block_channel = params.channel_tiles.peel(sample) * BLOCK_CHANNELS;
  const Index channel = block_channel + channel_thread * Config::CHANNELS;
  sample = sample * PIXEL_THREADS + pixel_thread;
  const int left = params.columns.peel(sample) * Config::COLUMNS, top = params.rows.peel(sample) * Config::ROWS;

  const Line<span(0, Config::ROWS)> rows(p, 0, top * Config::STRIDE(0) - int(p.pad_before[0]), 1);
  const Line<ROW_LOADS> columns(p, 1, left * Config::STRIDE(1) - int(p.pad_before[1]) - Config::LEAD, LOAD_PIXELS);
  const int inputs = Config::DEPTHWISE ? 1 : p.in_channels.value;
  const Index first_input = Config::DEPTHWISE ? channel : params.group_filters.quotient(channel) * inputs;
  wait_for_predecessor();
  stage_filters(params, block_channel);
  if (sample >= Index(p.batch) || channel >= Index(p.out_channels)) return;

  Accumulators acc = {};
#pragma unroll 1
  for (int c = 0; c < inputs; c += FILTER_CHANNELS) {
    convolve(acc, p, sample, first_input + c, rows, columns,
             shared_base() + 4 * (c * ALL_TAPS * Config::FILTER_PITCH + channel_thread * Config::CHANNELS));
  }
  admit_successor();
#pragma unroll
  for (int row = 0; row < Config::ROWS; row++) {
    if (top + row >= int(p.out_size[0].value)) break;
    store_block(p, acc[row], 0, channel, Index(p.out_size[1].value) - left,
                [&](int j) { return Pixel{sample, {top + row, left + j}}; });
  }
}
