#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <string>

#include "array.h"
#include "core/message.h"

namespace softlane::python {
namespace {

using core::fail;

std::string describe(nb::handle value) { return nb::repr(value).c_str(); }

/// `E` is thrown for an integer beyond 64 bits.
template <class E>
std::int64_t read_index(std::string_view op, std::string_view name, nb::handle value) {
  const nb::object index =
      nb::steal(PyBool_Check(value.ptr()) ? nullptr : PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    PyErr_Clear();
    fail<TypeError>(op, name, " is ", describe(value), ", but must be an integer");
  }
  int overflow = 0;
  const std::int64_t result = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow != 0) fail<E>(op, name, " is ", describe(value), ", but must fit in 64 bits");
  return result;
}

}  // namespace

std::int64_t read_integer(std::string_view op, std::string_view name, nb::handle value) {
  return read_index<ValueError>(op, name, value);
}

ops::DistillationOptions read_distillation_options(std::string_view op, nb::handle config) {
  const auto cap = [&](std::string_view name, const nb::object& value) {
    return value.is_none() ? std::nullopt : std::optional(read_option(op, name, value));
  };
  return {.beta = read_option(op, "beta", config[0]),
          .temperature = read_option(op, "temperature", config[1]),
          .softcap = cap("softcap", config[2]),
          .teacher_softcap = cap("teacher_softcap", config[3]),
          .reduction = read_reduction(op, config[4]),
          .scale = read_option(op, "scale", config[5]),
          .teacher_scale = read_option(op, "teacher_scale", config[6])};
}

ops::HeadOptions read_head_options(std::string_view op, nb::handle memory_budget,
                                   nb::handle num_classes) {
  const auto size = [&](std::string_view name, nb::handle value) {
    return value.is_none() ? std::nullopt : std::optional(read_integer(op, name, value));
  };
  const auto check_signals = [] {
    const nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return {.memory_budget = size("memory_budget", memory_budget),
          .num_classes = size("num_classes", num_classes),
          .between_chunks = check_signals};
}

ops::ScoreOptions read_score_options(std::string_view op, nb::handle config) {
  const ops::LossOptions all = read_loss_options(op, config);
  return {.ignore_index = all.ignore_index, .softcap = all.softcap, .temperature = all.temperature};
}

std::int64_t read_seed(std::string_view op, std::string_view name, nb::handle value) {
  std::uint64_t bits = 0;
  const bool is_unsigned =
      !PyBool_Check(value.ptr()) && PyIndex_Check(value.ptr()) && nb::try_cast(value, bits);
  return is_unsigned ? static_cast<std::int64_t>(bits) : read_integer(op, name, value);
}

bool has_values(nb::handle value) {
  if (PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr())) return false;
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()) ||
         nb::hasattr(value, "__dlpack__");
}

double read_number(std::string_view op, std::string_view name, nb::handle value) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    fail<TypeError>(op, name, " is ", describe(value), ", but must be a number");
  }
  return result;
}

nb::handle dim_or_axis(std::string_view op, nb::handle dim, nb::handle axis, nb::handle unset) {
  if (axis.is_none()) return dim;
  if (!dim.is_none() && !dim.equal(unset)) {
    fail<TypeError>(op, "dim is ", describe(dim), " and axis is ", describe(axis),
                    ", but they are two names for one argument; pass only one");
  }
  return axis;
}

std::int64_t read_dim(std::string_view op, nb::handle value) {
  return read_index<IndexError>(op, "dim", value);
}

Dims read_dims(std::string_view op, nb::handle value) {
  if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) return read_dim(op, value);
  if (nb::len(value) > kMaxRank) {
    fail<ValueError>(op, "dim has ", nb::len(value), " entries, but may have at most ", kMaxRank);
  }
  Dims dims;
  for (const nb::handle dim : value) dims.push_back(read_dim(op, dim));
  return dims;
}

DType read_dtype(std::string_view op, nb::handle value, DType otherwise) {
  if (value.is_none()) return otherwise;
  const nb::object name = interop().attr("dtype_name")(value);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    if (nb::cast<std::string_view>(name) == name_of(dtype)) return dtype;
  }
  fail<TypeError>(op, "dtype is ", describe(value),
                  ", but must be float16, bfloat16, float32 or float64");
}

ops::Reduction read_reduction(std::string_view op, nb::handle value) {
  std::string_view name;
  if (nb::try_cast(value, name)) {
    if (name == "mean") return ops::Reduction::kMean;
    if (name == "sum") return ops::Reduction::kSum;
    if (name == "none") return ops::Reduction::kNone;
  }
  fail<ValueError>(op, "reduction is ", describe(value), ", but must be 'none', 'sum' or 'mean'");
}

double read_option(std::string_view op, std::string_view name, nb::handle value) {
  const bool is_real = PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr()) ||
                       (!PyBool_Check(value.ptr()) &&
                        nb::isinstance(value, nb::module_::import_("numbers").attr("Real")));
  if (!is_real) {
    fail<TypeError>(op, name, " is a ", nb::str(value.type().attr("__name__")).c_str(),
                    ", but must be a number");
  }
  return read_number(op, name, value);
}

double read_scale(std::string_view op, nb::handle value) {
  return value.is_none() ? 1 : read_option(op, "scale", value);
}

bool read_flag(std::string_view op, std::string_view name, nb::handle value) {
  if (!PyBool_Check(value.ptr())) {
    fail<TypeError>(op, name, " is ", describe(value), ", but must be True or False");
  }
  return value.is(Py_True);
}

ops::LossOptions read_loss_options(std::string_view op, nb::handle config) {
  const auto fields = nb::cast<nb::tuple>(config);
  std::size_t position = 0;
  const auto next = [&]() -> nb::handle { return PyTuple_GetItem(fields.ptr(), position++); };
  if (fields.size() != 7) fail<TypeError>(op, "the options must be a LossConfig");
  ops::LossOptions options;
  options.ignore_index = read_integer(op, "ignore_index", next());
  options.reduction = read_reduction(op, next());
  options.label_smoothing = read_number(op, "label_smoothing", next());
  if (const nb::handle dim = next(); !dim.is_none()) options.dim = read_dim(op, dim);
  if (const nb::handle cap = next(); !cap.is_none()) {
    options.softcap = read_option(op, "softcap", cap);
  }
  options.temperature = read_option(op, "temperature", next());
  options.z_loss = read_option(op, "z_loss", next());
  return options;
}

}  // namespace softlane::python
