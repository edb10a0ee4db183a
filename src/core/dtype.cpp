#include "softlane/dtype.h"

#include <array>

#include "core/dispatch.h"

namespace softlane {

bool is_floating(DType dtype) { return dtype <= DType::kFloat64; }

std::size_t size_of(DType dtype) {
  if (dtype == DType::kBool) return 1;
  const auto size = []<class T>(std::type_identity<T>) { return sizeof(T); };
  return is_floating(dtype) ? core::with_floating(dtype, size) : core::with_integer(dtype, size);
}

std::string_view name_of(DType dtype) {
  static constexpr std::array<std::string_view, 13> kNames = {
      "float16", "bfloat16", "float32", "float64", "int8",   "int16", "int32",
      "int64",   "uint8",    "uint16",  "uint32",  "uint64", "bool"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

}  // namespace softlane
