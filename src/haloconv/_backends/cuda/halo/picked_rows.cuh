// An OIHW filter, read where it lies. Its taps are adjacent, which no descriptor can describe. So a stage has all the
// taps of 32 bytes of channels, and lanes pick each tap's rows of a wgmma out of it:
//
//   [FILTER_ROWS][channel][tap]
//
// In each half of a row, lane 4 g + t needs HALO_TAPS adjacent words. As that is odd, a warp's loads take no bank more
// than twice. Padded rows would make that once, but the TMA writes those more slowly.
#include "halo/tiling.cuh"

constexpr int PICKED_ROW_BYTES = 32 * HALO_TAPS;

struct PickedRows {
  u32 words[4][HALO_TAPS];
  Bits<16> of_tap[HALO_TAPS];  // which products still read when their step returns

  // The taps come in order. In 16 bits, a word serves two of them.
  DEVICE void load(u32 stage, int tap) {
    const u32 thread = thread_index() % 128;
    stage += (thread / 32 * 16 + thread % 32 / 4) * PICKED_ROW_BYTES + thread % 4 * 4 * HALO_TAPS;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const u32 first = stage + n % 2 * 8 * PICKED_ROW_BYTES + n / 2 * 16 * HALO_TAPS;
      auto fetch = [&](int i) { words[n][i] = load_shared<4>(first + 4 * i).word[0]; };
      if constexpr (sizeof(Operand) == 4) {
        fetch(tap);
      } else {
        if (tap % 2 == 0) fetch(tap / 2);
        if (tap % 2 == 1 || tap == 0) fetch((HALO_TAPS + tap) / 2);
      }
    }
  }

  DEVICE void pick(int tap) {
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const u32 pair = permute_bytes(words[n][tap / 2], words[n][(HALO_TAPS + tap) / 2], tap % 2 ? 0x5432 : 0x7610);
      of_tap[tap].word[n] = sizeof(Operand) == 4 ? words[n][tap] : pair;
    }
  }
};
