// Data augmentation: samples a training batch from stored uint8 images and applies affine warps,
// color jitter, blur, shadow and cutout, in one launch. scratchnet/backends/portable/augment.py
// has the reference, which draws the same random numbers.
#include "bilinear.cuh"
#include "random.cuh"

constexpr int TILE_SIDE = 32;
constexpr int TILE_THREADS = 1024;  // one for each pixel: a sign is one block and one pass
constexpr int BLUR_RADIUS = 2;
constexpr float WINDOW_TOLERANCE = 1e-3f;

enum RandomStream { GEOMETRY, COLOR, BLUR, SHADE, PATCH };

struct AugmentParams {
  int crop;
  float rotation;
  float zoom;
  float stretch;
  float shear;
  float shift;
  float exposure;
  float tint;
  float saturation;
  float blur;
  float shade;
  float cover;
  float min_window;
  float max_window;
  bool mirror;
};

// One image's augmentation. Pairs are (row, column).
struct Transform {
  float affine[2][3];
  float chroma, gains[3];
  float blur[2];
  float shade_normal[2], shade_offset, shade_depth;
  float patch_start[2], patch_end[2], patch_gray;
};

__device__ __forceinline__ float draw_signed(unsigned key, int index) {
  return 2 * draw_uniform(key, index) - 1;
}

__device__ __forceinline__ void draw_affine(unsigned key, const AugmentParams& params,
                                            int image_side, int side, Transform& transform) {
  // sinf and cosf would need a stack frame for their range reduction.
  const float half_turns = draw_signed(key, 0) * params.rotation * (1.f / 180);
  const float sine = sinpif(half_turns), cosine = cospif(half_turns);
  const float zoom = draw_signed(key, 1) * params.zoom;
  const float stretch = draw_signed(key, 2) * params.stretch;
  const float shear = draw_signed(key, 3) * params.shear;
  const float scale_y = expf(zoom + stretch), scale_x = expf(zoom - stretch);
  const float linear[2][2] = {{scale_y * cosine, scale_x * (shear - sine)},
                              {scale_y * sine, scale_x * cosine}};
  const float center = (image_side - 1) * 0.5f;
  float strides[2], origin[2];
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float range = params.max_window - params.min_window;
    float span = image_side * (params.min_window + range * draw_uniform(key, 8 + axis));
    const int corner_count = int(image_side - span + WINDOW_TOLERANCE) + 1;
    float corner = draw_integer(key, 10 + axis, corner_count);
    if (axis == 1 && params.mirror && draw_uniform(key, 12) < 0.5f) {
      corner += span;
      span = -span;
    }
    strides[axis] = span / side;
    origin[axis] = corner + (strides[axis] - 1) * 0.5f - center;
  }
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float shift = draw_signed(key, 4 + axis) * params.shift * image_side +
                        draw_integer(key, 6 + axis, 2 * params.crop + 1);
    transform.affine[axis][0] = linear[axis][0] * strides[0];
    transform.affine[axis][1] = linear[axis][1] * strides[1];
    transform.affine[axis][2] =
        linear[axis][0] * origin[0] + linear[axis][1] * origin[1] + center + shift;
  }
}

__device__ __forceinline__ void draw_color(unsigned key, const AugmentParams& params,
                                           Transform& transform) {
  transform.chroma = 1 + params.saturation * draw_signed(key, 0);
  const float exposure = params.exposure * draw_signed(key, 1);
#pragma unroll
  for (int c = 0; c < 3; ++c)
    transform.gains[c] = expf(exposure + params.tint * draw_signed(key, 2 + c));
}

__device__ __forceinline__ void draw_blur(unsigned key, float probability, Transform& transform) {
  const bool is_blurred = draw_uniform(key, 2) < probability;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis)
    transform.blur[axis] = is_blurred ? 0.43f * draw_uniform(key, axis) - 0.1f : 0;
}

__device__ __forceinline__ void draw_shade(unsigned key, float probability, int side,
                                           Transform& transform) {
  const float half_turns = 2 * draw_uniform(key, 0);
  const float slope = expf(-draw_uniform(key, 1) * logf(side * 0.5f));
  const float normal[2] = {cospif(half_turns) * slope, sinpif(half_turns) * slope};
  float offset = 0.5f;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    transform.shade_normal[axis] = normal[axis];
    offset -= normal[axis] * (0.2f + 0.6f * draw_uniform(key, 2 + axis)) * side;
  }
  transform.shade_offset = offset;
  transform.shade_depth =
      draw_uniform(key, 5) < probability ? expm1f(2.1f * draw_uniform(key, 4) - 1.2f) : 0;
}

__device__ __forceinline__ void draw_patch(unsigned key, float probability, int side,
                                           Transform& transform) {
  const bool is_covered = draw_uniform(key, 4) < probability;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float center = draw_uniform(key, axis) * side;
    const float radius = is_covered ? (0.04f + 0.16f * draw_uniform(key, 2 + axis)) * side : 0;
    transform.patch_start[axis] = center - radius;
    transform.patch_end[axis] = center + radius;
  }
  const float brightness = draw_uniform(key, 5);
  transform.patch_gray = brightness * brightness * brightness;
}

// Writes output pixel (row, column), with every change but the blur, to `destination`.
__device__ __forceinline__ void render_pixel(const unsigned char* image, int image_side, int crop,
                                             const Transform& t, int row, int column,
                                             float* destination) {
  const float y = t.affine[0][0] * row + t.affine[0][1] * column + t.affine[0][2];
  const float x = t.affine[1][0] * row + t.affine[1][1] * column + t.affine[1][2];
  float rgb[3];
  sample_bilinear(image, image_side, image_side, crop, y, x, rgb);
  const float gray = (1 - t.chroma) * (1.f / 3) * (rgb[0] + rgb[1] + rgb[2]);
  const bool is_covered = t.patch_start[0] <= row && row < t.patch_end[0] &&
                          t.patch_start[1] <= column && column < t.patch_end[1];
  const float distance = t.shade_normal[0] * row + t.shade_normal[1] * column + t.shade_offset;
  const float light = 1 + t.shade_depth * clamp(distance, 1);
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float value = clamp((t.chroma * rgb[c] + gray) * t.gains[c], 1);
    destination[c] = clamp((is_covered ? t.patch_gray : value) * light, 1);
  }
}

// Two rounds of diffusion along one axis, at `index` of `side`. `pixel` points to that pixel, and
// its neighbors are `stride` floats apart. Repeating the edge in each round equals one 5-tap
// filter on the reflected image.
__device__ __forceinline__ void blur_pixel(const float* pixel, int stride, int index, int side,
                                           float rate, float* destination) {
  const float kept = 1 - 2 * rate;
  const float weights[3] = {kept * kept + 2 * rate * rate, 2 * rate * kept, rate * rate};
  float sums[3] = {0, 0, 0};
#pragma unroll
  for (int offset = -BLUR_RADIUS; offset <= BLUR_RADIUS; ++offset) {
    const int tap = index + offset;
    const int reflected = max(min(max(tap, -1 - tap), 2 * side - 1 - max(tap, -1 - tap)), 0);
#pragma unroll
    for (int c = 0; c < 3; ++c)
      sums[c] += weights[offset < 0 ? -offset : offset] * pixel[(reflected - index) * stride + c];
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) destination[c] = sums[c];
}

// Writes `output` [N, side, side, 3] and `targets` [N, class_count] for step `*step_index` of
// `samples` [steps, N, 3]. The grid is (N, tile rows, tile columns). `images` may exceed 2 GB.
__global__ void __launch_bounds__(TILE_THREADS)
augment_batch(const unsigned char* images, const float* target_table, const unsigned* samples,
              const int* step_index, AugmentParams params, float* output, float* targets,
              int image_side, int side, int class_count) {
  constexpr int HALO_SIDE = TILE_SIDE + 2 * BLUR_RADIUS;
  __shared__ Transform transform;
  __shared__ float rendered[HALO_SIDE * HALO_SIDE * 3];
  __shared__ float row_blurred[HALO_SIDE * TILE_SIDE * 3];
  const unsigned* sample = samples + 3 * (*step_index * gridDim.x + blockIdx.x);
  const unsigned char* image = images + 3ll * sample[0] * image_side * image_side;

  // Each group of parameters is a serial chain, so five warps draw them at once.
  if (threadIdx.x % 32 == 0 && threadIdx.x / 32 <= PATCH) {
    const int stream = threadIdx.x / 32;
    const unsigned key = derive_key(sample[2], stream);
    if (stream == GEOMETRY) draw_affine(key, params, image_side, side, transform);
    if (stream == COLOR) draw_color(key, params, transform);
    if (stream == BLUR) draw_blur(key, params.blur, transform);
    if (stream == SHADE) draw_shade(key, params.shade, side, transform);
    if (stream == PATCH) draw_patch(key, params.cover, side, transform);
  }
  // The last warps copy the target meanwhile.
  if (blockIdx.y == 0 && blockIdx.z == 0)
    for (int k = TILE_THREADS - 1 - threadIdx.x; k < class_count; k += TILE_THREADS)
      targets[blockIdx.x * class_count + k] = target_table[sample[1] * class_count + k];
  __syncthreads();

  const int tile_top = blockIdx.y * TILE_SIDE, tile_left = blockIdx.z * TILE_SIDE;
  const int tile_row = threadIdx.x / TILE_SIDE, tile_column = threadIdx.x % TILE_SIDE;
  const int row = tile_top + tile_row, column = tile_left + tile_column;
  float* destination = output + 3 * ((blockIdx.x * side + row) * side + column);
  if (transform.blur[0] == 0 && transform.blur[1] == 0) {
    if (row < side && column < side)
      render_pixel(image, image_side, params.crop, transform, row, column, destination);
    return;
  }

  // The tile and its halo, clipped to the image.
  const int top = max(tile_top - BLUR_RADIUS, 0), left = max(tile_left - BLUR_RADIUS, 0);
  const int height = min(tile_top + TILE_SIDE + BLUR_RADIUS, side) - top;
  const int width = min(tile_left + TILE_SIDE + BLUR_RADIUS, side) - left;
  for (int y = tile_row; y < height; y += TILE_SIDE)
    for (int x = tile_column; x < width; x += TILE_SIDE)
      render_pixel(image, image_side, params.crop, transform, top + y, left + x,
                   rendered + 3 * (y * HALO_SIDE + x));
  __syncthreads();
  for (int y = tile_row; y < height && column < side; y += TILE_SIDE)
    blur_pixel(rendered + 3 * (y * HALO_SIDE + column - left), 3, column, side, transform.blur[1],
               row_blurred + 3 * (y * TILE_SIDE + tile_column));
  __syncthreads();
  if (row < side && column < side)
    blur_pixel(row_blurred + 3 * ((row - top) * TILE_SIDE + tile_column), 3 * TILE_SIDE, row, side,
               transform.blur[0], destination);
}
