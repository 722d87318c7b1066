// A convolution node of ggml's on random data, from a line such as
//
//   CONV_2D f16 whcn 0  96 128 512 1  3 3 512 512  1 1 1 1 1 1
//
// That is the operation, the filter's type (f32 or f16), the layout (whcn or cwhn), the elements before the filter in
// its buffer, the input's ne, the filter's ne, and the numbers that the operation's function in ggml.h takes.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-cpp.h"
#include "ggml-cpu.h"

class Layer {
 public:
  ggml_tensor* node;      // has no memory until compute_on_cpu
  ggml_tensor* expected;  // ggml's own result, laid out as `node` is

  explicit Layer(const std::string& line) : context_(ggml_init({1 << 20, nullptr, true})) {
    std::istringstream words(line);
    std::string type, layout;
    size_t offset;
    std::array<int64_t, 4> in, taps;
    words >> op_ >> type >> layout >> offset >> in[0] >> in[1] >> in[2] >> in[3] >> taps[0] >> taps[1] >> taps[2] >>
        taps[3];
    if (!words || (type != "f32" && type != "f16") || (layout != "whcn" && layout != "cwhn"))
      throw std::invalid_argument("this is no layer: " + line);
    numbers_.assign(std::istream_iterator<int>(words), {});

    ggml_context* c = context_.get();
    const int64_t count = taps[0] * taps[1] * taps[2] * taps[3];
    pixels_ = ggml_new_tensor_1d(c, GGML_TYPE_F32, in[0] * in[1] * in[2] * in[3]);
    weights_ = ggml_new_tensor_1d(c, type == "f16" ? GGML_TYPE_F16 : GGML_TYPE_F32, offset + count);
    ggml_tensor* input = ggml_reshape_4d(c, pixels_, in[0], in[1], in[2], in[3]);
    ggml_tensor* filter = ggml_view_1d(c, weights_, count, offset * ggml_element_size(weights_));
    filter = ggml_reshape_4d(c, filter, taps[0], taps[1], taps[2], taps[3]);
    if (layout == "cwhn") {
      input = ggml_permute(c, ggml_reshape_4d(c, input, in[2], in[0], in[1], in[3]), 2, 0, 1, 3);
      filter = ggml_permute(c, ggml_reshape_4d(c, filter, taps[3], taps[2], taps[0], taps[1]), 3, 2, 0, 1);
    }
    node = convolve(filter, input);

    // On the CPU, not every operation takes a float16 or permuted filter. So it gets the same values in plain float32.
    ggml_tensor* plain = convolve(ggml_cast(c, filter, GGML_TYPE_F32), ggml_cont(c, input));
    expected = ggml_dup_tensor(c, node);
    std::copy_n(node->nb, GGML_MAX_DIMS, expected->nb);
    graph_ = ggml_new_graph(c);
    ggml_build_forward_expand(graph_, ggml_cpy(c, plain, expected));
    terms_ = count / (op_ == "CONV_3D" ? numbers_.at(11) : node->ne[op_ == "CONV_TRANSPOSE_1D" ? 1 : 2]);
  }

  // The data is scaled so that results have a variance of at most about 1.
  void compute_on_cpu(int threads) {
    ggml_backend_ptr cpu(ggml_backend_cpu_init());
    ggml_backend_cpu_set_n_threads(cpu.get(), threads);
    memory_.reset(ggml_backend_alloc_ctx_tensors(context_.get(), cpu.get()));
    if (!memory_) throw std::bad_alloc();
    fill(pixels_, 1, 1);
    fill(weights_, 1 / std::sqrt(float(terms_)), 2);
    if (ggml_backend_graph_compute(cpu.get(), graph_) != GGML_STATUS_SUCCESS) throw std::runtime_error("ggml failed");
  }

 private:
  ggml_tensor* convolve(ggml_tensor* filter, ggml_tensor* input) const {
    ggml_context* c = context_.get();
    const std::vector<int>& n = numbers_;
    const auto is = [&](const char* op, size_t count) { return op_ == op && n.size() == count; };
    if (is("CONV_2D", 6)) return ggml_conv_2d_direct(c, filter, input, n[0], n[1], n[2], n[3], n[4], n[5]);
    if (is("CONV_2D_DW", 6)) return ggml_conv_2d_dw_direct(c, filter, input, n[0], n[1], n[2], n[3], n[4], n[5]);
    if (is("CONV_TRANSPOSE_1D", 3)) return ggml_conv_transpose_1d(c, filter, input, n[0], n[1], n[2]);
    if (is("CONV_TRANSPOSE_2D", 1)) return ggml_conv_transpose_2d_p0(c, filter, input, n[0]);
    if (is("CONV_3D", 12))
      return ggml_conv_3d_direct(c, filter, input, n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10],
                                 n[11]);
    throw std::invalid_argument("ggml has no " + op_ + " with " + std::to_string(n.size()) + " numbers");
  }

  // The values repeat after a prime count, as drawing each of a large image's would take seconds.
  static void fill(ggml_tensor* tensor, float deviation, unsigned seed) {
    const size_t count = ggml_nelements(tensor);
    std::vector<float> values(std::min<size_t>(count, 1000003));
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal(0, deviation);
    for (float& value : values) value = normal(generator);
    for (size_t i = 0; i < count; i += values.size()) {
      const size_t run = std::min(values.size(), count - i);
      if (tensor->type == GGML_TYPE_F16)
        ggml_fp32_to_fp16_row(values.data(), static_cast<ggml_fp16_t*>(tensor->data) + i, run);
      else
        std::copy_n(values.data(), run, static_cast<float*>(tensor->data) + i);
    }
  }

  ggml_context_ptr context_;
  ggml_backend_buffer_ptr memory_;
  std::string op_;
  std::vector<int> numbers_;
  ggml_tensor *pixels_, *weights_;
  ggml_cgraph* graph_;
  int64_t terms_;
};
