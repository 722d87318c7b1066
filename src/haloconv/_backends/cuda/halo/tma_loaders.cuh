// The halo loaders that ask the TMA for whole boxes. It pads with zeros, and takes no room in the L1 cache.
#include "halo/tiling.cuh"
#include "halo/ring.cuh"
#include "common/units.cuh"

// Where padding shows other pixels, threads mend what the TMA has filled with zeros. There is no stride then.
constexpr bool mends(int axis) { return Config::PADDING(axis) > ZEROS; }
constexpr bool MENDS = mends(Y) || mends(X);

// Where a tile's boxes start in the input.
struct Boxes {
  int group, sample[Config::PIECES], z[Config::PIECES], y[Config::PIECES], x[Config::PIECES];

  DEVICE void seek(const Params& params, const Tile& tile) {
    group = tile.group;
#pragma unroll
    for (int i = 0; i < Config::PIECES; i++) {
      const Piece piece = tile.piece(params.tiling, i);
      sample[i] = piece.sample, z[i] = window_start(params.problem, piece, 0, piece.plane);
      if (HAS_DEPTH && !unpad(params.problem, 0, z[i], true)) z[i] = -1;
      y[i] = window_start(params.problem, piece, Y, piece.top);
      x[i] = window_start(params.problem, piece, X, piece.left);
    }
  }

  // Without an index, which would send the arrays to local memory.
  static DEVICE int of_piece(const int (&values)[Config::PIECES], int piece) {
    return piece ? values[Config::PIECES - 1] : values[0];
  }

  DEVICE bool is_inside(const Problem& p, int piece, int down, int right) const {
    if (HAS_DEPTH && of_piece(z, piece) < 0) return false;
    return u32(of_piece(y, piece) + down) < u32(p.in_size[Y]) && u32(of_piece(x, piece) + right) < u32(p.in_size[X]);
  }

  // Whether the pixel is of the image, or of padding that shows one and that an output may read.
  DEVICE bool shows_a_pixel(const Problem& p, int piece, int down, int right) const {
    if constexpr (!MENDS) return is_inside(p, piece, down, right);
    auto shows = [&](int axis, int at) {
      return mends(axis) ? at < int(p.out_size[axis].value) + reach(axis) - int(p.pad_before[axis])
                         : u32(at) < u32(p.in_size[axis]);
    };
    const bool has_plane = of_piece(sample, piece) < int(p.batch) && (!HAS_DEPTH || of_piece(z, piece) >= 0);
    return has_plane && shows(Y, of_piece(y, piece) + down) && shows(X, of_piece(x, piece) + right);
  }

  template <int COUNT>
  DEVICE void load_steps(const Problem& p, int piece, int channel, InputSteps (&steps)[COUNT]) const {
    const int channels = p.in_channels.value, n = of_piece(sample, piece);
#pragma unroll
    for (int c = 0; Config::HAS_PROLOGUE && c < COUNT; c++)
      steps[c] = InputSteps::of(p, n, Index(group) * channels + channel + c,
                                (Config::WHOLE_CHUNKS || channel + c < channels) && n < int(p.batch));
  }
};

// For channels-last input of the stage's type. The TMA skips pixels for a stride.
struct BoxLoader : Boxes {
  static constexpr int ARRIVALS = 1, ALL_PHASES = Config::PHASES(0) * Config::PHASES(1);

  static DEVICE bool employs(int thread) { return thread == 0; }
  DEVICE BoxLoader(int) {}

  DEVICE void load(const Params& params, int chunk, const HaloRing& ring) const {
    request(params, chunk, ring, ring.full());
  }

  DEVICE void request(const Params& params, int chunk, const HaloRing& ring, u32 barrier) const {
    ring.wait_until_empty();
    const int columns = Config::HALO_COLUMNS - spare_columns(params.tiling);
    barrier_arrive_expecting(barrier, Config::PIECES * ALL_PHASES * Config::HALO_ROWS * Config::ROW_BYTES * columns);
#pragma unroll
    for (int n = 0; n < Config::PIECES * ALL_PHASES; n++) {
      const int i = n / ALL_PHASES, phase = n % ALL_PHASES;
      const Corner corner = corner_at(chunk * CHUNK_CHANNELS, y[i] + phase / Config::PHASES(1),
                                      x[i] + phase % Config::PHASES(1), z[i], sample[i], group);
      tensor_load(ring.stage() + i * PIECE_BYTES + phase * Config::PHASE_SLOTS * Config::ROW_BYTES, params.input_map,
                  corner, barrier);
    }
  }
};

// For PIXEL_MAJOR. Each slab is a copy of its own, so a FLAT piece may run on into the next image between two slabs.
struct SlabLoader {
  static constexpr int ARRIVALS = 1, SLABS = ceil_div(Config::PIECE_PIXELS, Config::SLAB_PIXELS);
  Pixel starts[Config::PIECES * SLABS];
  int group;

  static DEVICE bool employs(int thread) { return thread == 0; }
  DEVICE SlabLoader(int) {}

  DEVICE void seek(const Params& params, const Tile& tile) {
    group = tile.group;
#pragma unroll
    for (int n = 0; n < Config::PIECES * SLABS; n++)
      locate_output(params, tile.piece(params.tiling, n / SLABS), n % SLABS * Config::SLAB_PIXELS, starts[n]);
  }

  DEVICE void load(const Params& params, int chunk, const HaloRing& ring) const {
    ring.wait_until_empty();
    barrier_arrive_expecting(ring.full(), Config::PIECES * SLABS * SLAB_BYTES);
#pragma unroll
    for (int n = 0; n < Config::PIECES * SLABS; n++) {
      const Corner corner = {starts[n].at[X], starts[n].at[Y], chunk * CHUNK_CHANNELS, int(starts[n].sample), group};
      tensor_load(ring.stage() + n / SLABS * PIECE_BYTES + n % SLABS * SLAB_BYTES, params.input_map, corner,
                  ring.full());
    }
  }
};

using TmaLoader = Pick<Config::PIXEL_MAJOR, SlabLoader, BoxLoader>;

// For channels-last input with no stride, and a prologue, rounding or padding to mend. One thread has the TMA bring the
// box into the halo stage, and the warps after its own rewrite it there; the raw ring has no stages, only the barriers
// between. A thread keeps to one unit of channels, and so to the same operands.
template <class T>  // a template, so that it is compiled only where it is used
struct RewritingLoader : BoxLoader {
  static constexpr int ARRIVALS = greater(Config::LOADER_THREADS - 32, 32), SLOTS_APART = ARRIVALS / ROW_UNITS;
  static constexpr int TASKS = ceil_div(Config::HALO_ROWS * Config::HALO_COLUMNS, SLOTS_APART),
                       BATCH = ceil_div(TASKS, ceil_div(TASKS, 4));

  u32 worker;
  bool requests;
  u64 present[Config::PIECES], mended[Config::PIECES];  // bit i: task i is no zero; it is padding that shows a pixel
  RawRing landed = raw_ring();

  static DEVICE bool employs(int thread) { return thread == 0 || thread >= 32; }
  DEVICE RewritingLoader(int thread) : BoxLoader(thread), worker(thread - 32), requests(thread == 0) {}

  DEVICE void seek(const Params& params, const Tile& tile) {
    const Problem& p = params.problem;
    const u32 first = worker / ROW_UNITS;
    Boxes::seek(params, tile);
#pragma unroll
    for (int i = 0; i < Config::PIECES && !requests; i++) {
      present[i] =
          ~0ull >> (64 - TASKS) >> (first + (TASKS - 1) * SLOTS_APART >= Config::HALO_ROWS * Config::HALO_COLUMNS);
      mended[i] = 0;
      if (is_inside(p, i, 0, 0) && is_inside(p, i, Config::HALO_ROWS - 1, Config::HALO_COLUMNS - 1)) continue;
#pragma unroll 4
      for (u32 task = 0, slot = first; task < TASKS; task++, slot += SLOTS_APART) {
        const int down = slot % Config::HALO_ROWS, right = slot / Config::HALO_ROWS;
        present[i] &= ~(u64(!shows_a_pixel(p, i, down, right)) << task);
        if constexpr (MENDS) mended[i] |= u64(!is_inside(p, i, down, right)) << task;
      }
      mended[i] &= present[i];
    }
  }

  DEVICE void mend(const Problem& p, int piece, int channel, u32 to) const {
    if (!mended[piece] || (!Config::WHOLE_CHUNKS && channel >= int(p.in_channels.value))) return;
    const Input* from = p.input + (Index(group) * Index(p.in_channels.value) + channel);
    u32 slot = worker / ROW_UNITS;
#pragma unroll 1
    for (u64 mask = mended[piece]; mask; mask >>= 1, slot += SLOTS_APART, to += ARRIVALS * 16) {
      if (!(mask & 1)) continue;
      Pixel pixel = {sample[piece], {z[piece]}};
      pixel.at[Y] = y[piece] + slot % Config::HALO_ROWS, pixel.at[X] = x[piece] + slot / Config::HALO_ROWS;
      unpad(p, Y, pixel.at[Y], false), unpad(p, X, pixel.at[X], false);
      copy_async<16>(to, from + pixel.offset(p.input_strides), true);
    }
    copy_async_commit(), copy_async_wait<0>();
  }

  DEVICE void rewrite(const Problem& p, u32 first, u64 mask, const InputSteps (&steps)[UNIT_TERMS]) const {
    const u32 moved = worker % ROW_UNITS * 16 ^ worker % ROW_UNITS * UNIT_BYTES;  // to where a shorter unit goes
#pragma unroll 1
    for (int task = 0; task < TASKS; task += BATCH, first += BATCH * ARRIVALS * 16, mask >>= BATCH) {
      RawUnits<T, UNIT_TERMS, true> held[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (mask >> i & 1) held[i].load[0] = load_shared<UNIT_TERMS * sizeof(T)>(first + i * ARRIVALS * 16);
      }
      Unit units[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) units[i] = held[i].unit(0, [&](int c, float x) { return steps[c].apply(p, x); });
      if constexpr (IS_FP8) sync_warp();  // other lanes have read that place
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (mask >> i & 1) store_unit((first ^ moved) + i * ARRIVALS * 16, units[i], 0);
      }
    }
  }

  DEVICE void load(const Params& params, int chunk, const HaloRing& ring) {
    if (requests) {
      request(params, chunk, ring, landed.full());
    } else {
#pragma unroll
      for (int i = 0; i < Config::PIECES; i++) {
        InputSteps steps[UNIT_TERMS];
        const int channel = chunk * CHUNK_CHANNELS + worker % ROW_UNITS * UNIT_TERMS;
        const u32 first = ring.stage() + i * PIECE_BYTES + swizzle<Config::ROW_BYTES>(worker * 16);
        load_steps(params.problem, i, channel, steps);
        if (i == 0) landed.wait_until_full();
        if constexpr (MENDS) mend(params.problem, i, channel, first);
        if constexpr (Config::HAS_PROLOGUE || IS_FP8)
          rewrite(params.problem, first, present[i], steps);
        else if (!SAME<T, Operand> && mended[i])  // the TMA has rounded the others to TF32
          rewrite(params.problem, first, mended[i], steps);
      }
      fence_async_proxy();
      barrier_arrive(ring.full());
    }
    landed.advance();
  }
};

// For NCHW. One thread has the TMA bring boxes as they are, into a ring of raw stages of RAW_UNITS units' channels:
//
//   [channel][RAW_ROWS][RAW_COLUMNS], starting at a multiple of 16 bytes, LEAD pixels before the halo
//
// The warps after its own transpose and convert those into the halo stage, a run of INPUT_RUN pixels at a time. Lanes
// go down the rows, which is along the slots; and a raw row is an odd number of units, so that banks rarely conflict.
struct TransposingLoader : Boxes {
  static constexpr int ARRIVALS = greater(Config::LOADER_THREADS - 32, 32), PARTS = ROW_UNITS / Config::RAW_UNITS;
  static constexpr int RUNS = LINES * ceil_div(Config::LEAD % Config::INPUT_RUN + LINE_PIXELS, Config::INPUT_RUN),
                       TASKS = ceil_div(RUNS, ARRIVALS);
  static constexpr int CHANNEL_BYTES = Config::RAW_ROWS * Config::RAW_COLUMNS * sizeof(Input);
  // Without a prologue, the TMA has rounded to TF32 already.
  using Raw = RawUnits<Pick<SAME<Operand, TF32> && !Config::HAS_PROLOGUE, TF32, Input>, Config::INPUT_RUN, false>;

  static constexpr int EDGES = mends(X) * 2 * reach(X) * LINES, EDGE_TASKS = greater(ceil_div(EDGES, ARRIVALS), 1);

  int thread;
  int rows[TASKS][Config::PIECES], edge_sources[EDGE_TASKS][Config::PIECES];  // in the raw box, if MENDS
  RawRing raw = raw_ring();

  static DEVICE bool employs(int thread) { return thread == 0 || thread >= 32; }
  DEVICE TransposingLoader(int thread) : thread(thread) {}

  DEVICE void request(const Params& params, int chunk) {
#pragma unroll
    for (int n = 0; n < Config::PIECES * PARTS; n++, raw.advance()) {
      const int i = n / PARTS, channel = chunk * CHUNK_CHANNELS + n % PARTS * Config::RAW_UNITS * UNIT_TERMS;
      raw.wait_until_empty();
      fence_async_proxy();  // the TMA is to overwrite what threads have read
      barrier_arrive_expecting(raw.full(), Config::RAW_UNITS * UNIT_TERMS * CHANNEL_BYTES);
      tensor_load(raw.stage(), params.input_map, corner_at(x[i] - Config::LEAD, y[i], channel, z[i], sample[i], group),
                  raw.full());
    }
  }

  DEVICE u32 run(int task) const { return thread - 32 + task * ARRIVALS; }
  DEVICE bool exists(int task) const { return (task + 1) * ARRIVALS <= RUNS || run(task) < RUNS; }
  DEVICE int down(int task) const { return row_of_line(run(task) % LINES); }
  DEVICE int right(int task) const {
    return int(run(task) / LINES * Config::INPUT_RUN) - Config::LEAD % Config::INPUT_RUN;
  }

  // From the box's first pixel along an axis to the one that is shown `offset` from it. `access.py` sees to it that
  // this is in the box wherever an output reads it.
  static DEVICE int shown(const Problem& p, int axis, int first, int offset) {
    if (!mends(axis)) return offset;
    int at = first + offset;
    unpad(p, axis, at, false);
    return greater(0, lesser(at - first, (axis == Y ? LINES : LINE_PIXELS) - 1));
  }

  // The padding to the left and right is mended a pixel at a time, by the last threads, which have the fewest runs.
  // There are at most reach(X) pixels on each side.
  DEVICE u32 edge(int task) const { return (task + 1) * ARRIVALS - 1 - (thread - 32); }
  DEVICE int edge_right(const Problem& p, int piece, int task) const {
    const int left = of_piece(x, piece), i = edge(task) / LINES / 2;
    return edge(task) / LINES % 2 ? int(p.in_size[X]) - left + i : -1 - i - left;
  }

  DEVICE void seek(const Params& params, const Tile& tile) {
    const Problem& p = params.problem;
    Boxes::seek(params, tile);
#pragma unroll
    for (int i = 0; i < Config::PIECES && MENDS; i++) {
#pragma unroll
      for (int task = 0; task < TASKS; task++) rows[task][i] = shown(p, Y, y[i], down(task));
#pragma unroll
      for (int task = 0; task < EDGE_TASKS; task++) {
        const int right = edge_right(p, i, task), row = shown(p, Y, y[i], edge(task) % LINES);
        const bool is_needed = edge(task) < EDGES && u32(right) < LINE_PIXELS;
        edge_sources[task][i] = is_needed ? row * Config::RAW_COLUMNS + Config::LEAD + shown(p, X, x[i], right) : -1;
      }
    }
  }

  DEVICE void mend_columns(const Params& params, u32 stage, int piece, int first_unit, const InputSteps* steps) const {
    const Problem& p = params.problem;
#pragma unroll
    for (int task = 0; task < EDGE_TASKS; task++) {
      const int source = of_piece(edge_sources[task], piece);
      if (source < 0) continue;
      const int down = edge(task) % LINES, right = edge_right(p, piece, task);
      const u32 slot = swizzle<Config::ROW_BYTES>(slot_of(params.tiling, down, right) * Config::ROW_BYTES);
#pragma unroll
      for (int u = 0; u < Config::RAW_UNITS; u++) {
        float values[UNIT_TERMS];
#pragma unroll
        for (int c = 0; c < UNIT_TERMS; c++) {
          const u32 from = raw.stage() + source * sizeof(Input) + (u * UNIT_TERMS + c) * CHANNEL_BYTES;
          values[c] = steps[u * UNIT_TERMS + c].apply(p, widen<Input>(load_shared<sizeof(Input)>(from)));
        }
        const Unit unit = Config::HAS_PROLOGUE && !shows_a_pixel(p, piece, down, right) ? Unit{} : unit_of(values);
        store_unit(stage + piece * PIECE_BYTES + (slot ^ (first_unit + u) * UNIT_BYTES), unit,
                   Config::HALO_BYTES / Config::PLANES);
      }
    }
  }

  DEVICE void transpose(const Params& params, int chunk, u32 stage, int piece, int first_unit) {
    const Problem& p = params.problem;
    InputSteps steps[Config::RAW_UNITS * UNIT_TERMS];
    load_steps(p, piece, chunk * CHUNK_CHANNELS + first_unit * UNIT_TERMS, steps);
    Raw held[TASKS][Config::RAW_UNITS];
    raw.wait_until_full();
#pragma unroll
    for (int task = 0; task < TASKS; task++) {
      const int row = MENDS ? of_piece(rows[task], piece) : down(task);
      const u32 from =
          raw.stage() + (exists(task) ? row * Config::RAW_COLUMNS + Config::LEAD + right(task) : 0) * sizeof(Input);
#pragma unroll
      for (int c = 0; c < Config::RAW_UNITS * UNIT_TERMS; c++)
        held[task][c / UNIT_TERMS].load[c % UNIT_TERMS] = load_shared<Raw::LOAD_BYTES>(from + c * CHANNEL_BYTES);
    }
#pragma unroll
    for (int n = 0; n < TASKS * Config::INPUT_RUN; n++) {
      const int task = n / Config::INPUT_RUN, e = n % Config::INPUT_RUN;
      const u32 slot =
          swizzle<Config::ROW_BYTES>(slot_of(params.tiling, down(task), right(task) + e) * Config::ROW_BYTES);
#pragma unroll
      for (int u = 0; u < Config::RAW_UNITS; u++) {
        Unit unit = held[task][u].unit(e);
        if constexpr (Config::HAS_PROLOGUE) {
          unit = held[task][u].unit(e, [&](int c, float x) { return steps[u * UNIT_TERMS + c].apply(p, x); });
          if (!shows_a_pixel(p, piece, down(task), right(task) + e)) unit = {};
        }
        const bool is_mended = mends(X) && u32(of_piece(x, piece) + right(task) + e) >= u32(p.in_size[X]);
        if (exists(task) && has_slot(right(task) + e) && !is_mended)
          store_unit(stage + piece * PIECE_BYTES + (slot ^ (first_unit + u) * UNIT_BYTES), unit,
                     Config::HALO_BYTES / Config::PLANES);
      }
    }
    if constexpr (mends(X)) mend_columns(params, stage, piece, first_unit, steps);
    sync_warp();
    if (thread % 32 == 0) barrier_arrive(raw.empty());
    raw.advance();
  }

  DEVICE void load(const Params& params, int chunk, const HaloRing& ring) {
    if (thread == 0) return request(params, chunk);
    ring.wait_until_empty();
#pragma unroll 1
    for (u32 n = 0; n < Config::PIECES * PARTS; n++)
      transpose(params, chunk, ring.stage(), n / PARTS, n % PARTS * Config::RAW_UNITS);
    fence_async_proxy();
    barrier_arrive(ring.full());
  }
};
