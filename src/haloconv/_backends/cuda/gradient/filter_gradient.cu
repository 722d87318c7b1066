// A filter's gradient on the tensor cores: the halo kernel's stages, multiplied the other way round.
//
// The namespaces `input` and `gradient` each have the halo loaders, for the input and for the output's gradient. A
// stage has up to 128 bytes of channels of one piece. The products run over the piece's positions, with the gradient's
// channels as rows and the input's as columns, and a tap is still a constant offset in the halo.
//
// A block adds up one part of the pieces, for FILTER_WARPGROUPS x COLUMN_WARPGROUPS warpgroups. A warpgroup has 64
// filters and SLABS slabs of 64 columns: one for each of some taps, or where a halo has one tap, further channels.
// Slabs of 32 make a smaller tile, and so fewer parts to add up.
//
// BUNDLED small groups count as one, of which only the blocks on the diagonal are stored.
//
//   consumers | up to two warps that ask the TMA | the input's loaders | the gradient's loaders
#include "gradient/parts.cuh"
#ifdef WGMMA_SHAPES
#include "gradient/wgmma_products.cuh"
#else
#include "gradient/mma_products.cuh"
#endif

struct alignas(64) Params {
  TensorMap input_map, gradient_map;
  input::Problem problem;
  input::Tiling tiling;
  gradient::Problem gradient_problem;  // but for its pointers
  gradient::Tiling gradient_tiling;
  GradientParts destination;
  Divisor tap_tiles, channel_tiles, filter_tiles, groups;
  i64 pieces;
};

constexpr int CONSUMER_WARPS = 4 * Config::FILTER_WARPGROUPS * Config::COLUMN_WARPGROUPS,
              TILE_SLABS = Config::COLUMN_WARPGROUPS * Config::SLABS;
constexpr int TILE_TAPS = Config::SLABS_ARE_TAPS ? TILE_SLABS : 1,
              SLAB_CHUNKS = Config::SLAB_COLUMNS / input::CHUNK_CHANNELS, FILTER_CHUNKS = 64 / gradient::CHUNK_CHANNELS;
// The last tile of a halo's taps ends with them, so it may repeat some of the one before. It does not store those.
constexpr int HALO_TILES = (input::HALO_TAPS + TILE_TAPS - 1) / TILE_TAPS;
constexpr int INPUT_CHUNKS = TILE_SLABS / TILE_TAPS * SLAB_CHUNKS,
              GRADIENT_CHUNKS = Config::FILTER_WARPGROUPS * FILTER_CHUNKS;

struct Work {
  Index group, part, first_piece, end_piece;
  int outer_tap, first_tap, repeated_taps, input_chunk, filter_chunk;

  DEVICE Work(const Params& params) : part(block_index()) {
    const int tap_tile = params.tap_tiles.peel(part), own_tap = tap_tile % HALO_TILES * TILE_TAPS;
    outer_tap = tap_tile / HALO_TILES;
    first_tap = lesser(own_tap, input::HALO_TAPS - TILE_TAPS), repeated_taps = own_tap - first_tap;
    input_chunk = params.channel_tiles.peel(part) * INPUT_CHUNKS;
    filter_chunk = params.filter_tiles.peel(part) * GRADIENT_CHUNKS;
    group = params.groups.peel(part);
    first_piece = share_start(params.pieces, params.destination.parts, part);
    end_piece = share_start(params.pieces, params.destination.parts, part + 1);
  }
};

// One array's loader and ring.
template <class Loader, class View, class Tile, class Ring, int CHUNKS>
struct Producer {
  Loader loader;
  const View view;
  Ring ring;
  int first_chunk, outer_tap;

  DEVICE void load(Index group, Index piece) {
    loader.seek(view, Tile(group, piece, outer_tap));
#pragma unroll 1
    for (int i = 0; i < CHUNKS; i++, ring.advance()) loader.load(view, first_chunk + i, ring);
  }
};

// A loader's thread 0 asks the TMA, if it uses that, and then its workers start at 32.
template <bool INPUT, bool GRADIENT>
DEVICE void produce(const Params& params, const Work& work, int thread) {
  gradient::Problem other = params.gradient_problem;
  other.input = params.problem.weight;
  Producer<input::HaloLoader, input::Params, input::Tile, input::HaloRing, INPUT_CHUNKS> inputs = {
      thread, {params.input_map, params.problem, params.tiling}, input::halo_ring(), work.input_chunk, work.outer_tap};
  Producer<gradient::HaloLoader, gradient::Params, gradient::Tile, gradient::HaloRing, GRADIENT_CHUNKS> gradients = {
      thread, {params.gradient_map, other, params.gradient_tiling}, gradient::halo_ring(), work.filter_chunk, 0};
#pragma unroll 1
  for (Index piece = work.first_piece; piece < work.end_piece; piece++) {
    if constexpr (INPUT) inputs.load(work.group, piece);
    if constexpr (GRADIENT) gradients.load(work.group, piece);
  }
}

// Calls `visit` for the ring at each of a piece's stages, and returns it as it is at the next piece.
template <int CHUNKS, class Ring, class Visit>
DEVICE Ring for_each_stage(Ring ring, Visit visit) {
#pragma unroll
  for (int i = 0; i < CHUNKS; i++, ring.advance()) visit(ring);
  return ring;
}

DEVICE void consume(const Params& params, const Work& work, int warpgroup, int thread) {
  const int first_slab = warpgroup / Config::FILTER_WARPGROUPS * Config::SLABS,
            filter_chunk = warpgroup % Config::FILTER_WARPGROUPS * FILTER_CHUNKS;
  u32 slabs[Config::SLABS];
#pragma unroll
  for (int i = 0; i < Config::SLABS; i++) {
    const int tap = work.first_tap + first_slab + i;
    slabs[i] = Config::SLABS_ARE_TAPS ? input::slot_of_tap(params.tiling, tap) * input::Config::ROW_BYTES
                                      : (first_slab + i) * SLAB_CHUNKS * input::Config::HALO_BYTES;
  }

  const int positions = input::Config::PIECE_PIXELS - input::Config::PIECE_ROWS * input::spare_columns(params.tiling);
  Products products(thread);
  input::HaloRing inputs = input::halo_ring(), used_inputs = inputs;
  gradient::HaloRing gradients = gradient::halo_ring(), used_gradients = gradients;
#pragma unroll 1
  for (Index piece = work.first_piece; piece < work.end_piece; piece++) {
    auto wait = [](const auto& ring) { ring.wait_until_full(); };
    const auto next_inputs = for_each_stage<INPUT_CHUNKS>(inputs, wait);
    const auto next_gradients = for_each_stage<GRADIENT_CHUNKS>(gradients, wait);
    products.add(gradients.stage() + filter_chunk * gradient::Config::HALO_BYTES, inputs.stage(), slabs, positions,
                 piece == work.first_piece);
    auto release = [&](const auto& ring) {
      if (thread % 32 == 0) barrier_arrive(ring.empty());
    };
    if (!Config::OVERLAP || piece > work.first_piece) {
      used_inputs = for_each_stage<INPUT_CHUNKS>(used_inputs, release);
      used_gradients = for_each_stage<GRADIENT_CHUNKS>(used_gradients, release);
    }
    inputs = next_inputs, gradients = next_gradients;
  }
  admit_successor();

  const input::Problem& p = params.problem;
  params.destination.storing(p.output, p.workspace, work.part, [&](auto store) {
    products.for_each_run([&](int slab, int row, int column, const auto& sums) {
      const Index filter = Index(work.filter_chunk + filter_chunk) * gradient::CHUNK_CHANNELS + row;
      const int tile_tap = (first_slab + slab) * Config::SLABS_ARE_TAPS;
      const int tap = work.outer_tap * input::HALO_TAPS + work.first_tap + tile_tap;
      Index channel =
          Index(work.input_chunk) * input::CHUNK_CHANNELS + (first_slab + slab) * !Config::SLABS_ARE_TAPS * 64 + column;
      if constexpr (Config::BUNDLED) channel -= u32(filter) / Config::GROUP_FILTERS * Config::GROUP_CHANNELS;
      const bool is_own = (!Config::BUNDLED || channel >= 0) && tile_tap >= work.repeated_taps;
      store(work.group * Index(p.out_channels) + filter, tap, channel, sums, is_own && filter < Index(p.out_channels));
    });
  });
}

KERNEL(Config::THREADS, 1) haloconv_filter_gradient(const GRID_CONSTANT Params params) {
  constexpr bool INPUT_ASKS = input::Config::LOADER <= input::TRANSPOSING,
                 GRADIENT_ASKS = gradient::Config::LOADER <= gradient::TRANSPOSING;
  constexpr int INPUT_WARP = CONSUMER_WARPS + Config::ASKING_WARPS, GRADIENT_WARP = INPUT_WARP + Config::INPUT_WARPS;
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) {
    input::halo_ring().init(input::HaloLoader::ARRIVALS, CONSUMER_WARPS);
    input::raw_ring().init(1, Config::INPUT_WARPS);
    gradient::halo_ring().init(gradient::HaloLoader::ARRIVALS, CONSUMER_WARPS);
    gradient::raw_ring().init(1, Config::GRADIENT_WARPS);
    if constexpr (INPUT_ASKS || GRADIENT_ASKS) fence_async_proxy();
    if constexpr (INPUT_ASKS) tensor_prefetch_map(params.input_map);
    if constexpr (GRADIENT_ASKS) tensor_prefetch_map(params.gradient_map);
  }
  sync_block();
  const Work work(params);
  wait_for_predecessor();

  if (warp < CONSUMER_WARPS) {
    consume(params, work, warp / 4, thread_index() % 128);
  } else if (warp < INPUT_WARP) {
    constexpr bool ASK_APART = Config::ASKING_WARPS == 2;
    if (thread_index() == 32 * CONSUMER_WARPS) produce<INPUT_ASKS, GRADIENT_ASKS && !ASK_APART>(params, work, 0);
    if (thread_index() == 32 * CONSUMER_WARPS + 32) produce<false, ASK_APART>(params, work, 0);
  } else if (warp < GRADIENT_WARP) {
    produce<(Config::INPUT_WARPS > 0), false>(params, work, thread_index() - 32 * (INPUT_WARP - INPUT_ASKS));
  } else if (warp < GRADIENT_WARP + Config::GRADIENT_WARPS) {
    produce<false, (Config::GRADIENT_WARPS > 0)>(params, work, thread_index() - 32 * (GRADIENT_WARP - GRADIENT_ASKS));
  }
}
