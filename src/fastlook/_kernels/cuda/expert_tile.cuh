// The piece of an expert's matrix that a warp multiplies: 8 features and their 8 partners, a step at a time.
// Needs N, the rows of one expert's matrix, and DOWN: whether that is its second, or gate and up.
#pragma once
#include <routing.cuh>
#include <weights.cuh>

constexpr int TILES = N / 16, PARTNER = DOWN ? 8 : N / 2, STEP_OCTETS = STEP_COLUMNS / 8;
constexpr int EIGHT_ROWS_BYTES = HAS_SLABS ? STEPS * SLAB_BYTES : 8 * ROW_BYTES;

struct Stage {
  uint4 halves[2][SLAB_BYTES / 16];  // each is a `Slab`
};

// Copies one octet of a step of x, which has zeros past its end.
INLINE void fetch_octet(uint4* to, const uint4* row, int step, int octet) {
  const bool valid = K % STEP_COLUMNS == 0 || step * STEP_OCTETS + octet < K / 8;
  copy_async(to, valid ? row + step * STEP_OCTETS + octet : row, valid);
}

struct Stacks {
  const Byte *routed, *shared;
  const unsigned *routed_scales, *shared_scales;
};

struct Tile {
  const Byte* start;
  unsigned row_scales[2];

  INLINE Tile(const Stacks& stacks, int expert, int tile) {
    const bool is_shared = expert == EXPERTS;
    const Offset first = (is_shared ? 0 : (Offset)expert * N) + tile * (DOWN ? 16 : 8);
    start = (is_shared ? stacks.shared : stacks.routed) + first / 8 * EIGHT_ROWS_BYTES;
#pragma unroll
    for (int half = 0; half < 2; half++)
      if (SCALES_ROWS || (FORMAT != DENSE && !GROUP)) row_scales[half] = (is_shared ? stacks.shared_scales : stacks.routed_scales)[first + half * PARTNER + threadIdx.x % 32 / 4];
  }

  INLINE const Byte* half_at(int half) const { return start + half * (Offset)(PARTNER / 8) * EIGHT_ROWS_BYTES; }

  INLINE void fetch(Stage& stage, int step) const {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint4* to = stage.halves[half];
#if HAS_SLABS
      const uint4* from = (const uint4*)(half_at(half) + step * SLAB_BYTES) + lane;
      copy_async(to + lane, from, true), copy_async(to + lane + 32, from + 32, true);
      if (GROUP && lane < 2 * STEP_GROUPS) copy_async(to + lane + 64, from + 64, true);
#else
      const unsigned byte = step * 128 + lane % 8 * 16;
      const bool valid = ROW_BYTES % 128 == 0 || byte < ROW_BYTES;
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const unsigned row = 4 * i + lane / 8;
        copy_async(to + row * 8 + swizzled(row, lane % 8), half_at(half) + row * ROW_BYTES + (valid ? byte : 0), valid);
      }
#endif
    }
  }

  // Adds one step to the sums of the first `rows` rows of x, 8 at a time. `x(eight, octet)` is from row
  // 8 * eight + lane / 4. Codes enter the product raw, as in float_matmul.cuh.
  template <int EIGHTS, class X>
  INLINE void multiply(float (&sums)[EIGHTS][4], const Stage& stage, int rows, X x) const {
    const unsigned quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    constexpr int TOGETHER = EIGHTS == 1 && HAS_ZEROS ? 1 : 2;  // two would spill in expert_rows.cu
    constexpr int CHUNK = SPAN < 64 ? SPAN : 64, RUNS = CHUNK / 32;  // columns that are decoded at once
#pragma unroll 1
    for (int first = 0; first < 2; first += TOGETHER) {
      uint4 bytes[TOGETHER][2];  // [segment][half]
#pragma unroll
      for (int i = 0; i < 2 * TOGETHER; i++) bytes[i / 2][i % 2] = stage.halves[i % 2][quad * 8 + swizzled(quad, (first + i / 2) * 4 + quad_lane)];
#pragma unroll
      for (int chunk = 0; chunk < TOGETHER * SEGMENT_COLUMNS / CHUNK; chunk++) {
        uint4 a[RUNS][2];
        float2 scale_zero[2];
        auto stored = [&](int half) { return GROUP ? ((const RowScales*)(stage.halves[half] + 64))[quad].at[(first * SEGMENT_COLUMNS + chunk * CHUNK) / SPAN] : 0; };
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i++) {
          const int run = chunk * RUNS + i / 2, octet = run % OCTETS, pair = i % 2 * 2;
          auto two = [&](int half, int nth) { return decode(bytes[run / OCTETS][half], octet, pair + nth, stored(half)); };
          a[i / 2][i % 2] = {two(0, 0), two(1, 0), two(0, 1), two(1, 1)};
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
          if (FORMAT != DENSE) scale_zero[half] = scale_and_zero(GROUP && !SCALES_ROWS ? stored(half) : row_scales[half]);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++) {
          if (eight && 8 * eight >= rows) break;
          float dot[4] = {}, x_sum[4] = {};
#pragma unroll
          for (int within = 0; within < RUNS; within++) {
            const int run = chunk * RUNS + within;
            const uint4 b = x(eight, (first + run / OCTETS) * (SEGMENT_COLUMNS / 8) + octet_column(quad_lane, run % OCTETS) / 8);
#pragma unroll
            for (int i = 0; i < 2; i++) {
              mma(FORMAT == DENSE ? sums[eight] : dot, a[within][i], word(b, 2 * i), word(b, 2 * i + 1));
              if (HAS_ZEROS) mma(x_sum, {ONES, ONES, ONES, ONES}, word(b, 2 * i), word(b, 2 * i + 1));
            }
          }
#pragma unroll
          for (int i = 0; i < 4; i++) {
            if (HAS_ZEROS) dot[i] -= (scale_zero[i / 2].y + CODE_OFFSET) * x_sum[i];
            if (FORMAT != DENSE) sums[eight][i] += scale_zero[i / 2].x * dot[i];
          }
        }
      }
    }
  }
};
