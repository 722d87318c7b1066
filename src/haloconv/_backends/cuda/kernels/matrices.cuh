// Convolution as a product of two matrices that are never written out: filters [channel, term] and patches
// [pixel, term]. A term is one input channel at one tap; CHANNELS_FASTEST says in which order they are numbered.
// Rows past the end repeat the last ones, and are never stored. Terms past the end are zeros.
#include "prologue.cuh"

struct Term {
  Index number, channel;
  int tap[RANK];
  bool exists;
};

DEVICE Term term_at(const Problem& p, Index number) {
  Term term = {number, 0, {}, number < Index(p.terms)};
  Index taps = 0;
  if constexpr (ALL_TAPS == 1) {
    term.channel = number;
  } else if constexpr (CHANNELS_FASTEST) {
    taps = number, term.channel = p.in_channels.peel(taps);
  } else {
    term.channel = number / ALL_TAPS, taps = number % ALL_TAPS;
  }
#pragma unroll
  for (int i = RANK - 1; i > 0; i--) term.tap[i] = u32(taps) % TAPS(i), taps = u32(taps) / TAPS(i);
  term.tap[0] = taps;
  return term;
}

struct FilterRow {
  using Element = Weight;
  Index offset;

  static DEVICE FilterRow at(const Problem& p, Index group, Index channel, int run = 1) {
    const Index channels = p.out_channels;
    return {(group * channels + lesser(channel, channels - run)) * Index(p.weight_strides.outer)};
  }

  // RUN elements that are adjacent in memory.
  template <int RUN>
  DEVICE Bits<RUN * sizeof(Weight)> load(const Problem& p, const Term& term) const {
    Index within = term.number;
    if constexpr (!DENSE_TERMS) {
      within = term.channel * Index(p.weight_strides.channel);
#pragma unroll
      for (int i = 0; i < RANK; i++) within += term.tap[i] * Index(p.weight_strides.axis[i]);
    }
    return load_global<RUN * sizeof(Weight)>(p.weight + (offset + within), term.exists);
  }
};

struct PatchRow {
  using Element = Input;
  Index offset;  // of the window's first corner, which may lie in the padding
  int corner[RANK];
  Index sample, first_channel;

  static DEVICE PatchRow at(const Problem& p, Index group, Index number, int run = 1) {
    Pixel pixel = output_pixel(p, lesser(number, Index(p.pixels) - run));
    PatchRow row;
#pragma unroll
    for (int i = 0; i < RANK; i++) row.corner[i] = pixel.at[i] = pixel.at[i] * STRIDE(i) - int(p.pad_before[i]);
    row.sample = pixel.sample, row.first_channel = group * Index(p.in_channels.value);
    row.offset = pixel.offset(p.input_strides) + row.first_channel * Index(p.input_strides.channel);
    return row;
  }

  template <int RUN>
  DEVICE Bits<RUN * sizeof(Input)> load(const Problem& p, const Term& term) const {
    Index within = term.channel * Index(p.input_strides.channel);
    bool wanted = term.exists;
#pragma unroll
    for (int i = 0; i < RANK; i++) {
      const int reach = term.tap[i] * DILATION(i);
      int at = corner[i] + reach;
      wanted &= unpad(p, i, at, false);
      within += (PADDING(i) > ZEROS || UPSAMPLE(i) > 1 ? at - corner[i] : reach) * Index(p.input_strides.axis[i]);
    }
    return load_input<RUN, INPUT_ALONG_TERMS>(p, offset + within, sample, first_channel + term.channel, wanted);
  }
};
