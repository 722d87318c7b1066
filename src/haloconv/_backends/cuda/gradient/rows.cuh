// The rows of the two matrices whose product is a filter's gradient, for `common/matrices.cuh`.
//
// The kernel sees a 1x1 convolution. Its terms are a part of the output pixels, and its groups every part of every
// group. Its filters are the channels of the output's gradient, and its pixels are each tap's input channels.

// The output pixel that a term stands for.
struct TermPixel {
  Index sample;
  int at[Config::FILTER_RANK];
  bool exists;

  DEVICE TermPixel(const Problem& p, Index part, const Term& term) : sample(part * Index(p.terms) + term.number) {
    exists = term.exists && sample < Index(p.gradient.pixels);
#pragma unroll
    for (int i = Config::FILTER_RANK - 1; i >= 0; i--) at[i] = p.gradient.out_size[i].peel(sample);
  }
};

struct FilterRow {
  using Element = Input;
  Index part, offset;

  static DEVICE FilterRow at(const Problem& p, Index part, Index channel, int run = 1) {
    const Index group = p.gradient.groups.peel(part), channels = p.out_channels;
    return {part, (group * channels + lesser(channel, channels - run)) * Index(p.gradient.gradient_strides[1])};
  }

  template <int RUN>
  DEVICE Bits<RUN * sizeof(Input)> load(const Problem& p, const Term& term) const {
    const TermPixel pixel(p, part, term);
    Index within = pixel.sample * Index(p.gradient.gradient_strides[0]);
#pragma unroll
    for (int i = 0; i < Config::FILTER_RANK; i++) within += pixel.at[i] * Index(p.gradient.gradient_strides[2 + i]);
    return load_global<RUN * sizeof(Input)>(p.weight + (offset + within), pixel.exists);
  }
};

struct PatchRow {
  using Element = Input;
  Index part, offset;
  int reach[Config::FILTER_RANK];  // from a pixel's place, times the stride, to that of its input

  static DEVICE PatchRow at(const Problem& p, Index part, Index number, int run = 1) {
    const GradientGeometry& g = p.gradient;
    Index tap = lesser(number, Index(p.pixels) - run);
    const Index channel = g.destination.channels.peel(tap), group = g.groups.peel(part);
    PatchRow row = {part, (group * Index(g.destination.channels.value) + channel) * Index(g.input_strides[1])};
#pragma unroll
    for (int i = Config::FILTER_RANK - 1; i >= 0; tap /= Config::FILTER_TAPS(i--)) {
      row.reach[i] = tap % Config::FILTER_TAPS(i) * Config::FILTER_DILATION(i) - int(g.pad_before[i]);
      row.offset += row.reach[i] * Index(g.input_strides[2 + i]);
    }
    return row;
  }

  template <int RUN>
  DEVICE Bits<RUN * sizeof(Input)> load(const Problem& p, const Term& term) const {
    const TermPixel pixel(p, part, term);
    Index within = pixel.sample * Index(p.gradient.input_strides[0]);
    bool wanted = pixel.exists;
#pragma unroll
    for (int i = 0; i < Config::FILTER_RANK; i++) {
      const int at = pixel.at[i] * Config::FILTER_STRIDE(i);
      wanted &= !Config::FILTER_PADDING(i) || u32(at + reach[i]) < u32(p.gradient.in_size[i]);
      within += at * Index(p.gradient.input_strides[2 + i]);
    }
    return load_global<RUN * sizeof(Input)>(p.input + (offset + within), wanted);
  }
};
using LongLivedPatchRow = PatchRow;

// In the place of the register epilogue's.
template <int CHANNELS, int PIXELS>
DEVICE void store_block(const Problem& p, const float (&acc)[CHANNELS][PIXELS], Index part, Index first_channel,
                        Index first_pixel) {
  const Index first_filter = p.gradient.groups.peel(part) * Index(p.out_channels) + first_channel;
  p.gradient.destination.storing(p.output, p.workspace, part, [&](auto store) {
#pragma unroll
    for (int j = 0; j < PIXELS; j++) {
      Index tap = first_pixel + j;
      const Index channel = p.gradient.destination.channels.peel(tap);
#pragma unroll
      for (int i = 0; i < CHANNELS; i++) {
        const float sum[1] = {acc[i][j]};
        store(first_filter + i, tap, channel, sum, tap < ALL_FILTER_TAPS && first_channel + i < Index(p.out_channels));
      }
    }
  });
}
