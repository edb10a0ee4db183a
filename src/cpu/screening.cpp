#include "cpu/screening.h"

#include <algorithm>
#include <functional>

#include "cpu/backend.h"
#include "cpu/penalties.h"
#include "cpu/row_values.h"
#include "cpu/tuning.h"
#include "softlane/error.h"

namespace softlane::cpu {
namespace {

using Classes = std::vector<std::int64_t>;

/// What a row's selection looks at: its `rank` largest logits, or with a `share` all those that
/// have that share of the largest one's probability. A rank of 0 stands for the whole row.
struct Need {
  std::int64_t rank = 0;
  double share = 0;
};

Need need_of(const core::SelectionProblem& selection, std::int64_t row) {
  if (selection.kind == core::SelectionKind::kTopLogits) return {selection.picks};
  const core::Filters f = filters_of(selection, row);
  if (core::fault_of(f, selection.kind).fault != core::RowFault::kNone) return {};
  if (f.temperature == 0 || f.top_p == 0) return {1};
  if (f.top_k > 0 && f.top_k < selection.classes) return {f.top_k};
  return f.top_p == 1 && f.min_p > 0 ? Need{1, f.min_p} : Need{};
}

/// The classes whose bounds reach a finite `floor`, in order.
Classes candidates_of(const float* bounds, std::int64_t classes, float floor) {
  constexpr std::int64_t kRun = 64;
  Classes found;
  for (std::int64_t first = 0; first < classes; first += kRun) {
    const std::int64_t end = std::min(first + kRun, classes);
    // Most runs have none, and this loop is vectorized.
    int count = 0;
    for (std::int64_t c = first; c < end; ++c) count += bounds[c] >= floor ? 1 : 0;
    for (std::int64_t c = first; count > 0 && c < end; ++c) {
      if (bounds[c] >= floor) found.push_back(c);
    }
  }
  return found;
}

class ScreenedSelection {
 public:
  ScreenedSelection(const ScreenedProblem& problem, const Context& context)
      : product_(problem.product),
        penalties_(problem.penalties),
        selection_(problem.selection),
        context_(context),
        rows_(selection_.rows),
        classes_(selection_.classes) {}

  Screening run(const Screen& screen) {
    const std::int64_t most = classes_ / tuning::thresholds.classes_per_candidate;
    std::int64_t deepest = 0;
    for (std::int64_t row = 0; row < rows_; ++row) {
      const std::int64_t rank = need_of(selection_, row).rank;
      if (rank == 0 || rank > most / rows_) return Screening::kUnsuited;
      deepest = std::max(deepest, first_scored(rank));
    }
    const auto* const bias = reinterpret_cast<const float*>(product_.addend.data);
    if (!screen.bound(product_.a, bias, product_.out, context_)) return Screening::kUnsuited;
    penalize_bounds(penalties_, context_);
    Classes best(rows_ * deepest);
    if (!find_best_bounds(best)) return Screening::kUnsuited;

    std::vector<Classes> candidates;
    std::int64_t total = 0;
    for (std::int64_t row = 0; row < rows_; ++row) {
      const float floor = floor_of(row, &best[row * deepest]);
      // The best logits then end with the first classes at -inf, which are no candidates.
      if (!core::is_finite(floor) && core::is_top(selection_.kind)) return Screening::kUnsuited;
      candidates.push_back(candidates_of(reinterpret_cast<float*>(product_.out.at(row, 0)),
                                         classes_,
                                         std::max(floor, -core::Constants<float>::kLargest)));
      total += std::ssize(candidates.back());
      if (total > most) break;
    }
    const core::ProductOperand first_row = product_.a.with(product_.a.values.with_rows(0, 1));
    const bool is_crowded = total > std::max(most / 8, 4 * rows_ * deepest) || total > most;
    const bool has_new_center = is_crowded && screen.center_on(first_row, product_.b, context_);
    if (total > most) return has_new_center ? Screening::kUnsuited : Screening::kWasted;
    select_among(candidates);
    return Screening::kDone;
  }

 private:
  /// A few of the largest bounds are those of classes with large errors, and not with large logits.
  std::int64_t first_scored(std::int64_t rank) const {
    return std::min(rank + rank / 2 + 16, classes_);
  }

  /// Returns false if a row's bounds are not fit for a selection. Its logits may still be.
  bool find_best_bounds(Classes& best) const {
    core::SelectionProblem top{};
    top.kind = core::SelectionKind::kTopLogits;
    top.rows = rows_;
    top.classes = classes_;
    top.logits = core::folded(product_.out);
    top.temperature.number = top.top_p.number = 1;
    top.picks = std::ssize(best) / rows_;
    top.tokens = core::folded(dense_rows(std::span(best), rows_));
    try {
      cpu::run(top, context_);
    } catch (const ValueError&) {
      return false;
    }
    return true;
  }

  /// No class with a smaller logit matters to the row.
  float floor_of(std::int64_t row, const std::int64_t* best) {
    const Need need = need_of(selection_, row);
    std::vector<float> logits(first_scored(need.rank));
    score(row, {best, logits.size()}, logits.data());
    std::ranges::nth_element(logits, logits.begin() + need.rank - 1, std::greater());
    const float least = logits[need.rank - 1];
    if (need.share == 0) return least;
    return core::logit_with_share(least, filters_of(selection_, row).temperature, need.share);
  }

  /// Writes the logits of some classes, after their penalties.
  void score(std::int64_t row, std::span<const std::int64_t> classes, float* logits) {
    // So many rows of the weight are gathered at a time, which stay in the cache.
    constexpr std::int64_t kGathered = 96;
    const core::ProductOperand& weight = product_.b;
    const std::int64_t features = weight.values.columns;
    const auto bytes = static_cast<std::ptrdiff_t>(size_of(weight.precision));
    const core::StridedMatrix gathered{gathered_.reserve(kGathered * features * bytes),
                                       weight.precision,
                                       kGathered,
                                       features,
                                       features * bytes,
                                       bytes};
    core::Axis axis;
    axis.nest(classes_, weight.values.row_stride);
    const auto* const bias = reinterpret_cast<const float*>(product_.addend.data);
    for (std::int64_t first = 0; first < std::ssize(classes); first += kGathered) {
      const core::StridedMatrix some = gathered.with_rows(0, std::ssize(classes) - first);
      cpu::run(core::CopyProblem{weight, some, {&axis, &classes[first]}}, context_);
      const core::StridedMatrix out{reinterpret_cast<std::byte*>(logits + first),
                                    DType::kFloat32,
                                    1,
                                    some.rows,
                                    0,
                                    sizeof(float)};
      for (std::int64_t i = first; bias != nullptr && i < first + some.rows; ++i)
        logits[i] = bias[classes[i]];
      cpu::run(core::ProductProblem{product_.a.with(product_.a.values.with_rows(row, 1)),
                                    {some},
                                    out,
                                    bias != nullptr ? out : core::StridedMatrix{},
                                    true},
               context_);
    }
    penalize_classes(penalties_, row, classes, logits, context_);
  }

  void select_among(const std::vector<Classes>& candidates) {
    core::SelectionProblem among = selection_;
    among.classes = std::ssize(std::ranges::max(candidates, {}, &Classes::size));
    among.classes = std::max(among.classes, among.picks);
    std::vector<float> logits(rows_ * among.classes, -core::infinity<float>());
    for (std::int64_t row = 0; row < rows_; ++row)
      score(row, candidates[row], &logits[row * among.classes]);
    among.logits = core::folded(dense_rows(std::span(logits), rows_));
    cpu::run(among, context_);
    for (std::int64_t row = 0; row < rows_; ++row) {
      for (std::int64_t i = 0; i < among.picks; ++i) {
        const core::Matrix& tokens = among.tokens;
        std::byte* const token = tokens.data + tokens.rows.offset(row) + tokens.classes.offset(i);
        core::store_unaligned(token, candidates[row].at(core::load_unaligned<std::int64_t>(token)));
      }
    }
  }

  const core::ProductProblem& product_;
  const core::PenaltyProblem& penalties_;
  const core::SelectionProblem& selection_;
  const Context& context_;
  std::int64_t rows_;
  std::int64_t classes_;
  Workspace gathered_;
};

}  // namespace

Screening select_screened(const Screen& screen, const ScreenedProblem& problem,
                          const Context& context) {
  // The product of more rows adds in another order, and is no longer bound by memory.
  if (problem.selection.rows == 0 || problem.selection.rows > tuning::kFewRows)
    return Screening::kUnsuited;
  return ScreenedSelection(problem, context).run(screen);
}

}  // namespace softlane::cpu
