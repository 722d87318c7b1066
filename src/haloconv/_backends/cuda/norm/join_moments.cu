// GroupNorm's statistics, as a scale and shift for the next convolution's prologue. Every sum has a fixed order.
// Joins the moments of one sample's group in each block, and writes scale and shift as [sample][channel].
// Unless IS_AFFINE, it writes the mean and the variance themselves.
#include "norm/moments.cuh"

struct alignas(64) Params {
  const Config::Weight* weight;
  const Config::Bias* bias;
  float *scale, *shift;
  const float* moments;
  i64 channels, parts, pixels, weight_stride, bias_stride, epsilon_bits;
  Divisor groups, group_channels;
};

constexpr int BATCH = 8;  // of loads in flight

DEVICE float block_sum(float value) {
#pragma unroll
  for (int round = 0; round < 2; round++) {
#pragma unroll
    for (int apart = 16; apart; apart /= 2) value += as_float(shuffle(as_bits(value), thread_index() % 32 ^ apart));
    if (round == 1) break;
    sync_block();
    if (thread_index() % 32 == 0) store_shared<4>(shared_base() + thread_index() / 8, {as_bits(value)});
    sync_block();
    value = thread_index() % 32 < Config::THREADS / 32
                ? widen<float>(load_shared<4>(shared_base() + thread_index() % 32 * 4))
                : 0;
  }
  return value;
}

KERNEL(Config::THREADS, 1) haloconv_join_moments(const GRID_CONSTANT Params p) {
  Index sample = block_index();
  const Index first_channel = p.groups.peel(sample) * p.group_channels.value;
  const float* moments = p.moments + 4 * (sample * p.parts * p.channels + first_channel);
  admit_successor();
  wait_for_predecessor();
  // Each thread joins its share of the parts, as distances from one origin, and then the block joins the threads'.
  const float origin = load_float(moments + 1);
  Index channel = first_channel + thread_index();
  const Index end_channel = first_channel + p.group_channels.value;
  float weight = 1, bias = 0;  // fetched ahead, as the kernel is little more than its latencies
  auto fetch = [&] {
    if constexpr (Config::HAS_WEIGHT) weight = load_float(p.weight + channel * p.weight_stride, channel < end_channel);
    if constexpr (Config::HAS_BIAS) bias = load_float(p.bias + channel * p.bias_stride, channel < end_channel);
  };
  fetch();
  const Index records = p.parts * p.group_channels.value;
  float count = 0, own = 0, spread = 0;
  for (Index first = thread_index(); first < records; first += BATCH * Config::THREADS) {
    Bits<16> held[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      Index part = first + i * Config::THREADS;
      const bool exists = part < records;
      const Index within = p.group_channels.peel(part);
      held[i] = load_global<16>(moments + 4 * (part * p.channels + within), exists);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const float more = widen<float>(held[i], 0), distance = widen<float>(held[i], 1) - origin - own;
      if (more == 0) continue;
      const float step = distance * (more / (count + more));
      spread += fmaf(distance * count, step, widen<float>(held[i], 2));
      own += step, count += more;
    }
  }
  auto average = [&](float sum) { return block_sum(sum) / (float(p.pixels) * float(p.group_channels.value)); };
  const float offset = average(count * own), mean = origin + offset;
  const float variance = average(fmaf(count * (own - offset), own - offset, spread));
  const float normaliser = 1 / sqrtf(variance + as_float(p.epsilon_bits));
  for (; channel < end_channel; channel += Config::THREADS, fetch()) {
    const float scale = normaliser * weight, shift = fmaf(-mean, scale, bias);
    store_global<4>(p.scale + sample * p.channels + channel, {as_bits(Config::IS_AFFINE ? scale : mean)});
    store_global<4>(p.shift + sample * p.channels + channel, {as_bits(Config::IS_AFFINE ? shift : variance)});
  }
}
