// Float16 copies of weights and activations, in the layouts that convolutions load.
#include "reduce.cuh"

// padded[row, c] = x[row, c], and zero from `channels` on. A thread writes one vector.
template <typename T>
__global__ void pad_channels(const T* x, AlignedArray<Half, 8>* padded, int channels,
                             FastDivmod vectors, int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const Divmod vector = divmod(index, vectors);
  AlignedArray<Half, 8> values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int channel = 8 * vector.remainder + i;
    values[i] = Half(channel < channels ? float(x[vector.quotient * channels + channel]) : 0.f);
  }
  padded[index] = values;
}

// `packed` is [tap][term / 8][column][8], padded with zeros. Forward, a term is an input channel
// and a column an output channel. For the input gradient they swap, and the taps are reversed.
struct PackingTask {
  const float* weight;  // [tap, in_channels, out_channels]
  Half* packed;
  int taps;
  int in_channels;
  int out_channels;
  bool is_transposed;
  int first_block;
};

constexpr int MAX_PACKING_TASKS = 96;

struct PackingList {
  PackingTask items[MAX_PACKING_TASKS];
  int count;
};

// A thread writes one vector.
__global__ void pack_weights(PackingList tasks) {
  const PackingTask& task = find_task(tasks);
  const int terms = task.is_transposed ? task.out_channels : task.in_channels;
  const int channels = task.is_transposed ? task.in_channels : task.out_channels;
  const unsigned vectors = (terms + 7) / 8, columns = (channels + 31) / 32 * 32;
  const unsigned index = (blockIdx.x - task.first_block) * THREADS + threadIdx.x;
  const int column = index % columns, first_term = index / columns % vectors * 8;
  const int tap = index / columns / vectors;
  if (tap >= task.taps) return;
  // The permutation that conv_epilogue.cuh describes: column 8j + 2q + e is channel 8q + 2j + e.
  const int channel = column / 32 * 32 + column / 2 % 4 * 8 + column / 8 % 4 * 2 + column % 2;
  const float* source = task.weight +
                        (task.is_transposed ? task.taps - 1 - tap : tap) * terms * channels +
                        (task.is_transposed ? channel * terms : channel);
  const int stride = task.is_transposed ? 1 : channels;
  AlignedArray<Half, 8> values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int term = first_term + i;
    values[i] = Half(term < terms && channel < channels ? source[term * stride] : 0.f);
  }
  reinterpret_cast<AlignedArray<Half, 8>*>(task.packed)[index] = values;
}
