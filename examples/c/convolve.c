// One convolution from C. The program needs cuda.h for its own device memory; haloconv.c does not.
//
//   haloconv export 1 64 56 56 64 3 3 1 1 56 56 --mode fp32 --epilogue bias+relu --output kernels
//   cc convolve.c kernels/haloconv.c -Ikernels -I/usr/local/cuda/include -l:libcuda.so.1 -ldl -o convolve
//   ./convolve kernels/haloconv.bundle
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "haloconv.h"

enum { CHANNELS = 64, SIDE = 56, ELEMENTS = CHANNELS * SIDE * SIDE };

static void check(haloconv_status status) {
  if (status != HALOCONV_OK) fprintf(stderr, "%s\n", haloconv_message()), exit(2);
}

static void check_cuda(CUresult result) {
  if (result != CUDA_SUCCESS) fprintf(stderr, "CUDA error %d\n", result), exit(2);
}

static void* ones(size_t count) {
  CUdeviceptr address;
  check_cuda(cuMemAlloc(&address, 4 * count));
  check_cuda(cuMemsetD32(address, 0x3F800000, count));
  return (void*)address;
}

int main(int count, char** arguments) {
  if (count != 2) return fputs("usage: convolve BUNDLE\n", stderr), 2;
  haloconv_bundle* bundle;
  check(haloconv_open_file(arguments[1], 0, &bundle));

  const haloconv_problem problem = {.rank = 2,
                                    .n = 1,
                                    .c = CHANNELS,
                                    .k = CHANNELS,
                                    .groups = 1,
                                    .size = {SIDE, SIDE},
                                    .taps = {3, 3},
                                    .stride = {1, 1},
                                    .padding = {1, 1},
                                    .dilation = {1, 1},
                                    .bias = 1,
                                    .activation = "relu"};
  const haloconv_plan* plan;
  check(haloconv_find(bundle, &problem, &plan));

  CUdevice device;
  CUcontext context;
  check_cuda(cuDeviceGet(&device, 0));
  check_cuda(cuDevicePrimaryCtxRetain(&context, device));
  check_cuda(cuCtxPushCurrent(context));
  haloconv_arrays arrays = {.input = ones(ELEMENTS),
                            .filter = ones(CHANNELS * CHANNELS * 9),
                            .bias = ones(CHANNELS),
                            .output = ones(ELEMENTS)};
  arrays.workspace_bytes = haloconv_workspace_bytes(plan, 0);
  arrays.workspace = ones(arrays.workspace_bytes / 4 + 1);
  check(haloconv_run(plan, &arrays, NULL));

  float corner;
  check_cuda(cuMemcpyDtoH(&corner, (CUdeviceptr)arrays.output, sizeof corner));
  printf("The corner is %g, and should be %d.\n", corner, 4 * CHANNELS + 1);
  haloconv_close(bundle);
  return corner != 4 * CHANNELS + 1;
}
