// The PTX of Hopper's warpgroup products (sm_90a). The tests replace this file as they do device.cuh.
// Four warps multiply 64 rows; each holds 16 of them, laid out as in `mma`, 8 columns after 8 columns.
#pragma once
#include <device.cuh>

// Operands in shared memory have 128-byte rows, in blocks of 8 that start on a multiple of 1024 bytes.
// Within a row, the 16-byte piece p lies at place p ^ (row % 8). A longer row goes on `gap` bytes later.
INLINE unsigned long long describe(unsigned start, unsigned offset = 0, unsigned gap = 16) {
  return (start >> 4 | gap >> 4 << 16) + (offset >> 4) | (1024ull >> 4) << 32 | 1ull << 62;
}

// Warpgroups take turns at the tensor cores. One waits for its own until another passes it on.
INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
INLINE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// NVRTC 13.0 makes an illegal instruction of `copy_once` if part of its address is the same in every lane.
INLINE unsigned hidden_address(const void* pointer) { return __shfl_sync(0xffffffff, shared_address(pointer), threadIdx.x % 32); }

// `copy_async` for weights, which L2 drops first. `to` is a `hidden_address`, changed only by constants.
INLINE void copy_once(unsigned to, const void* from, bool valid) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
               ::"r"(to), "l"(from), "r"((int)valid), "l"(policy));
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
#define LIST_40 LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define LIST_64 LIST_40 ",%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LIST_128 LIST_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
                         ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// s[64 x COLUMNS] (+)= a[64 x 16] * b[COLUMNS x 16] transposed, both in shared memory. COLUMNS is 16, 32 and so on to 256.
template <bool ADD, int COLUMNS = 64>
INLINE void product_of_rows(float (*s)[4], unsigned a, unsigned b, unsigned a_offset = 0, unsigned b_offset = 0) {
#define PRODUCT(columns, list, inputs, adds, ...)                                                                             \
  if constexpr (COLUMNS == columns)                                                                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds ", 0;" WGMMA(columns) "{" list "}, " inputs ", p, 1, 1, 0, 0; }" \
               : __VA_ARGS__ : "l"(describe(a, a_offset)), "l"(describe(b, b_offset)), "n"((int)ADD))
  PRODUCT(16, LIST_8, "%8, %9", "%10", SUMS_8(0));
  PRODUCT(32, LIST_16, "%16, %17", "%18", SUMS_8(0), SUMS_8(2));
  PRODUCT(64, LIST_32, "%32, %33", "%34", SUMS_32(0));
  PRODUCT(128, LIST_64, "%64, %65", "%66", SUMS_32(0), SUMS_32(8));
  PRODUCT(256, LIST_128, "%128, %129", "%130", SUMS_32(0), SUMS_32(8), SUMS_32(16), SUMS_32(24));
#undef PRODUCT
}

// s[64 x COLUMNS] += a[64 x 16] in registers * b[16 x COLUMNS], which starts `offset` bytes after `start` in shared
// memory. Its rows lie there as rows, or else as columns. COLUMNS is 16, 32, 64, 80 or 128.
template <int COLUMNS, bool AS_ROWS = true>
INLINE void product_from_registers(float (*s)[4], uint4 a, unsigned start, unsigned offset = 0, unsigned gap = 16) {
#define PRODUCT(columns, list, inputs, ...)                                                      \
  if constexpr (COLUMNS == columns)                                                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, 1, 0;" WGMMA(columns) "{" list "}, " inputs "; }" \
               : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(describe(start, offset, gap)), "n"((int)AS_ROWS))
  PRODUCT(16, LIST_8, "{%8,%9,%10,%11}, %12, p, 1, 1, %13", SUMS_8(0));
  PRODUCT(32, LIST_16, "{%16,%17,%18,%19}, %20, p, 1, 1, %21", SUMS_8(0), SUMS_8(2));
  PRODUCT(64, LIST_32, "{%32,%33,%34,%35}, %36, p, 1, 1, %37", SUMS_32(0));
  PRODUCT(80, LIST_40, "{%40,%41,%42,%43}, %44, p, 1, 1, %45", SUMS_32(0), SUMS_8(8));
  PRODUCT(128, LIST_64, "{%64,%65,%66,%67}, %68, p, 1, 1, %69", SUMS_32(0), SUMS_32(8));
}
