// Bilinear sampling of uint8 RGB images.
#pragma once
#include "common.cuh"

__device__ __forceinline__ float clamp(float value, float limit) {
  return fminf(fmaxf(value, 0.f), limit);
}

// Samples `image`, surrounded by `padding` black pixels, at (y, x) of the padded image. Beyond
// that, the edge repeats. `rgb` is in 0..1.
__device__ __forceinline__ void sample_bilinear(const unsigned char* image, int height, int width,
                                                int padding, float y, float x, float (&rgb)[3]) {
  y = clamp(y, height + 2 * padding - 1);
  x = clamp(x, width + 2 * padding - 1);
  const int top = y, left = x;
  rgb[0] = rgb[1] = rgb[2] = 0;
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int row = top + tap / 2 - padding, column = left + tap % 2 - padding;
    const bool is_inside = 0 <= row && row < height && 0 <= column && column < width;
    const float weight =
        (tap / 2 ? y - top : 1 - (y - top)) * (tap % 2 ? x - left : 1 - (x - left)) * is_inside;
    // An outside tap reads pixel 0 with weight 0, so that no branch separates the loads.
    const unsigned char* pixel = image + (is_inside ? 3 * (row * width + column) : 0);
#pragma unroll
    for (int c = 0; c < 3; ++c) rgb[c] += weight * pixel[c];
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) rgb[c] *= 1.f / 255;
}
