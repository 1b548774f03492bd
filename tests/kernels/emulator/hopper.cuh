// Stands in for the real hopper.cuh. Products finish at once.
#pragma once
#include <device.cuh>

inline unsigned hidden_address(const void* pointer) { return shared_address(pointer); }
inline void copy_once(unsigned to, const void* from, bool valid) { copy_async(emulator::shared + to, from, valid); }
inline void publish_copies() {}
inline void begin_products() {}
inline void commit_products() {}
template <int = 0> void await_products() {}
template <int = 0> void finish_products() {}
template <class Sums> void pin(Sums&) {}

static unsigned turn_arrivals[16];
inline void pass_turn(int group) { turn_arrivals[group]++; }
inline void await_turn(int group) {
  const unsigned complete = turn_arrivals[group]++ / 256 * 256 + 256;
  for (int polls = 0; turn_arrivals[group] < complete; polls++) polls < 64 ? __syncthreads() : abort();  // lets the others run
}

// An element of a swizzled operand, as the hardware finds it: by folding address bits 7-9 into bits 4-6.
inline float swizzled(unsigned start, int row, int column) {
  const unsigned address = start + row * 128 + column * 2;
  return element_of(*(const unsigned short*)(emulator::shared + (address ^ (address >> 3 & 0x70))), 0);
}

template <bool ADD, int COLUMNS = 64> void product_of_rows(float (*s)[4], unsigned a, unsigned b, unsigned a_offset = 0, unsigned b_offset = 0) {
  a += a_offset, b += b_offset;
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (int i = 0; i < COLUMNS / 2; i++) {
    float& sum = s[i / 4][i % 4];
    if (!ADD) sum = 0;
    for (int k = 0; k < 16; k++) sum += swizzled(a, first_row + i % 4 / 2 * 8, k) * swizzled(b, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
  }
}

template <int COLUMNS, bool AS_ROWS = true> void product_from_registers(float (*s)[4], uint4 a, unsigned start, unsigned offset = 0, unsigned gap = 16) {
  struct Words { unsigned at[4]; };
  auto of_lane = emulator::exchange(Words{{a.x, a.y, a.z, a.w}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < COLUMNS / 2; i++)
    for (int k = 0; k < 16; k++) {
      const float left = element_of(of_lane(lane / 4 * 4 + k % 8 / 2).at[i % 4 / 2 + k / 8 * 2], k % 2);
      const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      s[i / 4][i % 4] += left * (AS_ROWS ? swizzled(start + offset + column / 64 * gap, k, column % 64) : swizzled(start + offset, column, k));
    }
}
