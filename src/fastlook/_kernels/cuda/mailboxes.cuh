// How running blocks add up their parts of a sum. An empty mailbox has a zero in its last word.
#pragma once
#include <common.cuh>

INLINE void post(float4* mailbox, float4 part) { send(mailbox, {part.x, part.y, part.z, part.w == 0 ? 1e-30f : part.w}); }

// Adds what was posted to each of COUNT mailboxes, and empties them for the next launch.
template <int COUNT, int STRIDE>
INLINE float4 gather(float4* mailbox) {
  float4 parts[COUNT];
  bool is_missing = true;
#pragma unroll 1
  for (int tries = 0; is_missing; tries++) {
    if (tries == MOST_POLLS) __trap();
#pragma unroll
    for (int i = 0; i < COUNT; i++) parts[i] = receive(mailbox + i * STRIDE, true, {});
    is_missing = false;
#pragma unroll
    for (int i = 0; i < COUNT; i++) is_missing |= parts[i].w == 0;
  }
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < COUNT; i++) sum.x += parts[i].x, sum.y += parts[i].y, sum.z += parts[i].z, sum.w += parts[i].w, mailbox[i * STRIDE] = {};
  return sum;
}
