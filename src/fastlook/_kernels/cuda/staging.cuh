// What both products need to bring the block's part of x into shared memory.
#pragma once
#include <stage.cuh>

constexpr int X_OCTETS = PART_STEPS * STEP_COLUMNS / 8, THREAD_OCTETS = ceil_div(X_OCTETS, THREADS);

// Pads with zeros to whole steps. A thread may read its own octets on return.
INLINE void copy_rows(uint4 (&to)[ROWS][X_OCTETS + 4], const uint4* x, int rows) {
#pragma unroll
  for (int i = 0; i < THREAD_OCTETS; i++) {
    const int octet = i * THREADS + threadIdx.x, source = first_step() * (STEP_COLUMNS / 8) + octet;
#pragma unroll
    for (int row = 0; row < ROWS; row++)
      if (octet < X_OCTETS && (row == 0 || row < rows))
        copy_async(&to[row][octet], x + row * (K / 8) + min(source, K / 8 - 1), SPLITS * X_OCTETS == K / 8 || source < K / 8);
  }
  commit_copies();
  await_copies<0>();
}

INLINE float norm_factor(const float (&squares_by_warp)[32], float eps) {
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) total += squares_by_warp[warp];
  return rsqrtf(total * (1.0f / K) + eps);
}
