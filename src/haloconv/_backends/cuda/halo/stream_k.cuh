// Joins the accumulators of a tile whose chunks were shared among blocks. The block with the last chunk adds those of
// the blocks before it in a fixed order, so results repeat. It waits only on lower-numbered blocks. A whole GPU holds
// all blocks at once; on a share of one, this relies on blocks starting in order, which CUDA does but does not promise.
//
// The workspace has a record for each consumer of each block: a flag, then the accumulators as the threads hold them. A
// flag is set while it equals a random 64-bit token, and its reader clears it, so the workspace needs no launch to
// initialise it.
#include "halo/staged_epilogue.cuh"

constexpr int ACCUMULATORS = sizeof(Accumulators) / sizeof(float), FLAG_BYTES = 128;

DEVICE char* record_of(const Params& params, Index block, const Consumer& consumer) {
  return params.problem.workspace +
         (block * Config::CONSUMERS + consumer.number) * (FLAG_BYTES + THREADS_PER_CONSUMER * ACCUMULATORS * 4);
}

DEVICE float& acc_at(Accumulators& acc, int i) {
  constexpr int OF_FRAGMENT = sizeof(acc[0]) / sizeof(float);
  return acc[i / OF_FRAGMENT][i % OF_FRAGMENT];
}

DEVICE void hand_on(const Params& params, const Consumer& consumer, Accumulators& acc) {
  char* record = record_of(params, block_index(), consumer);
#pragma unroll
  for (int i = 0; i < ACCUMULATORS; i += 4) {
    const float four[4] = {acc_at(acc, i), acc_at(acc, i + 1), acc_at(acc, i + 2), acc_at(acc, i + 3)};
    store_global<16>(record + FLAG_BYTES + (i / 4 * THREADS_PER_CONSUMER + consumer.thread) * 16, narrow<float>(four));
  }
  consumer.sync();
  if (consumer.thread == 0) publish((u64*)record, params.tiling.ready_token);
}

DEVICE void collect(const Params& params, const Consumer& consumer, Index tile, Accumulators& acc) {
  const Tiling& t = params.tiling;
  const Index first = t.share.quotient(tile * Index(t.chunks.value));
  if (first + consumer.thread < block_index()) {  // a tile has fewer helpers than a consumer has threads
    char* record = record_of(params, first + consumer.thread, consumer);
    wait_until_published((const u64*)record, t.ready_token);
    store_global<8>(record, {});
  }
  consumer.sync();
  for (Index block = first; block < block_index(); block++) {
    const char* record = record_of(params, block, consumer);
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i += 4) {
      const Bits<16> four =
          load_global<16>(record + FLAG_BYTES + (i / 4 * THREADS_PER_CONSUMER + consumer.thread) * 16);
#pragma unroll
      for (int e = 0; e < 4; e++) acc_at(acc, i + e) += widen<float>(four, e);
    }
  }
}
