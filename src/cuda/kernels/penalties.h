// Penalties and masks on a GPU. A block takes a row, and class c is always the work of thread
// c % threads. Each thread reads the whole history for its own classes, so none waits for another.
#pragma once

#include "cuda/kernels/labels.h"
#include "cuda/kernels/selection.h"

namespace softlane::cuda {

template <class Real>
struct Penalize {
  using Arguments = PenaltyArguments;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    SOFTLANE_NO_UNROLL
    for (std::int64_t row = device::block_index(); row < a.logits.rows;
         row += device::grid_blocks()) {
      auto* const x = reinterpret_cast<Real*>(a.logits.data + row * a.logits.row_stride);
      SOFTLANE_NO_UNROLL
      for (std::int64_t c = device::thread_index(); c < a.logits.columns;
           c += device::block_threads()) {
        device::store_global(x + c, masked(a, row, c, device::load_global<Real>(x + c)));
      }
      if (a.faults != nullptr) penalize(a, row, x);
    }
  }

 private:
  using V = Scalar<Real, Accuracy::kExact>;

  /// The penalties leave -inf as it is, so the bitmask may come before them.
  SOFTLANE_INLINE static Real masked(const Arguments& a, std::int64_t row, std::int64_t c, Real x) {
    const auto round = [&](const V& y) SOFTLANE_INLINE_LAMBDA {
      if (a.steps.rounding == DType::kBFloat16)
        return V(to_real<Real>(to_element<BFloat16>(y.lane[0])));
      if (a.steps.rounding == DType::kFloat16)
        return V(to_real<Real>(to_element<Float16>(y.lane[0])));
      return y;
    };
    if (!a.steps.is_identity()) x = core::after_steps(V(x), a.steps, false, round).lane[0];
    if (a.bias.first.data != nullptr) {
      x = core::with_addend<core::Addend::kMask>(
          x, element_of<Real>(a.bias, start_of(a.bias, row), c));
    }
    if (a.bitmask_words < 0) return x;
    const std::int64_t i = c / core::kClassesPerWord;
    const std::int64_t word =
        i < a.bitmask_words ? read_integer(a.bitmask, row * a.bitmask_words + i) : 0;
    return core::is_allowed(word, c) ? x : -core::infinity<Real>();
  }

  SOFTLANE_INLINE static void penalize(const Arguments& a, std::int64_t row, Real* x) {
    const core::Penalties penalties{option(a.repetition, row), option(a.frequency, row),
                                    option(a.presence, row)};
    const std::int64_t classes = a.logits.columns;
    std::uint32_t* const counts = a.counts + device::block_index() * classes;
    core::FoundFault found = core::fault_of(penalties);
    // The passes clear the counts, count, and apply each token's penalty once.
    SOFTLANE_NO_UNROLL
    for (int pass = 0; pass < 3; ++pass) {
      SOFTLANE_NO_UNROLL
      for (std::int64_t i = 0; i < a.history_length && found.fault == core::RowFault::kNone; ++i) {
        const std::int64_t token = read_index(a.history, row * a.history_length + i);
        if (token >= classes)
          found = {core::RowFault::kHistory, static_cast<double>(token), classes};
        // A block's threads are a power of two.
        const bool is_own = (token & (device::block_threads() - 1)) == device::thread_index();
        if (token < 0 || token >= classes || !is_own) continue;
        const auto count = pass == 0 ? 0 : device::load_global<std::uint32_t>(counts + token);
        device::store_global(counts + token, pass == 1 ? count + 1 : 0);
        if (pass == 2 && count > 0) {
          device::store_global(
              x + token, core::penalized(device::load_global<Real>(x + token), count, penalties));
        }
      }
    }
    if (device::thread_index() == 0) device::store_global(a.faults + row, found);
  }
};

}  // namespace softlane::cuda
