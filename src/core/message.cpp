#include "core/message.h"

#include <array>
#include <cstdio>

namespace softlane::core {

std::string text(std::string_view value) { return std::string(value); }

std::string text(DType dtype) { return std::string(name_of(dtype)); }

std::string text(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string text(const Dims& dims) {
  std::string result = "(";
  for (const std::int64_t value : dims) {
    if (result.size() > 1) result += ", ";
    result += std::to_string(value);
  }
  return result + (dims.size() == 1 ? ",)" : ")");
}

std::string text(double value) {
  std::array<char, 32> buffer{};
  std::snprintf(buffer.data(), buffer.size(), "%.15g", value);
  return buffer.data();
}

void fail_label(std::string_view op, std::string_view place, std::string_view label,
                std::string_view logits, std::int64_t classes,
                std::optional<std::int64_t> ignore_index) {
  std::string valid = classes > 0 ? "0.." + text(classes - 1) : "";
  if (ignore_index)
    valid += (classes > 0 ? ", or ignore_index=" : "ignore_index=") + text(*ignore_index);
  fail<IndexError>(op, place, " is ", label, ", but ", logits, " has ", classes,
                   " classes (valid: ", valid.empty() ? "none" : valid, ")");
}

}  // namespace softlane::core
