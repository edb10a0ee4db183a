#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <sstream>

#include "core/selection.h"
#include "support/formats.h"
#include "support/last_dim.h"
#include "support/plan_shapes.h"
#include "support/pools.h"
#include "support/random.h"
#include "support/random_cases.h"

namespace softlane::test {
namespace {

/// Rows that are ordinary, flat, peaked, tied, sorted, and mostly masked.
Values row_to_sample(Random& random, std::int64_t classes, std::int64_t kind) {
  Values x(classes);
  const double spread = kind == 1 ? 1e-3 : (kind == 2 ? 12 : 3);
  for (double& value : x) value = spread * random.normal();
  if (kind == 3) std::ranges::transform(x, x.begin(), [](double v) { return std::round(v); });
  if (kind == 4) std::ranges::sort(x);
  for (std::int64_t c = 0; kind == 5 && c < classes; ++c) {
    if (c != classes / 2 && random.below(20) != 0) x[c] = -HUGE_VAL;
  }
  return x;
}

/// The least logit that is kept, if top-p and min-p are off by the factor `margin`.
double sorted_threshold(Values x, const core::Filters& f, std::int64_t min_keep, double margin) {
  std::erase(x, -HUGE_VAL);
  std::ranges::sort(x, std::greater());
  const auto at = [&](std::int64_t k) { return x[std::min<std::size_t>(k, x.size()) - 1]; };
  const auto mass = [&](double v) { return std::exp((v - x[0]) / f.temperature); };
  double least = f.top_k > 0 ? at(f.top_k) : x.back();
  least = std::min(least, at(min_keep));
  if (f.top_p < 1) {
    double total = 0;
    for (const double v : x) total += v >= least ? mass(v) : 0;
    std::size_t i = 0;
    for (double sum = mass(x[0]); i + 1 < x.size() && sum < f.top_p * margin * total;) {
      sum += mass(x[++i]);
    }
    least = std::max(least, x[i]);
  }
  if (f.min_p > 0) {
    const auto stays = [&](double v) { return mass(v) >= std::min(f.min_p / margin, 1.0); };
    least = std::max(least, *(std::ranges::partition_point(x, stays) - 1));
  }
  return std::min(least, at(min_keep));
}

class SamplingCheck {
 public:
  explicit SamplingCheck(const Case& c, Random& random)
      : case_(c), rows_(c.shape[0]), classes_(c.shape[1]), logits_(c.dtype, c.shape, c.input) {
    Values all;
    for (std::int64_t row = 0; row < rows_; ++row) {
      const Values x = row_to_sample(random, classes_, random.below(6));
      all.insert(all.end(), x.begin(), x.end());
      const auto maybe = [&](double value, double off) {
        return random.below(2) != 0 ? value : off;
      };
      filters_.push_back({maybe(0.3 + 2 * random.uniform(), 1),
                          random.below(2) * random.below(random.below(2) != 0 ? 70 : classes_ + 2),
                          maybe(random.below(9) == 0 ? 0 : random.uniform(), 1),
                          maybe(std::pow(random.uniform(), 4), 0)});
    }
    logits_.assign(all);
    values_ = logits_.values();
  }

  void run(std::int64_t min_keep, std::int64_t k) {
    const Array temperature = option(&core::Filters::temperature, DType::kFloat64);
    const Array top_k = option(&core::Filters::top_k, DType::kInt32);
    const Array top_p = option(&core::Filters::top_p, DType::kFloat64);
    const Array min_p = option(&core::Filters::min_p, DType::kFloat64);
    const ops::Filters filters{temperature.view(), top_k.view(), top_p.view(), min_p.view()};
    const Placement place = case_.others.value_or(Placement{});
    const Array filtered(case_.dtype, case_.shape, place);
    const Array tokens(DType::kInt64, rows_, place);
    const Array logprobs(wide(), rows_, place);
    const Array best(wide(), {rows_, k}, place);
    const Array indices(DType::kInt64, {rows_, k}, place);
    BackwardsPool pool(3);
    Workspace workspace;
    const Context context{&pool, &workspace};
    ops::filter_logits(logits_, filtered, filters, min_keep, context);
    ops::sample(logits_, tokens, logprobs.view(), filters, {std::int64_t{case_.seed}, 7}, context);
    ops::top_logprobs(logits_, best, indices, temperature.view(), context);
    for (const Array* result : {&filtered, &tokens, &logprobs, &best, &indices}) {
      require(result->gaps_are_intact(), "a write between the elements", 0);
    }
    for (std::int64_t row = 0; row < rows_; ++row) {
      check_filter(row, part(filtered.values(), row, classes_), min_keep);
      check_draw(row, static_cast<std::int64_t>(tokens.values()[row]), logprobs.values()[row]);
      check_best(row, part(best.values(), row, k), part(indices.values(), row, k));
    }
  }

 private:
  DType wide() const { return case_.dtype == DType::kFloat64 ? case_.dtype : DType::kFloat32; }

  template <class T>
  Array option(T core::Filters::*field, DType dtype) const {
    Values values;
    for (const core::Filters& f : filters_) values.push_back(static_cast<double>(f.*field));
    return {dtype, rows_, {}, values};
  }

  static Values part(const Values& all, std::int64_t row, std::int64_t size) {
    return {all.begin() + row * size, all.begin() + (row + 1) * size};
  }

  void require(bool holds, const char* what, std::int64_t row) const {
    if (holds) return;
    const core::Filters& f = filters_[row];
    std::ostringstream message;
    message << what << " in row " << row << ", with the filters " << f.temperature << ", "
            << f.top_k << ", " << f.top_p << ", " << f.min_p;
    throw Broken(case_, message.str());
  }

  /// The least logits that must stay and that may stay.
  std::array<double, 2> bounds(std::int64_t row, std::int64_t min_keep) const {
    const Values x = part(values_, row, classes_);
    return {sorted_threshold(x, filters_[row], min_keep, 1 - 2e-6),
            sorted_threshold(x, filters_[row], min_keep, 1 + 2e-6)};
  }

  /// Among the logits from `least` up, after they are rounded to the compute type.
  Values log_probs(std::int64_t row, double least) const {
    Values z = part(values_, row, classes_);
    const double t = filters_[row].temperature;
    for (double& v : z) {
      const bool is_double = wide() == DType::kFloat64;
      v = v < least ? -HUGE_VAL
                    : (is_double ? v / t : static_cast<float>(v) / static_cast<float>(t));
    }
    const auto top = std::ranges::max_element(z);
    const double max = *top;
    long double rest = 0;
    for (auto v = z.begin(); v != z.end(); ++v) rest += v == top ? 0 : std::exp(*v - 1.0L * max);
    for (double& v : z) v = static_cast<double>((v - 1.0L * max) - std::log1p(rest));
    return z;
  }

  bool is_near(double got, double exact) const {
    return got == exact || std::abs(got - exact) <= 4 * ulp(wide(), exact) + 1e-37 * classes_;
  }

  void check_filter(std::int64_t row, const Values& got, std::int64_t min_keep) const {
    const auto [must, may] = bounds(row, min_keep);
    for (std::int64_t c = 0; c < classes_; ++c) {
      const double x = values_[row * classes_ + c];
      const double z = x / filters_[row].temperature;
      const bool is_right = std::abs(got[c] - z) <= 2 * ulp(case_.dtype, z);
      require(got[c] == -HUGE_VAL ? x < must : x >= may && is_right, "a filtered logit", row);
    }
  }

  void check_draw(std::int64_t row, std::int64_t token, double logprob) const {
    const auto [must, may] = bounds(row, 1);
    require(token >= 0 && token < classes_ && values_[row * classes_ + token] >= may, "a token",
            row);
    if (must != may) return;
    const Values exact = log_probs(row, must);
    require(is_near(logprob, exact[token]), "a token's logprob", row);
    double before = 0;
    for (std::int64_t c = 0; c < token; ++c) before += std::exp(exact[c]);
    const double uniform = core::uniform_for(case_.seed, 7, row);
    require(uniform > before - 1e-6 && uniform < before + std::exp(exact[token]) + 1e-6,
            "a token that its uniform does not fall on", row);
  }

  void check_best(std::int64_t row, const Values& best, const Values& indices) const {
    const Values exact = log_probs(row, -HUGE_VAL);
    std::vector<std::int64_t> order(classes_);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](std::int64_t c) { return values_[row * classes_ + c]; });
    for (std::size_t i = 0; i < best.size(); ++i) {
      require(indices[i] == static_cast<double>(order[i]), "a best class", row);
      require(is_near(best[i], exact[order[i]]), "a best logprob", row);
    }
  }

  const Case& case_;
  std::int64_t rows_;
  std::int64_t classes_;
  Array logits_;
  Values values_;
  std::vector<core::Filters> filters_;
};

}  // namespace

void samples_in_every_tier(const Case& base) {
  for_each_held_row_case(base, 1, [](const Case& c) {
    Random random(c.seed * 4 + static_cast<int>(c.dtype));
    SamplingCheck(c, random).run(1 + random.below(2) * random.below(9), 1 + random.below(90));
  });
}

void samples_random_cases(const Case& base) {
  // The first 64 cases take every remainder of the width. The host executor has time for few.
  const int count = random_case_count(tests_run_on_gpu() ? 12 : 100);
  for (int i = 0; i < count; ++i) {
    Case c = base;
    c.seed = i;
    Random random(i * 4 + static_cast<int>(c.dtype));
    const std::int64_t sixty_fours = i % 3 == 0 ? 0 : random.below(i % 10 == 1 ? 200 : 12);
    c.shape = {1 + random.below(4), 64 * sixty_fours + i * 27 % 64 + 1};
    c.input = {kLayouts[random.below(2) * random.below(6)], 0, i % 4 == 0};
    c.others = Placement{kLayouts[random.below(6)]};
    const std::int64_t k = random.below(std::min<std::int64_t>(c.shape[1], 90)) + 1;
    SamplingCheck(c, random).run(1 + random.below(2) * random.below(9), k);
  }
}

}  // namespace softlane::test
