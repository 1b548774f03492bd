// The PTX of Hopper's warpgroup products (sm_90a). The tests replace this file as they do device.cuh.
// Four warps multiply 64 rows; each holds 16 of them, laid out as in `mma`, 8 columns after 8 columns.
#pragma once
#include <device.cuh>

// Operands in shared memory have 128-byte rows, in blocks of 8 that start on a multiple of 1024 bytes.
// Within a row, the 16-byte piece p lies at place p ^ (row % 8).
INLINE unsigned long long describe(unsigned start, unsigned offset = 0) {
  return (start >> 4 | 1 << 16) + (offset >> 4) | (1024ull >> 4) << 32 | 1ull << 62;
}

// Lets the tensor cores see what this thread has copied, once a barrier has followed.
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Matmuls run in the background between these two. Both pin the sums, so that no other use moves inside.
template <int BLOCKS, int COUNT>
INLINE void pin(float (&sums)[BLOCKS][COUNT]) {
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT; i++) asm volatile("" : "+f"(sums[i / COUNT][i % COUNT])::"memory");
}
template <int COUNT>
INLINE void pin(uint4 (&operands)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(operands[i].x), "+r"(operands[i].y), "+r"(operands[i].z), "+r"(operands[i].w)::"memory");
}
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int BATCHES_LEFT_RUNNING = 0>
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(BATCHES_LEFT_RUNNING) : "memory"); }
template <int BATCHES_LEFT_RUNNING = 0>
INLINE void finish_products() { commit_products(), await_products<BATCHES_LEFT_RUNNING>(); }

#if BF16
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "
#else
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#endif
#define SUMS_8(i) "+f"(s[i][0]), "+f"(s[i][1]), "+f"(s[i][2]), "+f"(s[i][3]), "+f"(s[i + 1][0]), "+f"(s[i + 1][1]), "+f"(s[i + 1][2]), "+f"(s[i + 1][3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 2), SUMS_8(i + 4), SUMS_8(i + 6)
#define LIST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define LIST_16 LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LIST_32 LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST_64 LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// s[64 x 64] (+)= a[64 x 16] * b[64 x 16] transposed, both in shared memory.
template <bool ADD>
INLINE void product_of_rows(float (*s)[4], unsigned a, unsigned b) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;" WGMMA(64) "{" LIST_32 "}, %32, %33, p, 1, 1, 0, 0; }"
               : SUMS_32(0) : "l"(describe(a)), "l"(describe(b)), "n"((int)ADD));
}

// s[64 x COLUMNS] += a[64 x 16] in registers * b[16 x COLUMNS], which starts `offset` bytes after `start` in shared
// memory. Its rows lie there as rows, or else as columns. COLUMNS is 16, 32, 64 or 128.
template <int COLUMNS, bool AS_ROWS = true>
INLINE void product_from_registers(float (*s)[4], uint4 a, unsigned start, unsigned offset = 0) {
#define PRODUCT(columns, list, inputs, ...)                                                      \
  if constexpr (COLUMNS == columns)                                                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, 1, 0;" WGMMA(columns) "{" list "}, " inputs "; }" \
               : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(describe(start, offset)), "n"((int)AS_ROWS))
  PRODUCT(16, LIST_8, "{%8,%9,%10,%11}, %12, p, 1, 1, %13", SUMS_8(0));
  PRODUCT(32, LIST_16, "{%16,%17,%18,%19}, %20, p, 1, 1, %21", SUMS_8(0), SUMS_8(2));
  PRODUCT(64, LIST_32, "{%32,%33,%34,%35}, %36, p, 1, 1, %37", SUMS_32(0));
  PRODUCT(128, LIST_64, "{%64,%65,%66,%67}, %68, p, 1, 1, %69", SUMS_32(0), SUMS_32(8));
}
