// The rows of a convolution's two matrices, for `common/matrices.cuh`.

struct FilterRow {
  using Element = Weight;
  Index offset;

  static DEVICE FilterRow at(const Problem& p, Index group, Index channel, int run = 1) {
    const Index channels = p.out_channels;
    return {weight_offset(p, group * channels + lesser(channel, channels - run))};
  }

  // RUN elements that are adjacent in memory.
  template <int RUN>
  DEVICE Bits<RUN * sizeof(Weight)> load(const Problem& p, const Term& term) const {
    Index within = term.number;
    if constexpr (!Config::DENSE_TERMS) {
      within = term.channel * Index(p.weight_strides.channel);
#pragma unroll
      for (int i = 0; i < Config::RANK; i++) within += term.tap[i] * Index(p.weight_strides.axis[i]);
    }
    return load_global<RUN * sizeof(Weight)>(p.weight + (offset + within), term.exists);
  }
};

struct PatchRow {
  using Element = Input;
  Index offset;  // of the window's first corner, which may lie in the padding
  int corner[Config::RANK];
  Index sample, first_channel;

  static DEVICE PatchRow at(const Problem& p, Index group, Index number, int run = 1) {
    Pixel pixel = output_pixel(p, lesser(number, Index(p.pixels) - run));
    PatchRow row;
#pragma unroll
    for (int i = 0; i < Config::RANK; i++)
      row.corner[i] = pixel.at[i] = pixel.at[i] * Config::STRIDE(i) - int(p.pad_before[i]);
    row.sample = pixel.sample, row.first_channel = group * Index(p.in_channels.value);
    row.offset = pixel.offset(p.input_strides) + row.first_channel * Index(p.input_strides.channel);
    return row;
  }

  template <int RUN>
  DEVICE Bits<RUN * sizeof(Input)> load(const Problem& p, const Term& term) const {
    Index within = term.channel * Index(p.input_strides.channel);
    bool wanted = term.exists;
#pragma unroll
    for (int i = 0; i < Config::RANK; i++) {
      const int reach = term.tap[i] * Config::DILATION(i);
      int at = corner[i] + reach;
      wanted &= unpad(p, i, at, false);
      within += (Config::PADDING(i) > ZEROS || Config::UPSAMPLE(i) > 1 ? at - corner[i] : reach) *
                Index(p.input_strides.axis[i]);
    }
    return load_input<RUN, Config::INPUT_ALONG_TERMS>(p, offset + within, sample, first_channel + term.channel, wanted);
  }
};

constexpr bool has_tap_masks(int axis = 0, bool padded = false) {
  if (axis == Config::RANK) return padded && ALL_TAPS <= 32;
  return Config::PADDING(axis) <= ZEROS && Config::UPSAMPLE(axis) == 1 &&
         has_tap_masks(axis + 1, padded || Config::PADDING(axis) == ZEROS);
}

// A patch that keeps a bit for each tap outside the zero padding, which is cheaper to hold and to test than its corner.
struct MaskedPatchRow {
  using Element = Input;
  Index offset, sample, first_channel;
  u32 inside;

  static DEVICE MaskedPatchRow at(const Problem& p, Index group, Index number, int run) {
    const PatchRow row = PatchRow::at(p, group, number, run);
    u32 inside = 0;
#pragma unroll
    for (int n = 0; n < lesser(ALL_TAPS, 32); n++) {
      bool exists = true;
#pragma unroll
      for (int i = Config::RANK - 1, tap = n; i >= 0; tap /= Config::TAPS(i--)) {
        int at = row.corner[i] + tap % Config::TAPS(i) * Config::DILATION(i);
        exists &= unpad(p, i, at, false);
      }
      inside |= u32(exists) << n;
    }
    return {row.offset, row.sample, row.first_channel, inside};
  }

  template <int RUN>
  DEVICE Bits<RUN * sizeof(Input)> load(const Problem& p, const Term& term) const {
    Index within = term.channel * Index(p.input_strides.channel);
    u32 tap = 0;
#pragma unroll
    for (int i = 0; i < Config::RANK; i++)
      within += term.tap[i] * Config::DILATION(i) * Index(p.input_strides.axis[i]),
          tap = tap * Config::TAPS(i) + term.tap[i];
    const bool wanted = inside & u32(term.exists) << tap % 32;
    return load_input<RUN, Config::INPUT_ALONG_TERMS>(p, offset + within, sample, first_channel + term.channel, wanted);
  }
};

using LongLivedPatchRow = Pick<has_tap_masks(), MaskedPatchRow, PatchRow>;
