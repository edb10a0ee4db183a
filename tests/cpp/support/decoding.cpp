#include "support/decoding.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "cpu/tuning.h"
#include "softlane/decoding.h"
#include "support/formats.h"
#include "support/pools.h"
#include "support/random.h"
#include "support/random_cases.h"

namespace softlane::test {
namespace {

template <class F>
Values drawn_by(std::int64_t count, F draw) {
  Values values(count);
  std::ranges::generate(values, draw);
  return values;
}

DType logits_dtype_for(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

void demand(bool holds, const Case& c, const char* what) {
  if (!holds) throw Broken(c, what);
}

/// Some of the penalties and masks, in random layouts. Class 0 is never suppressed.
class DrawnPenalties {
 public:
  DrawnPenalties(Random& random, DType dtype, std::int64_t rows, std::int64_t classes) {
    const auto array = [&](DType type, const Dims& shape, auto draw) {
      const std::int64_t count =
          std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
      const Values values = drawn_by(count, draw);
      const Array& made =
          arrays_.emplace_back(type, shape, Placement{kLayouts[random.below(6)]}, values);
      return std::pair(View(made.view()), is_floating(type) ? made.values() : values);
    };
    const auto keep = [](const std::pair<View, Values>& from, Values& values, auto& option) {
      option = from.first;
      values = from.second;
    };
    std::int64_t i = 0;
    if (random.below(2) != 0) {
      keep(array(dtype, {random.below(2) != 0 ? rows : 1, classes},
                 [&] {
                   return i++ % classes != 0 && random.below(3) == 0 ? -HUGE_VAL : random.normal();
                 }),
           bias_, filters.logit_bias);
    }
    if (random.below(3) != 0) {
      length_ = 1 + random.below(random.below(4) == 0 ? 300 : 20);
      keep(array(random.below(2) != 0 ? DType::kInt16 : DType::kInt64, {rows, length_},
                 [&] { return static_cast<double>(random.below(classes + 2) - 2); }),
           history_, filters.history);
      keep(array(DType::kFloat64, rows, [&] { return 0.5 + random.uniform(); }), repetition_,
           filters.repetition_penalty);
      filters.frequency_penalty = random.normal();
      filters.presence_penalty = random.normal();
    }
    if (random.below(2) != 0) {
      words_ = 1 + random.below(classes / 32 + 2);
      keep(array(DType::kInt32, {rows, words_},
                 [&] {
                   return static_cast<double>(
                       random.below(4) == 0 ? -1 : (random.below(1LL << 32) - (1LL << 31)) | 1);
                 }),
           bitmask_, filters.bitmask);
    }
  }

  /// What a logit becomes, and the sum of the magnitudes of its terms.
  std::pair<double, double> applied(double x, std::int64_t row, std::int64_t c,
                                    std::int64_t classes) const {
    if (!bias_.empty()) x += bias_[(row * classes + c) % bias_.size()];
    double size = 2 * std::abs(x);
    const auto tokens = history_.begin() + row * length_;
    if (const auto count = static_cast<double>(std::count(tokens, tokens + length_, c));
        count > 0) {
      x = x > 0 ? x / repetition_[row] : x * repetition_[row];
      x -= count * filters.frequency_penalty.number + filters.presence_penalty.number;
      size += std::abs(count * filters.frequency_penalty.number) +
              std::abs(filters.presence_penalty.number);
    }
    const bool is_allowed =
        bitmask_.empty() ||
        (c / 32 < words_ &&
         (static_cast<std::int64_t>(bitmask_[row * words_ + c / 32]) & (1LL << (c % 32))) != 0);
    return {is_allowed ? x : -HUGE_VAL, size};
  }

  ops::Filters filters;

 private:
  std::vector<Array> arrays_;
  Values bias_;
  Values history_;
  Values repetition_;
  Values bitmask_;
  std::int64_t length_ = 0;
  std::int64_t words_ = 0;
};

/// Both calls draw with the same seed. `draw(token, logprob)` makes one.
template <class Own, class Plain>
void check_same_draws(const Case& c, Own own, Plain plain) {
  const auto results = [&](auto draw) {
    const Array token(DType::kInt64, c.shape[0], Placement{Layout::kEveryOther});
    const Array logprob(logits_dtype_for(c.dtype), c.shape[0]);
    try {
      draw(token.view(), logprob.view());
      return std::pair(token.values(), logprob.values());
    } catch (const ValueError&) {
      return std::pair(Values(), Values());
    }
  };
  const auto [tokens, logprobs] = results(own);
  const auto [expected_tokens, expected_logprobs] = results(plain);
  demand(tokens == expected_tokens, c, "other tokens than the plain function's");
  demand(
      std::ranges::equal(logprobs, expected_logprobs,
                         [](double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }),
      c, "other log-probabilities than the plain function's");
}

/// Ordinary, with outliers, with equal and zero rows, nearly tied, huge, and tiny.
Values weights_of_kind(Random& random, std::int64_t kind, DType dtype, std::int64_t classes,
                       std::int64_t features) {
  Values w = drawn_by(classes * features, [&] { return random.normal(); });
  const bool is_narrow = dtype == DType::kFloat16;
  for (std::size_t i = 0; i < w.size(); ++i) {
    const std::size_t row = i / features;
    if (kind == 1 && random.below(40) == 0) w[i] *= 100;
    if (kind == 2 && row % 3 != 0) w[i] = row % 3 == 1 ? w[i % (4 * features)] : 0;
    if (kind == 3 && row > 0) w[i] = w[i % features] + w[i] * 0x1p-8;
    if (kind == 4) w[i] *= is_narrow ? 50 : 1e10;
    if (kind == 5) w[i] *= is_narrow ? 1e-6 : std::pow(1e-9, static_cast<double>(1 + features % 4));
  }
  return w;
}

class DecodingCheck {
 public:
  DecodingCheck(const Case& c, std::int64_t features, Random& random)
      : case_(c),
        random_(random),
        rows_(c.shape[0]),
        classes_(c.shape[1]),
        features_(features),
        hidden_(c.dtype, {rows_, features}, Placement{kLayouts[random.below(6)]},
                drawn_by(rows_ * features,
                         [&] { return random.normal() * (random.below(30) == 0 ? 9 : 1); })),
        weight_(c.dtype, {classes_, features}, c.input),
        bias_(c.dtype, classes_, {}, drawn_by(classes_, [&] { return random.normal(); })),
        logits_(logits_dtype_for(c.dtype), c.shape, Placement{kLayouts[random.below(6)]}),
        has_bias_(random.below(2) != 0),
        options_{.scale = random.below(2) != 0 ? 1 : 0.1 + random.uniform(),
                 .softcap = random.below(3) == 0 ? std::optional(30.0) : std::nullopt,
                 .rounds_logits = random.below(3) == 0,
                 .borrows_weight = random.below(2) != 0} {}

  /// Returns the calls that were screened.
  std::int64_t run() {
    Values weights = weights_of_kind(random_, case_.seed % 6, case_.dtype, classes_, features_);
    weight_.assign(weights);
    const auto bias = has_bias_ ? std::optional<View>(bias_.view()) : std::nullopt;
    ops::DecodingHead head(weight_, bias, options_, context_);
    check(head);
    // Hidden states near the last ones, one of which may have become the center.
    const Values last = hidden_.values();
    Values nearby = last;
    for (std::size_t i = 0; i < nearby.size(); ++i)
      nearby[i] = 3 * last[i % features_] + 0.1 * nearby[i];
    hidden_.assign(nearby);
    check(head);
    // A class that the first row likes best, by a change to one value.
    weights[random_.below(classes_) * features_] = hidden_.values()[0] < 0 ? -900 : 900;
    weight_.assign(weights);
    head.update(weight_, bias, context_);
    check(head);
    return head.statistics().screened_calls;
  }

 private:
  void check(const ops::DecodingHead& head) {
    head.logits(hidden_, logits_, context_);
    const Values logits = logits_.values();
    demand(logits_.gaps_are_intact(), case_, "a write between the logits");
    check_logits(logits);
    // Rounding to float16 may overflow.
    if (!std::ranges::all_of(logits, [](double x) { return std::isfinite(x); })) return;
    check_best(head, logits, 1 + random_.below(std::min<std::int64_t>(classes_, 12)));
    for (int turn = 0; turn < 3; ++turn) {
      DrawnPenalties penalties(random_, case_.dtype, rows_, classes_);
      ops::Filters& f = penalties.filters;
      f.temperature = turn == 0 ? 0 : 0.3 + random_.uniform();
      f.top_k = turn == 1 ? 1 + random_.below(12) : 0;
      f.top_p = random_.below(3) == 0 ? random_.uniform() : 1;
      f.min_p = random_.below(3) != 0 ? random_.uniform() : 0;
      const ops::Randomness seed{std::int64_t{case_.seed}, turn};
      check_same_draws(
          case_,
          [&](const MutableView& token, const MutableView& logprob) {
            head.sample(hidden_, token, logprob, f, seed, context_);
          },
          [&](const MutableView& token, const MutableView& logprob) {
            ops::sample(logits_, token, logprob, f, seed);
          });
    }
  }

  void check_logits(const Values& logits) const {
    const Values h = hidden_.values();
    const Values w = weight_.values();
    const Values b = has_bias_ ? bias_.values() : Values(classes_);
    const DType rounding = options_.rounds_logits ? case_.dtype : logits_.view().dtype();
    for (std::int64_t i = 0; i < rows_ * classes_; ++i) {
      long double sum = b[i % classes_];
      double size = std::abs(b[i % classes_]);
      for (std::int64_t k = 0; k < features_; ++k) {
        const long double term =
            1.0L * h[i / classes_ * features_ + k] * w[i % classes_ * features_ + k];
        sum += term;
        size += std::abs(static_cast<double>(term));
      }
      const double x = static_cast<double>(sum) * options_.scale;
      const double exact =
          options_.softcap ? *options_.softcap * std::tanh(x / *options_.softcap) : x;
      const double allowed = 16 * ulp(logits_.view().dtype(), size) + 8 * ulp(rounding, exact) +
                             30 * ulp(rounding, exact / 30) + 1e-35;
      demand(std::abs(logits[i] - exact) <= allowed || (rounding == DType::kFloat16 && size > 6e4),
             case_, "a logit");
    }
  }

  void check_best(const ops::DecodingHead& head, const Values& logits, std::int64_t k) const {
    const Array values(logits_.view().dtype(), {rows_, k}, Placement{Layout::kTransposed});
    const Array indices(DType::kInt64, {rows_, k}, Placement{Layout::kPaddedRows});
    head.top_logits(hidden_, values, indices, context_);
    Values expected_values;
    Values expected_indices;
    for (std::int64_t row = 0; row < rows_; ++row) {
      std::vector<std::int64_t> order(classes_);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(),
                               [&](std::int64_t c) { return logits[row * classes_ + c]; });
      for (std::int64_t i = 0; i < k; ++i) {
        expected_values.push_back(logits[row * classes_ + order[i]]);
        expected_indices.push_back(static_cast<double>(order[i]));
      }
    }
    demand(indices.values() == expected_indices, case_, "other classes than the best");
    demand(values.values() == expected_values, case_, "other logits than the full product's");
  }

  const Case& case_;
  Random& random_;
  std::int64_t rows_;
  std::int64_t classes_;
  std::int64_t features_;
  Array hidden_;
  Array weight_;
  Array bias_;
  Array logits_;
  bool has_bias_;
  ops::DecodingOptions options_;
  BackwardsPool pool_{3};
  Context context_{&pool_};
};

}  // namespace

void penalizes_random_cases(const Case& base) {
  for (int i = 0; i < random_case_count(tests_run_on_gpu() ? 8 : 40); ++i) {
    Case c = base;
    c.seed = i;
    Random random(i * 4 + static_cast<int>(c.dtype));
    const std::int64_t rows = 1 + random.below(4);
    const std::int64_t classes = 1 + random.below(i % 2 == 0 ? 40 : (i % 4 == 1 ? 700 : 5000));
    c.shape = {rows, classes};
    const Array logits(c.dtype, c.shape, Placement{kLayouts[random.below(6)]},
                       drawn_by(rows * classes, [&] { return 3 * random.normal(); }));
    const Values given = logits.values();
    const DrawnPenalties penalties(random, c.dtype, rows, classes);
    const Array penalized(logits_dtype_for(c.dtype), c.shape);
    ops::filter_logits(logits, penalized, penalties.filters);
    const Values found = penalized.values();
    for (std::int64_t at = 0; at < rows * classes; ++at) {
      const auto [exact, size] = penalties.applied(given[at], at / classes, at % classes, classes);
      demand(exact == -HUGE_VAL
                 ? found[at] == exact
                 : std::abs(found[at] - exact) <= 4 * ulp(penalized.view().dtype(), size),
             c, "a penalized logit");
    }
    ops::Filters all = penalties.filters;
    all.top_k = 5;
    check_same_draws(
        c,
        [&](const MutableView& token, const MutableView& logprob) {
          ops::sample(logits, token, logprob, all, {i});
        },
        [&](const MutableView& token, const MutableView& logprob) {
          ops::sample(penalized, token, logprob, {.top_k = 5}, {i});
        });
    demand(logits.values() == given, c, "a change to the caller's logits");
  }
}

void decodes_random_cases(const Case& base) {
  cpu::tuning::Thresholds& limits = cpu::tuning::thresholds;
  const std::shared_ptr<void> restores(
      nullptr, [before = limits](void* /*unused*/) { cpu::tuning::thresholds = before; });
  limits.screened_from_weights = 0;
  limits.classes_per_candidate = 1;
  limits.screening_rest = 0;
  limits.products_per_thread = 1 << 10;
  // A product that is cut into slices would give a class other bits among fewer classes.
  limits.slice_depth = 32;
  const int count = random_case_count(tests_run_on_gpu() ? 4 : 36);
  std::int64_t screened = 0;
  for (int i = 0; i < count; ++i) {
    Case c = base;
    c.seed = i;
    Random random(i * 4 + static_cast<int>(c.dtype));
    const std::int64_t rows = 1 + random.below(i % 5 == 4 && !tests_run_on_gpu() ? 19 : 3);
    c.shape = {rows, 1 + random.below(i % 7 == 0 ? 20 : 300)};
    c.input = {kLayouts[random.below(2) * random.below(6)], 0, i % 4 == 0};
    limits.scans_with_vnni = i % 4 != 3;
    screened += DecodingCheck(c, 1 + i * 11 % 36 + 36 * random.below(3), random).run();
  }
  demand(screened >= count || base.dtype == DType::kFloat64 || tests_run_on_gpu(), base,
         "too few screened calls to test screening");
}

}  // namespace softlane::test
