// Everything that needs PTX. The tests replace this one file to run the kernels on a CPU.
#pragma once

#define INLINE __device__ __forceinline__
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) unsigned char name[]

// Programmatic dependent launch: a kernel signals, loads what no kernel of this step writes, then waits.
// Every kernel must wait before it writes anything, so that the order of the whole chain holds.
INLINE void signal_next_kernel() {
#if PDL
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_earlier_kernels() {
#if PDL
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A load that stays before the wait. The compiler moves a read-only (.nc) load behind it.
INLINE uint4 load_early(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

// Brings a multiple of 16 bytes into L2, on cards where one instruction can. The whole warp must call it.
INLINE void prefetch(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p cp.async.bulk.prefetch.L2.global [%0], %1; }" ::"l"(from), "r"(bytes));
#endif
}

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies 16 bytes to shared memory, or writes zeros there if not `valid`.
INLINE void copy_async(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = shared_address(to);
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(address), "l"(from), "r"((int)valid));
#else
  *(uint4*)to = valid ? __ldcg((const uint4*)from) : uint4{};
#endif
}

// `copy_async` within a long run of bytes, which L2 then fetches 256 at a time.
INLINE void copy_from_run(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = shared_address(to);
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(address), "l"(from), "r"((int)valid));
#else
  copy_async(to, from, valid);
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int LEFT_IN_FLIGHT>
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT_IN_FLIGHT) : "memory");
#endif
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A "pair" is two 16-bit floats of the model's dtype in one word.
INLINE float2 half_pair_to_floats(unsigned pair) {
  float2 out;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(out.x), "=f"(out.y) : "r"(pair));
  return out;
}

INLINE unsigned make_pair(float low, float high) {
  unsigned pair;
#if BF16
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

INLINE unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  unsigned out;
#if BF16
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
#else
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
#endif
  return out;
}

#if __CUDA_ARCH__ >= 890
INLINE unsigned make_fp8_pair(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

// Each digit of `selector` picks a byte of {b, a}; with its top bit set, that byte's sign.
INLINE unsigned pick_bytes(unsigned a, unsigned b, unsigned selector) {
  unsigned out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(selector));
  return out;
}

// (bits & mask) ^ flip in one instruction; the compiler would take two.
INLINE unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flip) {
  unsigned out;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(out) : "r"(bits), "r"(mask), "r"(flip));
  return out;
}

// sum[16 x 8] += a[16 x 16] * b[16 x 8], spread over a warp as mma.m16n8k16 lays them out.
INLINE void mma(float (&sum)[4], uint4 a, unsigned b0, unsigned b1) {
#define MMA_SUM "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
#if BF16
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : MMA_SUM : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#elif __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : MMA_SUM : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : MMA_SUM : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

#if __CUDA_ARCH__ >= 800
// The same for 32 columns of unsigned bytes in `a` and signed bytes in `b`.
INLINE void mma_bytes(int (&sum)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
#endif

// Four 8 x 8 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED>
INLINE uint4 load_matrices(const void* row) {
  const unsigned address = shared_address(row);
  uint4 m;
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  return m;
}

INLINE unsigned transpose_matrix(unsigned matrix) {
  unsigned out;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(matrix));
  return out;
}

// Sixteen bytes from one block to another that is running, all at once or not yet.
INLINE void send(float4* to, float4 v) {
  asm volatile("{ .reg .b64 l, h; .reg .b128 v; mov.b64 l, {%1,%2}; mov.b64 h, {%3,%4}; mov.b128 v, {l, h}; st.relaxed.gpu.global.b128 [%0], v; }"
               ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
}

// Gives back `v` if not `wanted`.
INLINE float4 receive(const float4* from, bool wanted, float4 v) {
  asm volatile("{ .reg .pred p; .reg .b64 l, h; .reg .b128 v; setp.ne.b32 p, %5, 0; mov.b64 l, {%0,%1}; mov.b64 h, {%2,%3}; mov.b128 v, {l, h};"
               "@p ld.relaxed.gpu.global.b128 v, [%4]; mov.b128 {l, h}, v; mov.b64 {%0,%1}, l; mov.b64 {%2,%3}, h; }"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "l"(from), "r"((int)wanted) : "memory");
  return v;
}
