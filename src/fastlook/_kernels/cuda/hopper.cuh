// The PTX of Hopper's warpgroup products (sm_90a). The tests replace this file as they do device.cuh.
// Four warps multiply 64 rows; each holds 16 of them, laid out as in `mma`, 8 columns after 8 columns.
#pragma once
#include <device.cuh>

// Operands in shared memory have 128-byte rows, in blocks of 8 that start on a multiple of 1024 bytes.
// Within a row, the 16-byte piece p lies at place p ^ (row % 8).
INLINE unsigned long long describe(unsigned start) {
  return start >> 4 | 1 << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

// Lets the tensor cores see what this thread has copied, once a barrier has followed.
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Matmuls run in the background between these two. Both pin the sums, so that no other use moves inside.
template <int BLOCKS, int COUNT>
INLINE void pin(float (&sums)[BLOCKS][COUNT]) {
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT; i++) asm volatile("" : "+f"(sums[i / COUNT][i % COUNT])::"memory");
}
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void finish_products() { asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#if BF16
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "
#else
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#endif
#define SUMS_8(i) "+f"(s[i][0]), "+f"(s[i][1]), "+f"(s[i][2]), "+f"(s[i][3]), "+f"(s[i + 1][0]), "+f"(s[i + 1][1]), "+f"(s[i + 1][2]), "+f"(s[i + 1][3])
#define SUMS_32 SUMS_8(0), SUMS_8(2), SUMS_8(4), SUMS_8(6)
#define LIST_32 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}"

// s[64 x 64] (+)= a[64 x 16] * b[64 x 16] transposed, both in shared memory.
template <bool ADD>
INLINE void product_of_rows(float (*s)[4], unsigned a, unsigned b) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;" WGMMA(64) LIST_32 ", %32, %33, p, 1, 1, 0, 0; }"
               : SUMS_32 : "l"(describe(a)), "l"(describe(b)), "n"((int)ADD));
}

// s[64 x COLUMNS] += a[64 x 16] in registers * b[16 x COLUMNS] in shared memory. COLUMNS is 64 or 16.
template <int COLUMNS>
INLINE void product_from_registers(float (*s)[4], uint4 a, unsigned b) {
  if constexpr (COLUMNS == 64)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, 1, 0;" WGMMA(64) LIST_32 ", {%32,%33,%34,%35}, %36, p, 1, 1, 1; }"
                 : SUMS_32 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(describe(b)));
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, 1, 0;" WGMMA(16) "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, p, 1, 1, 1; }"
                 : SUMS_8(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(describe(b)));
}
