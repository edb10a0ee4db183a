// Penalties and masks on a GPU. A block takes a piece of a row. Its threads share the history
// between them, and count the piece's tokens in shared memory.
#pragma once

#include "cuda/kernels/fast_math.h"
#include "cuda/kernels/labels.h"
#include "cuda/kernels/team.h"

namespace softlane::cuda {

template <class Real>
struct Penalize {
  using Arguments = PenaltyArguments;
  static constexpr int kBlocksPerMultiprocessor = 2;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(kMostThreads, 1);
    const std::int64_t classes = a.logits.columns;
    const std::int64_t pieces = (classes + Arguments::kPieceSize - 1) / Arguments::kPieceSize;
    SOFTLANE_NO_UNROLL
    for (std::int64_t piece = device::block_index(); piece < a.logits.rows * pieces;
         piece += device::grid_blocks()) {
      const std::int64_t row = piece / pieces;
      const std::int64_t first = (piece - row * pieces) * Arguments::kPieceSize;
      const core::Penalties penalties{option(a.repetition, row), option(a.frequency, row),
                                      option(a.presence, row)};
      core::FoundFault found = core::fault_of(penalties);
      Raw counts{};
      if (a.history_length > 0) counts = count_tokens(a, team, row, first, found);
      if (a.faults != nullptr && first == 0 && team.rank() == 0) {
        device::store_global(a.faults + row, found);
      }
      auto* const x = reinterpret_cast<Real*>(a.logits.data + row * a.logits.row_stride);
      SOFTLANE_UNROLL
      for (int i = 0; i < Raw::kWords; ++i) {
        const std::int64_t c = first + team.rank() + i * kMostThreads;
        if (c >= classes) break;
        const Real y = masked(a, row, c, device::load_global<Real>(x + c));
        device::store_global(
            x + c, counts.word[i] > 0 ? core::penalized(y, counts.word[i], penalties) : y);
      }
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

  /// Returns the counts of this thread's classes, which lie side by side in shared memory. The
  /// first warp also learns of the first token that is no class.
  SOFTLANE_INLINE static Raw count_tokens(const Arguments& a, Team& team, std::int64_t row,
                                          std::int64_t first, core::FoundFault& found) {
    static_assert(Arguments::kPieceSize == Raw::kWords * kMostThreads);
    const auto counts_of = [](int thread) {
      return device::shared_start() + kExchangeBytes + thread * kPackBytes;
    };
    const auto token_at = [&](std::int64_t i) SOFTLANE_INLINE_LAMBDA {
      return read_index(a.history, row * a.history_length + i);
    };
    device::store_shared(counts_of(team.rank()), Raw{});
    device::sync_block();
    std::int64_t first_bad = a.history_length;
    SOFTLANE_NO_UNROLL
    for (std::int64_t i = team.rank(); i < a.history_length; i += kMostThreads) {
      const std::int64_t token = token_at(i);
      if (token >= a.logits.columns && i < first_bad) first_bad = i;
      if (token < first || token >= first + Arguments::kPieceSize) continue;
      const auto own = static_cast<int>(token - first);
      device::add_shared(counts_of(own % kMostThreads) + own / kMostThreads * 4, 1);
    }
    // Its barrier also completes the counts.
    team.reduce(first_bad, [](std::int64_t& x, std::int64_t other) { x = other < x ? other : x; });
    if (first_bad < a.history_length && found.fault == core::RowFault::kNone) {
      found = {core::RowFault::kHistory, static_cast<double>(token_at(first_bad)),
               a.logits.columns};
    }
    return device::load_shared(counts_of(team.rank()));
  }
};

}  // namespace softlane::cuda
