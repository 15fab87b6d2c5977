// Boxes and priors, as scratchnet/backends/detection.py lays them out.
#pragma once
#include "common.cuh"

[[maybe_unused]] constexpr int OBJECTNESS = 4;  // its index, after x, y, width and height
[[maybe_unused]] constexpr int FIRST_CLASS = 5;
[[maybe_unused]] constexpr int MAX_LOG_SIZE = 8;

// A row of Priors.table. In each pair, axis 0 is x and axis 1 is y.
struct Prior {
  float center[2], size[2], center_range, stride, anchor_index;
};

struct alignas(16) Box {
  float low[2], high[2];

  __device__ float side(int axis) const { return high[axis] - low[axis]; }
  __device__ float center(int axis) const { return (low[axis] + high[axis]) / 2; }
  // __fmul_rn is never contracted into an FMA, so an IoU rounds exactly as NumPy's does.
  __device__ float area() const { return __fmul_rn(side(0), side(1)); }
};

__device__ __forceinline__ Box load_box(const float* corners) {
  return {{corners[0], corners[1]}, {corners[2], corners[3]}};
}

__device__ __forceinline__ Prior load_prior(const float* priors, int index) {
  return reinterpret_cast<const Prior*>(priors)[index];
}

template <typename T>
__device__ __forceinline__ Box decode_box(const T* raw, const Prior& prior) {
  Box box;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float center = prior.center[axis] + (sigmoid(raw[axis]) - 0.5f) * prior.center_range;
    const float half_side = prior.size[axis] / 2 * expf(fminf(raw[2 + axis], MAX_LOG_SIZE));
    box.low[axis] = center - half_side;
    box.high[axis] = center + half_side;
  }
  return box;
}

__device__ __forceinline__ float compute_intersection_side(const Box& a, const Box& b, int axis) {
  return fmaxf(fminf(a.high[axis], b.high[axis]) - fmaxf(a.low[axis], b.low[axis]), 0.f);
}

__device__ __forceinline__ float compute_iou(const Box& a, const Box& b) {
  const float intersection =
      __fmul_rn(compute_intersection_side(a, b, 0), compute_intersection_side(a, b, 1));
  if (intersection == 0) return 0;  // most pairs, which then skip the division
  return intersection / fmaxf(a.area() + b.area() - intersection, 1e-12f);
}
