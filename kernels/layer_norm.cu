// Layer norm of x[rows, channels], with float32 statistics. A layout's `length` counts vectors.
#include "axis_reduce.cuh"
#include "row_reduce.cuh"

// A row's mean, and 1 / sqrt(variance + eps).
using RowStatistics = AlignedArray<float, 2>;

template <int N>
__device__ __forceinline__ AlignedArray<float, N> load_or_fill(
    const AlignedArray<float, N>* array, int index, float fill_value) {
  if (array) return array[index];
  AlignedArray<float, N> values;
#pragma unroll
  for (int k = 0; k < N; ++k) values[k] = fill_value;
  return values;
}

// y = (x - mean) * inverse_std * weight + bias. The variance is summed about the mean, in a second
// pass, so that a large mean costs it no digits.
template <typename T, CHOICES(1, 4) int VECTOR_SIZE>
__global__ void layer_norm(const AlignedArray<T, VECTOR_SIZE>* x,
                           OPTIONAL const AlignedArray<float, VECTOR_SIZE>* weight,
                           OPTIONAL const AlignedArray<float, VECTOR_SIZE>* bias, float eps,
                           AlignedArray<T, VECTOR_SIZE>* y, AlignedArray<float, 2>* statistics,
                           RowLayout layout) {
  using Values = AlignedArray<T, VECTOR_SIZE>;
  const RowReducer reducer(layout);
  const int start = reducer.row * layout.length;
  const auto load = [&](int index) { return x[start + index]; };
  const auto compute_mean = [&](auto get_term) {
    float sum = 0;
    reducer.for_each(load, [&](int, Values values) {
#pragma unroll
      for (int k = 0; k < VECTOR_SIZE; ++k) sum += get_term(values[k]);
    });
    return reducer.sum(sum) / (layout.length * VECTOR_SIZE);
  };
  const float mean = compute_mean([](float value) { return value; });
  const float variance = compute_mean([&](float value) { return (value - mean) * (value - mean); });
  const float inverse_std = 1 / sqrtf(variance + eps);
  reducer.for_each(load, [&](int index, Values values) {
    const auto scale = load_or_fill(weight, index, 1), shift = load_or_fill(bias, index, 0);
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k)
      values[k] = T((values[k] - mean) * inverse_std * scale[k] + shift[k]);
    y[start + index] = values;
  });
  if (reducer.lane == 0 && reducer.length) statistics[reducer.row] = {mean, inverse_std};
}

template <typename T, int N>
struct GradientAndInput {
  AlignedArray<T, N> grad, x;
};

// With g = y_grad * weight and n = (x - mean) * inverse_std,
// x_grad = (g - mean(g) - n * mean(g * n)) * inverse_std.
template <typename T, CHOICES(1, 4) int VECTOR_SIZE>
__global__ void layer_norm_backward(const AlignedArray<T, VECTOR_SIZE>* y_grad,
                                    const AlignedArray<T, VECTOR_SIZE>* x,
                                    OPTIONAL const AlignedArray<float, VECTOR_SIZE>* weight,
                                    const AlignedArray<float, 2>* statistics,
                                    AlignedArray<T, VECTOR_SIZE>* x_grad, RowLayout layout) {
  using Inputs = GradientAndInput<T, VECTOR_SIZE>;
  const RowReducer reducer(layout);
  const int start = reducer.row * layout.length, channels = layout.length * VECTOR_SIZE;
  const float mean = statistics[reducer.row][0], inverse_std = statistics[reducer.row][1];
  const auto load = [&](int index) { return Inputs{y_grad[start + index], x[start + index]}; };
  float sum = 0, projection = 0;
  reducer.for_each(load, [&](int index, Inputs inputs) {
    const auto scale = load_or_fill(weight, index, 1);
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) {
      sum += inputs.grad[k] * scale[k];
      projection += inputs.grad[k] * scale[k] * ((inputs.x[k] - mean) * inverse_std);
    }
  });
  const float mean_grad = reducer.sum(sum) / channels;
  const float slope = reducer.sum(projection) / channels * inverse_std;
  reducer.for_each(load, [&](int index, Inputs inputs) {
    const auto scale = load_or_fill(weight, index, 1);
    AlignedArray<T, VECTOR_SIZE> values;
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) {
      const float centered_grad = inputs.grad[k] * scale[k] - mean_grad;
      values[k] = T((centered_grad - (inputs.x[k] - mean) * slope) * inverse_std);
    }
    x_grad[start + index] = values;
  });
}

struct AffineGradients {
  float weight, bias;

  __device__ AffineGradients operator+(AffineGradients other) const {
    return {weight + other.weight, bias + other.bias};
  }
};

// The sums over rows of y_grad * n and of y_grad. `layout` is for [1, rows, channels].
template <typename T, int VECTOR_SIZE>
__global__ void layer_norm_wgrad(const AlignedArray<T, VECTOR_SIZE>* y_grad,
                                 const AlignedArray<T, VECTOR_SIZE>* x,
                                 const AlignedArray<float, 2>* statistics, float* weight_grad,
                                 float* bias_grad, AxisReduceLayout layout) {
  struct Loaded {
    GradientAndInput<T, VECTOR_SIZE> inputs;
    RowStatistics statistics;
  };
  const AxisReducer reducer(layout);
  AffineGradients sums[VECTOR_SIZE] = {};
  reducer.for_each<4>(
      [&](int index) {
        const int row = divmod(index, layout.shape.inner).quotient;
        return Loaded{{y_grad[index], x[index]}, statistics[row]};
      },
      [&](int, const Loaded& loaded) {
#pragma unroll
        for (int k = 0; k < VECTOR_SIZE; ++k) {
          const float grad = loaded.inputs.grad[k];
          const float centered = loaded.inputs.x[k] - loaded.statistics[0];
          sums[k] = sums[k] + AffineGradients{grad * centered * loaded.statistics[1], grad};
        }
      });
  reducer.finish(sums, AffineGradients{}, [&](int k, AffineGradients total) {
    const int channel = reducer.get_output_index<VECTOR_SIZE>(k);
    weight_grad[channel] = total.weight, bias_grad[channel] = total.bias;
  });
}
