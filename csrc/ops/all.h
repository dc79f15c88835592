// The families of ops, and what a schedule needs to know about an op.
#pragma once

#include "ops/dirichlet.h"
#include "ops/fisher.h"
#include "ops/jsd.h"
#include "ops/mixture.h"
#include "ops/regression.h"
#include "ops/scores.h"
#include "ops/sigmoid.h"
#include "ops/streaming.h"

namespace uq {

template <class... First, class... Second>
OpList<First..., Second...> operator+(OpList<First...>, OpList<Second...>);

using AllOps = decltype(DirichletOps() + MixtureOps() + FisherOps() + JsdOps() + ScoreOps() + SigmoidOps() +
                        StreamingOps() + RegressionOps());

// What a schedule must reserve for an op.
struct OpInfo {
  const char* name;
  int options, member_sums, fixed_members;
  bool differentiable;
  uint32_t streamed, packed;  // the operands of a usual call's sweeps, on a GPU and on the CPU

  UQ_HOST_FN int64_t members(const Call& call) const { return fixed_members ? fixed_members : call.members; }
};

template <class Op>
constexpr OpInfo kInfoOf{Op::kName,
                         Op::kOptions,
                         Op::kMemberSums,
                         Op::kFixedMembers,
                         Op::kDifferentiable,
                         Op::kStreamed,
                         Op::kStreamed | Op::kPacked};

template <class Op, bool kBackward, class Row>
UQ_FN void run_pass(Row& row) {
  if constexpr (!kBackward) {
    Op::forward(row);
  } else if constexpr (Op::kDifferentiable) {
    Op::backward(row);
  }
}

}  // namespace uq
