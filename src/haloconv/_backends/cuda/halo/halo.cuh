// The halo kernel: persistent blocks of specialised warps, around the main loop that was included before this file.
//
//   one producer warp     filter stages ---\
//                                           CONSUMERS consumers --- staging --- output
//   the other producers   halo stages  ----/
#include "halo/loaders.cuh"
#include "halo/staged_epilogue.cuh"
#include "halo/stream_k.cuh"
#ifdef PACKS
#include "halo/packing.cuh"
#else
struct SlicePacking {
  const Params& params;
  DEVICE void init() const {}
  DEVICE void pack() const { wait_for_predecessor(); }
  DEVICE void wait_for_own_slice() const {}
  DEVICE void wait_for_all_slices(int) const {}
  DEVICE void leave() const {}
};
#endif

DEVICE void produce_filters(const Params& params, int thread) {
  FilterRing ring = filter_ring();
  Segment segment;
  for (Schedule schedule(params.tiling); schedule.next(params.tiling, segment);) {
    const Tile tile(params.tiling, segment.tile);
    for (int chunk = segment.first_chunk; chunk < segment.end_chunk; chunk++) {
      int channels = chunk;
      const int first_tap = take_outer_tap(params.tiling, channels) * HALO_TAPS;
#pragma unroll 1
      for (int tap = tile.tap_from(0); tap < CHUNK_TAPS; tap = tile.tap_from(tap + Config::STAGE_TAPS)) {
        ring.wait_until_empty();
        FilterLoader::load(params, tile, channels, first_tap + tap, ring, thread);
        ring.advance();
      }
    }
  }
}

DEVICE void produce_halos(const Params& params, int thread) {
  HaloRing ring = halo_ring();
  HaloLoader loader(thread);
  Segment segment;
  bool is_first = true;
  for (Schedule schedule(params.tiling); schedule.next(params.tiling, segment); is_first = false) {
    Tile tile(params.tiling, segment.tile);
    do {  // once for each outer tap
      int chunk = segment.first_chunk;
      tile.outer_tap = take_outer_tap(params.tiling, chunk);
      int count = segment.end_chunk - segment.first_chunk;
      if constexpr (HAS_OUTER_TAPS) count = lesser(count, int(params.tiling.tap_chunks.value) - chunk);
      loader.seek(params, tile);
      if (is_first) wait_for_predecessor(), SlicePacking{params}.wait_for_own_slice();
#pragma unroll 1
      for (const int end = chunk + count; chunk < end; chunk++, ring.advance()) loader.load(params, chunk, ring);
      segment.first_chunk += count;
    } while (HAS_OUTER_TAPS && segment.first_chunk < segment.end_chunk);
  }
}

// Whether a step is still reading its stages when it returns. It has finished when the next one returns.
constexpr bool STEPS_OVERLAP = Config::WGMMA && Config::PLANES == 1;

// A wgmma reads for a whole warp, so one lane can give a stage back. Otherwise each lane vouches for its own reads.
constexpr int RELEASING_LANES = Config::WGMMA ? 1 : 32;

// The products of one filter stage.
template <int SPARE>
DEVICE void step(Accumulators& acc, const Tiling& tiling, u32 filter, u32 halo, int tap, bool is_first) {
  // Where NVRTC sees a counter go up in even steps to 16, say, it takes `(tap + 1) % 16 / 2` for `tap + 1`. It does
  // so in versions 12.8 to 13.5, for GPUs before Blackwell. With a stride, `slot_of_tap` has that form.
  if constexpr (Config::STAGE_TAPS % 2 == 0 && Config::STAGE_TAPS < CHUNK_TAPS &&
                Config::STRIDE(X) * Config::STRIDE(Y) > 1) {
    u32 number = u32(tap) / Config::STAGE_TAPS;
    make_opaque(number);
    tap = number * Config::STAGE_TAPS;
  }
  MainLoop::begin();
  if constexpr (Config::PLANES == 1) {
    MainLoop::multiply<SPARE>(acc, tiling, filter, halo, tap, !is_first);
    MainLoop::commit(), MainLoop::wait<1>(acc);
  } else {
    // Tensor cores truncate their sums. So they make only short ones, which the FMA units add up with rounding.
    Accumulators part;
    auto product = [&](Part of_filter, Part of_input, bool add) {
      MainLoop::multiply(part, tiling, filter + of_filter * FILTER_PLANE_BYTES,
                         halo + of_input * Config::HALO_BYTES / Config::PLANES, tap, add);
    };
    auto finish = [&] { MainLoop::commit(), MainLoop::wait<0>(part); };
    product(MIDDLE, MIDDLE, false), product(LOW, HIGH, true), product(HIGH, LOW, true), finish();
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i++) acc_at(part, i) *= 1 / PART_SCALE, pin_register(acc_at(part, i));
    MainLoop::begin(), product(MIDDLE, HIGH, true), product(HIGH, MIDDLE, true), finish();
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i++) add_correction(acc_at(acc, i), acc_at(part, i));
    MainLoop::begin(), product(HIGH, HIGH, false), finish();
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i++) acc_at(acc, i) += acc_at(part, i);
  }
}

// `meanwhile` is called once, if possible while products are running.
template <int SPARE, class Loop = MainLoop, class Meanwhile>  // so that only the loop's own ways are compiled
DEVICE void multiply(const Params& params, const Consumer& consumer, const Tile& tile, const Segment& segment,
                     HaloRing& halos, FilterRing& filters, Accumulators& acc, Meanwhile meanwhile) {
  const u32 my_filter = consumer.channel() * FilterLoader::ROW_BYTES;
  const u32 my_halo = consumer.piece() * PIECE_BYTES +
                      (Config::PIXEL_MAJOR ? pixel_major_byte(consumer.position(), 0)
                                           : consumer.position() / 8 * OCTET_SLOTS * Config::ROW_BYTES);
  u32 used_filter = 0, used_halo = 0;  // the `empty` barriers of stages that a step has yet to give back
  auto release = [&] {
    const bool arrives = consumer.thread % 32 < RELEASING_LANES;
    if (arrives && used_filter) barrier_arrive(used_filter);
    if (arrives && used_halo) barrier_arrive(used_halo);
    used_halo = 0;
  };
  Loop loop;
  // A first wgmma needs no zeros. But without them the last tile's accumulators hold their registers while threads
  // store it. And each wgmma would wait for the one before, with NVRTC 12 or where stream-K follows several loops.
  constexpr bool NEEDS_ZEROS = !(STEPS_OVERLAP && Config::TMA_STORE) || COMPILER_VERSION < 13 ||
                               (Config::STREAM_K && Config::MOST_SPARE_PIXELS > 0);
#pragma unroll
  for (int i = 0; NEEDS_ZEROS && i < ACCUMULATORS; i++) acc_at(acc, i) = 0;
#pragma unroll 1
  for (int chunk = segment.first_chunk; chunk < segment.end_chunk; chunk++, halos.advance()) {
    if (chunk == lesser(segment.first_chunk + 1, segment.end_chunk - 1)) meanwhile();
    halos.wait_until_full();
    if constexpr (Config::WGMMA && Config::LOADER == CP_ASYNC) fence_async_proxy();
#pragma unroll 1
    for (int tap = tile.tap_from(0); tap < CHUNK_TAPS; tap = tile.tap_from(tap + Config::STAGE_TAPS)) {
      const bool is_first = STEPS_OVERLAP && chunk == segment.first_chunk && tap == tile.tap_from(0);
      filters.wait_until_full();
      const u32 filter = filters.stage() + my_filter, halo = halos.stage() + my_halo;
      if constexpr (Config::PICKS) {
        loop.template multiply_picked<SPARE>(acc, params.tiling, filter, halo + u32(tap) / HALO_TAPS * 32, !is_first,
                                             release);
        if (consumer.thread % 32 == 0) barrier_arrive(filters.empty());
      } else if constexpr (Config::GATHERS) {
        loop.multiply_gathered(acc, filter, halo, !is_first, release);
        if (consumer.thread % 32 == 0) barrier_arrive(halos.empty());
        used_filter = filters.empty();
      } else {
        step<SPARE>(acc, params.tiling, filter, halo, tap, is_first);
        if constexpr (STEPS_OVERLAP) release();
        used_filter = filters.empty();
      }
      if (!Config::GATHERS && tap + Config::STAGE_TAPS == CHUNK_TAPS) used_halo = halos.empty();
      if constexpr (!STEPS_OVERLAP) release();
      filters.advance();
    }
  }
  if constexpr (STEPS_OVERLAP) MainLoop::wait<0>(acc), release();
}

// A wgmma's width is part of its code, so there is a main loop for each 16 positions that a piece may lack.
template <int SPARE = 0, class... Arguments>
DEVICE void multiply_narrowed(const Params& params, Arguments&&... arguments) {
  if constexpr (SPARE < Config::MOST_SPARE_PIXELS) {
    if (spare_positions(params.tiling) >= SPARE + 16) return multiply_narrowed<SPARE + 16>(params, arguments...);
  }
  multiply<SPARE>(params, arguments...);
}

DEVICE void consume(const Params& params, const Consumer& consumer) {
  HaloRing halos = halo_ring();
  FilterRing filters = filter_ring();
  StagedEpilogue epilogue = {params, consumer};
  Segment segment;
  for (Schedule schedule(params.tiling); schedule.next(params.tiling, segment);) {
    const Tile tile(params.tiling, segment.tile);
    epilogue.prepare(tile);
    Accumulators acc;
    const bool finishes = !Config::STREAM_K || segment.end_chunk == int(params.tiling.chunks.value);
    multiply_narrowed(params, consumer, tile, segment, halos, filters, acc, [&] {
      if (finishes) epilogue.prefetch_residual(tile);
    });
    if (!schedule.has_more(params.tiling)) admit_successor();
    if constexpr (Config::STREAM_K) {
      if (!finishes) {
        hand_on(params, consumer, acc);
        continue;
      }
      if (segment.first_chunk > 0) collect(params, consumer, segment.tile, acc);
    }
    epilogue.store(tile, acc);
  }
  epilogue.drain();
}

KERNEL(Config::THREADS, Config::RESIDENT_BLOCKS) haloconv_halo(const GRID_CONSTANT Params params) {
  constexpr int CONSUMER_WARPS = Config::CONSUMERS * WARPS_PER_CONSUMER;
  const int warp = warp_uniform(thread_index() / 32);
  const SlicePacking packing = {params};
  if (thread_index() == 0) {
    halo_ring().init(HaloLoader::ARRIVALS, CONSUMER_WARPS * RELEASING_LANES);
    raw_ring().init(1, HaloLoader::ARRIVALS / 32);
    filter_ring().init(FilterLoader::THREADS, CONSUMER_WARPS * RELEASING_LANES);
    for (int i = 0; Config::TMA_RESIDUAL && i < Config::CONSUMERS * Config::STAGING_BUFFERS; i++)
      barrier_init(residual_barriers() + 8 * i, 1);
    packing.init();
    if constexpr (Config::WGMMA) {
      fence_async_proxy();
      tensor_prefetch_map(params.filter_map);
      if constexpr (Config::LOADER <= TRANSPOSING) tensor_prefetch_map(params.input_map);
      if constexpr (Config::TMA_STORE) tensor_prefetch_map(params.output_map);
    }
  }
  sync_block();

  if (warp < CONSUMER_WARPS) {
    if constexpr (Config::CONSUMER_REGISTERS > 0) claim_registers<Config::CONSUMER_REGISTERS>();
    packing.pack();
    consume(params, {warp / WARPS_PER_CONSUMER, thread_index() % THREADS_PER_CONSUMER});
  } else {
    if constexpr (Config::CONSUMER_REGISTERS > 0) release_registers<Config::PRODUCER_REGISTERS>();
    const int thread = thread_index() - 32 * CONSUMER_WARPS;
    if (warp == CONSUMER_WARPS) {
      wait_for_predecessor();
      packing.wait_for_all_slices(thread);
      if (thread >= FilterLoader::THREADS) return;  // if they came back, ptxas would use no uniform registers
      produce_filters(params, thread);
      if (thread == 0) packing.leave();
    } else if (HaloLoader::employs(thread - 32)) {
      produce_halos(params, thread - 32);
    }
  }
}
