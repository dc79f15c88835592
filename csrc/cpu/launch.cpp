// Chooses a schedule and deals the rows out to threads. Compiled once for each instruction set, with
// UQ_LAUNCH as its name; so it uses nothing from the C++ library, whose inline code the copies would share.
#include "cpu/launch.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/row.h"
#include "cpu/subnormals.h"

namespace uq {
namespace {

constexpr int64_t kElementsPerThread = 1 << 13;  // less is done before a thread wakes
constexpr int kUnitsPerThread = 4;               // with fewer, an uneven share shows
constexpr int kMostChunks = 256;

template <class Op, bool kBackward, Direction kDirection, class Known>
__attribute__((flatten)) void pass(Worker& worker) {
  CpuRow<kDirection, Known> row(worker);
  run_pass<Op, kBackward>(row);
}

// One op's forward or backward passes, by direction.
struct Passes {
  Pass any[2], usual[2];
  bool (*is_usual)(const Call&);
};

template <class Op, bool kBackward>
bool is_usual(const Call& call) {
  return kInfoOf<Op>.packed != 0 && UsualCall<Op, kBackward>::describes(call);
}

template <class Op, bool kBackward>
constexpr Passes passes_of() {
  constexpr Direction kAlong = Direction::kAlong, kAcross = Direction::kAcross;
  Passes passes{{pass<Op, kBackward, kAlong, AnyCall>, pass<Op, kBackward, kAcross, AnyCall>},
                {},
                is_usual<Op, kBackward>};
  if constexpr (kInfoOf<Op>.packed != 0) {
    passes.usual[0] = pass<Op, kBackward, kAlong, UsualCall<Op, kBackward>>;
    passes.usual[1] = pass<Op, kBackward, kAcross, UsualCall<Op, kBackward>>;
  }
  return passes;
}

struct Entry {
  OpInfo info;
  Passes forward, backward;
};

template <class... Ops>
const Entry& entry(OpList<Ops...>, int op) {
  static constexpr Entry kEntries[] = {{kInfoOf<Ops>, passes_of<Ops, false>(), passes_of<Ops, true>()}...};
  return kEntries[op];
}

template <class T>
void swap(T& a, T& b) {
  const T first = a;
  a = b, b = first;
}

// Lanes across rows stay within the innermost row axis, so a short one gives way to the longest.
void lengthen_inner_rows(Call& call) {
  const int longest = call.rows[0] > call.rows[1] ? 0 : 1;
  if (4 * call.rows[2] >= kWidth || call.rows[longest] <= call.rows[2]) return;
  swap(call.rows[longest], call.rows[2]);
  swap(call.saved.row[longest], call.saved.row[2]);
  for (View& view : call.operands) swap(view.row[longest], view.row[2]);
}

// The widest rows, in registers, for which transposing pays. A backward pass transposes twice, and has little
// arithmetic of a row to save.
constexpr int kNarrowForward = 20, kNarrowBackward = 12, kNarrowBackwardWithMembers = 6;
constexpr int kGatherCost = 4;   // of a step that gathers its lanes, in plain steps
constexpr int kStepsOfARow = 2;  // what a row's own arithmetic costs

bool is_narrow(const Call& call) {
  const int backward = call.members == 1 ? kNarrowBackward : kNarrowBackwardWithMembers;
  const int64_t widest = kLanes * (call.backward ? backward : kNarrowForward);
  return call.classes <= widest && call.members * call.classes <= Worker::kLargestStagedRow;
}

// By the lanes that each way would use.
Direction direction_for(const Call& call) {
  const auto padded = [](int64_t count) { return (count + kWidth - 1) / kWidth * kWidth; };
  const bool planes = call.rows_are_neighbours();
  if (!planes && !is_narrow(call)) return Direction::kAlong;
  const int64_t along =
      call.rows[2] * ((planes ? kGatherCost : 1) * padded(call.classes) + kStepsOfARow * kWidth);
  const int64_t across = padded(call.rows[2]) * call.classes;
  return across < along ? Direction::kAcross : Direction::kAlong;
}

int64_t bounded(int64_t x, int64_t most) { return x < 1 ? 1 : x > most ? most : x; }

// How many threads share each row, when lanes run along it.
int team_size(const Call& call, int threads) {
  const int64_t rows = call.row_count(), enough = kUnitsPerThread * threads;
  if (call.rows_are_neighbours() && rows / call.rows[2] < enough) {
    // Threads that took a row each would write to the same cache lines.
    return int(bounded(call.classes * kGatherCost / kElementsPerThread, threads));
  }
  const int team = int(bounded(call.classes / kElementsPerThread, threads));
  return rows < enough && rows % threads != 0 && team > rows / 2 ? team : 1;
}

double sum_lanes(const Compensated<Vec>& sum) {
  const Vec lanes = sum.value();
  double total = 0;
  for (int i = 0; i < kLanes; ++i) total += lanes.v[i];
  return total;
}

// The chunks do not depend on the threads that take them, so neither does the total.
struct Job {
  const Call& call;
  const Entry& op;
  Direction direction;
  int64_t units;
  int chunks;
  Vec* mailboxes;  // set if the threads share each row
  int failures = 0;
  int taken[kMostChunks] = {};  // of each thread's own chunks
  double totals[kMostChunks], weights[kMostChunks];

  Job(const Call& call, const Entry& op, Direction direction) : call(call), op(op), direction(direction) {}

  void fail(Status status) { __atomic_fetch_or(&failures, int(status), __ATOMIC_RELAXED); }

  void work(int rank, int threads) {
    [[maybe_unused]] const FlushSubnormals flush;
    Worker worker(call, op.info, direction);
    if (!worker.has_memory()) fail(Status::kOutOfMemory);
    if (mailboxes) {
      worker.team = {rank, threads, mailboxes};
#pragma omp barrier
    }
    if (__atomic_load_n(&failures, __ATOMIC_RELAXED) & int(Status::kOutOfMemory)) return;
    const Passes& passes = call.backward ? op.backward : op.forward;
    const bool usual = passes.is_usual(call) && worker.has_packed(op.info.packed);
    const Pass any_pass = passes.any[int(direction)],
               usual_pass = usual ? passes.usual[int(direction)] : any_pass;
    const auto run = [&](int chunk) {
      worker.total = worker.weight = {};
      worker.run(usual_pass, any_pass, units * chunk / chunks, units * (chunk + 1) / chunks);
      if (worker.team.rank > 0) return;
      totals[chunk] = sum_lanes(worker.total), weights[chunk] = sum_lanes(worker.weight);
    };
    for (int chunk = 0; mailboxes && chunk < chunks; ++chunk) run(chunk);
    // Each thread starts on a stretch of its own, whose pages and cache lines no other thread wants, and
    // then helps the others.
    for (int turn = 0; !mailboxes && turn < threads; ++turn) {
      const int owner = (rank + turn) % threads, first = chunks * owner / threads;
      const int count = chunks * (owner + 1) / threads - first;
      for (int i; (i = __atomic_fetch_add(&taken[owner], 1, __ATOMIC_RELAXED)) < count;) run(first + i);
    }
    if (worker.saw_bad_label) fail(Status::kBadLabel);
  }
};

}  // namespace

Status UQ_LAUNCH(int op, const Call& given, int threads) {
  Call call = given;
  lengthen_inner_rows(call);
  Job job(call, entry(AllOps{}, op), direction_for(call));
  const int width = job.direction == Direction::kAcross ? kWidth : 1;
  const int64_t elements = call.row_count() * call.members * call.classes;
  job.units = call.rows[0] * call.rows[1] * ((call.rows[2] + width - 1) / width);
  job.chunks = int(bounded(bounded(elements / kElementsPerThread, job.units), kMostChunks));
  threads = int(bounded(elements / kElementsPerThread, threads));
  const int team = job.direction == Direction::kAlong ? team_size(call, threads) : 1;
  threads = team > 1 ? team : int(bounded(job.chunks, threads));
  job.mailboxes = nullptr;
#ifdef _OPENMP
  if (threads > 1) {
    Vec mailboxes[2 * threads];
    if (team > 1) job.mailboxes = mailboxes;
#pragma omp parallel num_threads(threads)
    job.work(omp_get_thread_num(), omp_get_num_threads());
  } else
#endif
  {
    job.work(0, 1);
  }
  if (job.failures) return job.failures == int(Status::kBadLabel) ? Status::kBadLabel : Status::kOutOfMemory;
  if (call.total) {
    double total = 0, weight = 0;
    for (int chunk = 0; chunk < job.chunks; ++chunk) total += job.totals[chunk], weight += job.weights[chunk];
    write_total(call, total, weight);
  }
  return Status::kDone;
}

}  // namespace uq
