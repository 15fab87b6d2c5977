// Reductions of rows whose totals every thread of the row needs, as in a norm or a softmax.
#pragma once
#include "reduce.cuh"

struct RowLayout {
  int row_count;
  int length;
  FastDivmod lanes;  // threads that share a row: a power of two up to 32, or THREADS
};

// One thread's part of a row. A kernel's later passes over the row find it in L1.
struct RowReducer {
  int row, lane, lanes, length;

  // A thread past the last row has no elements, but takes part in the shuffles.
  __device__ explicit RowReducer(const RowLayout& layout) : lanes(layout.lanes.value) {
    const Divmod thread = divmod(threadIdx.x, layout.lanes);
    const int index = blockIdx.x * (THREADS >> layout.lanes.shift) + thread.quotient;
    row = min(index, layout.row_count - 1), lane = thread.remainder;
    length = index < layout.row_count ? layout.length : 0;
  }

  // Calls consume(index, load(index)) for this thread's indices in the row, four loads at a time.
  template <typename Load, typename Consume>
  __device__ __forceinline__ void for_each(Load load, Consume consume) const {
    constexpr int BATCH = 4;
    for (int first = lane; first < length; first += BATCH * lanes) {
      decltype(load(0)) loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) loaded[i] = load(min(first + i * lanes, length - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * lanes < length) consume(first + i * lanes, loaded[i]);
    }
  }

  // Returns the row's total to each of its threads. Every thread of the block must call this.
  template <typename Combine>
  __device__ __forceinline__ float reduce(float value, Combine combine) const {
    for (int distance = min(lanes, 32) / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return lanes == THREADS ? combine_warps(value, combine) : value;
  }

  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
};
