// Reductions with a fixed order of additions, so that a run can be repeated bit for bit.
#pragma once
#include "common.cuh"

// Sums over the lanes of a warp that are equal modulo `stride`, a power of two. Each gets its sum.
__device__ __forceinline__ float warp_sum(float value, int stride = 1) {
  for (int distance = 16; distance >= stride; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ __forceinline__ float warp_max(float value, int stride = 1) {
  for (int distance = 16; distance >= stride; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Combines one value from each warp. Every thread of the block must call this, and gets the total.
template <typename Combine>
__device__ __forceinline__ float combine_warps(float value, Combine combine) {
  __shared__ float warp_totals[THREADS / 32];
  if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = value;
  __syncthreads();
  float total = warp_totals[0];
  for (int warp = 1; warp < THREADS / 32; ++warp) total = combine(total, warp_totals[warp]);
  __syncthreads();  // before a second call overwrites them
  return total;
}

__device__ __forceinline__ float block_sum(float value) {
  return combine_warps(warp_sum(value), [](float a, float b) { return a + b; });
}

// Whether this block is the last of `block_count` to call this with `counter`, which starts at 0.
// That block sees all that the others wrote before the call, so it can finish a reduction with no
// second launch. Every thread of the block must call this.
__device__ __forceinline__ bool is_last_block(int* counter, int block_count) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(counter, 1) == block_count - 1;
    __threadfence();
    if (is_last) *counter = 0;  // so that the launch can be repeated
  }
  return __syncthreads_or(is_last);
}

// One launch can serve a list of up to 256 tasks, sorted by `first_block`. Returns this block's.
template <typename List>
__device__ __forceinline__ const auto& find_task(const List& tasks) {
  int index = 0;
  for (int step = 128; step > 0; step /= 2)
    if (index + step < tasks.count && tasks.items[index + step].first_block <= blockIdx.x)
      index += step;
  return tasks.items[index];
}
