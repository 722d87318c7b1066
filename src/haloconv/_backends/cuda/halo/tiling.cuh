// How the halo kernel cuts up a problem, and where each input pixel lies in shared memory.
//
// A tile is TILE_CHANNELS output channels of PIECES pieces, and a piece is PIECE_PIXELS output positions. For one chunk
// of input channels, a piece's halo has a slot of ROW_BYTES for every input pixel that its windows touch. Slots are so
// ordered that a tap is a constant offset, and the tensor cores read all taps from the one copy. A piece is either
//
//   a box of PIECE_ROWS (8 or 1) rows,       or FLAT: consecutive positions of all images laid end to end,
//   numbered down its columns:               where neighbours share their zeros (.) and those positions are junk:
//
//     0  8 16        0 10 20 30 40              . . . . .
//     1  9 17        1 11 21 31 41              . 0 1 2 3     tap (r, s) is 5 r + s slots on
//     :  :  :        :  :  :  :  :              . 5 6 7 8
//     7 15 23        9 19 29 39 49              . . . . .
//    positions    slots of a 3x3 filter
//
// A stride deals the pixels out to phases, by their coordinates modulo the stride. Each phase is such a halo.
//
// Where the TMA moves whole boxes both ways, or threads move FLAT pieces, a kernel NARROWS: a size may leave a piece's
// last columns spare, so that its tiles spread over more blocks, which each load less. The products leave out up to
// MOST_SPARE_PIXELS of those positions, 16 at a time. The others give junk.
//
// With SUBPIXEL the problem is a 3x3 filter on an upsampled image, restated as four 2x2 filters on the small one. They
// are the filter's groups; each has its own parity, by which its windows shift and its outputs interleave.
//
// With three axes, each plane of the output is an image. The taps in depth are outer taps: they count as further chunks
// of channels, which come from elsewhere in the input. Where a halo would be mostly holes, so do the taps along the
// first OUTER_AXES of the other two axes.
//
// Where a transposed convolution's phases are RAGGED, a tile keeps to one, and leaves out the taps that it lacks.
#include "common/steps.cuh"
#include "common/units.cuh"
#ifdef PACKS
#include "pack/tasks.cuh"
#endif

constexpr bool HAS_DEPTH = Config::RANK == 3;
constexpr int Y = Config::RANK - 2, X = Config::RANK - 1;
constexpr bool is_outer(int axis) { return axis < Y + Config::OUTER_AXES; }
constexpr int halo_taps(int axis) { return is_outer(axis) ? 1 : Config::TAPS(axis); }
constexpr int HALO_TAPS = halo_taps(Y) * halo_taps(X);
constexpr bool HAS_OUTER_TAPS = ALL_TAPS > HALO_TAPS;

struct Tiling {
  Divisor channel_tiles, pixel_tiles;
  Divisor columns, rows;       // of an image: in pieces for boxes, in positions if FLAT
  Divisor input_columns;       // if FLAT: columns * STRIDE(X)
  Divisor chunks, share;       // with STREAM_K, the first `shared_tiles` tiles go out by chunks, `share` to each block
  Divisor planes, tap_chunks;  // of a sample's output; and the chunks at one outer tap
  i64 tiles, shared_tiles, ready_token;
  i64 filter_bytes, tap_bytes, plane_bytes;  // the strides of the filter as the kernel reads it, packed or in place
  i64 output_row_pixels;                     // with SUBPIXEL, from one row of the whole output to the next
  i64 row_items;                             // of the input, where a row's taps are channels
  i64 spare_columns;
};

DEVICE int spare_columns(const Tiling& t) { return Config::NARROWS ? t.spare_columns : 0; }
DEVICE int spare_positions(const Tiling& t) { return Config::PIECE_ROWS * spare_columns(t); }

#ifdef TWO_HALOS  // `gradient/filter_gradient.cu` has loaders for two arrays, and shows each its own part of the
                  // parameter
struct Params {
  const TensorMap& input_map;
  const Problem& problem;
  const Tiling& tiling;
};
#else
struct alignas(64) Params {
#ifdef WGMMA_SHAPES
  TensorMap filter_map, input_map, output_map, residual_map;
#else
  static constexpr TensorMap filter_map = {}, input_map = {}, output_map = {}, residual_map = {};  // never used
#endif
#ifdef PACKS
  const Weight* unpacked;  // null if `problem.weight` is packed already
#endif
  Problem problem;
  Tiling tiling;
#ifdef PACKS
  Packer packer;
  i64 slices, slice_tasks, patience;  // see `packing.cuh`
#endif
};
#endif

// E4M3 fills the first half of each slot, which leaves room for 16-bit input to be rounded in place.
constexpr bool IS_FP8 = SAME<Operand, E4M3>;
constexpr int DEPTH_BYTES = Config::ROW_BYTES >> IS_FP8;  // of a slot, that are multiplied; and of a filter's row
constexpr int CHUNK_CHANNELS = DEPTH_BYTES / sizeof(Operand), ROW_UNITS = Config::ROW_BYTES / 16;
constexpr int TILE_CHANNELS = Config::CHANNEL_CONSUMERS * Config::CONSUMER_CHANNELS,
              FILTER_PLANE_BYTES = Config::STAGE_TAPS * Config::FILTER_ROWS * DEPTH_BYTES;

#ifndef TWO_HALOS
// Where it PICKS, a chunk goes through the taps once for each 32 bytes of its depth.
constexpr int CHUNK_TAPS = HALO_TAPS * (Config::PICKS ? DEPTH_BYTES / 32 : 1);
#endif

// The bank swizzle of the TMA and the tensor cores, for rows of LINE_BYTES. It acts on absolute addresses.
// Widths that are no power of two have none, and need none.
template <int LINE_BYTES>
DEVICE u32 swizzle(u32 address) {
  return LINE_BYTES & LINE_BYTES - 1 ? address : address ^ (address >> 3 & LINE_BYTES - 16);
}

struct Piece {
  Index sample, first;  // a box has `sample`, `top` and `left`; a FLAT piece has its `first` position
  int top, left;
  int parity[2];
  int plane, outer_tap;
};

// Where a piece's window for an output starts along an axis of the input, before `unpad`.
DEVICE int window_start(const Problem& p, const Piece& piece, int axis, int output) {
  u32 tap = piece.outer_tap;
#pragma unroll
  for (int i = X; i > axis; i--) tap /= Config::TAPS(i) / halo_taps(i);
  const int shift = is_outer(axis) ? tap % Config::TAPS(axis) * Config::DILATION(axis) : 0;
  return output * Config::STRIDE(axis) + shift + (axis < Y ? 0 : piece.parity[axis == X]) - int(p.pad_before[axis]);
}

constexpr int count_output_phases(int digit = 1) {
  return digit == Config::DIGITS ? 1 : Config::DIGIT_COUNT(digit) * count_output_phases(digit + 1);
}

struct Tile {
  Index filter_group, group, channel, first_piece;
  int outer_tap = 0;  // that the loaders are at
  u32 short_axes = 0;

  DEVICE Tile(Index group, Index first_piece, int outer_tap)
      : group(group), first_piece(first_piece), outer_tap(outer_tap) {}
  DEVICE Tile(const Tiling& t, Index number) {
    constexpr int OUTPUT_PHASES = Config::RAGGED ? count_output_phases() : 1;
    channel = t.channel_tiles.peel(number);  // fastest, so that blocks at work share their input in L2
    channel = channel % OUTPUT_PHASES * Config::DIGIT_COUNT(0) + channel / OUTPUT_PHASES * TILE_CHANNELS;
    short_axes = short_axes_of(channel);
    first_piece = t.pixel_tiles.peel(number) * Config::PIECES;
    filter_group = number, group = Config::SUBPIXEL ? 0 : number;
  }

  // The first of a halo's taps that it has, from this one on. It has the last.
  DEVICE int tap_from(int tap) const {
    if (short_axes >> Y & 1) tap = greater(tap, Config::TAPS(X));
    return tap + (short_axes >> X & 1 && tap % Config::TAPS(X) == 0);
  }

  DEVICE Piece piece(const Tiling& t, int i) const {
    Index number = first_piece + i;
    if constexpr (Config::FLAT) return {0, number * (Config::PIECE_PIXELS - spare_columns(t)), 0, 0, {}, 0, outer_tap};
    const int left = t.columns.peel(number) * (Config::PIECE_PIXELS / Config::PIECE_ROWS - spare_columns(t)),
              top = t.rows.peel(number) * Config::PIECE_ROWS;
    const int plane = HAS_DEPTH ? t.planes.peel(number) : 0, parity = Config::SUBPIXEL ? filter_group : 0;
    return {number, 0, top, left, {parity / 2, parity % 2}, plane, outer_tap};
  }
};

// The output pixel at a position of a piece. False for junk and overhang.
DEVICE bool locate_output(const Params& params, const Piece& piece, int position, Pixel& pixel) {
  const Problem& p = params.problem;
  if constexpr (Config::FLAT) {
    if (Config::NARROWS && position >= Config::PIECE_PIXELS - spare_columns(params.tiling)) return false;
    pixel.sample = piece.first + position;
    pixel.at[X] = params.tiling.columns.peel(pixel.sample);
    pixel.at[Y] = params.tiling.rows.peel(pixel.sample);
    if constexpr (HAS_DEPTH) pixel.at[0] = params.tiling.planes.peel(pixel.sample);
  } else {
    pixel = {piece.sample, {piece.plane}};
    pixel.at[Y] = piece.top + position % Config::PIECE_ROWS, pixel.at[X] = piece.left + position / Config::PIECE_ROWS;
  }
  return pixel.sample < Index(p.batch) && pixel.at[Y] < int(p.out_size[Y].value) &&
         pixel.at[X] < int(p.out_size[X].value);
}

// The input pixel `down` and `right` of the first window's corner. False where the halo holds a zero.
DEVICE bool locate_input(const Params& params, const Piece& piece, int down, int right, Pixel& pixel) {
  const Problem& p = params.problem;
  bool exists = true;
  if constexpr (Config::FLAT) {  // padding on the left counts as the end of the row before, but for outer taps
    const int start = window_start(p, piece, X, 0);
    const Index along = piece.first * Config::STRIDE(X) + right + (is_outer(X) ? 0 : start);
    exists = along >= 0;
    pixel.sample = greater<Index>(along, 0);
    pixel.at[X] = params.tiling.input_columns.peel(pixel.sample) + (is_outer(X) ? start : 0);
    pixel.at[Y] = window_start(p, piece, Y, params.tiling.rows.peel(pixel.sample)) + down;
  } else {
    pixel.sample = piece.sample;
    pixel.at[Y] = window_start(p, piece, Y, piece.top) + down;
    pixel.at[X] = window_start(p, piece, X, piece.left) + right;
  }
  if constexpr (HAS_DEPTH)
    pixel.at[0] = window_start(p, piece, 0, Config::FLAT ? params.tiling.planes.peel(pixel.sample) : piece.plane);
#pragma unroll
  for (int i = 0; i < Config::RANK; i++) exists &= unpad(p, i, pixel.at[i], true);
  return exists && pixel.sample < Index(p.batch);
}

// The slot of the pixel `down` and `right` of a piece's corner. For a tap's own offsets, it is that tap's first slot.
DEVICE int slot_of(const Tiling& t, int down, int right) {
  const u32 row = u32(down) / Config::STRIDE(Y), column = u32(right) / Config::STRIDE(X);
  const int phase = u32(down) % Config::STRIDE(Y) * Config::PHASES(1) + u32(right) % Config::STRIDE(X);
  return phase * Config::PHASE_SLOTS +
         (Config::FLAT ? row * int(t.columns.value) + column : column * Config::HALO_ROWS + row);
}
DEVICE int slot_of_tap(const Tiling& t, u32 tap) {
  return slot_of(t, tap / halo_taps(X) * Config::DILATION(Y), tap % halo_taps(X) * Config::DILATION(X));
}
constexpr int PIECE_BYTES =
    Config::HALO_BYTES / Config::PLANES / Config::PIECES;  // a halo stage is [plane][piece][slot][ROW_BYTES]
constexpr int OCTET_SLOTS =
    Config::PIECE_ROWS == 8 ? Config::HALO_ROWS : 8;  // from one group of 8 positions to the next

// In the input, a halo is LINES rows of LINE_PIXELS. A stride longer than the window skips some rows and pixels.
constexpr int LINES = Config::HALO_ROWS * Config::PHASES(0),
              LINE_PIXELS = (Config::HALO_COLUMNS - 1) * Config::STRIDE(X) + Config::PHASES(1);
// A FLAT halo has room for the widest image that its kernel takes. A narrower one reads only so many of those pixels.
constexpr int reach(int axis) { return (halo_taps(axis) - 1) * Config::DILATION(axis) / Config::STRIDE(axis); }
constexpr bool HAS_SPARE_SLOTS = Config::FLAT && (reach(Y) > 0 || Config::NARROWS);
DEVICE int pixels_read(const Tiling& t) {
  return (Config::PIECE_PIXELS - spare_columns(t) + reach(Y) * int(t.columns.value) + reach(X) - 1) *
             Config::STRIDE(X) +
         Config::PHASES(1);
}
DEVICE int row_of_line(u32 line) { return line / Config::PHASES(0) * Config::STRIDE(Y) + line % Config::PHASES(0); }
DEVICE bool has_slot(int right) {
  return u32(right) < LINE_PIXELS && u32(right) % Config::STRIDE(X) < Config::PHASES(1);
}

// With PIXEL_MAJOR, a 1x1 filter's input stays as NCHW has it: [slab][channel][SLAB_PIXELS positions].
constexpr int SLAB_LINE_BYTES = sizeof(Operand) * Config::SLAB_PIXELS, SLAB_BYTES = CHUNK_CHANNELS * SLAB_LINE_BYTES;
DEVICE u32 pixel_major_byte(u32 position, int channel) {
  return position / Config::SLAB_PIXELS * SLAB_BYTES + channel * SLAB_LINE_BYTES +
         position % Config::SLAB_PIXELS * sizeof(Operand);
}

#ifndef TWO_HALOS
// Where positions are a wgmma's rows: that of a thread's lower or upper row, of 64. If lanes gather them, the two are
// adjacent, and the loads of half a warp take each bank once.
DEVICE int position_of_row(u32 thread, int upper) {
  const u32 warp = thread / 32, row = thread % 32 / 4;
  if constexpr (!Config::GATHERS) return warp * 16 + upper * 8 + row;
  return warp / 2 * 32 + row / 2 % 2 * 16 + warp % 2 * 8 + row / 4 * 4 + row % 2 * 2 + upper;
}
#endif

// The last two axes of an image's tensor map: sample and group, or plane and sample where there is depth and one group.
DEVICE Corner corner_at(int first, int second, int third, int plane, int sample, int group) {
  return {first, second, third, HAS_DEPTH ? plane : sample, HAS_DEPTH ? sample : group};
}

// Splits a chunk's number into that of its channels, and the outer tap, which it returns.
DEVICE int take_outer_tap(const Tiling& t, int& chunk) {
  Index outer_tap = HAS_OUTER_TAPS ? chunk : 0;
  if constexpr (HAS_OUTER_TAPS) chunk = t.tap_chunks.peel(outer_tap);
  return outer_tap;
}

// Some chunks of one tile.
struct Segment {
  Index tile;
  int first_chunk, end_chunk;
};

// A block's work, which each of its warps walks through on its own. Shared tiles come first and in reverse, so that a
// block hands on the tile that it cannot finish before it waits for help with the one that it does.
struct Schedule {
  Index begin = 0, end = 0, whole_tile;

  DEVICE Schedule(const Tiling& t) : whole_tile(block_index()) {
    if constexpr (Config::STREAM_K) {
      begin = block_index() * Index(t.share.value);
      end = lesser<Index>(begin + Index(t.share.value), Index(t.shared_tiles) * Index(t.chunks.value));
      whole_tile += Index(t.shared_tiles);
    }
  }

  DEVICE bool next(const Tiling& t, Segment& segment) {
    if (Config::STREAM_K && begin < end) {
      const Index tile = t.chunks.quotient(end - 1), origin = tile * Index(t.chunks.value);
      segment = {tile, int(greater<Index>(begin - origin, 0)), int(end - origin)};
      end = origin;
      return true;
    }
    const bool lacks_plane = HAS_DEPTH && Tile(t, whole_tile).short_axes & 1;
    segment = {whole_tile, lacks_plane ? int(t.tap_chunks.value) : 0, int(t.chunks.value)};
    whole_tile += block_count();
    return segment.tile < Index(t.tiles);
  }

  DEVICE bool has_more(const Tiling& t) const {
    return (Config::STREAM_K && begin < end) || whole_tile < Index(t.tiles);
  }
};
