// The halo kernel's epilogue: its steps, on the way through staging.
//
// With TMA_STORE the TMA takes each slab away while the next products run; without it, the threads do.
// A residual comes in by the same road, and is replaced in place by the result.
#include "common/steps.cuh"
#include "halo/ring.cuh"
#include "halo/staged_moments.cuh"
#include "halo/staging.cuh"

// In E4M3 each filter was divided by a scale as it was packed. Those follow the packed filters.
struct ScaledSteps : OutputSteps {
  float scale;

  static DEVICE ScaledSteps of(const Params& params, Index group, Index channel) {
    const Problem& p = params.problem;
    const float* scales = (const float*)((const char*)p.weight + params.tiling.plane_bytes);
    const bool exists = channel < Index(p.out_channels);
    return {OutputSteps::of(p, group, channel),
            IS_FP8 ? load_float(scales + (group * Index(p.out_channels) + channel), exists) : 1};
  }

  DEVICE float apply(const Problem& p, float x, float residual) const {
    return OutputSteps::apply(p, IS_FP8 ? x * scale : x, residual);
  }
};

struct StagedEpilogue {
  static constexpr int FRAGMENTS = Config::CONSUMER_CHANNELS / PASS_CHANNELS,
                       FRAGMENT_PASSES = Config::CONSUMER_PIXELS / Config::PASS_PIXELS;
  static constexpr int PASSES = FRAGMENTS * FRAGMENT_PASSES;
  static constexpr int PREFETCHED = Config::TMA_RESIDUAL ? lesser(PASSES, Config::STAGING_BUFFERS) : 0;
  static constexpr bool STORES_MATRICES = Config::CHANNELS_LAST_OUTPUT && sizeof(Input) == 2 && ARCH >= 90;
  const Params& params;
  Consumer consumer;
  u32 passes_done = 0;
  ScaledSteps steps[FRAGMENTS][2];  // unless SWAPPED, where a thread has too many channels to keep theirs

  DEVICE int my_channel() const { return consumer.thread / 32 * 16 + consumer.thread % 32 / 4; }
  DEVICE u32 buffer(int i) const {
    return consumer.number * Config::STAGING_BUFFERS + (passes_done + i) % Config::STAGING_BUFFERS;
  }
  DEVICE u32 residual_barrier(int i) const { return residual_barriers() + 8 * buffer(i); }

  DEVICE Pass pass_at(const Tile& tile, int i) const {
    const Index phase_end = (tile.channel / Config::DIGIT_COUNT(0) + 1) * Config::DIGIT_COUNT(0);
    return {tile.group,
            tile.channel + consumer.channel() + i / FRAGMENT_PASSES * PASS_CHANNELS,
            Config::RAGGED ? phase_end : Index(params.problem.out_channels),
            tile.piece(params.tiling, consumer.piece()),
            consumer.position() + i % FRAGMENT_PASSES * Config::PASS_PIXELS,
            shared_base() + Config::STAGING_OFFSET + buffer(i) * PASS_BYTES};
  }

  // Before the main loop, so that the latency is hidden.
  DEVICE void prepare(const Tile& tile) {
#pragma unroll
    for (int i = 0; !Config::SWAPPED && i < 2 * FRAGMENTS; i++) {
      const int channel = consumer.channel() + i / 2 * PASS_CHANNELS + i % 2 * 8 + my_channel();
      steps[i / 2][i % 2] = ScaledSteps::of(params, tile.group, tile.channel + channel);
    }
  }

  DEVICE void request_residual(const Pass& pass, u32 barrier) const {
    if constexpr (Config::MOMENTS) fence_async_proxy();  // they are read from the buffer after the fence in `send`
    const int pixels = Config::PASS_PIXELS - spare_positions(params.tiling);
    barrier_arrive_expecting(barrier, PASS_BYTES / Config::PASS_PIXELS * pixels);
#pragma unroll
    for (int i = 0; i < SLABS; i++) tensor_load(pass.slab(i), params.residual_map, pass.corner(params, i), barrier);
  }

  // During the main loop, for as many passes as there are buffers.
  DEVICE void prefetch_residual(const Tile& tile) const {
    if constexpr (Config::TMA_RESIDUAL) {
      if (consumer.thread != 0) return;
      tensor_store_wait<Config::STAGING_BUFFERS - PREFETCHED>();
#pragma unroll
      for (int i = 0; i < PREFETCHED; i++) request_residual(pass_at(tile, i), residual_barrier(i));
    }
  }

  DEVICE void copy_residual(const Pass& pass) const {
    constexpr bool ASYNC = ARCH >= 80 && RUN_BYTES >= 4;
    const Problem& p = params.problem;
    auto read = [](u32, const Input* from, bool exists) {
      return ASYNC ? Bits<RUN_BYTES>{} : load_global<RUN_BYTES>(from, exists);
    };
    auto write = [](u32 to, const Input* from, bool exists, Bits<RUN_BYTES> run) {
      if constexpr (!ASYNC)
        store_shared<RUN_BYTES>(to, run);
      else if (exists)
        copy_async<greater(RUN_BYTES, 4)>(to, from, true);
    };
    pass.move(params, consumer.thread, p.residual, p.residual_strides, OF_RESIDUAL, read, write);
    if constexpr (ASYNC) copy_async_commit(), copy_async_wait<0>();
    consumer.sync();
  }

  // Waits until the pass's buffer is free, and holds its residual if there is one.
  DEVICE void open(const Pass& pass, int i) const {
    if (i >= PREFETCHED) {
      if constexpr (Config::TMA_STORE) {
        if (consumer.thread == 0) tensor_store_wait<Config::STAGING_BUFFERS - 1>();
      }
      consumer.sync();
    }
    if constexpr (Config::TMA_RESIDUAL) {
      if (i >= PREFETCHED && consumer.thread == 0) request_residual(pass, residual_barrier(i));
      barrier_wait(residual_barrier(i), (passes_done + i) / Config::STAGING_BUFFERS % 2);
    } else if constexpr (Config::HAS_RESIDUAL) {
      copy_residual(pass);
    }
  }

  template <bool TRANSPOSE>
  static DEVICE Bits<16> residual_matrices(u32 row) {
    return Config::HAS_RESIDUAL ? load_matrices<4, TRANSPOSE>(row) : Bits<16>{};
  }

  // These two replace residuals in staging by `result(i, residual)`: a warp's four matrices, or a thread's run.
  template <bool TRANSPOSE, class Result>
  static DEVICE void stage_matrices(u32 row, Bits<16> residual, Result result) {
    float values[16 / sizeof(Input)];
#pragma unroll
    for (int i = 0; i < 16 / int(sizeof(Input)); i++) values[i] = result(i, widen<Input>(residual, i));
    store_matrices<TRANSPOSE>(row, narrow<Input>(values));
  }
  template <int RUN, class Result>
  static DEVICE void stage_run(u32 at, Result result) {
    constexpr int BYTES = RUN * sizeof(Input);
    const auto residual = Config::HAS_RESIDUAL ? load_shared<BYTES>(at) : Bits<BYTES>{};
    float values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) values[i] = result(i, widen<Input>(residual, i));
    store_shared<BYTES>(at, narrow<Input>(values));
  }

  // `acc` starts at the pass's first octet. Each store takes the longest run that a thread, or a warp, holds.
  DEVICE void stage(const float* acc, const ScaledSteps (&steps)[2], const Pass& pass) const {
    const Problem& p = params.problem;
    const int lane = consumer.thread % 32;
    if constexpr (STORES_MATRICES) {
      constexpr int APART = 16 * Config::LINE_BYTES;  // the swizzle repeats after 8 lines
      u32 row = pass.staged(consumer.thread / 32 * 16 + (lane & 8), lane / 16 * 8 + lane % 8);
      Bits<16> ahead = residual_matrices<true>(row);
#pragma unroll
      for (int octet = 0; octet < Config::PASS_PIXELS / 8; octet += 2, row += APART) {
        if (!Config::FLAT && 8 * octet >= Config::PASS_PIXELS - Config::MOST_SPARE_PIXELS &&
            8 * octet >= Config::PASS_PIXELS - spare_positions(params.tiling))
          break;
        const Bits<16> held = ahead;
        if (octet + 2 < Config::PASS_PIXELS / 8) ahead = residual_matrices<true>(row + APART);
        stage_matrices<true>(
            row, held, [&](int i, float residual) { return steps[i / 2 % 2].apply(p, acc[4 * octet + i], residual); });
      }
    } else {
      constexpr int RUN = Config::CHANNELS_LAST_OUTPUT ? 1 : Config::PIECE_ROWS == 8 ? 16 / sizeof(Input) : 2;
      constexpr int APART = Config::PIECE_ROWS == 8 ? 4 : 1;  // in `acc`, of neighbours in a run
#pragma unroll
      for (int i = 0; i < Config::PASS_PIXELS / 2; i++) {
        if (i / APART % RUN) continue;
        const u32 at = pass.staged(my_channel() + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
        stage_run<RUN>(at,
                       [&](int e, float residual) { return steps[i / 2 % 2].apply(p, acc[i + e * APART], residual); });
      }
    }
  }

  // The same where SWAPPED. A warp has 16 positions of each fragment, and goes through them 16 channels at a time.
  DEVICE void stage_swapped(const Accumulators& acc, int first_fragment, const Pass& pass) const {
    const Problem& p = params.problem;
    const int lane = consumer.thread % 32;
#pragma unroll
    for (int channel = 0; channel < PASS_CHANNELS; channel += 16) {
      auto channel_of = [&](int i) { return channel + i / 4 * 8 + lane % 4 * 2 + i % 2; };
      ScaledSteps steps[2][2];
#pragma unroll
      for (int i = 0; i < 4; i++)
        steps[i / 2][i % 2] = ScaledSteps::of(params, pass.group, pass.channel + channel_of(i / 2 * 4 + i % 2));
#pragma unroll
      for (int fragment = 0; fragment < Config::PASS_PIXELS / 64; fragment++) {
        auto result = [&](int i, float residual) {
          return steps[i / 4][i % 2].apply(p, acc[first_fragment + fragment][channel / 2 + i], residual);
        };
        if constexpr (STORES_MATRICES) {
          const u32 row = pass.staged(channel + lane / 16 * 8, 64 * fragment + consumer.thread / 32 * 16 + lane % 16);
          stage_matrices<false>(row, residual_matrices<false>(row), result);
        } else if constexpr (Config::PIECE_ROWS == 1 && sizeof(Input) == 2) {
          const u32 row =
              pass.staged(channel + lane / 16 * 8 + lane % 8, 64 * fragment + consumer.thread / 32 * 16 + (lane & 8));
          stage_matrices<true>(row, residual_matrices<true>(row), result);
        } else {
          constexpr int APART = Config::CHANNELS_LAST_OUTPUT ? 1 : 2;
          constexpr int RUN = Config::CHANNELS_LAST_OUTPUT || Config::PIECE_ROWS == 8 || Config::GATHERS ? 2 : 1;
#pragma unroll
          for (int i = 0; i < 8; i++) {
            if (i / APART % RUN) continue;
            stage_run<RUN>(pass.staged(channel_of(i), 64 * fragment + position_of_row(consumer.thread, i / 2 % 2)),
                           [&](int e, float residual) { return result(i + e * APART, residual); });
          }
        }
      }
    }
  }

  DEVICE void send(const Pass& pass) const {
    if constexpr (Config::TMA_STORE) {
      fence_async_proxy();
      consumer.sync();
      if (consumer.thread != 0) return;
#pragma unroll
      for (int i = 0; i < SLABS; i++) tensor_store(params.output_map, pass.corner(params, i), pass.slab(i));
      tensor_store_commit();
    } else {
      auto read = [](u32 from, Input*, bool) { return load_shared<RUN_BYTES>(from); };
      auto write = [](u32, Input* to, bool exists, Bits<RUN_BYTES> run) { store_global<RUN_BYTES>(to, run, exists); };
      consumer.sync();
      pass.move(params, consumer.thread, params.problem.output, params.problem.output_strides, OF_OUTPUT, read, write);
    }
  }

  DEVICE void store(const Tile& tile, const Accumulators& acc) {
    // Stream-K's state leaves no registers in which addresses could outlast the main loop.
    if constexpr (Config::STREAM_K && Config::WGMMA) make_opaque(consumer.thread);
    StagedMoments moments[ceil_div(PASS_CHANNELS, StagedMoments::CHANNELS)];
#pragma unroll
    for (int i = 0; i < PASSES; i++) {
      const Pass pass = pass_at(tile, i);
      open(pass, i);
      if constexpr (Config::SWAPPED)
        stage_swapped(acc, i * Config::PASS_PIXELS / 64, pass);
      else
        stage(acc[i / FRAGMENT_PASSES] + i % FRAGMENT_PASSES * Config::PASS_PIXELS / 2, steps[i / FRAGMENT_PASSES],
              pass);
      send(pass);
#pragma unroll
      for (int n = 0; Config::MOMENTS && n * StagedMoments::CHANNELS < PASS_CHANNELS; n++) {
        const int first = n * StagedMoments::CHANNELS + consumer.thread / 32 * 16;
        if ((n + 1) * StagedMoments::CHANNELS > PASS_CHANNELS && first >= PASS_CHANNELS) continue;
        moments[n].add(params.problem, pass, consumer, first);
        if (i % FRAGMENT_PASSES == FRAGMENT_PASSES - 1) moments[n].store(params, tile, pass, consumer, first);
      }
    }
    if constexpr (Config::MOMENTS && Config::TMA_RESIDUAL)
      consumer.sync();  // before the next residual lands on what a warp still reads
    passes_done += PASSES;
  }

  // Shared memory must outlive the copies that read it.
  DEVICE void drain() const {
    if constexpr (Config::TMA_STORE) {
      if (consumer.thread == 0) tensor_store_wait<0>();
    }
  }
};
