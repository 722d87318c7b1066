// A ring of stages in shared memory between producer and consumer warps. Each stage has two barriers: `full` opens when
// its data has landed, `empty` when every consumer warp is done with it. Every thread keeps its own place in the ring.

template <int STAGES, int STAGE_BYTES>
struct Ring {
  u32 stages, barriers;
  u32 index = 0, lap = 0;

  DEVICE void init(int producer_arrivals, int consumer_arrivals) const {
#pragma unroll
    for (int i = 0; i < STAGES; i++) {
      barrier_init(barriers + 16 * i, producer_arrivals);
      barrier_init(barriers + 16 * i + 8, consumer_arrivals);
    }
  }

  DEVICE u32 stage() const { return stages + index * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + 16 * index; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void wait_until_full() const { barrier_wait(full(), lap); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }
  DEVICE void advance() {
    if (++index == STAGES) index = 0, lap ^= 1;
  }
};
