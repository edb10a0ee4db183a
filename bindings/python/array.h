// Python arrays as views, and new arrays for results.
//
// NumPy arrays go through NumPy's C API, which costs a tenth of DLPack and knows bfloat16. Anything
// unusual is first put in order by softlane._interop.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <optional>
#include <string_view>

#include "call.h"
#include "softlane/view.h"

namespace softlane::python {

namespace nb = nanobind;

/// Call once, before anything else here.
void import_numpy();

void define_array_functions(nb::module_& module);
void define_capsules(nb::module_& module);

bool holds_gil();

/// Whether Python has come to its exit handlers.
bool is_python_exiting();
void define_decoding_head(nb::module_& module);
void define_distillation_functions(nb::module_& module);
void define_head_functions(nb::module_& module);
void define_sampling_functions(nb::module_& module);

enum class Role {
  /// Read. Integers become float64.
  kValues,
  /// Read. Integers stay.
  kTarget,
  /// Read. Integers and booleans stay.
  kMask,
  /// Written.
  kOut,
  /// Shared with a tensor. Integers and booleans stay.
  kTensor,
};

/// Nothing if the array's dtype does not suit its role.
std::optional<MutableView> view_of(std::string_view op, std::string_view name,
                                   const nb::ndarray<nb::ro>& array, Role role);
std::optional<MutableView> view_of(std::string_view op, std::string_view name,
                                   const nb::dlpack::dltensor& array, Role role);

/// An object with DLPack's two methods, for a view whose memory `owner` keeps alive. Its
/// capsules go through finish_capsule before another library gets them.
nb::object export_view(const MutableView& view, nb::handle owner, bool is_read_only = false);

/// A view, and what keeps its memory alive.
class Array {
 public:
  /// Borrows the argument `name`.
  Array(Call& call, std::string_view name, nb::handle object, Role role = Role::kValues);

  /// A new array of the same kind and device as `like`. With the shape of `like` it takes its dim
  /// order too.
  Array(Call& call, const Array& like, DType dtype, const Dims& shape);

  const MutableView& view() const { return view_.value(); }

  /// The object to return, once the op has written to the view.
  nb::object result();

  /// The same, but a 0-D NumPy array becomes a scalar, as in NumPy's own reductions.
  nb::object reduced_result();

 private:
  bool borrow_numpy(nb::handle object, Role role);
  bool borrow_dlpack(std::string_view op, std::string_view name, nb::handle object, Role role);
  void borrow_from_gpu(Call& call, std::string_view name, nb::handle object, int device, Role role);
  void allocate_on_host(std::string_view op, const View& layout, const void* input);
  void allocate_on_gpu(Call& call, const View& layout);

  std::optional<MutableView> view_;
  /// What the view is of: a NumPy array or a GPU's memory, or else `imported_`.
  nb::object owner_;
  nb::ndarray<nb::ro> imported_;
  /// An array of another library, whose kind results take.
  nb::handle foreign_;
  /// The caller's `out`, or a result that its own library has allocated.
  nb::object out_;
};

/// Borrows the options of a selection that are arrays, for as long as it lives.
class Borrower {
 public:
  explicit Borrower(Call& call) : call_(call) {}

  View operator()(std::string_view name, nb::handle value, bool is_integer) {
    return arrays_.at(count_++)
        .emplace(call_, name, value, is_integer ? Role::kTarget : Role::kValues)
        .view();
  }

 private:
  Call& call_;
  std::array<std::optional<Array>, 12> arrays_;
  std::size_t count_ = 0;
};

}  // namespace softlane::python
