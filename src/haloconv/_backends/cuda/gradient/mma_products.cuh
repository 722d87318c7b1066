// A warpgroup's share of a filter's gradient with mma.sync: on other GPUs than Hopper, and for TF32 on all.
// Each warp has 32 of the 64 filters, and 32 of each slab's 64 columns. Floats are rounded here, not by the loaders.

constexpr bool IS_TF32 = sizeof(Input) == 4;
using Factor = Pick<IS_TF32, TF32, Input>;
constexpr int HALF_STEP = 16 / sizeof(Input);  // positions

// Reads 32 channels of a stage, at half of the positions of one product. Word e is for the e-th eight of them.
template <class Stage, int OCTET_SLOTS>
struct Fragments {
  // ldmatrix cannot transpose floats, so a lane loads four adjacent channels. Two lanes g and four positions t make a
  // quarter of the warp; the swizzle spreads the positions over four units, and the two lanes differ in the other bit.
  static constexpr bool BY_LANE = IS_TF32 && !Stage::PIXEL_MAJOR;
  static DEVICE int channel(int e, int g) { return BY_LANE ? g % 2 * 16 + g / 2 * 4 + e : 8 * e + g; }

  // Of the warp's half of 64 channels, and the lane's row within it.
  static DEVICE u32 offset(int half, int lane) {
    const int first = IS_TF32 ? 0 : 32 * half;
    const int row = Stage::PIXEL_MAJOR ? (first + lane) * 128
                    : BY_LANE          ? lane % 4 * 128 + 4 * channel(0, lane / 4)
                                       : lane % 8 * 128 + 2 * first + lane / 8 * 16;
    return IS_TF32 * half * Stage::HALO_BYTES + row;
  }

  static DEVICE Bits<16> load(u32 stage, u32 position) {
    const u32 at =
        input::swizzle<128>(stage + (Stage::PIXEL_MAJOR ? position / Stage::SLAB_PIXELS * 128 * input::CHUNK_CHANNELS +
                                                              position % Stage::SLAB_PIXELS * u32(sizeof(Input))
                                                        : (position / 8 * OCTET_SLOTS + position % 8) * 128));
    Bits<16> words = BY_LANE ? load_shared<16>(at) : load_matrices<4, !Stage::PIXEL_MAJOR>(at);
    if constexpr (IS_TF32) {
#pragma unroll
      for (int e = 0; e < 4; e++) words.word[e] = round_to_tf32(as_float(words.word[e]));
    }
    return words;
  }
};

struct Products {
  using Rows = Fragments<gradient::Config, gradient::OCTET_SLOTS>;
  using Columns = Fragments<input::Config, input::OCTET_SLOTS>;
  int thread;
  float acc[Config::SLABS][2][4][4] = {};  // [slab][16 rows][8 columns][row g or g + 8][column 2 t or 2 t + 1]

  DEVICE Products(int thread) : thread(thread) {}

  // One piece. When it returns, the whole warp has read the stages.
  DEVICE void add(u32 gradients, u32 inputs, const u32 (&slabs)[Config::SLABS], bool) {
    gradients += Rows::offset(thread / 64, thread % 32), inputs += Columns::offset(thread / 32 % 2, thread % 32);
#pragma unroll 2
    for (u32 step = 0; step < input::Config::PIECE_PIXELS / (2 * HALF_STEP); step++) {
      const u32 first = step * 2 * HALF_STEP;
      const Bits<16> a[2] = {Rows::load(gradients, first), Rows::load(gradients, first + HALF_STEP)};
#pragma unroll
      for (int slab = 0; slab < Config::SLABS; slab++) {
        const u32 stage = inputs + slabs[slab];
        const Bits<16> b[2] = {Columns::load(stage, first), Columns::load(stage, first + HALF_STEP)};
#pragma unroll
        for (int n = 0; n < 8; n++) {
          const int i = n % 2, e = n / 2;
          mma<Factor>(acc[slab][i][e], {a[0].word[2 * i], a[0].word[2 * i + 1], a[1].word[2 * i], a[1].word[2 * i + 1]},
                      b[0].word[e], b[1].word[e]);
        }
      }
    }
    if constexpr (input::Config::LOADER == input::TMA || gradient::Config::LOADER == gradient::TMA) fence_async_proxy();
    sync_warp();
  }

  // Calls `visit(slab, row, column, sums)` for the thread's runs of adjacent columns.
  template <class Visit>
  DEVICE void for_each_run(Visit visit) const {
    constexpr int RUN = Columns::BY_LANE ? 4 : 2;
#pragma unroll
    for (int n = 0; n < 32 * Config::SLABS; n += RUN) {
      const int slab = n / 32, eight = n / 8 % 4, run = n % 8 / RUN;
      float sums[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++)
        sums[i] = acc[slab][eight / 2][Columns::BY_LANE ? i : run][eight % 2 * 2 + (Columns::BY_LANE ? run : i)];
      const int column = Columns::channel(Columns::BY_LANE ? 0 : run, thread % 4 * 2 + (Columns::BY_LANE ? run : 0));
      visit(slab, thread / 64 * 32 + Rows::channel(eight, thread % 32 / 4), thread / 32 % 2 * 32 + column, sums);
    }
  }
};
