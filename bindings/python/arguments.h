// Reads the arguments that are not arrays. Each error names the op and the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>

#include "softlane/ops.h"

namespace softlane::python {

namespace nb = nanobind;

std::int64_t read_integer(std::string_view op, std::string_view name, nb::handle value);

double read_number(std::string_view op, std::string_view name, nb::handle value);

/// `dim`, or its other name `axis` if that is not None. `dim` must then be None or `unset`.
nb::handle dim_or_axis(std::string_view op, nb::handle dim, nb::handle axis, nb::handle unset);

/// One dim, which may be too large for any array.
std::int64_t read_dim(std::string_view op, nb::handle value);

/// One dim, or a tuple or list of them.
Dims read_dims(std::string_view op, nb::handle value);

/// A floating dtype of any library, or `otherwise` for None.
DType read_dtype(std::string_view op, nb::handle value, DType otherwise);

ops::Reduction read_reduction(std::string_view op, nb::handle value);

/// A real number, but no bool and no array, whose gradient would be lost.
double read_option(std::string_view op, std::string_view name, nb::handle value);

/// The `scale` of softmax or logsumexp. None is 1.
double read_scale(std::string_view op, nb::handle value);

/// True or False.
bool read_flag(std::string_view op, std::string_view name, nb::handle value);

/// From a softlane._loss.LossConfig, or a tuple of its fields. It sets none of the views.
ops::LossOptions read_loss_options(std::string_view op, nb::handle config);

/// Defines a function whose arguments are all positional, and may all be None.
template <class Result, class... Args>
void define(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(name, function, (void(sizeof(Args)), nb::arg().none())...);
}

}  // namespace softlane::python
