// Runs ggml's convolution nodes from a bundle: GGML_OP_CONV_2D, CONV_2D_DW, CONV_3D, CONV_TRANSPOSE_1D and
// CONV_TRANSPOSE_2D. Compile haloconv_ggml.c beside haloconv.c, with ggml.h on the include path.
#ifndef HALOCONV_GGML_H
#define HALOCONV_GGML_H

#include <stdbool.h>

#include "haloconv.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_tensor;

// Whether the bundle can run a node, whose tensors need no memory yet. If not, haloconv_message() says why, with a row
// for `haloconv export` where that would help. `workspace_bytes` may be NULL.
bool haloconv_ggml_supports(const haloconv_bundle* bundle, const struct ggml_tensor* node, size_t* workspace_bytes);

// As haloconv_run, on tensors whose `data` is in the GPU's memory.
haloconv_status haloconv_ggml_compute(const haloconv_bundle* bundle, const struct ggml_tensor* node, void* workspace,
                                      size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif
#endif
