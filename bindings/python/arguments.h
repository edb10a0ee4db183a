// Reads the arguments that are not arrays. Each error names the op and the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>

#include "softlane/head.h"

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

/// From a softlane._distillation.DistillationConfig, or a tuple of its fields.
ops::DistillationOptions read_distillation_options(std::string_view op, nb::handle config);

/// Either may be None. The head looks for Ctrl-C between its chunks.
ops::HeadOptions read_head_options(std::string_view op, nb::handle memory_budget,
                                   nb::handle num_classes);

/// From a LossConfig, of which it takes the options that scores have.
ops::ScoreOptions read_score_options(std::string_view op, nb::handle config);

/// An integer's low 64 bits, for one from -2^63 to 2^64 - 1.
std::int64_t read_seed(std::string_view op, std::string_view name, nb::handle value);

/// Whether an option is a list or an array, and not a number.
bool has_values(nb::handle value);

/// `borrow(name, value, is_integer)` returns the view of an option that is an array.
template <class T, class Borrow>
ops::PerRow<T> read_per_row(std::string_view op, std::string_view name, nb::handle value,
                            Borrow& borrow) {
  if (has_values(value)) return View(borrow(name, value, std::is_integral_v<T>));
  if constexpr (std::is_integral_v<T>) {
    return name == "top_k" ? read_integer(op, name, value) : read_seed(op, name, value);
  } else {
    return read_option(op, name, value);
  }
}

/// From a sequence of the first four fields of Filters, or of all, in their order. None turns one
/// off.
template <class Borrow>
ops::Filters read_filters(std::string_view op, nb::handle fields, Borrow& borrow) {
  ops::Filters filters;
  const auto read = [&]<class T>(std::string_view name, nb::handle value, ops::PerRow<T>& filter) {
    if (!value.is_none()) filter = read_per_row<T>(op, name, value, borrow);
  };
  read("temperature", fields[0], filters.temperature);
  read("top_k", fields[1], filters.top_k);
  read("top_p", fields[2], filters.top_p);
  read("min_p", fields[3], filters.min_p);
  if (nb::len(fields) == 4) return filters;
  const auto array = [&](std::string_view name, nb::handle value, bool is_integer) {
    return value.is_none() ? std::nullopt : std::optional<View>(borrow(name, value, is_integer));
  };
  filters.logit_bias = array("logit_bias", fields[4], false);
  filters.history = array("history", fields[5], true);
  read("repetition_penalty", fields[6], filters.repetition_penalty);
  read("frequency_penalty", fields[7], filters.frequency_penalty);
  read("presence_penalty", fields[8], filters.presence_penalty);
  filters.bitmask = array("bitmask", fields[9], true);
  return filters;
}

template <class Borrow>
ops::Randomness read_randomness(nb::handle seed, nb::handle offset, Borrow& borrow) {
  return {read_per_row<std::int64_t>("sample", "seed", seed, borrow),
          read_per_row<std::int64_t>("sample", "offset", offset, borrow)};
}

/// Defines a function whose arguments are all positional, and may all be None.
template <class Result, class... Args>
void define(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(name, function, (void(sizeof(Args)), nb::arg().none())...);
}

}  // namespace softlane::python
