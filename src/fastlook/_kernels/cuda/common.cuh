// Conversions and reductions that every kernel uses.
#pragma once
#include <device.cuh>

typedef unsigned short Element;  // bf16 or fp16
typedef unsigned char Byte;
typedef unsigned long long Offset;

constexpr int PAGE_SIZE = 16;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int MOST_POLLS = 1 << 24;  // for what another block sends: after some seconds, an error beats a hang
constexpr float LOWEST = -1e30f;  // finite, so that the difference of two is not a NaN

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float2 to_floats(unsigned pair) {
  if (BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return half_pair_to_floats(pair);
}
INLINE float to_float(Element value) { return to_floats(value).x; }
INLINE Element to_element(float value) { return make_pair(value, 0); }
INLINE unsigned word(const uint4& words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }

// Eight consecutive elements, which is one 16-byte access.
struct Eight {
  float at[8];
  INLINE static Eight of(uint4 words) {
    Eight out;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 pair = to_floats(word(words, i));
      out.at[2 * i] = pair.x, out.at[2 * i + 1] = pair.y;
    }
    return out;
  }
  INLINE uint4 packed() const {
    return {make_pair(at[0], at[1]), make_pair(at[2], at[3]), make_pair(at[4], at[5]), make_pair(at[6], at[7])};
  }
  INLINE float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += at[i] * at[i];
    return sum;
  }
  INLINE Eight normalized(float factor, uint4 weights) const {
    Eight out = of(weights);
#pragma unroll
    for (int i = 0; i < 8; i++) out.at[i] *= at[i] * factor;
    return out;
  }
};

INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-1.44269504f * x)); }

enum { SILU, GELU, GELU_TANH, QUICK_GELU };
template <int KIND>
INLINE float activated(float x) {
  if (KIND == GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
  return x * sigmoid(KIND == SILU ? x : KIND == QUICK_GELU ? 1.702f * x : x * (1.59576912f + 0.07135482f * x * x));
}

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> INLINE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines the lanes that differ only in the bits from FIRST_BIT up to END_BIT.
template <int FIRST_BIT = 1, int END_BIT = 32, class T, class Combine>
INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = FIRST_BIT; bit < END_BIT; bit *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

template <class T, class Combine>
INLINE T across_block(T value, Combine combine, T neutral) {
  __shared__ T by_warp[32];
  value = across_lanes(value, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(threadIdx.x % 32 < blockDim.x / 32 ? by_warp[threadIdx.x % 32] : neutral, combine);
}

// Where a key (which = 0) or a value (1) starts in one layer's cache.
INLINE Offset cache_offset(int page, int which, int kv_head, int place, int kv_heads, int head_dim) {
  return ((((Offset)page * 2 + which) * kv_heads + kv_head) * PAGE_SIZE + place) * head_dim;
}
