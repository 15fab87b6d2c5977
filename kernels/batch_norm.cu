// y = pool(leaky_relu(norm(x) + residual_norm(residual))) over [row, channel], and its gradients.
// The residual, its norm and the 2x2 pool are optional. The backward pass recomputes the
// activation's mask and the pool's argmax, so the forward pass stores neither.
//
// Each direction needs sums over every channel first, usually from a convolution's epilogue.
#include "batch_norm.cuh"
#include "reduce.cuh"

// A block takes `lanes` vectors of each of its rows, where that is a power of two up to 32.
// blockIdx.x selects the vectors, and blockIdx.y the rows. With a pool, rows are its outputs.
struct ChannelReduceLayout {
  int rows;
  int vectors;
  int lanes;
};

struct Activation {
  float negative_slope;
  bool is_max_pool;
  FastDivmod pooled_width;  // the input's height and width are even
};

// This thread's vector of each row.
__device__ __forceinline__ int get_vector(ChannelReduceLayout layout) {
  return blockIdx.x * layout.lanes + (threadIdx.x & (layout.lanes - 1));
}

// Calls process(row, load(row)) for each of this thread's rows, with UNROLL loads in flight.
// The whole block calls prepare(), while the first loads are in flight.
template <int UNROLL, typename Load, typename Prepare, typename Process>
__device__ __forceinline__ void for_each_row(ChannelReduceLayout layout, Load load, Prepare prepare,
                                             Process process) {
  const int step = THREADS / layout.lanes;
  const int end = get_vector(layout) < layout.vectors ? layout.rows : 0;
  int row = blockIdx.y * UNROLL * step + threadIdx.x / layout.lanes;
  decltype(load(0)) items[UNROLL];
  const auto load_items = [&] {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (row + i * step < end) items[i] = load(row + i * step);
  };
  load_items();
  prepare();
  for (; row < end; row += gridDim.y * UNROLL * step, load_items())
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (row + i * step < end) process(row + i * step, items[i]);
}

// Gives each thread compute(channel) for the channels of its vector. A block computes each once.
template <typename Value, int VECTOR_SIZE, typename Compute>
__device__ __forceinline__ void broadcast_channel_values(ChannelReduceLayout layout,
                                                         Value (&values)[VECTOR_SIZE],
                                                         Compute compute) {
  __shared__ Value table[VECTOR_SIZE][32];
  const int channel = blockIdx.x * layout.lanes * VECTOR_SIZE + threadIdx.x;
  if (threadIdx.x < layout.lanes * VECTOR_SIZE && channel < layout.vectors * VECTOR_SIZE)
    table[threadIdx.x % VECTOR_SIZE][threadIdx.x / VECTOR_SIZE] = compute(channel);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; ++i) values[i] = table[i][threadIdx.x & (layout.lanes - 1)];
}

// Adds the block's sums of `thread_sums` to totals [COUNT, channels].
template <typename T, int COUNT, int VECTOR_SIZE>
__device__ __forceinline__ void add_to_totals(ChannelReduceLayout layout,
                                              float (&thread_sums)[COUNT][VECTOR_SIZE],
                                              double* totals) {
  __shared__ float warp_sums[THREADS / 32][COUNT * VECTOR_SIZE][33];
  for (int distance = 16; distance >= layout.lanes; distance /= 2)
#pragma unroll
    for (int i = 0; i < COUNT * VECTOR_SIZE; ++i) {
      float& sum = thread_sums[i / VECTOR_SIZE][i % VECTOR_SIZE];
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
#pragma unroll
  for (int i = 0; i < COUNT * VECTOR_SIZE; ++i)
    warp_sums[threadIdx.x / 32][i][threadIdx.x % 32] =
        thread_sums[i / VECTOR_SIZE][i % VECTOR_SIZE];
  __syncthreads();
  const int channels = layout.vectors * VECTOR_SIZE;
  const int channel = blockIdx.x * layout.lanes * VECTOR_SIZE + threadIdx.x;
  if (threadIdx.x >= layout.lanes * VECTOR_SIZE || channel >= channels) return;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; ++warp)
      sum +=
          warp_sums[warp][k * VECTOR_SIZE + threadIdx.x % VECTOR_SIZE][threadIdx.x / VECTOR_SIZE];
    atomicAdd(totals + k * channels + channel, quantize_partial_sum<T>(sum));
  }
}

// sums [2, channels] += x - origins and its square, where `origins` gets x's first row. Measuring
// from near the mean keeps the variance from being the small difference of large numbers.
template <typename T, int VECTOR_SIZE>
__global__ void batch_norm_statistics(const AlignedArray<T, VECTOR_SIZE>* x, double* sums,
                                      float* origins, ChannelReduceLayout layout) {
  const int vector = get_vector(layout);
  const AlignedArray<T, VECTOR_SIZE> origin = x[min(vector, layout.vectors - 1)];
  float thread_sums[2][VECTOR_SIZE] = {};
  for_each_row<4>(
      layout, [&](int row) { return x[row * layout.vectors + vector]; }, [] {},
      [&](int row, const AlignedArray<T, VECTOR_SIZE>& values) {
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) {
          if (row == 0) origins[vector * VECTOR_SIZE + i] = origin[i];
          const float difference = values[i] - origin[i];
          thread_sums[0][i] += difference;
          thread_sums[1][i] += difference * difference;
        }
      });
  add_to_totals<T>(layout, thread_sums, sums);
}

// Only writes `norm.coefficients`, for a convolution's epilogue to apply.
__global__ void batch_norm_coefficients(BatchNorm norm, int count) {
  if (get_thread_index() < count) finish_statistics(norm, get_thread_index(), true);
}

// One channel's norms. Without its own, a residual has scale 1 and shift 0.
struct ChannelNorms {
  Affine x, residual;
};

// What one output vector depends on, and its gradient.
template <typename T, int VECTOR_SIZE, bool HAS_RESIDUAL, bool HAS_POOL>
struct PoolWindow {
  using Values = AlignedArray<T, VECTOR_SIZE>;
  static constexpr int SIZE = HAS_POOL ? 4 : 1;
  static constexpr int UNROLL = HAS_POOL ? 1 : HAS_RESIDUAL || sizeof(Values) > 16 ? 2 : 4;
  Values x[SIZE], residual[SIZE], grad;

  __device__ static int get_index(ChannelReduceLayout layout, Activation activation, int row,
                                  int tap) {
    if constexpr (HAS_POOL) {
      const Divmod column = divmod(row, activation.pooled_width);
      row =
          2 * ((2 * column.quotient + tap / 2) * activation.pooled_width.value + column.remainder) +
          tap % 2;
    }
    return row * layout.vectors + get_vector(layout);
  }

  __device__ static PoolWindow load(const Values* x, const Values* residual, const Values* grad,
                                ChannelReduceLayout layout, Activation activation, int row) {
    PoolWindow window;
#pragma unroll
    for (int tap = 0; tap < SIZE; ++tap) {
      const int index = get_index(layout, activation, row, tap);
      window.x[tap] = x[index];
      if constexpr (HAS_RESIDUAL) window.residual[tap] = residual[index];
    }
    if (grad) window.grad = grad[row * layout.vectors + get_vector(layout)];
    return window;
  }

  // Channel i of a tap, before the activation.
  __device__ float normalize(int tap, int i, ChannelNorms norms) const {
    const float value = fmaf(x[tap][i], norms.x.scale, norms.x.shift);
    if constexpr (!HAS_RESIDUAL) return value;
    return value + fmaf(residual[tap][i], norms.residual.scale, norms.residual.shift);
  }

  // Returns the first of the largest taps, or a NaN, which must reach the loss.
  __device__ static int find_argmax(const float (&values)[SIZE], float& maximum) {
    int argmax = 0;
    maximum = values[0];
#pragma unroll
    for (int tap = 1; tap < SIZE; ++tap)
      if (values[tap] > maximum || isnan(values[tap])) maximum = values[tap], argmax = tap;
    return argmax;
  }

  __device__ float compute_output(int i, ChannelNorms norms, Activation activation) const {
    float values[SIZE], sum = 0, maximum;
#pragma unroll
    for (int tap = 0; tap < SIZE; ++tap)
      sum += values[tap] = apply_leaky_relu(normalize(tap, i, norms), activation.negative_slope);
    find_argmax(values, maximum);
    return !HAS_POOL || activation.is_max_pool ? maximum : sum / SIZE;
  }

  // The gradient of each tap before the activation.
  __device__ void compute_gradients(int i, ChannelNorms norms, Activation activation,
                                    float (&gradients)[SIZE]) const {
    float values[SIZE], maximum;
#pragma unroll
    for (int tap = 0; tap < SIZE; ++tap) values[tap] = normalize(tap, i, norms);
    const int argmax = find_argmax(values, maximum);
#pragma unroll
    for (int tap = 0; tap < SIZE; ++tap) {
      const float weight = HAS_POOL && activation.is_max_pool ? tap == argmax : 1.f / SIZE;
      gradients[tap] = grad[i] * weight * (values[tap] > 0 ? 1 : activation.negative_slope);
    }
  }
};

template <typename T, int VECTOR_SIZE, bool HAS_RESIDUAL, bool HAS_POOL>
__global__ void batch_norm_forward(const AlignedArray<T, VECTOR_SIZE>* x, BatchNorm norm,
                                   OPTIONAL const AlignedArray<T, VECTOR_SIZE>* residual,
                                   BatchNorm residual_norm, Activation activation,
                                   AlignedArray<T, VECTOR_SIZE>* y, ChannelReduceLayout layout) {
  using Item = PoolWindow<T, VECTOR_SIZE, HAS_RESIDUAL, HAS_POOL>;
  ChannelNorms norms[VECTOR_SIZE];
  const auto finish_norms = [&](int channel) {
    ChannelNorms result = {finish_statistics(norm, channel, blockIdx.y == 0), {1, 0}};
    if (HAS_RESIDUAL && residual_norm.coefficients)
      result.residual = finish_statistics(residual_norm, channel, blockIdx.y == 0);
    return result;
  };
  for_each_row<Item::UNROLL>(
      layout, [&](int row) { return Item::load(x, residual, nullptr, layout, activation, row); },
      [&] { broadcast_channel_values(layout, norms, finish_norms); },
      [&](int row, const Item& window) {
        typename Item::Values outputs;
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i)
          outputs[i] = T(window.compute_output(i, norms[i], activation));
        y[row * layout.vectors + get_vector(layout)] = outputs;
      });
}

// What the backward pass has of a norm. With `coefficients` null, there is no norm.
struct SavedNorm {
  OPTIONAL const float* coefficients;
  OPTIONAL float* weight_grad;
  OPTIONAL float* bias_grad;
  float inverse_count;  // the weight of one value in the statistics: 0 in eval mode
};

// One channel of a norm in the backward pass. The gradient of its input is
// affine.scale * output gradient + correction.scale * input + correction.shift.
struct NormGradient {
  Affine affine, correction;
  float mean;

  __device__ float apply(float grad, float input) const {
    return fmaf(affine.scale, grad, fmaf(correction.scale, input, correction.shift));
  }
};

struct ChannelGradients {
  NormGradient x, residual;
};

__device__ __forceinline__ NormGradient load_norm(const SavedNorm& norm, int channel,
                                                  int channels) {
  if (!norm.coefficients) return {{1, 0}, {0, 0}, 0};
  const auto get = [&](int row) { return norm.coefficients[row * channels + channel]; };
  return {{get(SCALE), get(SHIFT)}, {0, 0}, get(MEAN)};
}

// sums [3, channels] += g, g (x - its mean) and g (residual - its mean), where g is the gradient
// before the activation.
template <typename T, int VECTOR_SIZE, bool HAS_RESIDUAL, bool HAS_POOL>
__global__ void batch_norm_backward_sums(const AlignedArray<T, VECTOR_SIZE>* grad,
                                         const AlignedArray<T, VECTOR_SIZE>* x, SavedNorm norm,
                                         OPTIONAL const AlignedArray<T, VECTOR_SIZE>* residual,
                                         SavedNorm residual_norm, Activation activation,
                                         double* sums, ChannelReduceLayout layout) {
  using Item = PoolWindow<T, VECTOR_SIZE, HAS_RESIDUAL, HAS_POOL>;
  const int channels = layout.vectors * VECTOR_SIZE;
  ChannelGradients norms[VECTOR_SIZE];
  float thread_sums[2 + HAS_RESIDUAL][VECTOR_SIZE] = {};
  for_each_row<Item::UNROLL>(
      layout, [&](int row) { return Item::load(x, residual, grad, layout, activation, row); },
      [&] {
        broadcast_channel_values(layout, norms, [&](int channel) {
          return ChannelGradients{load_norm(norm, channel, channels),
                                  load_norm(residual_norm, channel, channels)};
        });
      },
      [&](int, const Item& window) {
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) {
          float gradients[Item::SIZE];
          window.compute_gradients(i, {norms[i].x.affine, norms[i].residual.affine}, activation,
                                   gradients);
#pragma unroll
          for (int tap = 0; tap < Item::SIZE; ++tap) {
            thread_sums[0][i] += gradients[tap];
            thread_sums[1][i] += gradients[tap] * (window.x[tap][i] - norms[i].x.mean);
            if constexpr (HAS_RESIDUAL)
              thread_sums[2][i] +=
                  gradients[tap] * (window.residual[tap][i] - norms[i].residual.mean);
          }
        }
      });
  add_to_totals<T>(layout, thread_sums, sums);
}

// The gradients of x, of the residual and of the norms' parameters, given those `sums`.
template <typename T, int VECTOR_SIZE, bool HAS_RESIDUAL, bool HAS_POOL>
__global__ void batch_norm_backward(const AlignedArray<T, VECTOR_SIZE>* grad,
                                    const AlignedArray<T, VECTOR_SIZE>* x, SavedNorm norm,
                                    OPTIONAL const AlignedArray<T, VECTOR_SIZE>* residual,
                                    SavedNorm residual_norm, Activation activation,
                                    const double* sums, AlignedArray<T, VECTOR_SIZE>* x_grad,
                                    OPTIONAL AlignedArray<T, VECTOR_SIZE>* residual_grad,
                                    ChannelReduceLayout layout) {
  using Item = PoolWindow<T, VECTOR_SIZE, HAS_RESIDUAL, HAS_POOL>;
  const int channels = layout.vectors * VECTOR_SIZE;
  // In training, an input also moved the mean and the variance that it was measured against.
  const auto finish_gradient = [&](const SavedNorm& saved, int channel, int sum_row) {
    NormGradient result = load_norm(saved, channel, channels);
    if (!saved.coefficients) return result;
    const float inverse_std = saved.coefficients[INVERSE_STD * channels + channel];
    const float bias_grad = sums[channel];
    const float weight_grad = float(sums[sum_row * channels + channel]) * inverse_std;
    if (blockIdx.y == 0)
      saved.weight_grad[channel] = weight_grad, saved.bias_grad[channel] = bias_grad;
    const float factor = -result.affine.scale * saved.inverse_count;
    result.correction.scale = factor * weight_grad * inverse_std;
    result.correction.shift = factor * bias_grad - result.correction.scale * result.mean;
    return result;
  };
  ChannelGradients norms[VECTOR_SIZE];
  for_each_row<Item::UNROLL>(
      layout, [&](int row) { return Item::load(x, residual, grad, layout, activation, row); },
      [&] {
        broadcast_channel_values(layout, norms, [&](int channel) {
          return ChannelGradients{finish_gradient(norm, channel, 1),
                                  finish_gradient(residual_norm, channel, 2)};
        });
      },
      [&](int row, const Item& window) {
        Item results;
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) {
          float gradients[Item::SIZE];
          window.compute_gradients(i, {norms[i].x.affine, norms[i].residual.affine}, activation,
                                   gradients);
#pragma unroll
          for (int tap = 0; tap < Item::SIZE; ++tap) {
            results.x[tap][i] = T(norms[i].x.apply(gradients[tap], window.x[tap][i]));
            if constexpr (HAS_RESIDUAL)
              results.residual[tap][i] =
                  T(norms[i].residual.apply(gradients[tap], window.residual[tap][i]));
          }
        }
#pragma unroll
        for (int tap = 0; tap < Item::SIZE; ++tap) {
          const int index = Item::get_index(layout, activation, row, tap);
          x_grad[index] = results.x[tap];
          if constexpr (HAS_RESIDUAL) residual_grad[index] = results.residual[tap];
        }
      });
}
