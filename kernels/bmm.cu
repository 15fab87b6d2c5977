// A batched float32 matrix product. CuPy can't capture cuBLAS in a graph.
#include "common.cuh"

constexpr int BMM_THREADS = 128;
constexpr int BMM_TILE = 64;    // a block computes a square of this side
constexpr int BMM_TILE_K = 16;  // terms in one stage
constexpr int THREAD_ROWS = 8;  // a thread computes this many rows of 4 columns
static_assert(BMM_THREADS * THREAD_ROWS * 4 == BMM_TILE * BMM_TILE);

using Float4 = AlignedArray<float, 4>;
using Stage = Float4[BMM_TILE_K][BMM_TILE / 4 + 1];  // the padding staggers the banks

// Moves one operand's tiles from global memory through registers to shared memory. The operand is
// [outer_count, k_count] if K_MAJOR, and otherwise [k_count, outer_count].
template <bool K_MAJOR>
struct TileLoader {
  static constexpr int PASSES = BMM_TILE * BMM_TILE_K / 4 / BMM_THREADS;
  static constexpr int ROW_VECTORS = (K_MAJOR ? BMM_TILE_K : BMM_TILE) / 4;

  const float* matrix;
  int first_outer, outer_count, k_count;
  Float4 vectors[PASSES];

  __device__ int get_row(int pass) const {
    return (pass * BMM_THREADS + threadIdx.x) / ROW_VECTORS;
  }

  __device__ void load(int first_k) {
    const int row_count = K_MAJOR ? outer_count : k_count, length = K_MAJOR ? k_count : outer_count;
    const int column = (K_MAJOR ? first_k : first_outer) + threadIdx.x % ROW_VECTORS * 4;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = (K_MAJOR ? first_outer : first_k) + get_row(pass);
      vectors[pass] = {};
      if (row >= row_count || column >= length) continue;
      const float* source = matrix + row * length + column;
      if (length % 4 == 0) {
        vectors[pass] = *reinterpret_cast<const Float4*>(source);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (column + i < length) vectors[pass][i] = source[i];
      }
    }
  }

  __device__ void store(Stage& stage) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = get_row(pass), vector = threadIdx.x % ROW_VECTORS;
      if (K_MAJOR) {
#pragma unroll
        for (int i = 0; i < 4; ++i) stage[4 * vector + i][row / 4][row % 4] = vectors[pass][i];
      } else {
        stage[row][vector] = vectors[pass];
      }
    }
  }
};

// c[split, n] = a[n] b[n], of [m_count, k_count] and [k_count, n_count], over the `split_size` terms
// of split blockIdx.y. blockIdx.x numbers the tiles of all matrices. An operand that is K_MAJOR has
// consecutive terms in consecutive addresses. Both are aligned to 16 bytes.
//
// With `s` [N, m_count], element (i, j) of the square product is multiplied by s_j / (s_i + s_j).
// With `minuend`, c is that minus the product.
template <bool A_K_MAJOR, bool B_K_MAJOR>
__global__ void __launch_bounds__(BMM_THREADS, 4)
    bmm(const float* a, const float* b, OPTIONAL const float* s, OPTIONAL const float* minuend,
        float* c, int m_count, int n_count, int k_count, int batch_size, FastDivmod m_tiles,
        FastDivmod n_tiles, int split_size) {
  __shared__ Stage a_stages[2];
  __shared__ Stage b_stages[2];
  const Divmod n_tile = divmod(blockIdx.x, n_tiles), m_tile = divmod(n_tile.quotient, m_tiles);
  const int first_m = m_tile.remainder * BMM_TILE, first_n = n_tile.remainder * BMM_TILE;
  const int matrix = m_tile.quotient, k_start = blockIdx.y * split_size;
  const int thread_m = threadIdx.x / (BMM_TILE / 4) * THREAD_ROWS;
  const int thread_n = threadIdx.x % (BMM_TILE / 4) * 4;
  TileLoader<A_K_MAJOR> a_loader{a + matrix * m_count * k_count, first_m, m_count, k_count};
  TileLoader<B_K_MAJOR> b_loader{b + matrix * n_count * k_count, first_n, n_count, k_count};

  Float4 sums[THREAD_ROWS] = {};
  a_loader.load(k_start), b_loader.load(k_start);
  for (int first_k = k_start; first_k < k_start + split_size; first_k += BMM_TILE_K) {
    const int stage = first_k / BMM_TILE_K % 2;
    a_loader.store(a_stages[stage]), b_loader.store(b_stages[stage]);
    __syncthreads();
    a_loader.load(first_k + BMM_TILE_K), b_loader.load(first_k + BMM_TILE_K);
    if (first_m + thread_m >= m_count) continue;
#pragma unroll
    for (int k = 0; k < BMM_TILE_K; ++k) {
      const Float4 b_values = b_stages[stage][k][thread_n / 4];
#pragma unroll
      for (int vector = 0; vector < THREAD_ROWS / 4; ++vector) {
        const Float4 a_values = a_stages[stage][k][thread_m / 4 + vector];
#pragma unroll
        for (int i = 0; i < 16; ++i)
          sums[4 * vector + i / 4][i % 4] += a_values[i / 4] * b_values[i % 4];
      }
    }
  }

  // Every load of the epilogue precedes its first store, so that their latencies overlap.
  const int m = first_m + thread_m, n = first_n + thread_n;
  const int offset = ((blockIdx.y * batch_size + matrix) * m_count + m) * n_count + n;
  if (s) {
    s += matrix * m_count;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float s_i = s[min(m + i, m_count - 1)], s_j = s[min(n + j, n_count - 1)];
        sums[i][j] *= __fdividef(s_j, s_i + s_j + 1e-37f);
      }
  }
  if (minuend) {
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (m + i < m_count && n + j < n_count)
          sums[i][j] = minuend[offset + i * n_count + j] - sums[i][j];
  }
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    if (m + i >= m_count || n >= n_count) break;
    float* target = c + offset + i * n_count;
    if (n_count % 4 == 0) {
      *reinterpret_cast<Float4*>(target) = sums[i];
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (n + j < n_count) target[j] = sums[i][j];
    }
  }
}
