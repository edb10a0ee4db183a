// Reads a row's label, and records a label that is out of range for the host to raise later.
#pragma once

#include "cuda/kernels/elements.h"

namespace softlane::cuda {

struct Label {
  enum class Kind : std::uint8_t { kClass, kIgnored, kBad };

  /// The bits of a uint64 that is too large for it.
  std::int64_t value;
  Kind kind;
};

SOFTLANE_INLINE std::int64_t read_integer(const Line& line, std::int64_t index) {
  if (is_array_of<std::int64_t>(line)) [[likely]] {
    return device::load_global<std::int64_t>(line.data + index * line.axis.stride);
  }
  // The integer dtypes are the signed and then the unsigned ones, each by size.
  const int number = static_cast<int>(line.dtype) - static_cast<int>(DType::kInt8);
  const int bytes = 1 << (number % 4);
  const std::uint64_t bits = load_bits(line.data + offset_of(line.axis, index), bytes);
  const int unused = line.dtype < DType::kUInt8 ? 64 - 8 * bytes : 0;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

/// A uint64 above the largest int64 comes out as that.
SOFTLANE_INLINE std::int64_t read_index(const Line& line, std::int64_t index) {
  const std::int64_t value = read_integer(line, index);
  return value < 0 && line.dtype == DType::kUInt64 ? INT64_MAX : value;
}

SOFTLANE_INLINE double option(const RowOption<double>& given, std::int64_t row) {
  return given.line.data != nullptr ? read<double>(given.line, row) : given.number;
}

SOFTLANE_INLINE std::int64_t option(const RowOption<std::int64_t>& given, std::int64_t row) {
  return given.line.data != nullptr ? read_integer(given.line, row) : given.number;
}

SOFTLANE_INLINE Label read_label(const RowWeights& weights, std::int64_t row,
                                 std::int64_t classes) {
  const std::int64_t value = read_integer(weights.labels, row);
  const bool is_signed = weights.labels.dtype < DType::kUInt8;
  if (weights.ignored.exists && value == weights.ignored.label && (is_signed || value >= 0)) {
    return {value, Label::Kind::kIgnored};
  }
  return {value, value >= 0 && value < classes ? Label::Kind::kClass : Label::Kind::kBad};
}

/// Leaves the label for the host to find, unless another is waiting there. A trap would end every
/// later use of the device by this process.
SOFTLANE_INLINE void report_bad_label(LabelFault* fault, DType dtype, std::int64_t label,
                                      std::int64_t position, std::int64_t classes,
                                      Ignored ignored) {
  if (!device::claim(&fault->state, LabelFault::kNone, LabelFault::kWriting)) return;
  device::store_global(&fault->is_unsigned, dtype >= DType::kUInt8);
  device::store_global(&fault->label, label);
  device::store_global(&fault->position, position);
  device::store_global(&fault->classes, classes);
  device::store_global(&fault->ignored, ignored);
  device::store_global(&fault->of_row.fault, core::RowFault::kNone);
  device::publish(&fault->state, LabelFault::kWritten);
}

}  // namespace softlane::cuda
