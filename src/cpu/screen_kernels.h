// The layout of a weight's int8 copy, and what the kernels that make and scan it are given.
//
// A *block* holds 16 classes. It is a cache line for each four features, in which each class has
// four bytes, then a line of the classes' scales, and a line of their errors.
#pragma once

#include "core/lanes.h"
#include "core/product.h"

namespace softlane::core {
struct OutputSteps;
}  // namespace softlane::core

namespace softlane::cpu {

inline constexpr int kScreenBlockClasses = 16;
inline constexpr int kScreenLineBytes = 64;
inline constexpr int kScreenLineFeatures = 4;
/// The scan takes whole tiles, so the copy, the bias and the bounds are padded to this many
/// classes.
inline constexpr int kScreenTileClasses = 4 * kScreenBlockClasses;

/// Within this range no step of a bound overflows, and none that matters underflows. A larger
/// weight or hidden state is not screened, and the scale of a smaller one is raised.
inline constexpr float kMostScreened = 0x1p40F;
inline constexpr float kLeastScreenScale = 0x1p-60F;

/// Twice what a float32 sum of so many terms can be off by, in any order and relative to the sum of
/// their magnitudes, with room for the few roundings around it.
SOFTLANE_INLINE float roundoff_of(std::int64_t terms) {
  return static_cast<float>(terms + 32) * 0x1p-23F;
}

/// The lines of a block, without its scales and errors.
SOFTLANE_INLINE std::int64_t screen_lines(std::int64_t features) {
  return (features + kScreenLineFeatures - 1) / kScreenLineFeatures;
}

SOFTLANE_INLINE std::int64_t screen_block_bytes(std::int64_t features) {
  return (screen_lines(features) + 2) * kScreenLineBytes;
}

/// One hidden state h, as `step` times 16-bit integers. With q a class's bytes, its product is at
/// most scale (step integers.q + slack) + error norm + floor.
struct ScannedRow {
  /// Two words for each line: its first and third features, and then its second and fourth.
  const std::uint32_t* words;
  float step;
  float slack;
  float norm;
  float floor;
  /// The multiple of the center that has been taken from h. Its products are added back.
  float centers;
  float* bounds;
};

struct ScanTask {
  const std::byte* blocks;
  std::int64_t features;
  std::int64_t first_class;
  std::int64_t end_class;
  const ScannedRow* rows;
  std::int64_t row_count;
  /// Either may be null.
  const float* center_products;
  const float* bias;
  bool has_vnni;
};

struct ScreenKernels {
  /// Of the values of a block's classes.
  std::uint64_t (*checksum)(const core::ProductOperand& classes);
  /// Writes their block. Returns the largest norm of a class's bytes, or infinity if a value is too
  /// large or no number.
  float (*quantize)(const core::ProductOperand& classes, std::byte* block);
  void (*scan)(const ScanTask& task);
  /// Takes a dense row through the steps, in place.
  void (*take_steps)(const core::StridedMatrix& row, const core::OutputSteps& steps, bool is_bound);
};

}  // namespace softlane::cpu
