// Copies an image to [sample][pixel][channel] through the prologue, with each pixel padded to whole sectors.
// A thread takes a unit of channels at two pixels, half an image apart. LANE_UNITS lanes take adjacent units, and the
// next ones the next pixels.
#include "common/steps.cuh"
#include "common/units.cuh"

struct alignas(64) Params {
  Problem problem;
  Divisor half, spans;  // of an image's pixels; and of a pixel's units, which as many lanes take
};

KERNEL(Config::THREADS, 1) haloconv_channels_last(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  const Index task = Index(block_index()) * Config::THREADS + thread_index();
  Index sample = task / Config::LANE_UNITS;
  const Index first = params.half.peel(sample);
  const Index channel = (params.spans.peel(sample) * Config::LANE_UNITS + task % Config::LANE_UNITS) * UNIT_TERMS;
  const Index channels = sample < Index(p.batch) ? Index(p.in_channels.value) - channel : 0;  // from its first on
  Pixel pixels[2];
  bool exists[2];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    pixels[i] = output_pixel(p, first + i * Index(params.half.value));
    exists[i] = pixels[i].sample == 0 && channels > 0, pixels[i].sample = sample;
  }
  admit_successor();
  wait_for_predecessor();

  using Raw = RawUnits<Input, Config::INPUT_RUN, true>;
  Raw raw[2];
#pragma unroll
  for (int n = 0; n < 2 * Raw::LOADS; n++) {
    const int i = n / Raw::LOADS, c = n % Raw::LOADS * Config::INPUT_RUN;
    const Index offset = pixels[i].offset(p.input_strides) + (channel + c) * Index(p.input_strides.channel);
    raw[i].load[n % Raw::LOADS] = load_global<Raw::LOAD_BYTES>(p.input + offset, exists[i] && c < channels);
  }
  InputSteps steps[UNIT_TERMS];
#pragma unroll
  for (int c = 0; Config::HAS_PROLOGUE && c < UNIT_TERMS; c++)
    steps[c] = InputSteps::of(p, sample, channel + c, c < channels);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const Unit unit =
        Config::HAS_PROLOGUE ? raw[i].unit(0, [&](int c, float x) { return steps[c].apply(p, x); }) : raw[i].unit();
    store_global<16>(p.output + (pixels[i].offset(p.output_strides) + channel), unit.plane[0], exists[i]);
  }
}
