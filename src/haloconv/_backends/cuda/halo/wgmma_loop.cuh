// Hopper's main loop. A consumer is a warpgroup; it multiplies straight from shared memory, with the filter as the rows
// and the positions as the columns. The filter comes by the TMA.
//
// A wgmma has 64 rows, but any multiple of 8 columns. So for filters such as 32 or 96 the two are SWAPPED.
//
// So they are where it GATHERS. A wgmma transposes no TF32, but it takes its rows from registers too, and so lanes load
// a 1x1 filter's NCHW input from a PIXEL_MAJOR stage. Where it PICKS, they load the filter so.
#include "common/descriptor.cuh"
#include "halo/picked_rows.cuh"
#include "halo/tiling.cuh"
#include "halo/ring.cuh"

constexpr int WARPS_PER_CONSUMER = 4;
constexpr int WGMMA_COLUMNS = Config::SWAPPED ? Config::CONSUMER_CHANNELS : Config::CONSUMER_PIXELS;
// [fragment][octet of columns][row g or g + 8][column 2 t or 2 t + 1], where a lane is 4 g + t.
using Accumulators = float[Config::CONSUMER_CHANNELS * Config::CONSUMER_PIXELS / WGMMA_COLUMNS / 64][WGMMA_COLUMNS / 2];

// A stage is [plane][tap][FILTER_ROWS output channels][DEPTH_BYTES]. The TMA is slow to fill in zeros, so where a
// layer has fewer channels than the tile, so has the stage. The other rows multiply whatever follows, and are never
// stored. With FILTER_MAJOR, each FILTER_LINE of them lie transposed, as [CHUNK_CHANNELS][FILTER_LINE].
struct FilterLoader {
  static constexpr int THREADS = 1;
  static constexpr int ROW_BYTES = Config::PICKS ? PICKED_ROW_BYTES : DEPTH_BYTES;

  static DEVICE void load(const Params& params, const Tile& tile, int chunk, int first_tap, const FilterRing& ring,
                          int) {
    barrier_arrive_expecting(ring.full(),
                             Config::PICKS ? Config::FILTER_ROWS * ROW_BYTES : Config::PLANES * FILTER_PLANE_BYTES);
    if constexpr (Config::PICKS) {
      const int term = (chunk * CHUNK_TAPS + first_tap) * (32 / sizeof(Operand));
      tensor_load(ring.stage(), params.filter_map, {term, int(tile.channel), int(tile.filter_group)}, ring.full());
    } else if constexpr (Config::FILTER_MAJOR) {
      auto place = [](int axis, int tap, int count) { return Config::TAPS_BACKWARDS(axis) ? count - 1 - tap : tap; };
#pragma unroll
      for (u32 i = 0, tap = first_tap; i < Config::STAGE_TAPS; i++, tap++) {
        const int row = place(0, tap / Config::TAPS(X), ALL_TAPS / Config::TAPS(X)),
                  column = place(1, tap % Config::TAPS(X), Config::TAPS(X));
        tensor_load(ring.stage() + i * Config::FILTER_ROWS * DEPTH_BYTES, params.filter_map,
                    {0, chunk * CHUNK_CHANNELS, int(tile.channel) / Config::FILTER_LINE, column, row}, ring.full());
      }
    } else {
      tensor_load(ring.stage(), params.filter_map,
                  {chunk * CHUNK_CHANNELS, int(tile.channel), first_tap, int(tile.filter_group), 0}, ring.full());
    }
  }
};

struct MainLoop {
  static constexpr int FRAGMENTS = sizeof(Accumulators) / sizeof(float[WGMMA_COLUMNS / 2]);
  static constexpr int DEPTHS = DEPTH_BYTES / 32;

  static constexpr bool TRANSPOSES_ROWS =
                            Config::SWAPPED ? Config::PIXEL_MAJOR && !Config::GATHERS : Config::FILTER_MAJOR,
                        TRANSPOSES_COLUMNS = Config::SWAPPED ? Config::FILTER_MAJOR : Config::PIXEL_MAJOR;

  PickedRows picked;
  Bits<16> gathered[DEPTHS][FRAGMENTS];  // which products still read when their step returns

  static DEVICE void begin() { wgmma_fence(); }
  static DEVICE void commit() { wgmma_commit(); }
  template <int PENDING_STEPS>
  static DEVICE void wait(Accumulators& acc) {
    wgmma_wait<PENDING_STEPS>();
#pragma unroll
    for (int i = 0; PENDING_STEPS == 0 && i < FRAGMENTS * WGMMA_COLUMNS / 2; i++)
      pin_register(acc[i % FRAGMENTS][i / FRAGMENTS]);
  }

  DEVICE void gather(u32 halo, int depth) {
    const int thread = thread_index() % 128;
#pragma unroll
    for (int n = 0; n < 2 * FRAGMENTS; n++) {
      const u32 byte = pixel_major_byte(position_of_row(thread, 0), n % 2 * 4 + thread % 4);
      const u32 first = halo + swizzle<SLAB_LINE_BYTES>(byte);
      const Bits<8> pair = load_shared<8>(first + pixel_major_byte(n / 2 * 64, 8 * depth));
      u32* words = gathered[depth][n / 2].word + n % 2 * 2;
      words[0] = pair.word[0], words[1] = pair.word[1];
    }
  }

  // These two are a whole step. Some products run while lanes load the rows of later ones, and the stage with the rows
  // has been read when they return.
  template <class Then>
  DEVICE void multiply_gathered(Accumulators& acc, u32 filter, u32 halo, bool add, Then after_the_step_before) {
    constexpr int PENDING = greater(DEPTHS - 2, 0);
    gather(halo, 0);
#pragma unroll
    for (int depth = 0; depth < DEPTHS; depth++) {
      if (depth + 1 < DEPTHS) gather(halo, depth + 1);
      begin();
#pragma unroll
      for (int i = 0; i < FRAGMENTS; i++)
        wgmma_from_registers<TF32>(acc[i], gathered[depth][i],
                                   descriptor<DEPTH_BYTES>(filter, 32 * depth, 8 * DEPTH_BYTES), add || depth);
      commit();
      if (depth == PENDING) fence_async_proxy();  // the TMA is to overwrite what threads have read
      if (PENDING > 0 || depth + 1 == DEPTHS) wait<PENDING>(acc);
      if (depth == PENDING / 2) after_the_step_before();
    }
  }

  template <int SPARE, class Then>
  DEVICE void multiply_picked(Accumulators& acc, const Tiling& tiling, u32 filter, u32 halo, bool add,
                              Then after_the_step_before) {
    picked.load(filter, 0);
#pragma unroll
    for (int tap = 0; tap < HALO_TAPS; tap++) {
      const u64 positions = descriptor<Config::ROW_BYTES>(halo, slot_of_tap(tiling, tap) * Config::ROW_BYTES,
                                                          OCTET_SLOTS * Config::ROW_BYTES);
      if (tap + 1 < HALO_TAPS) picked.load(filter, tap + 1);  // or each product would wait for the one before
      picked.pick(tap);
      begin();
      wgmma_from_registers<Operand, SPARE>(acc[0], picked.of_tap[tap], positions, add || tap);
      commit();
      if (tap + 2 == HALO_TAPS) fence_async_proxy();
      wait<2>(acc);
      if (tap == 1) after_the_step_before();
    }
  }

  // It leaves out the last SPARE positions.
  template <int SPARE = 0>
  static DEVICE void multiply(Accumulators& acc, const Tiling& tiling, u32 filter, u32 halo, int first_tap, bool add) {
#pragma unroll
    for (int tap = 0; tap < Config::STAGE_TAPS; tap++) {
      const u32 pixels = halo + slot_of_tap(tiling, first_tap + tap) * Config::ROW_BYTES;
#pragma unroll
      for (int depth = 0; depth < DEPTH_BYTES; depth += 32) {
        auto positions = [&](int octet) {
          return Config::PIXEL_MAJOR
                     ? descriptor<SLAB_LINE_BYTES>(halo, pixel_major_byte(8 * octet, depth / 2), 8 * SLAB_LINE_BYTES,
                                                   SLAB_BYTES)
                     : descriptor<Config::ROW_BYTES>(pixels, octet * OCTET_SLOTS * Config::ROW_BYTES + depth,
                                                     OCTET_SLOTS * Config::ROW_BYTES);
        };
        auto channels = [&](int first) {
          const u32 rows = (tap * Config::FILTER_ROWS + first) * DEPTH_BYTES;
          constexpr int LINE = 2 * Config::FILTER_LINE;
          return Config::FILTER_MAJOR
                     ? descriptor<LINE>(filter, rows + depth / 2 * LINE, 8 * LINE, CHUNK_CHANNELS * LINE)
                     : descriptor<DEPTH_BYTES>(filter, rows + depth, 8 * DEPTH_BYTES);
        };
        const u64 columns = Config::SWAPPED ? channels(0) : positions(0);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++) {
          const u64 rows = Config::SWAPPED ? positions(8 * i) : channels(64 * i);
          wgmma<Operand, TRANSPOSES_ROWS, TRANSPOSES_COLUMNS, SPARE>(acc[i], rows, columns, add || tap || depth);
        }
      }
    }
  }
};
