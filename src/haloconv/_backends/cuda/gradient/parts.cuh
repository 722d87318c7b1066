// Where the sums of a filter's gradient go. They run over all output pixels, which blocks share out in parts. Of
// several, each part's sums go to the workspace, for `gradient/join_parts.cu` to add up in a fixed order:
//
//   [part][filter][tap][channel], as floats, with the channels padded to a multiple of four
//
// Where a batch goes in slices, part 0 holds the sum of the slices so far.
#include "common/numbers.cuh"

using Input = Config::Input;

constexpr int count_filter_taps(int axis = 0) {
  return axis == Config::FILTER_RANK ? 1 : Config::FILTER_TAPS(axis) * count_filter_taps(axis + 1);
}
constexpr int ALL_FILTER_TAPS = count_filter_taps();

DEVICE Index share_start(Index pieces, Index parts, Index part) {
  return part * (pieces / parts) + lesser(part, pieces % parts);
}

// A lane has two pairs of sums, at columns 2 t and 8 + 2 t, as the tensor cores leave them. It trades one with its
// neighbour for a run of four, so that a quad stores whole sectors even in 16 bits. Returns the run's first column.
DEVICE int trade_pairs(float (&sums)[4]) {
  const int lane = thread_index() % 32, is_odd = lane % 2;
#pragma unroll
  for (int e = 0; e < 2; e++) {
    const float taken = as_float(shuffle(as_bits(is_odd ? sums[e] : sums[2 + e]), lane ^ 1));
    sums[e] = is_odd ? taken : sums[e], sums[2 + e] = is_odd ? sums[2 + e] : taken;
  }
  return is_odd * 8 + lane % 4 / 2 * 4;
}

struct GradientParts {
  Divisor channels;  // of one group
  i64 filters;       // of all groups
  i64 parts, first_part, is_joined;
  i64 filter_stride, channel_stride, tap_strides[Config::FILTER_RANK];

  DEVICE Index part_offset(Index part, Index filter, int tap, Index channel) const {
    return ((part * Index(filters) + filter) * ALL_FILTER_TAPS + tap) * (Index(channels.value) + 3 & ~3) + channel;
  }

  // RUN adjacent channels, from a multiple of RUN on, to a part or else to the gradient itself.
  template <bool TO_PART, int RUN>
  DEVICE void store(Input* output, char* workspace, Index part, Index filter, int tap, Index channel,
                    const float (&acc)[RUN], bool wanted) const {
    auto has = [&](int e) { return wanted && channel + e < Index(channels.value); };
    if constexpr (TO_PART)
      return store_global<4 * RUN>((float*)workspace + part_offset(part, filter, tap, channel), narrow<float>(acc),
                                   has(0));
    Index offset = filter * Index(filter_stride) + channel * Index(channel_stride);
#pragma unroll
    for (int i = Config::FILTER_RANK - 1; i >= 0; tap /= Config::FILTER_TAPS(i--))
      offset += tap % Config::FILTER_TAPS(i) * Index(tap_strides[i]);
    if constexpr (RUN <= Config::GRADIENT_RUN)
      return store_global<RUN * sizeof(Input)>(output + offset, narrow<Input>(acc), has(0));
#pragma unroll
    for (int e = 0; e < RUN; e++) {
      const float sum[1] = {acc[e]};
      store_global<sizeof(Input)>(output + (offset + e * Index(channel_stride)), narrow<Input>(sum), has(e));
    }
  }

  // Calls `body` with a function `store(filter, tap, channel, sums, wanted)`, so that all its stores share one branch.
  template <class Body>
  DEVICE void storing(Input* output, char* workspace, Index part, Body body) const {
    if (is_joined)
      body([&](const auto&... arguments) { store<true>(output, workspace, Index(first_part) + part, arguments...); });
    else
      body([&](const auto&... arguments) { store<false>(output, workspace, part, arguments...); });
  }
};
