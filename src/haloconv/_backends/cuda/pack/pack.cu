// Rewrites any filter as [plane][output channel][tap][input channel], of Operand, with zeros up to 32 bytes.
// A thread takes one unit's channels at THREAD_TAPS taps. With WIDE_LOADS those are all the taps of a dense OIHW
// filter, which lie together in memory and come in 16-byte loads. ACROSS_FILTERS suits a transposed filter.
//
// In E4M3 a block takes one filter, and goes through it twice. Its scale is a power of two, which rounds nothing
// itself. The scales follow the filters.
#include "common/problem.cuh"
#include "common/units.cuh"

struct alignas(64) Params {
  Problem problem;
  Divisor units, filters;  // the units are of one tap
  i64 tasks, plane_bytes;
};

using Raw = RawUnits<Weight, 1, true>;

// After upsampling by two, a 3x3 window covers 2x2 pixels of the small image. Which taps see which of them depends on
// the parity of the output's row and column, so there are four 2x2 filters: [parity][output channel][tap][...].
DEVICE Unit subpixel_unit(const Raw (&raw)[Config::THREAD_TAPS], int parity, int small_tap) {
  float sums[UNIT_TERMS] = {};
#pragma unroll
  for (int n = 0; n < Config::THREAD_TAPS * UNIT_TERMS; n++) {
    const int tap = n / UNIT_TERMS, row = (tap / 3 + 1 - parity / 2) / 2, column = (tap % 3 + 1 - parity % 2) / 2;
    if (2 * row + column == small_tap) sums[n % UNIT_TERMS] += raw[tap].value(0, n % UNIT_TERMS);
  }
  return unit_of(sums);
}

using Raws = Raw[Config::THREAD_TAPS];

DEVICE void load(const Problem& p, Index filter, Index first_tap, Index unit, Raws& raw) {
  const Index channel = unit * UNIT_TERMS, channel_stride = p.weight_strides.channel;
  const Weight* from = p.weight + (weight_offset(p, filter) + channel * channel_stride);
  if constexpr (Config::WIDE_LOADS) {
    constexpr int RUN = lesser<int>(16 / sizeof(Weight), UNIT_TERMS);
#pragma unroll
    for (int i = 0; i < UNIT_TERMS * Config::THREAD_TAPS; i += RUN) {
      const auto vector = load_global<RUN * sizeof(Weight)>(from + i);
#pragma unroll
      for (int e = 0; e < RUN; e++) {
        const u32 bits = sizeof(Weight) == 4 ? vector.word[e * sizeof(Weight) / 4] : vector.word[e / 2] >> e % 2 * 16;
        raw[(i + e) % Config::THREAD_TAPS].load[(i + e) / Config::THREAD_TAPS] = {bits};
      }
    }
  } else {
#pragma unroll
    for (int n = 0; n < Config::THREAD_TAPS * UNIT_TERMS; n++) {
      const int c = n % UNIT_TERMS;
      Index offset = c * channel_stride;
#pragma unroll
      for (int i = Config::RANK - 1, tap = first_tap + n / UNIT_TERMS; i >= 0; tap /= Config::TAPS(i--))
        offset += tap % Config::TAPS(i) * Index(p.weight_strides.axis[i]);
      raw[n / UNIT_TERMS].load[c] =
          load_global<sizeof(Weight)>(from + offset, channel + c < Index(p.in_channels.value));
    }
  }
}

DEVICE void store(const Params& params, Index filter, Index first_tap, Index unit, const Raws& raw, float factor = 1) {
  const Problem& p = params.problem;
#pragma unroll
  for (int n = 0; n < (Config::SUBPIXEL ? 16 : Config::THREAD_TAPS); n++) {
    const Raw& own = raw[n % Config::THREAD_TAPS];
    Unit packed = Config::SUBPIXEL ? subpixel_unit(raw, n / 4, n % 4) : own.unit();
    if constexpr (SAME<Operand, E4M3>) packed = own.unit(0, [&](int, float value) { return value * factor; });
    const int tap = Config::REORDERS_TAPS ? Config::TAP_PLACE(first_tap + n) : first_tap + n;
    const i64 row = Config::SUBPIXEL ? (n / 4 * p.out_channels + filter) * 4 + n % 4 : i64(filter) * ALL_TAPS + tap;
    char* to = (char*)p.output + UNIT_BYTES * (row * params.units.value + unit);
#pragma unroll
    for (int plane = 0; plane < Config::PLANES; plane++)
      store_global<UNIT_BYTES>(to + plane * params.plane_bytes, packed.plane[plane]);
  }
}

DEVICE bool lacks_tap(Index filter, Unsigned tap) {
  u32 first_taps = 0;
#pragma unroll
  for (int i = Config::RANK - 1; i >= 0; tap /= Config::TAPS(i--)) first_taps |= u32(tap % Config::TAPS(i) == 0) << i;
  return short_axes_of(filter) & first_taps;
}

DEVICE void pack_task(const Params& params) {
  Index task = Index(block_index()) * Config::THREADS + thread_index();
  const bool busy = task < Index(params.tasks);
  Index unit, filter, first_tap;
  if constexpr (Config::ACROSS_FILTERS) {  // two lanes fill a sector of the packed filter, and the next ones follow the
                                           // source
    const int half = task % 2;
    task /= 2;
    if constexpr (Config::FILTERS_FASTEST) filter = params.filters.peel(task);
    first_tap = task % (ALL_TAPS / Config::THREAD_TAPS) * Config::THREAD_TAPS, task /= ALL_TAPS / Config::THREAD_TAPS;
    if constexpr (!Config::FILTERS_FASTEST) filter = params.filters.peel(task);
    unit = 2 * task + half;
  } else {
    unit = params.units.peel(task), filter = task / (ALL_TAPS / Config::THREAD_TAPS);
    first_tap = task % (ALL_TAPS / Config::THREAD_TAPS) * Config::THREAD_TAPS;
  }
  wait_for_predecessor();
  if (!busy || lacks_tap(filter, first_tap)) return;
  Raws raw;
  load(params.problem, filter, first_tap, unit, raw);
  store(params, filter, first_tap, unit, raw);
}

DEVICE u32 block_maximum(u32 value) {
#pragma unroll
  for (int apart = 16; apart; apart /= 2) value = greater(value, shuffle(value, thread_index() % 32 ^ apart));
  if (thread_index() % 32 == 0) store_shared<4>(shared_base() + thread_index() / 8, {value});
  sync_block();
#pragma unroll
  for (int warp = 0; warp < Config::THREADS / 32; warp++)
    value = greater(value, load_shared<4>(shared_base() + 4 * warp).word[0]);
  return value;
}

DEVICE void pack_scaled_filter(const Params& params) {
  const Index filter = block_index();
  auto for_each_task = [&](auto visit) {
    for (Index task = thread_index(); task < Index(params.units.value) * (ALL_TAPS / Config::THREAD_TAPS);
         task += Config::THREADS) {
      Index tap = task;
      const Index unit = params.units.peel(tap);
      Raws raw;
      load(params.problem, filter, tap * Config::THREAD_TAPS, unit, raw);
      visit(tap * Config::THREAD_TAPS, unit, raw);
    }
  };
  wait_for_predecessor();
  u32 largest = 0;  // as bits, among which a NaN's are the greatest
  for_each_task([&](Index, Index, const Raws& raw) {
#pragma unroll
    for (int n = 0; n < Config::THREAD_TAPS * UNIT_TERMS; n++)
      largest = greater(largest, as_bits(raw[n / UNIT_TERMS].value(0, n % UNIT_TERMS)) & 0x7fffffff);
  });
  largest = block_maximum(largest);
  // The least normal power of two that brings it within 448 = 1.75 * 2^8. A filter that is not finite gives only NaNs.
  const u32 exponent = greater<u32>((largest + 0x1fffff) >> 23, 9) - 8;
  const u32 scale = largest < 0x7f800000 ? exponent << 23 : 0x7fffffff;
  if (thread_index() == 0) store_global<4>((char*)params.problem.output + params.plane_bytes + 4 * filter, {scale});
  for_each_task([&](Index first_tap, Index unit, const Raws& raw) {
    store(params, filter, first_tap, unit, raw, as_float(254 - exponent << 23));
  });
}

KERNEL(Config::THREADS, 1) haloconv_pack(const GRID_CONSTANT Params params) {
  admit_successor();
  if constexpr (SAME<Operand, E4M3>)
    pack_scaled_filter(params);
  else
    pack_task(params);
}
