// Multiplies int4, int8 and nf4 weights on the 8-bit tensor cores, 4 rows at a time. Needs STAGED and sm_80.
//
// Turning codes into floats takes nearly as long as reading them, so here x becomes integers instead:
// 16 bits against its group's largest value, which is finer than bf16, as a low and a high signed byte.
#pragma once
#include <staging.cuh>

constexpr int ROW_TILES = ceil_div(ROWS, 4), GROUP_LANES = SPAN / 8;

struct Totals {
  float2 sums[ROW_TILES] = {};

  template <class Visit>
  INLINE void for_each_row(Visit visit) const {
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) visit(tile * 4 + threadIdx.x % 4, sums[tile]);
  }
};

// Eight values as {low bytes, low bytes, high bytes, high bytes}, in the order that `code_bytes` gives.
INLINE uint4 split_into_bytes(const Eight& values, float per_unit) {
  constexpr int INT4_ORDER[8] = {0, 4, 1, 5, 2, 6, 3, 7};
  unsigned pairs[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    // Adding 1.5 * 2^23 leaves the rounded integer in the mantissa; 128 more centres the low byte.
    auto fixed = [&](int j) { return __float_as_uint(values.at[FORMAT == INT4 ? INT4_ORDER[j] : j] * per_unit + 12583040.0f); };
    pairs[i] = pick_bytes(fixed(2 * i), fixed(2 * i + 1), 0x5140);
  }
  return {pick_bytes(pairs[0], pairs[1], 0x5410) ^ 0x80808080, pick_bytes(pairs[2], pairs[3], 0x5410) ^ 0x80808080,
          pick_bytes(pairs[0], pairs[1], 0x7632), pick_bytes(pairs[2], pairs[3], 0x7632)};
}

// Half of an octet's codes, a byte each. nf4 has two digits.
constexpr int DIGITS = FORMAT == NF4 ? 2 : 1;
INLINE unsigned code_bytes(const uint4& bytes, int octet, int half, int digit) {
  if (FORMAT == NF4) return nf4_digits(word(bytes, octet), half, digit);
  return FORMAT == INT4 ? word(bytes, octet) >> 4 * half & 0x0f0f0f0f : word(bytes, 2 * octet + half);
}

struct Ahead {};  // x is always staged

struct alignas(16) Activations {
  uint4 staged[ROWS][X_OCTETS + 4];  // rows are padded against bank conflicts
  float squares[ROWS][32];
  float2 groups[PART_STEPS * STEP_GROUPS][ROWS];  // the size of one unit, and the sum of the values

  INLINE void stage(const uint4* x, int rows, const uint4 (&norm)[THREAD_OCTETS], float) {
    copy_rows(staged, x, rows);
#pragma unroll(THREAD_OCTETS < 3 ? ROWS : 1)
    for (int row = 0; row < (ROWS <= 5 ? ROWS : rows); row++) {
      float row_squares = 0;
#pragma unroll
      for (int i = 0; i < THREAD_OCTETS; i++) {
        const int octet = i * THREADS + threadIdx.x;
        const bool is_inside = X_OCTETS % THREADS == 0 || octet < X_OCTETS;
        uint4& held = staged[row][is_inside ? octet : X_OCTETS];  // a branch here would keep rows from overlapping
        const uint4 bits = held;
        const unsigned mask = is_inside ? ~0u : 0;
        Eight values = Eight::of({bits.x & mask, bits.y & mask, bits.z & mask, bits.w & mask});
        if (NORM) row_squares += values.sum_of_squares(), values = values.normalized(1, norm[i]);
        float largest = 1e-30f, sum = 0;
#pragma unroll
        for (int j = 0; j < 8; j++) largest = fmaxf(largest, fabsf(values.at[j])), sum += values.at[j];
        largest = across_lanes<1, GROUP_LANES>(largest, Max()), sum = across_lanes<1, GROUP_LANES>(sum, Sum());
        const float unit = largest * (1.0f / (127 * 256));
        held = split_into_bytes(values, __fdividef(1, unit));
        if (is_inside && octet % GROUP_LANES == 0) groups[octet / GROUP_LANES][row] = {unit, sum};
      }
      if (NORM) row_squares = across_lanes(row_squares, Sum());
      if (NORM && threadIdx.x % 32 == 0) squares[row][threadIdx.x / 32] = row_squares;
    }
    __syncthreads();
  }

  INLINE Ahead look_ahead(int, const uint4*, int) const { return {}; }

  // The norm's factor is applied to the result, which spares a second pass over x.
  INLINE float late_factor(int row, float eps) const { return NORM ? norm_factor(squares[row], eps) : 1; }

  INLINE void multiply(Totals& totals, const Fragment& weights, Ahead&, int step, const uint4*, int) const {
    const unsigned quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    // Pointers, so that the places below become constant offsets.
    const uint2* own_bytes = (const uint2*)&staged[0][step * (STEP_COLUMNS / 8) + quad_lane] + quad % 2;
    const auto* step_groups = groups + step * STEP_GROUPS;
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; group++) {
      int dot[DIGITS][ROW_TILES][4] = {};
#pragma unroll
      for (int within = 0; within < SPAN / 32; within++) {
        const int run = group * SPAN / 32 + within, octet = run % OCTETS;
        const auto& [near, far] = weights.bytes[run / OCTETS];
#pragma unroll
        for (int digit = 0; digit < DIGITS; digit++) {
          const uint4 a = {code_bytes(near, octet, 0, digit), code_bytes(far, octet, 0, digit), code_bytes(near, octet, 1, digit), code_bytes(far, octet, 1, digit)};
#pragma unroll
          for (int tile = 0; tile < ROW_TILES; tile++) mma_bytes(dot[digit][tile], a, (own_bytes + (tile * 4 + quad / 2) % ROWS * 2 * (X_OCTETS + 4))[8 * run]);
        }
      }
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; tile++) {
        const float2 unit_sum = step_groups[group][(tile * 4 + quad_lane) % ROWS];
        auto scaled = [&](int half) {
          const float2 scale_zero = scale_and_zero(weights.scales[half].at[group]);
          auto sum = [&](int digit) -> float { return dot[digit][tile][2 * half] + 256 * dot[digit][tile][2 * half + 1]; };
          if (FORMAT == NF4) return scale_zero.x * ((sum(0) + 128 * sum(DIGITS - 1)) * (unit_sum.x * (1.0f / NF4_ONE)) - unit_sum.y);
          return scale_zero.x * (sum(0) * unit_sum.x - scale_zero.y * unit_sum.y);
        };
        totals.sums[tile].x += scaled(0), totals.sums[tile].y += scaled(1);
      }
    }
  }
};
