// Multiplication by a sparse matrix along one axis: interpolation, padding and adaptive pooling.
#include "common.cuh"

// y[outer, i, inner] = the sum over taps t of weights[t, i] * x[outer, indices[t, i], inner], in
// float32. A thread for each of y's `count` vectors, in which `inner_size` is counted too.
template <typename T, int VECTOR_SIZE>
__global__ void resample_axis(const AlignedArray<T, VECTOR_SIZE>* x, const int* indices,
                              const float* weights, AlignedArray<T, VECTOR_SIZE>* y, int tap_count,
                              int input_length, FastDivmod output_length, FastDivmod inner_size,
                              int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const Divmod inner = divmod(index, inner_size), position = divmod(inner.quotient, output_length);
  x += position.quotient * input_length * inner_size.value + inner.remainder;
  AlignedArray<T, VECTOR_SIZE> values;
  float sums[VECTOR_SIZE] = {};
#pragma unroll 2
  for (int tap = 0; tap < tap_count; ++tap) {
    const int entry = tap * output_length.value + position.remainder;
    values = x[indices[entry] * inner_size.value];
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) sums[k] += weights[entry] * values[k];
  }
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) values[k] = T(sums[k]);
  y[index] = values;
}
