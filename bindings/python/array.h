// Python arrays as views, and new arrays for results.
//
// NumPy arrays go through NumPy's C API, which costs a tenth of DLPack and knows bfloat16. Anything
// unusual is first put in order by softlane._interop.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "softlane/view.h"

namespace softlane::python {

namespace nb = nanobind;

/// Call once, before anything else here.
void import_numpy();

/// The module softlane._interop.
nb::module_ interop();

enum class Role {
  /// Read. Integers become float64.
  kValues,
  /// Read. Integers stay.
  kTarget,
  /// Written.
  kOut,
};

/// A view, and what keeps its memory alive.
class Array {
 public:
  /// Borrows the argument `name` of `op`.
  Array(std::string_view op, std::string_view name, nb::handle object, Role role = Role::kValues);

  /// A new array of the same kind as `like`. With the shape of `like` it takes its dim order too.
  Array(std::string_view op, const Array& like, DType dtype, const Dims& shape);

  const MutableView& view() const { return *view_; }

  /// The object to return, once the op has written to the view.
  nb::object result();

  /// The same, but a 0-D NumPy array becomes a scalar, as in NumPy's own reductions.
  nb::object reduced_result();

 private:
  bool borrow_numpy(nb::handle object, Role role);
  bool borrow_dlpack(std::string_view op, std::string_view name, nb::handle object, Role role);

  std::optional<MutableView> view_;
  /// The NumPy array that the view is of, unless it is of `imported_`.
  nb::object numpy_;
  nb::ndarray<nb::ro> imported_;
  /// An array of another library, whose kind results take.
  nb::handle foreign_;
  /// The caller's `out`.
  nb::handle out_;
};

}  // namespace softlane::python
