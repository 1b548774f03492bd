// Attention in which GROUPS warpgroups of 64 queries take turns at the tensor cores, so that one's softmax runs
// under another's products. In turn t each scores tile t of the keys, and weighs tile t - 1 of the values.
//
// The turns are the only barriers: a thread awaits its copies for the next turn before it takes this one.
#pragma once
#include <common.cuh>
#include <hopper.cuh>

constexpr int THREADS = 128 * GROUPS, KEYS = 128, SLICES = ceil_div(HEAD_DIM, 16);
constexpr bool SUMS_WEIGHTS = HEAD_DIM % 16;  // values are padded with ones, so the tensor cores add up the weights

// A lane holds two rows, lane / 4 and 8 further, and in each 8 columns the two from 2 * (lane % 4).
struct Turns {
  float scores[KEYS / 8][4] = {}, sums[2 * SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, weight[2] = {0, 0};
  uint4 weights[KEYS / 16] = {};

  // `fetch`, `score` and `weigh` take a turn. Fetching runs two ahead, when the last group may be one behind.
  // `seen(tile)` counts the keys of it that the warp's first row sees, and each later row sees `slope` more.
  template <class Fetch, class Score, class Weigh, class Seen>
  INLINE void run(int group, int tiles, float scale_log2, Fetch fetch, Score score, Weigh weigh, Seen seen, int slope) {
    auto take_turn = [&] {
      await_copies<0>();
      publish_copies();
      await_turn(group);
      pin(scores), pin(sums), pin(weights);
      begin_products();
    };
    auto end_turn = [&] { pass_turn(group + 1 == GROUPS ? 0 : group + 1); };
    fetch(0), commit_copies(), fetch(1), commit_copies();
    await_copies<1>();
    publish_copies();
    __syncthreads();
    if (group == GROUPS - 1) pass_turn(0);
    take_turn(), score(0), commit_products(), end_turn();
    fetch(2), commit_copies();
    await_products<0>();
    soften(seen(0), slope, scale_log2);
#pragma unroll 1
    for (int turn = 1; turn < tiles; turn++) {
      take_turn(), score(turn), commit_products(), weigh(turn), commit_products(), end_turn();
      fetch(turn + 2), commit_copies();
      await_products<1>();
      soften(seen(turn), slope, scale_log2);
    }
    take_turn(), weigh(tiles), commit_products();
    if (group + 1 < GROUPS) end_turn();
    await_products<0>();
    pin(sums);
  }

  // Starts while the tensor cores still hold the sums and the weights.
  INLINE void soften(int seen, int slope, float scale_log2) {
    pin(scores);
    if (seen < KEYS) {
      seen += threadIdx.x % 32 / 4 * slope - threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++)
        if (i / 4 * 8 + i % 2 - i % 4 / 2 * 8 * slope >= seen) scores[i / 4][i % 4] = __uint_as_float(0xff800000);
    }
    float fade[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float even = scores[0][2 * r], odd = scores[0][2 * r + 1];
#pragma unroll
      for (int i = 1; i < KEYS / 8; i++) even = fmaxf(even, scores[i][2 * r]), odd = fmaxf(odd, scores[i][2 * r + 1]);
      const float new_top = fmaxf(top[r], across_lanes<1, 4>(fmaxf(even, odd), Max()) * scale_log2);
      fade[r] = fast_exp2(top[r] - new_top), top[r] = new_top, weight[r] *= fade[r];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
      float& score = scores[i / 4][i % 4];
      score = fast_exp2(score * scale_log2 - top[i % 4 / 2]);
      if (!SUMS_WEIGHTS) weight[i % 4 / 2] += score;
    }
    pin(scores);
    await_products<0>();
    pin(sums), pin(weights);
#pragma unroll
    for (int i = 0; i < 8 * SLICES; i++) sums[i / 4][i % 4] *= fade[i % 4 / 2];
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      const float *near = scores[2 * i], *far = scores[2 * i + 1];
      weights[i] = {make_pair(near[0], near[1]), make_pair(near[2], near[3]), make_pair(far[0], far[1]), make_pair(far[2], far[3])};
    }
  }

  // `out` is this head's in the block's first row, and `rows` count from there.
  INLINE void store(Element* out, int rows) const {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
      const float inverse = __fdividef(1, SUMS_WEIGHTS ? sums[2 * SLICES - 1][2 * r] : across_lanes<1, 4>(weight[r], Sum()));
      unsigned* to = (unsigned*)(out + row * (HEADS * HEAD_DIM)) + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; i++)
        if (row < rows) to[4 * i] = make_pair(sums[i][2 * r] * inverse, sums[i][2 * r + 1] * inverse);
    }
  }
};
