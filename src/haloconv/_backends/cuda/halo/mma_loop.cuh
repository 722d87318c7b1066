// The main loop of every GPU but Hopper. A consumer is one warp: it brings fragments to its registers with ldmatrix and
// multiplies them with mma.sync. The filter comes by asynchronous copies, or on Turing through registers.
#include "halo/tiling.cuh"
#include "halo/ring.cuh"

constexpr int WARPS_PER_CONSUMER = 1;
// [fragment][octet of positions][channel g or g + 8][position 2 t or 2 t + 1], where a lane is 4 g + t.
using Accumulators = float[Config::CONSUMER_CHANNELS / 16][Config::CONSUMER_PIXELS / 2];

// A stage is [plane][tap][output channel][DEPTH_BYTES]. Channels past the end repeat the last, and are never stored.
struct FilterLoader {
  static constexpr int THREADS = 32, ROW_LANES = DEPTH_BYTES / 16, ROWS_AT_ONCE = THREADS / ROW_LANES,
                       COPIES = TILE_CHANNELS / ROWS_AT_ONCE, ROW_BYTES = DEPTH_BYTES;

  static DEVICE void load(const Params& params, const Tile& tile, int chunk, int first_tap, const FilterRing& ring,
                          int lane) {
    const Problem& p = params.problem;
    const Tiling& t = params.tiling;
    const int row = lane / ROW_LANES, byte = lane % ROW_LANES * 16;
    const int last_row = lesser<Index>(Index(p.out_channels) - 1 - tile.channel, TILE_CHANNELS);
    const bool wanted = chunk * CHUNK_CHANNELS + byte / int(sizeof(Operand)) < int(p.in_channels.value);
    const char* first = (const char*)p.weight + (tile.filter_group * p.out_channels + tile.channel) * t.filter_bytes +
                        i64(chunk) * DEPTH_BYTES + byte;
#pragma unroll 1
    for (int part = 0; part < Config::PLANES * Config::STAGE_TAPS; part++) {
      const char* from =
          first + (first_tap + part % Config::STAGE_TAPS) * t.tap_bytes + part / Config::STAGE_TAPS * t.plane_bytes;
      const u32 to = ring.stage() + (part * TILE_CHANNELS + row) * DEPTH_BYTES + byte;
      auto source = [&](int i) { return from + lesser(row + i * ROWS_AT_ONCE, last_row) * t.filter_bytes; };
      auto place = [&](int i) { return swizzle<DEPTH_BYTES>(to + i % 2 * 512) + i / 2 * 1024; };
      constexpr int BATCH = lesser(COPIES, 8);
#pragma unroll
      for (int i = 0; i < COPIES; i += BATCH) {
        Bits<16> held[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
          if constexpr (ARCH >= 80)
            copy_async<16>(place(i + j), source(i + j), wanted);
          else
            held[j] = load_global<16>(source(i + j), wanted);
        }
#pragma unroll
        for (int j = 0; ARCH < 80 && j < BATCH; j++) store_shared<16>(place(i + j), held[j]);
      }
    }
    if constexpr (ARCH >= 80)
      barrier_arrive_after_copies(ring.full());
    else
      barrier_arrive(ring.full());
  }
};

struct MainLoop {
  static constexpr int FRAGMENTS = Config::CONSUMER_CHANNELS / 16;
  // After this many octets the swizzle repeats, so that further addresses are constant offsets.
  static constexpr int PERIOD = OCTET_SLOTS % 4 == 0 ? 2 : OCTET_SLOTS % 2 == 0 ? 4 : 8;

  static DEVICE void begin() {}
  static DEVICE void commit() {}
  template <int PENDING_STEPS>
  static DEVICE void wait(Accumulators&) {}

  // The fragments of two octets of positions.
  static DEVICE Bits<16> load_pixels(u32 pixels, int octet, int depth) {
    const int lane = thread_index() % 32;
    if constexpr (Config::PIXEL_MAJOR) {
      const u32 row = pixels + pixel_major_byte(8 * octet, lane % 16) + lane / 16 * 16;
      return load_matrices<4, true>(swizzle<SLAB_LINE_BYTES>(row) + depth / 2 * SLAB_LINE_BYTES);
    } else {
      const u32 row =
          pixels + ((octet % PERIOD + lane / 16) * OCTET_SLOTS + lane % 8) * Config::ROW_BYTES + (lane & 8) * 2;
      return load_matrices<4>((swizzle<Config::ROW_BYTES>(row) ^ depth) +
                              (octet - octet % PERIOD) * OCTET_SLOTS * Config::ROW_BYTES);
    }
  }

  template <int SPARE = 0>
  static DEVICE void multiply(Accumulators& acc, const Tiling& tiling, u32 filter, u32 halo, int first_tap, bool add) {
    const int lane = thread_index() % 32;
    const u32 filter_row = swizzle<DEPTH_BYTES>(filter + lane % 16 * DEPTH_BYTES + lane / 16 * 16);
    if (!add) {
#pragma unroll
      for (int i = 0; i < FRAGMENTS * Config::CONSUMER_PIXELS / 2; i++) acc[i % FRAGMENTS][i / FRAGMENTS] = 0;
    }
    // Unrolled, a tap loads its first fragments during the products of the one before. Turing would spill.
#pragma unroll(Config::PLANES == 1 && ARCH >= 80 ? 3 : 1)
    for (int tap = 0; tap < Config::STAGE_TAPS; tap++) {
      const u32 pixels = halo + slot_of_tap(tiling, first_tap + tap) * Config::ROW_BYTES;
#pragma unroll
      for (int depth = 0; depth < DEPTH_BYTES; depth += 32) {
        Bits<16> a[FRAGMENTS];
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++)
          a[i] = load_matrices<4>((filter_row ^ depth) + (tap * TILE_CHANNELS + 16 * i) * DEPTH_BYTES);
#pragma unroll
        for (int octet = 0; octet < Config::CONSUMER_PIXELS / 8; octet += 2) {
          const Bits<16> b = load_pixels(pixels, octet, depth);
#pragma unroll
          for (int i = 0; i < FRAGMENTS; i++) {
            mma<Operand>(acc[i] + 4 * octet, a[i], b.word[0], b.word[1]);
            mma<Operand>(acc[i] + 4 * octet + 4, a[i], b.word[2], b.word[3]);
          }
        }
      }
    }
  }
};
