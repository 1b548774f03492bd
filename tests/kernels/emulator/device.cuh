// Stands in for the real device.cuh, so that the kernels' own source runs on a CPU.
// Each thread of a block is a coroutine. Copies land only when awaited, and shared memory starts as NaNs,
// so a missing wait gives wrong numbers here too. Timing and races between blocks need a real GPU.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define INLINE inline
#define DYNAMIC_SHARED(name) unsigned char* name = emulator::shared

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
struct Copy { uint4* to; const uint4* from; int group; };
struct Thread {
  ucontext_t context;  // starts it; later switches jump, which needs no system call
  jmp_buf paused;
  bool has_begun;
  State state;
  Copy copies[256];
  int issued, landed, groups, exchanges;
  alignas(16) char stack[32768];
};
alignas(128) static unsigned char shared[256 * 1024];
alignas(16) static unsigned char mailboxes[2][1024][32];
static Thread threads[1024];
static jmp_buf scheduler;
static void (*body)();
// Blocks run one after another. So those that exchange values run twice: first to send, then to receive.
static bool needs_second_pass, is_second_pass;

static Thread& me() { return threads[threadIdx.x]; }
[[gnu::noinline]] static void pause(State state) {
  me().state = state;
  if (!_setjmp(me().paused)) _longjmp(scheduler, 1);
}
[[gnu::noinline]] static void resume() {
  if (_setjmp(scheduler)) return;
  if (me().has_begun) _longjmp(me().paused, 1);
  me().has_begun = true, setcontext(&me().context);
}

// Posts a value, and returns a reader of what each lane of the warp posted.
template <class T> auto exchange(T value) {
  auto* boxes = mailboxes[me().exchanges++ % 2] + threadIdx.x / 32 * 32;
  memcpy(boxes[threadIdx.x % 32], &value, sizeof value);
  pause(AT_WARP_BARRIER);
  return [boxes](int lane) { return *(T*)boxes[lane]; };
}

static void run_block() {
  memset(shared, 0xff, sizeof shared);
  for (unsigned t = 0; t < blockDim.x; t++) {
    Thread& thread = threads[t];
    thread.state = READY, thread.has_begun = thread.issued = thread.landed = thread.groups = thread.exchanges = 0;
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    makecontext(&thread.context, [] { body(), pause(DONE); }, 0);
  }
  auto release = [](unsigned first, unsigned count, State state) {
    bool any = false;
    for (unsigned t = first; t < first + count; t++)
      if (threads[t].state == state) threads[t].state = READY, any = true;
    return any;
  };
  do {
    for (unsigned first = 0; first < blockDim.x; first += 32) do {
      for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
        if (me().state == READY) resume();
    } while (release(first, 32, AT_WARP_BARRIER));
  } while (release(0, blockDim.x, AT_BLOCK_BARRIER));
}

template <class... Parameters> void launch(void (*kernel)(Parameters...), const unsigned* shape, const char* arguments) {
  static decltype(kernel) chosen;
  static const char* packed;
  chosen = kernel, packed = arguments;
  body = [] {
    const char* next = packed - 8;
    struct Call { Call(Parameters... values) { chosen(values...); } };
    Call{*(const Parameters*)(next += 8)...};
  };
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  needs_second_pass = false;
  for (int pass = 0; pass <= needs_second_pass; pass++) {
    is_second_pass = pass;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
      for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
  }
}
}  // namespace emulator

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T __shfl_xor_sync(unsigned, T value, int bit) { return emulator::exchange(value)(threadIdx.x % 32 ^ bit); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)(lane); }
template <class T> T __shfl_up_sync(unsigned, T value, int by) { return emulator::exchange(value)(max(int(threadIdx.x % 32) - by, 0)); }
inline bool __any_sync(unsigned, bool value) {
  auto of_lane = emulator::exchange(value);
  for (int lane = 0; lane < 32; lane++) value |= of_lane(lane);
  return value;
}
inline void __syncwarp() { emulator::pause(emulator::AT_WARP_BARRIER); }
inline void __syncthreads() { emulator::pause(emulator::AT_BLOCK_BARRIER); }
inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __trap abort
#define __threadfence()

inline unsigned shared_address(const void* pointer) { return (const unsigned char*)pointer - emulator::shared; }
inline void signal_next_kernel() {}
inline void wait_for_earlier_kernels() {}
inline uint4 load_early(const uint4* from) { return *from; }
inline void prefetch(const void*, unsigned) {}
inline float fast_exp2(float x) { return exp2f(x); }
inline void send(float4* to, float4 value) { if (!emulator::is_second_pass) *to = value; }
inline float4 receive(const float4* from, bool wanted, float4 otherwise) {
  if (!emulator::is_second_pass) emulator::needs_second_pass = true, emulator::pause(emulator::DONE);
  return wanted ? *from : otherwise;
}

inline void copy_async(void* to, const void* from, bool valid) {
  auto& me = emulator::me();
  if (((size_t)to | (size_t)from) % 16 || me.issued - me.landed == 256) abort();
  me.copies[me.issued++ % 256] = {(uint4*)to, valid ? (const uint4*)from : nullptr, me.groups};
}
inline void copy_from_run(void* to, const void* from, bool valid) { copy_async(to, from, valid); }
inline void commit_copies() { emulator::me().groups++; }
template <int LEFT_IN_FLIGHT> void await_copies() {
  auto& me = emulator::me();
  while (me.landed < me.issued && me.copies[me.landed % 256].group < me.groups - LEFT_IN_FLIGHT) {
    const emulator::Copy& copy = me.copies[me.landed++ % 256];
    *copy.to = copy.from ? *copy.from : uint4{};
  }
}

inline float2 half_pair_to_floats(unsigned pair) {
  auto widen = [](unsigned short bits) { return (float)__builtin_bit_cast(_Float16, bits); };
  return {widen(pair), widen(pair >> 16)};
}
inline float element_of(unsigned pair, int i) {
  const unsigned bits = pair >> 16 * i & 0xffff;
  return BF16 ? __uint_as_float(bits << 16) : half_pair_to_floats(bits).x;
}
inline unsigned make_pair(float low, float high) {
  auto narrow = [](float value) -> unsigned {
    const unsigned bits = __float_as_uint(value);
    if (!BF16) return __builtin_bit_cast(unsigned short, (_Float16)value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}
inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  auto one = [&](int i) { return element_of(a, i) * element_of(b, i) + element_of(c, i); };
  return make_pair(one(0), one(1));
}
inline unsigned make_fp8_pair(float low, float high) {
  auto narrow = [](float value) -> unsigned {
    const float size = fminf(fabsf(value), 448);
    const int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
    return (value < 0) << 7 | (exponent + 6) * 8 + (int)rintf(ldexpf(size, 3 - exponent));
  };
  return narrow(low) | narrow(high) << 8;
}
inline unsigned pick_bytes(unsigned a, unsigned b, unsigned selector) {
  unsigned out = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const unsigned byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
    out |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return out;
}
inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flip) { return bits & mask ^ flip; }

// Calls visit(i, a word of a, the word of b that it meets) for each of this lane's four sums.
template <class Visit> void meet_operands(uint4 a, uint2 b, Visit visit) {
  struct Operands { unsigned a[4], b[2]; };
  auto of_lane = emulator::exchange(Operands{{a.x, a.y, a.z, a.w}, {b.x, b.y}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++)
    for (int quad_lane = 0; quad_lane < 4; quad_lane++) {
      const Operands left = of_lane(lane / 4 * 4 + quad_lane), right = of_lane((lane % 4 * 2 + i % 2) * 4 + quad_lane);
      for (int k = 0; k < 2; k++) visit(i, left.a[i / 2 + 2 * k], right.b[k]);
    }
}
inline void mma(float (&sum)[4], uint4 a, unsigned b0, unsigned b1) {
  meet_operands(a, {b0, b1}, [&](int i, unsigned left, unsigned right) {
    for (int k = 0; k < 2; k++) sum[i] += element_of(left, k) * element_of(right, k);
  });
}
inline void mma_bytes(int (&sum)[4], uint4 a, uint2 b) {
  meet_operands(a, b, [&](int i, unsigned left, unsigned right) {
    for (int k = 0; k < 32; k += 8) sum[i] += (unsigned char)(left >> k) * (signed char)(right >> k);
  });
}
template <bool TRANSPOSED> uint4 load_matrices(const void* row) {
  auto row_of = emulator::exchange(*(const uint4*)row);
  const int lane = threadIdx.x % 32;
  auto at = [&](int matrix, int r, int c) -> unsigned {
    const uint4 words = row_of(matrix * 8 + (TRANSPOSED ? c : r));
    unsigned short elements[8];
    memcpy(elements, &words, 16);
    return elements[TRANSPOSED ? r : c];
  };
  auto pair = [&](int matrix) { return at(matrix, lane / 4, lane % 4 * 2) | at(matrix, lane / 4, lane % 4 * 2 + 1) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}
inline unsigned transpose_matrix(unsigned matrix) {
  auto of_lane = emulator::exchange(matrix);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  auto at = [&](int r) { return of_lane(r * 4 + row / 2) >> row % 2 * 16 & 0xffff; };
  return at(column) | at(column + 1) << 16;
}
