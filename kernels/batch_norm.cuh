// A batch norm's statistics, which the kernel before it sums and the kernel after it finishes.
#pragma once
#include "common.cuh"

// Blocks add their float32 partial sums to float64 totals atomically, in any order. Partial sums
// of float16 tensors are first rounded to multiples of 2^-28, well below float16's own resolution.
// Every addition is then exact while totals stay under 2^25, so the order changes no bit. Past
// that, and for float32 tensors, it can change only digits that float32 doesn't keep.
template <typename T>
__device__ __forceinline__ double quantize_partial_sum(float value) {
  return sizeof(T) == 2 ? rintf(value * 0x1p28f) * 0x1p-28f : value;
}

// The rows of a norm's `coefficients` [4, channels]. Its output is input * SCALE + SHIFT.
constexpr int SCALE = 0;
constexpr int SHIFT = 1;
constexpr int MEAN = 2;
constexpr int INVERSE_STD = 3;

// With `coefficients` null, there is no norm.
struct BatchNorm {
  OPTIONAL float* coefficients;  // written for the backward pass
  OPTIONAL const double* sums;  // [2, channels] of input - origin and its square; null in eval mode
  OPTIONAL const float* origins;  // null for zeros
  OPTIONAL const float* weight;
  OPTIONAL const float* bias;
  OPTIONAL float* running_mean;
  OPTIONAL float* running_var;
  double inverse_count;  // of the values in a channel
  float bessel_correction;
  float momentum;
  float eps;
  int channels;
};

struct Affine {
  float scale, shift;
};

// Exactly one thread for each channel `is_writer`: it saves the coefficients, and moves the
// running statistics toward the batch's.
__device__ __forceinline__ Affine finish_statistics(const BatchNorm& norm, int channel,
                                                    bool is_writer) {
  const float weight = norm.weight[channel], bias = norm.bias[channel];
  float mean, variance;
  if (norm.sums) {
    const double offset = norm.sums[channel] * norm.inverse_count;
    mean = norm.origins ? norm.origins[channel] + offset : offset;
    variance = norm.sums[norm.channels + channel] * norm.inverse_count - offset * offset;
    if (variance < 0) variance = 0;  // by rounding; fmaxf would also hide a NaN
  } else {
    mean = norm.running_mean[channel], variance = norm.running_var[channel];
  }
  const float inverse_std = 1 / sqrtf(variance + norm.eps);
  const float scale = weight * inverse_std, shift = fmaf(-mean, scale, bias);
  if (is_writer) {
    norm.coefficients[SCALE * norm.channels + channel] = scale;
    norm.coefficients[SHIFT * norm.channels + channel] = shift;
    norm.coefficients[MEAN * norm.channels + channel] = mean;
    norm.coefficients[INVERSE_STD * norm.channels + channel] = inverse_std;
  }
  if (is_writer && norm.sums) {
    const auto update = [&](float& running, float value) {
      running = fmaf(norm.momentum, value - running, running);
    };
    update(norm.running_mean[channel], mean);
    update(norm.running_var[channel], variance * norm.bessel_correction);
  }
  return {scale, shift};
}

// A NaN stays one, so that it reaches the loss.
__device__ __forceinline__ float apply_leaky_relu(float value, float negative_slope) {
  return value > 0 ? value : negative_slope * value;
}
