// The global pooling and sigmoid gates of squeeze-and-excitation and CBAM attention, with their
// gradients, on x[outer, length, inner]. What is reduced along `length` (statistics, logits and
// their gradients) is float32. All are memory-bound, and a thread moves one vector at a time.
#include "axis_reduce.cuh"

// A position in y[outer, planes, inner], which is broadcast along `length`.
template <int VECTOR_SIZE>
struct ReducedPosition {
  int outer, inner;
  AxisShape shape;

  // The position that the vector x[index] is reduced to.
  __device__ static ReducedPosition from_index(int index, const AxisShape& shape) {
    const Divmod row = divmod(index, shape.inner);
    return {divmod(row.quotient, shape.length).quotient, row.remainder, shape};
  }

  // Load a value for each element of a vector of x.
  __device__ AlignedArray<float, VECTOR_SIZE> load(const float* y, int plane = 0,
                                                   int planes = 1) const {
    using Vector = AlignedArray<float, VECTOR_SIZE>;
    const int row = outer * planes + plane;
    if (!shape.is_vector_along_length)
      return reinterpret_cast<const Vector*>(y)[row * shape.inner.value + inner];
    Vector values;
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) values[k] = y[row];
    return values;
  }
};

struct Statistics {
  float sum, maximum, tie_count;

  __device__ Statistics operator+(Statistics other) const {
    // Not fmaxf, which would drop a NaN.
    const float larger = (maximum > other.maximum) | isnan(maximum) ? maximum : other.maximum;
    return {sum + other.sum, larger,
            (maximum == larger ? tie_count : 0) + (other.maximum == larger ? other.tie_count : 0)};
  }
};

// y[outer, 0, inner] = the mean, y[outer, 1, inner] = the maximum, and tie_counts[outer, inner] =
// how many values equal the maximum
template <typename T, int VECTOR_SIZE>
__global__ void global_pool(const AlignedArray<T, VECTOR_SIZE>* x, float* y, float* tie_counts,
                            float divisor, AxisReduceLayout layout) {
  const AxisReducer reducer(layout);
  const Statistics empty = {0, -INFINITE, 0};
  Statistics statistics[VECTOR_SIZE];
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) statistics[k] = empty;
  reducer.for_each<4>([&](int index) { return x[index]; },
                      [&](int, const AlignedArray<T, VECTOR_SIZE>& values) {
#pragma unroll
                        for (int k = 0; k < VECTOR_SIZE; ++k)
                          statistics[k] = statistics[k] + Statistics{values[k], values[k], 1};
                      });
  reducer.finish(statistics, empty, [&](int k, Statistics total) {
    y[reducer.get_output_index<VECTOR_SIZE>(k, 0, 2)] = total.sum / divisor;
    y[reducer.get_output_index<VECTOR_SIZE>(k, 1, 2)] = total.maximum;
    tie_counts[reducer.get_output_index<VECTOR_SIZE>(k)] = total.tie_count;
  });
}

// Equal maxima share their gradient. `mean_weight` is 1 over the length in elements.
template <typename T, int VECTOR_SIZE>
__global__ void global_pool_backward(const float* y_grad, const AlignedArray<T, VECTOR_SIZE>* x,
                                     const float* y, const float* tie_counts, float mean_weight,
                                     AlignedArray<T, VECTOR_SIZE>* x_grad, AxisShape shape,
                                     int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const auto position = ReducedPosition<VECTOR_SIZE>::from_index(index, shape);
  AlignedArray<T, VECTOR_SIZE> values = x[index];
  const auto mean_grads = position.load(y_grad, 0, 2), maximum_grads = position.load(y_grad, 1, 2);
  const auto maxima = position.load(y, 1, 2), counts = position.load(tie_counts);
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) {
    float grad = mean_grads[k] * mean_weight;
    if (values[k] == maxima[k]) grad += maximum_grads[k] / counts[k];
    values[k] = T(grad);
  }
  x_grad[index] = values;
}

// y = x * sigmoid(logits), or with a residual, relu(that + residual)
template <typename T, int VECTOR_SIZE>
__global__ void sigmoid_gate(const AlignedArray<T, VECTOR_SIZE>* x, const float* logits,
                             OPTIONAL const AlignedArray<T, VECTOR_SIZE>* residual,
                             AlignedArray<T, VECTOR_SIZE>* y, AxisShape shape, int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  // With no residual, x is loaded twice: a branch would make one load wait for the other.
  AlignedArray<T, VECTOR_SIZE> values = x[index], addends = (residual ? residual : x)[index];
  const auto gate_logits = ReducedPosition<VECTOR_SIZE>::from_index(index, shape).load(logits);
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) {
    const float value = values[k] * sigmoid(gate_logits[k]) + (residual ? addends[k] : 0.f);
    values[k] = T(residual && value < 0 ? 0 : value);
  }
  y[index] = values;
}

// Without `residual_grad` there was no ReLU, and the values of `y` are ignored.
template <typename T, int VECTOR_SIZE>
__global__ void sigmoid_gate_backward(const AlignedArray<T, VECTOR_SIZE>* y_grad,
                                      const AlignedArray<T, VECTOR_SIZE>* x, const float* logits,
                                      const AlignedArray<T, VECTOR_SIZE>* y,
                                      AlignedArray<T, VECTOR_SIZE>* x_grad, float* logits_grad,
                                      OPTIONAL AlignedArray<T, VECTOR_SIZE>* residual_grad,
                                      AxisReduceLayout layout) {
  struct Loaded {
    AlignedArray<T, VECTOR_SIZE> grads, inputs, outputs;
  };
  const AxisReducer reducer(layout);
  const ReducedPosition<VECTOR_SIZE> position = {reducer.outer, reducer.inner, layout.shape};
  AlignedArray<float, VECTOR_SIZE> gate_logits = {};
  if (reducer.is_active) gate_logits = position.load(logits);
  float gates[VECTOR_SIZE], sums[VECTOR_SIZE] = {};
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) gates[k] = sigmoid(gate_logits[k]);
  reducer.for_each<2>([&](int index) { return Loaded{y_grad[index], x[index], y[index]}; },
                      [&](int index, Loaded loaded) {
                        AlignedArray<T, VECTOR_SIZE> gated;
#pragma unroll
                        for (int k = 0; k < VECTOR_SIZE; ++k) {
                          if (residual_grad && loaded.outputs[k] <= 0) loaded.grads[k] = T(0);
                          gated[k] = T(loaded.grads[k] * gates[k]);
                          sums[k] += loaded.grads[k] * loaded.inputs[k];
                        }
                        x_grad[index] = gated;
                        if (residual_grad) residual_grad[index] = loaded.grads;
                      });
  reducer.finish(sums, 0.f, [&](int k, float sum) {
    // 1 - gate has no digits left near 1.
    const float derivative = gates[k] * sigmoid(-gate_logits[k]);
    logits_grad[reducer.get_output_index<VECTOR_SIZE>(k)] = sum * derivative;
  });
}
