// A filter's gradient in TF32 on Hopper, from channels-first arrays. A wgmma transposes no TF32, so both arrays stay as
// they lie, with the positions adjacent, and arrive as boxes:
//
//   the gradient's box   [row of the piece][FILTERS][COLUMNS], swizzled         the product's columns
//   the input's box      [channel][depth][row][pitch], with the halo            its rows
//
// The product's rows are TERMS consecutive terms of the filter, each a channel and a tap. A tap shifts a row by less
// than a descriptor can, so lanes gather these rows into registers. Unless GATHERS, there is one tap, and the input's
// box has the gradient's form.
//
// A block adds up one part of the pieces. Each of its WARPGROUPS has SLABS slabs of 64 terms; one more loads.
#include "common/descriptor.cuh"
#include "gradient/planar_loaders.cuh"

using Accumulators = float[Config::SLABS][Config::FILTERS / 2];

// Walks through a piece's positions, eight along a row at a time. It leaves out those past the image.
struct Steps {
  int count, row_steps, row = 0, column = 0;

  DEVICE Steps(const Params& params, const Piece& piece) {
    row_steps = ceil_div(lesser(int(params.gradient_view.sizes[4]) - piece.left, Config::COLUMNS), 8);
    count = row_steps * lesser<int>(int(params.gradient_view.sizes[3]) - piece.top, params.piece_rows);
  }
  DEVICE void advance() {
    if (++column == row_steps) column = 0, row++;
  }
  DEVICE u64 matrix(u32 box, int lines) const {
    return descriptor<LINE_BYTES>(box, row * lines * LINE_BYTES + 32 * column, 8 * LINE_BYTES);
  }
};

// A lane's places in the input's box, for the first step of a piece. It has two terms of each slab.
struct Gatherer {
  u32 offsets[Config::SLABS][2], row_bytes;

  DEVICE Gatherer(const Params& params, const Work& work, int first_row, int lane)
      : row_bytes(4 * Config::STRIDE(1) * int(params.pitch.value)) {
#pragma unroll
    for (int i = 0; i < 2 * Config::SLABS; i++) {
      const u32 own =
          lesser<int>(work.first_term + first_row + i / 2 * 64 + i % 2 * 8, int(params.destination.channels.value) - 1);
      const u32 term = own - work.first_term / TAPS * TAPS, tap = term % TAPS, down = tap / Config::TAPS(2);
      const u32 plane = term / TAPS * DEPTH + down / Config::TAPS(1) * Config::DILATION(0);
      const u32 row = plane * int(params.box_rows.value) + down % Config::TAPS(1) * Config::DILATION(1);
      const u32 column = Config::LEAD + tap % Config::TAPS(2) * Config::DILATION(2) + lane % 4 * Config::STRIDE(2);
      offsets[i / 2][i % 2] = 4 * (row * int(params.pitch.value) + column);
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
          wgmma_from_registers<TF32>(acc[i], fragments[turn][i], steps.matrix(gradients, Config::FILTERS));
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

  params.destination.storing(params.output, params.workspace, work.part, [&](auto store) {
#pragma unroll
    for (int n = 0; n < Config::SLABS * Config::FILTERS / 2; n++) {
      const int slab = n % Config::SLABS, i = n / Config::SLABS;
      const int filter = work.first_filter + i / 4 * 8 + thread % 4 * 2 + i % 2;
      pin_register(acc[slab][i]);
      const float sum[1] = {acc[slab][i]};
      const Index term = work.first_term + my_row + slab * 64 + i / 2 % 2 * 8;
      store(work.group * Index(params.filters) + filter, 0, term, sum, filter < int(params.filters));
    }
  });
}

KERNEL(128 * (Config::WARPGROUPS + 1), 1) haloconv_planar_gradient(const GRID_CONSTANT Params params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    stage_ring().init(Config::BY_THREADS ? 128 : 1, 4 * Config::WARPGROUPS);
    fence_async_proxy();
    if constexpr (!Config::BY_THREADS) tensor_prefetch_map(params.input_map), tensor_prefetch_map(params.gradient_map);
  }
  sync_block();
  const Work work(params);
  wait_for_predecessor();
  // The last warpgroup hands most of its registers over. A block starts with 168 a thread for three, and 128 for four.
  if (warp < 4 * Config::WARPGROUPS) {
    if constexpr (Config::WARPGROUPS > 1) claim_registers<Config::WARPGROUPS == 2 ? 232 : 160>();
    consume(params, work, warp / 4, thread_index() % 128);
  } else {
    if constexpr (Config::WARPGROUPS > 1) release_registers<Config::WARPGROUPS == 2 ? 40 : 32>();
    if constexpr (Config::BY_THREADS)
      load_by_threads(params, work, thread_index() % 128);
    else if (thread_index() % 128 == 0)
      load_by_tma(params, work);
  }
}
