// PyTorch's tensors as views.
#pragma once

#include <optional>
#include <string_view>

#include "array.h"
#include "core/message.h"
#include "torch_abi.h"

namespace softlane::python::torch {

inline MutableView borrow_named(std::string_view op, std::string_view name, nb::handle tensor) {
  if (tensor.is_none()) core::fail<TypeError>(op, name, " is a NoneType, but must be a tensor");
  nb::dlpack::dltensor found;
  if (abi.exchange->borrow(tensor.ptr(), &found) != 0) throw nb::python_error();
  std::optional<MutableView> view = view_of(op, name, found, Role::kTensor);
  if (!view) {
    core::fail<TypeError>(op, name, " has dtype ", nb::str(tensor.attr("dtype")).c_str(),
                          ", but must have a floating one of 16 bits or more, or hold integers");
  }
  return *view;
}

inline MutableView borrow(nb::handle tensor) {
  return borrow_named("softlane.torch", "a tensor", tensor);
}

inline std::optional<MutableView> borrow_optional(nb::handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(borrow(tensor));
}

/// For the options of a selection.
inline View borrow_option(std::string_view name, nb::handle tensor, bool /*is_integer*/) {
  return borrow_named("softlane.torch", name, tensor);
}

/// A tensor that may be None, as the pointer that the ops take.
class Optional {
 public:
  explicit Optional(nb::handle tensor) : view_(borrow_optional(tensor)) {}
  const MutableView* operator*() const { return view_ ? &*view_ : nullptr; }

 private:
  std::optional<MutableView> view_;
};

/// Calls `work(context)`, without the GIL if `lead` is large.
template <class F>
nb::object run_with_torch(const View& lead, F&& work) {
  const Context context = context_for(lead.device());
  std::optional<nb::gil_scoped_release> release;
  if (lead.numel() >= kReleaseGilFrom) release.emplace();
  work(context);
  release.reset();
  return nb::none();
}

}  // namespace softlane::python::torch
