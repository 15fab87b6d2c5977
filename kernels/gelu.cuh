// GELU, x * cdf(x), where cdf is the standard normal CDF or its tanh approximation.
#pragma once
#include "common.cuh"

constexpr float SQRT_2_OVER_PI = 0.79788456f, GELU_CUBIC = 0.044715f;

__device__ __forceinline__ float compute_normal_cdf(float x) {
  return 0.5f + 0.5f * erff(0.70710678f * x);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
__device__ __forceinline__ float compute_tanh_cdf(float x) {
  return sigmoid(2 * SQRT_2_OVER_PI * x * (1 + GELU_CUBIC * x * x));
}

__device__ __forceinline__ float compute_gelu_derivative(float x) {
  return compute_normal_cdf(x) + 0.5f * SQRT_2_OVER_PI * x * expf(-0.5f * x * x);
}

__device__ __forceinline__ float compute_gelu_tanh_derivative(float x) {
  const float cdf = compute_tanh_cdf(x);
  return cdf + x * cdf * (1 - cdf) * 2 * SQRT_2_OVER_PI * (1 + 3 * GELU_CUBIC * x * x);
}
