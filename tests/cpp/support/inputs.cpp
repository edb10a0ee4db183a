// Draws the inputs of a case.
#include <algorithm>
#include <cmath>

#include "support/case.h"
#include "support/formats.h"
#include "support/random.h"

namespace softlane::test {
namespace {

Values draw_row(const Case& c, std::int64_t row, Random& random) {
  const std::int64_t classes = c.shape[1];
  const double most = largest(c.dtype);
  // Scales the distances at which exponentials vanish, and the size that counts as huge.
  const double reach = c.dtype == DType::kFloat64 ? 8 : 1;
  // From a maximum of this size on, the kernels subtract it.
  const double limit = c.dtype == DType::kFloat64 ? 2048 : 192;
  const double level = 3 * random.normal();
  const double drop = random.uniform() * random.uniform() * 40;
  const double sign = row % 2 == 0 ? 1 : -1;
  const std::int64_t special = random.below(classes);
  Values x(classes);
  for (std::int64_t i = 0; i < classes; ++i) {
    const double noise = random.normal();
    const double ramp = static_cast<double>(i) / static_cast<double>(classes);
    const bool masked = row % 2 == 0 ? i > special : i < special;
    x[i] = [&]() -> double {
      switch (c.logits) {
        case Logits::kSpread:
          return 30 * reach * noise;
        case Logits::kNearlyEqual:
          return level + 1e-3 * noise;
        case Logits::kConstant:
          return level;
        case Logits::kAscending:
          return level + drop * ramp;
        case Logits::kTwoValued:
          return noise > 1 ? level : level - drop;
        case Logits::kOneDominant:
          return i == special ? level : level - 2 * drop + (row % 2 == 0 ? 0 : noise);
        case Logits::kOffset:
          return sign * 0.9 * limit + 3 * noise;
        case Logits::kAroundExactLimit:
          return sign * limit + 12 * (ramp - 0.6) + noise;
        case Logits::kHugeOffset:
          return sign * 2e4 + 3 * noise;
        case Logits::kExtreme:
          return noise / 3 * most;
        case Logits::kMaskedByInfinity:
          return masked ? -HUGE_VAL : 3 * noise;
        case Logits::kMaskedByLowest:
          return masked || row % 3 == 2 ? -most : 3 * noise;
        default:
          return 3 * noise;
      }
    }();
  }
  if (c.logits == Logits::kNotFinite) {
    // Rows 1 to 6 of each 8: all -inf; +inf; NaN; NaN among -inf; +inf twice; +inf and NaN.
    const std::int64_t kind = row % 8;
    if (kind == 1 || kind == 4) std::fill(x.begin(), x.end(), -HUGE_VAL);
    if (kind == 2 || kind == 5 || kind == 6) x[special] = HUGE_VAL;
    if (kind == 5) x[random.below(classes)] = HUGE_VAL;
    if (kind == 3 || kind == 4 || kind == 6) x[random.below(classes)] = std::nan("");
  }
  return x;
}

/// Turns logits into roughly what a forward pass would have saved.
void to_saved_output(Op op, Values& x) {
  const double max = *std::max_element(x.begin(), x.end());
  double sum = 0;
  for (const double value : x) sum += std::exp(value - max);
  const double log_sum = std::log(sum);
  for (double& value : x) {
    value = value - max - log_sum;
    if (op == Op::kSoftmaxBackward) value = std::exp(value);
  }
}

/// A quarter of the rows are one-hot, and the masses of some others do not sum to 1. One row in
/// five may have mass on a masked class.
Values draw_dense_target(const Values& x, std::int64_t row, Random& random) {
  Values target(x.size());
  if (row % 4 == 1) {
    target[std::max_element(x.begin(), x.end()) - x.begin()] = 1;
    return target;
  }
  const double scale = (row % 4 == 2 ? 5.0 : 2.0) / static_cast<double>(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    target[i] = std::isinf(x[i]) && row % 5 != 4 ? 0 : random.uniform() * scale;
  }
  return target;
}

/// Adds a row's label and weights. Returns whether the row is to be ignored.
bool draw_loss_row(const Case& c, const Values& x, std::int64_t row, Random& random, Inputs& in) {
  bool ignored = false;
  if (c.op == Op::kIndexLoss) {
    std::int64_t label = random.below(c.shape[1]);
    if (row % 3 == 0) label = std::max_element(x.begin(), x.end()) - x.begin();
    if (c.loss.ignores && row % 4 == 1) label = ignore_index_of(c);
    ignored = label == ignore_index_of(c);
    in.second.push_back(static_cast<double>(label));
  }
  if (c.loss.sample_weights) {
    in.sample_weight.push_back(row % 5 == 2 ? 0 : 0.1 + 2 * random.uniform());
    ignored = ignored || in.sample_weight.back() == 0;
  }
  if (c.loss.grad_output && c.loss.reduction == ops::Reduction::kNone) {
    in.grad_output.push_back(random.normal());
  }
  return ignored;
}

}  // namespace

Indexer::Indexer(const Dims& shape) : classes(shape[1]) {
  for (std::size_t d = 2; d < shape.size(); ++d) inner *= shape[d];
  rows = shape[0] * inner;
}

std::int64_t ignore_index_of(const Case& c) {
  return c.loss.label_type >= DType::kUInt8 ? kIgnored : -100;
}

Inputs make_inputs(const Case& c) {
  const Indexer at(c.shape);
  Random random(c.seed + 1000 * at.classes);
  Inputs in;
  in.first.resize(at.rows * at.classes);
  if (is_backward(c.op) || c.op == Op::kDenseLoss) in.second.resize(in.first.size());
  for (std::int64_t i = 0; is_loss(c.op) && c.loss.class_weights && i < at.classes; ++i) {
    in.class_weight.push_back(i % 7 == 3 ? 0 : 0.1 + 2 * random.uniform());
  }
  if (c.loss.grad_output && c.loss.reduction != ops::Reduction::kNone) in.grad_output = {-2.7};

  for (std::int64_t row = 0; row < at.rows; ++row) {
    Values first = draw_row(c, row, random);
    Values second;
    if (c.op == Op::kDenseLoss) second = draw_dense_target(first, row, random);
    if (is_loss(c.op) && draw_loss_row(c, first, row, random, in)) {
      std::fill(first.begin(), first.end(), std::nan(""));
    }
    if (is_backward(c.op)) {
      second = first;
      to_saved_output(c.op, second);
      for (double& grad : first) grad = random.normal() + (row % 2 == 0 ? 0 : 3);
    }
    const std::size_t start = at(row, 0);
    for (std::size_t i = 0; i < first.size(); ++i) in.first[start + i * at.inner] = first[i];
    for (std::size_t i = 0; i < second.size(); ++i) in.second[start + i * at.inner] = second[i];
  }
  return in;
}

}  // namespace softlane::test
