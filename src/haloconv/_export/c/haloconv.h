// Runs the convolutions in a bundle from `haloconv export` on a CUDA GPU. Compile haloconv.c with your program: it
// needs no CUDA toolkit, and loads the driver when a bundle is opened.
//
// Any threads may call these functions at once, except that nothing may use a bundle while it is closed.
#ifndef HALOCONV_H
#define HALOCONV_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum haloconv_status {
  HALOCONV_OK = 0,
  HALOCONV_UNSUPPORTED = 1,  // the bundle lacks the problem; the message has a row that `haloconv export` reads
  HALOCONV_BAD_ARGUMENT = 2,
  HALOCONV_BAD_BUNDLE = 3,  // unreadable, truncated, damaged or of a newer format
  HALOCONV_WRONG_GPU = 4,   // the bundle has no kernels for this GPU
  HALOCONV_DRIVER_ERROR = 5,
  HALOCONV_OUT_OF_MEMORY = 6  // the host's
} haloconv_status;

enum { HALOCONV_CONV = 0, HALOCONV_TRANSPOSED = 1, HALOCONV_INPUT_GRADIENT = 2, HALOCONV_FILTER_GRADIENT = 3 };
enum { HALOCONV_FLOAT32 = 0, HALOCONV_FLOAT16 = 1, HALOCONV_BFLOAT16 = 2 };
enum { HALOCONV_FP32 = 0, HALOCONV_TF32 = 1, HALOCONV_HALF = 2, HALOCONV_FP8 = 3 };
// In 2D: NCHW or KCRS; NHWC or KRSC; and for a filter alone, RSCK. A transposed layer's filter has C and K swapped.
enum { HALOCONV_CHANNELS_FIRST = 0, HALOCONV_CHANNELS_LAST = 1, HALOCONV_TAPS_FIRST = 2 };

// Start from zeros. A gradient has the sizes of its forward layer.
typedef struct haloconv_problem {
  int op;       // HALOCONV_CONV and so on
  int rank;     // spatial axes, 1 to 3. The arrays below have that many values, the outermost first: {H, W} in 2D.
  int n, c, k;  // the batch, and the input's and the output's channels, of all groups
  int groups;
  int size[3];  // of the input
  int taps[3], stride[3], padding[3], dilation[3], output_padding[3];
  int type;         // HALOCONV_FLOAT32 and so on: of the input, the bias, the residual and the output
  int filter_type;  // the same, or with float32 a 16-bit one
  int precision;    // HALOCONV_FP32 and so on: what the kernel may round its operands to
  int input_order, filter_order, output_order;  // HALOCONV_CHANNELS_FIRST and so on; a residual has the output's
  int filter_misalignment;                      // the filter's address modulo 16
  int bias, residual;                           // 1 to add them, in this order
  const char* activation;                       // that follows, such as "silu" or "leaky_relu:0.2"; or NULL
} haloconv_problem;

// Dense arrays in device memory, at multiples of 16 bytes but for `filter_misalignment`. Unused ones are NULL.
typedef struct haloconv_arrays {
  const void* input;
  const void* filter;
  const void* packed_filter;  // in the place of `filter`: what haloconv_pack wrote for this plan
  const void* bias;
  const void* residual;  // may be `output` itself
  void* output;
  void* workspace;  // needs no initial value. Calls that may overlap in time need one each.
  size_t workspace_bytes;
} haloconv_arrays;

typedef struct haloconv_bundle haloconv_bundle;
typedef struct haloconv_plan haloconv_plan;  // lives as long as its bundle

// Checks a bundle, and loads its kernels into the primary context of the GPU with this ordinal. The data is copied.
// Open it before a stream capture begins. On failure, *bundle is NULL.
haloconv_status haloconv_open_file(const char* path, int device, haloconv_bundle** bundle);
haloconv_status haloconv_open_memory(const void* data, size_t bytes, int device, haloconv_bundle** bundle);
// Once its kernels have finished, and no CUDA graph holds them. NULL is allowed.
void haloconv_close(haloconv_bundle* bundle);

haloconv_status haloconv_find(const haloconv_bundle* bundle, const haloconv_problem* problem,
                              const haloconv_plan** plan);
// For a call with `filter`, or if `is_packed` for one with `packed_filter`.
size_t haloconv_workspace_bytes(const haloconv_plan* plan, int is_packed);
// 0 for a plan that takes no packed filter.
size_t haloconv_packed_bytes(const haloconv_plan* plan);

// These two only launch kernels on `stream`, a cudaStream_t or CUstream. NULL is the legacy default stream.
haloconv_status haloconv_pack(const haloconv_plan* plan, const void* filter, void* packed_filter, void* stream);
haloconv_status haloconv_run(const haloconv_plan* plan, const haloconv_arrays* arrays, void* stream);

// One line on this thread's latest failure, valid until its next.
const char* haloconv_message(void);

#ifdef __cplusplus
}
#endif
#endif
