#include "support/linear.h"

#include <cmath>
#include <deque>
#include <sstream>

#include "support/linear_reference.h"
#include "support/plain_products.h"
#include "support/plan_sweep.h"
#include "support/pools.h"
#include "support/random.h"

namespace softlane::test {
namespace {

/// One random call of a head.
class HeadTrial {
 public:
  HeadTrial(DType dtype, int number)
      : random_(number),
        number_(number),
        dtype_(dtype),
        wide_(dtype == DType::kFloat64 ? dtype : DType::kFloat32),
        batch_(is_chosen(2) ? Dims{random_.below(4), 1 + random_.below(7)}
                            : Dims(random_.below(40))),
        problem_{static_cast<HeadKind>(number % 4),
                 batch_[0] * (batch_.size() == 2 ? batch_[1] : 1), 1 + random_.below(70)},
        columns_(problem_.classes + (is_chosen(4) ? 3 : 0)),
        has_library_(tests_run_on_gpu() || is_chosen(3)) {
    draw_labels();
    draw_options();
    const bool has_weight = problem_.kind == HeadKind::kDivergence || !is_chosen(6);
    student_ = draw_layer(has_weight, problem_.logits, &operands_);
    if (problem_.kind == HeadKind::kDivergence)
      teacher_ = draw_layer(true, problem_.teacher, nullptr);
  }

  void run() {
    ops::HeadOptions head{.num_classes = problem_.classes};
    PlainProducts products;
    OneShard shard;
    if (has_library_ && !tests_run_on_gpu()) head.products = &products;
    if (is_chosen(5)) head.shards = &shard;
    if (!is_chosen(3)) head.memory_budget = 1 + random_.below(6000);
    const std::int64_t bytes =
        ops::kept_logits_bytes(student_.value(), head, true, teacher_ ? &*teacher_ : nullptr);
    const bool keeps = bytes > 0 && is_chosen(2);
    if (keeps) head.kept_logits = {arrays_.emplace_back(DType::kUInt8, bytes).view()};

    const HeadOutcome expected = textbook_head(problem_);
    const ops::HeadGradients gradients = draw_gradients();
    check_results(call(keeps ? ops::HeadGradients{} : gradients, head, 1), expected);
    if (keeps) {
      head.kept_logits.value().are_made = true;
      check_results(call(gradients, head, 1), expected);
    }
    check_gradients(expected);

    head.kept_logits =
        keeps ? std::optional(ops::KeptLogits{head.kept_logits.value().memory}) : std::nullopt;
    const std::string before = gradient_bytes();
    call(gradients, head, 3);
    if (gradient_bytes() != before) fail("three threads give other bits than one");
  }

 private:
  /// An operand's values as the head sees them, and its gradient.
  struct Operand {
    Values values = {};
    Dims shape = {};
    const Array* grad = nullptr;
  };
  enum Role : std::uint8_t { kInput, kWeight, kBias, kLowInput, kLowWeight };
  using Operands = std::array<Operand, 5>;

  bool is_chosen(int one_in) { return random_.below(one_in) == 0; }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream text;
    ((text << "trial " << number_ << ": ") << ... << parts);
    throw Broken(text.str());
  }

  const Array& place(DType dtype, const Dims& shape, const Values& values = {}) {
    const Layout layout =
        is_chosen(2) ? Layout::kDense : kLayouts.at(random_.below(kLayouts.size()));
    return arrays_.emplace_back(dtype, shape, Placement{layout, is_chosen(8) ? 1 : 0}, values);
  }

  std::optional<View> place_if_any(const Values& values, const Dims& shape) {
    return values.empty() ? std::nullopt : std::optional<View>(place(wide_, shape, values).view());
  }

  /// Multiples of `step`, up to four times that.
  Values draw_steps(std::int64_t count, double step, bool is_signed = true) {
    Values values(count);
    for (double& value : values)
      value = step * static_cast<double>(is_signed ? random_.below(9) - 4 : random_.below(5));
    return values;
  }

  Dims with_last(std::int64_t size) const {
    Dims shape = batch_;
    shape.push_back(size);
    return shape;
  }

  void draw_labels() {
    HeadProblem& p = problem_;
    if (p.kind == HeadKind::kDivergence) return;
    if (p.kind == HeadKind::kPicks) p.picks = random_.below(5);
    const bool ignores = is_chosen(2);
    p.labels.resize(p.tokens * p.picks);
    for (double& label : p.labels)
      label = ignores && is_chosen(3) ? -1 : static_cast<double>(random_.below(p.classes));
    labels_ = place(is_chosen(2) ? DType::kInt64 : DType::kInt8,
                    p.kind == HeadKind::kPicks ? with_last(p.picks) : batch_, p.labels)
                  .view();
  }

  void draw_options() {
    HeadProblem& p = problem_;
    if (is_chosen(3)) p.softcap = 4;
    if (is_chosen(3)) p.temperature = 0.75;
    if (p.kind == HeadKind::kLoss || p.kind == HeadKind::kDivergence) {
      p.reduction = static_cast<ops::Reduction>(random_.below(3));
      if (is_chosen(3)) p.sample_weight = draw_steps(p.tokens, 0.5, false);
    }
    if (p.kind == HeadKind::kLoss) {
      if (is_chosen(3)) p.smoothing = 0.125;
      if (is_chosen(3)) p.z_loss = 0.0625;
      if (is_chosen(3)) p.class_weight = draw_steps(p.classes, 0.5, false);
      for (double& weight : p.class_weight) weight += 0.25;
    }
    if (p.kind == HeadKind::kScores && is_chosen(2)) p.entropy_upstream = draw_steps(p.tokens, 0.5);
    p.upstream = p.reduction == ops::Reduction::kNone ? draw_steps(p.tokens * p.picks, 0.5)
                                                      : Values(p.tokens, -1.5);
    class_weight_ = place_if_any(p.class_weight, p.classes);
    sample_weight_ = place_if_any(p.sample_weight, batch_);
  }

  /// The logits are exact in every dtype. The states of a token that does not count are NaN.
  ops::Linear draw_layer(bool has_weight, std::vector<long double>& logits, Operands* kept) {
    Operands own;
    const bool is_cast = has_weight && is_chosen(3);
    const auto draw = [&](Role role, const Dims& shape, double step) -> View {
      const bool is_input = role == kInput || role == kLowInput;
      const std::int64_t width = role == kBias ? 1 : shape[shape.size() - 1];
      Values values = draw_steps((is_input ? problem_.tokens : columns_) * width, step);
      own.at(role) = {values, shape};
      for (std::int64_t i = 0; is_input && i < std::ssize(values); ++i) {
        if (!problem_.counts(i / width)) values[i] = std::nan("");
      }
      return place(is_cast && is_chosen(2) ? wide_ : dtype_, shape, values).view();
    };
    const std::int64_t features = has_weight ? random_.below(35) : columns_;
    ops::Linear linear{draw(kInput, with_last(features), has_weight ? 0.25 : 1)};
    if (has_weight) linear.weight = draw(kWeight, {columns_, features}, 0.25);
    if (has_weight && is_chosen(2)) linear.bias = draw(kBias, columns_, 0.25);
    if (has_weight && is_chosen(3)) {
      linear.low_rank = {draw(kLowInput, with_last(2), 0.25),
                         draw(kLowWeight, {columns_, 2}, 0.25)};
    }
    if (is_cast) linear.dtype = dtype_;

    for (std::int64_t t = 0; t < problem_.tokens; ++t) {
      for (std::int64_t c = 0; c < problem_.classes; ++c) {
        long double sum = !has_weight   ? own[kInput].values[t * columns_ + c]
                          : linear.bias ? own[kBias].values[c]
                                        : 0;
        for (const Role role : {kInput, kLowInput}) {
          const Operand& weight = own.at(role + 1);
          for (std::int64_t j = 0, size = weight.shape.empty() ? 0 : weight.shape[1]; j < size;
               ++j) {
            sum += own.at(role).values[t * size + j] * weight.values[c * size + j];
          }
        }
        logits.push_back(sum);
      }
    }
    if (kept != nullptr) *kept = own;
    return linear;
  }

  ops::HeadGradients draw_gradients() {
    std::array<const MutableView*, 5> views{};
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (operands_.at(i).shape.empty() || is_chosen(5)) continue;
      operands_.at(i).grad = &place(is_chosen(2) ? wide_ : dtype_, operands_.at(i).shape);
      views.at(i) = &operands_.at(i).grad->view();
    }
    const HeadProblem& p = problem_;
    const Array& upstream = p.reduction == ops::Reduction::kNone
                                ? place(wide_, value_shape(), p.upstream)
                                : place(wide_, {}, {-1.5});
    return {
        {views[0], views[1], views[2], views[3], views[4]},
        &upstream.view(),
        p.entropy_upstream.empty() ? nullptr : &place(wide_, batch_, p.entropy_upstream).view()};
  }

  Dims value_shape() const {
    if (problem_.reduction != ops::Reduction::kNone) return {};
    return problem_.kind == HeadKind::kPicks ? with_last(problem_.picks) : batch_;
  }

  HeadOutcome call(const ops::HeadGradients& gradients, const ops::HeadOptions& head, int threads) {
    const HeadProblem& p = problem_;
    const Array& values = place(wide_, value_shape());
    const Array& entropy = place(wide_, batch_);
    const Array& mean = place(wide_, batch_);
    const Array& flags = place(DType::kUInt8, batch_);
    const MutableView correct(flags.view().data(), DType::kBool, batch_, flags.view().strides(),
                              test_device());
    const ops::ScoreOptions scoring{-1, p.softcap, p.temperature};
    const ops::Linear& linear = student_.value();
    BackwardsPool pool(threads);
    const Context context{.threads = &pool};
    if (p.kind == HeadKind::kLoss) {
      ops::linear_cross_entropy(linear, labels_.value(), values,
                                {.weight = class_weight_,
                                 .ignore_index = -1,
                                 .reduction = p.reduction,
                                 .label_smoothing = p.smoothing,
                                 .sample_weight = sample_weight_,
                                 .softcap = p.softcap,
                                 .temperature = p.temperature,
                                 .z_loss = p.z_loss},
                                gradients, head, context);
    } else if (p.kind == HeadKind::kPicks) {
      ops::linear_gather_logprobs(linear, labels_.value(), values, scoring, gradients, head,
                                  context);
    } else if (p.kind == HeadKind::kScores) {
      ops::linear_token_logprobs(linear, labels_.value(),
                                 {&values.view(), &entropy.view(), &correct, &mean.view()}, scoring,
                                 gradients, head, context);
      return {values.values(), entropy.values(), flags.values(), mean.values(), {}, {}};
    } else {
      ops::linear_distillation_loss(linear, teacher_.value(),
                                    {.loss = &values.view(), .entropy = &entropy.view()},
                                    {.temperature = p.temperature,
                                     .softcap = p.softcap,
                                     .sample_weight = sample_weight_,
                                     .reduction = p.reduction},
                                    gradients, head, context);
      return {values.values(), entropy.values(), {}, {}, {}, {}};
    }
    return {values.values(), {}, {}, {}, {}, {}};
  }

  void check_results(const HeadOutcome& found, const HeadOutcome& expected) const {
    const double margin = wide_ == DType::kFloat64 ? 1e-13 : 1e-5;
    const auto compare = [&](const char* name, const Values& own, const Values& exact) {
      for (std::size_t i = 0; i < own.size(); ++i) {
        const bool agrees =
            std::abs(own[i] - exact[i]) <= margin * std::max(std::abs(exact[i]), 1.0);
        if (!agrees && !(std::isnan(own[i]) && std::isnan(exact[i])))
          fail(name, "[", i, "] is ", own[i], ", but must be ", exact[i]);
      }
    };
    compare("value", found.values, expected.values);
    compare("entropy", found.entropy, expected.entropy);
    compare("correct", found.correct, expected.correct);
    compare("mean logit", found.mean_logit, expected.mean_logit);
  }

  /// Calls `f(element, factor)` for each element of an operand that a logit depends on.
  template <class F>
  void for_each_derivative(Role role, std::int64_t t, std::int64_t c, F f) const {
    if (operands_[kWeight].shape.empty()) return f(t * columns_ + c, 1);
    if (role == kBias) return f(c, 1);
    const bool is_input = role == kInput || role == kLowInput;
    const Operand& other = operands_.at(is_input ? role + 1 : role - 1);
    const std::int64_t size = other.shape[other.shape.size() - 1];
    for (std::int64_t j = 0; j < size; ++j)
      f((is_input ? t : c) * size + j, other.values[(is_input ? c : t) * size + j]);
  }

  void check_gradients(const HeadOutcome& expected) const {
    for (const Role role : {kInput, kWeight, kBias, kLowInput, kLowWeight}) {
      const Array* const grad = operands_.at(role).grad;
      if (grad == nullptr) continue;
      const Values found = grad->values();
      std::vector<long double> exact(found.size());
      std::vector<long double> size(found.size());
      for (std::int64_t i = 0; i < problem_.tokens * problem_.classes; ++i) {
        for_each_derivative(role, i / problem_.classes, i % problem_.classes,
                            [&](std::int64_t at, double factor) {
                              exact[at] += expected.gradient[i] * factor;
                              size[at] += expected.gradient_size[i] * std::abs(factor);
                            });
      }
      // The logits' gradient may be rounded once to the operands' dtype, and the result is rounded.
      const bool may_round = dtype_ == DType::kBFloat16 || has_library_;
      const double margin = (wide_ == DType::kFloat64 ? 1e-13 : 1e-5) +
                            (may_round ? unit_roundoff(dtype_) : 0) +
                            unit_roundoff(grad->view().dtype());
      const double least = dtype_ == DType::kFloat16 ? 0x1p-24 : 0;
      for (std::size_t i = 0; i < found.size(); ++i) {
        if (!(std::abs(found[i] - exact[i]) <= margin * size[i] + (size[i] > 0 ? least : 0))) {
          fail("gradient ", int{role}, "[", i, "] is ", found[i], ", but must be ", exact[i]);
        }
      }
      if (!grad->gaps_are_intact()) fail("gradient ", int{role}, " was written out of bounds");
    }
  }

  std::string gradient_bytes() const {
    std::string all;
    for (const Operand& operand : operands_)
      all += operand.grad != nullptr ? operand.grad->bytes() : "";
    return all;
  }

  Random random_;
  int number_;
  DType dtype_;
  DType wide_;
  Dims batch_;
  HeadProblem problem_;
  /// The classes with their padding.
  std::int64_t columns_;
  bool has_library_;
  std::deque<Array> arrays_;
  Operands operands_;
  std::optional<ops::Linear> student_;
  std::optional<ops::Linear> teacher_;
  std::optional<View> labels_;
  std::optional<View> class_weight_;
  std::optional<View> sample_weight_;
};

}  // namespace

void heads_hold_for_random_cases(const Case& base) {
  cpu::tuning::Thresholds lowered;
  lowered.products_per_thread = lowered.elements_per_thread = lowered.share_elements = 1;
  const WithThresholds in_force(lowered);
  for (int number = 0; number < (tests_run_on_gpu() ? 120 : 800); ++number)
    HeadTrial(base.dtype, number).run();
}

}  // namespace softlane::test
