#include "tensor_arguments.h"

#include <nanobind/stl/string.h>

#include <array>

#include "arguments.h"
#include "core/message.h"

namespace softlane::python {
namespace {

using core::fail;

constexpr std::array kTensorTypes = {DType::kFloat32,  DType::kFloat64, DType::kFloat16,
                                     DType::kBFloat16, DType::kInt64,   DType::kBool};

std::string name_of_type(nb::handle value) {
  const std::string module = nb::str(nb::getattr(value.type(), "__module__", nb::none())).c_str();
  return (module == "builtins" ? "" : module + ".") +
         nb::str(value.type().attr("__name__")).c_str();
}

bool is_sequence(nb::handle value) {
  return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
}

Index read_index(nb::handle value) {
  if (nb::isinstance<Tensor>(value)) return nb::cast<Tensor>(value);
  if (value.is_none()) return NewAxis{};
  if (value.ptr() == Py_Ellipsis) return Ellipsis{};
  if (PyBool_Check(value.ptr())) return Operand(value.ptr() == Py_True).tensor();
  if (PySlice_Check(value.ptr())) {
    Py_ssize_t start = 0;
    Py_ssize_t stop = 0;
    Py_ssize_t step = 0;
    if (PySlice_Unpack(value.ptr(), &start, &stop, &step) < 0) throw nb::python_error();
    return Slice{start, stop, step};
  }
  if (PySequence_Check(value.ptr()) != 0 && !PyUnicode_Check(value.ptr())) {
    return nb::cast<Tensor>(
        nb::module_::import_("softlane._tensor.creation").attr("index_tensor")(value));
  }
  if (PyIndex_Check(value.ptr()) == 0) {
    fail<IndexError>("index", "an index is of type ", name_of_type(value),
                     ", but must be an integer, a slice, None, ..., or a tensor or list of "
                     "integers or booleans");
  }
  const Py_ssize_t position = PyNumber_AsSsize_t(value.ptr(), PyExc_IndexError);
  if (position == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return position;
}

}  // namespace

nb::object kind(const char* name) {
  static const nb::handle kinds = nb::module_::import_("softlane._tensor.kinds").release();
  return kinds.attr(name);
}

const Tensor& read_tensor(std::string_view op, std::string_view name, nb::handle value) {
  if (nb::isinstance<Tensor>(value)) return nb::cast<const Tensor&>(value);
  fail<TypeError>(op, name, " is of type ", name_of_type(value),
                  ", but must be a Tensor; convert it with softlane.tensor()");
}

Tensor read_optional_tensor(std::string_view op, std::string_view name, nb::handle value) {
  return value.is_none() ? Tensor() : read_tensor(op, name, value);
}

std::vector<Tensor> read_tensors(std::string_view op, std::string_view name, nb::handle values) {
  std::vector<Tensor> tensors;
  for (const nb::handle value : values) tensors.push_back(read_tensor(op, name, value));
  return tensors;
}

std::optional<Operand> try_operand(nb::handle value) {
  if (nb::isinstance<Tensor>(value)) return nb::cast<const Tensor&>(value);
  if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (PyLong_Check(value.ptr())) {
    const std::int64_t number = PyLong_AsLongLong(value.ptr());
    if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    return number;
  }
  const nb::object number = kind("as_number")(value);
  return number.is_none() ? std::nullopt : try_operand(number);
}

Operand read_operand(std::string_view op, std::string_view name, nb::handle value) {
  if (std::optional<Operand> operand = try_operand(value)) return *std::move(operand);
  fail<TypeError>(op, name, " is of type ", name_of_type(value),
                  ", but must be a Tensor or a number");
}

Dims read_sizes(std::string_view op, nb::handle arguments) {
  if (nb::len(arguments) == 0)
    fail<TypeError>(op, "there is no shape, but one is needed; () is that of a single number");
  const nb::object first = arguments[0];
  Dims sizes;
  for (const nb::handle size :
       nb::len(arguments) == 1 && is_sequence(first) ? nb::handle(first) : arguments) {
    sizes.push_back(read_integer(op, "a size", size));
  }
  return sizes;
}

std::optional<DType> read_tensor_dtype(std::string_view op, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  for (const DType dtype : kTensorTypes) {
    if (to_python(dtype).is(value)) return dtype;
  }
  if (value.ptr() == reinterpret_cast<PyObject*>(&PyFloat_Type)) return DType::kFloat64;
  if (value.ptr() == reinterpret_cast<PyObject*>(&PyLong_Type)) return DType::kInt64;
  if (value.ptr() == reinterpret_cast<PyObject*>(&PyBool_Type)) return DType::kBool;
  fail<TypeError>(op, "dtype is ", nb::repr(value).c_str(),
                  ", but must be softlane's float16, bfloat16, float32, float64, int64 or bool");
}

std::optional<Device> read_device(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  const int gpu = nb::cast<int>(kind("gpu_of")(value));
  return gpu < 0 ? Device{} : Device{DeviceType::kCuda, gpu};
}

std::optional<Dims> read_optional_dims(std::string_view op, nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(read_dims(op, value));
}

std::vector<Index> read_indices(nb::handle value) {
  if (!PyTuple_Check(value.ptr())) return {read_index(value)};
  std::vector<Index> indices;
  for (const nb::handle part : value) indices.push_back(read_index(part));
  return indices;
}

nb::object to_python(DType dtype) {
  static std::array<nb::handle, static_cast<std::size_t>(DType::kBool) + 1> known;
  nb::handle& object = known.at(static_cast<std::size_t>(dtype));
  if (!object.is_valid())
    object = nb::object(kind("DTYPES")[nb::cast(core::text(dtype))]).release();
  return nb::borrow(object);
}

nb::object to_python(Device device) { return kind("device_named")(core::text(device)); }

nb::tuple to_python(const Dims& dims) {
  nb::list values;
  for (const std::int64_t value : dims) values.append(value);
  return nb::tuple(values);
}

nb::object to_python(const Tensor& x) {
  return x.defined() ? nb::cast(x, nb::rv_policy::copy) : nb::none();
}

}  // namespace softlane::python
