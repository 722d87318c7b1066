// A block's threads as coroutines, and the instructions at which they meet.

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>

#include "machine.h"

namespace emulator {

Position position;

namespace {

constexpr int STACK_BYTES = (256 << 10) + 320;  // not a power of two, which would put all stacks in the same cache sets
constexpr int NAMED_BARRIERS = 16, REGISTER_FILE = 65536;

// swapcontext makes system calls, so ucontext only starts a coroutine, and GCC's built-in jumps do the switching.
struct Context {
  void* jump[5];
  bool started;
};

struct Thread {
  Context context;
  bool alive;
  const char* waits_for;
  long detail;
};

struct Meeting {
  int alive, arrived;
  long round;
  const char* what;
  Waiters waiters;
};

struct NamedBarrier {
  std::string what;
  int arrived, count;
  Waiters waiters;
};

Context scheduler = {{}, true};
Thread threads[MOST_THREADS];
void* operands_of[MOST_THREADS];
std::vector<int> ready;  // a stack

Meeting warps[MOST_THREADS / WARP], warpgroups[MOST_THREADS / WARPGROUP], whole_block;
NamedBarrier named_barriers[NAMED_BARRIERS];

int registers[MOST_THREADS / WARPGROUP], free_registers;  // for each thread of a warpgroup
Waiters register_waiters;

void thread_main();

[[gnu::noipa]] void jump_to(Context& to) {
  if (to.started) __builtin_longjmp(to.jump, 1);
  to.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  start.uc_stack.ss_size = STACK_BYTES - (position.thread % 64) * 320;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

// Runs the next thread that is ready, or else the scheduler.
[[gnu::noipa]] void switch_from(Context& from) {
  if (__builtin_setjmp(from.jump)) return;
  if (ready.empty()) jump_to(scheduler);
  position.thread = ready.back();
  ready.pop_back();
  jump_to(threads[position.thread].context);
}

Meeting& meeting_of(int size) {
  return size == WARP        ? warps[position.thread / WARP]
         : size == WARPGROUP ? warpgroups[position.thread / WARPGROUP]
                             : whole_block;
}

// One coroutine is the same thread of every block.
void thread_main() {
  for (Thread& self = threads[position.thread];; switch_from(self.context)) {
    job.entry.call(job.parameter);
    self.alive = false;
    operands_of[position.thread] = nullptr;
    for (int size : {WARP, WARPGROUP, MOST_THREADS}) {
      Meeting& meeting = meeting_of(size);
      if (--meeting.alive == meeting.arrived) wake(meeting.waiters);
    }
  }
}

void report_deadlock() {
  auto state = [](int i) -> std::string {
    const Thread& thread = threads[i];
    if (!thread.alive) return "exited";
    return std::string("waiting at ") + thread.waits_for +
           (thread.detail < 0 ? "" : " " + std::to_string(thread.detail));
  };
  std::string report;
  for (int first = 0, end = 1; first < job.threads; first = end++) {
    while (end < job.threads && state(end) == state(first)) end++;
    report += "\n  threads " + std::to_string(first) + "-" + std::to_string(end - 1) + ": " + state(first);
  }
  fail("deadlock:%s%s", report.c_str(), describe_barriers().c_str());
}

}  // namespace

void sleep_on(Waiters& waiters, const char* what, long detail) {
  Thread& self = threads[position.thread];
  self.waits_for = what, self.detail = detail;
  waiters.push_back(position.thread);
  switch_from(self.context);
}

void wake(Waiters& waiters) {
  ready.insert(ready.end(), waiters.begin(), waiters.end());
  waiters.clear();
}

void wake_and_yield(Waiters& waiters) {
  if (waiters.empty() || position.thread < 0) return wake(waiters);
  ready.push_back(position.thread);
  wake(waiters);
  switch_from(threads[position.thread].context);
}

void meet(int size, const char* what, void* operands, Perform perform, bool all) {
  Meeting& meeting = meeting_of(size);
  if (meeting.arrived++ && meeting.what != what && strcmp(meeting.what, what))
    fail("%s, while other threads that it needs are at %s", what, meeting.what);
  meeting.what = what;
  operands_of[position.thread] = operands;
  for (long round = meeting.round; round == meeting.round;) {
    if (meeting.arrived < meeting.alive) {
      sleep_on(meeting.waiters, what);
      continue;
    }
    if (all && meeting.alive < size) fail("%s needs %d threads, but only %d are alive", what, size, meeting.alive);
    meeting.arrived = 0;
    if (perform) perform(operands_of + position.thread / size * size);
    meeting.round++;
    wake(meeting.waiters);
  }
}

void run_block() {
  auto open = [](Meeting* meetings, int size) {
    for (int first = 0; first < job.threads; first += size)
      meetings[first / size].alive = std::min(size, job.threads - first);
  };
  open(warps, WARP), open(warpgroups, WARPGROUP), open(&whole_block, MOST_THREADS);
  int per_thread = std::min(256, REGISTER_FILE / job.entry.most_threads / job.entry.resident_blocks / 8 * 8);
  std::fill(std::begin(registers), std::end(registers), per_thread);
  free_registers = 0;
  reset_memory();
  for (int i = 0; i < job.threads; i++) {
    threads[i].alive = true;
    ready.push_back(position.block % 2 ? i : job.threads - 1 - i);  // odd blocks start from their last thread
  }
  do {
    if (!ready.empty()) switch_from(scheduler);
    position.thread = -1;
  } while (deliver_one());
  if (whole_block.alive) report_deadlock();
  finish_barriers(), finish_copies(), finish_products();
}

void sync_block() { meet(MOST_THREADS, "sync_block"); }
void sync_warp() { meet(WARP, "sync_warp"); }

// A warp counts as 32 threads, however many of them have exited.
void sync_threads(int name, int count) {
  if (name < 0 || name >= NAMED_BARRIERS || count <= 0 || count % WARP) fail("sync_threads(%d, %d)", name, count);
  int arguments[] = {name, count};
  std::string& what = named_barriers[name].what;
  if (what.empty()) what = "sync_threads " + std::to_string(name);
  meet(WARP, what.c_str(), arguments, [](void* const* lanes) {
    const int* mine = static_cast<int*>(lanes[position.thread % WARP]);
    for (int lane = 0; lane < WARP; lane++)
      if (lanes[lane] && memcmp(lanes[lane], mine, 2 * sizeof(int))) fail("a warp's lanes disagree on sync_threads");
    NamedBarrier& barrier = named_barriers[mine[0]];
    if (barrier.arrived && barrier.count != mine[1])
      fail("sync_threads(%d, %d), where others count %d", mine[0], mine[1], barrier.count);
    barrier.count = mine[1];
    barrier.arrived = (barrier.arrived + WARP) % barrier.count;
    barrier.arrived ? sleep_on(barrier.waiters, barrier.what.c_str()) : wake(barrier.waiters);
  });
}

u32 shuffle(u32 value, int lane) {
  struct Lane {
    u32 given, taken;
    int source;
  } mine = {value, 0, lane & (WARP - 1)};
  meet(WARP, "shuffle", &mine, [](void* const* lanes) {
    for (int i = 0; i < WARP; i++) {
      if (auto* taker = static_cast<Lane*>(lanes[i])) {
        if (!lanes[taker->source]) fail("shuffle from lane %d, which has exited", taker->source);
        taker->taken = static_cast<Lane*>(lanes[taker->source])->given;
      }
    }
  });
  return mine.taken;
}

// The block starts with all the registers that its launch bounds allow, and a claim waits for others' releases.
void set_registers(int count, bool more) {
  int held = registers[position.thread / WARPGROUP];
  if (count % 8 || count < 24 || count > 256 || (more ? count < held : count > held))
    fail("cannot %s from %d registers to %d", more ? "go up" : "go down", held, count);
  meet_all(WARPGROUP, "a change of registers", &count, [](void* const* counts) {
    int wanted = *static_cast<int*>(counts[0]), &held = registers[position.thread / WARPGROUP];
    while (wanted - held > free_registers) sleep_on(register_waiters, "claim_registers", wanted);
    free_registers -= wanted - held;
    held = wanted;
    wake(register_waiters);
  });
}

}  // namespace emulator
