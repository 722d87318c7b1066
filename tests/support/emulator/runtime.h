// What the host version of ptx.cuh calls. It includes nothing, so that a kernel compiles quickly and sees no name that
// NVRTC would lack.

namespace emulator {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum class Element { half, bfloat, tf32, e4m3 };

// Each kernel's shared object exports one of these as `emulator_entry`.
struct Entry {
  void (*call)(const void* parameter);
  u64 parameter_bytes;
  int most_threads, resident_blocks;
};

struct Position {
  int thread, block, blocks;
};
extern Position position;

// Prints the message, the running thread and its stack, and ends the process.
void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// threads.cpp
void sync_block();
void sync_warp();
void sync_threads(int name, int count);
u32 shuffle(u32 value, int lane);
void set_registers(int count, bool more);

// memory.cpp
constexpr u32 SHARED_BASE = 1024;
void wait_for_predecessor();
void load_global(void* value, const void* from, int bytes);
void store_global(void* to, const void* value, int bytes);
void load_shared(void* value, u32 from, int bytes);
void store_shared(u32 to, const void* value, int bytes);
void fence_async_proxy();

// barriers.cpp
void barrier_init(u32 barrier, int arrivals);
void barrier_arrive(u32 barrier, int expected_bytes);
void barrier_wait(u32 barrier, u32 parity);

// copies.cpp
void copy_async(u32 to, const void* from, int bytes, bool wanted);
void copy_async_commit();
void copy_async_wait(int pending_groups);
void barrier_arrive_after_copies(u32 barrier);
void tensor_load(u32 to, const void* map, const int* corner, u32 barrier);
void tensor_store(const void* map, const int* corner, u32 from);
void tensor_store_commit();
void tensor_store_wait(int pending_groups);

// matrices.cpp
float half_to_float(u16 bits);
u32 round_to(Element type, float value);
void load_matrices(u32* words, u32 row, int count, bool transpose, bool every_row_valid);
void store_matrices(u32 row, u32* words, bool transpose);
void mma(Element type, float* d, const u32* a, const u32* b);
void wgmma_fence();
void wgmma(Element type, bool transpose_a, bool transpose_b, int columns, float* d, u64 a, u64 b, bool add,
           const u32* fragment = nullptr);
void wgmma_commit();
void wgmma_wait(int pending_groups);

}  // namespace emulator
