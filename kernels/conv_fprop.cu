// Convolution (fprop) as an implicit GEMM: [output pixel, (tap, input channel)] by packed weights.
// With transposed, flipped weights it is also dgrad, and on 1x1 images a linear layer.
//
// `x` is NHWC float16, with its channels padded to whole vectors. blockIdx.x numbers the tiles,
// along N first, so that blocks that read the same pixels run together.
#include "conv_epilogue.cuh"
#include "conv_halo.cuh"

// [tap][input channel / 8][column][8], as pack_weights writes it.
struct PackedWeight {
  const Half* data;
  FastDivmod vectors;  // of input channels
  int columns;  // a multiple of 32
};

// The epilogue of conv3x3(x) or, given `input_norm`, of conv3x3(relu(input_norm(x))), with stride 1
// and padding 1. A step is 16 input channels, for all nine taps.
template <typename Tile, CHOICES(0, 1, 2) int MODE>
__global__ void __launch_bounds__(Tile::THREADS, Tile::MIN_BLOCKS)
    conv2d_fprop_halo(const AlignedArray<Half, 8>* x, PackedWeight weight, HaloLayout layout,
                      BatchNorm input_norm, FastDivmod column_tiles, SplitK split,
                      Epilogue epilogue) {
  constexpr int N = Tile::N, BLOCK = Tile::THREADS, WEIGHT_SIZE = 9 * 2 * N;
  constexpr int INPUT_SLOTS = (2 * (Tile::M + 2 * (MAX_PITCH + 1)) + BLOCK - 1) / BLOCK;
  constexpr int WEIGHT_SLOTS = (WEIGHT_SIZE + BLOCK - 1) / BLOCK;
  const Divmod tile = divmod(blockIdx.x, column_tiles);
  const int first_position = tile.quotient * Tile::M, first_column = tile.remainder * N;
  const int pitch = layout.pitch.value, vectors = weight.vectors.value;
  const int first_step = blockIdx.y * split.steps;

  // Shared memory starts with the input norm's coefficients. A stage is weights, then inputs.
  const int normalized_vectors = MODE == STATISTICS && input_norm.coefficients ? vectors : 0;
  auto* affines = static_cast<AlignedArray<Affine, 8>*>(get_dynamic_shared());
  const Pipeline pipeline = {reinterpret_cast<Vector*>(affines + normalized_vectors),
                             WEIGHT_SIZE + 2 * layout.plane_size,
                             min(split.steps, vectors / 2 - first_step)};

  const int plane = threadIdx.x % 2, thread_offset = WEIGHT_SIZE + plane * layout.plane_size;
  const auto get_row = [](int slot) { return int(threadIdx.x / 2 + slot * BLOCK / 2); };
  const auto has_row = [&](int slot) { return get_row(slot) < Tile::M + 2 * (pitch + 1); };
  int pixels[INPUT_SLOTS];
#pragma unroll
  for (int i = 0; i < INPUT_SLOTS; ++i) {
    const int position = first_position - pitch - 1 + get_row(i);
    pixels[i] = has_row(i) ? locate_position(layout, position).index : OUTSIDE;
  }
  const int column = first_column + threadIdx.x % N, warpgroup = get_warpgroup();
  const auto get_output_pixel = [&](int row) {
    const HaloPixel pixel = locate_position(layout, first_position + row);
    return pixel.is_output ? pixel.index : OUTSIDE;
  };

  typename Tile::Accumulators accumulators;
  run_pipeline<Tile, INPUT_SLOTS + WEIGHT_SLOTS>(
      accumulators, pipeline,
      [&](int step, auto copy) {
        const int first_vector = 2 * (first_step + step);
#pragma unroll
        for (int i = 0; i < INPUT_SLOTS; ++i)
          if (has_row(i))
            copy(i, thread_offset + get_row(i),
                 get_vector(x, pixels[i] * vectors + plane + first_vector), pixels[i] != OUTSIDE);
#pragma unroll
        for (int i = 0; i < WEIGHT_SLOTS; ++i) {
          const unsigned offset = i * BLOCK + threadIdx.x % BLOCK;
          const int source_plane = offset / (2 * N) * vectors + offset / N % 2;
          if (offset < WEIGHT_SIZE)
            copy(INPUT_SLOTS + i, offset,
                 get_vector(weight.data, (first_vector + source_plane) * weight.columns + column),
                 column < weight.columns);
        }
      },
      [&] {
        prefetch_tile<Tile, MODE>(epilogue, first_column, get_output_pixel);
        for (int channel = threadIdx.x; channel < 8 * normalized_vectors; channel += BLOCK)
          affines[channel / 8][channel % 8] =
              finish_statistics(input_norm, channel, blockIdx.x + blockIdx.y == 0);
        if (normalized_vectors) __syncthreads();
      },
      [&](int step, Vector* stage) {
        if (normalized_vectors) {
          const AlignedArray<Affine, 8> thread_affines = affines[2 * (first_step + step) + plane];
#pragma unroll
          for (int i = 0; i < INPUT_SLOTS; ++i)
            if (pixels[i] != OUTSIDE)
              normalize_vector(stage[thread_offset + get_row(i)], thread_affines);
        }
      },
      [&](unsigned stage) {
        const unsigned inputs = stage + WEIGHT_SIZE + warpgroup * Tile::SLABS * 64;
#pragma unroll
        for (int tap = 0; tap < 9; ++tap)
          multiply_accumulate<Tile, false>(
              accumulators, {inputs + tap / 3 * pitch + tap % 3, 8, unsigned(layout.plane_size)},
              64, {stage + tap * 2 * N, 8, N});
      });

  if (!reduce_split_k<Tile>(accumulators, split)) return;
  store_tile<Tile, MODE>(accumulators, epilogue, first_column, get_output_pixel);
}

// One axis of a phase. Its output i is at first_output + i * output_step. Its tap t is tap
// first_tap + t * tap_step of the weights, and reads input first_input + i * stride + t * dilation.
struct PhaseAxis {
  FastDivmod outputs;
  int first_output;
  int first_input;
  int first_tap;
  int taps;
};

// The outputs that have the same taps. A forward pass has one phase. A strided layer's input
// gradient has one for each remainder modulo the stride, and so multiplies no zeros.
struct Phase {
  PhaseAxis height;
  PhaseAxis width;
  FastDivmod row_taps;  // width.taps, or 1 if there are none
};

constexpr int MAX_PHASES = 4;

struct PhaseList {
  Phase items[MAX_PHASES];
  int count;
};

// What all phases have in common along one axis.
struct GatherAxis {
  int input_size;
  int output_size;
  int kernel_size;
  int stride;
  int dilation;
  int output_step;
  int tap_step;
};

// The epilogue of a convolution with any window. blockIdx.z is the phase. A step is eight vectors
// of (tap, input channel), and each row's window is located once, before the main loop.
template <typename Tile, CHOICES(0, 1, 2, 3, 4) int MODE>
__global__ void __launch_bounds__(Tile::THREADS, Tile::MIN_BLOCKS)
    conv2d_fprop_gather(const AlignedArray<Half, 8>* x, PackedWeight weight, int batch,
                        GatherAxis height, GatherAxis width, PhaseList phases,
                        FastDivmod column_tiles, SplitK split, Epilogue epilogue) {
  constexpr int N = Tile::N, LANES = Tile::THREADS / 8;  // threads that copy one plane
  constexpr int INPUT_SLOTS = Tile::M / LANES, WEIGHT_SLOTS = N / LANES;
  constexpr int PLANE_SIZE = Tile::M + 1;  // odd, so that a row's vectors go to different banks
  const Phase phase = phases.items[blockIdx.z];
  const Divmod tile = divmod(blockIdx.x, column_tiles);
  const int first_row = tile.quotient * Tile::M, first_column = tile.remainder * N;
  const auto locate_row = [&](int row) {
    return unravel(first_row + row, phase.height.outputs, phase.width.outputs);
  };
  if (locate_row(0).image >= batch) return;  // another phase has more rows

  const int vectors = weight.vectors.value, first_step = blockIdx.y * split.steps;
  const int vector_count = phase.height.taps * phase.width.taps * vectors;
  const Pipeline pipeline = {static_cast<Vector*>(get_dynamic_shared()), 8 * (N + PLANE_SIZE),
                             max(min(split.steps, (vector_count + 7) / 8 - first_step), 1)};

  int tops[INPUT_SLOTS], lefts[INPUT_SLOTS], offsets[INPUT_SLOTS];
#pragma unroll
  for (int i = 0; i < INPUT_SLOTS; ++i) {
    const Pixel pixel = locate_row(threadIdx.x / 8 + i * LANES);
    const int top = phase.height.first_input + pixel.y * height.stride;
    tops[i] = pixel.image < batch ? top : height.input_size;
    lefts[i] = phase.width.first_input + pixel.x * width.stride;
    offsets[i] = ((pixel.image * height.input_size + top) * width.input_size + lefts[i]) * vectors;
  }
  struct Term {
    int tap_y, tap_x, vector;
    bool is_valid;
  };
  const auto locate_term = [&](int step, int plane) {
    const int index = 8 * (first_step + step) + plane;
    const Divmod vector = divmod(index, weight.vectors);
    const Divmod tap = divmod(vector.quotient, phase.row_taps);
    return Term{tap.quotient, tap.remainder, vector.remainder, index < vector_count};
  };
  const int warpgroup = get_warpgroup();
  const auto get_output_pixel = [&](int row) {
    const Pixel pixel = locate_row(row);
    const int y = phase.height.first_output + pixel.y * height.output_step;
    const int x = phase.width.first_output + pixel.x * width.output_step;
    const int index = (pixel.image * height.output_size + y) * width.output_size + x;
    return pixel.image < batch ? index : OUTSIDE;
  };

  typename Tile::Accumulators accumulators;
  run_pipeline<Tile, INPUT_SLOTS + WEIGHT_SLOTS>(
      accumulators, pipeline,
      [&](int step, auto copy) {
        // Neighboring threads read neighboring vectors: of a pixel's channels, then of a plane.
        Term term = locate_term(step, threadIdx.x % 8);
        const int dy = term.tap_y * height.dilation, dx = term.tap_x * width.dilation;
        const unsigned height_limit = term.is_valid ? height.input_size : 0;
        const int term_offset = (dy * width.input_size + dx) * vectors + term.vector;
#pragma unroll
        for (int i = 0; i < INPUT_SLOTS; ++i)
          copy(i, 8 * N + threadIdx.x % 8 * PLANE_SIZE + threadIdx.x / 8 + i * LANES,
               get_vector(x, offsets[i] + term_offset),
               unsigned(tops[i] + dy) < height_limit && unsigned(lefts[i] + dx) < width.input_size);

        term = locate_term(step, threadIdx.x / LANES);
        const int tap =
            (phase.height.first_tap + term.tap_y * height.tap_step) * width.kernel_size +
            phase.width.first_tap + term.tap_x * width.tap_step;
        const int column = first_column + threadIdx.x % LANES;
        const Vector* weights =
            get_vector(weight.data, (tap * vectors + term.vector) * weight.columns + column);
#pragma unroll
        for (int i = 0; i < WEIGHT_SLOTS; ++i)
          copy(INPUT_SLOTS + i, threadIdx.x / LANES * N + threadIdx.x % LANES + i * LANES,
               weights + i * LANES, term.is_valid && column + i * LANES < weight.columns);
      },
      [&] { prefetch_tile<Tile, MODE>(epilogue, first_column, get_output_pixel); },
      [](int, Vector*) {},
      [&](unsigned stage) {
        const unsigned inputs = stage + 8 * N + warpgroup * Tile::SLABS * 64;
#pragma unroll
        for (int plane = 0; plane < 8; plane += 2)
          multiply_accumulate<Tile, false>(accumulators,
                                           {inputs + plane * PLANE_SIZE, 8, PLANE_SIZE}, 64,
                                           {stage + plane * N, 8, N});
      });

  if (!reduce_split_k<Tile>(accumulators, split)) return;
  store_tile<Tile, MODE>(accumulators, epilogue, first_column, get_output_pixel);
}
