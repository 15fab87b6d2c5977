// Grouped and depthwise convolution: float16 activations, float32 weights and sums.
//
// The weight is [taps, input channels of a group, output channels]. A group has too few channels
// for tensor cores, so each thread keeps a tile of sums in registers.
//
// With DEPTHWISE, each channel is a group, and a vector spans VECTOR_SIZE groups. Otherwise
// VECTOR_SIZE divides a group's input and output channels, and a vector lies within one group.
#include "conv_geometry.cuh"

constexpr int PIXELS_PER_THREAD = 4;  // which share each weight, and whose loads overlap
constexpr int WGRAD_TILES = 32;       // weight tiles of a block: one for each lane
constexpr int WGRAD_WARPS = 8;
static_assert(WGRAD_TILES * WGRAD_WARPS == THREADS);

// The vectors in one group. Both are 1 with DEPTHWISE.
struct GroupShape {
  FastDivmod input_vectors;
  FastDivmod output_vectors;
};

// A vector of halves, kept two to a register. The compiler would repack an array of Half after
// every conditional load, with more instructions than the products take.
template <int VECTOR_SIZE>
struct PackedHalves {
  AlignedArray<unsigned, (VECTOR_SIZE + 1) / 2> pairs;

  __device__ float operator[](int i) const { return cvt_f32_f16(pairs[i / 2] >> i % 2 * 16); }
};

// Returns the vector at `offset` of `pixel`, or zeros if `pixel` is OUTSIDE.
template <int VECTOR_SIZE>
__device__ __forceinline__ PackedHalves<VECTOR_SIZE> load_pixel(
    const AlignedArray<Half, VECTOR_SIZE>* source, int pixel, int vector_count, int offset) {
  if (pixel == OUTSIDE) return {};
  source += pixel * vector_count + offset;
  if constexpr (VECTOR_SIZE == 1) return {source->values[0].bits};
  else return *reinterpret_cast<const PackedHalves<VECTOR_SIZE>*>(source);
}

// Computes y from x, or with DGRAD the gradient of x from that of y. A thread computes one vector
// of PIXELS_PER_THREAD consecutive pixels of `target`.
template <CHOICES(1, 4, 8) int VECTOR_SIZE, bool DEPTHWISE, bool DGRAD>
__global__ void grouped_conv(const AlignedArray<Half, VECTOR_SIZE>* source,
                             const AlignedArray<float, VECTOR_SIZE>* weight,
                             OPTIONAL const AlignedArray<float, VECTOR_SIZE>* bias,
                             AlignedArray<Half, VECTOR_SIZE>* target, ConvGeometry geometry,
                             GroupShape group, int count) {
  constexpr int WEIGHT_ROWS = DEPTHWISE ? 1 : VECTOR_SIZE;
  if (get_thread_index() >= count) return;
  const FastDivmod target_vectors = DGRAD ? geometry.input_vectors : geometry.output_vectors;
  const int source_vectors = (DGRAD ? geometry.output_vectors : geometry.input_vectors).value;
  const int k_count = DEPTHWISE ? 1 : (DGRAD ? group.output_vectors : group.input_vectors).value;
  const Divmod index = divmod(get_thread_index(), target_vectors);
  const int first_pixel = index.quotient * PIXELS_PER_THREAD, vector = index.remainder;
  const Divmod in_group = divmod(vector, DGRAD ? group.input_vectors : group.output_vectors);

  Pixel pixels[PIXELS_PER_THREAD];
  AlignedArray<float, VECTOR_SIZE> sums[PIXELS_PER_THREAD] = {};
#pragma unroll
  for (int p = 0; p < PIXELS_PER_THREAD; ++p) {
    pixels[p] = DGRAD ? unravel_input(geometry, first_pixel + p)
                      : unravel_output(geometry, first_pixel + p);
    if (bias) sums[p] = bias[vector];
  }

  const int kernel_width = geometry.width.kernel.value;
  for (int tap_y = 0; tap_y < geometry.height.kernel.value; ++tap_y)
    for (int tap_x = 0; tap_x < kernel_width; ++tap_x) {
      int source_pixels[PIXELS_PER_THREAD];
#pragma unroll
      for (int p = 0; p < PIXELS_PER_THREAD; ++p)
        source_pixels[p] = DGRAD ? find_output(geometry, pixels[p], tap_y, tap_x)
                                 : find_input(geometry, pixels[p], tap_y, tap_x);
      for (int k = 0; k < k_count; ++k) {
        const int source_vector = in_group.quotient * k_count + k;
        PackedHalves<VECTOR_SIZE> values[PIXELS_PER_THREAD];
#pragma unroll
        for (int p = 0; p < PIXELS_PER_THREAD; ++p)
          values[p] = load_pixel(source, source_pixels[p], source_vectors, source_vector);
        const int tile_row = (tap_y * kernel_width + tap_x) * group.input_vectors.value +
                             (DGRAD ? in_group.remainder : k);
#pragma unroll
        for (int row = 0; row < WEIGHT_ROWS; ++row) {
          const AlignedArray<float, VECTOR_SIZE> weights =
              weight[(tile_row * WEIGHT_ROWS + row) * geometry.output_vectors.value +
                     (DGRAD ? source_vector : vector)];
#pragma unroll
          for (int output = 0; output < VECTOR_SIZE; ++output) {
            const int input = DEPTHWISE ? output : row;
#pragma unroll
            for (int p = 0; p < PIXELS_PER_THREAD; ++p)
              sums[p][DGRAD ? input : output] +=
                  values[p][DGRAD ? output : input] * weights[output];
          }
        }
      }
    }

#pragma unroll
  for (int p = 0; p < PIXELS_PER_THREAD; ++p) {
    if (pixels[p].image >= geometry.batch) break;
    AlignedArray<Half, VECTOR_SIZE> results;
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i) results[i] = Half(sums[p][i]);
    target[(first_pixel + p) * target_vectors.value + vector] = results;
  }
}

// Writes partial_sums[blockIdx.y], the weight gradient over that split of the output pixels.
// A lane accumulates one of the weight's `tile_count` tiles, and the warps divide the pixels.
template <CHOICES(1, 4, 8) int VECTOR_SIZE, bool DEPTHWISE>
__global__ void grouped_conv_wgrad(const AlignedArray<Half, VECTOR_SIZE>* x,
                                   const AlignedArray<Half, VECTOR_SIZE>* grad,
                                   float* partial_sums, ConvGeometry geometry, GroupShape group,
                                   int tile_count) {
  constexpr int WEIGHT_ROWS = DEPTHWISE ? 1 : VECTOR_SIZE;
  __shared__ float warp_sums[WGRAD_WARPS][VECTOR_SIZE][WGRAD_TILES];
  const int lane = threadIdx.x % WGRAD_TILES, warp = threadIdx.x / WGRAD_TILES;
  const int tile = blockIdx.x * WGRAD_TILES + lane, output_vectors = geometry.output_vectors.value;
  const Divmod index = divmod(tile, geometry.output_vectors);
  const int tile_row = index.quotient, output_vector = index.remainder;
  const Divmod in_tap = divmod(tile_row, group.input_vectors);
  const Divmod tap = divmod(in_tap.quotient, geometry.width.kernel);
  const int input_vector =
      divmod(output_vector, group.output_vectors).quotient * group.input_vectors.value +
      in_tap.remainder;
  const int pixel_count =
      geometry.batch * geometry.height.output.value * geometry.width.output.value;

  float sums[WEIGHT_ROWS][VECTOR_SIZE] = {};
  for (int first = (blockIdx.y * WGRAD_WARPS + warp) * PIXELS_PER_THREAD;
       first < pixel_count && tile < tile_count;
       first += gridDim.y * WGRAD_WARPS * PIXELS_PER_THREAD) {
    PackedHalves<VECTOR_SIZE> inputs[PIXELS_PER_THREAD], grads[PIXELS_PER_THREAD];
#pragma unroll
    for (int p = 0; p < PIXELS_PER_THREAD; ++p) {
      const int input_pixel =
          find_input(geometry, unravel_output(geometry, first + p), tap.quotient, tap.remainder);
      const int output_pixel = first + p < pixel_count ? first + p : OUTSIDE;
      inputs[p] = load_pixel(x, input_pixel, geometry.input_vectors.value, input_vector);
      grads[p] = load_pixel(grad, output_pixel, output_vectors, output_vector);
    }
#pragma unroll
    for (int p = 0; p < PIXELS_PER_THREAD; ++p)
#pragma unroll
      for (int row = 0; row < WEIGHT_ROWS; ++row)
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i)
          sums[row][i] += inputs[p][DEPTHWISE ? i : row] * grads[p][i];
  }

  float* weight_grad = partial_sums + blockIdx.y * tile_count * WEIGHT_ROWS * VECTOR_SIZE;
#pragma unroll
  for (int row = 0; row < WEIGHT_ROWS; ++row) {
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i) warp_sums[warp][i][lane] = sums[row][i];
    __syncthreads();
    if (warp < VECTOR_SIZE && tile < tile_count) {  // warp i finishes element i of each vector
      float total = 0;
#pragma unroll
      for (int other = 0; other < WGRAD_WARPS; ++other) total += warp_sums[other][warp][lane];
      const int vector = (tile_row * WEIGHT_ROWS + row) * output_vectors + output_vector;
      weight_grad[vector * VECTOR_SIZE + warp] = total;
    }
    __syncthreads();
  }
}
