// Sums along an axis, and the standardization of rows.
#include "axis_reduce.cuh"

// y[outer, inner] = the float32 sum of x[outer, length, inner] along `length`, over `divisor`
template <typename T, typename Output, int VECTOR_SIZE>
__global__ void sum_axis(const AlignedArray<T, VECTOR_SIZE>* x, Output* y, float divisor,
                         AxisReduceLayout layout) {
  const AxisReducer reducer(layout);
  float sums[VECTOR_SIZE] = {};
  reducer.for_each<4>([&](int index) { return x[index]; },
                      [&](int, const AlignedArray<T, VECTOR_SIZE>& values) {
#pragma unroll
                        for (int k = 0; k < VECTOR_SIZE; ++k) sums[k] += values[k];
                      });
  reducer.finish(sums, 0.f, [&](int k, float sum) {
    y[reducer.get_output_index<VECTOR_SIZE>(k)] = Output(sum / divisor);
  });
}

// For each row of x[rows, length], with `weights` that sum to 1:
//   inverse_std = 1 / sqrt(weighted variance + min_variance)
//   y = (x - weighted mean) * inverse_std, then limit * tanh(y / limit) unless `limit` is 0
// A block takes a row, which its second and third passes find in L1. `length` is in vectors.
template <CHOICES(1, 4) int VECTOR_SIZE>
__global__ void standardize_rows(const AlignedArray<float, VECTOR_SIZE>* x,
                                 const AlignedArray<float, VECTOR_SIZE>* weights,
                                 float min_variance, float limit,
                                 AlignedArray<float, VECTOR_SIZE>* y, float* inverse_stds,
                                 int length) {
  using Vector = AlignedArray<float, VECTOR_SIZE>;
  constexpr int BATCH = 3;  // a 32x32 RGB image in one round of loads
  const int row_start = blockIdx.x * length;
  auto for_each_vector = [&](auto consume) {
    for (int first = threadIdx.x; first < length; first += BATCH * THREADS) {
      Vector values[BATCH], factors[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int index = min(first + i * THREADS, length - 1);
        values[i] = x[row_start + index];
        factors[i] = weights[index];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * THREADS < length) consume(first + i * THREADS, values[i], factors[i]);
    }
  };
  auto compute_weighted_sum = [&](auto get_term) {
    float sum = 0;
    for_each_vector([&](int, Vector values, Vector factors) {
#pragma unroll
      for (int k = 0; k < VECTOR_SIZE; ++k) sum += factors[k] * get_term(values[k]);
    });
    return block_sum(sum);
  };

  const float mean = compute_weighted_sum([](float value) { return value; });
  const float variance =
      compute_weighted_sum([&](float value) { return (value - mean) * (value - mean); });
  const float inverse_std = 1 / sqrtf(variance + min_variance);
  const float scale = limit == 0 ? inverse_std : inverse_std / limit;
  for_each_vector([&](int index, Vector values, Vector) {
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) {
      values[k] = (values[k] - mean) * scale;
      if (limit != 0) values[k] = limit * tanhf(values[k]);
    }
    y[row_start + index] = values;
  });
  if (threadIdx.x == 0) inverse_stds[blockIdx.x] = inverse_std;
}
