// The PTX of Hopper's tensor copies and their barriers. The tests replace this file as they do device.cuh.
#pragma once
#include <device.cuh>

// A matrix, as `Launcher.tensor_map` describes it. A box is 128 rows of 64 columns, laid out as hopper.cuh says.
struct alignas(64) TensorMap {
  unsigned char opaque[128];
};
typedef unsigned long long Barrier;

INLINE void set_up(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Waits until the barrier has opened `times` times, when it is at most one short of that.
INLINE void await_opening(Barrier& barrier, unsigned times) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(shared_address(&barrier)), "r"(~times & 1) : "memory");
}

INLINE void arrive_in_block(Barrier& barrier, unsigned block) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
               ::"r"(shared_address(&barrier)), "r"(block) : "memory");
}

// The barrier also waits for so many bytes of boxes.
INLINE void arrive_and_expect(Barrier& barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// One of the barrier's arrivals, once this thread's `copy_async`s have landed.
INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Waits until other blocks have counted so far, and then sees what they wrote before.
INLINE void await_count(const unsigned* count, unsigned wanted) {
  asm volatile("{ .reg .pred p; .reg .b32 n; AGAIN: ld.acquire.gpu.global.b32 n, [%0]; setp.lt.u32 p, n, %1; @p bra AGAIN; }"
               ::"l"(count), "r"(wanted) : "memory");
}

#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

// What lies outside the matrix reads as zero.
INLINE void copy_box(void* to, const TensorMap& map, int row, int column, Barrier& barrier) {
  asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)) : "memory");
}

// The same for weights, which L2 drops first.
INLINE void copy_box_once(void* to, const TensorMap& map, int row, int column, Barrier& barrier) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;" COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], policy; }"
               ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)) : "memory");
}

// Two boxes, `gap` rows apart, that both blocks want. Each block reads one for both.
template <class Box>
INLINE void share_boxes(Box (&to)[2], const TensorMap& map, int row, int gap, int column, Barrier& barrier) {
  const int own = blockIdx.x % 2;
  asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(shared_address(&to[own])), "l"(&map), "r"(column), "r"(row + own * gap), "r"(shared_address(&barrier)), "h"((unsigned short)3) : "memory");
}
