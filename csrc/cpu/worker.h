// One thread's state: which rows it is at, how it reaches their operands, and its scratch memory.
#pragma once

#include <stdlib.h>

#include "cpu/step.h"
#include "ops/all.h"

namespace uq {
namespace {

UQ_FN int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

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

// Classes a multiple of a page apart, as in an image, all fall into one set of each cache and evict each
// other before a line is used up. So a band of tiles at a time is copied to where they lie closer.
struct Band {
  static constexpr int kRows = 256, kRegistersPerClass = kRows / kLanes + 1, kMostClasses = 512;
  int operand;
  int64_t members;
  Vec* copy;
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
  Vec *remembered, *kept = nullptr;  // a pack for each member; one for each step too, if there is room
  int64_t steps;
  Compensated<Vec>* tallies;
  Compensated<Vec> total, weight;
  bool saw_bad_label = false;

  Worker(const Call& call, const OpInfo& op, Direction direction) : call(call), direction(direction) {
    saved_ = call.saved;
    if (slots_lie_together()) {
      for (int64_t& stride : saved_.row) stride *= call.slots;
      saved_.member = sizeof(float);
    }
    const int64_t members = op.tallies ? op.members(call) : 0;
    const int registers = registers_for(direction),
              per_step = registers * (direction == Direction::kAlong ? kLanes : 1);
    steps = (call.classes + per_step - 1) / per_step;
    const int64_t kept_packs =
        !call.backward && members * steps * registers * sizeof(Vec) <= kKeptBytes ? members * steps : 0;
    int64_t size = call.slots + members * (registers + 2 * op.tallies) + kept_packs * registers;
    for (int i = 0; i < kOperands; ++i) {
      if (call.operands[i].present()) size += connect(i);
    }
    slots = static_cast<Vec*>(aligned_alloc(sizeof(Vec), sizeof(Vec) * (size + 1)));
    if (!slots) return;
    remembered = slots + call.slots;
    if (kept_packs) kept = remembered + members * registers;
    tallies = reinterpret_cast<Compensated<Vec>*>(remembered + (members + kept_packs) * registers);
    Vec* tile = reinterpret_cast<Vec*>(tallies + members * op.tallies);
    for (int i = 0; i < staged_count_; ++i) {
      staged_[i].tile = tile;
      ports_[staged_[i].operand].data = reinterpret_cast<char*>(tile);
      tile += staged_[i].runs * staged_[i].length;
    }
    for (int i = 0; i < band_count_; ++i) {
      bands_[i].copy = tile;
      tile += bands_[i].members * call.classes * Band::kRegistersPerClass;
    }
  }
  Worker(const Worker&) = delete;
  ~Worker() { free(slots); }

  bool has_memory() const { return slots != nullptr; }

  UQ_FN Stream open(int operand) const {
    const View& port = ports_[operand];
    const bool short_rows = call.classes <= kLongestPrefetchedRow;
    return {address(port), port.member, port.klass, short_rows ? port.row[2] : 4096, spacings_[operand]};
  }

  // Runs `pass` on units [begin, end): rows, or tiles of rows within the innermost row axis.
  void run(void (*pass)(Worker&), int64_t begin, int64_t end) {
    const int width = direction == Direction::kAcross ? kLanes : 1;
    const int64_t per_run = (call.rows[2] + width - 1) / width;
    index[2] = begin % per_run * width;
    index[1] = begin / per_run % call.rows[1];
    index[0] = begin / per_run / call.rows[1];
    int64_t band_begin = 0, band_end = 0;
    for (int64_t unit = begin; unit < end; ++unit) {
      rows = int(least(call.rows[2] - index[2], width));
      if (band_count_ && band_begin == band_end) {
        band_begin = index[2];
        band_end = least(least(band_begin + Band::kRows, band_begin + (end - unit) * width), call.rows[2]);
        move_bands(false, band_begin, band_end);
      }
      move_operands(false);
      pass(*this);
      move_operands(true);
      if (band_count_ && index[2] + rows == band_end) {
        move_bands(true, band_begin, band_end);
        band_begin = band_end;
      }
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
  static constexpr int64_t kLongestPrefetchedRow = 8192;
  static constexpr size_t kKeptBytes = 128 << 10;
  View ports_[kOperands], saved_;
  Spacing spacings_[kOperands];
  Staging staged_[kOperands];
  Band bands_[kOperands];
  int staged_count_ = 0, band_count_ = 0;
  unsigned exchanges_ = 0;

  UQ_FN char* address(const View& view) const {
    return view.data + index[0] * view.row[0] + index[1] * view.row[1] + index[2] * view.row[2];
  }

  // A few slots each run over all the rows. Many such streams would evict each other.
  UQ_FN bool slots_lie_together() const { return call.slots > 8; }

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
    if (direction == Direction::kAcross && step == size && classes > 1 && view.klass % 4096 == 0 &&
        members * classes <= Band::kMostClasses) {
      port.klass = Band::kRegistersPerClass * sizeof(Vec);
      port.member = members > 1 ? classes * port.klass : 0;
      port.row[0] = port.row[1] = 0;
      bands_[band_count_++] = {operand, members, nullptr};
      return members * classes * Band::kRegistersPerClass;
    }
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
      move_tile(outward, call.operands[staged_[i].operand], staged_[i]);
    }
    if (outward == call.backward || (outward && team.rank != 0)) return;
    const bool across = direction == Direction::kAcross;
    if (across && slots_lie_together()) return move_tile(outward, saved_, {0, 1, 0, call.slots, 4, slots});
    const Spacing spacing(Dtype::kFloat32, saved_.row[2]);
    char* slot = address(saved_);
    for (int i = 0; i < call.slots; ++i, slot += saved_.member) {
      if (outward) {
        across ? store(slot, spacing, rows, slots[i]) : store_one(slot, Dtype::kFloat32, slots[i]);
      } else {
        slots[i] = across ? load(slot, spacing, rows) : load_one(slot, Dtype::kFloat32);
      }
    }
  }

  // Rows [begin, end) of the innermost row axis.
  void move_bands(bool outward, int64_t begin, int64_t end) {
    for (int i = 0; i < band_count_; ++i) {
      const View& view = call.operands[bands_[i].operand];
      View& port = ports_[bands_[i].operand];
      char* const copy = reinterpret_cast<char*>(bands_[i].copy);
      port.data = copy - begin * view.row[2];
      if (call.writes(bands_[i].operand) != outward) continue;
      char* const home = address(view) + (begin - index[2]) * view.row[2];
      for (int64_t k = 0; k < bands_[i].members; ++k) {
        for (int64_t c = 0; c < call.classes; ++c) {
          char *const far = home + k * view.member + c * view.klass, *const near = copy + k * port.member +
                                                                                   c * port.klass;
          __builtin_memcpy(outward ? far : near, outward ? near : far, (end - begin) * view.row[2]);
        }
      }
    }
  }

  UQ_FN void move_tile(bool outward, const View& view, const Staging& staging) const {
    outward ? move_tile<true>(view, staging) : move_tile<false>(view, staging);
  }

  template <bool kOutward>
  void move_tile(const View& view, const Staging& staging) const {
    const Spacing spacing(view.dtype, staging.step);
    const int64_t row_step = view.row[2];
    const int row_count = rows;
    for (int64_t run = 0; run < staging.runs; ++run) {
      for (int64_t first = 0; first < staging.length; first += kLanes) {
        const int columns = int(least(staging.length - first, kLanes));
        char* const corner = address(view) + run * staging.run_step + first * staging.step;
        Vec* const scratch = staging.tile + run * staging.length + first;
        Vec tile[kLanes];
        UQ_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          // The processor's own prefetcher does not follow these short runs from tile to tile.
          __builtin_prefetch(corner + (kLanes + i) * row_step, kOutward, 2);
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
