// An int8 copy of a weight, from which it proves an upper bound of each logit.
//
// With w a class's weights and h a hidden state, let v and g be their quantized forms. Then
//
//   h.w = g.v + h.(w - v) + (h - g).v  <=  g.v + |h| |w - v| + |h - g| |v|
//
// by Cauchy-Schwarz. A class's stored error also covers the rounding of the real product, which is
// at most a multiple of |h| |w|, and of the bound's own arithmetic.
#pragma once

#include <vector>

#include "cpu/block_cache.h"
#include "cpu/screen_kernels.h"
#include "softlane/context.h"

namespace softlane::cpu {

class Screen {
 public:
  /// Whether a weight is large enough, and has a dtype and a layout that can be screened.
  static bool suits(const core::ProductOperand& weight);

  /// The columns that a bias and a row of bounds need room for.
  static std::int64_t padded(std::int64_t classes) {
    return (classes + kScreenTileClasses - 1) / kScreenTileClasses * kScreenTileClasses;
  }

  /// It needs an update() before it is used. Throws MemoryError.
  Screen(std::int64_t classes, std::int64_t features);
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen() { free_block(memory_); }

  /// Reads the weight once, and makes again the blocks whose checksums have changed.
  void update(const core::ProductOperand& weight, const Context& context);

  /// Bounds the logits of a few rows. Returns false if they or the weight are too large, or have
  /// NaN. `bias` may be null.
  bool bound(const core::ProductOperand& hidden, const float* bias,
             const core::StridedMatrix& bounds, const Context& context) const;

  std::size_t bytes() const {
    return blocks_.size() * (screen_block_bytes(features_) + sizeof(Block));
  }

 private:
  struct Block {
    std::uint64_t checksum = 0;
    /// As ScreenKernels::quantize returns it, or negative for a block that is not made yet.
    float norm = -1;
  };

  /// Calls `f(first, end)` for runs of classes that are whole tiles, on threads.
  template <class F>
  void for_each_run(const Context& context, F f) const;

  std::int64_t classes_;
  std::int64_t features_;
  std::vector<Block> blocks_;
  float largest_norm_ = 0;
  MemoryBlock memory_;
};

}  // namespace softlane::cpu
