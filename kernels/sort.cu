// A stable merge sort of rows, and a scatter-add that it makes deterministic. CuPy's own sort can't
// be captured in a graph, and its scatter-add uses floating-point atomics.
//
// A thread moves one element straight to its index in the output, which it finds by counting or by
// binary search.
#include "common.cuh"

constexpr int RUN_LENGTH = 128;  // of the sorted runs that the first pass leaves

// Exactly one pointer is not null.
struct SortInput {
  OPTIONAL const float* floats;
  OPTIONAL const long long* integers;
};

// An integer that is ordered as the element is. The zeros are equal, and NaN is largest.
__device__ __forceinline__ long long get_sort_key(const SortInput& input, int index) {
  if (input.integers) return input.integers[index];
  const int bits = __float_as_uint(input.floats[index]), magnitude = bits & 0x7fffffff;
  return magnitude > 0x7f800000 ? 0x7fffffff : bits < 0 ? -magnitude : magnitude;
}

// The number of sorted `keys` that are less than `key`, or also equal if `counts_equal`.
__device__ __forceinline__ int count_smaller(const long long* keys, int length, long long key,
                                             bool counts_equal) {
  int low = 0, high = length;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < key || (counts_equal && keys[middle] == key)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Sorts every RUN_LENGTH elements of each row into `keys`, with their `indices` in the row.
__global__ void sort_runs(SortInput input, long long* keys, long long* indices, FastDivmod length,
                          int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const int column = divmod(index, length).remainder, start = index - column % RUN_LENGTH;
  const int end = min(start + RUN_LENGTH, index - column + length.value);
  const long long key = get_sort_key(input, index);
  int target = start;
  for (int other = start; other < end; ++other) {
    const long long other_key = get_sort_key(input, other);
    target += other_key < key || (other_key == key && other < index);
  }
  keys[target] = key, indices[target] = column;
}

// Merges each pair of sorted runs in a row. Of equal keys, those of the first run come first.
__global__ void merge_runs(const long long* keys, const long long* indices, long long* merged_keys,
                           long long* merged_indices, FastDivmod length, FastDivmod run_length,
                           int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const int column = divmod(index, length).remainder, row_start = index - column;
  const Divmod run = divmod(column, run_length);
  const int other_start = (run.quotient ^ 1) * run_length.value;
  const int other_length = min(run_length.value, length.value - other_start);
  const long long key = keys[index];
  const bool is_second = run.quotient % 2;
  const int rank = count_smaller(keys + row_start + other_start, other_length, key, is_second);
  const int target = index - is_second * run_length.value + rank;
  merged_keys[target] = key, merged_indices[target] = indices[index];
}

// The sum of get_term(i) for i = first, first + step, ... below `end`, while keys[i] stays equal.
template <typename GetTerm>
__device__ __forceinline__ float sum_equal_keys(const long long* keys, int first, int end, int step,
                                                GetTerm get_term) {
  constexpr int BATCH = 4;  // loads in flight
  const long long key = keys[first];
  float sum = 0;
  for (; first < end && keys[first] == key; first += BATCH * step) {
    float terms[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
      const int i = first + k * step;
      terms[k] = i < end && keys[i] == key ? get_term(i) : 0;
    }
#pragma unroll
    for (int k = 0; k < BATCH; ++k) sum += terms[k];
  }
  return sum;
}

// total[key] = the sum of the `rows` with that index, up to the end of the run in which it first
// occurs. `keys` are the sorted indices, and `order` their original positions. A frequent index
// continues in later runs, whose sums go to `carries`. A thread for each element of `rows`.
template <typename T>
__global__ void sum_sorted_rows(const T* rows, const long long* keys, const long long* order,
                                float* total, float* carries, int key_count, FastDivmod channels,
                                int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const Divmod element = divmod(index, channels);
  const int first = element.quotient, run = first / RUN_LENGTH;
  const bool is_first = first == 0 || keys[first] != keys[first - 1];
  if (!is_first && first % RUN_LENGTH) return;
  float* target = is_first ? total + keys[first] * channels.value : carries + run * channels.value;
  target[element.remainder] =
      sum_equal_keys(keys, first, min((run + 1) * RUN_LENGTH, key_count), 1, [&](int i) {
        return float(rows[order[i] * channels.value + element.remainder]);
      });
}

// Adds `carries` to `total`. A thread for each of their elements after the first run's, of which
// that of an index's first carry adds them all.
__global__ void add_carries(const long long* keys, const float* carries, float* total,
                            int key_count, FastDivmod channels, int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  const Divmod element = divmod(index, channels);
  const int first = (element.quotient + 1) * RUN_LENGTH;
  const long long key = keys[first];
  if (keys[first - 1] != key || (first > RUN_LENGTH && keys[first - RUN_LENGTH - 1] == key)) return;
  total[key * channels.value + element.remainder] +=
      sum_equal_keys(keys, first, key_count, RUN_LENGTH, [&](int i) {
        return carries[i / RUN_LENGTH * channels.value + element.remainder];
      });
}
