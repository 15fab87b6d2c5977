// What the stages of the symmetric eigensolver share.
//
// The solver reduces a positive semidefinite float32 matrix to a tridiagonal one (tridiagonal.cu),
// solves that by divide and conquer, and transforms the eigenvectors back (eigenvectors.cu).
#pragma once
#include "reduce.cuh"

using Float4 = AlignedArray<float, 4>;

// Row k of a symmetric tridiagonal matrix: elements (k, k) and (k, k - 1).
using TridiagonalRow = AlignedArray<float, 2>;

// Sums over each group of LANES consecutive lanes. The whole warp must call this.
template <int LANES>
__device__ __forceinline__ float group_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Returns the largest diagonal element, which bounds every element of a semidefinite matrix.
// Dividing by it keeps squares in range. The whole warp must call this.
__device__ __forceinline__ float get_magnitude(const float* diagonal, int stride, int size) {
  float magnitude = 1e-36f;
#pragma unroll 8
  for (int i = threadIdx.x % 32; i < size; i += 32)
    magnitude = fmaxf(magnitude, diagonal[i * stride]);
  return warp_max(magnitude);
}
