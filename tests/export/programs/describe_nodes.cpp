// describe_nodes BUNDLE: for each layer on standard input, prints what the adapter makes of it, and saves the memory of
// its input, its filter and ggml's own result in the current folder.
#include <fstream>
#include <iostream>

#include "ggml_layer.h"
#include "haloconv_ggml.h"

static void save(const std::string& path, const ggml_tensor* tensor) {
  std::ofstream(path, std::ios::binary).write(static_cast<const char*>(tensor->data), ggml_nbytes(tensor));
}

int main(int, char** arguments) {
  haloconv_bundle* bundle;
  if (haloconv_open_file(arguments[1], 0, &bundle)) return std::cerr << haloconv_message(), 1;
  int number = 0;
  for (std::string line; std::getline(std::cin, line); number++) {
    Layer layer(line);
    const bool is_supported = haloconv_ggml_supports(bundle, layer.node, nullptr);
    std::cout << (is_supported ? "supported" : haloconv_message()) << std::endl;
    layer.compute_on_cpu(1);
    save(std::to_string(number) + ".input", layer.node->src[1]);
    save(std::to_string(number) + ".weight", layer.node->src[0]);
    save(std::to_string(number) + ".output", layer.expected);
  }
  haloconv_close(bundle);
}
