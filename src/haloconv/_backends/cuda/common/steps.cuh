// The pointwise steps of the prologue and the epilogue. `steps.py` writes their code.
#include "common/problem.cuh"

// The operands that some steps read at one sample and channel. They are zeros, with no access, unless `wanted`.
template <class Steps>
struct ChannelOperands {
  float values[Steps::OPERANDS + 1];

  DEVICE void load(const Problem& p, Index sample, Index channel, bool wanted) {
#pragma unroll
    for (int i = 0; i < Steps::OPERANDS; i++) {
      const int n = Steps::FIRST_OPERAND + i;
      const Index stride = p.operand_strides[n][1];
      const Index offset = SAME<Steps, Epilogue> ? filter_offset(p, OF_OPERANDS + i, stride, channel)
                                                 : sample * Index(p.operand_strides[n][0]) + channel * stride;
      values[i] = load_operand(Config::OPERAND_TYPE(n), p.operands[n], offset, wanted);
    }
  }
};

// What happens to the inputs of one sample and channel on their way in. Where there are none, the result is zero.
struct InputSteps : ChannelOperands<Prologue> {
  bool exists;

  static DEVICE InputSteps of(const Problem& p, Index sample, Index channel, bool exists) {
    InputSteps steps;
    steps.load(p, sample, channel, exists), steps.exists = exists;
    return steps;
  }

  // Padding is loaded as zeros, and so are its operands. Most steps make a zero of those by themselves.
  DEVICE float apply(const Problem& p, float x) const {
    return Prologue::KEEPS_ZERO || exists ? Prologue::apply(x, 0, values, p.numbers) : 0;
  }
};

// What happens to an output channel's accumulators.
struct OutputSteps : ChannelOperands<Epilogue> {
  static DEVICE OutputSteps of(const Problem& p, Index group, Index channel) {
    OutputSteps steps;
    steps.load(p, 0, group * Index(p.out_channels) + channel, channel < Index(p.out_channels));
    return steps;
  }

  DEVICE float apply(const Problem& p, float x, float residual) const {
    return Epilogue::apply(x, residual, values, p.numbers);
  }
};

// A run of inputs that are adjacent channels, or adjacent pixels of one channel, with the prologue applied.
template <int RUN, bool ALONG_CHANNELS>
DEVICE Bits<RUN * sizeof(Input)> load_input(const Problem& p, Index offset, Index sample, Index channel, bool wanted) {
  const auto run = load_global<RUN * sizeof(Input)>(p.input + offset, wanted);
  if constexpr (!Config::HAS_PROLOGUE) return run;
  float values[RUN];
  InputSteps steps;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    if (ALONG_CHANNELS || i == 0) steps = InputSteps::of(p, sample, channel + i, wanted);
    values[i] = steps.apply(p, widen<Input>(run, i));
  }
  return narrow<Input>(values);
}
