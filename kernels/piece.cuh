// A piece of an output image, as scratchnet/backends/portable/resampling.py lays it out.
#pragma once
#include "common.cuh"

// In each pair, axis 0 is x and axis 1 is y.
struct Rectangle {
  float low[2], high[2];

  __device__ float side(int axis) const { return high[axis] - low[axis]; }
  __device__ bool contains(float x, float y) const {
    return low[0] <= x && x < high[0] && low[1] <= y && y < high[1];
  }
};

struct Piece {
  float source_index;
  Rectangle region, content, source_box;
  float is_mirrored;
  float color_matrix[3][3];
};
