// A packed matrix to a dense one, for steps with enough rows that cuBLAS is the faster product.
#include <weights.cuh>

// A thread takes one 16-byte piece.
extern "C" __global__ void unpack(const Byte* weights, const unsigned* scales, Element* out, int pieces) {
  signal_next_kernel();
  const int piece = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = min(piece, pieces - 1) / (ROW_BYTES / 16), within = piece % (ROW_BYTES / 16);
  const unsigned row_scale = SCALES_ROWS || !GROUP ? scales[row] : 0;
  unsigned stored[OCTETS] = {};
#if HAS_SLABS
  const Slab& slab = *(const Slab*)(weights + (Offset)(row / 8 * STEPS + within / 8) * SLAB_BYTES);
  const uint4 bytes = slab.pieces[row % 8][swizzled(row, within % 8)];
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++)
    if (GROUP) stored[octet] = slab.scales[row % 8].at[(within / 4 % 2 * SEGMENT_COLUMNS + octet * 32) / SPAN];
#else
  const uint4 bytes = ((const uint4*)weights)[min(piece, pieces - 1)];
#endif
  wait_for_earlier_kernels();
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const float2 scale_zero = scale_and_zero(SCALES_ROWS || !GROUP ? row_scale : stored[octet]);
    auto pair = [&](int nth) { return decode(bytes, octet, nth, stored[octet]); };
    Eight values = Eight::of({pair(0), pair(1), pair(2), pair(3)});
#pragma unroll
    for (int i = 0; i < 8; i++)
      values.at[i] = (FORMAT == NF4 ? NF4_VALUES[word(bytes, octet) >> 4 * i & 15] : values.at[i] - (scale_zero.y + CODE_OFFSET)) * scale_zero.x;
    const int column = within / 4 * SEGMENT_COLUMNS + octet_column(within % 4, octet);
    if (piece < pieces && column < K) *(uint4*)(out + (Offset)row * K + column) = values.packed();
  }
}
