// The types that every kernel uses. They need no toolkit header, so NVRTC alone compiles them.
#pragma once
#include "ptx.cuh"

// Annotations for the launcher. OPTIONAL marks a pointer that may be null, and CHOICES lists the
// values that an integer template parameter may take.
#define OPTIONAL
#define CHOICES(...)

#define INFINITE __uint_as_float(0x7f800000)  // NVRTC has no INFINITY

// The block size of every kernel whose __launch_bounds__ name no other.
constexpr int THREADS = 256;

// float16, for storage only: arithmetic is done in float.
struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float value) : bits(cvt_f16_f32(value)) {}
  __device__ operator float() const { return cvt_f32_f16(bits); }
};

// A vector of N consecutive elements, aligned so that an instruction moves up to 16 bytes of it.
template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) AlignedArray {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// A GPU has no integer division, so the host prepares an equivalent multiplication and shift.
struct FastDivmod {
  int value;
  unsigned multiplier;
  int shift;
};

struct Divmod {
  int quotient;
  int remainder;
};

// Exact for 0 <= dividend < 2^31.
__device__ __forceinline__ Divmod divmod(int dividend, FastDivmod divisor) {
  const int quotient = (__umulhi(dividend, divisor.multiplier) + dividend) >> divisor.shift;
  return {quotient, dividend - quotient * divisor.value};
}

__device__ __forceinline__ int get_thread_index() { return blockIdx.x * THREADS + threadIdx.x; }

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
