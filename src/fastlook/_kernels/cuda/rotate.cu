// Rotary positions, with the per-head norm before them and the KV write, if there is a cache, after.
// A row of x holds HEADS query heads, then KV_HEADS keys and KV_HEADS values. So does one of `source`, which
// may be x, unless it has EXTRA_HEADS: more for a gate after each query, or fewer where the keys serve as values.
// Other constants: HEAD_DIM, PAIRS (those that turn), QK_NORM, V_NORM, WARP_HEADS, FP8_CACHE.
#include <fp8_cache.cuh>

constexpr int HALF = HEAD_DIM / 2, LANE_WORDS = ceil_div(HALF, 64), TURNED_WORDS = PAIRS / 2;

// A lane holds two words at a time: partners where they turn, and any two of the rest.
INLINE bool turns_at(int w) { return PAIRS == HALF || w < TURNED_WORDS; }
INLINE int first_word(int w) { return turns_at(w) ? w : TURNED_WORDS + w; }
INLINE int second_word(int w) { return (turns_at(w) ? TURNED_WORDS : HALF / 2) + w; }

// The warp writes one key or value.
INLINE void write_in_fp8(Byte* page, int place, const unsigned (&words)[LANE_WORDS][2]) {
  const int lane = threadIdx.x % 32;
  unsigned largest = 0;  // compared as bits, so that a NaN wins and reaches the logits
#pragma unroll
  for (int i = 0; i < 2 * LANE_WORDS; i++) largest = max(largest, max(words[i / 2][i % 2] & 0x7fff, words[i / 2][i % 2] >> 16 & 0x7fff));
  const float found = to_float(across_lanes(largest, Max())), size = found < 1e-20f ? 1e-20f : found, gain = LARGEST_CODE / size;
#pragma unroll
  for (int i = 0; i < 2 * LANE_WORDS; i++)
    if (const int w = 32 * (i / 2) + lane; w < HALF / 2) {
      const float2 pair = to_floats(words[i / 2][i % 2]);
      ((unsigned short*)(page + place * HEAD_DIM))[i % 2 ? second_word(w) : first_word(w)] = to_code(pair.x * gain) | to_code(pair.y * gain) << 8;
    }
  if (lane == 0) ((float*)(page + PAGE_SIZE * HEAD_DIM))[place] = size / LARGEST_CODE;
}

extern "C" __global__ void __launch_bounds__(512) rotate(
    Element* x, Offset row_stride, const Element* source, Offset source_stride, const float4* table, const unsigned* q_norm,
    const unsigned* k_norm, const unsigned* v_norm, float eps, const int* slots, Element* cache) {
  signal_next_kernel();
  wait_for_earlier_kernels();
  const int row = blockIdx.x, lane = threadIdx.x % 32, first_head = threadIdx.x / 32 * WARP_HEADS;
  auto words_of = [&](int head) { return (unsigned*)(x + row * row_stride + head * HEAD_DIM); };
  auto source_of = [&](int head) {
    const int shift = EXTRA_HEADS > 0 ? min(head, HEADS) : head < HEADS + KV_HEADS ? 0 : EXTRA_HEADS;
    return (const unsigned*)(source + row * source_stride + (head + shift) * HEAD_DIM);
  };
  const int slot = KV_HEADS && cache ? slots[row] : 0;

  unsigned loaded[WARP_HEADS][LANE_WORDS][2] = {};
  float4 turns[LANE_WORDS];
#pragma unroll
  for (int i = 0; i < LANE_WORDS; i++)
    if (const int w = 32 * i + lane; w < HALF / 2) {
      turns[i] = turns_at(w) ? table[(Offset)row * TURNED_WORDS + w] : float4{1, 0, 1, 0};
#pragma unroll
      for (int h = 0; h < WARP_HEADS; h++)
        if (first_head + h < HEADS + 2 * KV_HEADS)
          loaded[h][i][0] = source_of(first_head + h)[first_word(w)], loaded[h][i][1] = source_of(first_head + h)[second_word(w)];
    }

#pragma unroll
  for (int h = 0; h < WARP_HEADS; h++) {
    const int head = first_head + h;
    if (head >= HEADS + 2 * KV_HEADS) break;
    float factor = 0;
    if (QK_NORM) {
#pragma unroll
      for (int i = 0; i < LANE_WORDS; i++) factor += Eight::of({loaded[h][i][0], loaded[h][i][1], 0, 0}).sum_of_squares();
      factor = rsqrtf(across_lanes(factor, Sum()) / HEAD_DIM + eps);
    }
#pragma unroll
    for (int i = 0; i < LANE_WORDS; i++) {
      const int w = 32 * i + lane;
      if (w >= HALF / 2) break;
      auto& [first, second] = loaded[h][i];
      if (const bool is_value = head >= HEADS + KV_HEADS; !is_value || V_NORM || EXTRA_HEADS) {
        Eight v = Eight::of({first, second, 0, 0});
        const unsigned* norm = head < HEADS ? q_norm : is_value ? v_norm : k_norm;
        if (is_value ? V_NORM : QK_NORM) v = v.normalized(factor, {norm[first_word(w)], norm[second_word(w)], 0, 0});
        const float4 t = is_value ? float4{1, 0, 1, 0} : turns[i];  // cos and sin of two pairs
        words_of(head)[first_word(w)] = first = make_pair(v.at[0] * t.x - v.at[2] * t.y, v.at[1] * t.z - v.at[3] * t.w);
        words_of(head)[second_word(w)] = second = make_pair(v.at[2] * t.x + v.at[0] * t.y, v.at[3] * t.z + v.at[1] * t.w);
      }
      if (!FP8_CACHE && head >= HEADS && cache) {
        unsigned* to = (unsigned*)(cache + cache_offset(slot / PAGE_SIZE, 0, head - HEADS, slot % PAGE_SIZE, KV_HEADS, HEAD_DIM));
        to[first_word(w)] = first, to[second_word(w)] = second;
      }
    }
    if (FP8_CACHE && head >= HEADS)
      write_in_fp8((Byte*)cache + fp8_offset(slot / PAGE_SIZE, 0, head - HEADS, KV_HEADS, HEAD_DIM), slot % PAGE_SIZE, loaded[h]);
  }
}
