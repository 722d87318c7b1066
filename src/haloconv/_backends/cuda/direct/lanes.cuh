// The sliding window's products on the FMA units, where each lane works for itself.

struct Products {
  Outputs sums = {};

  // For the input channels of a group from `input` on, which are those of the image from `channel` on.
  template <class Meanwhile>
  DEVICE void add(const Problem& p, const Window& window, Index channel, int input, Meanwhile meanwhile) {
    constexpr int RUN = Config::CHANNELS % 4 == 0 ? 4 : Config::CHANNELS % 2 == 0 ? 2 : 1;
    const u32 first = shared_base() + filter_place(input, window.taps.first_tap, Threads::channel() * Config::CHANNELS);
    Bits<4 * RUN> weights[Config::INNER_TAPS(Y)][Config::INNER_TAPS(X)][FILTER_CHANNELS][Config::CHANNELS / RUN];
    window.slide(p, channel, meanwhile, [&](int row, int k, int column, int r, int s, int c, float pixel) {
      auto& weight = weights[r][s][c][k / RUN];
      if (row == 0 && column == 0 && k % RUN == 0)
        weight = load_shared<4 * RUN>(first + filter_place(c, r * Config::TAPS(X) + s, k));
      sums[row][k][column] = fmaf(widen<float>(weight, k % RUN), pixel, sums[row][k][column]);
    });
  }

  DEVICE const Outputs& finish() const { return sums; }
};
