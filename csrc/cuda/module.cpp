// The Python module uqkernels._cuda. Nothing here waits for the device, so CUDA graphs can capture it.
#include "binding.h"
#include "cuda/schedule.h"

namespace uq {
namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or it would be reported again
  throw std::runtime_error(std::string("uqkernels: CUDA error: ") + cudaGetErrorString(error));
}

template <bool kBackward>
KernelFunction kernel_with(Access access, int op) {
  if (access == Access::kFloat4) return kernel_for<Access::kFloat4, kBackward>(op);
  if (access == Access::kPacked8) return kernel_for<Access::kPacked8, kBackward>(op);
  return kernel_for<Access::kStrided4, kBackward>(op);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

class Kernel : Binding {
 public:
  using Binding::Binding;

  // Plans for aligned addresses and for others. Returns how many floats of workspace a run needs.
  int64_t plan(int index) {
    check(cudaSetDevice(index));
    const Device device{attribute(cudaDevAttrMultiProcessorCount, index),
                        attribute(cudaDevAttrCooperativeLaunch, index) != 0};
    int64_t floats = 0;
    for (const bool aligned : {false, true}) {
      const Access access = aligned ? widest_access(call) : Access::kStrided4;
      const Schedule schedule = Scheduler(call, info, device, access).with_grid([&](int threads, int bytes) {
        int blocks = 0;
        check(
            cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, entry(function(access)), threads, bytes));
        return blocks;
      });
      const int64_t mailboxes =
          schedule.split > 1 ? 2 * schedule.blocks * schedule.group_rows() * kMostSums : 0;
      floats = std::max(floats, partial_floats(schedule) + mailboxes);
      schedules_[aligned] = schedule;
    }
    return floats;
  }

  void run(const py::list& values, uintptr_t workspace, int index, uintptr_t stream_handle) const {
    Params params{bind(values), {}, reinterpret_cast<float*>(workspace), nullptr};
    const Schedule& schedule = params.schedule = schedules_[addresses_are_aligned(params.call)];
    params.mailboxes = params.partials + partial_floats(schedule);
    const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
    const void* const main = entry(function(schedule.access));
    const dim3 grid(schedule.blocks), block(schedule.threads);
    void* arguments[] = {&params};
    check(cudaSetDevice(index));
    check(schedule.split > 1
              ? cudaLaunchCooperativeKernel(main, grid, block, arguments, schedule.shared_bytes, stream)
              : cudaLaunchKernel(main, grid, block, arguments, schedule.shared_bytes, stream));
    if (partial_floats(schedule) == 0) return;
    const size_t scratch = 2 * kMostThreads * sizeof(float);
    check(cudaLaunchKernel(entry(total_kernel()), dim3(1), dim3(kMostThreads), arguments, scratch, stream));
  }

  // The plan for aligned addresses, for tests and for tuning.
  py::dict schedule() const {
    using namespace py::literals;
    const Schedule& s = schedules_[true];
    const char* const accesses[] = {"float4", "packed8", "strided4"};
    return py::dict("access"_a = accesses[int(s.access)], "threads"_a = s.threads, "blocks"_a = s.blocks,
                    "groups"_a = s.groups, "lanes"_a = s.lanes(), "across"_a = s.lane_shift > 0,
                    "split"_a = s.split, "cell"_a = 1 << s.cell_bits, "staged"_a = s.staged != 0);
  }

  static const void* entry(KernelFunction function) { return reinterpret_cast<const void*>(function); }

 private:
  Schedule schedules_[2] = {};

  KernelFunction function(Access access) const {
    return call.backward ? kernel_with<true>(access, op) : kernel_with<false>(access, op);
  }
  int64_t partial_floats(const Schedule& s) const { return reduces() && s.blocks > 1 ? 2 * s.blocks : 0; }
};

// Why the kernels cannot run on a device (an old driver, say, or no code for the card); empty if they can.
std::string problem(int index) {
  cudaFuncAttributes attributes;
  cudaError_t error = cudaSetDevice(index);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, Kernel::entry(total_kernel()));
  cudaGetLastError();
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace
}  // namespace uq

PYBIND11_MODULE(_cuda, module) {
  using namespace uq;
  define_kernel<Kernel>(module)
      .def("plan", &Kernel::plan)
      .def("run", &Kernel::run)
      .def("schedule", &Kernel::schedule);
  module.def("problem", problem);
  module.def("toolkit_version", [] {
    return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
  });
}
