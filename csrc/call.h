// One pass of one kernel, as plain data: all that crosses from Python to a schedule.
#pragma once

#include <stdint.h>

#include "generated/options.h"
#include "math/portability.h"

namespace uq {

enum class Dtype : uint8_t {
  kAbsent,
  kNumber,  // a Python float, held in View::number
  kFloat32,
  kBfloat16,
  kFloat16,
  kUint8,  // also bool
  kInt8,
  kInt16,
  kInt32,
  kInt64,
};

UQ_HOST_FN constexpr int size_of(Dtype dtype) {
  if (dtype == Dtype::kInt64) return 8;
  if (dtype == Dtype::kUint8 || dtype == Dtype::kInt8) return 1;
  return dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16 || dtype == Dtype::kInt16 ? 2 : 4;
}

constexpr int kRowAxes = 3;

// An operand as rows × members × classes. Strides are in bytes, and 0 along an axis that it lacks.
struct View {
  char* data;
  int64_t row[kRowAxes], member, klass;
  float number;
  Dtype dtype;
  bool per_class;  // read or written inside sweeps

  UQ_HOST_FN bool present() const { return dtype != Dtype::kAbsent; }
  UQ_HOST_FN bool in_memory() const { return dtype > Dtype::kNumber; }
};

// Operands are numbered: inputs, outputs (in a backward pass, their gradients), the inputs' gradients.
constexpr int kFirstOutput = kMostInputs;
constexpr int kFirstGradient = kFirstOutput + kMostOutputs;
constexpr int kOperands = kFirstGradient + kMostInputs;
UQ_HOST_FN constexpr int gradient(int input) { return kFirstGradient + input; }

// A bit for each operand.
static_assert(kOperands <= 32);
template <class... Operands>
constexpr uint32_t operand_set(Operands... operand) {
  return ((1u << operand) | ...);
}

// With what follows from them and has to be worked out in double.
struct Options : DeclaredOptions {
  float beta_complement;           // 1 - β
  float uniform_kl_constant;       // (C - 1) ln C - ln Γ(C) - C + 1
  float log_classes, log_members;  // the most that an entropy, and a JSD, can be
  float label_kept, label_floor;   // smoothing makes kept · y + floor of y
};

struct Call {
  int64_t rows[kRowAxes], members, classes;
  float inv_members, inv_classes;
  Options options;
  View operands[kOperands];
  View saved;  // its member stride steps from one saved statistic to the next
  int stats;   // of each row
  bool backward;
  float* total;        // a reducing forward pass writes its result here,
  float* mean_factor;  // and here what the backward pass multiplies the upstream gradient by

  UQ_HOST_FN int64_t row_count() const { return rows[0] * rows[1] * rows[2]; }
  UQ_HOST_FN bool has(int operand) const { return operands[operand].present(); }
  // As in an image, whose classes are planes.
  UQ_HOST_FN bool rows_are_neighbours() const {
    const View& first = operands[0];
    return first.klass != size_of(first.dtype) && first.row[2] == size_of(first.dtype);
  }
  UQ_HOST_FN bool writes(int operand) const { return operand >= (backward ? kFirstGradient : kFirstOutput); }
};

// Ends a reducing forward pass. A mean over nothing is 0.
template <class Real>
UQ_HOST_FN void write_total(const Call& call, Real total, Real weight) {
  const bool mean = call.options.reduction == Reduction::kMean;
  const Real factor = !mean ? 1 : weight == 0 ? 0 : 1 / weight;
  *call.total = float(total * factor);
  *call.mean_factor = float(factor);
}

// Labels travel as floats: a class, kIgnored, or NaN if out of range.
constexpr float kIgnored = -1;

UQ_HOST_FN float to_label(const Call& call, int64_t value) {
  if (value == call.options.ignore_index) return kIgnored;
  return uint64_t(value) < uint64_t(call.classes) ? float(int32_t(value)) : kNaN;
}

UQ_HOST_FN int64_t read_integer(const char* address, Dtype dtype) {
  if (dtype == Dtype::kInt64) return *reinterpret_cast<const int64_t*>(address);
  if (dtype == Dtype::kInt32) return *reinterpret_cast<const int32_t*>(address);
  if (dtype == Dtype::kInt16) return *reinterpret_cast<const int16_t*>(address);
  if (dtype == Dtype::kInt8) return *reinterpret_cast<const int8_t*>(address);
  return *reinterpret_cast<const uint8_t*>(address);
}

}  // namespace uq
