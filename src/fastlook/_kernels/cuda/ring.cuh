// Streams a matrix from memory to registers. Each warp has its own ring, so no barrier is needed.
// A tile is 8 features and their 8 partners; a warp takes every WARPS_K-th step of it.
#pragma once
#include <epilogue.cuh>

constexpr int WARPS = WARPS_N * WARPS_K, THREADS = 32 * WARPS;
constexpr int TILES = ceil_div(N, 16), WARP_STEPS = ceil_div(STEPS, WARPS_K);
constexpr int X_OCTETS = STEPS * STEP_COLUMNS / 8, THREAD_OCTETS = ceil_div(X_OCTETS, THREADS);

struct Stage {
  uint4 weights[16][8];  // odd rows have their segments swapped, against bank conflicts
#if FORMAT == 1 || FORMAT == 2
  unsigned scales[2][STEP_GROUPS][8];
#endif
};

// Walks a warp's steps, tile after tile, ahead of the product. Past the matrix's end, weights read as zero.
struct Fetcher {
  const Byte* weights;
  const unsigned* scales;
  unsigned tile, first_step;
  unsigned steps_done = 0, feature, byte;
  const Byte* next_weights;
  const unsigned* next_scales;

  INLINE void enter_tile() {
    const unsigned lane = threadIdx.x % 32, first = feature_of_pair(tile * 8);
    feature = first + lane / 8, byte = first_step * 128 + lane % 8 * 16;
    next_weights = weights + (Offset)feature * ROW_BYTES + byte;
    const unsigned block = first / 8 + lane / (2 * STEP_GROUPS) * (PARTNER / 8), group = GROUP ? first_step * STEP_GROUPS : 0;
    next_scales = scales + ((block * GROUPS + group) * 8 + lane % (2 * STEP_GROUPS) * 4);
  }

  INLINE void fetch(Stage& stage) {
    const unsigned lane = threadIdx.x % 32;
    if (tile < TILES && (STEPS % WARPS_K == 0 || byte < STEPS * 128)) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int down = i % 2 * 4 + i / 2 * PARTNER;
        const bool valid = (ROW_BYTES % 128 == 0 || byte < ROW_BYTES) && (N % 16 == 0 || feature + down < N);
        copy_async(&stage.weights[i * 4 + lane / 8][lane % 8 ^ lane / 8 % 2 * 4],
                   valid ? next_weights + (Offset)down * ROW_BYTES : weights, valid);
      }
#if FORMAT == 1 || FORMAT == 2
      if (lane < 4 * STEP_GROUPS) copy_async((uint4*)stage.scales + lane, next_scales, true);
#endif
    }
    commit_copies();
    byte += WARPS_K * 128, next_weights += WARPS_K * 128, next_scales += GROUP ? WARPS_K * STEP_GROUPS * 8 : 0;
    if (++steps_done == WARP_STEPS) steps_done = 0, tile += gridDim.x * WARPS_N, enter_tile();
  }
};

// One step's weights, out of the ring and into registers.
struct Fragment {
  uint4 bytes[2][2];  // [segment][half of the tile]
  unsigned scales[2][STEP_GROUPS];

  INLINE explicit Fragment(const Stage& stage) {
    const int row = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int segment = 0; segment < 2; segment++)
        bytes[segment][half] = stage.weights[half * 8 + row][(segment ^ row % 2) * 4 + quad_lane];
#if FORMAT == 1 || FORMAT == 2
#pragma unroll
      for (int group = 0; group < STEP_GROUPS; group++) scales[half][group] = stage.scales[half][group][row];
#endif
    }
  }
};

// Copies x to shared memory, zero-padded to whole steps. A thread may read its own octets on return.
INLINE void copy_rows(uint4 (&to)[ROWS][X_OCTETS + 4], const uint4* x, int rows) {
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++)
      if (const int octet = i * THREADS + threadIdx.x; octet < X_OCTETS && (row == 0 || row < rows))
        copy_async(&to[row][octet], x + row * (K / 8) + min(octet, K / 8 - 1), octet < K / 8);
  commit_copies();
  await_copies<0>();
}

INLINE float norm_factor(const float (&squares_by_warp)[32], float eps) {
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) total += squares_by_warp[warp];
  return rsqrtf(total * (1.0f / K) + eps);
}
