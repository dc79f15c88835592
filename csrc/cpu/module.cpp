// The Python module uqkernels._cpu.
#include <atomic>
#include <cstdlib>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "binding.h"
#include "cpu/glance.h"
#include "cpu/launch.h"

namespace uq {
namespace {

struct InstructionSet {
  const char* name;
  Status (*launch)(int, const Call&, int);
};

// Those that this processor has, fastest first.
const std::vector<InstructionSet>& supported() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", launch_avx512});
    }
    if (avx2) found.push_back({"avx2", launch_avx2});
#endif
    found.push_back({"baseline", launch_baseline});
    return found;
  }();
  return sets;
}

std::atomic<const InstructionSet*> selected;

void select_instruction_set(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : supported()) {
    if (name == set.name) return selected.store(&set);
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw py::value_error("UQKERNELS_CPU_ISA must be one of this processor's (" + names + "), got " + name);
}

// Faulting in a large fresh output 4 KB at a time takes longer than computing it.
void ask_for_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void prepare_outputs(const Call& call) {
  for (int operand = 0; operand < kOperands; ++operand) {
    const View& view = call.operands[operand];
    if (!view.in_memory() || !call.writes(operand)) continue;
    int64_t bytes = (call.members - 1) * view.member + (call.classes - 1) * view.klass;
    for (int axis = 0; axis < kRowAxes; ++axis) bytes += (call.rows[axis] - 1) * view.row[axis];
    ask_for_huge_pages(reinterpret_cast<uintptr_t>(view.data), bytes);
  }
}

struct Kernel : Binding {
  bool glances;

  Kernel(const py::object& given, const py::dict& options)
      : Binding(given, options), glances(options.contains("clip") && !call.backward) {}

  // True if Python should look at the inputs: a label was out of range, or evidence may be lacking.
  bool run(const py::list& values, int threads) const {
    const Call bound = bind(values);
    const py::gil_scoped_release release;
    prepare_outputs(bound);
    const Status status = selected.load()->launch(op, bound, threads);
    if (status == Status::kOutOfMemory) throw std::bad_alloc();
    return status == Status::kBadLabel || (glances && may_lack_evidence(bound));
  }
};

}  // namespace
}  // namespace uq

PYBIND11_MODULE(_cpu, module) {
  using namespace uq;
  const char* wanted = std::getenv("UQKERNELS_CPU_ISA");
  select_instruction_set(wanted && *wanted ? wanted : supported().front().name);
  define_kernel<Kernel>(module).def("run", &Kernel::run);
  module.def("ask_for_huge_pages", ask_for_huge_pages);
  module.def("instruction_set", [] { return selected.load()->name; });
  module.def("select_instruction_set", select_instruction_set);
  module.def("instruction_sets", [] {
    py::list names;
    for (const InstructionSet& set : supported()) names.append(set.name);
    return names;
  });
}
