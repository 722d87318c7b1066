// The moments of one channel over a part of an image, as kernels hand them to `norm/join_moments.cu`:
// [sample][part][channel] of {count, mean, squared deviations from that mean, 0}.
#include "common/numbers.cuh"

// Sums of deviations from one of the values. Unlike sums of the values, they do not cancel where the mean dwarfs the
// spread.
struct Deviations {
  float origin = 0, sum = 0, squares = 0;

  DEVICE void add(float value) {
    const float deviation = value - origin;
    sum += deviation, squares = fmaf(deviation, deviation, squares);
  }

  DEVICE void store(float* moments, i64 index, float count) const {
    const float shift = sum * fast_reciprocal(count), spread = fmaf(-sum, shift, squares);
    const float fields[4] = {count, origin + shift, spread < 0 ? 0 : spread, 0};
    store_global<16>(moments + 4 * index, narrow<float>(fields));
  }
};
