// A block's filters in shared memory, as floats: [input channel][tap][BLOCK_CHANNELS].
// FILTER_PITCH leaves a gap after each row, which spreads them over the banks.
#include "direct/window.cuh"

DEVICE u32 filter_place(u32 input, u32 tap, u32 filter) {
  return 4 * ((input * ALL_TAPS + tap) * Config::FILTER_PITCH + filter);
}

// Lanes go along a filter, as OIHW has it.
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
      store_shared<4>(shared_base() + filter_place(input, tap, filter), {as_bits(weight)});
  }
  sync_block();
}
