// How a product is divided, and the piece of the matrix that a warp takes at once.
//
// A tile is 8 features and their 8 partners. A team of SPLITS consecutive blocks takes WARPS_N tiles a round,
// and each of its blocks a part of the columns. A warp takes every WARPS_K-th step of one tile's part.
#pragma once
#include <epilogue.cuh>

constexpr int WARPS = WARPS_N * WARPS_K, THREADS = 32 * WARPS, TILES = ceil_div(N, 16);
constexpr int PART_STEPS = ceil_div(STEPS, SPLITS), WARP_STEPS = ceil_div(PART_STEPS, WARPS_K);

INLINE unsigned first_step() { return blockIdx.x % SPLITS * PART_STEPS; }
INLINE unsigned tile_of(unsigned round, unsigned nth) { return blockIdx.x / SPLITS + (round * WARPS_N + nth) * (gridDim.x / SPLITS); }

// One step of one tile. The step counts from the start of the block's part.
struct Place {
  unsigned tile, step;

  INLINE static Place of(unsigned warp, unsigned round, unsigned turn) { return {tile_of(round, warp / WARPS_K), warp % WARPS_K + turn * WARPS_K}; }
  INLINE static Place of(unsigned warp, unsigned count) { return of(warp, count / WARP_STEPS, count % WARP_STEPS); }
  INLINE bool has_columns() const { return (PART_STEPS % WARPS_K == 0 || step < PART_STEPS) && (STEPS % SPLITS == 0 || first_step() + step < STEPS); }
  INLINE bool exists() const { return tile < TILES && has_columns(); }
  INLINE unsigned first_feature() const { return feature_of_pair(tile * 8); }
};

struct Matrix {
  const Byte* weights;
  const unsigned* row_scales;

  INLINE const Byte* slab(Place place) const { return weights + (Offset)(place.first_feature() / 8 * STEPS + first_step() + place.step) * SLAB_BYTES; }
};

struct Stage {
  Slab halves[2];
};

// One step's weights, out of shared memory and into registers.
struct Fragment {
  uint4 bytes[2][2];  // [segment][half of the tile]
  RowScales scales[2] = {};

  INLINE explicit Fragment(const Stage& stage) {
    const unsigned row = threadIdx.x % 32 / 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int segment = 0; segment < 2; segment++) bytes[segment][half] = stage.halves[half].pieces[row][swizzled(row, segment * 4 + threadIdx.x % 4)];
#if HAS_SLABS
      scales[half] = stage.halves[half].scales[row];
#endif
    }
  }
};

// `within` counts a tile's pairs of features, row after row.
INLINE Output output_at(unsigned tile, unsigned within, int rows) {
  Output output;
  output.row = within / 8, output.feature = feature_of_pair(tile * 8 + within % 8);
  output.live = tile < TILES && output.row < rows && output.feature < N;
  output.has_partner = N % 16 == 0 || output.feature + PARTNER < N;
  return output;
}
