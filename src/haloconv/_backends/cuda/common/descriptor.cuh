// How wgmma is told where a matrix lies in shared memory.

// It starts `offset` bytes into a stage. They come apart, so that a constant offset costs one addition, and not a shift
// too. `octet_bytes` lie between groups of 8 lines, and `slab_bytes` between the slabs of a transposed matrix.
template <int LINE_BYTES>
DEVICE u64 descriptor(u32 stage, u32 offset, u32 octet_bytes, u32 slab_bytes = 16) {
  constexpr u64 SWIZZLE_MODE = LINE_BYTES == 128 ? 1 : LINE_BYTES == 64 ? 2 : 3;
  return (stage >> 4) + ((offset >> 4) + (slab_bytes >> 4 << 16)) | u64(octet_bytes >> 4) << 32 | SWIZZLE_MODE << 62;
}
