// Gathers the moments of a box's outputs from channels-last staging, where they are rounded as the next layer will see
// them. A warp takes 16 channels: lanes are 8 pairs of channels by 4 positions, two apart to spread over the banks.
#include "norm/moments.cuh"
#include "halo/staging.cuh"

struct StagedMoments {
  static constexpr int CHANNELS = 16 * WARPS_PER_CONSUMER;  // of a pass, that one of these covers
  Deviations pair[2];

  static DEVICE int rows(const Problem& p, const Piece& piece) {
    return lesser(int(p.out_size[Y].value) - piece.top, Config::PIECE_ROWS);
  }
  static DEVICE int columns(const Problem& p, const Piece& piece) {
    return lesser(int(p.out_size[X].value) - piece.left, Config::PIECE_PIXELS / Config::PIECE_ROWS);
  }

  // `first` is the warp's first channel in the pass.
  DEVICE void add(const Problem& p, const Pass& pass, int first, int lane) {
    auto load = [&](u32 at) { return load_shared<2 * sizeof(Input)>(pass.staged(first + lane % 8 * 2, at)); };
    if (pass.position == 0) {
      const auto origins = load(0);
      pair[0] = {widen<Input>(origins, 0)}, pair[1] = {widen<Input>(origins, 1)};
    }
    const u32 rows = this->rows(p, pass.piece), columns = this->columns(p, pass.piece);
#pragma unroll 8
    for (u32 i = 0; i < Config::PASS_PIXELS / 4; i++) {
      const u32 position = i / 2 * 8 + lane / 8 * 2 + i % 2;
      const auto values = load(position);
      if (position % Config::PIECE_ROWS < rows && (pass.position + position) / Config::PIECE_ROWS < columns)
        pair[0].add(widen<Input>(values, 0)), pair[1].add(widen<Input>(values, 1));
    }
  }

  DEVICE void store(const Params& params, const Tile& tile, const Pass& pass, const Consumer& consumer, int first) {
    const Problem& p = params.problem;
    const i64 part =
        i64(tile.first_piece + consumer.piece()) * (Config::SUBPIXEL ? 4 : 1) + Config::SUBPIXEL * tile.filter_group;
    const int lane = consumer.thread % 32;
#pragma unroll
    for (int i = 0; i < 2; i++) {
#pragma unroll
      for (int apart = 8; apart < 32; apart *= 2) {
        pair[i].sum += as_float(shuffle(as_bits(pair[i].sum), lane ^ apart));
        pair[i].squares += as_float(shuffle(as_bits(pair[i].squares), lane ^ apart));
      }
      const Index channel = pass.channel + first + lane % 8 * 2 + i;
      if (lane < 8 && channel < Index(p.out_channels) && pass.piece.sample < Index(p.batch))
        pair[i].store(p.moments, part * p.out_channels + channel, rows(p, pass.piece) * columns(p, pass.piece));
    }
  }
};
