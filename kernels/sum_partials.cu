// The second pass of split-K: adds partial sums in a fixed order, for several arrays in one launch.
#include "reduce.cuh"

// total[column] = the sum of partial_sums[row, column] over the rows
struct SumTask {
  const float* partial_sums;
  float* total;
  int rows;
  int columns;
  int slices;  // threads that share a column: a power of two
  int first_block;
};

constexpr int MAX_SUM_TASKS = 32;

struct SumList {
  SumTask items[MAX_SUM_TASKS];
  int count;
};

// VECTOR_SIZE divides every task's `columns`, and changes no bit of the result.
template <CHOICES(1, 4) int VECTOR_SIZE>
__global__ void sum_partials(SumList tasks) {
  using Floats = AlignedArray<float, VECTOR_SIZE>;
  __shared__ Floats slice_sums[THREADS];
  const SumTask& task = find_task(tasks);
  const int width = THREADS / task.slices, vectors = task.columns / VECTOR_SIZE;
  const int vector = (blockIdx.x - task.first_block) * width + threadIdx.x % width;
  Floats sum = {};
  const auto add = [&](const Floats term) {
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i) sum[i] += term[i];
  };
  const Floats* column = reinterpret_cast<const Floats*>(task.partial_sums) + vector;
  const int rows = vector < vectors ? task.rows : 0, slices = task.slices;
  for (int first = threadIdx.x / width; first < rows; first += 8 * slices) {
    Floats terms[8];  // all in flight at once
#pragma unroll
    for (int i = 0; i < 8; ++i)
      terms[i] = first + i * slices < rows ? column[(first + i * slices) * vectors] : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) add(terms[i]);
  }
  slice_sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= width || vector >= vectors) return;
  for (int slice = 1; slice < task.slices; ++slice) add(slice_sums[slice * width + threadIdx.x]);
  reinterpret_cast<Floats*>(task.total)[vector] = sum;
}
