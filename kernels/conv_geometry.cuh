// A convolution's geometry on NHWC images: kernel size, stride, padding and dilation.
#pragma once
#include "common.cuh"

constexpr int OUTSIDE = -1;

// Lengths along one axis. `padding` is what precedes the image.
struct Axis {
  FastDivmod input;
  FastDivmod output;
  FastDivmod kernel;
  FastDivmod stride;
  int padding;
  int dilation;
};

// Channels are counted in vectors.
struct ConvGeometry {
  int batch;
  Axis height;
  Axis width;
  FastDivmod input_vectors;
  FastDivmod output_vectors;
};

struct Pixel {
  int image, y, x;
};

__device__ __forceinline__ Pixel unravel(int index, FastDivmod height, FastDivmod width) {
  const Divmod column = divmod(index, width), row = divmod(column.quotient, height);
  return {row.quotient, row.remainder, column.remainder};
}

// The input position under one tap of an output's window, or OUTSIDE.
__device__ __forceinline__ int find_input(const Axis& axis, int output, int tap) {
  const int input = output * axis.stride.value - axis.padding + tap * axis.dilation;
  return 0 <= input && input < axis.input.value ? input : OUTSIDE;
}

// The output position whose window has that tap on an input position, or OUTSIDE.
__device__ __forceinline__ int find_output(const Axis& axis, int input, int tap) {
  const int distance = input + axis.padding - tap * axis.dilation;
  const Divmod output = divmod(max(distance, 0), axis.stride);
  const bool is_valid =
      distance >= 0 && output.remainder == 0 && output.quotient < axis.output.value;
  return is_valid ? output.quotient : OUTSIDE;
}

// The same in two dimensions, as the index of a pixel in the whole batch.

__device__ __forceinline__ int find_input(const ConvGeometry& geometry, Pixel output, int tap_y,
                                          int tap_x) {
  const int y = find_input(geometry.height, output.y, tap_y);
  const int x = find_input(geometry.width, output.x, tap_x);
  if (y == OUTSIDE || x == OUTSIDE || output.image >= geometry.batch) return OUTSIDE;
  return (output.image * geometry.height.input.value + y) * geometry.width.input.value + x;
}

__device__ __forceinline__ int find_output(const ConvGeometry& geometry, Pixel input, int tap_y,
                                           int tap_x) {
  const int y = find_output(geometry.height, input.y, tap_y);
  const int x = find_output(geometry.width, input.x, tap_x);
  if (y == OUTSIDE || x == OUTSIDE || input.image >= geometry.batch) return OUTSIDE;
  return (input.image * geometry.height.output.value + y) * geometry.width.output.value + x;
}

__device__ __forceinline__ Pixel unravel_input(const ConvGeometry& geometry, int index) {
  return unravel(index, geometry.height.input, geometry.width.input);
}

__device__ __forceinline__ Pixel unravel_output(const ConvGeometry& geometry, int index) {
  return unravel(index, geometry.height.output, geometry.width.output);
}
