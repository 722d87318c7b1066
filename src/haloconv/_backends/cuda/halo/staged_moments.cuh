// Gathers the moments of a consumer's outputs from channels-last staging, where they are rounded as the next layer will
// see them. A warp takes 16 channels: lanes are 8 pairs of channels by 4 positions, two apart to spread over the banks.
#include "norm/moments.cuh"
#include "halo/staging.cuh"

struct StagedMoments {
  static constexpr int CHANNELS = 16 * WARPS_PER_CONSUMER;  // of a pass, that one of these covers
  static constexpr int PAIR_BYTES = 2 * sizeof(Input);
  Bits<PAIR_BYTES> origins;
  Deviations pair[2];

  static DEVICE int rows(const Problem& p, const Piece& piece) {
    return lesser(int(p.out_size[Y].value) - piece.top, Config::PIECE_ROWS);
  }
  static DEVICE int columns(const Problem& p, const Piece& piece) {
    return lesser(int(p.out_size[X].value) - piece.left, Config::PIECE_PIXELS / Config::PIECE_ROWS);
  }
  // Of the consumer's positions, those in the image. There may be none.
  static DEVICE int count(const Problem& p, const Piece& piece, const Consumer& consumer) {
    const int own = columns(p, piece) - consumer.position() / Config::PIECE_ROWS;
    return rows(p, piece) * greater(0, lesser(own, Config::CONSUMER_PIXELS / Config::PIECE_ROWS));
  }

  // `first` is the warp's first channel in the pass. A position outside the image counts as the origin, and adds
  // nothing.
  template <bool IS_WHOLE>
  DEVICE void add_octets(const Problem& p, const Pass& pass, int first, int lane) {
    constexpr int OCTETS = Config::PASS_PIXELS / 8, BATCH = OCTETS % 8 ? OCTETS % 4 ? 2 : 4 : 8;
    const u32 own = lane / 8 * 2, rows = this->rows(p, pass.piece), columns = this->columns(p, pass.piece);
    const u32 starts[2] = {pass.staged(first + lane % 8 * 2, own), pass.staged(first + lane % 8 * 2, own + 1)};
#pragma unroll 1
    for (int octet = 0; octet < OCTETS; octet += BATCH) {
      Bits<PAIR_BYTES> held[2 * BATCH];
#pragma unroll
      for (int i = 0; i < 2 * BATCH; i++) {  // the swizzle repeats after 8 lines
        const u32 line = 8 * (octet + i / 2), position = pass.position + line + own + i % 2;
        const bool exists = position % Config::PIECE_ROWS < rows && position / Config::PIECE_ROWS < columns;
        held[i] = IS_WHOLE || exists ? load_shared<PAIR_BYTES>(starts[i % 2] + line * Config::LINE_BYTES) : origins;
      }
#pragma unroll
      for (int i = 0; i < 4 * BATCH; i++) pair[i % 2].add(widen<Input>(held[i / 2], i % 2));
    }
  }

  DEVICE void add(const Problem& p, const Pass& pass, const Consumer& consumer, int first) {
    const int lane = consumer.thread % 32;
    if (pass.position == consumer.position()) {
      origins = load_shared<PAIR_BYTES>(pass.staged(first + lane % 8 * 2, 0));
      pair[0] = {widen<Input>(origins, 0)}, pair[1] = {widen<Input>(origins, 1)};
    }
    if (count(p, pass.piece, consumer) == Config::CONSUMER_PIXELS)
      add_octets<true>(p, pass, first, lane);
    else
      add_octets<false>(p, pass, first, lane);
  }

  DEVICE void store(const Params& params, const Tile& tile, const Pass& pass, const Consumer& consumer, int first) {
    const Problem& p = params.problem;
    const i64 share = i64(tile.first_piece + consumer.piece()) * (Config::PIECE_PIXELS / Config::CONSUMER_PIXELS) +
                      consumer.position() / Config::CONSUMER_PIXELS;
    const i64 part = share * (Config::SUBPIXEL ? 4 : 1) + Config::SUBPIXEL * tile.filter_group;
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
        pair[i].store(p.moments, part * p.out_channels + channel, count(p, pass.piece, consumer));
    }
  }
};
