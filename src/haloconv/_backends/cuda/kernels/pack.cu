// Rewrites any filter as [plane][output channel][tap][input channel], of Operand, with zeros up to 32 bytes.
// A thread takes one unit's channels at THREAD_TAPS taps. With WIDE_LOADS those are all the taps of a dense OIHW
// filter, which lie together in memory and come in 16-byte loads.
#include "geometry.cuh"
#include "units.cuh"

struct alignas(64) Params {
  Problem problem;
  Divisor units;  // of one tap
  i64 tasks, plane_bytes;
};

KERNEL(THREADS, 1) haloconv_pack(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  Index task = Index(block_index()) * THREADS + thread_index();
  const bool busy = task < Index(params.tasks);
  const Index unit = params.units.peel(task), filter = task / (ALL_TAPS / THREAD_TAPS);
  const int first_tap = task % (ALL_TAPS / THREAD_TAPS) * THREAD_TAPS;
  const Index channel = unit * UNIT_TERMS, channel_stride = p.weight_strides.channel;
  const Weight* from = p.weight + (filter * Index(p.weight_strides.outer) + channel * channel_stride);
  wait_for_predecessor();
  if (!busy) return;

  RawUnits<Weight, 1, true> raw[THREAD_TAPS];
  if constexpr (WIDE_LOADS) {
    constexpr int RUN = lesser<int>(16 / sizeof(Weight), UNIT_TERMS);
#pragma unroll
    for (int i = 0; i < UNIT_TERMS * THREAD_TAPS; i += RUN) {
      const auto vector = load_global<RUN * sizeof(Weight)>(from + i);
#pragma unroll
      for (int e = 0; e < RUN; e++) {
        const u32 bits = sizeof(Weight) == 4 ? vector.word[e * sizeof(Weight) / 4] : vector.word[e / 2] >> e % 2 * 16;
        raw[(i + e) % THREAD_TAPS].load[(i + e) / THREAD_TAPS] = {bits};
      }
    }
  } else {
    int tap = first_tap;
#pragma unroll
    for (int i = RANK - 1; i >= 0; i--) from += tap % TAPS(i) * Index(p.weight_strides.axis[i]), tap /= TAPS(i);
#pragma unroll
    for (int c = 0; c < UNIT_TERMS; c++)
      raw[0].load[c] = load_global<sizeof(Weight)>(from + c * channel_stride, channel + c < Index(p.in_channels.value));
  }

#pragma unroll
  for (int tap = 0; tap < THREAD_TAPS; tap++) {
    const Unit packed = raw[tap].unit();
    char* to = (char*)p.output + 16 * ((i64(filter) * ALL_TAPS + first_tap + tap) * params.units.value + unit);
#pragma unroll
    for (int plane = 0; plane < PLANES; plane++) store_global<16>(to + plane * params.plane_bytes, packed.plane[plane]);
  }
}
