// A tile of 128 rows of x by two boxes of weights. A warp fills a ring, and two warpgroups multiply 64 rows each.
#pragma once
#include <boxes.cuh>
#include <common.cuh>
#include <hopper.cuh>

constexpr int WARPS = 8, STAGES = 4;

typedef uint4 Box[128][8];
struct Stage {
  Box x, weights[2];
};
struct Shared {
  Stage ring[STAGES];
  uint4 results[WARPS][16][16];
  Barrier filled[STAGES], emptied[STAGES];
  uint4 tasks[STAGES];  // for blocks that learn their tiles as they go
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES, "linear.py must mirror Shared");

INLINE void start_step(float (&sums)[32][4], unsigned stage, unsigned warp) {
  begin_products();
#pragma unroll
  for (int i = 0; i < 4; i++) product_of_rows<true, 256>(sums, stage + warp / 4 * 64 * 128, stage, 32 * i, sizeof(Box) + 32 * i);
}

// Turns a warp's 16 rows of one box into whole octets. `two(eight, first)` makes a pair from `sums[eight][first]`
// and the sum after it. `store(i, octet)` gets octet lane % 16 of row 2 * i + lane / 16.
template <class Two, class Store>
INLINE void write_rows(uint4 (&results)[16][16], Two two, Store store) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 32; i++) ((unsigned*)&results[lane / 4 + i % 2 * 8][i / 2 ^ lane / 4])[lane % 4] = two(i / 2, i % 2 * 2);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int row = 2 * i + lane / 16;
    store(i, results[row][lane % 16 ^ row % 8]);
  }
  __syncwarp();
}

// The first box has the gates, and the second what they multiply.
INLINE unsigned gated_pair(const float (&sums)[32][4], int eight, int first) {
  const float *gate = &sums[eight][first], *up = &sums[16 + eight][first];
  return make_pair(activated<ACTIVATION>(gate[0]) * up[0], activated<ACTIVATION>(gate[1]) * up[1]);
}
