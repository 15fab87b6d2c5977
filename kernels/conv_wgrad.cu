// A convolution's weight gradient (wgrad): partial_sums[z, tap, i, o] is the sum, over the pixels
// of split z, of x[under the tap, i] grad[pixel, o].
//
// The result is small and the sum is long, so blockIdx.z splits it (split-K). `x` and `grad` are
// NHWC float16, with their channels padded to whole vectors; the result is not padded.
#include "conv_halo.cuh"

struct WgradOutput {
  float* partial_sums;
  int taps;
  int in_channels;
  int out_channels;
  int split_size;  // pixels or positions in a split: a multiple of the tile's K
};

struct TapChannel {
  int tap, channel;
};

// locate_row(slab, row) gives the tap and the input channel of a row of the warpgroup's slab.
template <typename Tile, typename LocateRow>
__device__ __forceinline__ void store_gradient(const typename Tile::Accumulators& accumulators,
                                               const WgradOutput& result, LocateRow locate_row) {
  const int first_column = blockIdx.y * Tile::N + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < 2 * Tile::SLABS; ++i) {
    const int slab = i / 2, half = i % 2;
    const TapChannel row =
        locate_row(slab, threadIdx.x / 32 % 4 * 16 + 8 * half + threadIdx.x / 4 % 8);
    if (row.tap >= result.taps || row.channel >= result.in_channels) continue;
    float* output = result.partial_sums + first_column +
                    ((blockIdx.z * result.taps + row.tap) * result.in_channels + row.channel) *
                        result.out_channels;
#pragma unroll
    for (int j = 0; j < Tile::N / 8; ++j) {
      const float even = accumulators[slab][j][2 * half], odd = accumulators[slab][j][2 * half + 1];
      const int remaining = result.out_channels - first_column - 8 * j;
      if (result.out_channels % 2 == 0) {
        if (remaining > 0) *reinterpret_cast<AlignedArray<float, 2>*>(output + 8 * j) = {even, odd};
      } else {
        if (remaining > 0) output[8 * j] = even;
        if (remaining > 1) output[8 * j + 1] = odd;
      }
    }
  }
}

// For a 3x3 window with stride 1 and padding 1. A block takes 64 input channels and all nine taps:
// a warpgroup has a row of the window, and a slab for each of its taps. Given a norm's
// `input_coefficients`, the convolution's input is relu(norm(x)).
template <typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, 1)
    conv2d_wgrad_halo(const AlignedArray<Half, 8>* x, const AlignedArray<Half, 8>* grad,
                      OPTIONAL const float* input_coefficients, HaloLayout layout,
                      int position_count, WgradOutput result) {
  constexpr int K = Tile::K, N = Tile::N, ROWS_PER_PASS = Tile::THREADS / 4;
  constexpr int PASSES = (K + 2 * (MAX_PITCH + 1) + ROWS_PER_PASS - 1) / ROWS_PER_PASS;
  constexpr int SLOTS_PER_PASS = 2 + N / 32;
  constexpr int GRAD_PLANE_SIZE = K + 2;  // so that two rows of four planes go to different banks
  constexpr int GRAD_SIZE = N / 8 * GRAD_PLANE_SIZE;
  const int pitch = layout.pitch.value, first_position = blockIdx.z * result.split_size;
  const int in_vectors = (result.in_channels + 7) / 8, out_vectors = (result.out_channels + 7) / 8;
  const int split_size = min(result.split_size, position_count - first_position);

  // Shared memory starts with the input norm's coefficients. A stage is gradients, then inputs.
  auto* affines = static_cast<AlignedArray<Affine, 8>*>(get_dynamic_shared());
  const Pipeline pipeline = {reinterpret_cast<Vector*>(affines + 8),
                             GRAD_SIZE + 8 * layout.plane_size, (split_size + K - 1) / K};

  // A thread copies every fourth plane of its rows, so it locates each row once for several copies.
  const int plane = threadIdx.x % 4, warpgroup = get_warpgroup();
  const int in_vector = 8 * blockIdx.x + plane, out_vector = N / 8 * blockIdx.y + plane;
  const auto get_row = [](int pass) { return int(threadIdx.x / 4 + pass * ROWS_PER_PASS); };
  const auto get_input_offset = [&](int pass, int i) {
    return GRAD_SIZE + (plane + 4 * i) * layout.plane_size + get_row(pass);
  };
  // Which passes found a pixel, in four bits for each of the steps in flight.
  unsigned pixel_bits = 0;
  const auto get_bit = [](unsigned step, int pass) { return 1u << (step % 8 * 4 + pass); };

  typename Tile::Accumulators accumulators;
  run_pipeline<Tile, PASSES * SLOTS_PER_PASS>(
      accumulators, pipeline,
      [&](int step, auto copy) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int row = get_row(pass) - pitch - 1;
          if (row > K + pitch) continue;
          const HaloPixel pixel = locate_position(layout, first_position + step * K + row);
          const Vector* inputs = get_vector(x, pixel.index * in_vectors + in_vector);
          const unsigned bit = get_bit(step, pass);
#pragma unroll
          for (int i = 0; i < 2; ++i)
            if (copy(pass * SLOTS_PER_PASS + i, get_input_offset(pass, i), inputs + 4 * i,
                     pixel.index != OUTSIDE && in_vector + 4 * i < in_vectors))
              pixel_bits = pixel.index == OUTSIDE ? pixel_bits & ~bit : pixel_bits | bit;
          if (unsigned(row) >= K) continue;
          const Vector* grads = get_vector(grad, pixel.index * out_vectors + out_vector);
#pragma unroll
          for (int i = 0; i < N / 32; ++i)
            copy(pass * SLOTS_PER_PASS + 2 + i, (plane + 4 * i) * GRAD_PLANE_SIZE + row,
                 grads + 4 * i, pixel.is_output && out_vector + 4 * i < out_vectors);
        }
      },
      [&] {
        if (!input_coefficients) return;
        const int channels = result.in_channels, channel = 64 * blockIdx.x + threadIdx.x;
        if (threadIdx.x < 64 && channel < channels)
          affines[threadIdx.x / 8][threadIdx.x % 8] = {
              input_coefficients[SCALE * channels + channel],
              input_coefficients[SHIFT * channels + channel]};
        __syncthreads();
      },
      [&](int step, Vector* stage) {
        if (!input_coefficients) return;
#pragma unroll 1
        for (int i = 0; i < 2 && in_vector + 4 * i < in_vectors; ++i) {
          const AlignedArray<Affine, 8> thread_affines = affines[plane + 4 * i];
#pragma unroll
          for (int pass = 0; pass < PASSES; ++pass)
            if (pixel_bits & get_bit(step, pass))
              normalize_vector(stage[get_input_offset(pass, i)], thread_affines);
        }
      },
      [&](unsigned stage) {
        const unsigned inputs = stage + GRAD_SIZE + warpgroup * pitch;
#pragma unroll
        for (int k = 0; k < K; k += 16)
          multiply_accumulate<Tile, true>(accumulators,
                                          {inputs + k, unsigned(layout.plane_size), 8}, 1,
                                          {stage + k, GRAD_PLANE_SIZE, 8});
      });

  store_gradient<Tile>(accumulators, result, [&](int slab, int row) {
    return TapChannel{3 * warpgroup + slab, int(64 * blockIdx.x + row)};
  });
}

// For any window. The product's rows are (tap, input channel), and a step is K output pixels.
template <typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::MIN_BLOCKS)
    conv2d_wgrad_gather(const AlignedArray<Half, 8>* x, const AlignedArray<Half, 8>* grad,
                        ConvGeometry geometry, WgradOutput result) {
  constexpr int K = Tile::K, N = Tile::N, ROWS_PER_PASS = Tile::THREADS / 8;
  constexpr int PASSES = K / ROWS_PER_PASS, INPUT_SLOTS = Tile::M / 64, GRAD_SLOTS = (N + 63) / 64;
  constexpr int PLANE_SIZE = K + 1;  // odd, so that a row's vectors go to different banks
  const Axis &height = geometry.height, &width = geometry.width;
  const int in_vectors = geometry.input_vectors.value, out_vectors = geometry.output_vectors.value;
  const int pixel_count = geometry.batch * height.output.value * width.output.value;
  const int first_pixel = blockIdx.z * result.split_size;
  const Pipeline pipeline = {static_cast<Vector*>(get_dynamic_shared()),
                             (N + Tile::M) / 8 * PLANE_SIZE,
                             (min(result.split_size, pixel_count - first_pixel) + K - 1) / K};

  const int plane = threadIdx.x % 8, out_vector = N / 8 * blockIdx.y + plane;
  int dys[INPUT_SLOTS], dxs[INPUT_SLOTS], offsets[INPUT_SLOTS];
#pragma unroll
  for (int i = 0; i < INPUT_SLOTS; ++i) {
    const Divmod vector = divmod(Tile::M / 8 * blockIdx.x + 8 * i + plane, geometry.input_vectors);
    const Divmod tap = divmod(vector.quotient, width.kernel);
    const int dy = tap.quotient * height.dilation - height.padding;
    dys[i] = vector.quotient < result.taps ? dy : height.input.value;
    dxs[i] = tap.remainder * width.dilation - width.padding;
    offsets[i] = (dy * width.input.value + dxs[i]) * in_vectors + vector.remainder;
  }
  const int warpgroup = get_warpgroup();

  typename Tile::Accumulators accumulators;
  run_pipeline<Tile, PASSES*(INPUT_SLOTS + GRAD_SLOTS)>(
      accumulators, pipeline,
      [&](int step, auto copy) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int row = threadIdx.x / 8 + pass * ROWS_PER_PASS;
          const int index = first_pixel + step * K + row, slot = pass * (INPUT_SLOTS + GRAD_SLOTS);
          const Pixel pixel = unravel_output(geometry, index);
          const int top = pixel.y * height.stride.value, left = pixel.x * width.stride.value;
          const int offset =
              ((pixel.image * height.input.value + top) * width.input.value + left) * in_vectors;
          const unsigned height_limit = index < pixel_count ? height.input.value : 0;
#pragma unroll
          for (int i = 0; i < INPUT_SLOTS; ++i)
            copy(slot + i, (N / 8 + 8 * i + plane) * PLANE_SIZE + row,
                 get_vector(x, offset + offsets[i]),
                 unsigned(top + dys[i]) < height_limit &&
                     unsigned(left + dxs[i]) < width.input.value);
          const Vector* grads = get_vector(grad, index * out_vectors + out_vector);
#pragma unroll
          for (int i = 0; i < GRAD_SLOTS; ++i)
            if (plane < N / 8)
              copy(slot + INPUT_SLOTS + i, (8 * i + plane) * PLANE_SIZE + row, grads + 8 * i,
                   index < pixel_count && out_vector + 8 * i < out_vectors);
        }
      },
      [] {}, [](int, Vector*) {},
      [&](unsigned stage) {
        const unsigned inputs = stage + (N / 8 + warpgroup * Tile::SLABS * 8) * PLANE_SIZE;
#pragma unroll
        for (int k = 0; k < K; k += 16)
          multiply_accumulate<Tile, true>(accumulators, {inputs + k, PLANE_SIZE, 8}, 8 * PLANE_SIZE,
                                          {stage + k, PLANE_SIZE, 8});
      });

  store_gradient<Tile>(accumulators, result, [&](int slab, int row) {
    row += Tile::M * blockIdx.x + 64 * (warpgroup * Tile::SLABS + slab);
    const Divmod vector = divmod(row / 8, geometry.input_vectors);
    return TapChannel{vector.quotient, 8 * vector.remainder + row % 8};
  });
}
