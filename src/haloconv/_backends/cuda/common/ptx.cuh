// All inline assembly and every CUDA built-in. The other files are plain C++ over these names.
// Shared memory is addressed by 32-bit offsets. "Collective" functions need the whole warp, or warpgroup for wgmma.
#include "common/types.cuh"

// The GPU that the kernel was planned for. A newer one can run it, with the older GPU's instructions.
#ifndef ARCH
#define ARCH (__CUDA_ARCH__ / 10)
#endif

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, resident_blocks) extern "C" __global__ void __launch_bounds__(threads, resident_blocks)
#define GRID_CONSTANT __grid_constant__

constexpr int COMPILER_VERSION = __CUDACC_VER_MAJOR__;

// ---- Threads and blocks. Grids and blocks have one dimension.

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_threads(int name, int count) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(count) : "memory"); }
// Collective. The value of lane 0, which tells the compiler that it is the same across the warp.
DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }

// The start of the block's dynamic shared memory, a multiple of 1024.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

// On Hopper and later a kernel may start before its predecessor ends, and must call this before it loads or stores any
// global memory.
DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// The successor may start once every block has called this, or has ended. Long kernels call it late: the successor's
// blocks would crowd onto the few SMs that have room before then.
DEVICE void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Arithmetic.

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float fma_toward_zero(float a, float b, float c) { return __fmaf_rz(a, b, c); }
// One instruction of the special function unit each. They flush subnormals to zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Nibble i of `selector` names the byte of high:low that becomes byte i.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two floats rounded to nearest even, as Half or BFloat.
template <class T>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
#if ARCH >= 80
  if constexpr (SAME<T, Half>)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  if constexpr (SAME<T, Half>) {
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    auto round = [](float x) { return x != x ? 0x7fffu : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; };
    pair = round(low) | round(high) << 16;
  }
#endif
  return pair;
}

// Two floats as E4M3 (Ada and later), to nearest even. Beyond 448 they saturate, and a NaN stays one.
DEVICE u32 round_to_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

// To nearest. Ties go as the TMA sends them, to even; GPUs that have none can only round them away.
// The low 13 bits of the result are unspecified.
DEVICE u32 round_to_tf32(float value) {
  u32 bits;
  if constexpr (ARCH >= 90)
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// ---- Loads and stores, at addresses that are multiples of BYTES.

// Zeros, with no access, unless `wanted`. It is a predicated load, so that many can be in flight without a branch.
template <int BYTES>
DEVICE Bits<BYTES> load_global(const void* from, bool wanted = true) {
  Bits<BYTES> v = {};
  u32* w = v.word;
#define LOAD(rest) "{ .reg .pred p; setp.ne.b32 p, %" rest "; }"
  if constexpr (BYTES == 2)
    asm volatile(LOAD("2, 0; @p ld.global.u16 %0, [%1]") : "+r"(w[0]) : "l"(from), "r"(+wanted));
  else if constexpr (BYTES == 4)
    asm volatile(LOAD("2, 0; @p ld.global.b32 %0, [%1]") : "+r"(w[0]) : "l"(from), "r"(+wanted));
  else if constexpr (BYTES == 8)
    asm volatile(LOAD("3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]") : "+r"(w[0]), "+r"(w[1]) : "l"(from), "r"(+wanted));
  else
    asm volatile(LOAD("5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                 : "l"(from), "r"(+wanted));
#undef LOAD
  return v;
}

// Brings a line into the L2 cache, which all SMs' stores go through. So it need not wait for the predecessor.
DEVICE void prefetch_global(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// It is predicated too: behind a branch, each store would work out its whole address anew.
template <int BYTES>
DEVICE void store_global(void* to, Bits<BYTES> v, bool wanted = true) {
  const u32* w = v.word;
#define STORE(rest, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global." rest "; }" ::"l"(to), "r"(+wanted), __VA_ARGS__)
  if constexpr (BYTES == 2)
    STORE("u16 [%0], %2", "r"(w[0]));
  else if constexpr (BYTES == 4)
    STORE("b32 [%0], %2", "r"(w[0]));
  else if constexpr (BYTES == 8)
    STORE("v2.b32 [%0], {%2, %3}", "r"(w[0]), "r"(w[1]));
  else
    STORE("v4.b32 [%0], {%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
#undef STORE
}

template <int BYTES>
DEVICE Bits<BYTES> load_shared(u32 from) {
  Bits<BYTES> v;
  u32* w = v.word;
  if constexpr (BYTES == 2)
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(w[0]) : "r"(from));
  else if constexpr (BYTES == 4)
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(w[0]) : "r"(from));
  else if constexpr (BYTES == 8)
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(from));
  else
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(from));
  return v;
}

template <int BYTES>
DEVICE void store_shared(u32 to, Bits<BYTES> v) {
  const u32* w = v.word;
  if constexpr (BYTES == 2)
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "r"(w[0]));
  else if constexpr (BYTES == 4)
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(w[0]));
  else if constexpr (BYTES == 8)
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(w[0]), "r"(w[1]));
  else
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// Flags between blocks. `publish` also makes visible the writes of threads that synchronised with the caller before.
DEVICE void publish(u64* flag, u64 token) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(token) : "memory");
}
DEVICE void publish_bits(u64* flags, u64 bits) {
  asm volatile("red.release.gpu.global.or.b64 [%0], %1;" ::"l"(flags), "l"(bits) : "memory");
}
DEVICE u64 acquire(const u64* flag) {
  u64 seen;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
  return seen;
}
DEVICE void wait_until_published(const u64* flag, u64 token) {
  while (acquire(flag) != token) continue;
}
// Adds one, and gives the value before. It both publishes and acquires.
DEVICE u64 count_up(u64* counter) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter) : "memory");
  return before;
}
// Unless another thread has changed it since it was `seen`. It publishes nothing else.
DEVICE void replace_word(u64* word, u64 seen, u64 value) {
  asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %0, %2;" : "+l"(seen) : "l"(word), "l"(value) : "memory");
}

// ---- Asynchronous copies of 4, 8 or 16 bytes a thread (Ampere and later).

// Writes zeros, with no read, unless `wanted`.
template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(wanted ? BYTES : 0),
                 "n"(BYTES));
}
DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING_GROUPS>
DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// ---- Warp-wide matrix instructions. All are collective.

// COUNT (2 or 4) matrices of 8 rows of 16 bytes. Lane 8 m + r gives the address of row r of matrix m.
template <int COUNT, bool TRANSPOSE = false>
DEVICE Bits<4 * COUNT> load_matrices(u32 row) {
  Bits<4 * COUNT> v;
  u32* w = v.word;
#define LOAD(trans)                                                                          \
  if constexpr (COUNT == 2)                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" trans ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(w[0]), "=r"(w[1])                                                    \
                 : "r"(row));                                                                \
  else                                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                            \
                 : "r"(row));
  if constexpr (TRANSPOSE) {
    LOAD(".trans")
  } else {
    LOAD("")
  }
#undef LOAD
  return v;
}

// The reverse, for four matrices (Hopper and later).
template <bool TRANSPOSE>
DEVICE void store_matrices(u32 row, Bits<16> v) {
#define STORE(trans)                                                                                                   \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(v.word[0]), \
               "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]))
  if constexpr (TRANSPOSE)
    STORE(".trans");
  else
    STORE("");
#undef STORE
}

// d[0..3] += a * b: m16n8k16 for Half and BFloat, m16n8k8 for TF32, m16n8k32 for E4M3.
// Turing has Half alone, in two halves.
template <class T>
DEVICE void mma(float* d, Bits<16> a, u32 b0, u32 b1) {
#if ARCH >= 80
#define MMA(shape, type)                                                              \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (SAME<T, Half>)
    MMA("m16n8k16", "f16");
  else if constexpr (SAME<T, BFloat>)
    MMA("m16n8k16", "bf16");
  else if constexpr (SAME<T, E4M3>)
    MMA("m16n8k32", "e4m3");
  else
    MMA("m16n8k8", "tf32");
#undef MMA
#else
  static_assert(SAME<T, Half>);
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a.word[2 * i]), "r"(a.word[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

// ---- Barriers in shared memory, of 8 bytes. `barrier_wait` waits for the end of the phase with the given parity; on a
// new barrier, parity 1 passes at once.

#if ARCH >= 80
DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
#define WAIT(how)                                                                           \
  asm volatile("{ .reg .pred p; AGAIN: mbarrier." how                                       \
               "_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(barrier), \
               "r"(parity)                                                                  \
               : "memory")
  if constexpr (ARCH >= 90)
    WAIT("try");
  else
    WAIT("test");
#undef WAIT
}
#else
// Turing has none. There a barrier is a count of arrivals, which wraps after two phases, and the arrivals of one phase.
DEVICE void barrier_init(u32 barrier, int arrivals) { store_shared<8>(barrier, {0, u32(arrivals)}); }
DEVICE void barrier_arrive(u32 barrier) {
  const u32 last = 2 * load_shared<4>(barrier + 4).word[0] - 1;
  asm volatile("red.release.cta.shared.inc.u32 [%0], %1;" ::"r"(barrier), "r"(last) : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  const u32 arrivals = load_shared<4>(barrier + 4).word[0];
  for (u32 count = parity * arrivals; (count >= arrivals) == parity;)
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(count) : "r"(barrier) : "memory");
}
#endif
// Arrives, and keeps the phase open until the TMA has delivered `bytes`.
DEVICE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Arrives once this thread's earlier `copy_async`s have landed.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- Hopper: the TMA and warpgroup products.

// Stands between ordinary accesses to shared memory, loads too, and later ones of the TMA or wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// And between ordinary stores to global memory, once this thread has acquired them, and its later loads by the TMA.
DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Every tensor map has five axes, innermost first. Elements outside it load as zeros and are not stored.
struct Corner {
  int at[5];
};
DEVICE void tensor_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
DEVICE void tensor_load(u32 to, const TensorMap& map, Corner c, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
      : "memory");
}
DEVICE void tensor_store(const TensorMap& map, Corner c, u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(from),
               "l"(&map), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
               : "memory");
}
DEVICE void tensor_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until all but the newest PENDING_GROUPS of this thread's stores have read their shared memory.
template <int PENDING_GROUPS>
DEVICE void tensor_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// Collective. Moves registers between warpgroups; COUNT is the new number for each thread.
template <int COUNT>
DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING_GROUPS>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_GROUPS) : "memory");
}
// Stops the compiler from moving a use of an accumulator across a wgmma_wait.
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// What follows from the value is worked out again after this, rather than kept in registers from before.
template <class Word>
DEVICE void make_opaque(Word& value) {
  asm volatile("" : "+r"(value));
}

#ifdef WGMMA_SHAPES
// An operand list cannot be a template, so the stub spells it out. WGMMA_SHAPES(X, ...) is X(N, ...) for each number
// of columns N that the kernel uses. WGMMA_OPERANDS_N is "+f"(d[0]), "+f"(d[1]), ..., WGMMA_SUMS_N is "%3, %4, ...",
// and WGMMA_ROWS_N names the four operands after those.
#define WGMMA_OF(N, types, rows, transposes, ...)                                                   \
  if constexpr (N == 2 * SIZE - SPARE)                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N types \
                 " {" WGMMA_SUMS_##N "}, " rows(N) ", %1, p, 1, 1" transposes "; }"                 \
                 : "+l"(descriptor), "+l"(b), "+r"(add), WGMMA_OPERANDS_##N                         \
                 : __VA_ARGS__);
#define FROM_SHARED(N) "%0"
#define FROM_REGISTERS(N) "{" WGMMA_ROWS_##N "}"

// d = a * b + (add ? d : 0), for 64 rows, 2 * SIZE columns and 32 bytes of depth; a and b are matrix descriptors.
// It leaves the last SPARE columns alone.
template <class T, bool TRANSPOSE_A, bool TRANSPOSE_B, int SPARE = 0, int SIZE>
DEVICE void wgmma(float (&d)[SIZE], u64 descriptor, u64 b, int add) {
#define WGMMA(types, transposes) {WGMMA_SHAPES(WGMMA_OF, types, FROM_SHARED, transposes, )}
#define WGMMA_16_BIT(types)                 \
  if constexpr (TRANSPOSE_A && TRANSPOSE_B) \
    WGMMA(types, ", 1, 1")                  \
  else if constexpr (TRANSPOSE_A)           \
    WGMMA(types, ", 1, 0")                  \
  else if constexpr (TRANSPOSE_B)           \
    WGMMA(types, ", 0, 1")                  \
  else                                      \
    WGMMA(types, ", 0, 0")
  if constexpr (SAME<T, TF32>) {
    WGMMA("k8.f32.tf32.tf32", "");
  } else if constexpr (SAME<T, E4M3>) {
    WGMMA("k32.f32.e4m3.e4m3", "");
  } else if constexpr (SAME<T, Half>) {
    WGMMA_16_BIT("k16.f32.f16.f16");
  } else {
    WGMMA_16_BIT("k16.f32.bf16.bf16");
  }
#undef WGMMA_16_BIT
#undef WGMMA
}

// The same where each warp holds its 16 rows of `a` as for `mma`. They must stay until the product ends.
template <class T, int SPARE = 0, int SIZE>
DEVICE void wgmma_from_registers(float (&d)[SIZE], Bits<16> a, u64 b, int add = 1) {
  u64 descriptor = 0;  // only to keep the operands' numbers
#define WGMMA(types, transposes)                                                                            \
  WGMMA_SHAPES(WGMMA_OF, types, FROM_REGISTERS, transposes, "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), \
               "r"(a.word[3]))
  if constexpr (SAME<T, TF32>) {
    WGMMA("k8.f32.tf32.tf32", "");
  } else if constexpr (SAME<T, Half>) {
    WGMMA("k16.f32.f16.f16", ", 0");
  } else {
    WGMMA("k16.f32.bf16.bf16", ", 0");
  }
#undef WGMMA
}
#undef FROM_REGISTERS
#undef FROM_SHARED
#undef WGMMA_OF
#endif
