// The interface between compiled kernels and the emulator's runtime library.
#pragma once

struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Mirrored by `LaunchRequest` in compiler.py.
struct LaunchRequest {
  dim3 grid, block;
  unsigned seed;  // of the order in which blocks, warps and lanes run
  unsigned shared_bytes;
  int argument_count;
  void* const* arguments;
  const int* argument_sizes;
};

// Runs every thread of the grid. Returns the error message of a fault, or null.
const char* launch(void (*kernel)(void* const*), const LaunchRequest& request);

// Aborts the launch, which returns `message`.
[[noreturn]] void fail(const char* message);

inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

// A block-wide barrier. All threads must arrive from the same source `line`.
void synchronize_block(int line);

// Waits for all 32 lanes, then calls `instruction` once with their operands, in lane order.
void execute_in_warp(void* operand, void (*instruction)(void* const* operands));

// Between these, a lane may only pass the results of ldmatrix to mma, and may not wait or read its
// accumulators. The warp then switches lanes once, instead of at each instruction.
void begin_batch();
void end_batch();
void discard_batch();

// Returns the block's memory for one `__shared__` declaration: initially NaN, and followed by a
// guard page.
void* get_shared_memory(int declaration_index, unsigned long byte_count);
extern char* dynamic_shared;
extern unsigned dynamic_shared_bytes;

// Asynchronous instructions (async.cpp) complete only when their thread waits for them: the
// latest that a GPU allows.
struct Wgmma {
  float* accumulators;
  int columns;
  unsigned long long a, b;  // descriptors
  bool is_transposed;
};
void reset_async_state(int thread_count);
void finish_copies(int pending_groups);
void start_wgmma(const Wgmma& wgmma);
void finish_wgmmas(int pending_groups);

constexpr unsigned SHARED_BASE = 1024;  // a GPU reserves the addresses below it

// Returns the 16 bytes at a shared-memory address, which must be aligned and in dynamic memory.
inline char* resolve_shared(unsigned address) {
  require(address % 16 == 0, "misaligned address in shared memory");
  require(address - SHARED_BASE < dynamic_shared_bytes, "address outside shared memory");
  return dynamic_shared + (address - SHARED_BASE);
}

// The value of each float16 bit pattern.
extern float half_values[65536];

}  // namespace emulator
