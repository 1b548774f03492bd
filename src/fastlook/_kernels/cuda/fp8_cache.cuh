// Keys and values in fp8. A head's share of a page is 16 rows of e4m3 codes, then a float scale for each row.
// A row's largest code is 448, so nothing is ever out of range. See _ops/fp8_cache.py.
#pragma once
#include <common.cuh>

// Codes are read as 1 / 256 of themselves: fp16 then needs no product, and has room for a weight times a scale.
constexpr float LARGEST_CODE = 448, READ_GAIN = 256;

INLINE Offset fp8_offset(int page, int which, int kv_head, int kv_heads, int head_dim) {
  return cache_offset(page, which, kv_head, 0, kv_heads, head_dim + 4);
}

// Rounds to nearest even, on any card. The product puts the code's bits at the start of a float's.
INLINE unsigned to_code(float value) {
  const unsigned bits = __float_as_uint(value * 0x1p-120f), size = bits & 0x7fffffff;
  return (bits >> 24 & 0x80) | ((size + 0x7ffff + (size >> 20 & 1)) >> 20 & 0x7f);
}

// A pair of the model's dtype, from two of four codes.
template <int LOW, int HIGH>
INLINE unsigned from_codes(unsigned four) {
  const unsigned extended = pick_bytes(four, 0, 0x8080 + 0x11 * LOW + 0x1100 * HIGH);
  return BF16 ? pair_fma(extended << 4 & 0x87f087f0, 0x77807780, 0) : extended << 7 & 0xbf80bf80;
}
