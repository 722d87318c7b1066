// Copies a float32 image to dense lines that are padded to 16 bytes. A line is its last LINE_AXES axes.
#include "common/numbers.cuh"

struct alignas(64) Params {
  const float* input;
  float* output;
  Divisor sizes[Config::RANK], runs;  // of all axes; and the runs of four in a line
  i64 strides[Config::RANK], length, tasks;
};

// Takes the axes from `first` to before `end` off a number.
DEVICE Index offset_of(const Params& params, Index number, int first, int end) {
  Index offset = 0;
#pragma unroll
  for (int i = end - 1; i > first; i--) offset += params.sizes[i].peel(number) * Index(params.strides[i]);
  return offset + number * Index(params.strides[first]);
}

KERNEL(Config::THREADS, 1) haloconv_padded_lines(const GRID_CONSTANT Params params) {
  constexpr int OUTER_AXES = Config::RANK - Config::LINE_AXES;
  wait_for_predecessor();
  Bits<16> held[Config::BATCH];
  const int first = block_index() * Config::BATCH * Config::THREADS + thread_index();
#pragma unroll
  for (int i = 0; i < Config::BATCH; i++) {
    Index line = first + i * Config::THREADS;
    const bool exists = line < int(params.tasks);
    const int start = 4 * params.runs.peel(line);
    const float* from = params.input + offset_of(params, line, 0, OUTER_AXES);
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const float* element = from + offset_of(params, start + e, OUTER_AXES, Config::RANK);
      held[i].word[e] = load_global<4>(element, exists && start + e < int(params.length)).word[0];
    }
  }
  admit_successor();
#pragma unroll
  for (int i = 0, task = first; i < Config::BATCH; i++, task += Config::THREADS) {
    if (task < int(params.tasks)) store_global<16>(params.output + 4 * task, held[i]);
  }
}
