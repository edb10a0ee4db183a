// Python objects as the arguments of the tensor library, and its values as Python objects.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <vector>

#include "softlane/tensor.h"

namespace softlane::python {

namespace nb = nanobind;

/// A name of softlane._kinds, which has the classes `dtype`, `device` and `Size`.
nb::object kind(const char* name);

const Tensor& read_tensor(std::string_view op, std::string_view name, nb::handle value);
/// None is a tensor that is not defined.
Tensor read_optional_tensor(std::string_view op, std::string_view name, nb::handle value);
std::vector<Tensor> read_tensors(std::string_view op, std::string_view name, nb::handle values);

/// Nothing unless it is a tensor or a number.
std::optional<Operand> try_operand(nb::handle value);
Operand read_operand(std::string_view op, std::string_view name, nb::handle value);

/// Integers, or one sequence of them.
Dims read_sizes(std::string_view op, nb::handle arguments);

/// These take None for nothing.
std::optional<DType> read_tensor_dtype(std::string_view op, nb::handle value);
std::optional<Device> read_device(nb::handle value);
std::optional<Dims> read_optional_dims(std::string_view op, nb::handle value);

std::vector<Index> read_indices(nb::handle value);

nb::object to_python(DType dtype);
nb::object to_python(Device device);
nb::tuple to_python(const Dims& dims);
/// None if it is not defined.
nb::object to_python(const Tensor& x);

void define_tensor(nb::module_& module);
void define_tensor_functions(nb::module_& module);
void define_tensor_exchange(nb::module_& module);

}  // namespace softlane::python
