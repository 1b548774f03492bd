// A packed matrix to a dense one, for steps with enough rows that cuBLAS is the faster product.
#include <weights.cuh>

// A thread takes one 16-byte piece.
extern "C" __global__ void unpack(const uint4* weights, const unsigned* scales, Element* out, int pieces) {
  signal_next_kernel();
  const int piece = blockIdx.x * blockDim.x + threadIdx.x;
  const uint4 bytes = weights[min(piece, pieces - 1)];
  const int row = min(piece, pieces - 1) / (ROW_BYTES / 16), within = piece % (ROW_BYTES / 16);
  float2 scale_zero[OCTETS];
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const int group = GROUP ? (within / 4 * SEGMENT_COLUMNS + octet * 32) / SPAN : 0;
    if (HAS_ZEROS) scale_zero[octet] = half_pair_to_floats(scales[(row / 8 * GROUPS + group) * 8 + row % 8]);
    else scale_zero[octet] = {__uint_as_float(scales[row]), -CODE_OFFSET};
  }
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
