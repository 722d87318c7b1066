// The area through which a consumer's accumulators leave the halo kernel, pass by pass. It has the output's own order:
//
//   CHANNELS_LAST_OUTPUT   [slab][position][LINE_BYTES of channels]
//   otherwise              [slab][channel][row of the piece][LINE_BYTES of columns]
#include "halo/tiling.cuh"

constexpr int THREADS_PER_CONSUMER = 32 * WARPS_PER_CONSUMER, PASS_CHANNELS = Config::PASS_CHANNELS;
constexpr int PASS_BYTES = PASS_CHANNELS * Config::PASS_PIXELS * sizeof(Input);
constexpr int LINE_ITEMS = Config::LINE_BYTES / sizeof(Input);
constexpr int SLAB_LINES = Config::CHANNELS_LAST_OUTPUT ? Config::PASS_PIXELS : PASS_CHANNELS * Config::PIECE_ROWS;
constexpr int SLABS = PASS_BYTES / (SLAB_LINES * Config::LINE_BYTES);

// Where threads move a pass, a place is a pixel, or in NCHW a run of them. PLACE_LANES threads share out its channels.
constexpr int RUN_BYTES = Config::OUTPUT_RUN * sizeof(Input);
constexpr int PLACES = Config::CHANNELS_LAST_OUTPUT ? Config::PASS_PIXELS : Config::PASS_PIXELS / Config::OUTPUT_RUN;
// More lanes leave fewer threads idle, but each has to find its place, which costs about as much as four moves.
constexpr int moves_with(int lanes) {
  return ceil_div(PLACES * lanes, THREADS_PER_CONSUMER) * (4 + PASS_CHANNELS / lanes);
}
constexpr int best_lanes(int least = 1) {
  if (least >= PASS_CHANNELS) return least;
  const int more = best_lanes(2 * least);
  return moves_with(least) <= moves_with(more) ? least : more;
}
constexpr int PLACE_LANES = Config::CHANNELS_LAST_OUTPUT ? lesser(PASS_CHANNELS / Config::OUTPUT_RUN, 8) : best_lanes();
constexpr bool EVENLY_SPACED = Config::PASS_IS_ONE_PHASE;  // its filters, in the output

struct Consumer {
  int number, thread;

  DEVICE int channel() const { return number % Config::CHANNEL_CONSUMERS * Config::CONSUMER_CHANNELS; }
  DEVICE int piece() const {
    return number / Config::CHANNEL_CONSUMERS / (Config::PIECE_PIXELS / Config::CONSUMER_PIXELS);
  }
  DEVICE int position() const {
    return number / Config::CHANNEL_CONSUMERS % (Config::PIECE_PIXELS / Config::CONSUMER_PIXELS) *
           Config::CONSUMER_PIXELS;
  }
  DEVICE void sync() const {
    if constexpr (WARPS_PER_CONSUMER == 1)
      sync_warp();
    else
      sync_threads(1 + number, THREADS_PER_CONSUMER);
  }
};

struct Pass {
  Index group, channel, end_channel;
  Piece piece;
  int position;
  u32 staging;

  DEVICE u32 staged(u32 channel, u32 position) const {
    const u32 along = Config::CHANNELS_LAST_OUTPUT ? channel : position / Config::PIECE_ROWS;
    const u32 line =
        Config::CHANNELS_LAST_OUTPUT ? position : channel * Config::PIECE_ROWS + position % Config::PIECE_ROWS;
    const u32 byte = (along / LINE_ITEMS * SLAB_LINES + line) * Config::LINE_BYTES + along % LINE_ITEMS * sizeof(Input);
    return staging + swizzle<Config::LINE_BYTES>(byte);
  }

  DEVICE u32 slab(int i) const { return staging + i * SLAB_LINES * Config::LINE_BYTES; }

  // Where a slab starts in a tensor map. A SUBPIXEL output's map counts parities, in pixels, on its axis of groups.
  DEVICE Corner corner(const Params& params, int slab) const {
    Pixel start;
    locate_output(params, piece, position + (Config::CHANNELS_LAST_OUTPUT ? 0 : slab * LINE_ITEMS * Config::PIECE_ROWS),
                  start);
    const int y = start.at[Y], x = start.at[X], c = channel, sample = start.sample;
    const int outermost =
        Config::SUBPIXEL ? piece.parity[0] * int(params.tiling.output_row_pixels) + piece.parity[1] : group;
    return Config::CHANNELS_LAST_OUTPUT ? corner_at(c + slab * LINE_ITEMS, y, x, start.at[0], sample, outermost)
                                        : corner_at(x, y, c, start.at[0], sample, outermost);
  }

  // Moves a thread's runs of OUTPUT_RUN elements between staging and an array. `read` takes a run's shared address, its
  // pointer and whether it exists; `write` takes those and what `read` gave. Reads go in batches, for their latency.
  template <class T, class Read, class Write>
  DEVICE void move(const Params& params, int thread, T* array, const Strides& strides, Folds folds, Read read,
                   Write write) const {
    constexpr int CHANNEL_RUN = Config::CHANNELS_LAST_OUTPUT ? Config::OUTPUT_RUN : 1,
                  ROW_PLACES = greater(PLACES / Config::PIECE_ROWS, 1);
    constexpr int APART = PLACE_LANES * CHANNEL_RUN, STEPS = PASS_CHANNELS / APART;
    constexpr int BATCH = lesser(STEPS, 32 / greater(RUN_BYTES, 4));
    const Problem& p = params.problem;
    const int channels = lesser<Index>(end_channel - channel, PASS_CHANNELS);
    const Index step = strides.channel;
    const Index filter = group * Index(p.out_channels) + channel;
    const Index first = (EVENLY_SPACED ? filter_offset(p, folds, step, filter) : 0) +
                        piece.parity[0] * Index(strides.axis[Y] / 2) + piece.parity[1] * Index(strides.axis[X] / 2);
#pragma unroll(STEPS > 2 ? 1 : 4)
    for (u32 i = thread; i < PLACES * PLACE_LANES; i += THREADS_PER_CONSUMER) {
      const int place = Config::CHANNELS_LAST_OUTPUT ? i / PLACE_LANES : i % PLACES;
      const int c = (Config::CHANNELS_LAST_OUTPUT ? i % PLACE_LANES : i / PLACES) * CHANNEL_RUN;
      const int at = Config::CHANNELS_LAST_OUTPUT
                         ? place
                         : place % ROW_PLACES * Config::OUTPUT_RUN * Config::PIECE_ROWS + place / ROW_PLACES;
      Pixel pixel;
      if (!locate_output(params, piece, position + at, pixel) || (EVENLY_SPACED && is_skipped(p, filter, pixel)))
        continue;
      T* next = array + (first + pixel.offset(strides) + EVENLY_SPACED * c * step);
      auto pointer = [&](T* even, int n) {
        return EVENLY_SPACED ? even : even + filter_offset(p, folds, step, filter + c + n);
      };
      auto exists = [&](int n) { return n < channels - c && (EVENLY_SPACED || !is_skipped(p, filter + c + n, pixel)); };
      auto staged_at = [&](int n) {  // the swizzle repeats after 8 lines
        return Config::CHANNELS_LAST_OUTPUT
                   ? staged(c + n, at)
                   : staged(c + n % 8, at) + n / 8 * 8 * Config::PIECE_ROWS * Config::LINE_BYTES;
      };
#pragma unroll 2
      for (int batch = 0; batch < PASS_CHANNELS; batch += BATCH * APART) {
        Bits<RUN_BYTES> held[BATCH];
        T* ahead = next;
#pragma unroll
        for (int j = 0, n = batch; j < BATCH; j++, n += APART, ahead += EVENLY_SPACED * APART * step)
          held[j] = read(staged_at(n), pointer(ahead, n), exists(n));
#pragma unroll
        for (int j = 0, n = batch; j < BATCH; j++, n += APART, next += EVENLY_SPACED * APART * step)
          write(staged_at(n), pointer(next, n), exists(n), held[j]);
      }
    }
  }
};
