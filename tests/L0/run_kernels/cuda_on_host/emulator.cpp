// Runs each CUDA thread as a fiber. A warp runs as far ahead of the others as the barriers let it, and blocks
// take turns at going through their warps forwards and backwards, so a missing barrier gives wrong numbers.
// Blocks run one after another: this says nothing of races between them, of streams or of speed.
#include <sanitizer/common_interface_defs.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kStackBytes = 1 << 16;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* registers[5];
  ucontext_t* start;  // until it first runs
  const void* stack;
  size_t stack_bytes;
  State state;
  int barrier_line, shuffle_distance;
  uint64_t offered, received;
};

Fiber scheduler, fibers[kMaxThreads];
Fiber* current;
const std::function<void()>* kernel;
cudaError_t last_error = cudaSuccess;
std::string removed_barrier;

[[noreturn]] void fail(const char* message) {
  fprintf(stderr, "emulated CUDA: %s\n", message);
  abort();
}

[[noreturn]] __attribute__((noinline)) void jump_to(Fiber& fiber) {
  if (fiber.start) setcontext(std::exchange(fiber.start, nullptr));
  __builtin_longjmp(fiber.registers, 1);
}

// The builtins make no system call, unlike swapcontext, and ASan does not intercept them.
__attribute__((noinline)) void switch_fiber(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__builtin_setjmp(from.registers) == 0) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    jump_to(to);
  }
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void yield(State state) {
  current->state = state;
  switch_fiber(*current, scheduler);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;; yield(State::kDone)) (*kernel)();
}

void resume(int thread) {
  Fiber& fiber = *(current = &fibers[thread]);
  if (!fiber.stack) {
    static ucontext_t start;
    getcontext(fiber.start = &start);
    fiber.stack = start.uc_stack.ss_sp = malloc(kStackBytes);
    fiber.stack_bytes = start.uc_stack.ss_size = kStackBytes;
    makecontext(&start, fiber_main, 0);
  }
  threadIdx = dim3(thread % blockDim.x, thread / blockDim.x, 0);
  switch_fiber(scheduler, fiber);
}

// Until each of its threads is done or waits at a barrier.
void run_warp(int first, int lanes, bool backwards) {
  Fiber* warp = fibers + first;
  for (;;) {
    for (int i = 0; i < lanes; ++i)
      if (const int lane = backwards ? lanes - 1 - i : i; warp[lane].state == State::kReady) resume(first + lane);
    const auto shuffling = std::count_if(warp, warp + lanes, [](Fiber& f) { return f.state == State::kAtShuffle; });
    if (shuffling == 0) return;
    if (shuffling != kWarp) fail("only part of a warp reached a shuffle");
    for (int lane = 0; lane < kWarp; ++lane) {
      warp[lane].received = warp[lane ^ warp[lane].shuffle_distance].offered;
      warp[lane].state = State::kReady;
    }
  }
}

void run_block(int threads, bool backwards) {
  const int warps = (threads + kWarp - 1) / kWarp;
  do {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::kReady;
    for (int i = 0; i < warps; ++i) {
      const int first = (backwards ? warps - 1 - i : i) * kWarp;
      run_warp(first, std::min(kWarp, threads - first), backwards);
    }
    for (int thread = 1; thread < threads; ++thread)
      if (fibers[thread].state != fibers[0].state ||
          (fibers[0].state == State::kAtBarrier && fibers[thread].barrier_line != fibers[0].barrier_line))
        fail("only part of a block reached a barrier");
  } while (fibers[0].state != State::kDone);
}

}  // namespace

void emulate_launch(dim3 grid, dim3 block, const std::function<void()>& thread) {
  const uint64_t threads = uint64_t{block.x} * block.y;
  if (threads == 0 || threads > kMaxThreads || grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535) {
    last_error = cudaErrorInvalidConfiguration;
    return;
  }
  static bool backwards = false;
  const char* removed = getenv("REMOVED_BARRIER");  // as "file:line"
  removed_barrier = removed ? removed : "";
  gridDim = grid, blockDim = block, kernel = &thread;
  for (unsigned y = 0; y < grid.y; ++y)
    for (unsigned x = 0; x < grid.x; ++x) {
      blockIdx = dim3(x, y, 0);
      run_block(threads, backwards = !backwards);
    }
}

void emulate_barrier(const char* file, int line) {
  if (!removed_barrier.empty() && strrchr(file, '/') + 1 + (':' + std::to_string(line)) == removed_barrier) return;
  current->barrier_line = line;
  yield(State::kAtBarrier);
}

uint64_t emulate_shuffle(unsigned mask, uint64_t bits, int distance) {
  if (mask != 0xFFFFFFFFu || distance >= kWarp) fail("only shuffles within a full warp are emulated");
  current->offered = bits, current->shuffle_distance = distance;
  yield(State::kAtShuffle);
  return current->received;
}

// On a GPU the thread stops, and the error shows at some later call.
void emulate_assert(bool holds) {
  if (!holds) last_error = cudaErrorAssert;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

float __half2float(__half value) { return c10::Half(value.bits, c10::Half::from_bits()); }
__half2 __floats2half2_rn(float x, float y) { return {{c10::Half(x).x}, {c10::Half(y).x}}; }
__nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {c10::BFloat16(x).x, c10::BFloat16(y).x}; }
