// How a warp of attention.cu fetches one head's share of a page, and multiplies by its keys and values.
// With FP8_CACHE, codes are widened in registers, and their rows' scales go to the scores and the weights.
#pragma once
#include <fp8_cache.cuh>

constexpr int SLICES = HEAD_DIM / 16;
constexpr int PIECES = FP8_CACHE ? HEAD_DIM / 16 : HEAD_DIM / 8;  // of 16 bytes, in a row
constexpr int PAGE_PIECES = PAGE_SIZE * PIECES + FP8_CACHE * 4, TO_VALUES = KV_HEADS * PAGE_PIECES;

struct Page {
  uint4 rows[PAGE_SIZE][PIECES + 1];  // padded against bank conflicts
#if FP8_CACHE
  float scales[PAGE_SIZE];
#endif
};
struct Pages {
  Page keys, values;
};

// Copies a page. Rows from `filled` on may hold NaNs, and become zeros, though not their scales.
INLINE void fetch(Page& to, const uint4* from, bool wanted, int filled) {
  const unsigned lane = threadIdx.x % 32;
  if (wanted) {
#pragma unroll
    for (int i = 0; i < ceil_div(PIECES, 2); i++) {
      const unsigned row = 32 % PIECES ? (i * 32 + lane) / PIECES : i * (32 / PIECES) + lane / PIECES;
      if (PIECES % 2 == 0 || row < PAGE_SIZE) copy_from_run(&to.rows[0][0] + i * 32 + lane + row, from + lane + i * 32, (int)row < filled);
    }
#if FP8_CACHE
    if (lane < 4) copy_from_run(to.scales + 4 * lane, from + PAGE_SIZE * PIECES + lane, true);
#endif
  }
  commit_copies();
}

// Codes are loaded as if two were one element, which shuffles the features of the queries and of the sums.
INLINE int query_word(int i, int quad_lane) { return FP8_CACHE ? i / 2 * 8 + 2 * quad_lane + i % 2 : 4 * i + quad_lane; }
INLINE int sum_feature(int i, int quad) { return FP8_CACHE ? i / 2 * 16 + 2 * quad + i % 2 : 8 * i + quad; }

#if FP8_CACHE
INLINE void score(float (&scores)[TILES][4], const Pages* team, const unsigned (&query)[2 * SLICES]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < TILES; m++) {
    uint4 codes;
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
      if (i % 2 == 0) codes = load_matrices<false>(&team[m].keys.rows[lane % 16][i + lane / 16]);
      const unsigned near = word(codes, i % 2 * 2), far = word(codes, i % 2 * 2 + 1);
      mma(scores[m], {from_codes<0, 1>(near), from_codes<0, 1>(far), from_codes<2, 3>(near), from_codes<2, 3>(far)}, query[2 * i], query[2 * i + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) scores[m][i] *= READ_GAIN * team[m].keys.scales[lane / 4 + i / 2 * 8];
  }
}

INLINE void add_values(float (&sums)[SLICES][4], const Page& values, const float (&weights)[4]) {
  const int lane = threadIdx.x % 32;
  auto scaled = [&](int i) { return weights[i] == 0 ? 0 : weights[i] * (READ_GAIN * values.scales[lane / 4 + i / 2 * 8]); };
  const unsigned near_weights = transpose_matrix(make_pair(scaled(0), scaled(1))), far_weights = transpose_matrix(make_pair(scaled(2), scaled(3)));
  uint4 codes;
#pragma unroll
  for (int i = 0; i < SLICES; i++) {
    if (i % 2 == 0) codes = load_matrices<true>(&values.rows[lane % 16][i + lane / 16]);
    const unsigned near = word(codes, i % 2 * 2), far = word(codes, i % 2 * 2 + 1);
    mma(sums[i], {from_codes<0, 2>(near), from_codes<1, 3>(near), from_codes<0, 2>(far), from_codes<1, 3>(far)}, near_weights, far_weights);
  }
}
#else
INLINE void score(float (&scores)[TILES][4], const Pages* team, const unsigned (&query)[2 * SLICES]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < SLICES; i++)
#pragma unroll
    for (int m = 0; m < TILES; m++) mma(scores[m], load_matrices<false>(&team[m].keys.rows[lane % 16][2 * i + lane / 16]), query[2 * i], query[2 * i + 1]);
}

INLINE void add_values(float (&sums)[SLICES][4], const Page& values, const float (&weights)[4]) {
  const int lane = threadIdx.x % 32;
  const unsigned near = transpose_matrix(make_pair(weights[0], weights[1])), far = transpose_matrix(make_pair(weights[2], weights[3]));
#pragma unroll
  for (int i = 0; i < SLICES; i++) mma(sums[i], load_matrices<true>(&values.rows[lane % 8 + lane / 16 * 8][2 * i + lane / 8 % 2]), near, far);
}
#endif
