// An array in memory that shows stray accesses: it lies against an unmapped page, and every byte
// between its elements is part of a NaN.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "softlane/view.h"

namespace softlane::test {

enum class Layout { kDense, kPaddedRows, kTransposed, kChannelsLast, kEveryOther, kReversed };

inline constexpr std::array<Layout, 6> kLayouts = {Layout::kDense,      Layout::kPaddedRows,
                                                   Layout::kTransposed, Layout::kChannelsLast,
                                                   Layout::kEveryOther, Layout::kReversed};

struct Placement {
  Layout layout = Layout::kDense;
  /// The bytes between the array and the unmapped page after it.
  int gap = 0;
  /// Against the unmapped page before it instead.
  bool at_start = false;
};

/// Values in row-major order.
using Values = std::vector<double>;

class Array {
 public:
  /// Without `values`, every element is NaN.
  Array(DType dtype, const Dims& shape, Placement placement = {}, const Values& values = {});

  const MutableView& view() const { return *view_; }
  operator const MutableView&() const { return *view_; }  // NOLINT(google-explicit-constructor)

  /// As stored, so rounded to the dtype.
  Values values() const;

  /// All of the memory, gaps included.
  std::string bytes() const;

  /// Whether no byte outside the elements has changed.
  bool gaps_are_intact() const;

 private:
  std::shared_ptr<std::byte> mapping_;
  std::byte* begin_;
  std::size_t size_;
  std::vector<std::byte*> elements_;
  std::unique_ptr<MutableView> view_;
};

}  // namespace softlane::test
