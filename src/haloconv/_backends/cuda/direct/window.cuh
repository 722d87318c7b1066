// A thread's sliding window, for layers with few channels in a group, where a tile of them would be mostly padding.
// The thread has CHANNELS x ROWS x COLUMNS outputs, and loads each input of their windows once.
// With OWN_INPUTS it loads the same channels as it stores: with DEPTHWISE they are as many groups, and `quads.cuh` has
// the other case. Otherwise its channels are of one group, whose inputs come a run at a time.
//
// A window covers a block of INNER_TAPS. A filter that is deep, large or widely dilated has several such blocks.
// Here the problem has one group, so `out_channels` counts all filters.
#include "common/steps.cuh"

constexpr int Y = Config::RANK - 2, X = Config::RANK - 1;
constexpr int BLOCK_CHANNELS = Config::CHANNEL_THREADS * Config::CHANNELS,
              PIXEL_THREADS = Config::THREADS / Config::CHANNEL_THREADS;
constexpr int LOAD_CHANNELS = Config::INPUT_ALONG_CHANNELS ? Config::INPUT_RUN : 1,
              LOAD_PIXELS = Config::INPUT_ALONG_CHANNELS ? 1 : Config::INPUT_RUN;
constexpr bool OWN_INPUTS = Config::DEPTHWISE || Config::QUAD_GROUP_CHANNELS;
constexpr int FILTER_CHANNELS = OWN_INPUTS ? 1 : LOAD_CHANNELS;
constexpr int blocks_along(int axis) { return ceil_div(Config::TAPS(axis), Config::INNER_TAPS(axis)); }
constexpr int TAP_BLOCKS = (Y ? Config::TAPS(0) : 1) * blocks_along(Y) * blocks_along(X);
constexpr int span(int axis, int outputs) {
  return (outputs - 1) * Config::STRIDE(axis) + (Config::INNER_TAPS(axis) - 1) * Config::DILATION(axis) + 1;
}
// Runs of pixels are aligned in memory, so the first one starts LEAD pixels before the window.
constexpr int WINDOW_ROWS = span(Y, Config::ROWS),
              ROW_LOADS = ceil_div(Config::LEAD + span(X, Config::COLUMNS), LOAD_PIXELS);

// The tap with which an output reads an input, both counted from the window's corner; -1 if none does.
constexpr int tap_between(int axis, int output, int input) {
  const int reach = input - output * Config::STRIDE(axis), tap = reach / Config::DILATION(axis);
  return reach >= 0 && reach % Config::DILATION(axis) == 0 && tap < Config::INNER_TAPS(axis) ? tap : -1;
}

// Bit i says that none of so many outputs reads run i. Runs past those are loaded in any case.
constexpr u64 holes(int axis, int outputs, int lead, int run) {
  u64 mask = ~0ull;
  for (int n = 0; n < outputs * Config::INNER_TAPS(axis); n++) {
    const int i = (lead + n % outputs * Config::STRIDE(axis) + n / outputs * Config::DILATION(axis)) / run;
    if (i < 64) mask &= ~(1ull << i);
  }
  return mask;
}
constexpr u64 ROW_HOLES = holes(Y, Config::ROWS, 0, 1),
              COLUMN_HOLES = holes(X, Config::COLUMNS, Config::LEAD, LOAD_PIXELS);
constexpr bool is_hole(u64 mask, int i) { return i < 64 && mask >> i & 1; }

using Outputs = float[Config::ROWS][Config::CHANNELS][Config::COLUMNS];

// How threads share out the outputs.
struct Threads {
  Divisor channel_tiles, columns, rows;  // the last two count threads across an image
  Divisor group_filters;

  static DEVICE int channel() {
    return Config::CHANNELS_LAST_OUTPUT ? thread_index() % Config::CHANNEL_THREADS : thread_index() / PIXEL_THREADS;
  }
  static DEVICE int pixel() {
    return Config::CHANNELS_LAST_OUTPUT ? thread_index() / Config::CHANNEL_THREADS : thread_index() % PIXEL_THREADS;
  }

  // The first output pixel of a thread, by its number among those of its channels.
  DEVICE Pixel corner(const Problem& p, Index number) const {
    Pixel pixel;
    pixel.at[X] = columns.peel(number) * Config::COLUMNS, pixel.at[Y] = rows.peel(number) * Config::ROWS;
    if constexpr (Y > 0) pixel.at[0] = p.out_size[0].peel(number);
    pixel.sample = number;
    return pixel;
  }

  DEVICE Index first_input(const Problem& p, Index filter) const {
    return OWN_INPUTS ? filter : group_filters.quotient(filter) * Index(p.in_channels.value);
  }
};

struct TapBlock {
  int first[Config::RANK], first_tap = 0;  // along each axis, and among all taps

  DEVICE TapBlock(u32 number) {
#pragma unroll
    for (int i = X, period = 1; i >= 0; number /= blocks_along(i), period *= Config::TAPS(i--))
      first[i] = number % blocks_along(i) * Config::INNER_TAPS(i), first_tap += first[i] * period;
  }

  // A row's last block may be short.
  DEVICE bool has_column(int s) const {
    constexpr int TAIL = Config::TAPS(X) % Config::INNER_TAPS(X);
    return TAIL == 0 || s < TAIL || first[X] + s < Config::TAPS(X);
  }
};

// The coordinates of one axis of a window, as offsets.
template <int COUNT>
struct Line {
  Index offset[COUNT];
  bool exists[COUNT];

  DEVICE Line(const Problem& p, int axis, const Pixel& corner, const TapBlock& taps, int lead = 0, int step = 1) {
    const int first = corner.at[axis] * Config::STRIDE(axis) + taps.first[axis] * Config::DILATION(axis) -
                      int(p.pad_before[axis]) - lead;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      int at = first + i * step;
      exists[i] = unpad(p, axis, at, true);
      offset[i] = at * (axis == X && Config::DENSE_ROWS ? 1 : Index(p.input_strides.axis[axis]));
    }
  }
};

struct Window {
  Index sample;
  TapBlock taps;
  Line<1> plane;
  Line<WINDOW_ROWS> rows;
  Line<ROW_LOADS> columns;

  DEVICE Window(const Problem& p, const Pixel& corner, const TapBlock& taps)
      : sample(corner.sample),
        taps(taps),
        plane(p, 0, corner, taps),
        rows(p, Y, corner, taps),
        columns(p, X, corner, taps, Config::LEAD, LOAD_PIXELS) {}

  DEVICE bool is_padding() const { return (Y > 0 && !plane.exists[0]) || (WINDOW_ROWS == 1 && !rows.exists[0]); }

  DEVICE void load_only_if(bool wanted) {
#pragma unroll
    for (int y = 0; y < WINDOW_ROWS; y++) rows.exists[y] &= wanted && (Y == 0 || plane.exists[0]);
  }

  using Row = Bits<Config::INPUT_RUN * sizeof(Input)>[ROW_LOADS];

  // Calls `meanwhile` once the FIRST_ROWS are on their way. Then it calls `visit(row, r, runs)` with the input that
  // each row of outputs has at each row r of taps. Row 0 is the first to meet each.
  template <class Meanwhile, class Visit>
  DEVICE void sweep(const Problem& p, Index channel, Meanwhile meanwhile, Visit visit) const {
    Row window[WINDOW_ROWS];
    const Index image =
        sample * Index(p.input_strides.outer) + channel * Index(p.input_strides.channel) + (Y ? plane.offset[0] : 0);
    auto fetch = [&](int y) {
#pragma unroll
      for (int x = 0; x < ROW_LOADS; x++) {
        if (is_hole(ROW_HOLES, y) || is_hole(COLUMN_HOLES, x)) continue;
        window[y][x] = load_input<Config::INPUT_RUN, Config::INPUT_ALONG_CHANNELS>(
            p, image + rows.offset[y] + columns.offset[x], sample, channel, rows.exists[y] && columns.exists[x]);
      }
    };
#pragma unroll
    for (int y = 0; y < Config::FIRST_ROWS; y++) fetch(y);
    meanwhile();
#pragma unroll
    for (int n = 0; n < WINDOW_ROWS * Config::ROWS; n++) {  // around a loop of one turn, NVRTC may not unroll
      const int y = n / Config::ROWS, row = n % Config::ROWS, next = y + Config::ROWS_AHEAD, r = tap_between(Y, row, y);
      if (row == 0 && next >= Config::FIRST_ROWS && next < WINDOW_ROWS) fetch(next);
      if (r >= 0) visit(row, r, window[y]);
    }
  }

  // The same with `product(row, k, column, r, s, c, pixel)`, for output (k, row, column), tap (r, s) and input c.
  template <class Meanwhile, class Product>
  DEVICE void slide(const Problem& p, Index channel, Meanwhile meanwhile, Product product) const {
    sweep(p, channel, meanwhile, [&](int row, int r, const Row& runs) {
#pragma unroll
      for (int n = 0; n < Config::INNER_TAPS(X) * FILTER_CHANNELS; n++) {
        const int s = n % Config::INNER_TAPS(X), c = n / Config::INNER_TAPS(X);
        if (!taps.has_column(s)) continue;
#pragma unroll
        for (int i = 0; i < Config::CHANNELS * Config::COLUMNS; i++) {
          const int k = i / Config::COLUMNS, column = i % Config::COLUMNS;
          const int x = Config::LEAD + column * Config::STRIDE(X) + s * Config::DILATION(X);
          const int element = Config::INPUT_ALONG_CHANNELS ? (Config::DEPTHWISE ? k : c) : x % LOAD_PIXELS;
          product(row, k, column, r, s, c, widen<Input>(runs[x / LOAD_PIXELS], element));
        }
      }
    });
  }
};
