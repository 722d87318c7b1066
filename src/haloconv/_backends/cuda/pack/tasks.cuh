// Rewrites any filter as [plane][output channel][tap][input channel], of Operand, with zeros up to 32 bytes.
// A task is one unit's channels at THREAD_TAPS taps. With WIDE_LOADS those are all the taps of a dense OIHW filter,
// which lie together in memory and come in 16-byte loads. ACROSS_FILTERS suits a transposed filter.
#include "common/problem.cuh"
#include "common/units.cuh"

using Packing = Config::Packing;

struct Packer {
  Divisor units, filters;  // the units are of one tap
  i64 tasks, plane_bytes;
};

struct PackTask {
  Index filter, first_tap, unit;

  static DEVICE PackTask numbered(const Packer& packer, Index number) {
    constexpr int TAP_TASKS = ALL_TAPS / Packing::THREAD_TAPS;
    PackTask task;
    if constexpr (Packing::ACROSS_FILTERS) {  // two lanes fill a sector, and the next ones follow the source
      const int half = number % 2;
      number /= 2;
      if constexpr (Packing::FILTERS_FASTEST) task.filter = packer.filters.peel(number);
      task.first_tap = number % TAP_TASKS * Packing::THREAD_TAPS, number /= TAP_TASKS;
      if constexpr (!Packing::FILTERS_FASTEST) task.filter = packer.filters.peel(number);
      task.unit = 2 * number + half;
    } else {
      task.unit = packer.units.peel(number), task.filter = number / TAP_TASKS;
      task.first_tap = number % TAP_TASKS * Packing::THREAD_TAPS;
    }
    return task;
  }

  // A ragged phase may lack it.
  DEVICE bool has_tap() const {
    u32 first_taps = 0;
    Unsigned tap = first_tap;
#pragma unroll
    for (int i = Config::RANK - 1; i >= 0; tap /= Config::TAPS(i--)) first_taps |= u32(tap % Config::TAPS(i) == 0) << i;
    return !(short_axes_of(filter) & first_taps);
  }
};

using RawTap = RawUnits<Weight, 1, true>;

// After upsampling by two, a 3x3 window covers 2x2 pixels of the small image. Which taps see which of them depends on
// the parity of the output's row and column, so there are four 2x2 filters: [parity][output channel][tap][...].
DEVICE Unit subpixel_unit(const RawTap (&raw)[Packing::THREAD_TAPS], int parity, int small_tap) {
  float sums[UNIT_TERMS] = {};
#pragma unroll
  for (int n = 0; n < Packing::THREAD_TAPS * UNIT_TERMS; n++) {
    const int tap = n / UNIT_TERMS, row = (tap / 3 + 1 - parity / 2) / 2, column = (tap % 3 + 1 - parity % 2) / 2;
    if (2 * row + column == small_tap) sums[n % UNIT_TERMS] += raw[tap].value(0, n % UNIT_TERMS);
  }
  return unit_of(sums);
}

using RawTaps = RawTap[Packing::THREAD_TAPS];

// The task's first channel, at its filter's first tap.
DEVICE const Weight* source_of(const Problem& p, const Weight* weight, const PackTask& task) {
  return weight + (weight_offset(p, task.filter) + task.unit * UNIT_TERMS * Index(p.weight_strides.channel));
}

DEVICE void prefetch_task(const Problem& p, const Weight* weight, const PackTask& task) {
  const Weight* from = source_of(p, weight, task);
#pragma unroll
  for (int i = 0; Packing::WIDE_LOADS && i < UNIT_TERMS * Packing::THREAD_TAPS; i += 128 / sizeof(Weight))
    prefetch_global(from + i);
}

DEVICE void load_task(const Problem& p, const Weight* weight, const PackTask& task, RawTaps& raw) {
  const Index channel = task.unit * UNIT_TERMS, channel_stride = p.weight_strides.channel;
  const Weight* from = source_of(p, weight, task);
  if constexpr (Packing::WIDE_LOADS) {
    constexpr int RUN = lesser<int>(16 / sizeof(Weight), UNIT_TERMS);
#pragma unroll
    for (int i = 0; i < UNIT_TERMS * Packing::THREAD_TAPS; i += RUN) {
      const auto vector = load_global<RUN * sizeof(Weight)>(from + i);
#pragma unroll
      for (int e = 0; e < RUN; e++) {
        const u32 bits = sizeof(Weight) == 4 ? vector.word[e * sizeof(Weight) / 4] : vector.word[e / 2] >> e % 2 * 16;
        raw[(i + e) % Packing::THREAD_TAPS].load[(i + e) / Packing::THREAD_TAPS] = {bits};
      }
    }
  } else {
#pragma unroll
    for (int n = 0; n < Packing::THREAD_TAPS * UNIT_TERMS; n++) {
      const int c = n % UNIT_TERMS;
      Index offset = c * channel_stride;
#pragma unroll
      for (int i = Config::RANK - 1, tap = task.first_tap + n / UNIT_TERMS; i >= 0; tap /= Config::TAPS(i--))
        offset += tap % Config::TAPS(i) * Index(p.weight_strides.axis[i]);
      raw[n / UNIT_TERMS].load[c] =
          load_global<sizeof(Weight)>(from + offset, channel + c < Index(p.in_channels.value));
    }
  }
}

DEVICE void store_task(const Problem& p, const Packer& packer, char* packed_filter, const PackTask& task,
                       const RawTaps& raw, float factor = 1) {
  const Index filter = task.filter, first_tap = task.first_tap;
#pragma unroll
  for (int n = 0; n < (Config::SUBPIXEL ? 16 : Packing::THREAD_TAPS); n++) {
    const RawTap& own = raw[n % Packing::THREAD_TAPS];
    Unit packed = Config::SUBPIXEL ? subpixel_unit(raw, n / 4, n % 4) : own.unit();
    if constexpr (SAME<Operand, E4M3>) packed = own.unit(0, [&](int, float value) { return value * factor; });
    const int tap = Packing::REORDERS_TAPS ? Packing::TAP_PLACE(first_tap + n) : first_tap + n;
    const i64 row = Config::SUBPIXEL ? (n / 4 * p.out_channels + filter) * 4 + n % 4 : i64(filter) * ALL_TAPS + tap;
    char* to = packed_filter + UNIT_BYTES * (row * packer.units.value + task.unit);
#pragma unroll
    for (int plane = 0; plane < Config::PLANES; plane++)
      store_global<UNIT_BYTES>(to + plane * packer.plane_bytes, packed.plane[plane]);
  }
}

DEVICE void pack_task(const Problem& p, const Packer& packer, const Weight* weight, char* packed_filter,
                      const PackTask& task) {
  if (!task.has_tap()) return;
  RawTaps raw;
  load_task(p, weight, task, raw);
  store_task(p, packer, packed_filter, task, raw);
}
