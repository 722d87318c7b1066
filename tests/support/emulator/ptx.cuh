// The host version of the kernels' ptx.cuh: the same names in the same order, and that file says what they mean.
// Whatever has state or needs other threads is in the runtime, which is built once.
#include "common/types.cuh"
#include "runtime.h"

#define DEVICE inline
#define KERNEL(threads, resident_blocks) void
#define GRID_CONSTANT

extern "C" {
float fmaf(float, float, float) noexcept;
float fabsf(float) noexcept;
float rintf(float) noexcept;
float erff(float) noexcept;
float sqrtf(float) noexcept;
float tanhf(float) noexcept;
float expf(float) noexcept;
}

namespace emulator {

constexpr bool AMPERE = __CUDA_ARCH__ >= 800, HOPPER = __CUDA_ARCH__ >= 900, HOPPER_ALONE = __CUDA_ARCH__ == 900;

// Checked when it runs, as a kernel may name an instruction on a path that its settings rule out.
inline void needs(bool available, const char* name = __builtin_FUNCTION()) {
  if (!available) fail("sm_%d has no %s", __CUDA_ARCH__ / 10, name);
}

template <class T>
constexpr Element element() {
  static_assert(SAME<T, Half> || SAME<T, BFloat> || SAME<T, TF32> || SAME<T, E4M3>);
  if (SAME<T, E4M3>) return Element::e4m3;
  return SAME<T, Half> ? Element::half : SAME<T, BFloat> ? Element::bfloat : Element::tf32;
}

template <int BYTES>
constexpr int width() {
  static_assert(BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES == 16);
  return BYTES;
}

template <class Params>
constexpr u64 parameter_bytes(void (*)(Params)) {
  return sizeof(Params);
}

template <class Params>
void call(void (*kernel)(Params), const void* parameter) {
  kernel(*static_cast<const Params*>(parameter));
}

}  // namespace emulator

constexpr int COMPILER_VERSION = 13;

// ---- Threads and blocks.

DEVICE int thread_index() { return emulator::position.thread; }
DEVICE int block_index() { return emulator::position.block; }
DEVICE int block_count() { return emulator::position.blocks; }
using emulator::shuffle;
using emulator::sync_block;
using emulator::sync_threads;
using emulator::sync_warp;
DEVICE int warp_uniform(int value) { return shuffle(value, 0); }
DEVICE u32 shared_base() { return emulator::SHARED_BASE; }
using emulator::wait_for_predecessor;
DEVICE void admit_successor() {}

// ---- Arithmetic.

DEVICE u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE u64 multiply_high(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }
DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float fma_toward_zero(float a, float b, float c) {
  const double exact = double(a) * b + c;  // for operands of similar size, as the kernels' are
  const float nearest = exact;
  return __builtin_fabs(nearest) > __builtin_fabs(exact) ? __builtin_nextafterf(nearest, 0) : nearest;
}
DEVICE float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return fabsf(x) > 0x1p126f ? 0 : 1 / x; }

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

using emulator::half_to_float;

template <class T>
DEVICE u32 round_pair(float low, float high) {
  static_assert(sizeof(T) == 2);
  return emulator::round_to(emulator::element<T>(), low) | emulator::round_to(emulator::element<T>(), high) << 16;
}

DEVICE u32 round_to_e4m3(float low, float high) {
  emulator::needs(__CUDA_ARCH__ >= 890);
  return emulator::round_to(emulator::Element::e4m3, low) | emulator::round_to(emulator::Element::e4m3, high) << 8;
}

DEVICE u32 round_to_tf32(float value) {
  emulator::needs(emulator::AMPERE);
  const bool tie_goes_down = emulator::HOPPER && (as_bits(value) & 0x3fff) == 0x1000 && value == value;
  return tie_goes_down ? as_bits(value) : emulator::round_to(emulator::Element::tf32, value);
}

// ---- Loads and stores.

template <int BYTES>
DEVICE Bits<BYTES> load_global(const void* from, bool wanted = true) {
  Bits<BYTES> v = {};
  if (wanted) emulator::load_global(v.word, from, emulator::width<BYTES>());
  return v;
}

template <int BYTES>
DEVICE void store_global(void* to, Bits<BYTES> v, bool wanted = true) {
  if (wanted) emulator::store_global(to, v.word, emulator::width<BYTES>());
}

template <int BYTES>
DEVICE Bits<BYTES> load_shared(u32 from) {
  Bits<BYTES> v = {};
  emulator::load_shared(v.word, from, emulator::width<BYTES>());
  return v;
}

template <int BYTES>
DEVICE void store_shared(u32 to, Bits<BYTES> v) {
  emulator::store_shared(to, v.word, emulator::width<BYTES>());
}

DEVICE void prefetch_global(const void*) {}

DEVICE void publish(u64* flag, u64 token) { emulator::store_global(flag, &token, sizeof token); }
DEVICE u64 acquire(const u64* flag) {
  u64 seen;
  emulator::load_global(&seen, flag, sizeof seen);
  return seen;
}
DEVICE void publish_bits(u64* flags, u64 bits) { publish(flags, acquire(flags) | bits); }
DEVICE void wait_until_published(const u64* flag, u64 token) {
  if (acquire(flag) != token) emulator::fail("deadlock: waits for a flag that no earlier block has published");
}
DEVICE u64 count_up(u64* counter) {
  const u64 before = acquire(counter);
  publish(counter, before + 1);
  return before;
}
DEVICE void replace_word(u64* word, u64 seen, u64 value) {
  if (acquire(word) == seen) publish(word, value);
}

// ---- Asynchronous copies.

template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
  static_assert(BYTES >= 4);
  emulator::needs(emulator::AMPERE);
  emulator::copy_async(to, from, emulator::width<BYTES>(), wanted);
}
DEVICE void copy_async_commit() {
  emulator::needs(emulator::AMPERE);
  emulator::copy_async_commit();
}
template <int PENDING_GROUPS>
DEVICE void copy_async_wait() {
  emulator::needs(emulator::AMPERE);
  emulator::copy_async_wait(PENDING_GROUPS);
}

// ---- Warp-wide matrix instructions.

template <int COUNT, bool TRANSPOSE = false>
DEVICE Bits<4 * COUNT> load_matrices(u32 row) {
  static_assert(COUNT == 2 || COUNT == 4);
  Bits<4 * COUNT> v;
  emulator::load_matrices(v.word, row, COUNT, TRANSPOSE, /*every_row_valid=*/!emulator::AMPERE);
  return v;
}

template <bool TRANSPOSE>
DEVICE void store_matrices(u32 row, Bits<16> v) {
  emulator::needs(emulator::HOPPER);
  emulator::store_matrices(row, v.word, TRANSPOSE);
}

template <class T>
DEVICE void mma(float* d, Bits<16> a, u32 b0, u32 b1) {
  emulator::needs(emulator::AMPERE || SAME<T, Half>, "mma of this type");
  float sums[4] = {d[0], d[1], d[2], d[3]};  // copied here, where AddressSanitizer checks d
  const u32 b[2] = {b0, b1};
  emulator::mma(emulator::element<T>(), sums, a.word, b);
  for (int i = 0; i < 4; i++) d[i] = sums[i];
}

// ---- Barriers. Turing's are made of atomics, and behave alike.

using emulator::barrier_init;
using emulator::barrier_wait;
DEVICE void barrier_arrive(u32 barrier) { emulator::barrier_arrive(barrier, 0); }
DEVICE void barrier_arrive_expecting(u32 barrier, int bytes) {
  emulator::needs(emulator::HOPPER);
  emulator::barrier_arrive(barrier, bytes);
}
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  emulator::needs(emulator::AMPERE);
  emulator::barrier_arrive_after_copies(barrier);
}

// ---- Hopper.

DEVICE void fence_async_proxy() {
  emulator::needs(emulator::HOPPER);
  emulator::fence_async_proxy();
}
DEVICE void fence_async_proxy_global() { emulator::needs(emulator::HOPPER); }

struct Corner {
  int at[5];
};
DEVICE void tensor_prefetch_map(const TensorMap&) { emulator::needs(emulator::HOPPER); }
DEVICE void tensor_load(u32 to, const TensorMap& map, Corner c, u32 barrier) {
  emulator::needs(emulator::HOPPER);
  emulator::tensor_load(to, &map, c.at, barrier);
}
DEVICE void tensor_store(const TensorMap& map, Corner c, u32 from) {
  emulator::needs(emulator::HOPPER);
  emulator::tensor_store(&map, c.at, from);
}
DEVICE void tensor_store_commit() {
  emulator::needs(emulator::HOPPER);
  emulator::tensor_store_commit();
}
template <int PENDING_GROUPS>
DEVICE void tensor_store_wait() {
  emulator::needs(emulator::HOPPER);
  emulator::tensor_store_wait(PENDING_GROUPS);
}

template <int COUNT>
DEVICE void release_registers() {
  emulator::needs(emulator::HOPPER_ALONE);
  emulator::set_registers(COUNT, false);
}
template <int COUNT>
DEVICE void claim_registers() {
  emulator::needs(emulator::HOPPER_ALONE);
  emulator::set_registers(COUNT, true);
}

DEVICE void wgmma_fence() {
  emulator::needs(emulator::HOPPER_ALONE);
  emulator::wgmma_fence();
}
using emulator::wgmma_commit;
template <int PENDING_GROUPS>
DEVICE void wgmma_wait() {
  emulator::wgmma_wait(PENDING_GROUPS);
}
DEVICE void pin_register(float&) {}
template <class Word>
DEVICE void make_opaque(Word&) {}

#ifdef WGMMA_SHAPES
template <class T, bool TRANSPOSE_A, bool TRANSPOSE_B, int SPARE = 0, int SIZE>
DEVICE void wgmma(float (&d)[SIZE], u64 a, u64 b, int add) {
  static_assert(SIZE % 4 == 0 && SIZE <= 128 && !(SAME<T, TF32> && (TRANSPOSE_A || TRANSPOSE_B)));
  emulator::wgmma(emulator::element<T>(), TRANSPOSE_A, TRANSPOSE_B, 2 * SIZE - SPARE, d, a, b, add);
}
template <class T, int SPARE = 0, int SIZE>
DEVICE void wgmma_from_registers(float (&d)[SIZE], const Bits<16>& a, u64 b, int add = 1) {
  emulator::wgmma(emulator::element<T>(), false, false, 2 * SIZE - SPARE, d, 0, b, add, a.word);
}
#endif
