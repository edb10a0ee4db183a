// Builds and throws error messages.
#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>

#include "core/selection.h"
#include "softlane/error.h"
#include "softlane/view.h"

namespace softlane::core {

std::string text(std::string_view value);
std::string text(DType dtype);
std::string text(Device device);
/// As Python prints a tuple.
std::string text(const Dims& dims);
std::string text(double value);
std::string text(std::integral auto value) { return std::to_string(value); }

template <class... Parts>
std::string joined(const Parts&... parts) {
  return (text(parts) + ...);
}

/// Throws an E that reads "<op>: <parts>".
template <class E, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view op, const Parts&... parts) {
  throw E(joined(op, ": ", parts...));
}

/// Throws the IndexError for a `label` at `place`, such as "target[2]", that is out of range.
[[noreturn]] void fail_label(std::string_view op, std::string_view place, std::string_view label,
                             std::string_view logits, std::int64_t classes,
                             std::optional<std::int64_t> ignore_index);

/// Such as "sample".
std::string_view op_name(SelectionKind kind);

/// Throws the error for a fault. `where` is such as " in row 2", or empty. `when` follows the
/// op's name.
[[noreturn]] void fail_selection(SelectionKind kind, FoundFault found, std::string_view where,
                                 std::string_view when = "");

}  // namespace softlane::core
