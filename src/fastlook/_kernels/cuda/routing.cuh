// Which experts a row uses, and with what weights.
// Needs EXPERTS, TOP (below 32), RENORMALIZE, SHARED and LOGITS (of a row; the shared gate's follows the experts').
#pragma once
#include <common.cuh>

// A shared expert is one more slot of each row, or, if it is stored unlike the others, a result made apart.
enum { NO_SHARED, SHARED_AS_SLOT, SHARED_APART };
constexpr int SLOTS = TOP + (SHARED == SHARED_AS_SLOT), LANE_EXPERTS = ceil_div(EXPERTS, 32);

// A key is a logit that sorts as an integer, with the expert in place of its last bits. So no two are equal,
// and even NaNs choose experts that exist.
constexpr unsigned INDEX_BITS = [] {
  unsigned mask = 1;
  while (mask < EXPERTS - 1) mask = 2 * mask + 1;
  return mask;
}();
INLINE unsigned key_of(float logit, unsigned expert) {
  const unsigned bits = __float_as_uint(logit);
  return ((bits >> 31 ? ~bits : bits | 1u << 31) | INDEX_BITS) - expert;
}
INLINE float logit_of(unsigned key) { return __uint_as_float((key >> 31 ? key ^ 1u << 31 : ~key) & ~INDEX_BITS); }

INLINE unsigned largest_in_warp(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL_LANES, value);
#else
  return across_lanes(value, Max());
#endif
}

struct Choice {
  int expert;
  float weight;
};

// Some of one expert's pairs, which start at `first` in sorted order.
struct alignas(16) Job {
  unsigned expert, first, rows, written;  // expert_boxes.cu counts the warps that have written its gates
};
struct Queue {
  unsigned jobs, drawn;
};

// The whole warp calls it, and lane i gets slot i. Without WEIGHED, only the first `slots` are found.
// `scales` are the experts' own, or null. WEIGHED reads past L1, so it may come before the kernel's wait.
template <bool WEIGHED>
INLINE Choice choose(const float* logits, const float* scales, int slots = TOP) {
  const int lane = threadIdx.x % 32;
  unsigned keys[LANE_EXPERTS], last = 0, own = 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) {
    const int expert = 32 * i + lane;
    const float* logit = logits + min(expert, EXPERTS - 1);
    const unsigned key = key_of(WEIGHED ? __ldcg(logit) : *logit, expert);
    keys[i] = expert < EXPERTS ? key : 0;
  }
  const float gate = WEIGHED && SHARED ? __ldcg(logits + EXPERTS) : 0;
#pragma unroll 1
  for (int slot = 0; slot < slots; slot++) {
    unsigned best = 0;  // the subtraction wraps, which puts the keys below `last` above those already taken
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) best = max(best, keys[i] - last);
    last += largest_in_warp(best);
    if (lane == slot) own = last;
  }
  Choice choice = {lane < TOP ? (int)(~own & INDEX_BITS) : EXPERTS, 0};
  if (WEIGHED) {
    const float largest = logit_of(__shfl_sync(ALL_LANES, own, 0));
    const float share = lane < TOP ? __expf(logit_of(own) - largest) : 0;
    float sum = RENORMALIZE ? share : 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++)
      if (!RENORMALIZE && 32 * i + lane < EXPERTS) sum += __expf(logit_of(keys[i]) - largest);
    sum = across_lanes(sum, Sum());
    choice.weight = lane < TOP ? __fdividef(share, sum) : sigmoid(gate);
    if (scales && lane < TOP) choice.weight *= scales[choice.expert];
  }
  return choice;
}
