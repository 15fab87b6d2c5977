// Mosaic augmentation. Samples a detector's training images: their pieces, which resample.cu
// renders, and their targets. scratchnet/backends/portable/resampling.py is the reference. The
// arithmetic is in double so that both round to the same floats; too little of it to cost time.
#include "piece.cuh"
#include "random.cuh"

constexpr int WARP_THREADS = 32;
constexpr int PIECE_COUNT = 4;
constexpr int CORNER_GRID = 1048576;  // steps in a pixel
constexpr int TARGET_FIELDS = 5;

enum PieceDraw { FOCUS, CHOICE, FAR, ZOOM, STRETCH, SUBJECT_SCALE, MIRROR, CORNER, COLOR = 9 };

// These two are documented in scratchnet/backends/portable/resampling.py.
struct MosaicTables {
  const int* sources;
  const double* boxes;
  const int* subjects;
  const double* source_cdf;
  const double* subject_cdf;
};

struct MosaicParams {
  int side;
  int max_targets;
  double mosaic_probability;
  double focus_probability;
  double far_probability;
  double zoom;
  double far_zoom;
  double stretch;
  double exposure;
  double tint;
  double saturation;
  double min_visible_fraction;
  double min_target_side;
};

// A piece's pixel is (its source's pixel - corner) * scale.
struct Window {
  double corner[2], scale[2];
  int source_index;
};

__device__ __forceinline__ double draw_double(unsigned key, int index) {
  return draw_bits(key, index) / 4294967296.;
}

__device__ __forceinline__ double draw_within(unsigned key, int index, double limit) {
  return (2 * draw_double(key, index) - 1) * limit;
}

__device__ __forceinline__ double clip(double value, double low, double high) {
  return fmin(fmax(value, low), high);
}

// Returns the first index whose cumulative weight exceeds the fraction `u` of the total.
__device__ __forceinline__ int search_cdf(const double* cdf, int count, double u) {
  const double value = u * cdf[count - 1];
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (cdf[middle] > value) high = middle;
    else low = middle + 1;
  }
  return low;
}

__device__ __forceinline__ Rectangle draw_region(unsigned key, const MosaicParams& params,
                                                 int piece_index) {
  const bool is_mosaic = draw_double(key, 0) < params.mosaic_probability;
  Rectangle region;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const int split =
        is_mosaic ? int((0.3 + 0.4 * draw_double(key, 1 + axis)) * params.side) : params.side;
    const bool is_second = axis ? piece_index % 2 : piece_index / 2;
    region.low[axis] = is_second ? split : 0;
    region.high[axis] = is_second ? params.side : split;
  }
  return region;
}

__device__ __forceinline__ Window draw_window(unsigned key, const Rectangle& region,
                                              const MosaicTables& tables, int source_count,
                                              int subject_count, const MosaicParams& params) {
  const bool is_far = draw_double(key, FAR) < params.far_probability;
  const double zoom = draw_within(key, ZOOM, is_far ? params.far_zoom : params.zoom);
  const double stretch = draw_within(key, STRETCH, params.stretch);
  Window window = {{}, {exp(zoom + stretch), exp(zoom - stretch)}};

  // The window contains its extent, or else lies within it. The extent is a subject or a source.
  const bool is_focused = draw_double(key, FOCUS) < params.focus_probability;
  const double* cdf = is_focused ? tables.subject_cdf : tables.source_cdf;
  const int choice_count = is_focused ? subject_count : source_count;
  const int choice = search_cdf(cdf, choice_count, draw_double(key, CHOICE));
  window.source_index = is_focused ? tables.subjects[2 * choice] : choice;
  const int* source = tables.sources + 4 * window.source_index;
  double start[2] = {}, end[2] = {double(source[0]), double(source[1])};
  if (is_focused) {
    const double* box = tables.boxes + TARGET_FIELDS * tables.subjects[2 * choice + 1];
    start[0] = box[0], start[1] = box[1], end[0] = box[2], end[1] = box[3];
  }
  double fit = 1;
  if (is_focused && !is_far && params.zoom < params.far_zoom) {  // the subject is shown whole
    fit = fmin(region.side(0) / (window.scale[0] * (end[0] - start[0])),
               region.side(1) / (window.scale[1] * (end[1] - start[1])));
    fit = fmin(fit * (0.7 + 0.3 * draw_double(key, SUBJECT_SCALE)), 1.);
  }
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    window.scale[axis] *= fit;
    const double extent = region.side(axis) / window.scale[axis], slack = source[axis] - extent;
    const double offset = draw_double(key, CORNER + axis) * (end[axis] - extent - start[axis]);
    window.corner[axis] = clip(start[axis] + offset, fmin(slack, 0.), fmax(slack, 0.));
  }
  return window;
}

__device__ __forceinline__ Piece create_piece(unsigned key, const Rectangle& region,
                                              const Window& window, const int* source,
                                              const MosaicParams& params) {
  Piece piece = {float(window.source_index), region};
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const double corner = window.corner[axis], scale = window.scale[axis], limit = source[axis];
    const double low = rint((clip(corner, 0, limit) - corner) * scale);
    const double high = rint((clip(corner + region.side(axis) / scale, 0, limit) - corner) * scale);
    piece.content.low[axis] = low;
    piece.content.high[axis] = high;
    piece.source_box.low[axis] = clip(low / scale + corner, 0, limit);
    piece.source_box.high[axis] = clip(high / scale + corner, 0, limit);
  }
  piece.is_mirrored = draw_double(key, MIRROR) < 0.5;
  const double chroma = 1 + draw_within(key, COLOR, params.saturation);
  const double exposure = draw_within(key, COLOR + 1, params.exposure);
#pragma unroll
  for (int row = 0; row < 3; ++row) {
    const double gain = exp(exposure + draw_within(key, COLOR + 2 + row, params.tint));
#pragma unroll
    for (int c = 0; c < 3; ++c)
      piece.color_matrix[row][c] = (chroma * (c == row) + (1 - chroma) / 3) * gain;
  }
  return piece;
}

// Sets `corners` to those of `box` in the output image, and returns whether it is a target there.
__device__ __forceinline__ bool transform_box(const double* box, const Piece& piece,
                                              const Window& window, const MosaicParams& params,
                                              float (&corners)[4]) {
  double sides[2], whole_sides[2];
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const auto to_piece = [&](double value) {
      return rint((value - window.corner[axis]) * window.scale[axis] * CORNER_GRID) / CORNER_GRID;
    };
    const double size = piece.region.side(axis);
    const bool is_mirrored = axis == 0 && piece.is_mirrored;
    const double start = to_piece(box[axis]), end = to_piece(box[2 + axis]);
    const double low = clip(is_mirrored ? size - end : start, 0, size);
    const double high = clip(is_mirrored ? size - start : end, 0, size);
    whole_sides[axis] = end - start;
    sides[axis] = high - low;
    corners[axis] = low + piece.region.low[axis];
    corners[2 + axis] = high + piece.region.low[axis];
  }
  return sides[0] * sides[1] >= params.min_visible_fraction * (whole_sides[0] * whole_sides[1]) &&
         fmin(sides[0], sides[1]) >= params.min_target_side;
}

// Writes all of `pieces` [N, 4] and `targets` [N, params.max_targets, 5] for step `*step_index`. A
// block is one warp, and has one image. The host ensures that max_targets holds every box.
__global__ void __launch_bounds__(WARP_THREADS)
    sample_mosaics(MosaicTables tables, MosaicParams params, const unsigned* epoch_key,
                   const int* step_index, float* pieces, float* targets, int source_count,
                   int subject_count) {
  __shared__ Window windows[PIECE_COUNT];
  __shared__ Piece image_pieces[PIECE_COUNT];
  const int lane = threadIdx.x;
  if (lane < PIECE_COUNT) {
    const unsigned image_key = derive_key(derive_key(*epoch_key, *step_index), blockIdx.x);
    const Rectangle region = draw_region(derive_key(image_key, PIECE_COUNT), params, lane);
    Piece piece = {};
    if (region.side(0) > 0 && region.side(1) > 0) {
      const unsigned key = derive_key(image_key, lane);
      const Window window = draw_window(key, region, tables, source_count, subject_count, params);
      piece = create_piece(key, region, window, tables.sources + 4 * window.source_index, params);
      windows[lane] = window;
    }
    image_pieces[lane] = piece;
    reinterpret_cast<Piece*>(pieces)[blockIdx.x * PIECE_COUNT + lane] = piece;
  }
  __syncthreads();

  targets += blockIdx.x * params.max_targets * TARGET_FIELDS;
  int target_count = 0;
  for (int index = 0; index < PIECE_COUNT; ++index) {
    if (image_pieces[index].region.side(0) == 0) continue;
    const int* source = tables.sources + 4 * windows[index].source_index;
    const int first_box = source[2], box_count = source[3];
    for (int start = 0; start < box_count; start += WARP_THREADS) {
      const int box_index = min(start + lane, box_count - 1);
      const double* box = tables.boxes + TARGET_FIELDS * (first_box + box_index);
      float corners[4];
      const bool is_target =
          transform_box(box, image_pieces[index], windows[index], params, corners) &&
          box_index == start + lane;
      const unsigned mask = __ballot_sync(~0u, is_target);  // compacts them in the boxes' order
      if (is_target) {
        float* row = targets + TARGET_FIELDS * (target_count + __popc(mask & ((1u << lane) - 1)));
#pragma unroll
        for (int field = 0; field < 4; ++field) row[field] = corners[field];
        row[4] = box[4];
      }
      target_count += __popc(mask);
    }
  }
  const int value_count = TARGET_FIELDS * params.max_targets;
  for (int i = TARGET_FIELDS * target_count + lane; i < value_count; i += WARP_THREADS)
    targets[i] = -1;
}
