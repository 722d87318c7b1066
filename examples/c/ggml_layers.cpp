// Runs ggml nodes on the GPU through the adapter, compares each with ggml's CPU result, and times it.
//
//   ggml_layers BUNDLE < layers.txt
//
// ggml_layer.h has the form of a line, and docs/c.md the commands that build this. The exit status is 1 if a result is
// wrong. It is 3 if the bundle lacks a layer: `haloconv export` then reads the output as it is.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <iostream>
#include <optional>
#include <thread>

#include "ggml_layer.h"
#include "haloconv_ggml.h"

using Call = std::function<void()>;

static void check(haloconv_status status) {
  if (status != HALOCONV_OK) throw std::runtime_error(haloconv_message());
}

static void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

struct DeviceMemory {
  explicit DeviceMemory(size_t bytes) { check(cuMemAlloc(&address, bytes + 16)); }
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() { cuMemFree(address); }

  // Moves a tensor here, and keeps its address modulo 16.
  void take(ggml_tensor* tensor) const {
    const CUdeviceptr place = address + reinterpret_cast<uintptr_t>(tensor->data) % 16;
    check(cuMemcpyHtoD(place, tensor->data, ggml_nbytes(tensor)));
    tensor->data = reinterpret_cast<void*>(place);
  }

  CUdeviceptr address;
};

static double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

static double host_us(const Call& call) {
  std::vector<double> times(21);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    call();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  check(cuCtxSynchronize());
  return median(times);
}

// For one call, from three replays of a CUDA graph of `calls`, after one that uploads it. They are so few because a
// GPU that has been busy for some tens of milliseconds may slow down by a tenth.
static double device_us(const Call& call, int calls, CUstream stream) {
  CUgraph graph;
  CUgraphExec replay;
  check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  for (int i = 0; i < calls; i++) call();
  check(cuStreamEndCapture(stream, &graph));
  check(cuGraphInstantiate(&replay, graph, 0));
  std::vector<CUevent> ends(4);
  for (CUevent& end : ends) check(cuEventCreate(&end, CU_EVENT_DEFAULT));
  for (CUevent end : ends) check(cuGraphLaunch(replay, stream)), check(cuEventRecord(end, stream));
  check(cuCtxSynchronize());
  std::vector<double> times;
  for (size_t i = 1; i < ends.size(); i++) {
    float milliseconds;
    check(cuEventElapsedTime(&milliseconds, ends[i - 1], ends[i]));
    times.push_back(1e3 * milliseconds / calls);
  }
  for (CUevent end : ends) check(cuEventDestroy(end));
  check(cuGraphExecDestroy(replay));
  check(cuGraphDestroy(graph));
  return median(times);
}

// Of what `work` writes over NaNs. One that is left counts as infinite.
static float largest_error(const Layer& layer, const Call& work) {
  const auto output = reinterpret_cast<CUdeviceptr>(layer.node->data);
  std::vector<float> result(ggml_nelements(layer.node));
  check(cuMemsetD32(output, 0x7FC00000, result.size()));
  check(cuCtxSynchronize());
  work();
  check(cuCtxSynchronize());
  check(cuMemcpyDtoH(result.data(), output, sizeof(float) * result.size()));
  const float* expected = static_cast<const float*>(layer.expected->data);
  float largest = 0;
  for (size_t i = 0; i < result.size(); i++) {
    const float error = std::abs(result[i] - expected[i]);
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  }
  return largest;
}

// A layer with ggml's result, and its arrays on the GPU.
struct Prepared {
  Prepared(const std::string& line, size_t workspace_bytes) : line(line), layer(line), workspace(workspace_bytes) {
    layer.compute_on_cpu(std::clamp(std::thread::hardware_concurrency(), 1u, 16u));  // a container may show more
    pixels.take(layer.node->src[1]), weights.take(layer.node->src[0]);
    layer.node->data = reinterpret_cast<void*>(result.address);
  }

  const std::string line;
  Layer layer;
  const DeviceMemory workspace, pixels{ggml_nbytes(layer.node->src[1])}, weights{ggml_nbytes(layer.node->src[0])},
      result{ggml_nbytes(layer.node)};
};

// A line that repeats the `last` is checked and timed again, with no new work for ggml.
static int run(const haloconv_bundle* bundle, const std::string& line, CUstream stream, std::optional<Prepared>& last) {
  size_t workspace_bytes;
  if (!haloconv_ggml_supports(bundle, Layer(line).node, &workspace_bytes))
    return std::printf("%s\n", haloconv_message()), 3;
  if (!last || last->line != line) last.emplace(line, workspace_bytes);

  const Layer& layer = last->layer;
  void* workspace = reinterpret_cast<void*>(last->workspace.address);
  const Call call = [&] { check(haloconv_ggml_compute(bundle, layer.node, workspace, workspace_bytes, stream)); };
  const float direct_error = largest_error(layer, call);
  const int calls = std::clamp(int(1500 / device_us(call, 1, stream)), 1, 100);  // as `haloconv bench` fills a graph
  std::this_thread::sleep_for(std::chrono::milliseconds(250));                   // until the GPU is at full speed again
  double on_device;
  const float error = std::max(direct_error, largest_error(layer, [&] { on_device = device_us(call, calls, stream); }));
  // With a float16 filter the kernels may round the input to 11 bits, which the reference does not.
  const bool is_right = error < (layer.node->src[0]->type == GGML_TYPE_F16 ? 5e-3 : 1e-4);
  std::printf("%s: %s, error %.1e, device %.2f us in graphs of %d, host %.2f us\n", line.c_str(),
              is_right ? "ok" : "WRONG", error, on_device, calls, host_us(call));
  return !is_right;
}

int main(int count, char** arguments) try {
  if (count != 2) throw std::invalid_argument("usage: ggml_layers BUNDLE < layers.txt");
  haloconv_bundle* bundle;
  check(haloconv_open_file(arguments[1], 0, &bundle));
  CUdevice device;
  CUcontext context;
  CUstream stream;
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxPushCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  int status = 0;
  std::optional<Prepared> last;
  for (std::string line; std::getline(std::cin, line); std::fflush(stdout))
    if (!line.empty()) status |= run(bundle, line, stream, last);
  haloconv_close(bundle);
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
