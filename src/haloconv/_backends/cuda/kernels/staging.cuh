// The area through which a team's sums leave the halo kernel, pass by pass. It has the output's own order:
//
//   CHANNELS_LAST_OUTPUT   [slab][position][LINE_BYTES of channels]
//   otherwise              [slab][channel][row of the piece][LINE_BYTES of columns]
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

struct Pass {
  Index group, channel;
  Piece piece;
  int position;
  u32 staging;

  DEVICE u32 staged(u32 channel, u32 position) const {
    const u32 along = CHANNELS_LAST_OUTPUT ? channel : position / PIECE_ROWS;
    const u32 line = CHANNELS_LAST_OUTPUT ? position : channel * PIECE_ROWS + position % PIECE_ROWS;
    const u32 byte = (along / LINE_ITEMS * SLAB_LINES + line) * LINE_BYTES + along % LINE_ITEMS * sizeof(Input);
    return staging + swizzle<LINE_BYTES>(byte);
  }

  DEVICE u32 slab(int i) const { return staging + i * SLAB_LINES * LINE_BYTES; }

  // Where a slab starts in a tensor map. A SUBPIXEL output's map counts parities, in pixels, on its axis of groups.
  DEVICE Corner corner(const Params& params, int slab) const {
    Pixel start;
    locate_output(params, piece, position + (CHANNELS_LAST_OUTPUT ? 0 : slab * LINE_ITEMS * PIECE_ROWS), start);
    const int y = start.at[Y], x = start.at[X], c = channel, sample = start.sample;
    const int outermost = SUBPIXEL ? piece.parity[0] * int(params.tiling.output_row_pixels) + piece.parity[1] : group;
    return CHANNELS_LAST_OUTPUT ? corner_at(c + slab * LINE_ITEMS, y, x, start.at[0], sample, outermost)
                                : corner_at(x, y, c, start.at[0], sample, outermost);
  }

  // Calls `move(shared address, offset in the array, whether it exists)` for a thread's runs of OUTPUT_RUN elements.
  template <class Move>
  DEVICE void for_each_run(const Params& params, int thread, const Strides& strides, Move move) const {
    const Problem& p = params.problem;
    constexpr int PLACES = CHANNELS_LAST_OUTPUT ? PASS_PIXELS : PASS_PIXELS / OUTPUT_RUN;
    constexpr int LANES =
        CHANNELS_LAST_OUTPUT ? lesser(PASS_CHANNELS / OUTPUT_RUN, 8) : greater(TEAM_THREADS / PLACES, 1);
    constexpr int CHANNEL_RUN = CHANNELS_LAST_OUTPUT ? OUTPUT_RUN : 1, ROW_PLACES = greater(PLACES / PIECE_ROWS, 1);
    const int channels = lesser<Index>(Index(p.out_channels) - channel, PASS_CHANNELS);
    const Index first = (group * Index(p.out_channels) + channel) * Index(strides.channel) +
                        piece.parity[0] * Index(strides.axis[Y] / 2) + piece.parity[1] * Index(strides.axis[X] / 2);
#pragma unroll 4
    for (u32 i = thread; i < PLACES * LANES; i += TEAM_THREADS) {
      const int place = CHANNELS_LAST_OUTPUT ? i / LANES : i % PLACES;
      const int lane = CHANNELS_LAST_OUTPUT ? i % LANES : i / PLACES;
      const int at = CHANNELS_LAST_OUTPUT ? place : place % ROW_PLACES * OUTPUT_RUN * PIECE_ROWS + place / ROW_PLACES;
      Pixel pixel;
      if (!locate_output(params, piece, position + at, pixel)) continue;
      const Index offset = first + pixel.offset(strides);
#pragma unroll 8
      for (int step = 0; step < PASS_CHANNELS; step += LANES * CHANNEL_RUN) {
        const int c = step + lane * CHANNEL_RUN;
        move(staged(c, at), offset + c * Index(strides.channel), c < channels);
      }
    }
  }
};
