// Packs the filter within the halo kernel, which saves a launch.
//
// The tasks are cut into slices, one for each of the first blocks. A block's consumers pack its own. Its filter warp
// then marks that as done, and waits for the others. Their blocks may not be running, where other work holds the SMs.
// So it waits only for a while, and then has missing slices packed too. Their owners will write the same bytes again.
//
// The marks follow the packed filter, in a word for each lane of that warp:
//
//   word 0       [48 bits of the token][how many blocks have left]
//   word 1 + i   [48 bits of the token][a bit for each of the slices 16 i to 16 i + 15]
//
// The first block to need a word finds anything there, and writes the token. The last to leave clears them all. So they
// need no launch to initialise them, a graph can be replayed, and blocks may run in any order.
#include "common/maximum.cuh"
#include "halo/staging.cuh"

struct SlicePacking {
  static constexpr int THREADS = Config::CONSUMERS * THREADS_PER_CONSUMER, WORD_SLICES = 16, NO_SLICE = -1;
  const Params& params;

  DEVICE void init() const {
    barrier_init(shared(IS_PACKED), THREADS / 32);
    barrier_init(shared(OWN_IS_MARKED), 1);
    barrier_init(shared(NEXT_IS_NAMED), 1);
  }

  // For all consumers, in the place of `wait_for_predecessor`.
  DEVICE void pack() const {
    if (!params.unpacked) return wait_for_predecessor();
    for_tasks(block_index(), [&](const PackTask& task) { prefetch_task(params.problem, params.unpacked, task); });
    wait_for_predecessor();
    for (int slice = block_index(), round = 0; slice != NO_SLICE; round++) {
      for_tasks(slice, [&](const PackTask& task) {
        pack_task(params.problem, params.packer, params.unpacked, (char*)params.problem.weight, task);
      });
      sync_warp();
      if (thread_index() % 32 == 0) barrier_arrive(shared(IS_PACKED));
      barrier_wait(shared(NEXT_IS_NAMED), round % 2);
      slice = warp_uniform(thread_index() % 32 == 0 ? load_shared<4>(shared(NEXT_SLICE)).word[0] : 0);
    }
  }

  // For those who load halos, whose requests would otherwise stand in the filter's way.
  DEVICE void wait_for_own_slice() const {
    if (params.unpacked) barrier_wait(shared(OWN_IS_MARKED), 0);
  }

  // For the whole filter warp.
  DEVICE void wait_for_all_slices(int lane) const {
    if (!params.unpacked) return;
    const int slices = params.slices, first_slice = (lane - 1) * WORD_SLICES;
    u64* word = words() + lane;
    u32 missing = lane ? (1 << greater(lesser(slices - first_slice, WORD_SLICES), 0)) - 1 : 0;
    for (int slice = block_index(), round = 0; slice != NO_SLICE; round++) {
      const bool marks = slice < slices && lane == 1 + slice / WORD_SLICES;
      if (marks || lane == 0) {
        const u64 seen = acquire(word);
        if (!has_token(seen)) replace_word(word, seen, blank_word());
      }
      barrier_wait(shared(IS_PACKED), round % 2);
      if (marks) publish_bits(word, 1 << slice % WORD_SLICES);
      sync_warp();
      if (round == 0 && lane == 0) barrier_arrive(shared(OWN_IS_MARKED));
      for (int polls = round == 0 ? params.patience : 1; missing && polls > 0; polls--)
        if (const u64 seen = acquire(word); has_token(seen)) missing &= ~seen;
      slice = preferred_slice(first_slice, missing);
      if (lane == 0) store_shared<4>(shared(NEXT_SLICE), {u32(slice)}), barrier_arrive(shared(NEXT_IS_NAMED));
    }
    // All lanes follow what each has acquired. After `sync_warp`, ptxas would still take them to be apart, and load
    // filters with no uniform registers.
    sync_threads(1 + Config::WGMMA * Config::CONSUMERS, 32);
    if constexpr (Config::WGMMA) fence_async_proxy_global();
  }

  // For that warp's first lane, when it has nothing more to do.
  DEVICE void leave() const {
    if (!params.unpacked || count_up(words()) - blank_word() + 1 < block_count()) return;
    for (int i = 0; i <= ceil_div(params.slices, WORD_SLICES); i++) store_global<8>(words() + i, {});
  }

 private:
  enum Shared { IS_PACKED, OWN_IS_MARKED, NEXT_IS_NAMED, NEXT_SLICE };  // three barriers and a number, after all others
  static DEVICE u32 shared(Shared place) {
    return residual_barriers() + 16 * Config::CONSUMERS * Config::TMA_RESIDUAL + 8 * place;
  }

  DEVICE u64* words() const {
    return (u64*)((char*)params.problem.weight + Config::PLANES * params.packer.plane_bytes);
  }
  DEVICE u64 blank_word() const { return u64(params.tiling.ready_token) >> WORD_SLICES << WORD_SLICES; }
  DEVICE bool has_token(u64 word) const { return (word ^ blank_word()) >> WORD_SLICES == 0; }

  template <class Visit>
  DEVICE void for_tasks(int slice, Visit visit) const {
    const Index first = lesser<int>(slice, params.slices) * Index(params.slice_tasks);
    const Index end = lesser(first + Index(params.slice_tasks), Index(params.packer.tasks));
#pragma unroll 1
    for (Index number = first + thread_index(); number < end; number += THREADS)
      visit(PackTask::numbered(params.packer, number));
  }

  // Of those that the lanes miss. Blocks prefer different ones, and so share them out.
  static DEVICE int preferred_slice(int first_slice, u32 missing) {
    u32 best = 0;
#pragma unroll 1
    for (int slice = first_slice; missing; missing /= 2, slice++)
      if (missing % 2) best = greater(best, ~u32(slice ^ block_index()));
    best = warp_uniform(warp_maximum(best));
    return best ? ~best ^ block_index() : NO_SLICE;
  }
};
