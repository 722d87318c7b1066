// The epilogue of kernels whose threads each hold a block of adjacent channels and pixels: its steps, and
// stores of OUTPUT_RUN elements, along the channels if CHANNELS_LAST_OUTPUT and else along the pixels.
#include "common/steps.cuh"

constexpr int CHANNEL_RUN = Config::CHANNELS_LAST_OUTPUT ? Config::OUTPUT_RUN : 1,
              PIXEL_RUN = Config::CHANNELS_LAST_OUTPUT ? 1 : Config::OUTPUT_RUN;

// With DENSE_PLANES, an image's rows follow each other in output and residual, so it counts as one long row.
DEVICE Pixel stored_pixel(const Problem& p, Index number) {
  if constexpr (!Config::DENSE_PLANES) return output_pixel(p, number);
  Pixel pixel = {};
  pixel.at[Config::RANK - 1] = p.out_plane.peel(number);
  pixel.sample = number;
  return pixel;
}

// Stores the first `pixels` columns of `acc`; `pixel_at(j)` says where column j belongs.
template <int CHANNELS, int PIXELS, class PixelAt>
DEVICE void store_block(const Problem& p, const float (&acc)[CHANNELS][PIXELS], Index group, Index first_channel,
                        Index pixels, PixelAt pixel_at) {
  constexpr int BYTES = Config::OUTPUT_RUN * sizeof(Input);
  OutputSteps steps[CHANNELS];
#pragma unroll
  for (int i = 0; i < CHANNELS; i++) steps[i] = OutputSteps::of(p, group, first_channel + i);
  const Index base = group * Index(p.out_channels) + first_channel, channels = Index(p.out_channels) - first_channel;
#pragma unroll
  for (int j = 0; j < PIXELS; j += PIXEL_RUN) {
    const Pixel pixel = pixel_at(j);
    auto exists = [&](int i) { return j < pixels && i < channels && !is_skipped(p, base + i, pixel); };
    Bits<BYTES> residual[CHANNELS];
#pragma unroll
    for (int i = 0; Config::HAS_RESIDUAL && i < CHANNELS; i += CHANNEL_RUN) {
      const Index offset =
          pixel.offset(p.residual_strides) + filter_offset(p, OF_RESIDUAL, p.residual_strides.channel, base + i);
      residual[i] = load_global<BYTES>(p.residual + offset, exists(i));
    }
#pragma unroll
    for (int i = 0; i < CHANNELS; i += CHANNEL_RUN) {
      float values[Config::OUTPUT_RUN];
#pragma unroll
      for (int e = 0; e < Config::OUTPUT_RUN; e++) {
        const int channel = i + e % CHANNEL_RUN;
        values[e] = steps[channel].apply(p, acc[channel][j + e % PIXEL_RUN],
                                         Config::HAS_RESIDUAL ? widen<Input>(residual[i], e) : 0);
      }
      const Index offset =
          pixel.offset(p.output_strides) + filter_offset(p, OF_OUTPUT, p.output_strides.channel, base + i);
      store_global<BYTES>(p.output + offset, narrow<Input>(values), exists(i));
    }
  }
}

#ifndef FILTER_GRADIENT
// For pixels that are consecutive in the numbering of `output_pixel`.
template <int CHANNELS, int PIXELS>
DEVICE void store_block(const Problem& p, const float (&acc)[CHANNELS][PIXELS], Index group, Index first_channel,
                        Index first_pixel) {
  store_block(p, acc, group, first_channel, Index(p.pixels) - first_pixel,
              [&](int j) { return stored_pixel(p, first_pixel + j); });
}
#endif
