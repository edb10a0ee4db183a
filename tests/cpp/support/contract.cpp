// The contract: each op's exact result from its textbook formula, and the error allowed.
//
// The reference works in double, or in long double where the result is a double.
#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <sstream>

#include "support/case.h"
#include "support/formats.h"

namespace softlane::test {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64, "the reference needs the extra bits");

double reference_exp(double x) { return std::exp(x); }

/// std::exp to about 2^-62, from tables of its values: on Arm, long double is done in software.
long double reference_exp(long double x) {
  constexpr int kSteps = 1024;
  static const auto tables = [] {
    std::array<std::array<long double, kSteps>, 2> result{};
    for (int i = 0; i < kSteps; ++i) {
      result[0][i] = std::exp(static_cast<long double>(-i));
      result[1][i] = std::exp(static_cast<long double>(-i) / kSteps);
    }
    return result;
  }();
  const auto rough = static_cast<double>(x);
  if (!(rough <= 0 && rough > -kSteps)) return std::exp(x);
  const auto steps = static_cast<int>(-rough * kSteps);
  const long double near = tables[0][steps / kSteps] * tables[1][steps % kSteps];
  return near + near * std::expm1(static_cast<double>(x + static_cast<double>(steps) / kSteps));
}

/// Kahan's sum, so that the reference's own error does not grow with the width.
template <class T>
class Sum {
 public:
  void add(T term) {
    const T corrected = term - error_;
    const T next = sum_ + corrected;
    error_ = std::isfinite(next) ? (next - sum_) - corrected : 0;
    sum_ = next;
  }
  T value() const { return sum_; }

 private:
  T sum_ = 0;
  T error_ = 0;
};

template <class T>
class Checker {
  using Row = std::vector<T>;

 public:
  Checker(const Case& c, const Inputs& in, const Outputs& out)
      : case_(c), in_(in), out_(out), at_(c.shape), type_(c.result_type.value_or(c.dtype)) {}

  void check() {
    if (is_loss(case_.op)) return check_loss();
    for (std::int64_t row = 0; row < at_.rows; ++row) {
      is_backward(case_.op) ? check_backward(row) : check_forward(row);
    }
  }

 private:
  struct Softmax {
    T max;
    T log_sum;
    Row log_prob;
  };

  static constexpr bool kIsDouble = sizeof(T) > sizeof(double);
  static constexpr T kUnit = kIsDouble ? 0x1p-53 : 0x1p-24;
  /// Terms below this may be flushed to zero.
  static constexpr T kTiny = kIsDouble ? 1e-307 : 1e-37;
  /// The limit in docs/accuracy.md: beyond this, a target_gap() may count as infinite.
  static constexpr T kLargestGap =
      4 * T{kIsDouble ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max()};
  static constexpr T kNan = std::numeric_limits<T>::quiet_NaN();

  T ulps(T exact, int count) const {
    return (is_half(type_) ? 1 : count) * T{ulp(type_, static_cast<double>(exact))};
  }

  /// What a result of float32, and of no other type, is allowed on top of its ULPs.
  T for_fast_exp(T size) const {
    return type_ == DType::kFloat32 ? fast_exp_share(case_) * std::abs(size) : 0;
  }

  /// `count` u and a `share` of `size`, plus the rounding to a half type.
  T units(T exact, int count, T size, double share = 0) const {
    const T error = (count * kUnit + share) * size;
    return error +
           (is_half(type_) ? ulp(type_, static_cast<double>(std::abs(exact) + error)) / 2 : 0);
  }

  void expect(const char* what, std::int64_t row, std::int64_t c, double got, T exact, T allowed) {
    bool right = std::abs(got - exact) <= allowed;
    if (std::isnan(exact)) right = std::isnan(got);
    if (std::isinf(exact)) right = got == exact;
    if (std::isinf(got) && std::isfinite(exact)) {
      right = (got > 0) == (exact > 0) && std::abs(exact) + allowed > largest(type_);
    }
    if (!right) {
      std::ostringstream message;
      message << what << " of row " << row << ", class " << c << " is " << std::setprecision(17)
              << got << ", not " << exact << ": " << std::setprecision(3)
              << std::abs(got - exact) / allowed << " times the error allowed";
      throw Broken(case_, message.str());
    }
  }

  void expect_element(std::int64_t row, std::int64_t c, T exact, T allowed) {
    expect("the element", row, c, out_.elements[at_(row, c)], exact, allowed);
  }

  Row row_of(const Values& values, std::int64_t row) const {
    Row result(at_.classes);
    const double* start = &values[at_(row, 0)];
    for (std::int64_t c = 0; c < at_.classes; ++c) result[c] = start[c * at_.inner];
    return result;
  }

  Softmax softmax_of(std::int64_t row) const {
    Row x = row_of(in_.first, row);
    const auto top = std::max_element(x.begin(), x.end());
    const T max = std::any_of(x.begin(), x.end(), [](T v) { return std::isnan(v); }) ? kNan : *top;
    if (!std::isfinite(max)) return {max, 0, Row(x.size(), kNan)};
    Sum<T> rest;
    for (auto entry = x.begin(); entry != x.end(); ++entry) {
      if (entry != top) rest.add(reference_exp(*entry - max));
    }
    const T log_sum = std::log1p(rest.value());
    for (T& entry : x) entry = (entry - max) - log_sum;
    return {max, log_sum, std::move(x)};
  }

  void check_forward(std::int64_t row) {
    const Softmax exact = softmax_of(row);
    const T flushed = kTiny * at_.classes;
    if (case_.op == Op::kLogSumExp) {
      const T result = exact.max + exact.log_sum;
      return expect(
          "the logsumexp", row, 0, out_.rows[row], result,
          units(result, 4, std::abs(exact.max) + exact.log_sum, fast_exp_share(case_)) + flushed);
    }
    const Values& got = through_log_prob() ? out_.log_prob : out_.elements;
    for (std::int64_t c = 0; c < at_.classes; ++c) {
      const bool is_log = case_.op != Op::kSoftmax;
      const T result = is_log ? exact.log_prob[c] : reference_exp(exact.log_prob[c]);
      const T slack = is_log ? flushed : (result < kTiny ? kTiny : 0);
      expect(is_log ? "the log-probability" : "the probability", row, c, got[at_(row, c)], result,
             std::isinf(exact.log_prob[c]) ? 0 : ulps(result, 4) + slack);
    }
  }

  void check_backward(std::int64_t row) {
    const Row grad = row_of(in_.first, row);
    const Row saved = row_of(in_.second, row);
    const bool is_log = case_.op == Op::kLogSoftmaxBackward;
    Sum<T> sum;
    T size = 0;
    for (std::int64_t c = 0; c < at_.classes; ++c) {
      sum.add(is_log ? grad[c] : grad[c] * saved[c]);
      size += std::abs(is_log ? grad[c] : grad[c] * saved[c]);
    }
    for (std::int64_t c = 0; c < at_.classes; ++c) {
      const T p = is_log ? reference_exp(saved[c]) : saved[c];
      const T own = is_log ? grad[c] : grad[c] * p;
      const T result = own - p * sum.value();
      expect_element(
          row, c, result,
          units(result, 8, std::abs(own) + p * size) + kTiny * (1 + std::abs(grad[c]) + size));
    }
  }

  bool through_log_prob() const { return !out_.log_prob.empty(); }

  T class_weight(std::int64_t c) const {
    return in_.class_weight.empty() ? 1 : in_.class_weight[c];
  }

  /// 0 for an ignored row.
  T sample_weight(std::int64_t row) const {
    if (case_.op == Op::kIndexLoss && label(row) == ignore_index_of(case_)) return 0;
    return in_.sample_weight.empty() ? 1 : in_.sample_weight[row];
  }

  std::int64_t label(std::int64_t row) const { return static_cast<std::int64_t>(in_.second[row]); }

  T divisor() const {
    if (case_.loss.reduction != ops::Reduction::kMean) return 1;
    Sum<T> sum;
    for (std::int64_t row = 0; row < at_.rows; ++row) {
      const T weight = sample_weight(row);
      if (weight != 0)
        sum.add(case_.op == Op::kIndexLoss ? weight * class_weight(label(row)) : weight);
    }
    return sum.value();
  }

  /// Checks the row's gradient, and returns its loss before the sample weight.
  T check_loss_row(std::int64_t row, T upstream) {
    const Softmax exact = softmax_of(row);
    Row mass = case_.op == Op::kDenseLoss ? row_of(in_.second, row) : Row(at_.classes);
    if (case_.op == Op::kIndexLoss) mass[label(row)] = 1;
    const T smoothing = case_.loss.smoothing;
    Sum<T> total;
    Sum<T> loss;
    for (std::int64_t c = 0; c < at_.classes; ++c) {
      mass[c] = class_weight(c) * ((1 - smoothing) * mass[c] + smoothing / at_.classes);
      total.add(mass[c]);
      if (mass[c] != 0 || std::isnan(exact.log_prob[c])) loss.add(-mass[c] * exact.log_prob[c]);
    }
    for (std::int64_t c = 0; !out_.elements.empty() && c < at_.classes; ++c) {
      const T flushed = kTiny * (1 + std::abs(upstream) * (through_log_prob() ? 1 : total.value()));
      if (case_.op == Op::kIndexLoss && smoothing == 0 && !through_log_prob()) {
        const bool at_label = c == label(row);
        const T result =
            upstream * total.value() *
            (at_label ? std::expm1(exact.log_prob[c]) : reference_exp(exact.log_prob[c]));
        // The saved statistics are float32 results, and a backward pass inherits their error.
        const T inherited =
            case_.loss.form == Form::kForwardThenBackward ? for_fast_exp(result) : 0;
        expect_element(row, c, result,
                       ulps(result, 8) + inherited + flushed * (at_label ? at_.classes : 1));
      } else {
        const T predicted = through_log_prob() ? reference_exp(T{out_.log_prob[at_(row, c)]})
                                               : total.value() * reference_exp(exact.log_prob[c]);
        const T result = upstream * (predicted - mass[c]);
        expect_element(row, c, result,
                       units(result, 8, std::abs(upstream) * (predicted + mass[c])) + flushed);
      }
    }
    return loss.value();
  }

  /// A dense target's sum(mass (max - x)), before any smoothing.
  T target_gap(std::int64_t row) const {
    if (case_.op != Op::kDenseLoss) return 0;
    const Row x = row_of(in_.first, row);
    const Row target = row_of(in_.second, row);
    const T max = *std::max_element(x.begin(), x.end());
    T sum = 0;
    for (std::int64_t c = 0; c < at_.classes; ++c) {
      if (std::isfinite(x[c])) sum += class_weight(c) * target[c] * (max - x[c]);
    }
    return sum;
  }

  void check_loss() {
    const T norm = divisor();
    const T flushed = kTiny * at_.classes * 5;  // No row's weights multiply to more than 5.
    const bool per_row = case_.loss.reduction == ops::Reduction::kNone;
    Sum<T> reduced;
    bool any_may_overflow = false;
    for (std::int64_t row = 0; row < at_.rows; ++row) {
      if (through_log_prob()) check_forward(row);
      const T weight = norm == 0 ? 0 : sample_weight(row);
      T loss = 0;
      bool may_overflow = false;
      if (weight != 0) {
        const T upstream = in_.grad_output.empty() ? 1 : in_.grad_output[per_row ? row : 0];
        loss = weight * check_loss_row(row, upstream * weight / norm);
        may_overflow = std::isfinite(loss) && target_gap(row) > kLargestGap;
        any_may_overflow |= may_overflow;
      }
      for (std::int64_t c = 0; weight == 0 && !out_.elements.empty() && c < at_.classes; ++c) {
        expect_element(row, c, 0, 0);
      }
      if (per_row && !(may_overflow && out_.rows[row] == HUGE_VAL)) {
        expect("the loss", row, 0, out_.rows[row], loss,
               weight == 0 ? 0 : ulps(loss, 4) + for_fast_exp(loss) + flushed);
      }
      reduced.add(loss);
    }
    if (per_row) return;
    if (norm == 0 && through_log_prob()) return expect("the loss", 0, 0, out_.rows[0], 0, 0);
    const T result = norm == 0 ? kNan : reduced.value() / norm;
    if (any_may_overflow && std::isfinite(result) && out_.rows[0] == HUGE_VAL) return;
    expect("the reduced loss", 0, 0, out_.rows[0], result,
           ulps(result, 4) + for_fast_exp(result) + flushed * at_.rows / norm);
  }

  const Case& case_;
  const Inputs& in_;
  const Outputs& out_;
  Indexer at_;
  DType type_;
};

}  // namespace

double fast_exp_share(const Case& c) {
  const bool is_plain_loss =
      c.op == Op::kIndexLoss && c.loss.smoothing == 0 && c.loss.form != Form::kThroughLogProb;
  const bool applies = tests_run_on_gpu() && is_half(c.dtype) && c.result_type != DType::kFloat64;
  return applies && (is_plain_loss || c.op == Op::kLogSumExp) ? 0x1p-17 : 0;
}

void expect_contract(const Case& c) { expect_contract(c, make_inputs(c)); }

void expect_contract(const Case& c, Inputs inputs) {
  const Outputs outputs = run(c, inputs);
  expect_results(c, inputs, outputs);
}

void expect_results(const Case& c, const Inputs& inputs, const Outputs& outputs) {
  if (c.result_type.value_or(c.dtype) == DType::kFloat64) {
    Checker<long double>(c, inputs, outputs).check();
  } else {
    Checker<double>(c, inputs, outputs).check();
  }
}

}  // namespace softlane::test
