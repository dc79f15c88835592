// What each instruction set's object file exports.
#pragma once

#include "call.h"

namespace uq {

enum class Status { kDone, kBadLabel, kOutOfMemory };

// `op` is a position in AllOps.
Status launch_avx512(int op, const Call& call, int threads);
Status launch_avx2(int op, const Call& call, int threads);
Status launch_baseline(int op, const Call& call, int threads);

}  // namespace uq
