// Packs a filter in a launch of its own, with a thread for each task.
//
// In E4M3 a block takes one filter, and goes through it twice. Its scale is a power of two, which rounds nothing
// itself. The scales follow the filters.
#include "pack/tasks.cuh"
#include "common/maximum.cuh"

struct alignas(64) Params {
  Problem problem;
  Packer packer;
};

DEVICE void pack_one_task(const Problem& p, const Packer& packer) {
  const Index number = Index(block_index()) * Config::THREADS + thread_index();
  const PackTask task = PackTask::numbered(packer, number);
  wait_for_predecessor();
  if (number < Index(packer.tasks)) pack_task(p, packer, p.weight, (char*)p.output, task);
}

DEVICE u32 block_maximum(u32 value) {
  value = warp_maximum(value);
  if (thread_index() % 32 == 0) store_shared<4>(shared_base() + thread_index() / 8, {value});
  sync_block();
#pragma unroll
  for (int warp = 0; warp < Config::THREADS / 32; warp++)
    value = greater(value, load_shared<4>(shared_base() + 4 * warp).word[0]);
  return value;
}

DEVICE void pack_scaled_filter(const Problem& p, const Packer& packer) {
  const Index filter = block_index();
  auto for_each_task = [&](auto visit) {
    for (Index number = thread_index(); number < Index(packer.units.value) * (ALL_TAPS / Packing::THREAD_TAPS);
         number += Config::THREADS) {
      Index tap = number;
      const Index unit = packer.units.peel(tap);
      const PackTask task = {filter, tap * Packing::THREAD_TAPS, unit};
      RawTaps raw;
      load_task(p, p.weight, task, raw);
      visit(task, raw);
    }
  };
  wait_for_predecessor();
  u32 largest = 0;  // as bits, among which a NaN's are the greatest
  for_each_task([&](const PackTask&, const RawTaps& raw) {
#pragma unroll
    for (int n = 0; n < Packing::THREAD_TAPS * UNIT_TERMS; n++)
      largest = greater(largest, as_bits(raw[n / UNIT_TERMS].value(0, n % UNIT_TERMS)) & 0x7fffffff);
  });
  largest = block_maximum(largest);
  // The least normal power of two that brings it within 448 = 1.75 * 2^8. A filter that is not finite gives only NaNs.
  const u32 exponent = greater<u32>((largest + 0x1fffff) >> 23, 9) - 8;
  const u32 scale = largest < 0x7f800000 ? exponent << 23 : 0x7fffffff;
  if (thread_index() == 0) store_global<4>((char*)p.output + packer.plane_bytes + 4 * filter, {scale});
  for_each_task([&](const PackTask& task, const RawTaps& raw) {
    store_task(p, packer, (char*)p.output, task, raw, as_float(254 - exponent << 23));
  });
}

KERNEL(Config::THREADS, 1) haloconv_pack(const GRID_CONSTANT Params params) {
  admit_successor();
  if constexpr (SAME<Operand, E4M3>)
    pack_scaled_filter(params.problem, params.packer);
  else
    pack_one_task(params.problem, params.packer);
}
