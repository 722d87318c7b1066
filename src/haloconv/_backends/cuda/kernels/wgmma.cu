// The halo kernel with Hopper's main loop.
#include "wgmma_loop.cuh"
#include "halo.cuh"
