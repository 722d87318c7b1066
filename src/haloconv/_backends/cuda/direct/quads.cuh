// The sliding window's products on the tensor cores, for groups of 4 or 8 channels in 16 bits.
//
// Each lane loads four channels, so a quad has 16, which are the depth of an `mma`. Its rows are two pixels of each
// quad's window. Every group has its own product, in which the other groups' lanes give zeros for both factors: zeros
// in the filter alone would let a NaN spread from one group to the next.
//
// A product leaves two columns in each lane. Those of a lane's own group are its first two filters. Those of its
// partner's group are the partner's last two, which it hands over at the end.

struct Products {
  static constexpr int GROUPS = 16 / Config::QUAD_GROUP_CHANNELS;  // of a quad
  float sums[Config::ROWS][Config::COLUMNS / 2][GROUPS][4] = {};
  Outputs outputs;

  static DEVICE u32 group_of(u32 lane) { return lane % 4 * GROUPS / 4; }
  static DEVICE u32 partner_of(u32 lane) { return lane ^ 4 / GROUPS; }

  template <class Meanwhile>
  DEVICE void add(const Problem& p, const Window& window, Index channel, int, Meanwhile meanwhile) {
    const u32 lane = thread_index() % 32, holder = lane / 8;  // of the column whose filter this lane gives
    const u32 filter = (group_of(holder) == group_of(lane) ? 4 * holder : 4 * partner_of(holder) + 2) + lane / 4 % 2;
    const u32 first = filter_place(4 * lane % Config::QUAD_GROUP_CHANNELS, window.taps.first_tap, filter);
    Bits<8> weights[Config::INNER_TAPS(Y)][Config::INNER_TAPS(X)];
    window.sweep(p, channel, meanwhile, [&](int row, int r, const Window::Row& runs) {
#pragma unroll
      for (int s = 0; s < Config::INNER_TAPS(X); s++) {
        if (!window.taps.has_column(s)) continue;
        if (row == 0) {
          float four[4];
#pragma unroll
          for (int c = 0; c < 4; c++)
            four[c] = widen<float>(load_shared<4>(shared_base() + first + filter_place(c, r * Config::TAPS(X) + s, 0)));
          weights[r][s] = narrow<Input>(four);
        }
#pragma unroll
        for (int n = 0; n < Config::COLUMNS / 2 * GROUPS; n++) {
          const int pair = n / GROUPS, group = n % GROUPS, x = 2 * pair * Config::STRIDE(X) + s * Config::DILATION(X);
          auto own = [&](u32 word) { return group_of(lane) == group ? word : 0; };
          const u32 *left = runs[x].word, *right = runs[x + Config::STRIDE(X)].word;
          mma<Input>(sums[row][pair][group], {own(left[0]), own(right[0]), own(left[1]), own(right[1])},
                     own(weights[r][s].word[0]), own(weights[r][s].word[1]));
        }
      }
    });
  }

  DEVICE const Outputs& finish() {
    const u32 lane = thread_index() % 32;
#pragma unroll
    for (int n = 0; n < Config::ROWS * Config::COLUMNS * 2; n++) {
      const int k = n % 2, column = n / 2 % Config::COLUMNS, row = n / 2 / Config::COLUMNS;
      auto of_group = [&](u32 wanted) {
        float sum = 0;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
          sum = group == wanted ? sums[row][column / 2][group][column % 2 * 2 + k] : sum;
        return sum;
      };
      outputs[row][k][column] = of_group(group_of(lane));
      outputs[row][2 + k][column] = as_float(shuffle(as_bits(of_group(group_of(partner_of(lane)))), partner_of(lane)));
    }
    return outputs;
  }
};
