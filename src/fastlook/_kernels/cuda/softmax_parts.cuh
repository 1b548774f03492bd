// Joins the results of attention over separate runs of keys, within a block and between blocks.
#pragma once
#include <common.cuh>

// Two features of one query, summed over some of the keys. `top` and `weight` are never both zero.
struct alignas(16) Part {
  float2 values;
  float top, weight;

  INLINE unsigned average() const {
    const float inverse = __fdividef(1, weight);
    return make_pair(values.x * inverse, values.y * inverse);
  }
};

template <int COUNT>
INLINE Part merge(const Part (&parts)[COUNT]) {
  Part whole = {{0, 0}, LOWEST, 0};
#pragma unroll
  for (int i = 0; i < COUNT; i++) whole.top = fmaxf(whole.top, parts[i].top);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const float factor = fast_exp2(parts[i].top - whole.top);
    whole.values.x += factor * parts[i].values.x, whole.values.y += factor * parts[i].values.y;
    whole.weight += factor * parts[i].weight;
  }
  return whole;
}

// Each of `blocks` consecutive blocks, 16 at most, posts a part for every item, then merges its share of them.
//
// A part is its own signal: its reader polls the mailbox, and empties it for the next launch. That takes one
// trip to memory where a counter takes three. Blocks start in order, so those that one waits for will run.
template <int MOST_ITEMS>
struct Exchange {
  float4* mailboxes;  // [blocks][MOST_ITEMS]
  unsigned block, blocks;

  INLINE void post(unsigned item, Part part) const {
    send(mailboxes + block * MOST_ITEMS + item, {part.values.x, part.values.y, part.top, part.weight});
  }

  // A warp takes eight items at a time, and each of an item's four lanes takes four blocks' parts.
  template <class Finish>
  INLINE void merge_own_share(unsigned items, unsigned warp, unsigned warps, Finish finish) const {
    const unsigned quad_lane = threadIdx.x % 4;
#pragma unroll 1
    for (unsigned first = (warp * blocks + block) * 8; first < items; first += warps * blocks * 8) {
      const unsigned item = first + threadIdx.x % 32 / 4;
      float4* own = mailboxes + quad_lane * MOST_ITEMS + item;
      Part parts[4];
      bool is_missing;
      int tries = 0;
#pragma unroll 1
      do {
        if (++tries == MOST_POLLS) __trap();
        is_missing = false;
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float4 got = receive(own + 4 * i * MOST_ITEMS, 4 * i + quad_lane < blocks, {0, 0, 2 * LOWEST, 0});
          parts[i] = {{got.x, got.y}, got.z, got.w};
        }
#pragma unroll
        for (int i = 0; i < 4; i++) is_missing |= !(__float_as_uint(parts[i].top) | __float_as_uint(parts[i].weight));
      } while (__any_sync(ALL_LANES, is_missing));

      Part whole = merge(parts);
      const float factor = fast_exp2(whole.top - across_lanes<1, 4>(whole.top, Max()));
      auto total = [&](float value) { return across_lanes<1, 4>(factor * value, Sum()); };
      whole.values = {total(whole.values.x), total(whole.values.y)}, whole.weight = total(whole.weight);
      if (quad_lane == 0) finish(item, whole);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (4 * i + quad_lane < blocks) own[4 * i * MOST_ITEMS] = {};
    }
  }
};
