// An int8 copy of a weight, from which it proves an upper bound of each logit.
//
// With w a class's weights and h a hidden state, let v and g be their quantized forms. Then
//
//   h.w = g.v + h.(w - v) + (h - g).v  <=  g.v + |h| |w - v| + |h - g| |v|
//
// by Cauchy-Schwarz. A class's stored error also covers the rounding of the real product, which is
// at most a multiple of |h| |w|, and of the bound's own arithmetic.
//
// The hidden states of some models, such as GPT-2, all have a large common part, which makes |h|
// large. One of them is then made the *center*, and its real products are kept. Only what a hidden
// state has beside its multiple of the center needs a bound.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cpu/block_cache.h"
#include "cpu/screen_kernels.h"
#include "softlane/context.h"

namespace softlane::cpu {

template <class T>
core::StridedMatrix dense_rows(std::span<T> values, std::int64_t rows) {
  const std::int64_t columns = std::ssize(values) / rows;
  return {reinterpret_cast<std::byte*>(values.data()), dtype_of<T>(), rows, columns,
          columns * std::ptrdiff_t{sizeof(T)},         sizeof(T)};
}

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

  /// Makes a row that has passed bound() the center, and returns true, unless there is one. It
  /// lasts until the weight changes.
  bool center_on(const core::ProductOperand& hidden, const core::ProductOperand& weight,
                 const Context& context) const;

  std::size_t bytes() const {
    return blocks_.size() * (screen_block_bytes(features_) + sizeof(Block));
  }

 private:
  struct Block {
    std::uint64_t checksum = 0;
    /// As ScreenKernels::quantize returns it, or negative for a block that is not made yet.
    float norm = -1;
  };

  struct Center {
    std::vector<float> hidden;
    std::vector<float> products;
  };

  std::shared_ptr<const Center> center() const;

  /// The rows as floats, each padded to whole lines.
  std::vector<float> widened(const core::ProductOperand& hidden, const Context& context) const;

  /// Calls `f(first, end)` for runs of classes that are whole tiles, on threads.
  template <class F>
  void for_each_run(const Context& context, F f) const;

  std::int64_t classes_;
  std::int64_t features_;
  std::vector<Block> blocks_;
  float largest_norm_ = 0;
  MemoryBlock memory_;
  mutable std::mutex center_mutex_;
  mutable std::shared_ptr<const Center> center_;
};

}  // namespace softlane::cpu
