// Global and shared memory. AddressSanitizer sees the kernel's own pointers; accesses through ptx.cuh are checked here.

#include <algorithm>
#include <cstdint>

#include "machine.h"

namespace emulator {
namespace {

// What is known about 8 bytes of shared memory.
struct Cell {
  u32 fences_before_store;   // the value of `fences` at the last ordinary store
  u32 fences_before_access;  // and at the last ordinary load or store
  bool is_barrier;
};

std::vector<char> shared;
std::vector<Cell> cells;
u32 fences;  // by any thread: this finds a fence that is missing, but not one in the wrong thread
bool predecessor_done;

// Shared accesses are at most 16 bytes wide, so they cover the first cell and perhaps the next.
Cell* check_shared(u32 address, int bytes, const char* verb) {
  u32 offset = address - SHARED_BASE;
  if (offset >= shared.size() || offset + bytes > shared.size())
    fail("%s %d bytes at offset %d of shared memory, which has %zu", verb, bytes, int(offset), shared.size());
  if (offset & (bytes - 1)) fail("%s %d bytes at the misaligned offset %u of shared memory", verb, bytes, offset);
  Cell* cell = &cells[offset / 8];
  if (cell[0].is_barrier || cell[bytes / 16].is_barrier) fail("%s a barrier's memory, at offset %u", verb, offset);
  return cell;
}

}  // namespace

void reset_memory() {
  shared.assign(job.shared_bytes, POISON);
  cells.assign(job.shared_bytes / 8 + 1, {});
  fences = 1;
  predecessor_done = job.capability < 90;
}

void wait_for_predecessor() { predecessor_done = true; }
void fence_async_proxy() { fences++; }

void check_global(const void* address, u64 bytes, int alignment, bool write) {
  const char* verb = write ? "writes" : "reads";
  if (!predecessor_done) fail("%s global memory before wait_for_predecessor", verb);
  auto offset_in = [&](const Buffer& buffer) { return intptr_t(address) - intptr_t(buffer.start); };
  for (const Buffer& buffer : job.buffers) {
    long offset = offset_in(buffer);
    if (offset < 0 || offset + bytes > buffer.bytes) continue;
    if (write && !buffer.writable) fail("writes to %s", buffer.name.c_str());
    if (uintptr_t(address) & (alignment - 1))
      fail("%s %llu bytes at the misaligned byte %ld of %s", verb, bytes, offset, buffer.name.c_str());
    return;
  }
  auto distance = [&](const Buffer& buffer) {
    return std::max(-offset_in(buffer), offset_in(buffer) - long(buffer.bytes));
  };
  const Buffer& nearest = *std::min_element(job.buffers.begin(), job.buffers.end(),
                                            [&](auto& a, auto& b) { return distance(a) < distance(b); });
  fail("%s %llu bytes out of bounds at %p; the nearest array is %s, where that is byte %ld of %llu", verb, bytes,
       address, nearest.name.c_str(), offset_in(nearest), nearest.bytes);
}

const char* shared_to_read(u32 address, int bytes, Proxy proxy) {
  Cell* cell = check_shared(address, bytes, "reads");
  if (proxy == Proxy::generic) cell[0].fences_before_access = cell[bytes / 16].fences_before_access = fences;
  if (proxy == Proxy::async && std::max(cell[0].fences_before_store, cell[bytes / 16].fences_before_store) == fences)
    fail("no fence_async_proxy since the store to offset %u of shared memory", address - SHARED_BASE);
  return &shared[address - SHARED_BASE];
}

char* shared_to_write(u32 address, int bytes, Proxy proxy) {
  const Cell* cell = check_shared(address, bytes, "writes");
  if (proxy == Proxy::async && std::max(cell[0].fences_before_access, cell[bytes / 16].fences_before_access) == fences)
    fail("no fence_async_proxy since the access to offset %u of shared memory", address - SHARED_BASE);
  return &shared[address - SHARED_BASE];
}

void reserve_for_barrier(u32 address) { check_shared(address, 8, "initialises")->is_barrier = true; }

void load_global(void* value, const void* from, int bytes) {
  check_global(from, bytes, bytes, false);
  copy_word(value, from, bytes);
}

void store_global(void* to, const void* value, int bytes) {
  check_global(to, bytes, bytes, true);
  copy_word(to, value, bytes);
}

void load_shared(void* value, u32 from, int bytes) { copy_word(value, shared_to_read(from, bytes), bytes); }

void store_shared(u32 to, const void* value, int bytes) {
  Cell* cell = check_shared(to, bytes, "writes");
  cell[0] = cell[bytes / 16] = {fences, fences};
  copy_word(&shared[to - SHARED_BASE], value, bytes);
}

}  // namespace emulator
