// A packed matrix to a dense one, for steps with enough rows that cuBLAS is the faster product.
#include <weights.cuh>

// A thread takes one 16-byte piece.
extern "C" __global__ void unpack(const Byte* weights, const unsigned* scales, Element* out, int pieces) {
  signal_next_kernel();
  const int piece = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = min(piece, pieces - 1) / (ROW_BYTES / 16), within = piece % (ROW_BYTES / 16);
  float2 scale_zero[OCTETS];
#if HAS_SLABS
  const Slab& slab = *(const Slab*)(weights + (Offset)(row / 8 * STEPS + within / 8) * SLAB_BYTES);
  const uint4 bytes = slab.pieces[row % 8][swizzled(row, within % 8)];
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++)
    scale_zero[octet] = scale_and_zero(GROUP ? slab.scales[row % 8].at[(within / 4 % 2 * SEGMENT_COLUMNS + octet * 32) / SPAN] : scales[row]);
#else
  const uint4 bytes = ((const uint4*)weights)[min(piece, pieces - 1)];
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) scale_zero[octet] = scale_and_zero(scales[row]);
#endif
  wait_for_earlier_kernels();
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    Eight values = Eight::of({decode(bytes, octet, 0), decode(bytes, octet, 1), decode(bytes, octet, 2), decode(bytes, octet, 3)});
#pragma unroll
    for (int i = 0; i < 8; i++) values.at[i] = (values.at[i] - (scale_zero[octet].y + CODE_OFFSET)) * scale_zero[octet].x;
    const int column = within / 4 * SEGMENT_COLUMNS + octet_column(within % 4, octet);
    if (piece < pieces && column < K) *(uint4*)(out + (Offset)row * K + column) = values.packed();
  }
}
