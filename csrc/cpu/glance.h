// A glance at a few logits of an op that reads evidence. It says when uqkernels/ops/evidence.py should look
// properly, so that a healthy call pays for little more than two loads.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/evidence.h"

namespace uq {

inline float read_float(const char* address, Dtype dtype) {
  float value;
  if (dtype == Dtype::kFloat32) return *reinterpret_cast<const float*>(address);
  const uint32_t half = *reinterpret_cast<const uint16_t*>(address);
  // Float16's fields, moved into a float's, leave only the exponent's bias to correct.
  const uint32_t bits =
      dtype == Dtype::kBfloat16 ? half << 16 : (half & 0x8000) << 16 | (half & 0x7fff) << 13;
  std::memcpy(&value, &bits, sizeof value);
  return dtype == Dtype::kBfloat16 ? value : value * 0x1p112f;
}

// Whether the first classes of the first or the last row all have no evidence or are clipped. One class
// alone above the clip is only a confident row. It follows the forward pass, which saves the rows' centers.
inline bool may_lack_evidence(const Call& call) {
  constexpr int64_t kMostClasses = 1024;
  constexpr float kNoEvidence = -17;
  const Options& options = call.options;
  if (options.activation == Activation::kIdentity) return false;
  const bool clips = options.activation == Activation::kExp;
  const float low = clips ? std::max(kNoEvidence, -options.clip) : kNoEvidence;
  const float high = clips ? options.clip : kInfinity;
  const View& logits = call.operands[EvidenceOperand::kLogits];

  for (const bool last : {false, true}) {
    const auto start = [&](const View& view) {
      const char* address = view.data;
      for (int axis = 0; axis < kRowAxes; ++axis) address += last * (call.rows[axis] - 1) * view.row[axis];
      return address;
    };
    const int64_t center_at = (call.stats - kStatsOf<CenterStats>)*call.saved.member;
    const float center = options.center ? read_float(start(call.saved) + center_at, Dtype::kFloat32) : 0;
    const int64_t count = std::min(call.classes, kMostClasses);
    int64_t klass = 0, above = 0;
    for (; klass < count; ++klass) {
      const float logit = read_float(start(logits) + klass * logits.klass, logits.dtype) - center;
      if (!(logit < low || logit > high)) break;
      above += logit > high;
    }
    if (klass == count && above != 1) return true;
  }
  return false;
}

}  // namespace uq
