// Bilinear resampling of a classifier's input.
#include "bilinear.cuh"

// Writes `output` [N, height, width, 3]: `pixels` in 0..1, magnified by 1 / `stride` about their
// centers. A thread for each of `count` pixels.
__global__ void zoom_images(const unsigned char* pixels, float stride, float* output,
                            FastDivmod height, FastDivmod width, int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const Divmod column = divmod(index, width), row = divmod(column.quotient, height);
  const float center_y = (height.value - 1) * 0.5f, center_x = (width.value - 1) * 0.5f;
  float rgb[3];
  sample_bilinear(pixels + 3 * row.quotient * height.value * width.value, height.value,
                  width.value, 0, (row.remainder - center_y) * stride + center_y,
                  (column.remainder - center_x) * stride + center_x, rgb);
#pragma unroll
  for (int c = 0; c < 3; ++c) output[3 * index + c] = rgb[c];
}
