// Rotary positions in place, with the per-head norm before them and the KV write after.
// A row holds HEADS query heads, then KV_HEADS keys and KV_HEADS values; KV_HEADS is 0 for a vision tower.
// Constants: HEADS, KV_HEADS, HEAD_DIM, QK_NORM, WARP_HEADS.
#include <common.cuh>

constexpr int HALF = HEAD_DIM / 2, LANE_WORDS = ceil_div(HALF, 64);

extern "C" __global__ void __launch_bounds__(512) rotate(
    Element* x, Offset row_stride, const float4* table, const unsigned* q_norm,
    const unsigned* k_norm, float eps, const int* slots, Element* cache) {
  signal_next_kernel();
  wait_for_earlier_kernels();
  const int row = blockIdx.x, lane = threadIdx.x % 32, first_head = threadIdx.x / 32 * WARP_HEADS;
  auto words_of = [&](int head) { return (unsigned*)(x + row * row_stride + head * HEAD_DIM); };
  const int slot = KV_HEADS ? slots[row] : 0;

  unsigned loaded[WARP_HEADS][LANE_WORDS][2] = {};
  float4 turns[LANE_WORDS];
#pragma unroll
  for (int i = 0; i < LANE_WORDS; i++)
    if (const int w = 32 * i + lane; w < HALF / 2) {
      turns[i] = table[(Offset)row * (HALF / 2) + w];
#pragma unroll
      for (int h = 0; h < WARP_HEADS; h++)
        if (first_head + h < HEADS + 2 * KV_HEADS)
          loaded[h][i][0] = words_of(first_head + h)[w], loaded[h][i][1] = words_of(first_head + h)[HALF / 2 + w];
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
      if (head < HEADS + KV_HEADS) {
        Eight v = Eight::of({first, second, 0, 0});
        const unsigned* norm = head < HEADS ? q_norm : k_norm;
        if (QK_NORM) v = v.normalized(factor, {norm[w], norm[HALF / 2 + w], 0, 0});
        const float4 t = turns[i];  // cos and sin of two pairs
        words_of(head)[w] = first = make_pair(v.at[0] * t.x - v.at[2] * t.y, v.at[1] * t.z - v.at[3] * t.w);
        words_of(head)[HALF / 2 + w] = second = make_pair(v.at[2] * t.x + v.at[0] * t.y, v.at[3] * t.z + v.at[1] * t.w);
      }
      if (head >= HEADS) {
        unsigned* to = (unsigned*)(cache + cache_offset(slot / PAGE_SIZE, 0, head - HEADS, slot % PAGE_SIZE, KV_HEADS, HEAD_DIM));
        to[w] = first, to[HALF / 2 + w] = second;
      }
    }
  }
}
