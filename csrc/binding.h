// Turns Python's description of a pass (uqkernels/runtime/layout.py) into a Call.
#pragma once

#include <pybind11/pybind11.h>

#include <cmath>
#include <string>
#include <type_traits>
#include <vector>

#include "generated/parser.h"
#include "ops/all.h"

namespace uq {

namespace py = pybind11;

class Binding {
 public:
  int op;  // a position in AllOps
  OpInfo info;
  Call call{};

  Binding(const py::object& given, const py::dict& options) {
    find(given.attr("op").attr("name").cast<std::string>(), AllOps{});
    const py::tuple rows = given.attr("rows");
    for (int axis = 0; axis < kRowAxes; ++axis) call.rows[axis] = rows[axis].cast<int64_t>();
    call.members = given.attr("members").cast<int64_t>();
    call.classes = given.attr("classes").cast<int64_t>();
    call.inv_members = 1.0f / float(call.members);
    call.inv_classes = 1.0f / float(call.classes);
    call.stats = given.attr("stats_per_row").cast<int>();
    call.backward = py::len(given.attr("gradients")) > 0;
    call.saved = to_view(given.attr("saved"));
    read_operands(given.attr("inputs"), 0, kFirstOutput);
    read_operands(given.attr("outputs"), kFirstOutput, kFirstGradient);
    read_operands(given.attr("gradients"), kFirstGradient, kOperands);
    read_options(options);
    derive_options(options);
    // The schedule writes a reduced loss, not the op.
    if (reduces()) call.operands[kFirstOutput] = {};
  }

  bool reduces() const { return !call.backward && call.options.reduction != Reduction::kNone; }

  // `values` has a tensor, a float or None for each operand, and last the saved statistics.
  Call bind(const py::list& values) const {
    if (values.size() != order_.size() + 1) throw std::runtime_error("wrong number of operands");
    Call bound = call;
    for (size_t i = 0; i < order_.size(); ++i) {
      View& view = bound.operands[order_[i]];
      if (view.in_memory()) view.data = to_address(values[i], size_of(view.dtype));
      if (view.dtype == Dtype::kNumber) view.number = values[i].cast<float>();
      if (order_[i] == kFirstOutput && reduces())
        bound.total = reinterpret_cast<float*>(to_address(values[i], 4));
    }
    const bool reduced = call.options.reduction != Reduction::kNone;
    if (call.stats > 0 || reduced) bound.saved.data = to_address(values[order_.size()], 4);
    if (reduced)
      bound.mean_factor = reinterpret_cast<float*>(bound.saved.data) + call.stats * call.row_count();
    return bound;
  }

 private:
  std::vector<int> order_;  // the operand that each of `values` is

  template <class... Ops>
  void find(const std::string& name, OpList<Ops...>) {
    op = 0;
    for (const OpInfo& candidate : {kInfoOf<Ops>...}) {
      info = candidate;
      if (name == candidate.name) return;
      ++op;
    }
    throw std::runtime_error("no compiled kernel is called " + name + "; rebuild uqkernels");
  }

  static char* to_address(py::handle value, int alignment) {
    static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    const auto pointer =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(value.ptr(), data_ptr.ptr()));
    if (!pointer) throw py::error_already_set();
    const auto address = pointer.cast<uintptr_t>();
    if (address == 0) throw py::value_error("an input's storage has been freed");
    if (address % alignment) throw py::value_error("an input's storage is not aligned to its element size");
    return reinterpret_cast<char*>(address);
  }

  template <class Enum>
  static Enum to_enum(const std::string& what, const std::string& value, Choices choices) {
    int position = 0;
    for (const char* choice : choices) {
      if (value == choice) return Enum(position);
      ++position;
    }
    throw py::value_error("no compiled kernel knows the " + what + " '" + value + "'");
  }

  static Dtype to_dtype(py::handle dtype) {
    if (dtype.is_none()) return Dtype::kNumber;
    const std::string name = py::str(dtype);
    const std::pair<const char*, Dtype> known[] = {
        {"torch.float32", Dtype::kFloat32}, {"torch.bfloat16", Dtype::kBfloat16},
        {"torch.float16", Dtype::kFloat16}, {"torch.bool", Dtype::kUint8},
        {"torch.uint8", Dtype::kUint8},     {"torch.int8", Dtype::kInt8},
        {"torch.int16", Dtype::kInt16},     {"torch.int32", Dtype::kInt32},
        {"torch.int64", Dtype::kInt64}};
    for (const auto& [candidate, value] : known) {
      if (name == candidate) return value;
    }
    throw py::value_error("no compiled kernel reads " + name);
  }

  // Python counts strides in elements, and a View in bytes.
  static View to_view(py::handle given) {
    View view{};
    view.dtype = to_dtype(given.attr("dtype"));
    const int size = size_of(view.dtype);
    const py::tuple rows = given.attr("rows");
    for (int axis = 0; axis < kRowAxes; ++axis) view.row[axis] = size * rows[axis].cast<int64_t>();
    view.member = size * given.attr("member").cast<int64_t>();
    view.klass = size * given.attr("klass").cast<int64_t>();
    view.per_class = given.attr("per_class").cast<bool>();
    return view;
  }

  void read_operands(const py::tuple& views, int first, int end) {
    if (int(views.size()) > end - first)
      throw py::value_error(std::string(info.name) + " has too many operands");
    int operand = first;
    for (py::handle view : views) {
      if (!view.is_none()) call.operands[operand] = to_view(view);
      order_.push_back(operand);
      ++operand;
    }
  }

  void read_options(const py::dict& given) {
    call.options.reduction = Reduction::kNone;  // of an op that has no such option
    for (const auto item : given) {
      const auto name = item.first.cast<std::string>();
      bool known = false;
      for_each_option(call.options, [&](const char* candidate, auto& field, Choices choices) {
        if (name != candidate) return;
        using Field = std::decay_t<decltype(field)>;
        if constexpr (std::is_enum_v<Field>) {
          field = to_enum<Field>(name, item.second.template cast<std::string>(), choices);
        } else {
          field = item.second.template cast<Field>();
        }
        known = true;
      });
      if (!known) throw py::value_error("no compiled kernel knows the option '" + name + "'");
    }
    if (int(given.size()) != info.options) {
      throw py::value_error(std::string(info.name) + " takes " + std::to_string(info.options) + " options");
    }
  }

  void derive_options(const py::dict& given) {
    const auto exact = [&](const char* name) {
      return given.contains(name) ? given[name].cast<double>() : 0.0;
    };
    const double classes = double(call.classes), smoothing = exact("label_smoothing");
    Options& options = call.options;
    options.beta_complement = float(1 - exact("beta"));
    options.log_classes = float(std::log(classes));
    options.log_members = float(std::log(double(call.members)));
    options.label_kept = float(1 - smoothing);
    options.label_floor = float(smoothing / classes);
    options.uniform_kl_constant = float((classes - 1) * (std::log(classes) - 1) - std::lgamma(classes));
  }
};

// Each module has its own Kernel, derived from Binding.
template <class Kernel>
py::class_<Kernel> define_kernel(py::module_& module) {
  module.attr("fingerprint") = kFingerprint;
  return py::class_<Kernel>(module, "Kernel", py::module_local())
      .def(py::init<const py::object&, const py::dict&>());
}

}  // namespace uq
