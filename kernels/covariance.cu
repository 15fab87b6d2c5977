// The steps of covariance pooling between its products (bmm.cu) and its eigensolver (eigh.cuh).
// scratchnet/backends/portable/covariance.py has the formulas.
#include "reduce.cuh"

constexpr int CENTER_THREADS = 1024;

// y[i] = function(x[i]) for i = begin, begin + stride, ... below `end`. The compiler can't move a
// load above a store that may alias it, so this issues a batch of loads before their stores.
template <typename Input, typename Output, typename Function>
__device__ __forceinline__ void map_strided(const Input* x, Output* y, int begin, int end,
                                            int stride, Function function) {
  constexpr int BATCH = 8;
  for (int first = begin; first < end; first += BATCH * stride) {
    Input values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * stride < end) values[i] = x[first + i * stride];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * stride < end) y[first + i * stride] = Output(function(values[i]));
  }
}

// y = (x - mean) * scale, where the mean is over the positions of x [N, positions, channels].
// This map is its own adjoint. A block takes 32 channels of image blockIdx.x.
template <typename Input, typename Output>
__global__ void __launch_bounds__(CENTER_THREADS)
    center_positions(const Input* x, Output* y, int positions, int channels, float scale) {
  constexpr int WARPS = CENTER_THREADS / 32;
  __shared__ float warp_sums[WARPS][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, channel = blockIdx.y * 32 + lane;
  const int offset = blockIdx.x * positions * channels + channel;
  const int end = channel < channels ? positions : 0;
  float sum = 0;
#pragma unroll 8
  for (int position = warp; position < end; position += WARPS)
    sum += x[offset + position * channels];
  warp_sums[warp][lane] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) sum += warp_sums[other][lane];
  const float mean = sum / positions;
  map_strided(x + offset, y + offset, warp * channels, end * channels, WARPS * channels,
              [&](float value) { return (value - mean) * scale; });
}

// Splits orthogonal `rows` [N, rank, length], the longest of them last, into their norms `s` and
// `unit_rows`. Both are zero for a row under `threshold` times the longest. If `scaled` is given,
// it receives `eigenvectors` [N, rank, rank] with each row times its s. A warp takes one row.
__global__ void normalize_rows(const float* rows, const float* eigenvectors, float* s,
                               float* unit_rows, OPTIONAL float* scaled, int rank, int length,
                               float threshold, int count) {
  if (get_thread_index() >= count) return;
  const int row = get_thread_index() / 32, lane = threadIdx.x % 32;
  const float* values = rows + row * length;
  const float* longest = rows + ((row / rank + 1) * rank - 1) * length;
  float squares = 0, longest_squares = 0;
#pragma unroll 8
  for (int i = lane; i < length; i += 32)
    squares += values[i] * values[i], longest_squares += longest[i] * longest[i];
  const float norm = sqrtf(warp_sum(squares));
  // This is false for a NaN, which must propagate.
  const bool is_negligible = norm <= threshold * sqrtf(warp_sum(longest_squares));
  const float singular_value = is_negligible ? 0 : norm, reciprocal = is_negligible ? 0 : 1 / norm;
  if (lane == 0) s[row] = singular_value;
  map_strided(values, unit_rows + row * length, lane, length, 32,
              [&](float value) { return value * reciprocal; });
  if (scaled)
    map_strided(eigenvectors + row * rank, scaled + row * rank, lane, rank, 32,
                [&](float value) { return value * singular_value; });
}

// y = x + x^T, for x [N, side, side]. A block takes a tile of 32 x 32 of matrix blockIdx.x.
__global__ void add_transpose(const float* x, float* y, int side) {
  constexpr int WARPS = THREADS / 32;
  __shared__ float mirrored[32][33];
  const int first_row = blockIdx.y * 32, first_column = blockIdx.z * 32;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto get_index = [&](int row, int column) {
    return (blockIdx.x * side + min(row, side - 1)) * side + min(column, side - 1);
  };
  float values[32 / WARPS];
#pragma unroll
  for (int pass = 0; pass < 32 / WARPS; ++pass) {
    const int i = pass * WARPS + warp;
    values[pass] = x[get_index(first_row + i, first_column + lane)];
    mirrored[lane][i] = x[get_index(first_column + i, first_row + lane)];
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < 32 / WARPS; ++pass) {
    const int i = pass * WARPS + warp;
    if (first_row + i < side && first_column + lane < side)
      y[get_index(first_row + i, first_column + lane)] = values[pass] + mirrored[i][lane];
  }
}

// Copies the upper triangles of `matrices` [N, side, side] to `triangles`, row by row. With UNPACK
// it copies them back, with zeros below the diagonal. A warp takes one row.
template <bool UNPACK>
__global__ void copy_triangle(float* matrices, float* triangles, int side, int count) {
  if (get_thread_index() >= count) return;
  const int index = get_thread_index() / 32, row = index % side;
  float* matrix_row = matrices + index * side;
  float* triangle_row =
      triangles + index / side * (side * (side + 1) / 2) + row * side - row * (row + 1) / 2;
  const int lane = threadIdx.x % 32;
  if (UNPACK) {
    for (int column = lane; column < row; column += 32) matrix_row[column] = 0;
    map_strided(triangle_row, matrix_row, row + lane, side, 32, [](float x) { return x; });
  } else {
    map_strided(matrix_row, triangle_row, row + lane, side, 32, [](float x) { return x; });
  }
}
