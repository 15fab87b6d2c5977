// Counter-based random numbers: each is a hash of a key and an index, so no generator state is
// stored. scratchnet/backends/portable/base.py gives the same bits.
#pragma once
#include "common.cuh"

// MurmurHash3's finalizer: each input bit flips half of the output bits.
__device__ __forceinline__ unsigned mix_bits(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// The key of the independent stream number `counter` under `key`.
__device__ __forceinline__ unsigned derive_key(unsigned key, unsigned counter) {
  return mix_bits(mix_bits(key) + counter);
}

__device__ __forceinline__ unsigned draw_bits(unsigned key, unsigned index) {
  return mix_bits(index * 0x9e3779b9u + key);
}

// Uniform in [0, 1). It has 24 bits, so it is exact in float.
__device__ __forceinline__ float draw_uniform(unsigned key, unsigned index) {
  return (draw_bits(key, index) >> 8) * (1.f / (1 << 24));
}

// floor(draw_uniform(key, index) * count), with no rounding of the product.
__device__ __forceinline__ int draw_integer(unsigned key, unsigned index, int count) {
  return __umulhi(draw_bits(key, index) & ~0xffu, count);
}
