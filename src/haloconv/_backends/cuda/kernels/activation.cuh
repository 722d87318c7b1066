// What happens to a finished sum, in every kernel.
#include "geometry.cuh"

enum Activation { IDENTITY, RELU, RELU6, SILU, GELU, GELU_TANH, LEAKY_RELU };

DEVICE float times_sigmoid(float x, float of) { return fast_divide(x, 1 + fast_exp(-of)); }

// Comparisons, unlike fmaxf, let a NaN through.
DEVICE float activate(const Problem& p, float x) {
  if constexpr (ACTIVATION == RELU)
    return x < 0 ? 0 : x;
  else if constexpr (ACTIVATION == RELU6)
    return x < 0 ? 0 : x > 6 ? 6 : x;
  else if constexpr (ACTIVATION == SILU)
    return times_sigmoid(x, x);
  else if constexpr (ACTIVATION == GELU)
    return 0.5f * x * (1 + erff(x * 0.70710678f));
  else if constexpr (ACTIVATION == GELU_TANH)
    return times_sigmoid(x, x * fmaf(x * x, 0.07135482f, 1.59576912f));
  else if constexpr (ACTIVATION == LEAKY_RELU)
    return x < 0 ? x * as_float(p.slope_bits) : x;
  else
    return x;
}

// Adding minus zero changes nothing, so without a bias the compiler drops the addition.
DEVICE float load_bias(const Problem& p, Index group, Index channel) {
  if constexpr (!HAS_BIAS) return -0.0f;
  const Index channels = p.out_channels;
  return load_float(p.bias + (group * channels + channel) * Index(p.bias_stride), channel < channels);
}
