// Softmax of x[outer, length, inner] along `length`, in float32 arithmetic.
#include "attention_mask.cuh"
#include "row_reduce.cuh"

// The offset of the first element of `row`, which numbers the pairs (outer, inner).
__device__ __forceinline__ int get_row_start(int row, int length, FastDivmod inner_size) {
  const Divmod inner = divmod(row, inner_size);
  return inner.quotient * length * inner_size.value + inner.remainder;
}

// If `is_attention`, the rows are [batch, head_count, query_count], `mask` applies to them, and a
// fully masked row gives zeros. Otherwise a row of -inf gives NaN.
template <typename T>
__global__ void softmax(const T* x, T* y, RowLayout layout, FastDivmod inner_size,
                        bool is_attention, AttentionMask mask, FastDivmod head_count,
                        FastDivmod query_count) {
  const RowReducer reducer(layout);
  const int start = get_row_start(reducer.row, layout.length, inner_size);
  const Divmod query = divmod(reducer.row, query_count), head = divmod(query.quotient, head_count);
  const auto load = [&](int index) {
    const float score = x[start + index * inner_size.value];
    return apply_mask(mask, score, head.quotient, head.remainder, query.remainder, index);
  };
  float maximum = -INFINITE, sum = 0;
  reducer.for_each(load, [&](int, float score) { maximum = fmaxf(maximum, score); });
  maximum = reducer.reduce(maximum, [](float a, float b) { return fmaxf(a, b); });
  const float shift = get_softmax_shift(maximum);
  reducer.for_each(load, [&](int, float score) { sum += expf(score - shift); });
  sum = reducer.sum(sum);
  const float inverse_sum = is_attention && sum == 0 ? 0 : 1 / sum;
  reducer.for_each(load, [&](int index, float score) {
    y[start + index * inner_size.value] = T(expf(score - shift) * inverse_sum);
  });
}

// x_grad = y * (y_grad - sum(y_grad * y))
template <typename T>
__global__ void softmax_backward(const T* y_grad, const T* y, T* x_grad, RowLayout layout,
                                 FastDivmod inner_size) {
  struct Pair {
    float grad, y;
  };
  const RowReducer reducer(layout);
  const int start = get_row_start(reducer.row, layout.length, inner_size);
  const auto load = [&](int index) {
    return Pair{y_grad[start + index * inner_size.value], y[start + index * inner_size.value]};
  };
  float sum = 0;
  reducer.for_each(load, [&](int, Pair pair) { sum += pair.grad * pair.y; });
  sum = reducer.sum(sum);
  reducer.for_each(load, [&](int index, Pair pair) {
    x_grad[start + index * inner_size.value] = T(pair.y * (pair.grad - sum));
  });
}
