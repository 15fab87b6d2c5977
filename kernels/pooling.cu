// Max and average pooling, and upsampling, of NHWC images. A thread computes one vector of channels
// of one pixel. Loads are clamped into the image instead of skipped, so that all of a batch of them
// are in flight at once.
//
// With `argmax` it is max pooling, and that records the tap that each output came from: the first
// of equal values, and never padding. Without, it is `scale` times the window's sum.
#include "common.cuh"

struct PoolAxis {
  FastDivmod input;
  FastDivmod output;
  FastDivmod kernel;
  FastDivmod stride;
  int padding;
};

struct PoolGeometry {
  PoolAxis height;
  PoolAxis width;
  FastDivmod vectors;  // in a pixel
};

struct Position {
  int image, y, x, vector;
};

// A map's shape, which converts between positions and flat indices of vectors.
struct MapShape {
  FastDivmod height, width, vectors;

  __device__ Position get_position(int index) const {
    const Divmod pixel = divmod(index, vectors), row = divmod(pixel.quotient, width);
    const Divmod image = divmod(row.quotient, height);
    return {image.quotient, image.remainder, row.remainder, pixel.remainder};
  }

  // The index of the same image and channels as `position`, at another pixel.
  __device__ int get_index(Position position, int y, int x) const {
    const int pixel = (position.image * height.value + y) * width.value + x;
    return pixel * vectors.value + position.vector;
  }
};

__device__ __forceinline__ MapShape get_input_shape(const PoolGeometry& geometry) {
  return {geometry.height.input, geometry.width.input, geometry.vectors};
}

__device__ __forceinline__ MapShape get_output_shape(const PoolGeometry& geometry) {
  return {geometry.height.output, geometry.width.output, geometry.vectors};
}

// Coordinates along one axis, from `first` to `last` inclusive.
struct Range {
  int first, last;
};

// The input coordinate of tap 0 in the window of `output`. It is negative in the padding.
__device__ __forceinline__ int get_window_start(const PoolAxis& axis, int output) {
  return output * axis.stride.value - axis.padding;
}

// The inputs in the window of `output`, without the padding.
__device__ __forceinline__ Range get_inputs(const PoolAxis& axis, int output) {
  const int start = get_window_start(axis, output);
  return {max(start, 0), min(start + axis.kernel.value, axis.input.value) - 1};
}

// The outputs whose windows cover `input`. There may be none.
__device__ __forceinline__ Range get_outputs(const PoolAxis& axis, int input) {
  const int padded = input + axis.padding;
  return {divmod(max(padded - axis.kernel.value + axis.stride.value, 0), axis.stride).quotient,
          min(divmod(padded, axis.stride).quotient, axis.output.value - 1)};
}

// Call consume(y, x, load(y, x)) on a rectangle in row-major order, with ROWS x COLUMNS loads in
// flight. A rectangle that is wider than COLUMNS goes by tiles, each in row-major order.
template <int ROWS, int COLUMNS, typename Load, typename Consume>
__device__ __forceinline__ void for_each_pixel(Range rows, Range columns, Load load,
                                               Consume consume) {
#pragma unroll 1
  for (int top = rows.first; top <= rows.last; top += ROWS)
#pragma unroll 1
    for (int left = columns.first; left <= columns.last; left += COLUMNS) {
      decltype(load(0, 0)) loaded[ROWS * COLUMNS];
#pragma unroll
      for (int i = 0; i < ROWS * COLUMNS; ++i)
        loaded[i] = load(min(top + i / COLUMNS, rows.last), min(left + i % COLUMNS, columns.last));
#pragma unroll
      for (int i = 0; i < ROWS * COLUMNS; ++i) {
        const int y = top + i / COLUMNS, x = left + i % COLUMNS;
        if (y <= rows.last && x <= columns.last) consume(y, x, loaded[i]);
      }
    }
}

// TILE_ROWS is 1 for a window of over 3 columns, whose taps must still come in row-major order.
template <typename T, int VECTOR_SIZE, CHOICES(1, 2, 3) int TILE_ROWS>
__global__ void pool_forward(const AlignedArray<T, VECTOR_SIZE>* x, AlignedArray<T, VECTOR_SIZE>* y,
                             OPTIONAL AlignedArray<unsigned char, VECTOR_SIZE>* argmax, float scale,
                             PoolGeometry geometry, int count) {
  using Vector = AlignedArray<T, VECTOR_SIZE>;
  constexpr int TILE_COLUMNS = TILE_ROWS == 1 ? 5 : TILE_ROWS;
  const int index = get_thread_index();
  if (index >= count) return;
  const Position output = get_output_shape(geometry).get_position(index);
  const Range rows = get_inputs(geometry.height, output.y);
  const Range columns = get_inputs(geometry.width, output.x);
  auto load = [&](int row, int column) {
    return x[get_input_shape(geometry).get_index(output, row, column)];
  };
  auto get_tap = [&](int row, int column) {
    return (row - get_window_start(geometry.height, output.y)) * geometry.width.kernel.value +
           column - get_window_start(geometry.width, output.x);
  };

  float results[VECTOR_SIZE] = {};
  if (argmax) {
    int taps[VECTOR_SIZE];
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) {
      results[k] = -INFINITE;
      taps[k] = get_tap(rows.first, columns.first);
    }
    auto update_maxima = [&](int row, int column, Vector values) {
#pragma unroll
      for (int k = 0; k < VECTOR_SIZE; ++k) {
        const float value = values[k];
        const bool is_greater = (value > results[k]) | isnan(value);  // a NaN must reach the loss
        results[k] = is_greater ? value : results[k];
        taps[k] = is_greater ? get_tap(row, column) : taps[k];
      }
    };
    for_each_pixel<TILE_ROWS, TILE_COLUMNS>(rows, columns, load, update_maxima);
    AlignedArray<unsigned char, VECTOR_SIZE> bytes;
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) bytes[k] = taps[k];
    argmax[index] = bytes;
  } else {
    for_each_pixel<TILE_ROWS, TILE_COLUMNS>(rows, columns, load, [&](int, int, Vector values) {
#pragma unroll
      for (int k = 0; k < VECTOR_SIZE; ++k) results[k] += values[k];
    });
  }
  Vector outputs;
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) outputs[k] = T(results[k] * scale);
  y[index] = outputs;
}

// Each input gathers from the windows that cover it, so overlapping windows need no atomics.
// TILE_SIZE is 1 where windows don't overlap.
template <typename T, int VECTOR_SIZE, CHOICES(1, 2) int TILE_SIZE>
__global__ void pool_backward(const AlignedArray<T, VECTOR_SIZE>* y_grad,
                              OPTIONAL const AlignedArray<unsigned char, VECTOR_SIZE>* argmax,
                              AlignedArray<T, VECTOR_SIZE>* x_grad, float scale,
                              PoolGeometry geometry, int count) {
  struct Output {
    AlignedArray<T, VECTOR_SIZE> grads;
    AlignedArray<unsigned char, VECTOR_SIZE> taps;
  };
  const int index = get_thread_index();
  if (index >= count) return;
  const Position input = get_input_shape(geometry).get_position(index);
  float sums[VECTOR_SIZE] = {};
  auto gather = [&](bool is_maximum) {
    for_each_pixel<TILE_SIZE, TILE_SIZE>(
        get_outputs(geometry.height, input.y), get_outputs(geometry.width, input.x),
        [&](int row, int column) {
          const int source = get_output_shape(geometry).get_index(input, row, column);
          Output output = {y_grad[source], {}};
          if (is_maximum) output.taps = argmax[source];
          return output;
        },
        [&](int row, int column, const Output& output) {
          const int tap_row = input.y - get_window_start(geometry.height, row);
          const int tap_column = input.x - get_window_start(geometry.width, column);
          const int tap = tap_row * geometry.width.kernel.value + tap_column;
#pragma unroll
          for (int k = 0; k < VECTOR_SIZE; ++k)
            if (!is_maximum || output.taps[k] == tap) sums[k] += output.grads[k];
        });
  };
  argmax ? gather(true) : gather(false);  // two copies, with no branch between their loads
  AlignedArray<T, VECTOR_SIZE> results;
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) results[k] = T(sums[k] * scale);
  x_grad[index] = results;
}

// Nearest-neighbor upsampling. `geometry` is that of its gradient, a sum pool from y to x.
template <typename T, int VECTOR_SIZE>
__global__ void upsample(const AlignedArray<T, VECTOR_SIZE>* x, AlignedArray<T, VECTOR_SIZE>* y,
                         PoolGeometry geometry, int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const Position position = get_input_shape(geometry).get_position(index);
  const int row = divmod(position.y, geometry.height.stride).quotient;
  const int column = divmod(position.x, geometry.width.stride).quotient;
  y[index] = x[get_output_shape(geometry).get_index(position, row, column)];
}
