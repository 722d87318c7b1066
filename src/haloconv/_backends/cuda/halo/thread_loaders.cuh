// The halo loaders in which threads read global memory themselves. They take any strides, padding and geometry.
#include "halo/tiling.cuh"
#include "halo/ring.cuh"
#include "common/units.cuh"

// A halo is dealt out to threads as tasks. A task is one part of a chunk's channels at a run of PIXEL_RUN
// adjacent pixels. Runs are aligned in memory, so the first one of a line starts LEAD pixels before the halo.
// LANE_RUNS neighbouring lanes take neighbouring runs, for the sake of coalescing; then come the parts.
//
// With a ROW_STEP, a pixel's channels are a whole row of a window. Pixel q starts q * ROW_STEP - ROW_LEAD items into
// the input's row, and its items outside that row are padding.
struct Tasks {
  static constexpr int THREADS = Config::LOADER_THREADS, ARRIVALS = THREADS, PARTS = Config::LOADED_PARTS;
  static constexpr int PIXEL_RUN = Config::INPUT_ALONG_CHANNELS ? 1 : Config::INPUT_RUN,
                       PART_CHANNELS = Config::PIXEL_MAJOR ? 1 : UNIT_TERMS;
  static constexpr int LINE_RUNS = ceil_div(Config::LEAD + LINE_PIXELS, PIXEL_RUN);
  static constexpr int ALL_LINES = Config::PIECES * LINES;
  // With spare slots the lines take turns, LANE_RUNS runs each, so that the tasks which no one needs are the last.
  static constexpr int RUNS =
      ALL_LINES * (HAS_SPARE_SLOTS ? ceil_div(LINE_RUNS, Config::LANE_RUNS) * Config::LANE_RUNS : LINE_RUNS);
  static constexpr int COUNT = ceil_div(ceil_div(RUNS, Config::LANE_RUNS) * Config::LANE_RUNS * PARTS, THREADS);

  struct Task {
    int piece, down, right, channel;
    DEVICE bool exists() const { return piece < Config::PIECES; }
  };

  u32 thread, present;                 // bit i of `present`: task i reads memory, not padding
  int used_pixels;                     // of a line
  Index offsets[COUNT], items[COUNT];  // the latter into the row, with a ROW_STEP
  Index samples[Config::HAS_PROLOGUE && Config::FLAT ? COUNT : Config::PIECES],
      first_channel;  // of each task, or of each box

  static DEVICE bool employs(int) { return true; }
  DEVICE Tasks(int thread) : thread(thread) {}

  // Whether no thread has a task i, nor any later one.
  DEVICE bool is_spare(int i) const {
    const int first_run = i * THREADS / (Config::LANE_RUNS * PARTS * ALL_LINES) * Config::LANE_RUNS;
    const int right = first_run * PIXEL_RUN - Config::LEAD;
    return HAS_SPARE_SLOTS && right >= (Config::PIECE_PIXELS - Config::MOST_SPARE_PIXELS) * Config::STRIDE(X) &&
           right >= used_pixels;
  }

  DEVICE Task task(int i) const {
    const u32 number = thread + i * THREADS, lane = number % Config::LANE_RUNS,
              turn = number / (Config::LANE_RUNS * PARTS);
    u32 run = turn * Config::LANE_RUNS + lane, line = run / LINE_RUNS;
    run %= LINE_RUNS;
    if constexpr (HAS_SPARE_SLOTS) line = turn % ALL_LINES, run = turn / ALL_LINES * Config::LANE_RUNS + lane;
    return {int(line / LINES), row_of_line(line % LINES), int(run * PIXEL_RUN) - Config::LEAD,
            int(number / Config::LANE_RUNS % PARTS * PART_CHANNELS)};
  }

  DEVICE void seek(const Params& params, const Tile& tile) {
    const Problem& p = params.problem;
    const Piece first = tile.piece(params.tiling, 0), last = tile.piece(params.tiling, Config::PIECES - 1);
    present = 0, first_channel = tile.group * Index(p.in_channels.value);
    used_pixels = pixels_read(params.tiling);
    samples[0] = first.sample, samples[sizeof(samples) / sizeof(Index) - 1] = last.sample;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (is_spare(i)) break;
      const Task t = task(i);
      Piece piece = first;  // field by field: a choice between the two would send both to local memory
      if (Config::PIECES > 1 && t.piece)
        piece.sample = last.sample, piece.first = last.first, piece.top = last.top, piece.left = last.left,
        piece.plane = last.plane;
      Pixel pixel;
      const bool is_used = HAS_SPARE_SLOTS ? t.right < used_pixels : t.exists();
      present |= u32(locate_input(params, piece, t.down, t.right, pixel) && is_used) << i;
      offsets[i] = pixel.offset(p.input_strides) + (first_channel + t.channel) * Index(p.input_strides.channel);
      if constexpr (Config::ROW_STEP > 0)
        offsets[i] -= Config::ROW_LEAD, items[i] = Index(pixel.at[X]) * Config::ROW_STEP - Config::ROW_LEAD + t.channel;
      if constexpr (Config::HAS_PROLOGUE && Config::FLAT) samples[i] = pixel.sample;
    }
  }

  // Where task i finds its channel c of a chunk, and whether there is anything.
  DEVICE const Input* source(const Problem& p, int i, int chunk, int c) const {
    if constexpr (Config::ROW_STEP > 0) return p.input + (offsets[i] + chunk * CHUNK_CHANNELS) + c;
    return p.input + (offsets[i] + (chunk * CHUNK_CHANNELS + c) * Index(p.input_strides.channel));
  }
  DEVICE bool wanted(const Params& params, int i, int chunk, int c) const {
    const Problem& p = params.problem;
    if constexpr (Config::ROW_STEP > 0) {  // as one mask for all of a task's loads
      const Index item = items[i] + chunk * CHUNK_CHANNELS;
      auto below = [](Index count) { return (1u << greater<Index>(0, lesser<Index>(count, UNIT_TERMS))) - 1; };
      const int channels = int(p.in_channels.value) - chunk * CHUNK_CHANNELS - task(i).channel;
      const u32 mask = below(lesser<Index>(channels, Index(params.tiling.row_items) - item)) & ~below(-item);
      return (present >> i & 1 ? mask : 0) >> c & 1;
    }
    return (present >> i & 1) &&
           (Config::WHOLE_CHUNKS || chunk * CHUNK_CHANNELS + task(i).channel + c < int(p.in_channels.value));
  }
};

// Copies that pass no register, for input that has the stage's type and order already.
struct AsyncLoader : Tasks {
  using Tasks::Tasks;

  DEVICE void load(const Params& params, int chunk, const HaloRing& ring) const {
    ring.wait_until_empty();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (is_spare(i)) break;
      const Task t = task(i);
      const u32 piece = ring.stage() + t.piece * PIECE_BYTES;
      const u32 to =
          Config::PIXEL_MAJOR
              ? swizzle<SLAB_LINE_BYTES>(piece + pixel_major_byte(t.right, t.channel))
              : swizzle<Config::ROW_BYTES>(piece + slot_of(params.tiling, t.down, t.right) * Config::ROW_BYTES +
                                           t.channel * sizeof(Operand));
      if (t.exists() && has_slot(t.right))
        copy_async<greater<int>(Config::INPUT_RUN * sizeof(Input), 4)>(to, source(params.problem, i, chunk, 0),
                                                                       wanted(params, i, chunk, 0));
    }
    barrier_arrive_after_copies(ring.full());
  }
};

// Any strides and types. From NCHW, a task loads a run of pixels for each channel of a unit, and transposes them in its
// registers. BATCH_TASKS tasks are in flight at a time.
struct RegisterLoader : Tasks {
  using Tasks::Tasks;
  using Raw = RawUnits<Input, Config::INPUT_ALONG_CHANNELS ? lesser(Config::INPUT_RUN, UNIT_TERMS) : Config::INPUT_RUN,
                       Config::INPUT_ALONG_CHANNELS>;

  // Whether all of a thread's tasks have the same sample and channels, so that it loads their operands once.
  static constexpr bool SHARES_STEPS =
      !Config::FLAT && Config::PIECES == 1 && THREADS % (Config::LANE_RUNS * PARTS) == 0;

  DEVICE void load_steps(const Params& params, int i, int chunk, InputSteps (&steps)[UNIT_TERMS]) const {
    const Problem& p = params.problem;
    const Task t = task(i);
#pragma unroll
    for (int c = 0; Config::HAS_PROLOGUE && c < UNIT_TERMS; c++) {
      const Index sample = Config::FLAT ? samples[i] : t.piece ? samples[Config::PIECES - 1] : samples[0];
      const int channel = chunk * CHUNK_CHANNELS + t.channel + c;
      const bool exists = Config::WHOLE_CHUNKS || channel < int(p.in_channels.value);
      steps[c] =
          InputSteps::of(p, sample, first_channel + channel, SHARES_STEPS ? exists : wanted(params, i, chunk, c));
    }
  }

  DEVICE void store(const Params& params, int i, const Raw& raw, const InputSteps* steps, u32 stage) const {
    const Problem& p = params.problem;
    const Task t = task(i);
#pragma unroll
    for (int e = 0; e < PIXEL_RUN; e++) {
      if (!t.exists() || !has_slot(t.right + e)) continue;
      Unit unit =
          Config::HAS_PROLOGUE ? raw.unit(e, [&](int c, float x) { return steps[c].apply(p, x); }) : raw.unit(e);
      if (Config::HAS_PROLOGUE && SHARES_STEPS && !(present >> i & 1)) unit = {};
      const u32 to = stage + t.piece * PIECE_BYTES + slot_of(params.tiling, t.down, t.right + e) * Config::ROW_BYTES +
                     t.channel * sizeof(Operand);
      store_unit(swizzle<Config::ROW_BYTES>(to), unit, Config::HALO_BYTES / Config::PLANES);
    }
  }

  DEVICE void load(const Params& params, int chunk, const HaloRing& ring) {
    const Problem& p = params.problem;
    if constexpr (COUNT >= 8) make_opaque(thread);  // a spill among loads makes each wait for the one before
    InputSteps steps[UNIT_TERMS];
    if constexpr (SHARES_STEPS) load_steps(params, 0, chunk, steps);
#pragma unroll
    for (int first = 0; first < COUNT; first += Config::BATCH_TASKS) {
      Raw raw[Config::BATCH_TASKS];
#pragma unroll
      for (int i = first; i < lesser(first + Config::BATCH_TASKS, COUNT); i++) {
        if (is_spare(i)) break;
#pragma unroll
        for (int l = 0; l < Raw::LOADS; l++) {
          const int c = l * Raw::TERMS_PER_LOAD;
          raw[i - first].load[l] = load_global<Raw::LOAD_BYTES>(source(p, i, chunk, c), wanted(params, i, chunk, c));
        }
      }
      if (first == 0) ring.wait_until_empty();
#pragma unroll
      for (int i = first; i < lesser(first + Config::BATCH_TASKS, COUNT); i++) {
        if (is_spare(i)) break;
        if constexpr (!SHARES_STEPS) load_steps(params, i, chunk, steps);
        store(params, i, raw[i - first], steps, ring.stage());
      }
    }
    if constexpr (Config::WGMMA) fence_async_proxy();
    barrier_arrive(ring.full());
  }
};
