// Eigenvectors from a tridiagonal form, by Cuppen's divide and conquer.
//
// A tridiagonal matrix is two halves plus a term of rank one. In the halves' eigenvectors it is
// D + z z^T, whose eigenvalues are the roots of the secular equation
//
//   f(lambda) = 1 + sum_i z_i^2 / (d_i - lambda) = 0,
//
// one above each pole d_i, and whose eigenvectors have the components z_i / (d_i - lambda). As z
// depends only on the first and last components of the halves' eigenvectors, one kernel solves
// every level of the tree in shared memory, and a second forms the eigenvectors on many blocks.
//
// There is no deflation, so every merge has the same shape. Instead the poles are moved apart and z
// away from zero, both by much less than the rounding error. The eigenvectors are orthogonal even
// at repeated eigenvalues, because z is recomputed from the roots, after Gu and Eisenstat.
#include "eigh.cuh"

constexpr int SECULAR_THREADS = 1024;

// The pole is value + offset. `offset` is a multiple of its rank, and is kept apart from `value`
// so that the difference of two poles is accurate and never zero.
struct alignas(16) Pole {
  float value, offset;
  float weight, z;  // z^2 as given, and z as recomputed
};

// The root is value + offset + shift: its nearest pole, and the distance from that.
struct alignas(16) Root {
  float value, offset, shift;
  float scale;  // normalizes the eigenvector
};

// The rows [begin, end) of one merge, whose halves meet at `middle`.
struct Merge {
  int begin, middle, end;
};

// Returns the merge that holds `row` at `depth` below the tree's root. A row past `size` gets an
// empty one, so that its thread can take part in shuffles and barriers.
__device__ __forceinline__ Merge find_merge(int row, int depth, int size) {
  if (row >= size) return {row, row, row};
  const int node = (((row + 1) << depth) - 1) / size;
  return {node * size >> depth, (2 * node + 1) * size >> (depth + 1), (node + 1) * size >> depth};
}

__device__ __forceinline__ float subtract(const Pole& pole, const Root& root) {
  return (pole.value - root.value) + (pole.offset - root.offset) - root.shift;
}

__device__ __forceinline__ float subtract(const Pole& a, const Pole& b) {
  return (a.value - b.value) + (a.offset - b.offset);
}

// Some terms of the secular function, and of its derivative.
struct SecularSum {
  float value, slope;
};

template <int LANES>
__device__ __forceinline__ SecularSum sum_terms(const Pole* poles, int begin, int end, Root root) {
  float value = 0, slope = 0;
#pragma unroll 4
  for (int i = begin + threadIdx.x % LANES; i < end; i += LANES) {
    const Pole pole = poles[i];
    const float reciprocal = __fdividef(1, subtract(pole, root)), term = pole.weight * reciprocal;
    value += term, slope += term * reciprocal;
  }
  return {group_sum<LANES>(value), group_sum<LANES>(slope)};
}

// Returns the root in (0, gap) of c - near / t + far / (gap - t), the model of the secular function
// that has `value` at t = distance, and whose two poles have the given slopes there.
__device__ __forceinline__ float solve_model(float value, float near_slope, float far_slope,
                                             float distance, float gap) {
  const float near_term = near_slope * distance, far_term = far_slope * (gap - distance);
  const float near = near_term * distance, far = far_term * (gap - distance);
  const float c = value + near_term - far_term, b = c * gap + near + far;
  const float difference = c * gap - near + far;
  const float radical = sqrtf(difference * difference + 4 * near * far);
  return b > 0 ? __fdividef(2 * near, b + radical) * gap : __fdividef(b - radical, 2 * c);
}

// Returns the root above poles[index], without its scale. `max_shift` exceeds the sum of the
// weights. The whole warp must call this, with LANES lanes for each root.
template <int LANES>
__device__ __forceinline__ Root solve_secular(const Pole* poles, Merge merge, int index,
                                              float max_shift) {
  constexpr int MAX_MODEL_STEPS = 24, MAX_BISECTIONS = 32;
  constexpr float STEP_TOLERANCE = 2.5e-4f;  // the error after a step is its square
  bool is_done = merge.begin == merge.end;
  const bool is_last = index + 1 >= merge.end;
  Pole origin = is_done ? Pole{} : poles[index];
  const float gap = is_last ? 2 * max_shift : subtract(poles[index + 1], origin);
  float direction = 1, distance = gap / 2, lower = 1e-34f, upper = distance;

  for (int step = 0; step < MAX_MODEL_STEPS + MAX_BISECTIONS; ++step) {
    if (__ballot_sync(~0u, !is_done) == 0) break;
    const Root root = {origin.value, origin.offset, direction * distance};
    const SecularSum left = sum_terms<LANES>(poles, merge.begin, min(index + 1, merge.end), root);
    const SecularSum right = sum_terms<LANES>(poles, index + 1, merge.end, root);
    if (is_done) continue;
    const float f = 1 + left.value + right.value;
    if (step == 0 && f < 0 && !is_last) origin = poles[index + 1], direction = -1;
    const float value = direction * f;  // increases with `distance`
    if (value < 0) lower = distance;
    else upper = distance;

    // Li's "middle way" gives each side's slope to that side's pole.
    const float near_slope = direction > 0 ? left.slope : right.slope;
    const float far_slope = direction > 0 ? right.slope : left.slope;
    float next = solve_model(value, near_slope, far_slope, distance, gap);
    const float change = fabsf(next - distance);
    if (change <= STEP_TOLERANCE * distance) {
      distance = next, is_done = true;
    } else if (fabsf(f) <= 1.2e-7f * (1 - left.value + right.value)) {
      is_done = true;
    } else {
      // It approaches a pole of tiny weight slowly, so alternate with that pole's exact weight.
      if (step % 2 == 0 && change > 0.25f * distance) {
        const float slope = __fdividef(__fdividef(origin.weight, distance), distance);
        next = solve_model(value, slope, fmaxf(near_slope - slope, 0) + far_slope, distance, gap);
      }
      const bool is_inside = lower < next && next < upper && step < MAX_MODEL_STEPS;
      distance = is_inside ? next : sqrtf(lower) * sqrtf(upper);
    }
  }
  return {origin.value, origin.offset, direction * distance};
}

// Returns |z| of poles[rank] such that the computed roots are exact, by Loewner's formula.
template <int LANES>
__device__ __forceinline__ float recompute_z(const Pole* poles, const Root* roots, Merge merge,
                                             int rank, const Pole& pole) {
  float product = 1;
#pragma unroll 4
  for (int i = merge.begin + threadIdx.x % LANES; i < merge.end; i += LANES)
    if (i != rank) product *= __fdividef(subtract(pole, roots[i]), subtract(pole, poles[i]));
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    product *= __shfl_xor_sync(~0u, product, distance);
  return merge.begin < merge.end ? sqrtf(-product * subtract(pole, roots[rank])) : 0;
}

// Solves every merge of tridiagonal matrix blockIdx.x, of at most MAX_SIZE rows, and writes the
// Poles and Roots [N, depth_count, size]. Pole i belongs to root i of the next depth, and the roots
// of depth 0 ascend. Elements that are not finite count as zero.
template <CHOICES(256, 1024) int MAX_SIZE>
__global__ void __launch_bounds__(SECULAR_THREADS)
    solve_tridiagonal(const AlignedArray<float, 2>* tridiagonal, AlignedArray<float, 4>* all_poles,
                      AlignedArray<float, 4>* all_roots, int size, int depth_count) {
  constexpr int LANES = SECULAR_THREADS / MAX_SIZE;  // for each row
  constexpr float POLE_SPACING = 0x1p-36f, MIN_WEIGHT = 1e-18f;
  __shared__ Pole poles[MAX_SIZE];  // ascending within each merge
  __shared__ Root roots[MAX_SIZE];
  __shared__ float numerators[MAX_SIZE][3];  // for each pole: z, z * first, z * last
  const int row = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const bool is_writer = row < size && lane == 0;
  tridiagonal += blockIdx.x * size;
  const float scale = 1 / get_magnitude(tridiagonal->values, 2, size);
  const auto load_element = [&](int k, int column) {
    const float element = column <= k && k < size ? tridiagonal[k][column] * scale : 0;
    return isfinite(element) ? element : 0;
  };

  // This row's eigenvalue so far, and the first and last components of its eigenvector.
  float eigenvalue =
      load_element(row, 0) - fabsf(load_element(row, 1)) - fabsf(load_element(row + 1, 1));
  float first = 1, last = 1;
  for (int depth = depth_count - 1; depth >= 0; --depth) {
    const Merge merge = find_merge(row, depth, size);
    const int output = (blockIdx.x * depth_count + depth) * size + row;
    float coupling = 0, z = 0;
    if (merge.end - merge.begin > 1) {
      coupling = load_element(merge.middle, 1);
      if (row < merge.middle) z = last, last = 0;
      else z = coupling < 0 ? -first : first, first = 0;
    }
    if (is_writer) roots[row].value = eigenvalue;
    __syncthreads();

    float smaller_count = 0;
#pragma unroll 4
    for (int i = merge.begin + lane; i < merge.end; i += LANES)
      smaller_count += roots[i].value < eigenvalue || (roots[i].value == eigenvalue && i < row);
    smaller_count = group_sum<LANES>(smaller_count);
    const int rank = merge.begin + static_cast<int>(smaller_count);
    Pole pole = {eigenvalue, smaller_count * POLE_SPACING,
                 fmaxf(fabsf(coupling) * z * z, MIN_WEIGHT)};
    if (is_writer) poles[rank] = pole;
    __syncthreads();

    const float max_shift = 2.01f * (fabsf(coupling) + (merge.end - merge.begin) * MIN_WEIGHT);
    Root root = solve_secular<LANES>(poles, merge, row, max_shift);
    if (is_writer) roots[row] = root;
    __syncthreads();

    pole.z = copysignf(recompute_z<LANES>(poles, roots, merge, rank, pole), z);
    if (is_writer) {
      numerators[rank][0] = pole.z;
      numerators[rank][1] = pole.z * first;
      numerators[rank][2] = pole.z * last;
      reinterpret_cast<Pole*>(all_poles)[output] = pole;
    }
    __syncthreads();

    float squared_norm = first = last = 0;
#pragma unroll 4
    for (int i = merge.begin + lane; i < merge.end; i += LANES) {
      const float ratio = __fdividef(root.shift, subtract(poles[i], root));  // in [-1, 1]
      squared_norm += (numerators[i][0] * ratio) * (numerators[i][0] * ratio);
      first += numerators[i][1] * ratio, last += numerators[i][2] * ratio;
    }
    const float inverse_norm = rsqrtf(group_sum<LANES>(squared_norm));
    first = group_sum<LANES>(first) * inverse_norm, last = group_sum<LANES>(last) * inverse_norm;
    eigenvalue = root.value + (root.offset + root.shift);
    root.scale = root.shift * inverse_norm;
    if (is_writer) reinterpret_cast<Root*>(all_roots)[output] = root;
  }
}

__device__ __forceinline__ float get_component(const Pole& pole, const Root& root) {
  return pole.z * __fdividef(root.scale, subtract(pole, root));
}

// Expands VECTORS eigenvectors from `first_vector` on through every depth of one matrix's tree.
// Then components[i] holds component i of each, as eigenvectors of the tridiagonal matrix.
template <int MAX_SIZE, int VECTORS>
__device__ __forceinline__ void expand_merges(AlignedArray<float, VECTORS>* components,
                                              const Pole* all_poles, const Root* all_roots,
                                              int first_vector, int size, int depth_count) {
  constexpr int PASSES = MAX_SIZE / THREADS;
  __shared__ Root roots[MAX_SIZE];
  for (int depth = 0; depth < depth_count; ++depth) {
    Pole poles[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * THREADS + threadIdx.x, index = depth * size + min(row, size - 1);
      poles[pass] = all_poles[index], roots[row] = all_roots[index];
    }
    __syncthreads();
    AlignedArray<float, VECTORS> sums[PASSES] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (depth == 0) {
#pragma unroll
        for (int j = 0; j < VECTORS; ++j)
          sums[pass][j] = get_component(poles[pass], roots[first_vector + j]);
        continue;
      }
      const Merge merge = find_merge(pass * THREADS + threadIdx.x, depth, size);
#pragma unroll 2
      for (int i = merge.begin; i < merge.end; ++i) {
        const float component = get_component(poles[pass], roots[i]);
        const AlignedArray<float, VECTORS> coefficients = components[i];
#pragma unroll
        for (int j = 0; j < VECTORS; ++j) sums[pass][j] += component * coefficients[j];
      }
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) components[pass * THREADS + threadIdx.x] = sums[pass];
  }
  __syncthreads();
}

// Writes VECTORS rows of `eigenvectors` for matrix blockIdx.x: the tridiagonal matrix's
// eigenvectors, with the reflectors of its reduction applied in registers.
template <CHOICES(256, 1024) int MAX_SIZE>
__global__ void form_eigenvectors(const AlignedArray<float, 4>* all_poles,
                                  const AlignedArray<float, 4>* all_roots, const float* reflectors,
                                  float* eigenvectors, int size, int depth_count) {
  constexpr int VECTORS = MAX_SIZE == 256 ? 16 : 8;
  constexpr int LANES = THREADS / VECTORS, QUADS = MAX_SIZE / LANES / 4;  // for each vector; lane
  __shared__ Float4 buffer[VECTORS * MAX_SIZE / 4];  // the vectors, and later VECTORS reflectors
  const auto components = reinterpret_cast<AlignedArray<float, VECTORS>*>(buffer);
  const int first_vector = blockIdx.y * VECTORS, tree_offset = blockIdx.x * depth_count * size;
  expand_merges<MAX_SIZE>(components, reinterpret_cast<const Pole*>(all_poles) + tree_offset,
                          reinterpret_cast<const Root*>(all_roots) + tree_offset, first_vector,
                          size, depth_count);

  const int vector = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const auto get_column = [&](int i) { return (i / 4 * LANES + lane) * 4 + i % 4; };
  float u[4 * QUADS];
#pragma unroll
  for (int i = 0; i < 4 * QUADS; ++i)
    u[i] = get_column(i) < size ? components[get_column(i)][vector] : 0;

  // The next reflectors load while the present ones are applied.
  Float4 prefetched[QUADS];
  const auto prefetch = [&](int k) {
#pragma unroll
    for (int i = 0; i < 4 * QUADS; ++i) {
      const int index = (blockIdx.x * size + k) * size + get_column(i);
      prefetched[i / 4][i % 4] = k < size && get_column(i) < k ? reflectors[index] : 0;
    }
  };
  prefetch(vector);
  for (int first_k = 0; first_k < size; first_k += VECTORS) {
    __syncthreads();
#pragma unroll
    for (int q = 0; q < QUADS; ++q) buffer[(vector * QUADS + q) * LANES + lane] = prefetched[q];
    __syncthreads();
    prefetch(first_k + VECTORS + vector);
    for (int k = 0; k < min(VECTORS, size - first_k); ++k) {
      Float4 v[QUADS], dots = {};
#pragma unroll
      for (int q = 0; q < QUADS; ++q) {
        if (4 * LANES * q > first_k) break;  // the reflector's remainder is zero
        v[q] = buffer[(k * QUADS + q) * LANES + lane];
#pragma unroll
        for (int i = 0; i < 4; ++i) dots[i] += v[q][i] * u[4 * q + i];
      }
      const float dot = group_sum<LANES>((dots[0] + dots[1]) + (dots[2] + dots[3]));
#pragma unroll
      for (int q = 0; q < QUADS; ++q) {
        if (4 * LANES * q > first_k) break;
#pragma unroll
        for (int i = 0; i < 4; ++i) u[4 * q + i] -= dot * v[q][i];
      }
    }
  }

  const int row = first_vector + vector;
#pragma unroll
  for (int i = 0; i < 4 * QUADS; ++i)
    if (row < size && get_column(i) < size)
      eigenvectors[(blockIdx.x * size + row) * size + get_column(i)] = u[i];
}
