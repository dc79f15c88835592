// One thread's state: which rows it is at, how it reaches their operands, and its scratch memory.
#pragma once

#include <stdlib.h>

#include "cpu/step.h"
#include "ops/all.h"

namespace uq {
namespace {

// The threads that share each row, when there are too few rows to go round.
struct Team {
  int rank = 0, size = 1;
  Vec* mailboxes = nullptr;  // two for each thread, so that an exchange needs only one barrier
};

// Narrow rows are transposed into scratch memory, which turns each class into one register.
struct Staging {
  int operand;
  int64_t runs, run_step, length, step;  // a row is `runs` contiguous runs of `length` elements
  Vec* tile;
};

class Worker {
 public:
  const Call& call;
  const Direction direction;
  Team team;
  uint32_t present = 0;
  int64_t index[kRowAxes] = {};
  int rows = 1;  // in the lanes
  Vec* slots;
  Vecs* remembered;
  Compensated<Vec>* tallies;
  Compensated<Vec> total, weight;
  bool saw_bad_label = false;

  Worker(const Call& call, const OpInfo& op, Direction direction) : call(call), direction(direction) {
    const int64_t members = op.tallies ? op.members(call) : 0;
    int64_t size = call.slots + members * (kRegisters + 2 * op.tallies);
    for (int i = 0; i < kOperands; ++i) {
      if (call.operands[i].present()) size += connect(i);
    }
    slots = static_cast<Vec*>(aligned_alloc(sizeof(Vec), sizeof(Vec) * (size + 1)));
    if (!slots) return;
    remembered = reinterpret_cast<Vecs*>(slots + call.slots);
    tallies = reinterpret_cast<Compensated<Vec>*>(remembered + members);
    Vec* tile = reinterpret_cast<Vec*>(tallies + members * op.tallies);
    for (int i = 0; i < staged_count_; ++i) {
      staged_[i].tile = tile;
      ports_[staged_[i].operand].data = reinterpret_cast<char*>(tile);
      tile += staged_[i].runs * staged_[i].length;
    }
  }
  Worker(const Worker&) = delete;
  ~Worker() { free(slots); }

  bool has_memory() const { return slots != nullptr; }

  UQ_FN Stream open(int operand) const {
    const View& port = ports_[operand];
    return {address(port), port.member, port.klass, spacings_[operand]};
  }

  // Runs `pass` on units [begin, end): rows, or tiles of rows within the innermost row axis.
  void run(void (*pass)(Worker&), int64_t begin, int64_t end) {
    const int width = direction == Direction::kAcross ? kLanes : 1;
    const int64_t per_run = (call.rows[2] + width - 1) / width;
    index[2] = begin % per_run * width;
    index[1] = begin / per_run % call.rows[1];
    index[0] = begin / per_run / call.rows[1];
    for (int64_t unit = begin; unit < end; ++unit) {
      rows = int(call.rows[2] - index[2] < width ? call.rows[2] - index[2] : width);
      move_operands(false);
      pass(*this);
      move_operands(true);
      if ((index[2] += width) < call.rows[2]) continue;
      index[2] = 0;
      if (++index[1] == call.rows[1]) index[1] = 0, ++index[0];
    }
  }

  // Combines `partial` with the other threads' in rank order, so that all get the same bits.
  template <class Combine>
  __attribute__((noinline)) Vec exchange_with_team(Vec partial, Combine combine) {
    Vec* mailboxes = team.mailboxes + (exchanges_++ & 1) * team.size;
    mailboxes[team.rank] = partial;
#pragma omp barrier
    Vec result = mailboxes[0];
    for (int rank = 1; rank < team.size; ++rank) result = combine(result, mailboxes[rank]);
    return result;
  }

 private:
  static constexpr int64_t kLargestStagedRow = 1 << 15;
  View ports_[kOperands];
  Spacing spacings_[kOperands];
  Staging staged_[kOperands];
  int staged_count_ = 0;
  unsigned exchanges_ = 0;

  UQ_FN char* address(const View& view) const {
    return view.data + index[0] * view.row[0] + index[1] * view.row[1] + index[2] * view.row[2];
  }

  // Decides how an operand is reached, and returns how many registers of scratch that takes.
  int64_t connect(int operand) {
    const View& view = call.operands[operand];
    View& port = ports_[operand] = view;
    present |= 1u << operand;
    if (view.dtype == Dtype::kNumber) {
      port.data = reinterpret_cast<char*>(&port.number);
      port.dtype = Dtype::kFloat32;
    }
    const int64_t step = direction == Direction::kAcross ? view.row[2] : view.klass;
    spacings_[operand] = Spacing(port.dtype, step);
    const int size = size_of(view.dtype);
    const int64_t members = view.member ? call.members : 1, classes = view.klass ? call.classes : 1;
    if (direction == Direction::kAlong || step == 0 || step == size ||
        members * classes > kLargestStagedRow) {
      return 0;
    }
    Staging staging{operand, members, view.member, classes, size, nullptr};
    port.member = members > 1 ? classes * sizeof(Vec) : 0;
    port.klass = classes > 1 ? sizeof(Vec) : 0;
    if (view.member == classes * size && (classes == 1 || view.klass == size)) {
      staging.runs = 1, staging.length = members * classes;
    } else if (view.member == size && view.klass == members * size) {
      staging.runs = 1, staging.length = members * classes;
      port.member = sizeof(Vec), port.klass = members * sizeof(Vec);
    } else if (view.klass != size) {
      port = view;
      return 0;
    }
    port.row[0] = port.row[1] = port.row[2] = 0;
    spacings_[operand] = Spacing(Dtype::kFloat32, sizeof(float));
    staged_[staged_count_++] = staging;
    return members * classes;
  }

  // Brings in what the pass reads, or writes out what it wrote.
  UQ_FN void move_operands(bool outward) {
    for (int i = 0; i < staged_count_; ++i) {
      if (call.writes(staged_[i].operand) != outward) continue;
      outward ? move_tile<true>(staged_[i]) : move_tile<false>(staged_[i]);
    }
    if (outward == call.backward || (outward && team.rank != 0)) return;
    const Spacing spacing(Dtype::kFloat32, call.saved.row[2]);
    const bool across = direction == Direction::kAcross;
    char* slot = address(call.saved);
    for (int i = 0; i < call.slots; ++i, slot += call.saved.member) {
      if (outward) {
        across ? store(slot, spacing, rows, slots[i]) : store_one(slot, Dtype::kFloat32, slots[i]);
      } else {
        slots[i] = across ? load(slot, spacing, rows) : load_one(slot, Dtype::kFloat32);
      }
    }
  }

  template <bool kOutward>
  void move_tile(const Staging& staging) const {
    const View& view = call.operands[staging.operand];
    const Spacing spacing(view.dtype, staging.step);
    const int64_t row_step = view.row[2];
    const int row_count = rows;
    for (int64_t run = 0; run < staging.runs; ++run) {
      for (int64_t first = 0; first < staging.length; first += kLanes) {
        const int columns = int(staging.length - first < kLanes ? staging.length - first : kLanes);
        char* const corner = address(view) + run * staging.run_step + first * staging.step;
        Vec* const scratch = staging.tile + run * staging.length + first;
        Vec tile[kLanes];
        UQ_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (kOutward) tile[i] = scratch[i < columns ? i : 0];
          if (!kOutward) tile[i] = i < row_count ? load(corner + i * row_step, spacing, columns) : 1.0f;
        }
        transpose(tile);
        UQ_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (kOutward && i < row_count) store(corner + i * row_step, spacing, columns, tile[i]);
          if (!kOutward && i < columns) scratch[i] = tile[i];
        }
      }
    }
  }
};

}  // namespace
}  // namespace uq
