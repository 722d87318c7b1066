// The rings of the halo kernel.
#include "common/ring.cuh"

using HaloRing = Ring<Config::HALO_STAGES, Config::HALO_BYTES>;
using FilterRing = Ring<Config::FILTER_STAGES, Config::FILTER_BYTES>;
using RawRing = Ring<Config::RAW_STAGES, Config::RAW_BYTES>;

// Shared memory is [halo stages][filter stages][staging][raw stages][barriers]. `halo/layout.py` sizes it.
DEVICE u32 barriers_after(int stages) { return shared_base() + Config::BARRIERS_OFFSET + 16 * stages; }
DEVICE HaloRing halo_ring() { return {shared_base() + Config::HALO_OFFSET, barriers_after(0)}; }
DEVICE FilterRing filter_ring() {
  return {shared_base() + Config::HALO_STAGES * Config::HALO_BYTES, barriers_after(Config::HALO_STAGES)};
}
DEVICE RawRing raw_ring() {
  return {shared_base() + Config::RAW_OFFSET, barriers_after(Config::HALO_STAGES + Config::FILTER_STAGES)};
}
DEVICE u32 residual_barriers() {
  return barriers_after(Config::HALO_STAGES + Config::FILTER_STAGES + Config::RAW_STAGES);
}
