// Stands in for the real hopper.cuh. Products finish at once.
#pragma once
#include <device.cuh>

inline void publish_copies() {}
inline void begin_products() {}
inline void commit_products() {}
template <int = 0> void await_products() {}
template <int = 0> void finish_products() {}
template <class Sums> void pin(Sums&) {}

// An element of a swizzled operand, as the hardware finds it: by folding address bits 7-9 into bits 4-6.
inline float swizzled(unsigned start, int row, int column) {
  const unsigned address = start + row * 128 + column * 2;
  return element_of(*(const unsigned short*)(emulator::shared + (address ^ (address >> 3 & 0x70))), 0);
}

template <bool ADD> void product_of_rows(float (*s)[4], unsigned a, unsigned b) {
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (int i = 0; i < 32; i++) {
    float& sum = s[i / 4][i % 4];
    if (!ADD) sum = 0;
    for (int k = 0; k < 16; k++) sum += swizzled(a, first_row + i % 4 / 2 * 8, k) * swizzled(b, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
  }
}

template <int COLUMNS, bool AS_ROWS = true> void product_from_registers(float (*s)[4], uint4 a, unsigned start, unsigned offset = 0) {
  struct Words { unsigned at[4]; };
  auto of_lane = emulator::exchange(Words{{a.x, a.y, a.z, a.w}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < COLUMNS / 2; i++)
    for (int k = 0; k < 16; k++) {
      const float left = element_of(of_lane(lane / 4 * 4 + k % 8 / 2).at[i % 4 / 2 + k / 8 * 2], k % 2);
      const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      s[i / 4][i % 4] += left * (AS_ROWS ? swizzled(start + offset, k, column) : swizzled(start + offset, column, k));
    }
}
