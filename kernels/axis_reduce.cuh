// Reduction of x[outer, length, inner] along `length`, in an order that depends only on the shape.
#pragma once
#include "reduce.cuh"

// Sizes are in vectors. A vector lies along `inner` or, if that has size 1, along `length`.
struct AxisShape {
  int outer;
  FastDivmod length;
  FastDivmod inner;
  bool is_vector_along_length;
};

// A block has `lanes` threads along `inner`, `slices` along `length`, and the rest along `outer`.
// The grid's y axis splits `length` further. `lanes` and `slices` are powers of two.
struct AxisReduceLayout {
  AxisShape shape;
  FastDivmod lanes;
  FastDivmod slices;
  FastDivmod inner_tiles;
  OPTIONAL float* partial_sums;  // if `length` is split: a state for each split and output element
  OPTIONAL int* counters;        // if `length` is split: a zero for each blockIdx.x
};

// One thread's part of the reduction.
struct AxisReducer {
  const AxisReduceLayout layout;
  const int length = layout.shape.length.value, inner_count = layout.shape.inner.value;
  int outer, inner, slice;
  bool is_active;

  __device__ explicit AxisReducer(const AxisReduceLayout& layout) : layout(layout) {
    const Divmod lane = divmod(threadIdx.x, layout.lanes);
    const Divmod row = divmod(lane.quotient, layout.slices);
    const Divmod tile = divmod(blockIdx.x, layout.inner_tiles);
    const int rows_per_block = THREADS >> (layout.lanes.shift + layout.slices.shift);
    outer = tile.quotient * rows_per_block + row.quotient;
    inner = tile.remainder * layout.lanes.value + lane.remainder;
    slice = row.remainder;
    is_active = outer < layout.shape.outer && inner < inner_count;
  }

  // Call consume(index, load(index)) for each of this thread's vectors, BATCH loads at a time.
  template <int BATCH, typename Load, typename Consume>
  __device__ __forceinline__ void for_each(Load load, Consume consume) const {
    if (!is_active) return;
    const int step = gridDim.y * layout.slices.value;
    auto get_index = [&](int position) {
      return (outer * length + min(position, length - 1)) * inner_count + inner;
    };
    const int start = blockIdx.y * layout.slices.value + slice;
    for (int first = start; first < length; first += BATCH * step) {
      decltype(load(0)) loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) loaded[i] = load(get_index(first + i * step));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * step < length) consume(get_index(first + i * step), loaded[i]);
    }
  }

  // The index of element `k` of this thread's vector in y[outer, planes, inner], at `plane`.
  template <int N>
  __device__ __forceinline__ int get_output_index(int k, int plane = 0, int planes = 1) const {
    const int row = outer * planes + plane;
    return layout.shape.is_vector_along_length ? row : (row * inner_count + inner) * N + k;
  }

  // Merge all threads' states with +, and call store(k, total) once for each output element.
  // Every thread of the block must call this.
  template <typename State, int N, typename Store>
  __device__ __forceinline__ void finish(State (&states)[N], State identity, Store store) const {
    merge_slices(states);
    if (gridDim.y > 1) {
      auto get_partials = [&](int split) {
        return reinterpret_cast<State*>(layout.partial_sums) +
               ((split * layout.shape.outer + outer) * inner_count + inner) * N;
      };
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (is_active && slice == 0) get_partials(blockIdx.y)[k] = states[k];
        states[k] = identity;
      }
      if (!is_last_block(layout.counters + blockIdx.x, gridDim.y)) return;
      if (is_active)
        for (int split = slice; split < gridDim.y; split += layout.slices.value)
#pragma unroll
          for (int k = 0; k < N; ++k) states[k] = states[k] + get_partials(split)[k];
      merge_slices(states);
    }
    if (!is_active || slice > 0) return;
    if (layout.shape.is_vector_along_length) {
#pragma unroll
      for (int k = 1; k < N; ++k) states[0] = states[0] + states[k];
      store(0, states[0]);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) store(k, states[k]);
    }
  }

  // Leave the block's totals in slice 0. A step reads only entries that it doesn't write, and no
  // later step writes them, so one barrier for each is enough.
  template <typename State, int N>
  __device__ __forceinline__ void merge_slices(State (&states)[N]) const {
    __shared__ State exchange[N][THREADS];
    for (int half = layout.slices.value / 2; half > 0; half /= 2) {
      if (half <= slice && slice < 2 * half)
#pragma unroll
        for (int k = 0; k < N; ++k) exchange[k][threadIdx.x] = states[k];
      __syncthreads();
      if (slice < half)
#pragma unroll
        for (int k = 0; k < N; ++k)
          states[k] = states[k] + exchange[k][threadIdx.x + half * layout.lanes.value];
    }
  }
};
