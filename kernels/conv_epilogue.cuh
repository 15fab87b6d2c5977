// The GEMM epilogue: the split-K reduction, then batch norm, residual, activation and the store.
//
// mma leaves a thread with columns 8j + 2q and 8j + 2q + 1, where q is its lane modulo 4. Packed
// weights are permuted within every 32 columns so that those of four j are channels 8q to 8q + 7.
// A thread therefore loads and stores whole vectors, with no pass through shared memory.
#pragma once
#include "batch_norm.cuh"
#include "conv_geometry.cuh"
#include "gelu.cuh"
#include "gemm.cuh"
#include "reduce.cuh"

// The modes of an epilogue. `p` is the product, and a term whose pointer is null is left out.
// output = leaky_relu(p * scale + shift + addend), or with the addend after the activation
constexpr int AFFINE = 0;
// output = p, and sums += (output, output^2)
constexpr int STATISTICS = 1;
// p + addend is the gradient of a norm's activated output. output = that of its output before the
// activation, and sums += (output, output * (norm_input - mean)).
constexpr int NORM_BACKWARD = 2;
// output or float_output = p + shift, for any number of channels
constexpr int UNALIGNED = 3;
// output or float_output = activation(p + shift) + float_addend, for a multiple of 8 channels
constexpr int LINEAR = 4;

// The activations of mode LINEAR.
constexpr int NO_ACTIVATION = 0;
constexpr int RELU = 1;
constexpr int GELU = 2;
constexpr int GELU_TANH = 3;

struct Epilogue {
  OPTIONAL Half* output;
  OPTIONAL float* float_output;
  OPTIONAL const float* scale;
  OPTIONAL const float* shift;
  OPTIONAL const float* mean;
  OPTIONAL const Half* addend;
  OPTIONAL const float* float_addend;
  OPTIONAL const Half* norm_input;
  OPTIONAL const Half* norm_output;  // only if a residual keeps its sign from being recomputed
  OPTIONAL double* sums;  // [2, channels]
  float negative_slope;
  bool activates_first;
  int activation;
  int channels;
};

// Blocks along y each sum `steps` steps of one tile.
struct SplitK {
  OPTIONAL float* partial_sums;  // null if there is one block along y
  OPTIONAL int* counters;  // a zero for each tile
  int steps;
};

// Returns true in the one block of each tile that holds the total. Which block that is varies, but
// it adds the partial sums in a fixed order.
template <typename Tile>
__device__ __forceinline__ bool reduce_split_k(typename Tile::Accumulators& accumulators,
                                               const SplitK& split) {
  if (!split.partial_sums) return true;
  using Fragment = AlignedArray<float, 4>;
  constexpr int COLUMNS = Tile::N / 8, COUNT = Tile::SLABS * COLUMNS;
  Fragment* fragments = reinterpret_cast<Fragment*>(split.partial_sums) + threadIdx.x +
                        blockIdx.x * gridDim.y * COUNT * Tile::THREADS;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    float (&fragment)[4] = accumulators[i / COLUMNS][i % COLUMNS];
    fragments[(blockIdx.y * COUNT + i) * Tile::THREADS] =
        {fragment[0], fragment[1], fragment[2], fragment[3]};
  }
  if (!is_last_block(split.counters + blockIdx.x, gridDim.y)) return false;
  for_each_accumulator<Tile>(accumulators, [](float& value) { value = 0; });
  // The other blocks have exited, so this loop sets the kernel's latency: keep loads in flight.
  constexpr int BATCH = COUNT <= 8 ? 16 / COUNT : 1;
#pragma unroll 1
  for (int first = 0; first < gridDim.y; first += BATCH)
#pragma unroll
    for (int i = 0; i < BATCH * COUNT; ++i) {
      const bool exists = first + i / COUNT < gridDim.y;
      const Fragment fragment =
          exists ? fragments[(first * COUNT + i) * Tile::THREADS] : Fragment{};
#pragma unroll
      for (int k = 0; k < 4; ++k) accumulators[i % COUNT / COLUMNS][i % COLUMNS][k] += fragment[k];
    }
  return true;
}

// Sums each of `values` over the eight lanes that are equal modulo 4. Lane 4r + q gets the totals
// of values[2r] and values[2r + 1] in the first two: each exchange halves what a lane is left with.
template <int HALF = 8>
__device__ __forceinline__ void reduce_scatter(float (&values)[16]) {
  const bool keeps_upper = threadIdx.x & 2 * HALF;
#pragma unroll
  for (int i = 0; i < HALF; ++i) {
    const float lower = values[i], upper = values[HALF + i];
    values[i] =
        (keeps_upper ? upper : lower) + __shfl_xor_sync(~0u, keeps_upper ? lower : upper, 2 * HALF);
  }
  if constexpr (HALF > 2) reduce_scatter<HALF / 2>(values);
}

// Adds warp_sums [M / 16][2][N] to the totals. Float32 sums span one slab, whatever the tile.
template <typename Tile>
__device__ __forceinline__ void add_to_totals(const float* warp_sums, const Epilogue& epilogue,
                                              int first_channel) {
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * Tile::N; i += Tile::THREADS) {
    double total = 0;
#pragma unroll
    for (int slab = 0; slab < Tile::M / 64; ++slab) {
      const auto get = [&](int warp) { return warp_sums[(4 * slab + warp) * 2 * Tile::N + i]; };
      total += quantize_partial_sum<Half>(get(0) + get(1) + get(2) + get(3));
    }
    const int channel = first_channel + i % Tile::N;
    if (channel < epilogue.channels)
      atomicAdd(epilogue.sums + i / Tile::N * epilogue.channels + channel, total);
  }
}

using Floats = AlignedArray<float, 8>;

// The vectors that an epilogue reads for one of its outputs.
struct EpilogueInputs {
  Vector addend, norm_input, norm_output;
  Floats float_addend;
};

template <int MODE>
__device__ __forceinline__ EpilogueInputs load_inputs(const Epilogue& epilogue, int offset) {
  const auto load = [&](const Half* array, bool is_used) {
    return is_used && array && offset != OUTSIDE ? *reinterpret_cast<const Vector*>(array + offset)
                                                 : Vector{};
  };
  const bool has_float_addend = MODE == LINEAR && epilogue.float_addend && offset != OUTSIDE;
  return {load(epilogue.addend, MODE == AFFINE || MODE == NORM_BACKWARD),
          load(epilogue.norm_input, MODE == NORM_BACKWARD),
          load(epilogue.norm_output, MODE == NORM_BACKWARD),
          has_float_addend ? *reinterpret_cast<const Floats*>(epilogue.float_addend + offset)
                           : Floats{}};
}

// Stores the eight channels of `values` at `offset`, in mode LINEAR.
__device__ __forceinline__ void store_linear(const Epilogue& epilogue, float (&values)[8],
                                             const Floats& addend, int offset, int channel) {
  const auto apply = [&](auto formula) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = formula(values[i], i);
  };
  if (epilogue.shift) {
    const Floats shift = *reinterpret_cast<const Floats*>(epilogue.shift + channel);
    apply([&](float x, int i) { return x + shift[i]; });
  }
  if (epilogue.activation == RELU) apply([](float x, int) { return x < 0 ? 0 : x; });
  if (epilogue.activation == GELU) apply([](float x, int) { return x * compute_normal_cdf(x); });
  if (epilogue.activation == GELU_TANH) apply([](float x, int) { return x * compute_tanh_cdf(x); });
  Floats sums;
  apply([&](float x, int i) { return sums[i] = x + addend[i]; });
  if (epilogue.float_output) *reinterpret_cast<Floats*>(epilogue.float_output + offset) = sums;
  if (epilogue.output)
    *reinterpret_cast<Vector*>(epilogue.output + offset) = round_to_vector(values);
}

// Stores the eight channels of `values` at `offset`, and adds their terms to `sums`.
template <int MODE>
__device__ __forceinline__ void store_vector(const Epilogue& epilogue, float (&values)[8],
                                             const EpilogueInputs& inputs, int offset, int channel,
                                             float (&sums)[16]) {
  if constexpr (MODE == UNALIGNED) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (channel + i >= epilogue.channels) break;
      const float value = values[i] + (epilogue.shift ? __ldg(epilogue.shift + channel + i) : 0);
      if (epilogue.output) epilogue.output[offset + i] = Half(value);
      if (epilogue.float_output) epilogue.float_output[offset + i] = value;
    }
    return;
  }
  const auto load = [&](const float* array, float absent) {
    return array ? *reinterpret_cast<const Floats*>(array + channel)
                 : Floats{absent, absent, absent, absent, absent, absent, absent, absent};
  };
  if constexpr (MODE != STATISTICS) {
    const Floats scale = load(epilogue.scale, 1), shift = load(epilogue.shift, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float addend = inputs.addend[i];
      if constexpr (MODE == AFFINE) {
        const float before = epilogue.activates_first ? 0 : addend;
        const float value = fmaf(values[i], scale[i], shift[i]) + before;
        values[i] = apply_leaky_relu(value, epilogue.negative_slope) +
                    (epilogue.activates_first ? addend : 0);
      } else {
        const float output = epilogue.norm_output ? inputs.norm_output[i]
                                                  : fmaf(inputs.norm_input[i], scale[i], shift[i]);
        values[i] = (values[i] + addend) * (output > 0 ? 1 : epilogue.negative_slope);
      }
    }
  }
  const Vector rounded = round_to_vector(values);
  *reinterpret_cast<Vector*>(epilogue.output + offset) = rounded;
  if constexpr (MODE != AFFINE) {
    const Floats mean = load(MODE == NORM_BACKWARD ? epilogue.mean : nullptr, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float factor = MODE == STATISTICS ? rounded[i] : inputs.norm_input[i] - mean[i];
      sums[i] += rounded[i];
      sums[8 + i] = fmaf(rounded[i], factor, sums[8 + i]);
    }
  }
}

// Row `index` of the 2 * SLABS in which this thread has accumulators.
template <typename Tile>
__device__ __forceinline__ int get_accumulator_row(int index) {
  const int slab = threadIdx.x / 128 * Tile::SLABS + index / 2;
  return 64 * slab + threadIdx.x / 32 % 4 * 16 + index % 2 * 8 + threadIdx.x / 4 % 8;
}

// Starts to fetch what store_tile will read, so that it waits for L2 and not for device memory.
template <typename Tile, int MODE, typename GetPixel>
__device__ __forceinline__ void prefetch_tile(const Epilogue& epilogue, int first_channel,
                                              GetPixel get_pixel) {
  const int column = threadIdx.x % 4 * (Tile::N / 4), channel = first_channel + column;
  const auto prefetch = [&](const auto* array, int offset) {
    if (array && offset != OUTSIDE && channel < epilogue.channels)
      prefetch_l2(array + offset + channel);
  };
  if constexpr (MODE != STATISTICS) {
    if (threadIdx.x < 4) prefetch(epilogue.scale, 0), prefetch(epilogue.shift, 0);
    if (epilogue.addend || MODE == NORM_BACKWARD || (MODE == LINEAR && epilogue.float_addend)) {
#pragma unroll 1
      for (int i = 0; i < 2 * Tile::SLABS; ++i) {
        const int pixel = get_pixel(get_accumulator_row<Tile>(i));
        const int offset = pixel == OUTSIDE ? OUTSIDE : pixel * epilogue.channels;
        prefetch(epilogue.addend, offset);
        if constexpr (MODE == LINEAR) prefetch(epilogue.float_addend, offset);
        prefetch(epilogue.norm_input, offset);
        prefetch(epilogue.norm_output, offset);
      }
    }
  }
}

// Stores a block's tile. get_pixel(row) is the output pixel of one of its rows, or OUTSIDE.
template <typename Tile, int MODE, typename GetPixel>
__device__ __forceinline__ void store_tile(const typename Tile::Accumulators& accumulators,
                                           const Epilogue& epilogue, int first_channel,
                                           GetPixel get_pixel) {
  constexpr bool HAS_SUMS = MODE == STATISTICS || MODE == NORM_BACKWARD;
  constexpr int CHUNKS = Tile::N / 32, COUNT = Tile::SLABS * CHUNKS;
  float* warp_sums = static_cast<float*>(get_dynamic_shared());
  if constexpr (HAS_SUMS) __syncthreads();  // they overwrite the stages

  const int lane = threadIdx.x % 32, thread_channel = first_channel + lane % 4 * 8;
  int pixels[Tile::SLABS][2];
#pragma unroll
  for (int i = 0; i < 2 * Tile::SLABS; ++i)
    pixels[i / 2][i % 2] = get_pixel(get_accumulator_row<Tile>(i));
  // An item is 32 channels of one slab, of which a thread has a vector in each of two rows.
  const auto get_offset = [&](int item, int half) {
    const int pixel = pixels[item / CHUNKS][half], channel = thread_channel + item % CHUNKS * 32;
    const bool is_inside = pixel != OUTSIDE && channel < epilogue.channels;
    return is_inside ? pixel * epilogue.channels + channel : OUTSIDE;
  };

  // The compiler can't move a load above a store, so loads are issued this many items early.
  constexpr bool HAS_WIDE_INPUTS = MODE == NORM_BACKWARD || MODE == LINEAR;
  constexpr int LOOKAHEAD = HAS_WIDE_INPUTS ? (Tile::SLABS * Tile::N == 128 ? 0 : 1) : 3;
  EpilogueInputs inputs[COUNT][2];
#pragma unroll
  for (int item = -LOOKAHEAD; item < COUNT; ++item) {
#pragma unroll
    for (int half = 0; half < 2 && item + LOOKAHEAD < COUNT; ++half)
      inputs[item + LOOKAHEAD][half] =
          load_inputs<MODE>(epilogue, get_offset(item + LOOKAHEAD, half));
    if (item < 0) continue;
    const int slab = item / CHUNKS, chunk = item % CHUNKS;
    float sums[16] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = accumulators[slab][4 * chunk + i / 2][2 * half + i % 2];
      const int offset = get_offset(item, half), channel = thread_channel + 32 * chunk;
      if (offset == OUTSIDE) continue;
      if constexpr (MODE == LINEAR) {
        store_linear(epilogue, values, inputs[item][half].float_addend, offset, channel);
      } else {
        store_vector<MODE>(epilogue, values, inputs[item][half], offset, channel, sums);
      }
    }
    if constexpr (HAS_SUMS) {
      reduce_scatter(sums);
      const int sum_row = get_accumulator_row<Tile>(2 * slab) / 16 * 2 + lane / 16;
      const int column = 32 * chunk + lane % 4 * 8 + lane / 4 % 4 * 2;
      *reinterpret_cast<AlignedArray<float, 2>*>(warp_sums + sum_row * Tile::N + column) = {
          sums[0], sums[1]};
    }
  }
  if constexpr (HAS_SUMS) add_to_totals<Tile>(warp_sums, epilogue, first_channel);
}
