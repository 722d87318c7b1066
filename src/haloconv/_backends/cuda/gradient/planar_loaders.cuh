// How the pieces of `gradient/planar.cu` get into its stages: by the TMA, or BY_THREADS, which take any strides.
#include "common/ring.cuh"
#include "gradient/parts.cuh"

struct View {
  i64 sizes[5], strides[5];  // of sample, channel, plane, row and column
};

struct alignas(64) Params {
  TensorMap input_map, gradient_map;
  const Input *input, *gradient;
  Input* output;
  char* workspace;
  GradientParts destination;  // whose channels are the terms
  Divisor term_tiles, filter_tiles, groups;
  Divisor pieces_across, pieces_down, planes;
  i64 pieces, channels, filters;
  i64 piece_rows, box_bytes;  // the last is of both boxes
  i64 box_channels;           // of the input's where it GATHERS, as are the next two
  Divisor pitch, box_rows;
  View input_view, gradient_view;
};

constexpr int TERMS = 64 * Config::WARPGROUPS * Config::SLABS, LINE_BYTES = 4 * Config::COLUMNS;
constexpr int TAPS = Config::TAPS(0) * Config::TAPS(1) * Config::TAPS(2);
constexpr int DEPTH = (Config::TAPS(0) - 1) * Config::DILATION(0) + 1;
constexpr int GRADIENT_ROW_BYTES = Config::FILTERS * LINE_BYTES;
using StageRing = Ring<Config::STAGES, Config::STAGE_BYTES>;

DEVICE StageRing stage_ring() { return {shared_base(), shared_base() + Config::STAGES * Config::STAGE_BYTES}; }
// Where the input's box starts in a stage.
DEVICE u32 input_offset(const Params& params) { return int(params.piece_rows) * GRADIENT_ROW_BYTES + 1023 & ~1023; }

struct Work {
  Index group, part, first_piece, end_piece;
  int first_term, first_filter;

  DEVICE int channel(const Params& params) const { return group * int(params.channels) + first_term / TAPS; }
  DEVICE int filter(const Params& params) const { return group * int(params.filters) + first_filter; }

  DEVICE Work(const Params& params) : part(block_index()) {
    first_term = params.term_tiles.peel(part) * TERMS;
    first_filter = params.filter_tiles.peel(part) * Config::FILTERS;
    group = params.groups.peel(part);
    first_piece = share_start(params.pieces, params.destination.parts, part);
    end_piece = share_start(params.pieces, params.destination.parts, part + 1);
  }
};

struct Piece {
  int left, top, plane, sample;

  DEVICE Piece(const Params& params, Index number) {
    left = params.pieces_across.peel(number) * Config::COLUMNS;
    top = params.pieces_down.peel(number) * int(params.piece_rows);
    plane = params.planes.peel(number), sample = number;
  }
};

DEVICE int window_start(int axis, int output) { return output * Config::STRIDE(axis) - Config::BEFORE(axis); }

DEVICE void load_by_tma(const Params& params, const Work& work) {
  const int channel = work.channel(params), filter = work.filter(params);
  StageRing ring = stage_ring();
#pragma unroll 1
  for (Index number = work.first_piece; number < work.end_piece; number++, ring.advance()) {
    const Piece p(params, number);
    const Corner corner = Config::GATHERS ? Corner{window_start(2, p.left), window_start(1, p.top),
                                                   window_start(0, p.plane), channel, p.sample}
                                          : Corner{p.left, channel, p.top, p.plane, p.sample};
    ring.wait_until_empty();
    barrier_arrive_expecting(ring.full(), params.box_bytes);
    tensor_load(ring.stage() + input_offset(params), params.input_map, corner, ring.full());
    tensor_load(ring.stage(), params.gradient_map, {p.left, filter, p.top, p.plane, p.sample}, ring.full());
  }
}

// Each thread keeps to a pixel of the box, and goes through the channels. Those past the array's are zeros.
template <class Place>
DEVICE void copy_channels(const Input* array, const View& view, const int (&at)[5], int step, int count, Place place) {
  bool is_inside = true;
  Index offset = 0;
#pragma unroll
  for (int i = 0; i < 5; i++) is_inside &= u32(at[i]) < u32(view.sizes[i]), offset += at[i] * Index(view.strides[i]);
  const int present = is_inside ? int(view.sizes[1]) - at[1] : 0;
  const Input* from = array + (is_inside ? offset : 0);
#pragma unroll 4
  for (int c = 0; c < count; c += step, from += step * Index(view.strides[1]))
    copy_async<4>(place(c), from, c < present);
}

// A box of [row][LINES channels][COLUMNS].
template <int LINES>
DEVICE void copy_lines(const Params& params, const Input* array, const View& view, const Piece& p, int channel, u32 box,
                       int thread) {
  constexpr int ACROSS = 128 / Config::COLUMNS;
  const int line = thread / Config::COLUMNS, column = thread % Config::COLUMNS;
#pragma unroll 1
  for (int row = 0; row < int(params.piece_rows); row++) {
    const u32 first = box + (row * LINES + line) * LINE_BYTES + 4 * column;
    copy_channels(array, view, {p.sample, channel + line, p.plane, p.top + row, p.left + column}, ACROSS, LINES - line,
                  [&](int c) {
                    const u32 address = first + c * LINE_BYTES;
                    return address ^ (address >> 3 & LINE_BYTES - 16);
                  });
  }
}

DEVICE void copy_halo(const Params& params, const Piece& p, int channel, u32 box, int thread) {
  const int places = DEPTH * int(params.box_rows.value) * int(params.pitch.value);
  // Finding a place costs many copies, so threads share its channels only where they would otherwise have no place.
  const int sharing = places > 256 ? 1 : places > 128 ? 2 : 4, lanes = 128 / sharing, first = thread * sharing / 128;
#pragma unroll 1
  for (int place = thread & lanes - 1; place < places; place += lanes) {
    Index plane = place;
    const int column = params.pitch.peel(plane), row = params.box_rows.peel(plane);
    const int at[5] = {p.sample, channel + first, window_start(0, p.plane) + int(plane), window_start(1, p.top) + row,
                       window_start(2, p.left) + column};
    copy_channels(params.input, params.input_view, at, sharing, int(params.box_channels) - first,
                  [&](int c) { return box + 4 * ((first + c) * places + place); });
  }
}

// The TMA would have rounded on the way.
DEVICE void round_and_hand_over(const Params& params, StageRing& ring, int thread) {
  sync_threads(1, 128);
  const u32 end = input_offset(params) + int(params.box_bytes) - int(params.piece_rows) * GRADIENT_ROW_BYTES;
#pragma unroll 2
  for (u32 at = ring.stage() + 16 * thread; at < ring.stage() + end; at += 16 * 128) {
    Bits<16> four = load_shared<16>(at);
#pragma unroll
    for (int i = 0; i < 4; i++) four.word[i] = round_to_tf32(as_float(four.word[i]));
    store_shared<16>(at, four);
  }
  fence_async_proxy();
  barrier_arrive(ring.full());
  ring.advance();
}

// One piece is on its way while the one before is rounded.
DEVICE void load_by_threads(const Params& params, const Work& work, int thread) {
  const int channel = work.channel(params), filter = work.filter(params);
  StageRing ring = stage_ring(), landed = ring;
#pragma unroll 1
  for (Index number = work.first_piece; number <= work.end_piece; number++, ring.advance()) {
    if (number < work.end_piece) {
      const Piece p(params, number);
      const u32 inputs = ring.stage() + input_offset(params);
      ring.wait_until_empty();
      copy_lines<Config::FILTERS>(params, params.gradient, params.gradient_view, p, filter, ring.stage(), thread);
      if constexpr (Config::GATHERS)
        copy_halo(params, p, channel, inputs, thread);
      else
        copy_lines<TERMS>(params, params.input, params.input_view, p, channel, inputs, thread);
    }
    copy_async_commit(), copy_async_wait<1>();
    if (number > work.first_piece) round_and_hand_over(params, landed, thread);
  }
}
