// The epilogue alone, on sums of zero: for the outputs of a transposed convolution that no tap reaches. A task is one
// run of the output, and neighbouring threads follow its order in memory.
#include "common/register_epilogue.cuh"

struct alignas(64) Params {
  Problem problem;
  Divisor inner_runs, outer_count;  // of channels and the pixels of a plane; in NCHW the other way round
  i64 tasks;
};

KERNEL(Config::THREADS, 1) haloconv_fill(const GRID_CONSTANT Params params) {
  const Problem& p = params.problem;
  admit_successor();
  wait_for_predecessor();
#pragma unroll 1
  for (int i = 0; i < Config::THREAD_TASKS; i++) {
    Index sample = (Index(block_index()) * Config::THREAD_TASKS + i) * Config::THREADS + thread_index();
    if (sample >= Index(params.tasks)) break;
    const Index inner = params.inner_runs.peel(sample) * Config::OUTPUT_RUN, outer = params.outer_count.peel(sample);
    const Index channel = Config::CHANNELS_LAST_OUTPUT ? inner : outer,
                pixel = Config::CHANNELS_LAST_OUTPUT ? outer : inner;
    const float zeros[CHANNEL_RUN][PIXEL_RUN] = {};
    store_block(p, zeros, 0, channel, sample * Index(p.out_plane.value) + pixel);
  }
}
