// The scheduler. It runs a grid on one core: a block at a time, with a fiber for each thread.
//
// A fiber runs until it reaches a barrier or a warp-wide instruction. Each warp gets as far ahead
// of the others as the barriers allow, in shuffled order, so a missing barrier changes results.
#include "runtime.h"

#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "context.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

char* dynamic_shared;
unsigned dynamic_shared_bytes;

namespace {

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_SHARED_ARRAYS = 32;  // in one source file, with the dynamic one
constexpr size_t MAX_STATIC_SHARED_BYTES = 48 * 1024;
constexpr size_t SHARED_SPAN = 256 * 1024;        // whole pages that hold the largest shared array
constexpr int DYNAMIC = MAX_SHARED_ARRAYS - 1;    // the index of the dynamic shared array
constexpr size_t STACK_BYTES = 128 * 1024 + 320;  // a power of two would thrash the cache
constexpr int POISON = 0xff;                      // NaN in every floating-point type

using Instruction = void (*)(void* const*);

struct Fiber {
  Context context;
  Fiber* next;  // the warp's next lane to run, or `scheduler`; null until `context` is valid
  dim3 thread_index;
  int lane;
  int barrier_line;  // or DONE
  char* stack;
};
constexpr int DONE = -1;

// Its pages lie between two guard regions, and the array ends where they end.
struct SharedArray {
  char* pages;
  char* begin;  // null until the current launch uses it
  size_t byte_count;
};

Fiber fibers[MAX_THREADS], scheduler;
Fiber* current;
jmp_buf launch_exit;
const char* fault_message;
void (*running_kernel)(void* const*);
void* const* running_arguments;
SharedArray shared_arrays[MAX_SHARED_ARRAYS];
unsigned long long random_state;

// What the running warp's lanes have passed to execute_in_warp.
void* warp_operands[WARP_SIZE];
Instruction warp_instruction;
int arrived_count;

void handle_signal(int signal) {
  const bool is_guard_page = signal == SIGSEGV || signal == SIGBUS;  // macOS raises SIGBUS
  fail(is_guard_page ? "illegal address"
                     : "misaligned address, index out of bounds or division by zero");
}

// Switching straight to the warp's next lane, not through the scheduler, halves the switches.
inline void switch_to_next() {
  Fiber* const previous = current;
  current = previous->next;
  threadIdx = current->thread_index;
  switch_context(previous->context, current->context);
}

// Runs one thread of every block.
void run_fiber() {
  for (;;) {
    running_kernel(running_arguments);
    current->barrier_line = DONE;
    switch_to_next();
  }
}

void create_fiber(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = static_cast<char*>(malloc(STACK_BYTES));
  create_context(fiber.context, fiber.stack, STACK_BYTES, run_fiber);
  fiber.next = &scheduler;
}

// Runs a warp's lanes, in `order`, until each is at a barrier or done.
void run_warp(Fiber* lanes, const int* order) {
  Fiber* next = &scheduler;
  for (int i = 0; i < WARP_SIZE; ++i) lanes[order[i]].next = next, next = lanes + order[i];
  scheduler.next = next;
  for (;;) {
    arrived_count = 0;
    switch_to_next();
    if (arrived_count == 0) return;
    require(arrived_count == WARP_SIZE, "only part of a warp reached a warp-wide instruction");
    warp_instruction(warp_operands);
  }
}

// Fills `order` with a random permutation of 0 to count - 1.
void draw_permutation(int* order, int count) {
  for (int i = 0; i < count; ++i) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    const int other = (random_state >> 32) * (i + 1) >> 32;
    order[i] = order[other];
    order[other] = i;
  }
}

dim3 unravel(unsigned index, dim3 extent) {
  return {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

void run_block(int thread_count) {
  for (SharedArray& array : shared_arrays)
    if (array.begin) memset(array.begin, POISON, array.byte_count);
  reset_async_state(thread_count);
  int warp_order[MAX_THREADS / WARP_SIZE] = {}, lane_order[WARP_SIZE] = {};
  do {
    draw_permutation(warp_order, thread_count / WARP_SIZE);
    draw_permutation(lane_order, WARP_SIZE);
    for (int i = 0; i < thread_count / WARP_SIZE; ++i)
      run_warp(fibers + warp_order[i] * WARP_SIZE, lane_order);
    for (int i = 0; i < thread_count; ++i)
      require(fibers[i].barrier_line == fibers[0].barrier_line,
              "only part of a block reached a barrier");
  } while (fibers[0].barrier_line != DONE);
}

void run_grid() {
  static int* block_order;  // static, because a fault would leak it
  const unsigned thread_count = blockDim.x * blockDim.y * blockDim.z;
  const unsigned block_count = gridDim.x * gridDim.y * gridDim.z;
  require(thread_count && thread_count <= MAX_THREADS && block_count && gridDim.y < 65536 &&
              gridDim.z < 65536,
          "invalid launch configuration");
  require(thread_count % WARP_SIZE == 0, "only blocks of whole warps are emulated");
  for (unsigned i = 0; i < thread_count; ++i) {
    if (!fibers[i].next) create_fiber(fibers[i]);
    fibers[i].thread_index = unravel(i, blockDim);
    fibers[i].lane = i % WARP_SIZE;
  }
  current = &scheduler;
  block_order = static_cast<int*>(realloc(block_order, block_count * sizeof(int)));
  draw_permutation(block_order, block_count);
  for (unsigned i = 0; i < block_count; ++i) {
    blockIdx = unravel(block_order[i], gridDim);
    run_block(thread_count);
  }
}

// Places an array of `byte_count` poisoned bytes, after a poisoned margin.
void allocate_shared(SharedArray& array, size_t byte_count) {
  if (!array.pages) {
    void* mapping = mmap(0, 3 * SHARED_SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    array.pages = static_cast<char*>(mapping) + SHARED_SPAN;
    mprotect(array.pages, SHARED_SPAN, PROT_READ | PROT_WRITE);
  }
  constexpr size_t MARGIN = 4096;
  array.begin = array.pages + SHARED_SPAN - byte_count;
  array.byte_count = byte_count;
  memset(array.begin - MARGIN, POISON, MARGIN + byte_count);
}

}  // namespace

void fail(const char* message) {
  fault_message = message;
  discard_batch();
  for (Fiber& fiber : fibers) fiber.next = nullptr;  // they are suspended inside the kernel
  _longjmp(launch_exit, 1);
}

void synchronize_block(int line) {
  current->barrier_line = line;
  switch_to_next();
}

void execute_in_warp(void* operand, Instruction instruction) {
  if (arrived_count++ == 0) warp_instruction = instruction;
  require(instruction == warp_instruction, "only part of a warp reached a warp-wide instruction");
  warp_operands[current->lane] = operand;
  switch_to_next();
}

void* get_shared_memory(int declaration_index, unsigned long byte_count) {
  require(declaration_index < DYNAMIC, "more __shared__ declarations than the emulator supports");
  require(byte_count <= MAX_STATIC_SHARED_BYTES, "too much shared memory");
  SharedArray& array = shared_arrays[declaration_index];
  if (!array.begin) allocate_shared(array, byte_count);
  return array.begin;
}

const char* launch(void (*kernel)(void* const*), const LaunchRequest& request) {
  running_kernel = kernel;
  running_arguments = request.arguments;
  gridDim = request.grid;
  blockDim = request.block;
  random_state = request.seed * 0x9e3779b97f4a7c15;
  fault_message = nullptr;
  for (SharedArray& array : shared_arrays) array.begin = nullptr;
  allocate_shared(shared_arrays[DYNAMIC], request.shared_bytes);
  dynamic_shared = shared_arrays[DYNAMIC].begin;
  dynamic_shared_bytes = request.shared_bytes;

  // Guard pages raise the first two of these, and the compiler's checks the others.
  constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  constexpr int SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS;
  struct sigaction action = {}, previous_actions[SIGNAL_COUNT];
  action.sa_handler = handle_signal;
  action.sa_flags = SA_NODEFER;  // the handler never returns, so the signal must not stay blocked
  for (int i = 0; i < SIGNAL_COUNT; ++i) sigaction(SIGNALS[i], &action, &previous_actions[i]);
  if (!_setjmp(launch_exit)) run_grid();
  for (int i = 0; i < SIGNAL_COUNT; ++i) sigaction(SIGNALS[i], &previous_actions[i], nullptr);
  return fault_message;
}

}  // namespace emulator
