// Finishes a tile whose sums one warp holds for all ROWS rows, as a warpgroup product leaves them.
#pragma once
#include <mailboxes.cuh>
#include <stage.cuh>

constexpr int EIGHTS = ROWS / 8;

struct Ending {
  const unsigned* scales;
  const Element* bias;
  void* out;
  float4* mailboxes;
  const float2* table;
  const int* slots;
  Element* cache;
};

INLINE void finish_tile(unsigned tile, const float (&sums)[EIGHTS][4], float gain, int rows, const Ending& to) {
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  // A lane has two rows of each eight. All that a few of them need is loaded before any is stored.
  auto finish = [&]<int COUNT>(Output (&outputs)[COUNT], int first_eight, auto sums_of) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      outputs[i] = output_at(tile, ((first_eight + i / 2) * 8 + lane % 4 * 2 + i % 2) * 8 + lane / 4, rows);
      if (outputs[i].live) outputs[i].load((const float*)to.scales, to.bias, (const Element*)to.out, to.table, to.slots);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const float4 sum = sums_of(first_eight + i / 2);
      if (outputs[i].live) outputs[i].store({sum.x / gain, sum.z / gain}, to.out, to.cache);
      if (outputs[i + 1].live) outputs[i + 1].store({sum.y / gain, sum.w / gain}, to.out, to.cache);
    }
  };
  auto own = [&](int eight) { return float4{sums[eight][0], sums[eight][1], sums[eight][2], sums[eight][3]}; };
  if (SPLITS == 1) {
    Output outputs[4];
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight += 2) finish(outputs, eight, own);
  } else if (tile < TILES) {  // there is one round, and the team's blocks take a tile's eights in turn
    float4* boxes = to.mailboxes + tile * (EIGHTS * SPLITS * 32) + lane;
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++)
      if (8 * eight < rows) post(boxes + (eight * SPLITS + blockIdx.x % SPLITS) * 32, own(eight));
#pragma unroll 1
    for (int eight = (blockIdx.x + warp) % SPLITS; 8 * eight < rows; eight += SPLITS) {
      Output outputs[2];
      finish(outputs, eight, [&](int) { return gather<SPLITS, 32>(boxes + eight * SPLITS * 32); });
    }
  }
}
