// A ring of stages in shared memory between producer and consumer warps. Each stage has two barriers: `full` opens when
// its data has landed, `empty` when every consumer warp is done with it. Every thread keeps its own place in the ring.
//
// SHARERS blocks of a cluster, whose ranks are APART, may want the same data. Then they take turns to have the copy
// engine bring a stage to them all, and a stage is empty when the consumers of all are done with it.

template <int STAGES, int STAGE_BYTES, int SHARERS = 1, int APART = 1>
struct Ring {
  u32 stages, barriers;
  u32 index = 0, lap = 0, turn = 0;

  DEVICE void init(int producer_arrivals, int consumer_arrivals) const {
#pragma unroll
    for (int i = 0; i < STAGES; i++) {
      barrier_init(barriers + 16 * i, producer_arrivals);
      barrier_init(barriers + 16 * i + 8, consumer_arrivals * SHARERS);
    }
  }

  DEVICE u32 stage() const { return stages + index * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + 16 * index; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void wait_until_full() const { barrier_wait(full(), lap); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }
  DEVICE void advance() {
    if (++index == STAGES) index = 0, lap ^= 1;
    turn++;
  }

  static DEVICE u32 my_place() { return u32(block_index()) / APART % SHARERS; }
  static DEVICE u32 rank_at(u32 place) { return u32(block_index()) % CLUSTER_BLOCKS + (place - my_place()) * APART; }

  // Every sharer calls this, for each box of a stage.
  DEVICE void copy(u32 to, const TensorMap& map, Corner corner, u32 barrier) const {
    constexpr u32 RANKS = ((1 << SHARERS * APART) - 1) / ((1 << APART) - 1);
    if constexpr (SHARERS == 1)
      tensor_load(to, map, corner, barrier);
    else if (turn % SHARERS == my_place())
      tensor_multicast(to, map, corner, barrier, RANKS << rank_at(0));
  }

  // One arrival of a warp at a stage's `empty` barrier. The whole warp calls it.
  static DEVICE void release(u32 empty, u32 lane) {
    if (lane < SHARERS) SHARERS == 1 ? barrier_arrive(empty) : barrier_arrive_at(empty, rank_at(lane));
  }

  // For the producer, at the end: a block must last until the others have arrived at its barriers.
  DEVICE void drain() {
    for (int i = 0; SHARERS > 1 && i < STAGES; i++, advance()) wait_until_empty();
  }
};

// A loader can `seek` a tile and then `load` its chunks. Layout, padding and conversion end there.
enum LoaderKind { COPY_ENGINE, REWRITING, TRANSPOSING, ASYNC_COPIES, REGISTERS };

using HaloRing = Ring<HALO_STAGES, HALO_BYTES, LOADER == COPY_ENGINE ? INPUT_SHARERS : 1>;
using FilterRing = Ring<FILTER_STAGES, FILTER_BYTES, FILTER_SHARERS, INPUT_SHARERS>;
using RawRing = Ring<RAW_STAGES, RAW_BYTES, LOADER == TRANSPOSING ? INPUT_SHARERS : 1>;

// Shared memory is [halo stages][filter stages][staging][raw stages][barriers]. `halo/config.py` sizes it.
DEVICE u32 barriers_after(int stages) { return shared_base() + BARRIERS_OFFSET + 16 * stages; }
DEVICE HaloRing halo_ring() { return {shared_base(), barriers_after(0)}; }
DEVICE FilterRing filter_ring() { return {shared_base() + HALO_STAGES * HALO_BYTES, barriers_after(HALO_STAGES)}; }
DEVICE RawRing raw_ring() { return {shared_base() + RAW_OFFSET, barriers_after(HALO_STAGES + FILTER_STAGES)}; }
DEVICE u32 residual_barriers() { return barriers_after(HALO_STAGES + FILTER_STAGES + RAW_STAGES); }
