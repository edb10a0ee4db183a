// An array in memory that shows stray accesses: it lies against an unmapped page, and every byte
// between its elements is part of a NaN. On a GPU it ends where its allocation ends.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "cuda/memory.h"
#include "softlane/view.h"

namespace softlane::test {

enum class Layout { kDense, kPaddedRows, kTransposed, kChannelsLast, kEveryOther, kReversed };

inline constexpr std::array<Layout, 6> kLayouts = {Layout::kDense,      Layout::kPaddedRows,
                                                   Layout::kTransposed, Layout::kChannelsLast,
                                                   Layout::kEveryOther, Layout::kReversed};

/// In elements.
Dims strides_for(const Dims& shape, Layout layout);

struct Placement {
  Layout layout = Layout::kDense;
  /// The bytes between the array and the unmapped page after it.
  int gap = 0;
  /// Against the unmapped page before it instead.
  bool at_start = false;
};

/// Values in row-major order.
using Values = std::vector<double>;

/// Whether SOFTLANE_TEST_DEVICE is "cuda".
bool tests_run_on_gpu();

/// The CPU, or else the current GPU.
Device test_device();

class Array {
 public:
  /// Without `values`, every element is NaN.
  Array(DType dtype, const Dims& shape, Placement placement = {}, const Values& values = {},
        Device device = test_device());

  const MutableView& view() const { return *view_; }
  operator const MutableView&() const { return *view_; }  // NOLINT(google-explicit-constructor)

  /// The first element, in every place of `shape`.
  View broadcast(const Dims& shape) const;

  /// Replaces the elements.
  void assign(const Values& values) const;

  /// As stored, so rounded to the dtype.
  Values values() const;

  /// All of the memory, gaps included.
  std::string bytes() const;

  /// Whether no byte outside the elements has changed.
  bool gaps_are_intact() const;

 private:
  void move_to(Device device, std::byte* lowest, std::byte* end);
  /// Brings what is on the device back to the mapping.
  void refresh() const;

  std::shared_ptr<std::byte> mapping_;
  std::byte* begin_;
  std::size_t size_;
  std::vector<std::byte*> elements_;
  std::unique_ptr<MutableView> view_;
  cuda::Buffer on_device_;
  /// The part of the mapping that it is a copy of.
  std::span<std::byte> mirrored_;
};

}  // namespace softlane::test
