// The positions that halo kernels work on, for a 3x3 window with stride 1 and padding 1.
//
// Images are cut into strips of columns, and the strips are laid end to end, each with a row of
// padding below it. A row has a column of halo on both sides; with one strip to an image, that is
// padding, and neighboring rows share it. Every tap is then a constant offset in positions, so a
// block loads its inputs once for all nine taps.
#pragma once
#include "batch_norm.cuh"
#include "conv_geometry.cuh"
#include "gemm.cuh"

constexpr int MAX_PITCH = 63;

struct HaloLayout {
  int batch;
  int height;
  int width;
  int strip_width;
  FastDivmod pitch;  // positions in a row
  FastDivmod padded_height;
  FastDivmod strips;  // in an image
  int plane_size;  // of a stage's inputs in shared memory
};

struct HaloPixel {
  int index;  // in the batch, or OUTSIDE
  bool is_output;  // false in the halo, where the pixel is another strip's output
};

__device__ __forceinline__ HaloPixel locate_position(const HaloLayout& layout, int position) {
  const Divmod column = divmod(max(position, 0), layout.pitch);  // position 0 is padding
  const Divmod row = divmod(column.quotient, layout.padded_height);
  const Divmod strip = divmod(row.quotient, layout.strips);
  const unsigned x_in_strip = column.remainder - 1;
  const unsigned x = strip.remainder * layout.strip_width + x_in_strip;
  const bool is_inside =
      x < layout.width && row.remainder < layout.height && strip.quotient < layout.batch;
  const int index = (strip.quotient * layout.height + row.remainder) * layout.width + x;
  return {is_inside ? index : OUTSIDE, is_inside && x_in_strip < layout.strip_width};
}

// relu(input * scale + shift) for the eight channels of a vector.
__device__ __forceinline__ void normalize_vector(Vector& vector,
                                                 const AlignedArray<Affine, 8>& affines) {
  const Vector input = vector;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = apply_leaky_relu(fmaf(input[i], affines[i].scale, affines[i].shift), 0);
  vector = round_to_vector(values);
}
