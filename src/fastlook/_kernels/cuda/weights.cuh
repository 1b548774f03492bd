// How each weight format lies in memory (see packing.py) and becomes 16-bit floats.
// Needs FORMAT, K (columns) and GROUP (columns that share a scale; 0 for the whole row).
#pragma once
#include <nf4.cuh>

enum { DENSE, INT8, INT4, FP8, GROUPED_FP8, NF4, NVFP4 };
#define HAS_SLABS (FORMAT != 0 && FORMAT != 3)

// A row is a run of 64-byte segments. Four lanes take 16 bytes of one each, which hold OCTETS runs of
// eight columns. A step is two segments.
constexpr bool HAS_ZEROS = FORMAT == INT8 || FORMAT == INT4;
constexpr bool SCALES_SUMS = HAS_SLABS && FORMAT != NVFP4;     // what `decode` gives still lacks its group's scale
constexpr bool SCALES_ROWS = FORMAT == FP8 || FORMAT == NVFP4;  // or its row's, which is a float32
constexpr int OCTETS = FORMAT == DENSE ? 1 : FORMAT == INT4 || FORMAT == NF4 || FORMAT == NVFP4 ? 4 : 2;
constexpr int SEGMENT_COLUMNS = 32 * OCTETS, STEP_COLUMNS = 2 * SEGMENT_COLUMNS;
constexpr int STEPS = ceil_div(K, STEP_COLUMNS), ROW_BYTES = HAS_SLABS ? STEPS * 128 : K * 2 / OCTETS;
constexpr int SPAN = GROUP ? GROUP : STEP_COLUMNS, STEP_GROUPS = STEP_COLUMNS / SPAN;

// Odd rows have their segments swapped, against bank conflicts.
INLINE unsigned swizzled(unsigned row, unsigned piece) { return piece ^ row % 2 * 4; }

struct alignas(4 * (STEP_GROUPS < 4 ? STEP_GROUPS : 4)) RowScales {
  unsigned at[STEP_GROUPS];  // see `scale_and_zero`
};

// One step of eight rows. A matrix with HAS_SLABS is stored as [rows / 8][STEPS] of these, and the others row
// after row. Scales that serve a whole row are stored apart.
struct Slab {
  uint4 pieces[8][8];
#if HAS_SLABS
  RowScales scales[8];
#endif
};
constexpr int SLAB_BYTES = GROUP ? sizeof(Slab) : 1024;

// What `decode` adds to an integer code. Matmuls take it out again together with the zero point.
constexpr float CODE_OFFSET = !BF16 ? 1024 : FORMAT == INT4 ? 128 : -128;
constexpr unsigned ONES = BF16 ? 0x3f803f80 : 0x3c003c00;

// Integers store the two in fp16. The others store a float32 scale, and their zero here only cancels CODE_OFFSET.
INLINE float2 scale_and_zero(unsigned stored) { return HAS_ZEROS ? half_pair_to_floats(stored) : float2{__uint_as_float(stored), -CODE_OFFSET}; }

// An octet's first column in its segment. Slabs are ordered so that the lanes' octets share a group.
INLINE int octet_column(int quad_lane, int octet) {
  return FORMAT == FP8 ? quad_lane * 16 + octet * 8 : octet * 32 + quad_lane * 8;
}

// Two of the four fp8 values of a word. The selector gives each, and then its sign.
INLINE unsigned fp8_pair(unsigned four, unsigned selector) {
  const unsigned extended = pick_bytes(four, 0, selector);
  const unsigned tiny = BF16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
  return pair_fma(tiny, BF16 ? 0x7b807b80 : 0x5c005c00, 0);  // times 2 ^ (the difference of exponent biases)
}

// Columns 2 * pair and 2 * pair + 1 of an octet. Codes are dropped into a float's mantissa, not converted.
// NVFP4 also needs its entry of `RowScales`, which holds an fp8 scale for each 16 of 64 columns.
INLINE unsigned decode(const uint4& bytes, int octet, int pair, unsigned scales = 0) {
  if (FORMAT == NF4) return nf4_pair(word(bytes, octet), pair);
  if (FORMAT == NVFP4) {
    const unsigned codes = word(bytes, octet) >> 4 * pair & 0x000f000f;
    const unsigned tiny = BF16 ? codes * 0x1040 & 0x81c081c0 : (codes << 9 | codes << 12) & 0x8e008e00;
    const unsigned scale = fp8_pair(scales, 0x8080 + 0x1111 * (octet % 2 * 2 + threadIdx.x % 4 / 2));
    return pair_fma(pair_fma(tiny, BF16 ? 0x7e807e80 : 0x74007400, 0), scale, 0);  // exact
  }
  if (FORMAT == DENSE) return word(bytes, pair);
  if (FORMAT == INT4) return mask_and_flip(word(bytes, octet) >> 4 * pair, 0x000f000f, BF16 ? 0x43004300 : 0x64006400);
  const unsigned four = word(bytes, 2 * octet + pair / 2);
  if (FORMAT == FP8 || FORMAT == GROUPED_FP8) return fp8_pair(four, pair % 2 ? 0xb3a2 : 0x9180);
  const unsigned spread = pick_bytes(four, 0x64646464, pair % 2 ? 0x4342 : 0x4140);
  if (!BF16) return spread;
  // bf16 has room for seven bits: (128 + those) + (-256, or -128 if the eighth is set).
  return pair_fma(mask_and_flip(spread, 0x007f007f, 0x43004300), ONES, mask_and_flip(spread, 0x00800080, 0xc380c380));
}
