// Sampling on one row: the searches that core/selection.h asks for, and the draw.
//
// Each search first finds a bound below which no logit matters, packs the logits above it as
// candidates, and runs a quickselect on those. Passes over the row skip the Quads that hold nothing
// of interest.
#include <cstring>

#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/quickselect.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

using std::int64_t;

template <class Real>
class Row {
  using V = Vec<Real>;
  using Q = Quad<Real>;
  static constexpr int kQuad = Q::kSize;
  /// The draw chooses one of the row's stretches of this many Quads, then a Quad, then a class.
  static constexpr int kStretch = 16;

 public:
  explicit Row(const SelectionJob& job)
      : classes_(job.problem.classes),
        whole_quads_(classes_ / kQuad),
        quads_((classes_ + kQuad - 1) / kQuad),
        values_(reinterpret_cast<Real*>(job.scratch)),
        weights_(values_ + padded_classes(classes_)) {
    const core::Matrix& logits = job.problem.logits;
    data_ = logits.data + logits.rows.offset(job.row);
    if (!is_direct(logits, sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64)) {
      Real* const copy = weights_ + padded_classes(classes_);
      for (int64_t index = 0; index * kBlockClasses < classes_; ++index) {
        const Block block(index, classes_);
        move_classes(read_line<Real>, logits, job.row, block.first, block.classes,
                     copy + block.first);
      }
      data_ = reinterpret_cast<std::byte*>(copy);
    }
    std::memcpy(&tail_, data_ + whole_quads_ * sizeof(Q), classes_ % kQuad * sizeof(Real));
  }

  /// Finds the maximum, and gets ready for kth_largest() up to `rank`. Returns false for a bad row.
  ///
  /// It keeps a maximum for each of some hundreds of interleaved groups of classes. The k-th
  /// largest of those is a bound that not many more than k logits reach.
  bool survey(int64_t rank, double temperature) {
    const int64_t wanted = ((rank > 64 ? 4 * rank : 256) + kQuad - 1) / kQuad;
    has_groups_ = rank > 0 && 2 * wanted <= quads_;
    group_quads_ = has_groups_ ? wanted : (quads_ < 4 ? quads_ : 4);
    auto* const groups = reinterpret_cast<Q*>(weights_);
    for (int64_t g = 0; g < group_quads_; ++g) groups[g] = -core::infinity<Q>();
    // A NaN may be lost in a maximum, but not in a sum.
    Q sum(0);
    for (int64_t i = 0, g = 0; i < quads_; ++i, g = g + 1 < group_quads_ ? g + 1 : 0) {
      const Q x = quad(i);
      groups[g] = maximum(x, groups[g]);
      sum = sum + x;
      prefetch<sizeof(Q)>(data_, i * sizeof(Q) + kAheadBytes);
    }
    V lanes = largest_register(groups[0]);
    for (int64_t g = 1; g < group_quads_; ++g) lanes = maximum(lanes, largest_register(groups[g]));
    max_ = largest_lane(lanes);
    // The sum is also NaN if it has overflowed and then met -inf.
    for (int64_t i = 0; !all_of(equal(sum, sum)) && i < quads_; ++i) {
      if (!all_of(equal(quad(i), quad(i)))) return false;
    }
    if (!core::is_finite(max_)) return false;
    if (temperature > 0) {
      tempered_ = {max_, temperature};
      const core::DoubleWord<Q> peak = tempered_.peak();
      peak_ = core::two_sum(double{peak.hi.lane(0)}, double{peak.lo.lane(0)});
    }
    return true;
  }

  Real max() const { return max_; }

  /// Only before weigh() and threshold_for(), which use the memory of the groups.
  Real kth_largest(int64_t k) {
    if (k == 1) return max_;
    Real bound = -core::infinity<Real>();
    if (has_groups_) {
      Real* end = values_;
      for (int64_t g = 0; g < group_quads_; ++g) {
        const Q x = load<Real, Q>(weights_ + g * kQuad);
        end = store_selected(end, less(Q(bound), x), x);
      }
      if (end - values_ >= k) bound = count_down(end - values_, k);
    }
    // Those that equal the bound may be most of the row, and are not needed.
    const int64_t count = pack<false>(bound);
    return count >= k ? count_down(count, k) : bound;
  }

  /// It also leaves the mass of each stretch, for draw().
  core::KeptMass weigh(Real threshold) {
    const core::Tempered<Q> tempered = tempered_;
    const Q max(max_);
    core::DoubleWord<double> below = core::double_word(0.0);
    double all_maxima = 0;
    for (int64_t first = 0; first < quads_; first += kStretch) {
      QuadSum<Real> sum;
      QuadSum<Real> maxima;
      bool has_terms = false;
      bool has_maxima = false;
      for (int64_t i = first; i < first + kStretch && i < quads_; ++i) {
        const Q x = quad(i);
        const V largest = largest_register(x);
        if (all_of(less(largest, V(threshold)))) continue;
        has_terms = true;
        Q terms = zero_where(less(x, Q(threshold)), tempered.term(x));
        if (!all_of(less(largest, V(max_)))) [[unlikely]] {
          has_maxima = true;
          maxima.add(select(equal(x, max), Q(1), Q(0)));
          terms = zero_where(equal(x, max), terms);
        }
        sum.add(terms);
      }
      const core::DoubleWord<double> own = has_terms ? sum.total() : core::double_word(0.0);
      const double own_maxima = has_maxima ? maxima.total().hi : 0;
      core::store_unaligned(stretch_mass(first / kStretch), own.hi + own_maxima * peak_.hi);
      below = below + own;
      all_maxima += own_maxima;
    }
    return {core::normalized(below / peak_ + (all_maxima - 1))};
  }

  double mass_from(Real threshold) { return 1 + weigh(threshold).rest.hi; }

  Real threshold_for(double mass, Real lowest) {
    const int64_t count = pack<true>(lowest);
    store<Real>(values_ + count, Q(max_));
    const core::Tempered<Q> tempered = tempered_;
    for (int64_t i = 0; i < count; i += kQuad) {
      store<Real>(weights_ + i, tempered.term(load<Real, Q>(values_ + i)));
    }
    // A tiny top_p must still ask for something.
    return quickselect<true, Real>({values_, weights_, count}, mass * peak_.hi + 1e-30);
  }

  /// Draws among the logits from the threshold up.
  Pick draw(Real threshold, double uniform) {
    const double log_sum = core::log_sum_of(weigh(threshold));
    const int64_t first =
        kStretch * core::choose_part(uniform, (quads_ + kStretch - 1) / kStretch, [&](int64_t i) {
          return core::load_unaligned<double>(stretch_mass(i));
        });
    Q terms[kStretch];
    double masses[kStretch];
    const int64_t count = quads_ - first < kStretch ? quads_ - first : kStretch;
    for (int64_t i = 0; i < count; ++i) {
      const Q x = quad(first + i);
      terms[i] = zero_where(less(x, Q(threshold)), tempered_.term(x));
      QuadSum<Real> sum;
      sum.add(terms[i]);
      masses[i] = sum.total().hi;
    }
    const int64_t chosen = core::choose_part(uniform, count, [&](int64_t i) { return masses[i]; });
    const int64_t start = (first + chosen) * kQuad;
    const int64_t lane =
        core::choose_part(uniform, classes_ - start < kQuad ? classes_ - start : kQuad,
                          [&](int64_t i) { return terms[chosen].lane(i); });
    const Real logit = quad(first + chosen).lane(lane);
    return {start + lane, logit, tempered_.log_prob(logit, log_sum)};
  }

  /// The first k classes in the order of their logits, where the k-th has the logit `last`. They
  /// come in no order, and without their log-probabilities.
  void find_best(int64_t k, Real last, Pick* picks) const {
    // Those above `last` fill the picks from the back, and push out the latest ties.
    int64_t ties = 0;
    int64_t above = k;
    for (int64_t i = 0; i < quads_ && (ties < above || last < max_); ++i) {
      const Q x = quad(i);
      const V largest = largest_register(x);
      if (all_of(ties < above ? less(largest, V(last)) : at_most(largest, V(last)))) continue;
      Real lanes[kQuad];
      const Real* const end =
          store_selected(lanes, ties < above ? at_most(Q(last), x) : less(Q(last), x), Q::iota());
      for (const Real* lane = lanes; lane < end; ++lane) {
        const Pick pick{i * kQuad + static_cast<int>(*lane), x.lane(static_cast<int>(*lane)), 0};
        if (pick.logit > last && above > 0) {
          picks[--above] = pick;
        } else if (ties < above) {
          picks[ties++] = pick;
        }
      }
    }
  }

  double log_prob(double logit, double log_sum) const {
    return tempered_.log_prob(static_cast<Real>(logit), log_sum);
  }

 private:
  /// Several of memory's latencies, as the first pass has little else to do.
  static constexpr int kAheadBytes = 8 << 10;

  /// The last is filled up with -inf.
  SOFTLANE_INLINE Q quad(int64_t i) const {
    return load<Real, Q>(i < whole_quads_ ? data_ + i * sizeof(Q)
                                          : reinterpret_cast<const std::byte*>(&tail_));
  }

  SOFTLANE_INLINE void* stretch_mass(int64_t i) const {
    return reinterpret_cast<std::byte*>(weights_) + i * sizeof(double);
  }

  Real count_down(int64_t count, int64_t k) const {
    return quickselect<false, Real>({values_, nullptr, count}, static_cast<double>(k));
  }

  /// Makes candidates of the logits above `bound`, or with kAlsoEqual from it up.
  template <bool kAlsoEqual>
  int64_t pack(Real bound) const {
    Real* end = values_;
    for (int64_t i = 0; i < quads_; ++i) {
      const Q x = quad(i);
      const V largest = largest_register(x);
      if (all_of(kAlsoEqual ? less(largest, V(bound)) : at_most(largest, V(bound)))) continue;
      end = store_selected(end, kAlsoEqual ? at_most(Q(bound), x) : less(Q(bound), x), x);
    }
    return end - values_;
  }

  Q tail_ = -core::infinity<Q>();
  core::Tempered<Q> tempered_;
  core::DoubleWord<double> peak_;
  int64_t classes_;
  int64_t whole_quads_;
  int64_t quads_;
  const std::byte* data_;
  Real* values_;
  Real* weights_;
  int64_t group_quads_;
  bool has_groups_;
  Real max_;
};

template <class Real>
bool select_row(const SelectionJob& job) {
  const core::SelectionProblem& problem = job.problem;
  const core::Filters& filters = job.filters;
  const bool is_top = core::is_top(problem.kind);
  Row<Real> row(job);
  const int64_t rank =
      is_top ? problem.picks : core::deepest_rank(filters, problem.min_keep, problem.classes);
  if (!row.survey(rank, filters.temperature)) return false;
  if (filters.temperature == 0) {
    row.find_best(1, row.max(), job.picks);
  } else if (!is_top) {
    const Real threshold = core::find_threshold(row, filters, problem.min_keep, problem.classes);
    *job.picks = problem.picks > 0 ? row.draw(threshold, job.uniform) : Pick{0, threshold, 0};
  } else if (rank > 0) {
    row.find_best(rank, row.kth_largest(rank), job.picks);
    if (problem.kind == core::SelectionKind::kTopLogits) return true;
    const double log_sum = core::log_sum_of(row.weigh(-core::Constants<Real>::kLargest));
    for (int64_t i = 0; i < rank; ++i)
      job.picks[i].logprob = row.log_prob(job.picks[i].logit, log_sum);
  }
  return true;
}

template <class Real>
void write_filtered(const SelectionJob& job) {
  using Q = Quad<Real>;
  const core::SelectionProblem& problem = job.problem;
  const Q threshold(static_cast<Real>(job.picks->logit));
  const Q temperature(static_cast<Real>(job.filters.temperature));
  auto* const line = reinterpret_cast<Real*>(job.scratch);
  for (int64_t index = 0; index * kBlockClasses < problem.classes; ++index) {
    const Block block(index, problem.classes);
    move_classes(read_line<Real>, problem.logits, job.row, block.first, block.classes, line);
    for (int c = 0; c < block.classes; c += Q::kSize) {
      const Q x = load<Real, Q>(line + c);
      const Q z = job.filters.temperature != 1 ? x / temperature : x;
      store<Real>(line + c, select(less(x, threshold), -core::infinity<Q>(), z));
    }
    move_classes(write_line<Real>, problem.values, job.row, block.first, block.classes, line);
  }
}

}  // namespace

SelectionKernels selection_kernels(bool is_double) {
  return is_double ? SelectionKernels{select_row<double>, write_filtered<double>}
                   : SelectionKernels{select_row<float>, write_filtered<float>};
}

}  // namespace softlane::cpu::SOFTLANE_ISA
