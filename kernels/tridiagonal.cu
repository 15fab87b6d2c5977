// Householder reduction of symmetric matrices [N, size, size] to tridiagonal form.
//
// Step k, from size - 1 down to 0, finds the reflector H = I - v v^T that zeroes the first k - 1
// elements of row k. It writes v to reflectors[k][0..k), and replaces the leading k x k block A by
//
//   H A H = A - v w^T - w v^T,  where w = A v - (v^T A v / 2) v.
//
// The last REGISTER_ROWS steps run in one kernel, on a matrix in registers. Each step before those
// takes two launches, on the matrix in global memory.
#include "eigh.cuh"

constexpr int REGISTER_ROWS = 256;
constexpr int BLOCK_ROWS = 8;  // of a matrix in global memory: one for each warp
constexpr int SIDE = 16;       // of the square of threads that holds a matrix in registers
constexpr int TILE_COUNT = REGISTER_ROWS / SIDE;
static_assert(BLOCK_ROWS * 32 == THREADS && SIDE * SIDE == THREADS && TILE_COUNT % 4 == 0);

// The reflector that maps a vector x to `beta` times its last unit vector.
struct Reflector {
  float beta, scale;

  __device__ Reflector(float squared_norm, float last) {
    const float norm = sqrtf(squared_norm);
    beta = -copysignf(norm, last);
    // Where squares underflow, x is far below the matrix's rounding error, and H is the identity.
    scale = squared_norm > 1e-30f ? rsqrtf(squared_norm + norm * fabsf(last)) : 0;
  }

  __device__ float get_element(float x, bool is_last) const {
    return (is_last ? x - beta : x) * scale;
  }
};

// The first half of step k for matrix blockIdx.y: writes v, tridiagonal[k] and products = A v.
__global__ void multiply_by_reflector(const float* matrices, float* reflectors,
                                      AlignedArray<float, 2>* tridiagonal, float* products,
                                      int size, int k) {
  const int first_row = blockIdx.y * size, row = blockIdx.x * BLOCK_ROWS + threadIdx.x / 32;
  const float* x = matrices + (first_row + k) * size;
  const float magnitude = get_magnitude(matrices + first_row * size, size + 1, size);
  const float scale = 1 / magnitude;
  float squared_norm = 0;
  for (int i = threadIdx.x; i < k; i += THREADS) squared_norm += (x[i] * scale) * (x[i] * scale);
  const Reflector reflector(block_sum(squared_norm), x[k - 1] * scale);
  if (row >= k) return;

  float product = 0;
#pragma unroll 8
  for (int i = threadIdx.x % 32; i < k; i += 32)
    product +=
        matrices[(first_row + row) * size + i] * reflector.get_element(x[i] * scale, i == k - 1);
  product = warp_sum(product);
  if (threadIdx.x % 32) return;
  products[first_row + row] = product;
  reflectors[(first_row + k) * size + row] = reflector.get_element(x[row] * scale, row == k - 1);
  if (row == 0) tridiagonal[first_row + k] = {x[k], reflector.beta * magnitude};
}

// The second half of step k for matrix blockIdx.y: A becomes H A H.
__global__ void apply_reflector(float* matrices, const float* reflectors, const float* products,
                                int size, int k) {
  const int first_row = blockIdx.y * size, row = blockIdx.x * BLOCK_ROWS + threadIdx.x / 32;
  const float *v = reflectors + (first_row + k) * size, *product = products + first_row;
  float quadratic_form = 0;
  for (int i = threadIdx.x; i < k; i += THREADS) quadratic_form += v[i] * product[i];
  const float shift = block_sum(quadratic_form) / 2;
  if (row >= k) return;

  const float v_row = v[row], w_row = product[row] - shift * v_row;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < k; i += 32)
    matrices[(first_row + row) * size + i] -= v_row * (product[i] - shift * v[i]) + w_row * v[i];
}

// Element SIDE * tile + i of a vector is at [i][tile], so that a thread's elements are consecutive.
// The padding spreads the 16-byte accesses of eight lanes over all the banks.
struct SharedVector {
  AlignedArray<float, TILE_COUNT + 4> elements[SIDE];
  Float4 padding;
};

struct StepStorage {
  SharedVector v, w;
  SharedVector partial_products[2 * SIDE];  // of A v: by thread column, then by thread row
  AlignedArray<float, THREADS / 32> partial_quadratic_forms;
};

// Thread (y, x) holds element (SIDE * a + y, SIDE * b + x) in tiles[a][b], for b <= a only. This
// cyclic layout keeps every thread equally busy as the matrix shrinks.
struct RegisterMatrix {
  float tiles[TILE_COUNT][TILE_COUNT];
  float scale, magnitude;  // the reciprocal of get_magnitude, and itself
};

// The warp that holds row k, which is in the last of TILES tile rows, writes that step's outputs.
template <int TILES>
__device__ __forceinline__ void compute_reflector(const RegisterMatrix& matrix, SharedVector& v,
                                                  float* reflector_row, TridiagonalRow& output,
                                                  int k) {
  const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
  if (y / 2 != k % SIDE / 2) return;
  float row[TILES], squares[2] = {}, last = 0;
#pragma unroll
  for (int b = 0; b < TILES; ++b) {
    row[b] = b < TILES - 1 || x < k % SIDE ? matrix.tiles[TILES - 1][b] * matrix.scale : 0;
    squares[b % 2] += row[b] * row[b];
    if (b >= TILES - 2 && SIDE * b + x == k - 1) last = row[b];
  }
  const Reflector reflector(group_sum<SIDE>(squares[0] + squares[1]), group_sum<SIDE>(last));
  if (y != k % SIDE) return;
#pragma unroll
  for (int b = 0; b < TILES; ++b) {
    const float element = reflector.get_element(row[b], b >= TILES - 2 && SIDE * b + x == k - 1);
    v.elements[x][b] = element;
    if (b < TILES - 1 || x < k % SIDE) reflector_row[SIDE * b + x] = element;
  }
  if (x == y) output = {matrix.tiles[TILES - 1][TILES - 1], reflector.beta * matrix.magnitude};
}

// Replaces the matrix's leading TILES x TILES tiles by H A H, given storage.v.
template <int TILES>
__device__ __forceinline__ void reflect_tiles(RegisterMatrix& matrix, StepStorage& storage) {
  constexpr int PADDED_TILES = (TILES + 3) / 4 * 4;
  const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
  float v_y[TILES], v_x[TILES], row_sums[PADDED_TILES] = {}, column_sums[PADDED_TILES] = {};
#pragma unroll
  for (int a = 0; a < TILES; ++a)
    v_y[a] = storage.v.elements[y][a], v_x[a] = storage.v.elements[x][a];
#pragma unroll
  for (int a = 0; a < TILES; ++a)
#pragma unroll
    for (int b = 0; b <= a; ++b) {
      row_sums[a] += matrix.tiles[a][b] * v_x[b];
      if (b < a) column_sums[b] += matrix.tiles[a][b] * v_y[a];  // for the tile's transpose
    }
  float row_form = 0, column_form = 0;
#pragma unroll
  for (int a = 0; a < TILES; ++a)
    row_form += row_sums[a] * v_y[a], column_form += column_sums[a] * v_x[a];
#pragma unroll
  for (int a = 0; a < PADDED_TILES; ++a) {
    storage.partial_products[x].elements[y][a] = row_sums[a];
    storage.partial_products[SIDE + y].elements[x][a] = column_sums[a];
  }
  const float warp_form = warp_sum(row_form + column_form);
  if (threadIdx.x % 32 == 0) storage.partial_quadratic_forms[threadIdx.x / 32] = warp_form;
  __syncthreads();

  // A thread finishes one element of w. In this order, a warp's reads fall in different banks.
  const int i = threadIdx.x / 4 % SIDE, tile = threadIdx.x / (4 * SIDE) * 4 + threadIdx.x % 4;
  if (tile < TILES) {
    float products[4] = {}, quadratic_form = 0;
#pragma unroll
    for (int source = 0; source < 2 * SIDE; ++source)
      products[source % 4] += storage.partial_products[source].elements[i][tile];
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; ++warp)
      quadratic_form += storage.partial_quadratic_forms[warp];
    storage.w.elements[i][tile] = (products[0] + products[1]) + (products[2] + products[3]) -
                                  quadratic_form / 2 * storage.v.elements[i][tile];
  }
  __syncthreads();

#pragma unroll
  for (int a = TILES - 1; a >= 0; --a)
#pragma unroll
    for (int b = 0; b <= a; ++b) {
      matrix.tiles[a][b] -= v_y[a] * storage.w.elements[x][b];
      matrix.tiles[a][b] -= storage.w.elements[y][a] * v_x[b];
    }
}

// Runs the steps of tile row TILES - 1, then of those above it. Registers can't be indexed at run
// time, so each tile row has its own code, which touches only the tiles that remain.
template <int TILES>
__device__ __forceinline__ void reduce_tile_rows(RegisterMatrix& matrix, StepStorage& storage,
                                                 float* reflectors, TridiagonalRow* tridiagonal,
                                                 int size) {
#pragma unroll 1
  for (int k = min(size, SIDE * TILES) - 1; k >= SIDE * (TILES - 1); --k) {
    compute_reflector<TILES>(matrix, storage.v, reflectors + k * size, tridiagonal[k], k);
    __syncthreads();
    reflect_tiles<TILES>(matrix, storage);
  }
  if constexpr (TILES > 1)
    reduce_tile_rows<TILES - 1>(matrix, storage, reflectors, tridiagonal, size);
}

// Runs steps min(size, REGISTER_ROWS) - 1 to 0 for matrix blockIdx.x.
__global__ void __launch_bounds__(THREADS, 1)
    tridiagonalize(const float* matrices, float* reflectors, AlignedArray<float, 2>* tridiagonal,
                   int size) {
  __shared__ StepStorage storage;
  const int first_row = blockIdx.x * size;
  const float* source = matrices + first_row * size;
  RegisterMatrix matrix;
  matrix.magnitude = get_magnitude(source, size + 1, size);
  matrix.scale = 1 / matrix.magnitude;
#pragma unroll
  for (int a = 0; a < TILE_COUNT; ++a)
#pragma unroll
    for (int b = 0; b <= a; ++b) {
      const int row = SIDE * a + threadIdx.x / SIDE, column = SIDE * b + threadIdx.x % SIDE;
      matrix.tiles[a][b] = row < size && column < size ? source[row * size + column] : 0;
    }
  reduce_tile_rows<TILE_COUNT>(matrix, storage, reflectors + first_row * size,
                               tridiagonal + first_row, size);
}
