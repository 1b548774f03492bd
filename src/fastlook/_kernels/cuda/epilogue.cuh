// What happens to a product's result. Each epilogue combines a feature with one partner.
// Needs N, BIAS, EPILOGUE, ACTIVATION, HEADS, KV_HEADS and HEAD_DIM.
#pragma once
#include <weights.cuh>

enum { STORE, ADD, GATE, ROTATE_AND_CACHE, LOGITS, MULTIPLY };
constexpr int FOR_EACH_ROW = 2;  // BIAS counts the bias's dimensions. Adapters give each row its own.

constexpr int PARTNER = EPILOGUE == GATE ? N / 2 : EPILOGUE == ROTATE_AND_CACHE ? HEAD_DIM / 2 : 8;  // features apart

INLINE unsigned feature_of_pair(unsigned pair) { return EPILOGUE == GATE ? pair : pair + pair / PARTNER * PARTNER; }

// A feature and its partner in one row. What finishing them needs is loaded before the product, and
// left as it is, so that nothing waits for it until after.
struct Output {
  int row, feature;
  bool live, has_partner;
  float2 scale = {1, 1}, turn = {1, 0};
  Element biases[2] = {}, residuals[2] = {};
  int slot = 0;

  INLINE void load(const float* row_scales, const Element* bias, const Element* residual, const float2* table, const int* slots) {
    const int partner = has_partner ? feature + PARTNER : feature;
    if (SCALES_ROWS) scale = {row_scales[feature], row_scales[partner]};
    if (BIAS == FOR_EACH_ROW) bias += row * N;
    if (BIAS) biases[0] = bias[feature], biases[1] = bias[partner];
    if (EPILOGUE == ADD || EPILOGUE == MULTIPLY) residuals[0] = residual[row * N + feature], residuals[1] = residual[row * N + partner];
    if (EPILOGUE == ROTATE_AND_CACHE) {
      if (feature < (HEADS + KV_HEADS) * HEAD_DIM) turn = table[row * PARTNER + feature % HEAD_DIM];
      slot = slots[row];
    }
  }

  INLINE void store(float2 sum, void* out, Element* cache) const {
    auto addend = [&](int i) { return (BIAS ? to_float(biases[i]) : -0.0f) + (EPILOGUE == ADD ? to_float(residuals[i]) : -0.0f); };
    float a = sum.x * scale.x + addend(0), b = sum.y * scale.y + addend(1);
    if (EPILOGUE == MULTIPLY) a = activated<ACTIVATION>(a) * to_float(residuals[0]), b = activated<ACTIVATION>(b) * to_float(residuals[1]);
    if (EPILOGUE == GATE) {
      ((Element*)out)[row * PARTNER + feature] = to_element(activated<ACTIVATION>(a) * b);
    } else if (EPILOGUE == LOGITS) {
      float* to = (float*)out + (Offset)row * N + feature;
      to[0] = a;
      if (has_partner) to[PARTNER] = b;
    } else {
      const unsigned pair = EPILOGUE == ROTATE_AND_CACHE ? make_pair(a * turn.x - b * turn.y, b * turn.x + a * turn.y) : make_pair(a, b);
      Element* to = (Element*)out + row * N + feature;
      to[0] = pair;
      if (has_partner) to[PARTNER] = pair >> 16;
      if (const int head = feature / HEAD_DIM - HEADS; EPILOGUE == ROTATE_AND_CACHE && head >= 0) {
        to = cache + cache_offset(slot / PAGE_SIZE, 0, head, slot % PAGE_SIZE, KV_HEADS, HEAD_DIM) + feature % HEAD_DIM;
        to[0] = pair, to[PARTNER] = pair >> 16;
      }
    }
  }
};
