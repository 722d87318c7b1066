// A warpgroup's share of a filter's gradient with mma.sync: on other GPUs than Hopper, and for TF32 on all.
// Each warp has 32 of the 64 filters, and 32 of each slab's 64 columns. Floats are rounded here, not by the loaders.

constexpr bool IS_TF32 = sizeof(Input) == 4;
using Factor = Pick<IS_TF32, TF32, Input>;
constexpr int HALF_STEP = 16 / sizeof(Input);  // positions

// 32 channels of a stage at the positions of one product, in the order of the registers of `mma`: any other costs a
// move for each word. `sixteens[i]` has two eights of channels at two halves of the positions. For rows the eights come
// first, and for columns the halves.
template <class Stage, int OCTET_SLOTS, bool ARE_ROWS>
struct Fragments {
  // ldmatrix cannot transpose floats, so a lane loads adjacent channels: two for rows, and four for columns. The lanes
  // that load together have four positions t, which the swizzle spreads over four units, and two units 64 bytes apart.
  static constexpr bool BY_LANE = IS_TF32 && !Stage::PIXEL_MAJOR;
  static DEVICE int channel(int eight, int g) {
    if constexpr (!BY_LANE) return 8 * eight + g;
    return ARE_ROWS ? g / 2 % 2 * 16 + eight / 2 * 8 + g / 4 * 4 + g % 2 * 2 + eight % 2
                    : g % 2 * 16 + g / 2 * 4 + eight;
  }

  static DEVICE u32 position_offset(u32 position) {
    return Stage::PIXEL_MAJOR ? position / Stage::SLAB_PIXELS * 128 * input::CHUNK_CHANNELS +
                                    position % Stage::SLAB_PIXELS * u32(sizeof(Input))
                              : (position / 8 * OCTET_SLOTS + position % 8) * 128;
  }

  // Of the warp's half of 64 channels, and the lane's row within it.
  static DEVICE u32 offset(int warp, int lane) {
    const int eight = ARE_ROWS ? lane / 8 % 2 : lane / 16, half = ARE_ROWS ? lane / 16 : lane / 8 % 2;
    const int first = (IS_TF32 ? 0 : 32 * warp) + 8 * eight;
    const u32 matrix = position_offset(half * HALF_STEP) + first * (Stage::PIXEL_MAJOR ? 128 : 2);
    const u32 row = BY_LANE ? lane % 4 * 128 + 4 * channel(0, lane / 4) : matrix + lane % 8 * 128;
    return IS_TF32 * warp * Stage::HALO_BYTES + row;
  }

  Bits<16> sixteens[2];

  DEVICE Fragments(u32 stage, u32 first) {
    stage += position_offset(first);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 at = input::swizzle<128>(stage + BY_LANE * i * HALF_STEP * 128);  // by lanes, of the i-th half
      if constexpr (!BY_LANE) {
        sixteens[i] = load_matrices<4, !Stage::PIXEL_MAJOR>(Stage::PIXEL_MAJOR ? at + i * 16 * 128 : at ^ i * 32);
      } else if constexpr (ARE_ROWS) {
        const Bits<8> pairs[2] = {load_shared<8>(at), load_shared<8>(at ^ 32)};
#pragma unroll
        for (int e = 0; e < 4; e++) sixteens[e / 2].word[2 * i + e % 2] = pairs[e / 2].word[e % 2];
      } else {
        const Bits<16> four = load_shared<16>(at);
#pragma unroll
        for (int e = 0; e < 4; e++) sixteens[e / 2].word[e % 2 * 2 + i] = four.word[e];
      }
    }
    if constexpr (IS_TF32) {
#pragma unroll
      for (int n = 0; n < 8; n++) sixteens[n / 4].word[n % 4] = round_to_tf32(as_float(sixteens[n / 4].word[n % 4]));
    }
  }
};

struct Products {
  using Rows = Fragments<gradient::Config, gradient::OCTET_SLOTS, true>;
  using Columns = Fragments<input::Config, input::OCTET_SLOTS, false>;
  int thread;
  float acc[Config::SLABS][2][4][4] = {};  // [slab][16 rows][8 columns][row g or g + 8][column 2 t or 2 t + 1]

  DEVICE Products(int thread) : thread(thread) {}

  // The first `count` positions of a piece. When it returns, the whole warp has read the stages.
  DEVICE void add(u32 gradients, u32 inputs, const u32 (&slabs)[Config::SLABS], int count, bool) {
    gradients += Rows::offset(thread / 64, thread % 32), inputs += Columns::offset(thread / 32 % 2, thread % 32);
#pragma unroll 2
    for (u32 first = 0; first < count; first += 2 * HALF_STEP) {
      const Rows a(gradients, first);
#pragma unroll
      for (int slab = 0; slab < Config::SLABS; slab++) {
        const Columns b(inputs + slabs[slab], first);
#pragma unroll
        for (int n = 0; n < 8; n++) {
          const int i = n % 2, e = n / 2;
          const u32* halves = b.sixteens[e / 2].word + e % 2 * 2;
          mma<Factor>(acc[slab][i][e], a.sixteens[i], halves[0], halves[1]);
        }
      }
    }
    if constexpr (input::Config::LOADER == input::TMA || gradient::Config::LOADER == gradient::TMA) fence_async_proxy();
    sync_warp();
  }

  // Calls `visit(slab, row, column, sums)` for the thread's runs of four adjacent columns.
  template <class Visit>
  DEVICE void for_each_run(Visit visit) const {
#pragma unroll
    for (int n = 0; n < 32 * Config::SLABS; n += 4) {
      const int slab = n / 32, eight = n / 8 % 4, run = n / 4 % 2;
      float sums[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        sums[i] = acc[slab][eight / 2][Columns::BY_LANE ? i : 2 * run + i / 2]
                     [eight % 2 * 2 + (Columns::BY_LANE ? run : i % 2)];
      const int column = Columns::BY_LANE ? Columns::channel(0, thread % 4 * 2 + run) : 16 * run + trade_pairs(sums);
      visit(slab, thread / 64 * 32 + Rows::channel(eight, thread % 32 / 4), thread / 32 % 2 * 32 + column, sums);
    }
  }
};
