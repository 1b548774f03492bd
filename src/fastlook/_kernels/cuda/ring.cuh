// Streams a matrix through shared memory. Each warp fills a ring of its own, so no barrier is needed.
#pragma once
#include <stage.cuh>

struct Reader {
  Stage (&ring)[STAGES];
  Matrix matrix;
  unsigned warp, slot = 0, fetched = 0;

  // Called while the kernel before is still running.
  INLINE void fill() {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) {
      await_copies<0>();  // asking for the whole ring at once would hold up the loads of the kernel before
      fetch(ring[stage]);
    }
  }

  INLINE Fragment take() const {
    await_copies<STAGES - 1>();
    __syncwarp();
    return Fragment(ring[slot]);
  }

  // Must follow each `take`.
  INLINE void refill() {
    __syncwarp();
    fetch(ring[slot]);
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }

  INLINE void fetch(Stage& stage) {
    const unsigned lane = threadIdx.x % 32;
    if (const Place place = Place::of(warp, fetched++); place.exists()) {
#if HAS_SLABS
#pragma unroll
      for (int half = 0; half < 2; half++) {
        uint4* to = (uint4*)&stage.halves[half] + lane;
        const uint4* from = (const uint4*)matrix.slab(place) + lane + half * (PARTNER / 8 * STEPS * (SLAB_BYTES / 16));
        copy_async(to, from, true), copy_async(to + 32, from + 32, true);
        const uint4* scales = GROUP ? from + 64 : (const uint4*)(matrix.row_scales + place.first_feature() + half * PARTNER) + lane;
        if (lane < 2 * STEP_GROUPS) copy_async(to + 64, scales, true);
      }
#else
      const unsigned row = lane / 8, feature = place.first_feature() + row, byte = (first_step() + place.step) * 128 + lane % 8 * 16;
      const Byte* from = matrix.weights + (Offset)feature * ROW_BYTES + byte;
#pragma unroll
      for (int i = 0; i < 4; i++) {  // past the matrix's end, weights read as zero
        const int down = i % 2 * 4 + i / 2 * PARTNER;
        const bool valid = (ROW_BYTES % 128 == 0 || byte < ROW_BYTES) && (N % 16 == 0 || feature + down < N);
        copy_async(&stage.halves[i / 2].pieces[i % 2 * 4 + row][swizzled(row, lane % 8)], valid ? from + (Offset)down * ROW_BYTES : matrix.weights, valid);
      }
#endif
    }
    commit_copies();
  }
};
