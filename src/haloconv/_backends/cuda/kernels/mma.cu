// The halo kernel with the main loop of Turing, Ampere, Ada and Blackwell.
#include "mma_loop.cuh"
#include "halo.cuh"
