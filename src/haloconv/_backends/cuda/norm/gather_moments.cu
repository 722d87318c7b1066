// One pass over [sample][channel][pixel], for images whose producer left no moments. A block takes a part of a sample's
// pixels and BLOCK_CHANNELS channels; loads are runs along the channels if CHANNELS_LAST, and else along the pixels.
#include "norm/moments.cuh"

using Input = Config::Input;

struct alignas(64) Params {
  const Input* input;
  float* moments;
  i64 channels, pixels, part_pixels, sample_stride, channel_stride, pixel_stride;
  Divisor channel_tiles, parts;
};

constexpr int MY_CHANNELS = Config::CHANNELS_LAST ? Config::RUN : 1, MY_PIXELS = Config::RUN / MY_CHANNELS,
              IN_FLIGHT = 8;
constexpr int BLOCK_CHANNELS = Config::CHANNEL_THREADS * MY_CHANNELS,
              PIXEL_THREADS = Config::THREADS / Config::CHANNEL_THREADS;

KERNEL(Config::THREADS, 1) haloconv_gather_moments(const GRID_CONSTANT Params p) {
  const int across = Config::CHANNELS_LAST ? thread_index() % Config::CHANNEL_THREADS : thread_index() / PIXEL_THREADS;
  const int along = Config::CHANNELS_LAST ? thread_index() / Config::CHANNEL_THREADS : thread_index() % PIXEL_THREADS;
  Index sample = block_index();
  const Index channel = p.channel_tiles.peel(sample) * BLOCK_CHANNELS + across * MY_CHANNELS,
              part = p.parts.peel(sample);
  const Index pixels = lesser(p.part_pixels, p.pixels - part * p.part_pixels);
  const bool exists = channel < p.channels;
  const Input* from =
      p.input + (sample * p.sample_stride + channel * p.channel_stride + part * p.part_pixels * p.pixel_stride);
  admit_successor();
  wait_for_predecessor();

  Deviations mine[MY_CHANNELS];
  const auto first = load_global<Config::RUN * sizeof(Input)>(from, exists);
#pragma unroll
  for (int c = 0; c < MY_CHANNELS; c++) mine[c].origin = widen<Input>(first, c);
  for (Index pixel = along * MY_PIXELS; exists && pixel < pixels; pixel += IN_FLIGHT * PIXEL_THREADS * MY_PIXELS) {
    Bits<Config::RUN * sizeof(Input)> runs[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const Index at = pixel + i * PIXEL_THREADS * MY_PIXELS;
      runs[i] = load_global<Config::RUN * sizeof(Input)>(from + at * p.pixel_stride, at < pixels);
    }
#pragma unroll
    for (int n = 0; n < IN_FLIGHT * Config::RUN; n++) {
      if (pixel + n / Config::RUN * PIXEL_THREADS * MY_PIXELS < pixels)
        mine[n % MY_CHANNELS].add(widen<Input>(runs[n / Config::RUN], n % Config::RUN));
    }
  }

  // Shared memory is [pixel thread][channel] of {sum, squares}. The threads along a channel then take one each.
  auto cell = [&](int thread, int c) {
    return shared_base() + 8 * (thread * BLOCK_CHANNELS + across * MY_CHANNELS + c);
  };
#pragma unroll
  for (int c = 0; c < MY_CHANNELS; c++)
    store_shared<8>(cell(along, c), {as_bits(mine[c].sum), as_bits(mine[c].squares)});
  sync_block();
  if (!exists || along >= MY_CHANNELS) return;
  Deviations all = {load_float(from + along * p.channel_stride)};
  for (int thread = 0; thread < PIXEL_THREADS; thread++) {
    const Bits<8> sums = load_shared<8>(cell(thread, along));
    all.sum += widen<float>(sums, 0), all.squares += widen<float>(sums, 1);
  }
  all.store(p.moments, (sample * p.parts.value + part) * p.channels + channel + along, pixels);
}
