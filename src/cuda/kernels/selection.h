// Sampling on a GPU. A block or a cluster holds a row on the chip, and searches it there.
#pragma once

#include "cuda/kernels/labels.h"
#include "cuda/kernels/selection_row.h"
#include "cuda/tuning.h"

namespace softlane::cuda {

SOFTLANE_INLINE void write_pick(const PickArguments& a, std::int64_t row, std::int64_t i,
                                std::int64_t token, double value) {
  // As a double, which may lie anywhere and keeps its bits.
  store_real(start_of(a.tokens, row) + i * a.tokens.stride, DType::kFloat64,
             core::bits_as<double>(token));
  if (a.values.first.data == nullptr) return;
  store_real(start_of(a.values, row) + i * a.values.stride, a.values.first.dtype, value);
}

template <class T>
class Select {
  using V = Pack<T>;
  using Real = typename V::Real;
  using Kind = core::SelectionKind;

 public:
  using Arguments = SelectionArguments;
  static constexpr int kBlocksPerMultiprocessor = std::is_same_v<Real, double> ? 1 : 2;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(a.geometry.team, a.geometry.cluster);
    if (team.is_cluster()) team.open_mailboxes(a.geometry, 2);
    Select(a, team, a.first_task + team.number()).take();
  }

 private:
  SOFTLANE_INLINE Select(const Arguments& a, Team& team, std::int64_t index)
      : a_(a), team_(team), index_(index), row_(a, team, index) {}

  SOFTLANE_INLINE void take() {
    const core::Filters filters{option(a_.temperature, index_), option(a_.top_k, index_),
                                option(a_.top_p, index_), option(a_.min_p, index_)};
    row_.listed().hold(0);
    if (team_.is_cluster()) Team::await_open_mailboxes();
    core::FoundFault found = core::fault_of(filters, a_.kind);
    if (found.fault == core::RowFault::kNone && a_.earlier_faults != nullptr) {
      found = device::load_global<core::FoundFault>(a_.earlier_faults + index_);
    }
    if (found.fault == core::RowFault::kNone && !row_.survey(likely_rank(filters))) {
      found.fault = core::RowFault::kLogits;
    }
    if (found.fault != core::RowFault::kNone) return refuse(found);

    const bool is_greedy = filters.temperature == 0;
    const bool is_top = core::is_top(a_.kind);
    row_.set_temperature(is_greedy ? 1 : filters.temperature);
    Real threshold = is_greedy ? row_.max() : -core::Constants<Real>::kLargest;
    if (!is_greedy && !is_top) {
      threshold = core::find_threshold(row_, filters, a_.min_keep, a_.classes);
    }
    if (a_.kind == Kind::kFilter) return filter(threshold, static_cast<Real>(filters.temperature));
    const bool has_log_probs =
        !is_greedy && a_.kind != Kind::kTopLogits && a_.results.values.first.data != nullptr;
    const core::Tempered<V> tempered = row_.tempered();
    const double log_sum = has_log_probs ? row_.log_sum_from(threshold) : 0;
    if (is_top) {
      if (a_.results.picks == 0) return;
      return row_.for_each_best(a_.results.picks, [&](std::int64_t place, std::int64_t token,
                                                      Real x) SOFTLANE_INLINE_LAMBDA {
        list(place, {token, x, has_log_probs ? tempered.log_prob(x, log_sum) : x});
      });
    }
    const double uniform =
        is_greedy ? 0
                  : core::uniform_for(option(a_.seed, index_), option(a_.offset, index_),
                                      a_.shares_seed ? index_ : 0);
    const auto [token, logit] = row_.draw(threshold, uniform);
    if (token < 0) return;
    write_pick(a_.results, index_, 0, token, has_log_probs ? tempered.log_prob(logit, log_sum) : 0);
  }

  /// How many of the largest logits the searches will probably need.
  SOFTLANE_INLINE std::int64_t likely_rank(const core::Filters& filters) const {
    if (core::is_top(a_.kind)) return a_.results.picks;
    const std::int64_t rank = core::deepest_rank(filters, a_.min_keep, a_.classes);
    return rank > 0 ? rank : tuning::kLeastNucleus + a_.classes / tuning::kClassesPerNucleusToken;
  }

  SOFTLANE_INLINE void list(std::int64_t place, const Picked& picked) const {
    device::store_global(a_.results.picked + index_ * a_.results.picks + place, picked);
  }

  SOFTLANE_INLINE void filter(Real threshold, Real temperature) {
    ListedRow<T>& listed = row_.listed();
    const auto& holder = listed.held().holder();
    // Backwards, as the last slice is still here.
    SOFTLANE_NO_UNROLL
    for (int slice = listed.slices() - 1; slice >= 0; --slice) {
      listed.hold(slice);
      const RowMemory<T> output = listed.held().output();
      holder.for_each_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
        const Raw raw = holder.input(0, slot);
        V result = -core::infinity<V>();
        if (largest_in<T>(raw) >= threshold) {
          const auto is_dropped = less(decode<T>(raw), V(threshold));
          // A division takes far longer for an infinity.
          const V kept = select(is_dropped, V(1), decode<T>(raw));
          result = select(is_dropped, result, temperature == 1 ? kept : kept / V(temperature));
        }
        holder.store(output, position, result);
      });
    }
  }

  SOFTLANE_INLINE void refuse(const core::FoundFault& found) {
    const auto nan = core::not_a_number<double>();
    if (a_.kind == Kind::kFilter) row_.listed().held().fill_output(core::not_a_number<Real>());
    if (team_.block() != 0) return;
    SOFTLANE_NO_UNROLL
    for (std::int64_t i = team_.rank(); i < a_.results.picks; i += team_.threads()) {
      core::is_top(a_.kind) ? list(i, {-1, static_cast<double>(i), nan})
                            : write_pick(a_.results, index_, i, -1, nan);
    }
    if (team_.rank() != 0) return;
    if (!device::claim(&a_.fault->state, LabelFault::kNone, LabelFault::kWriting)) return;
    device::store_global(&a_.fault->position, index_);
    device::store_global(&a_.fault->of_row, found);
    device::store_global(&a_.fault->selection, a_.kind);
    device::publish(&a_.fault->state, LabelFault::kWritten);
  }

  const Arguments& a_;
  Team& team_;
  std::int64_t index_;
  SelectionRow<T> row_;
};

/// Each thread takes one of a row's best classes, and finds its place by counting the better ones.
struct OrderPicks {
  using Arguments = PickArguments;
  static constexpr int kBlocksPerMultiprocessor = 2;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    const std::int64_t threads = device::block_threads();
    SOFTLANE_NO_UNROLL
    for (std::int64_t i = device::block_index() * threads + device::thread_index();
         i < a.rows * a.picks; i += device::grid_blocks() * threads) {
      const std::int64_t row = i / a.picks;
      const auto own = device::load_global<Picked>(a.picked + i);
      std::int64_t better = 0;
      for (std::int64_t k = row * a.picks; k < (row + 1) * a.picks; ++k) {
        const auto other = device::load_global<Picked>(a.picked + k);
        better += other.logit > own.logit || (other.logit == own.logit && other.token < own.token);
      }
      write_pick(a, row, better, own.token, own.value);
    }
  }
};

}  // namespace softlane::cuda
