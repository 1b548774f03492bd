// Stands in for the real boxes.cuh. Blocks run one after another, so each also does its partner's part.
#pragma once
#include <device.cuh>

#define __cluster_dims__(...)

struct TensorMap { const unsigned short* start; long rows, columns, unused[13]; };
struct Barrier { unsigned needed, arrivals; };

inline void set_up(Barrier& barrier, int arrivals) { barrier = {(unsigned)arrivals, 0}; }
inline void sync_cluster() { __syncthreads(); }
inline void await_opening(Barrier& barrier, unsigned times) {
  for (int polls = 0; barrier.arrivals < times * barrier.needed; polls++) polls < 64 ? __syncthreads() : abort();  // lets the others run
  if (barrier.arrivals / barrier.needed > times) abort();  // the hardware keeps one bit of the count
}
inline void arrive_in_block(Barrier& barrier, unsigned) { barrier.arrivals++; }
inline void arrive_and_expect(Barrier& barrier, unsigned) { barrier.arrivals++; }
inline void arrive_after_copies(Barrier& barrier) { commit_copies(), await_copies<0>(), barrier.arrivals++; }
inline void await_count(const unsigned* count, unsigned wanted) {
  for (int polls = 0; *count < wanted; polls++) polls < 64 ? __syncthreads() : abort();
}

inline void copy_box(void* to, const TensorMap& map, int row, int column, Barrier&) {
  for (int r = 0; r < 128; r++)
    for (int c = 0; c < 64; c++)
      ((unsigned short*)to)[64 * r + (c ^ r % 8 * 8)] = row + r < map.rows && column + c < map.columns ? map.start[(row + r) * map.columns + column + c] : 0;
}
#define copy_box_once copy_box
template <class Box> void share_boxes(Box (&to)[2], const TensorMap& map, int row, int gap, int column, Barrier& barrier) {
  copy_box(&to[0], map, row, column, barrier), copy_box(&to[1], map, row + gap, column, barrier);
}
