// Multiplies on the 16-bit tensor cores, 8 rows at a time. Serves every format and card.
#pragma once
#include <staging.cuh>

constexpr int ROW_TILES = ceil_div(ROWS, 8);

struct Totals {
  float sums[ROW_TILES][4] = {};

  // Calls `visit` with each row that this lane holds, and its sums for a feature and the partner.
  template <class Visit>
  INLINE void for_each_row(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) visit(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, float2{sums[i / 2][i % 2], sums[i / 2][2 + i % 2]});
  }
};

INLINE int octet_of_run(int step, int run) {
  return (step * 2 + run / OCTETS) * (SEGMENT_COLUMNS / 8) + octet_column(threadIdx.x % 4, run % OCTETS) / 8;
}

// Where x comes from global memory and registers allow, a lane holds it one step ahead.
constexpr bool LOOKS_AHEAD = !STAGED && ROW_TILES == 1 && OCTETS * THREADS * BLOCKS_PER_SM <= 2048;
struct Ahead {
  uint4 runs[2 * OCTETS];
};

struct alignas(16) Activations {
#if STAGED
  uint4 staged[ROWS][X_OCTETS + 4];  // rows are padded against bank conflicts
  float squares[ROWS][32];

  INLINE void stage(const uint4* x, int rows, const uint4 (&norm)[THREAD_OCTETS], float eps) {
    copy_rows(staged, x, rows);
    auto for_each_octet = [&](int row, auto visit) {
#pragma unroll
      for (int i = 0; i < THREAD_OCTETS; i++)
        if (const int octet = i * THREADS + threadIdx.x; octet < K / 8) visit(staged[row][octet], norm[i]);
    };
    if (NORM) {
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        float sum = 0;
        for_each_octet(row, [&](uint4 octet, uint4) { sum += Eight::of(octet).sum_of_squares(); });
        sum = across_lanes(sum, Sum());
        if (threadIdx.x % 32 == 0) squares[row][threadIdx.x / 32] = sum;
      }
      __syncthreads();
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        const float factor = norm_factor(squares[row], eps);
        for_each_octet(row, [&](uint4& octet, uint4 weights) { octet = Eight::of(octet).normalized(factor, weights).packed(); });
      }
    }
    __syncthreads();
  }

  INLINE uint4 load(const uint4*, int, int row, int octet) const { return staged[row % ROWS][octet]; }
#else
  INLINE uint4 load(const uint4* x, int rows, int row, int octet) const {
    return K % STEP_COLUMNS == 0 || octet < K / 8 ? x[min(row, rows - 1) * (K / 8) + octet] : uint4{};
  }
#endif

  INLINE Ahead look_ahead(int step, const uint4* x, int rows) const {
    Ahead ahead;
#pragma unroll
    for (int run = 0; run < 2 * OCTETS; run++)
      if (LOOKS_AHEAD) ahead.runs[run] = load(x, rows, threadIdx.x % 32 / 4, octet_of_run(min(step, STEPS - 1), run));
    return ahead;
  }

  INLINE float late_factor(int, float) const { return 1; }

  // sum(x * (code - zero) * scale) = scale * (sum(x * code) - zero * sum(x)), so codes enter the product raw.
  INLINE void multiply(Totals& totals, const Fragment& weights, Ahead& ahead, int step, const uint4* x, int rows) const {
    const int next_step = step + WARPS_K < STEPS ? step + WARPS_K : step % WARPS_K;
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; group++) {
      float dot[ROW_TILES][4] = {}, x_sum[ROW_TILES][4] = {};
#pragma unroll
      for (int within = 0; within < SPAN / 32; within++) {
        const int run = group * SPAN / 32 + within;
        const int segment = run / OCTETS, octet = run % OCTETS;
        const auto& [near, far] = weights.bytes[segment];
        const unsigned near_scales = weights.scales[0].at[group], far_scales = weights.scales[1].at[group];
        uint4 a[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
          a[i] = {decode(near, octet, 2 * i, near_scales), decode(far, octet, 2 * i, far_scales),
                  decode(near, octet, 2 * i + 1, near_scales), decode(far, octet, 2 * i + 1, far_scales)};
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
          const int row = tile * 8 + threadIdx.x % 32 / 4;
          const uint4 b = LOOKS_AHEAD ? ahead.runs[run] : load(x, rows, row, octet_of_run(step, run));
          if (LOOKS_AHEAD) ahead.runs[run] = load(x, rows, row, octet_of_run(next_step, run));
#pragma unroll
          for (int i = 0; i < 2; i++) {
            mma(SCALES_SUMS ? dot[tile] : totals.sums[tile], a[i], word(b, 2 * i), word(b, 2 * i + 1));
            if (HAS_ZEROS) mma(x_sum[tile], {ONES, ONES, ONES, ONES}, word(b, 2 * i), word(b, 2 * i + 1));
          }
        }
      }
      if (SCALES_SUMS)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float2 scale_zero = scale_and_zero(weights.scales[i / 2].at[group]);
#pragma unroll
          for (int tile = 0; tile < ROW_TILES; tile++)
            totals.sums[tile][i] += scale_zero.x * (HAS_ZEROS ? dot[tile][i] - (scale_zero.y + CODE_OFFSET) * x_sum[tile][i] : dot[tile][i]);
        }
    }
  }
};
