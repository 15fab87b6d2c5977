// From uint8 source images to a detector's input: its tiles in prediction, its mosaics in training.
// scratchnet/backends/portable/resampling.py is the reference.
#include "piece.cuh"

constexpr int BLOCK_WIDTH = 32;
constexpr int BLOCK_HEIGHT = 8;
constexpr int PADDING_LEVEL = 128;

// Pillow's antialiased bilinear filter for one output coordinate: a triangle whose radius is the
// step between outputs, or 1 if that is larger. It is cut at the source's edges and normalized.
struct TriangleFilter {
  int first, count;      // of the source coordinates under it
  float first_distance;  // from its center to the center of pixel `first`
  float inverse_radius;

  __device__ TriangleFilter(const Piece& piece, int axis, int coordinate, int source_side) {
    // Measured from a whole pixel near the box, so that precision doesn't fall far into an image,
    // and a crop of the source gives the same bits.
    const float origin = floorf(piece.source_box.low[axis]);
    const float step = piece.source_box.side(axis) / piece.content.side(axis);
    const float position = coordinate - piece.content.low[axis] + 0.5f;
    const float center = piece.source_box.low[axis] - origin + position * step;
    const float radius = fmaxf(step, 1);
    first = max(int(origin + floorf(center - radius + 0.5f)), 0);
    count = min(int(origin + floorf(center + radius + 0.5f)), source_side) - first;
    first_distance = first - origin + 0.5f - center;
    inverse_radius = 1 / radius;
  }

  __device__ float get_weight(int tap) const {
    return fmaxf(1 - fabsf(first_distance + tap) * inverse_radius, 0);
  }

  __device__ float compute_normalizer() const {
    float sum = 0;
    for (int tap = 0; tap < count; ++tap) sum += get_weight(tap);
    return 1 / sum;
  }
};

__device__ __forceinline__ float round_to_level(float value) {
  return fminf(fmaxf(floorf(value + 0.5f), 0), 255);
}

// Sets `rgb` to the levels of `piece` at (x, y) of its content. Like Pillow, it rounds after each
// pass. It always filters along x first, and where Pillow doesn't, a level may differ by 1.
__device__ __forceinline__ void resample_pixel(const long long* source, const Piece& piece, int x,
                                               int y, float (&rgb)[3]) {
  const int width = source[1], height = source[2];
  const TriangleFilter columns(piece, 0, x, width), rows(piece, 1, y, height);
  const float column_normalizer = columns.compute_normalizer();
  const unsigned char* pixels = reinterpret_cast<const unsigned char*>(source[0]) +
                                3 * (static_cast<long long>(rows.first) * width + columns.first);
  float sums[3] = {};
  for (int row = 0; row < rows.count; ++row, pixels += 3 * width) {
    float row_sums[3] = {};
#pragma unroll 4
    for (int column = 0; column < columns.count; ++column) {
#pragma unroll
      for (int c = 0; c < 3; ++c)
        row_sums[c] += columns.get_weight(column) * pixels[3 * column + c];
    }
#pragma unroll
    for (int c = 0; c < 3; ++c)
      sums[c] += rows.get_weight(row) * floorf(row_sums[c] * column_normalizer + 0.5f);
  }
  const float row_normalizer = rows.compute_normalizer();
#pragma unroll
  for (int c = 0; c < 3; ++c) rgb[c] = round_to_level(sums[c] * row_normalizer);
}

// Writes `images` [N, height, width, 3] in 0..1, from `pieces` [N, piece_count] whose regions cover
// each image. A row of `sources` is an address, a width and a height, so a data set may exceed 2^31
// bytes. A thread has a pixel, and the grid is (columns, rows, N).
__global__ void render_pieces(const long long* sources, const float* pieces, float* images,
                              int piece_count, int width, int height) {
  const int x = blockIdx.x * BLOCK_WIDTH + threadIdx.x % BLOCK_WIDTH;
  const int y = blockIdx.y * BLOCK_HEIGHT + threadIdx.x / BLOCK_WIDTH;
  if (x >= width || y >= height) return;
  const Piece* candidates = reinterpret_cast<const Piece*>(pieces) + blockIdx.z * piece_count;
  int index = 0;
  for (int other = 1; other < piece_count; ++other)
    if (candidates[other].region.contains(x, y)) index = other;
  const Piece piece = candidates[index];

  const int piece_x = piece.is_mirrored ? piece.region.high[0] - 1 - x : x - piece.region.low[0];
  const int piece_y = y - piece.region.low[1];
  float rgb[3] = {PADDING_LEVEL, PADDING_LEVEL, PADDING_LEVEL};
  if (piece.content.contains(piece_x, piece_y))
    resample_pixel(sources + 3 * int(piece.source_index), piece, piece_x, piece_y, rgb);
  float* output = images + 3 * ((blockIdx.z * height + y) * width + x);
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float* row = piece.color_matrix[c];
    output[c] = round_to_level(row[0] * rgb[0] + row[1] * rgb[1] + row[2] * rgb[2]) / 255;
  }
}
