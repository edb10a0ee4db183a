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

std::string_view op_name(SelectionKind kind) {
  constexpr std::array<std::string_view, 4> kNames = {"sample", "filter_logits", "top_logprobs",
                                                      "top_logits"};
  return kNames.at(static_cast<std::size_t>(kind));
}

void fail_selection(SelectionKind kind, FoundFault found, std::string_view where,
                    std::string_view when) {
  const std::string op = text(op_name(kind)) + text(when);
  if (found.fault == RowFault::kLogits) {
    fail<ValueError>(op, "logits has NaN or +inf, or only -inf,", where,
                     ", but each row needs a finite largest logit");
  }
  if (found.fault == RowFault::kTemperature) {
    fail<ValueError>(op, "temperature is ", found.value, where, ", but must be ",
                     kind == SelectionKind::kSample ? "0 or " : "", "from 1e-18 to 1e+18");
  }
  if (found.fault == RowFault::kTopK) {
    fail<ValueError>(op, "top_k is ", found.value, where, ", but must be 0 (off) or more");
  }
  if (found.fault == RowFault::kHistory) {
    fail<IndexError>(op, "history has ", found.value, where, ", but logits has ", found.classes,
                     " classes (valid: 0..", found.classes - 1, ", or a negative one as padding)");
  }
  if (found.fault == RowFault::kRepetition) {
    fail<ValueError>(op, "repetition_penalty is ", found.value, where,
                     ", but must be from 1e-18 to 1e+18");
  }
  if (found.fault == RowFault::kFrequency || found.fault == RowFault::kPresence) {
    fail<ValueError>(op, found.fault == RowFault::kFrequency ? "frequency" : "presence",
                     "_penalty is ", found.value, where, ", but must be from -1e+18 to 1e+18");
  }
  fail<ValueError>(op, found.fault == RowFault::kTopP ? "top_p" : "min_p", " is ", found.value,
                   where, ", but must be from 0 to 1");
}

}  // namespace softlane::core
