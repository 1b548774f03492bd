// Looks nf4 codes up four at a time, in tables of bytes that lie in registers. A word has eight codes, in order.
#pragma once
#include <common.cuh>

__device__ constexpr float NF4_VALUES[16] = {
    -1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f, -0.28444138169288635f, -0.18477343022823334f,
    -0.09105003625154495f, 0.0f, 0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
    0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.0f};
constexpr int NF4_ONE = 8191;  // as an integer, a value is (value + 1) * NF4_ONE

__device__ constexpr unsigned element_bits(float value) {
  if (value <= 0) return value ? 0x8000 | element_bits(-value) : 0;
  int exponent = BF16 ? 127 : 15;
  for (; value < 1; value *= 2) exponent--;
  const int one = BF16 ? 128 : 1024;
  return exponent * one + int((value - 1) * one + 0.5f);
}

// The low and the high part of each value: the bytes of an element, or the 7-bit digits of an integer.
struct ByteTables {
  unsigned words[2][4] = {};

  __device__ constexpr explicit ByteTables(bool as_digits) {
    for (int code = 0; code < 16; code++) {
      const unsigned whole = as_digits ? unsigned((NF4_VALUES[code] + 1) * NF4_ONE + 0.5f) : element_bits(NF4_VALUES[code]);
      const unsigned base = as_digits ? 128 : 256;
      words[0][code / 4] |= whole % base << code % 4 * 8, words[1][code / 4] |= whole / base << code % 4 * 8;
    }
  }
};

INLINE unsigned nf4_pair(unsigned codes, int pair) {
  constexpr ByteTables TABLES(false);
  const unsigned within = (codes & 0x77777777) >> pair / 2 * 16, which = mask_and_flip(codes >> 1, 0x44444444, 0x32103210) >> pair / 2 * 16;
  auto look_up = [&](const unsigned (&table)[4]) { return pick_bytes(pick_bytes(table[0], table[1], within), pick_bytes(table[2], table[3], within), which); };
  return pick_bytes(look_up(TABLES.words[0]), look_up(TABLES.words[1]), pair % 2 ? 0x7362 : 0x5140);
}

// Half the work of `nf4_pair`: a code of the table's other half picks a digit's sign, which is zero.
INLINE unsigned nf4_digits(unsigned codes, int half, int digit) {
  constexpr ByteTables TABLES(true);
  const unsigned (&table)[4] = TABLES.words[digit];
  return pick_bytes(table[0], table[1], codes >> 16 * half) + pick_bytes(table[2], table[3], (codes ^ 0x88888888) >> 16 * half);
}
