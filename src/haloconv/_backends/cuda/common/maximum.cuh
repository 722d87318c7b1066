#include "common/numbers.cuh"

// Collective.
DEVICE u32 warp_maximum(u32 value) {
#pragma unroll
  for (int apart = 16; apart; apart /= 2) value = greater(value, shuffle(value, thread_index() % 32 ^ apart));
  return value;
}
