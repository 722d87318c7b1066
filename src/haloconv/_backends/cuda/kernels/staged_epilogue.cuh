// The halo kernel's epilogue. A team's sums leave in passes, through a staging area that has the output's own order:
//
//   CHANNELS_LAST_OUTPUT   [slab][position][LINE_BYTES of channels]
//   otherwise              [slab][channel][row of the piece][LINE_BYTES of columns]
//
// With ENGINE_STORE the copy engine takes each slab away while the next products run; without it, the threads do.
// A residual comes in by the same road, and is replaced in place by the result.
#include "activation.cuh"
#include "halo_tiling.cuh"

constexpr int TEAM_THREADS = 32 * TEAM_WARPS, PASS_CHANNELS = 16 * TEAM_WARPS;
constexpr int PASS_BYTES = PASS_CHANNELS * PASS_PIXELS * sizeof(Input);
constexpr int LINE_ITEMS = LINE_BYTES / sizeof(Input);
constexpr int SLAB_LINES = CHANNELS_LAST_OUTPUT ? PASS_PIXELS : PASS_CHANNELS * PIECE_ROWS;
constexpr int SLABS = PASS_BYTES / (SLAB_LINES * LINE_BYTES);

struct Team {
  int number, thread;

  DEVICE int channel() const { return number % CHANNEL_TEAMS * TEAM_CHANNELS; }
  DEVICE int piece() const { return number / CHANNEL_TEAMS / (PIECE_PIXELS / TEAM_PIXELS); }
  DEVICE int position() const { return number / CHANNEL_TEAMS % (PIECE_PIXELS / TEAM_PIXELS) * TEAM_PIXELS; }
  DEVICE void sync() const {
    if constexpr (TEAM_WARPS == 1)
      sync_warp();
    else
      sync_threads(1 + number, TEAM_THREADS);
  }
};

struct Epilogue {
  static constexpr int FRAGMENTS = TEAM_CHANNELS / PASS_CHANNELS;
  const Params& params;
  const Team team;
  const u32 staging_area;
  u32 passes = 0;
  float bias[FRAGMENTS][2];

  struct Pass {
    Index group, channel;
    Piece piece;
    int position;
    u32 staging;
  };

  DEVICE int my_channel() const { return team.thread / 32 * 16 + team.thread % 32 / 4; }

  static DEVICE u32 staged(u32 staging, u32 channel, u32 position) {
    const u32 along = CHANNELS_LAST_OUTPUT ? channel : position / PIECE_ROWS;
    const u32 line = CHANNELS_LAST_OUTPUT ? position : channel * PIECE_ROWS + position % PIECE_ROWS;
    const u32 byte = (along / LINE_ITEMS * SLAB_LINES + line) * LINE_BYTES + along % LINE_ITEMS * sizeof(Input);
    return staging + swizzle<LINE_BYTES>(byte);
  }

  // Before the main loop, so that the latency is hidden.
  DEVICE void prepare(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; i++) {
      const int channel = team.channel() + i / 2 * PASS_CHANNELS + i % 2 * 8 + my_channel();
      bias[i / 2][i % 2] = load_bias(params.problem, tile.group, tile.channel + channel);
    }
  }

  // Calls `move(shared address, offset in the array)` for this thread's share of a pass, in runs of OUTPUT_RUN.
  template <class Move>
  DEVICE void for_each_run(const Pass& pass, const Strides& strides, Move move) const {
    const Problem& p = params.problem;
    constexpr int PLACES = CHANNELS_LAST_OUTPUT ? PASS_PIXELS : PASS_PIXELS / OUTPUT_RUN;
    constexpr int LANES =
        CHANNELS_LAST_OUTPUT ? lesser(PASS_CHANNELS / OUTPUT_RUN, 8) : greater(TEAM_THREADS / PLACES, 1);
    constexpr int CHANNEL_RUN = CHANNELS_LAST_OUTPUT ? OUTPUT_RUN : 1, ROW_PLACES = greater(PLACES / PIECE_ROWS, 1);
    const int channels = lesser<Index>(Index(p.out_channels) - pass.channel, PASS_CHANNELS);
#pragma unroll 4
    for (u32 i = team.thread; i < PLACES * LANES; i += TEAM_THREADS) {
      const int place = CHANNELS_LAST_OUTPUT ? i / LANES : i % PLACES,
                lane = CHANNELS_LAST_OUTPUT ? i % LANES : i / PLACES;
      const int position =
          CHANNELS_LAST_OUTPUT ? place : place % ROW_PLACES * OUTPUT_RUN * PIECE_ROWS + place / ROW_PLACES;
      Pixel pixel;
      if (!locate_output(params, pass.piece, pass.position + position, pixel)) continue;
      const Index offset =
          pixel.offset(strides) + (pass.group * Index(p.out_channels) + pass.channel) * Index(strides.channel);
#pragma unroll 8
      for (int step = 0; step < PASS_CHANNELS; step += LANES * CHANNEL_RUN) {
        const int channel = step + lane * CHANNEL_RUN;
        move(staged(pass.staging, channel, position), offset + channel * Index(strides.channel), channel < channels);
      }
    }
  }

  DEVICE void bring_residual(const Pass& pass) const {
    constexpr int BYTES = OUTPUT_RUN * sizeof(Input);
    constexpr bool ASYNC = ARCH >= 80 && BYTES >= 4;
    const Problem& p = params.problem;
    for_each_run(pass, p.residual_strides, [&](u32 to, Index offset, bool exists) {
      if constexpr (ASYNC) {
        if (exists) copy_async<greater(BYTES, 4)>(to, p.residual + offset, true);
      } else if (exists) {
        store_shared<BYTES>(to, load_global<BYTES>(p.residual + offset));
      }
    });
    if constexpr (ASYNC) copy_async_commit(), copy_async_wait<0>();
    team.sync();
  }

  template <int BYTES>
  DEVICE Bits<BYTES> result(float (&values)[BYTES / sizeof(Input)], const Bits<BYTES>& residual) const {
    constexpr int COUNT = BYTES / sizeof(Input);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      values[i] = activate(params.problem, HAS_RESIDUAL ? values[i] + widen<Input>(residual, i) : values[i]);
    return narrow<Input>(values);
  }

  // `sums` starts at the pass's first octet. Each store takes the longest run that a thread, or a warp, holds.
  DEVICE void stage(const float* sums, const float (&bias)[2], u32 staging) const {
    const int lane = team.thread % 32;
    if constexpr (CHANNELS_LAST_OUTPUT && sizeof(Input) == 2 && ARCH >= 90) {
#pragma unroll
      for (int octet = 0; octet < PASS_PIXELS / 8; octet += 2) {
        const u32 row = staged(staging, team.thread / 32 * 16 + (lane & 8), octet * 8 + lane / 16 * 8 + lane % 8);
        float values[16 / sizeof(Input)];
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = sums[4 * octet + i] + bias[i / 2 % 2];
        store_matrices<true>(row, result(values, HAS_RESIDUAL ? load_matrices<4, true>(row) : Bits<16>{}));
      }
    } else {
      constexpr int RUN = CHANNELS_LAST_OUTPUT ? 1 : PIECE_ROWS == 8 ? 16 / sizeof(Input) : 2;
      constexpr int BYTES = RUN * sizeof(Input), APART = PIECE_ROWS == 8 ? 4 : 1;  // in `sums`, of neighbours in a run
#pragma unroll
      for (int i = 0; i < PASS_PIXELS / 2; i++) {
        if (i / APART % RUN) continue;
        const u32 at = staged(staging, my_channel() + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
        float values[RUN];
#pragma unroll
        for (int e = 0; e < RUN; e++) values[e] = sums[i + e * APART] + bias[i / 2 % 2];
        store_shared<BYTES>(at, result(values, HAS_RESIDUAL ? load_shared<BYTES>(at) : Bits<BYTES>{}));
      }
    }
  }

  DEVICE Corner corner_of(const Pass& pass, int slab) const {
    Pixel start;
    locate_output(params, pass.piece, pass.position + (CHANNELS_LAST_OUTPUT ? 0 : slab * LINE_ITEMS * PIECE_ROWS),
                  start);
    const int y = start.at[0], x = start.at[1], channel = pass.channel, sample = start.sample, group = pass.group;
    return CHANNELS_LAST_OUTPUT ? Corner{channel + slab * LINE_ITEMS, y, x, sample, group}
                                : Corner{x, y, channel, sample, group};
  }

  DEVICE void send(const Pass& pass) const {
    if constexpr (ENGINE_STORE) {
      fence_async_proxy();
      team.sync();
      if (team.thread != 0) return;
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++)
        tensor_store(params.output_map, corner_of(pass, slab), pass.staging + slab * SLAB_LINES * LINE_BYTES);
      tensor_store_commit();
    } else {
      constexpr int BYTES = OUTPUT_RUN * sizeof(Input);
      team.sync();
      for_each_run(pass, params.problem.output_strides, [&](u32 from, Index offset, bool exists) {
        const Bits<BYTES> run = load_shared<BYTES>(exists ? from : pass.staging);
        if (exists) store_global<BYTES>(params.problem.output + offset, run);
      });
    }
  }

  DEVICE void store(const Tile& tile, const Sums& sums) {
    const Piece piece = tile.piece(params.tiling, team.piece());
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
#pragma unroll
      for (int position = 0; position < TEAM_PIXELS; position += PASS_PIXELS) {
        const u32 staging = staging_area + (team.number * STAGING_BUFFERS + passes++ % STAGING_BUFFERS) * PASS_BYTES;
        const Pass pass = {tile.group, tile.channel + team.channel() + i * PASS_CHANNELS, piece,
                           team.position() + position, staging};
        if constexpr (ENGINE_STORE) {
          if (team.thread == 0) tensor_store_wait<STAGING_BUFFERS - 1>();
        }
        team.sync();
        if constexpr (HAS_RESIDUAL) bring_residual(pass);
        stage(sums[i] + position / 2, bias[i], staging);
        send(pass);
      }
    }
  }

  // Shared memory must outlive the copies that read it.
  DEVICE void drain() const {
    if constexpr (ENGINE_STORE) {
      if (team.thread == 0) tensor_store_wait<0>();
    }
  }
};
