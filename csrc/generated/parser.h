// What binding.h reads Python's options with.
// Written by tools/generate_headers.py from uqkernels/ops/; do not edit.
// clang-format off
#pragma once

#include <initializer_list>
#include "generated/options.h"

namespace uq {

using Choices = std::initializer_list<const char*>;

// Python refuses a build whose fingerprint is not that of its own declarations.
constexpr const char* kFingerprint = "850bcd63";

// Calls visit(name, field, choices) for each option.
template <class Visit>
void for_each_option(DeclaredOptions& options, Visit visit) {
  visit("reduction", options.reduction, Choices{"mean", "sum", "none"});
  visit("normalize", options.normalize, Choices{"batch", "point", "none"});
  visit("data_term", options.data_term, Choices{"log", "brier", "mse", "digamma"});
  visit("activation", options.activation, Choices{"exp", "softplus", "relu", "identity"});
  visit("ignore_index", options.ignore_index, Choices{});
  visit("label_smoothing", options.label_smoothing, Choices{});
  visit("concentration", options.concentration, Choices{});
  visit("clip", options.clip, Choices{});
  visit("beta", options.beta, Choices{});
  visit("reverse", options.reverse, Choices{});
  visit("kl_mask_target", options.kl_mask_target, Choices{});
  visit("full", options.full, Choices{});
  visit("from_logits", options.from_logits, Choices{});
  visit("center", options.center, Choices{});
}

}  // namespace uq
