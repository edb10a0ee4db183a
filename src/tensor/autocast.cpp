#include <array>

#include "core/message.h"
#include "softlane/autograd.h"

namespace softlane {

namespace {
thread_local std::array<std::optional<DType>, 2> autocast_dtypes;
}

std::optional<DType> autocast_dtype(DeviceType type) {
  return autocast_dtypes.at(static_cast<std::size_t>(type));
}

void set_autocast_dtype(DeviceType type, std::optional<DType> dtype) {
  if (dtype && *dtype != DType::kFloat16 && *dtype != DType::kBFloat16) {
    core::fail<TypeError>("autocast", "dtype is ", *dtype, ", but must be float16 or bfloat16");
  }
  autocast_dtypes.at(static_cast<std::size_t>(type)) = dtype;
}

}  // namespace softlane
