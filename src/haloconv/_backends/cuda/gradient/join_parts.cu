// Adds up the parts of a filter's gradient, in a fixed order, and rounds them unless it KEEPS_SUM. LANES threads share
// the parts of RUN channels. Neighbouring threads follow the gradient's own order: TAPS_FASTEST, or else channels.
#include "gradient/parts.cuh"

struct alignas(64) Params {
  Input* output;
  char* workspace;
  GradientParts destination;
  Divisor runs;  // of one tap
};

KERNEL(Config::THREADS, 1) haloconv_join_parts(const GRID_CONSTANT Params params) {
  constexpr int ACROSS = Config::THREADS / Config::LANES;
  const int lane = thread_index() / ACROSS;
  Index filter = Index(block_index()) * ACROSS + thread_index() % ACROSS;
  int tap = 0;
  if constexpr (Config::TAPS_FASTEST) tap = filter % ALL_FILTER_TAPS, filter /= ALL_FILTER_TAPS;
  const Index channel = params.runs.peel(filter) * Config::RUN;
  if constexpr (!Config::TAPS_FASTEST) tap = filter % ALL_FILTER_TAPS, filter /= ALL_FILTER_TAPS;
  const bool exists = filter < Index(params.destination.filters);
  wait_for_predecessor();

  float totals[Config::RUN] = {};
  for (int first = lane; first < int(params.destination.parts); first += Config::BATCH * Config::LANES) {
    Bits<4 * Config::RUN> held[Config::BATCH];
#pragma unroll
    for (int i = 0; i < Config::BATCH; i++) {
      const int part = first + i * Config::LANES;
      held[i] = load_global<4 * Config::RUN>(
          (const float*)params.workspace + params.destination.part_offset(part, filter, tap, channel),
          exists && part < int(params.destination.parts));
    }
#pragma unroll
    for (int n = 0; n < Config::BATCH * Config::RUN; n++)
      totals[n % Config::RUN] += widen<float>(held[n / Config::RUN], n % Config::RUN);
  }
  admit_successor();
  if constexpr (Config::LANES > 1) {
    const u32 mine = shared_base() + 4 * Config::RUN * thread_index();
    store_shared<4 * Config::RUN>(mine, narrow<float>(totals));
    sync_block();
#pragma unroll
    for (int other = 1; other < Config::LANES && lane == 0; other++) {
      const Bits<4 * Config::RUN> theirs = load_shared<4 * Config::RUN>(mine + 4 * Config::RUN * ACROSS * other);
#pragma unroll
      for (int e = 0; e < Config::RUN; e++) totals[e] += widen<float>(theirs, e);
    }
  }
  params.destination.store<Config::KEEPS_SUM>(params.output, params.workspace, 0, filter, tap, channel, totals,
                                              exists && lane == 0);
}
