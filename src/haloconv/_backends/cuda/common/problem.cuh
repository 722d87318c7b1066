// The problem as every kernel gets it, for RANK spatial axes. `params.py` writes the same fields in the same order.
// Compile-time: RANK; TAPS, STRIDE, DILATION, PADDING and UPSAMPLE of each axis; the element types; and Index, which is
// 64-bit only where an offset or a count needs it.
#include "common/numbers.cuh"
#ifdef FILTER_GRADIENT
#include "gradient/geometry.cuh"
#endif

using Input = Config::Input;
using Weight = Config::Weight;
using Prologue = Config::Prologue;
using Epilogue = Config::Epilogue;

enum Padding { NO_PADDING, ZEROS, REFLECT, REPLICATE, CIRCULAR };

constexpr int count_taps(int axis = 0) { return axis == Config::RANK ? 1 : Config::TAPS(axis) * count_taps(axis + 1); }
constexpr int ALL_TAPS = count_taps(), OPERANDS = Prologue::OPERANDS + Epilogue::OPERANDS;

enum Folds { OF_WEIGHT, OF_OUTPUT, OF_RESIDUAL, OF_OPERANDS };

// In elements. For the filter, `outer` runs over output channels; for the others, over the batch.
struct Strides {
  i64 outer, channel, axis[Config::RANK];
};

struct Problem {
  const Input* input;
  const Weight* weight;
  const Input* residual;
  Input* output;
  char* workspace;
  float* moments;
  const void* operands[OPERANDS + 1];  // of the prologue and then of the epilogue, but for the residual

  Divisor in_channels;  // of one group, as are out_channels and terms
  i64 out_channels, terms, groups, batch, pixels;
  i64 in_size[Config::RANK], pad_before[Config::RANK];
  Divisor out_size[Config::RANK], out_plane;
  Strides input_strides, weight_strides, residual_strides, output_strides;
  i64 operand_strides[OPERANDS + 1][2], numbers[Config::NUMBERS + 1];
  i64 folds[OF_OPERANDS + Epilogue::OPERANDS][Config::DIGITS];  // the strides of a filter's later digits, and its group
#ifdef FILTER_GRADIENT
  GradientGeometry gradient;
#endif
};

// Turns a coordinate of the upsampled and padded image into that of the pixel in memory. False where it shows a zero,
// which is also so past the end if the caller's tile `may_overhang`.
DEVICE bool unpad(const Problem& p, int axis, int& at, bool may_overhang) {
  const int size = p.in_size[axis];
  if (Config::PADDING(axis) == REFLECT) at = at < 0 ? -at : at >= size ? size - 2 - (at - size) : at;
  if (Config::PADDING(axis) == REPLICATE) at = greater(0, lesser(at, size - 1));
  if (Config::PADDING(axis) == CIRCULAR) at = at < 0 ? at + size : at >= size ? at - size : at;
  const bool inside = (Config::PADDING(axis) == NO_PADDING && !may_overhang) || u32(at) < u32(size);
  at = u32(at) / Config::UPSAMPLE(axis);
  return inside;
}

using Unsigned = Pick<sizeof(Index) == 4, u32, u64>;

// Where a filter's elements start in an array, as `_core/folding.py` has it. `filter` counts those of all groups.
DEVICE Index filter_offset(const Problem& p, int array, Index stride, Unsigned filter) {
  Index sum = 0;
#pragma unroll
  for (int i = 0; (array == OF_WEIGHT ? Config::FOLDED_WEIGHT : Config::FOLDED_OUTPUT) && i < Config::DIGITS; i++)
    sum += Index(filter % Config::DIGIT_COUNT(i)) * stride, filter /= Config::DIGIT_COUNT(i),
        stride = p.folds[array][i];
  return sum + Index(filter) * stride;
}
DEVICE Index weight_offset(const Problem& p, Index filter) {
  return filter_offset(p, OF_WEIGHT, p.weight_strides.outer, filter);
}

struct Pixel {
  Index sample;
  int at[Config::RANK];

  DEVICE Index offset(const Strides& strides) const {
    Index sum = sample * Index(strides.outer);
#pragma unroll
    for (int i = 0; i < Config::RANK; i++) sum += at[i] * Index(strides.axis[i]);
    return sum;
  }
};

// Whether a filter's phases are among those that a pixel lacks.
DEVICE bool is_skipped(const Problem& p, Unsigned filter, const Pixel& pixel) {
  bool skipped = false;
#pragma unroll
  for (int i = 0; i < Config::DIGITS; filter /= Config::DIGIT_COUNT(i++)) {
    const int phase = filter % Config::DIGIT_COUNT(i), at = pixel.at[Config::DIGIT_AXIS(i)];
    skipped |= Config::SKIPS_FIRST(i) > 0 && at == 0 && phase < Config::SKIPS_FIRST(i);
    skipped |= Config::SKIPS_LAST(i) > 0 && at == int(p.out_size[Config::DIGIT_AXIS(i)].value) - 1 &&
               phase >= Config::DIGIT_COUNT(i) - Config::SKIPS_LAST(i);
  }
  return skipped;
}

// Bit i says that a filter's phase lacks the first tap along axis i.
DEVICE u32 short_axes_of(Unsigned filter) {
  u32 axes = 0;
#pragma unroll
  for (int i = 0; Config::RAGGED && i < Config::DIGITS; filter /= Config::DIGIT_COUNT(i++))
    axes |= u32(int(filter % Config::DIGIT_COUNT(i)) >= Config::DIGIT_COUNT(i) - Config::SHORT_PHASES(i))
            << Config::DIGIT_AXIS(i);
  return axes;
}

// Output pixels are numbered through the whole batch, with the last axis fastest.
DEVICE Pixel output_pixel(const Problem& p, Index number) {
  Pixel pixel;
#pragma unroll
  for (int i = Config::RANK - 1; i >= 0; i--) pixel.at[i] = p.out_size[i].peel(number);
  pixel.sample = number;
  return pixel;
}
