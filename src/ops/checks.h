// The argument checks that the ops share. Each throws with the op's and the argument's name.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "core/layout.h"
#include "core/message.h"
#include "softlane/context.h"
#include "softlane/view.h"

namespace softlane::ops {

/// An argument and what the caller knows it as. One that was left out has no view.
struct Named {
  std::string_view name;
  const View* view;
};

template <class T>
const T* or_null(const std::optional<T>& view) {
  return view ? &*view : nullptr;
}

/// The set that `dims` names among the dims of `x`. A 0-D array accepts 0 and -1.
core::DimSet check_dims(std::string_view op, const Dims& dims, Named x);

/// `shape` without the dims in `reduced`, or with them set to 1.
Dims reduced_shape(const Dims& shape, core::DimSet reduced, bool keepdim);

/// The position of a flat row-major index, such as "[2, 0]".
std::string subscript(const Dims& shape, std::int64_t flat);

void check_floating(std::string_view op, std::initializer_list<Named> arguments);

/// `why` completes "..., but must be (2, 3), ".
template <class... Parts>
void check_shape(std::string_view op, Named argument, const Dims& shape, const Parts&... why) {
  if (argument.view != nullptr && argument.view->shape() != shape) {
    core::fail<ValueError>(op, argument.name, " has shape ", argument.view->shape(),
                           ", but must be ", shape, ", ", why...);
  }
}

/// A number in this range, and its inverse, are ordinary float32 numbers.
inline constexpr double kLeastScale = 1e-18;
inline constexpr double kMostScale = 1e18;

/// That an option lies in a range, which by default is that of a scale.
inline void check_range(std::string_view op, std::string_view name, double value,
                        double least = kLeastScale, double most = kMostScale) {
  if (!(value >= least && value <= most)) {
    core::fail<ValueError>(op, name, " is ", value, ", but must be from ", least, " to ", most);
  }
}

/// `argument` with the shape of `lead`, by NumPy's rules.
View broadcast(std::string_view op, Named argument, Named lead);

/// That the arguments are all on the device of the first, and that it can be used.
void check_devices(std::string_view op, std::initializer_list<Named> arguments,
                   const Context& context);

/// That writing `output` cannot change itself twice, nor any of `others`. It may be one of
/// `replaceable` exactly, as each of their elements is read before its place is written.
void check_overlap(std::string_view op, Named output, std::initializer_list<Named> replaceable,
                   std::initializer_list<Named> others = {});

/// Whether any of the arguments is float64.
bool any_double(std::initializer_list<const View*> views);

}  // namespace softlane::ops
