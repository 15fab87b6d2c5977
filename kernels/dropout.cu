// Dropout: y = x * scale where an element's random bits reach `threshold`, and x * 0 elsewhere. The
// mask is the portable back end's, bit for bit. `count` is in vectors.
//
// The forward pass passes `rng_state`, [seed, draw count], and a zeroed `counter`. Its last block
// saves the draw's key and advances the state. The backward pass passes neither, and recomputes the
// mask from `saved_key`.
#include "random.cuh"
#include "reduce.cuh"

template <typename T, int VECTOR_SIZE>
__global__ void apply_dropout(const AlignedArray<T, VECTOR_SIZE>* x,
                              AlignedArray<T, VECTOR_SIZE>* y, OPTIONAL unsigned* rng_state,
                              OPTIONAL int* counter, unsigned* saved_key, unsigned threshold,
                              float scale, int count) {
  const int index = get_thread_index();
  AlignedArray<T, VECTOR_SIZE> values = x[min(index, count - 1)];
  const unsigned draw_count = rng_state ? rng_state[1] : 0;
  const unsigned key = rng_state ? derive_key(rng_state[0], draw_count) : *saved_key;
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k)
    values[k] = T(values[k] * (draw_bits(key, index * VECTOR_SIZE + k) >= threshold ? scale : 0));
  if (index < count) y[index] = values;
  if (rng_state && is_last_block(counter, gridDim.x) && threadIdx.x == 0) {
    *saved_key = key;
    rng_state[1] = draw_count + 1;
  }
}

// Saves the key of the next draw and advances `rng_state`, for a kernel that drops its own values.
__global__ void draw_dropout_key(unsigned* rng_state, unsigned* key) {
  if (get_thread_index() == 0) *key = derive_key(rng_state[0], rng_state[1]++);
}
