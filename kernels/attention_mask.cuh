// The mask of attention scores [batch, head, query, key].
#pragma once
#include "common.cuh"

// At most one pointer is not null. Strides are in elements, and 0 along a broadcast axis.
struct AttentionMask {
  OPTIONAL const bool* is_visible;
  OPTIONAL const float* addends;
  int batch_stride;
  int head_stride;
  int query_stride;
  int key_stride;
  bool is_causal;  // query i excludes each key j > i
};

// Returns `score` plus its addend, or -inf if the mask excludes it.
__device__ __forceinline__ float apply_mask(const AttentionMask& mask, float score, int batch,
                                            int head, int query, int key) {
  const int offset = batch * mask.batch_stride + head * mask.head_stride +
                     query * mask.query_stride + key * mask.key_stride;
  if (mask.addends) score += mask.addends[offset];
  if (mask.is_visible && !mask.is_visible[offset]) return -INFINITE;
  return mask.is_causal && key > query ? -INFINITE : score;
}

// What a softmax subtracts from a row's scores: their maximum, or 0 if all are excluded.
__device__ __forceinline__ float get_softmax_shift(float maximum) {
  return maximum == -INFINITE ? 0 : maximum;
}
