// A filter's gradient in TF32 on Hopper, from channels-first arrays. A wgmma transposes no TF32, so both arrays stay as
// they lie, with the positions adjacent, and the TMA brings them in:
//
//   the gradient's box   [row of the piece][FILTERS][COLUMNS], swizzled         the product's columns
//   the input's box      [channel][depth][row][pitch], with the halo            its rows
//
// The product's rows are TERMS consecutive terms of the filter, each a channel and a tap. A tap shifts a row by less
// than a descriptor can, so lanes gather these rows into registers. Unless GATHERS, there is one tap, and the input's
// box has the gradient's form.
//
// A block adds up one part of the pieces. Each of its WARPGROUPS has SLABS slabs of 64 terms; one more asks the TMA.
#include "common/descriptor.cuh"
#include "common/ring.cuh"
#include "gradient/parts.cuh"

struct alignas(64) Params {
  TensorMap input_map, gradient_map;
  const Input *input, *gradient;  // for the maps alone
  Input* output;
  char* workspace;
  GradientParts destination;  // whose channels are the terms
  Divisor term_tiles, filter_tiles, groups;
  Divisor pieces_across, pieces_down, planes;
  i64 pieces, parts, channels, filters, height, width;
  i64 piece_rows, box_rows, pitch, box_bytes;  // the last is of both boxes
};

constexpr int TERMS = 64 * Config::WARPGROUPS * Config::SLABS, LINE_BYTES = 4 * Config::COLUMNS;
constexpr int TAPS = Config::TAPS(0) * Config::TAPS(1) * Config::TAPS(2);
constexpr int GRADIENT_ROW_BYTES = Config::FILTERS * LINE_BYTES;
using StageRing = Ring<Config::STAGES, Config::STAGE_BYTES>;
using Accumulators = float[Config::SLABS][Config::FILTERS / 2];

DEVICE StageRing stage_ring() { return {shared_base(), shared_base() + Config::STAGES * Config::STAGE_BYTES}; }
// Where the input's box starts in a stage.
DEVICE u32 input_offset(const Params& params) { return int(params.piece_rows) * GRADIENT_ROW_BYTES + 1023 & ~1023; }

struct Work {
  Index group, part, first_piece, end_piece;
  int first_term, first_filter;

  DEVICE Work(const Params& params) : part(block_index()) {
    first_term = params.term_tiles.peel(part) * TERMS;
    first_filter = params.filter_tiles.peel(part) * Config::FILTERS;
    group = params.groups.peel(part);
    first_piece = share_start(params.pieces, params.parts, part);
    end_piece = share_start(params.pieces, params.parts, part + 1);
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

DEVICE void produce(const Params& params, const Work& work) {
  const int channel = work.group * int(params.channels) + work.first_term / TAPS,
            filter = work.group * int(params.filters) + work.first_filter;
  auto start = [](int axis, int output) { return output * Config::STRIDE(axis) - Config::BEFORE(axis); };
  StageRing ring = stage_ring();
#pragma unroll 1
  for (Index number = work.first_piece; number < work.end_piece; number++, ring.advance()) {
    const Piece p(params, number);
    const Corner corner = Config::GATHERS
                              ? Corner{start(2, p.left), start(1, p.top), start(0, p.plane), channel, p.sample}
                              : Corner{p.left, channel, p.top, p.plane, p.sample};
    ring.wait_until_empty();
    barrier_arrive_expecting(ring.full(), params.box_bytes);
    tensor_load(ring.stage() + input_offset(params), params.input_map, corner, ring.full());
    tensor_load(ring.stage(), params.gradient_map, {p.left, filter, p.top, p.plane, p.sample}, ring.full());
  }
}

// Walks through a piece's positions, eight along a row at a time. It leaves out those past the image.
struct Steps {
  int count, row_steps, row = 0, column = 0;

  DEVICE Steps(const Params& params, const Piece& piece) {
    row_steps = ceil_div(lesser(int(params.width) - piece.left, Config::COLUMNS), 8);
    count = row_steps * lesser<int>(int(params.height) - piece.top, params.piece_rows);
  }
  DEVICE void advance() {
    if (++column == row_steps) column = 0, row++;
  }
  DEVICE u64 matrix(u32 box, int lines) const {
    return descriptor<LINE_BYTES>(box + row * lines * LINE_BYTES + 32 * column, 8 * LINE_BYTES);
  }
};

// A lane's places in the input's box, for the first step of a piece. It has two terms of each slab.
struct Gatherer {
  u32 offsets[Config::SLABS][2], row_bytes;

  DEVICE Gatherer(const Params& params, const Work& work, int first_row, int lane)
      : row_bytes(4 * Config::STRIDE(1) * int(params.pitch)) {
    constexpr int DEPTH = (Config::TAPS(0) - 1) * Config::DILATION(0) + 1;
#pragma unroll
    for (int i = 0; i < 2 * Config::SLABS; i++) {
      const u32 own =
          lesser<int>(work.first_term + first_row + i / 2 * 64 + i % 2 * 8, int(params.destination.channels.value) - 1);
      const u32 term = own - work.first_term / TAPS * TAPS, tap = term % TAPS, down = tap / Config::TAPS(2);
      const u32 plane = term / TAPS * DEPTH + down / Config::TAPS(1) * Config::DILATION(0);
      const u32 row = plane * int(params.box_rows) + down % Config::TAPS(1) * Config::DILATION(1);
      const u32 column = Config::LEAD + tap % Config::TAPS(2) * Config::DILATION(2) + lane % 4 * Config::STRIDE(2);
      offsets[i / 2][i % 2] = 4 * (row * int(params.pitch) + column);
    }
  }

  DEVICE void load(Bits<16> (&fragments)[Config::SLABS], u32 box, const Steps& steps) const {
    box += steps.row * row_bytes + steps.column * 32 * Config::STRIDE(2);
#pragma unroll
    for (int i = 0; i < 4 * Config::SLABS; i++) {
      const u32 at = box + offsets[i / 4][i % 2] + i / 2 % 2 * 16 * Config::STRIDE(2);
      fragments[i / 4].word[i % 4] = load_shared<4>(at).word[0];
    }
  }

  // The next step's rows are gathered while this one's are multiplied.
  DEVICE void multiply(Accumulators& acc, u32 gradients, u32 inputs, Steps steps) const {
    Bits<16> fragments[2][Config::SLABS];
    load(fragments[0], inputs, steps);
    while (steps.count) {
#pragma unroll
      for (int turn = 0; turn < 2; turn++) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < Config::SLABS; i++)
          wgmma_from_registers(acc[i], fragments[turn][i], steps.matrix(gradients, Config::FILTERS));
        wgmma_commit(), wgmma_wait<1>();
        steps.advance();
        if (--steps.count == 0) break;
        load(fragments[1 - turn], inputs, steps);
      }
    }
    wgmma_wait<0>();
    fence_async_proxy();
  }
};

DEVICE void multiply_in_place(Accumulators& acc, u32 gradients, u32 inputs, Steps steps) {
#pragma unroll 1
  for (; steps.count; steps.count--, steps.advance()) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Config::SLABS; i++)
      wgmma<TF32, false, false>(acc[i], steps.matrix(inputs + i * 64 * LINE_BYTES, TERMS),
                                steps.matrix(gradients, Config::FILTERS), true);
    wgmma_commit();
  }
  wgmma_wait<0>();
}

DEVICE void consume(const Params& params, const Work& work, int warpgroup, int thread) {
  const int first_row = warpgroup * Config::SLABS * 64, my_row = first_row + thread / 32 * 16 + thread % 32 / 4;
  const Gatherer gatherer(params, work, my_row, thread % 32);
  Accumulators acc = {};
  StageRing ring = stage_ring();
#pragma unroll 1
  for (Index number = work.first_piece; number < work.end_piece; number++, ring.advance()) {
    const Steps steps(params, Piece(params, number));
    const u32 inputs = ring.stage() + input_offset(params);
    ring.wait_until_full();
    if constexpr (Config::GATHERS)
      gatherer.multiply(acc, ring.stage(), inputs, steps);
    else
      multiply_in_place(acc, ring.stage(), inputs + first_row * LINE_BYTES, steps);
    if (thread % 32 == 0) barrier_arrive(ring.empty());
  }
  admit_successor();

#pragma unroll
  for (int n = 0; n < Config::SLABS * Config::FILTERS / 2; n++) {
    const int slab = n % Config::SLABS, i = n / Config::SLABS;
    const int filter = work.first_filter + i / 4 * 8 + thread % 4 * 2 + i % 2;
    pin_register(acc[slab][i]);
    const float sum[1] = {acc[slab][i]};
    if (filter < int(params.filters))
      params.destination.store(params.output, params.workspace, work.part, work.group * Index(params.filters) + filter,
                               0, work.first_term + my_row + slab * 64 + i / 2 % 2 * 8, sum);
  }
}

KERNEL(128 * (Config::WARPGROUPS + 1), 1) haloconv_planar_gradient(const GRID_CONSTANT Params params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    stage_ring().init(1, 4 * Config::WARPGROUPS);
    fence_async_proxy();
    tensor_prefetch_map(params.input_map), tensor_prefetch_map(params.gradient_map);
  }
  sync_block();
  const Work work(params);
  wait_for_predecessor();
  // The last warpgroup hands most of its registers over. A block starts with 168 a thread for three, and 128 for four.
  if (warp < 4 * Config::WARPGROUPS) {
    if constexpr (Config::WARPGROUPS > 1) claim_registers<Config::WARPGROUPS == 2 ? 232 : 160>();
    consume(params, work, warp / 4, thread_index() % 128);
  } else {
    if constexpr (Config::WARPGROUPS > 1) release_registers<32>();
    if (thread_index() % 128 == 0) produce(params, work);
  }
}
