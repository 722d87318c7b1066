// Hopper's main loop. A team is a warpgroup; it multiplies straight from shared memory, with the filter as the rows and
// the positions as the columns. The filter comes by the copy engine.
#include "halo_tiling.cuh"
#include "ring.cuh"

constexpr int TEAM_WARPS = 4;
// [fragment][octet of positions][channel g or g + 8][position 2 t or 2 t + 1], where a lane is 4 g + t.
using Sums = float[TEAM_CHANNELS / 64][TEAM_PIXELS / 2];

// A stage is [plane][tap][output channel][ROW_BYTES].
struct FilterLoader {
  static constexpr int THREADS = 1;

  static DEVICE void load(const Params& params, const Tile& tile, int chunk, int first_tap, const FilterRing& ring,
                          int) {
    barrier_arrive_expecting(ring.full(), FILTER_BYTES);
    tensor_load(ring.stage(), params.filter_map,
                {chunk * CHUNK_CHANNELS, int(tile.channel), first_tap, int(tile.group), 0}, ring.full());
  }
};

// `octet_bytes` lie between groups of 8 rows, and `slab_bytes` between the slabs of a PIXEL_MAJOR matrix.
template <int LINE_BYTES>
DEVICE u64 descriptor(u32 address, u32 octet_bytes, u32 slab_bytes = 16) {
  constexpr u64 SWIZZLE_MODE = LINE_BYTES == 128 ? 1 : LINE_BYTES == 64 ? 2 : 3;
  return (address >> 4 | slab_bytes >> 4 << 16) | u64(octet_bytes >> 4) << 32 | SWIZZLE_MODE << 62;
}

struct MainLoop {
  static constexpr int FRAGMENTS = TEAM_CHANNELS / 64;
  static constexpr bool ASYNCHRONOUS = PLANES == 1;  // whether a step may still be reading its stages when it returns

  static DEVICE void start(Sums& sums) {
#pragma unroll
    for (int i = 0; PLANES == 2 && i < FRAGMENTS * TEAM_PIXELS / 2; i++) sums[i % FRAGMENTS][i / FRAGMENTS] = 0;
  }

  static DEVICE void issue(Sums& sums, const Tiling& tiling, u32 filter, u32 halo, int first_tap, bool add) {
#pragma unroll
    for (int tap = 0; tap < STAGE_TAPS; tap++) {
      const u32 pixels = halo + slot_of_tap(tiling, first_tap + tap) * ROW_BYTES;
#pragma unroll
      for (int depth = 0; depth < ROW_BYTES; depth += 32) {
        const u64 b = PIXEL_MAJOR ? descriptor<128>(halo + depth / 2 * 128, 1024, SLAB_BYTES)
                                  : descriptor<ROW_BYTES>(pixels + depth, OCTET_SLOTS * ROW_BYTES);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++) {
          const u64 a =
              descriptor<ROW_BYTES>(filter + (tap * TILE_CHANNELS + 64 * i) * ROW_BYTES + depth, 8 * ROW_BYTES);
          wgmma<Operand, PIXEL_MAJOR>(sums[i], a, b, add || tap || depth);
        }
      }
    }
  }

  static DEVICE void finish(Sums& sums) {
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < FRAGMENTS * TEAM_PIXELS / 2; i++) pin_register(sums[i % FRAGMENTS][i / FRAGMENTS]);
  }

  // One filter stage. On return, the step before it has finished.
  static DEVICE void step(Sums& sums, const Tiling& tiling, u32 filter, u32 halo, int first_tap, bool is_first) {
    if constexpr (PLANES == 1) {
      wgmma_fence();
      issue(sums, tiling, filter, halo, first_tap, !is_first);
      wgmma_commit();
      wgmma_wait<1>();
    } else {
      // Tensor cores truncate their sums. So they make only short ones, which the FMA units add up with rounding.
      Sums part;
      wgmma_fence();
      issue(part, tiling, filter + FILTER_BYTES / 2, halo, first_tap, false);
      issue(part, tiling, filter, halo + HALO_BYTES / 2, first_tap, true);
      wgmma_commit();
      finish(part);
#pragma unroll
      for (int i = 0; i < TEAM_PIXELS / 2; i++) add_correction(sums[0][i], part[0][i]);
      wgmma_fence();
      issue(part, tiling, filter, halo, first_tap, false);
      wgmma_commit();
      finish(part);
#pragma unroll
      for (int i = 0; i < TEAM_PIXELS / 2; i++) sums[0][i] += part[0][i];
    }
  }
};
