#include "softlane/distillation.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "support/formats.h"
#include "support/last_dim.h"
#include "support/plan_shapes.h"
#include "support/pools.h"
#include "support/random.h"
#include "support/random_cases.h"

namespace softlane::test {
namespace {

using Wide = long double;
using WideRow = std::vector<Wide>;

WideRow textbook_log_softmax(const double* x, std::int64_t classes, double temperature) {
  const Wide max = *std::max_element(x, x + classes);
  WideRow result(classes);
  Wide sum = 0;
  for (std::int64_t c = 0; c < classes; ++c)
    sum += std::exp(result[c] = (x[c] - max) / temperature);
  for (Wide& value : result) value -= std::log(sum);
  return result;
}

Wide textbook_kl(const WideRow& log_p, const WideRow& log_q) {
  Wide sum = 0;
  for (std::size_t c = 0; c < log_p.size(); ++c) {
    if (std::isfinite(log_p[c])) sum += std::exp(log_p[c]) * (log_p[c] - log_q[c]);
  }
  return sum;
}

struct TextbookRow {
  TextbookRow(const WideRow& log_s, const WideRow& log_t, Wide beta) : grad(log_s.size()) {
    WideRow log_m = beta == 0 ? log_s : log_t;
    for (std::size_t c = 0; beta > 0 && beta < 1 && c < log_m.size(); ++c) {
      log_m[c] = std::log(beta * std::exp(log_t[c]) + (1 - beta) * std::exp(log_s[c]));
    }
    const Wide of_student = textbook_kl(log_s, log_m);
    const Wide share = beta == 1 ? 1 : 1 - beta;
    loss = share * of_student + (beta == 0 ? 1 : beta) * textbook_kl(log_t, log_m);
    for (std::size_t c = 0; c < grad.size(); ++c) {
      const Wide s = std::exp(log_s[c]);
      if (beta == 0) grad[c] = s - std::exp(log_t[c]);
      if (s == 0) continue;
      if (beta != 0) grad[c] = share * s * (log_s[c] - log_m[c] - of_student);
      entropy -= s * log_s[c];
    }
  }

  Wide loss;
  Wide entropy = 0;
  WideRow grad;
};

/// Classes [first, end) of every row.
MutableView classes_of(const MutableView& x, std::int64_t first, std::int64_t end) {
  const auto skipped = first * x.strides()[1] * static_cast<std::int64_t>(size_of(x.dtype()));
  return {static_cast<std::byte*>(x.data()) + (first < end ? skipped : 0),
          x.dtype(),
          {x.shape()[0], end - first},
          x.strides(),
          x.device()};
}

/// Takes three shards through the stages. A shard may have no classes.
void distill_in_shards(const MutableView& student, const MutableView& teacher,
                       const ops::DistillationResults& results,
                       const ops::DistillationOptions& options, const View& upstream) {
  using enum ops::DistillationStage::Kind;
  const std::int64_t rows = student.shape()[0];
  const std::int64_t ends[] = {0, student.shape()[1] / 5, student.shape()[1] / 2,
                               student.shape()[1]};
  const Dims shape = {3, rows, ops::kDistillationSummaryValues};
  const Array summaries[] = {{DType::kFloat64, shape}, {DType::kFloat64, shape}};
  for (int round = 0; round < 3; ++round) {
    for (int shard = 0; shard < 3; ++shard) {
      const auto part = [&](const MutableView& x) {
        return classes_of(x, ends[shard], ends[shard + 1]);
      };
      const MutableView grad = part(*results.grad);
      auto* const all = static_cast<double*>(summaries[round % 2].view().data());
      const MutableView own(all + shard * rows * shape[2], {rows, shape[2]}, {}, test_device());
      ops::distillation_loss(part(student), part(teacher),
                             round < 2
                                 ? ops::DistillationResults{.summary = &own}
                                 : ops::DistillationResults{results.loss, &grad, results.entropy},
                             options, &upstream, {},
                             {std::array{kNormalizers, kDivergences, kFinish}[round],
                              round > 0 ? &summaries[round - 1].view() : nullptr});
    }
  }
}

void check_distillation(const Case& c, Random& random) {
  const std::int64_t rows = c.shape[0];
  const std::int64_t classes = c.shape[1];
  // The teacher is far from the student, or so near that the divergence is about 1e-8, or equal.
  const double apart = std::array{3.0, 30.0, 0.1, 2e-4, 0.0}[random.below(5)];
  const double offset = apart > 0 && random.below(3) == 0 ? 700 : 0;
  const std::int64_t masks = random.below(4);
  Values s(rows * classes);
  Values t(s.size());
  Values weights(rows);
  for (double& weight : weights) weight = static_cast<double>(random.below(4)) / 2;
  weights[0] = 1;
  for (std::size_t i = 0; i < s.size(); ++i) {
    s[i] = 3 * random.normal();
    t[i] = s[i] + apart * random.normal() - offset;
    if (masks < 2 && i % classes % 5 == 1) t[i] = -HUGE_VAL;
    if (masks == 0 && i % classes % 5 == 1) s[i] = -HUGE_VAL;
    if (weights[i / classes] == 0) s[i] = std::nan("");
  }
  const DType wide = c.dtype == DType::kFloat64 ? c.dtype : DType::kFloat32;
  const Array student(c.dtype, c.shape, c.input, s);
  const Array teacher(c.dtype, c.shape, c.others.value_or(c.input), t);
  const Array sample_weight(DType::kFloat32, rows, {}, weights);
  const Array upstream(DType::kFloat32, {}, {}, {3});
  s = student.values();
  t = teacher.values();
  const ops::DistillationOptions options{
      .beta = std::array{0.0, 0.0, 0.0, 1.0, 0.5, 0.001, 0.9}[random.below(7)],
      .temperature = random.below(2) == 0 ? 1.0 : 2.0,
      .sample_weight = sample_weight.view(),
      .reduction = static_cast<ops::Reduction>(random.below(3))};
  const bool is_reduced = options.reduction != ops::Reduction::kNone;
  const Array loss(wide, is_reduced ? Dims() : Dims(rows));
  const Array entropy(wide, rows);
  const Array apart_grad(c.dtype, c.shape, c.others.value_or(c.input));
  const Array& grad = c.in_place ? student : apart_grad;
  const ops::DistillationResults results{&loss.view(), &grad.view(), &entropy.view()};
  if (c.seed % 3 == 2) {
    distill_in_shards(student, teacher, results, options, upstream.view());
  } else {
    BackwardsPool pool(3);
    Workspace workspace;
    ops::distillation_loss(student, teacher, results, options, &upstream.view(),
                           {&pool, &workspace});
  }

  const auto expect = [&](const char* what, double got, Wide exact, Wide allowed) {
    if (got == exact || std::abs(got - exact) <= allowed) return;
    std::ostringstream message;
    message << what << " is " << got << ", not " << exact << " +- " << allowed << ", for beta "
            << options.beta << " and logits " << apart << " apart";
    throw Broken(c, message.str());
  };
  const Wide unit = wide == DType::kFloat64 ? 0x1p-53 : 0x1p-24;
  // The contract's 1e-4 is about 1700 units. The last term is the reference's own error.
  const auto allowed_for = [&](Wide x) { return (1600 * x + 1e-12 * 0x1p24) * unit + 2e-17; };
  Wide divisor = 0;
  for (const double weight : weights) divisor += weight;
  if (options.reduction != ops::Reduction::kMean) divisor = 1;
  const Values losses = loss.values();
  const Values entropies = entropy.values();
  const Values grads = grad.values();
  Wide total = 0;
  for (std::int64_t row = 0; row < rows; ++row) {
    const double* const got = &grads[row * classes];
    if (weights[row] == 0) {
      for (std::int64_t k = 0; k < classes; ++k) expect("a skipped gradient", got[k], 0, 0);
      if (!is_reduced) expect("a skipped loss", losses[row], 0, 0);
      continue;
    }
    const WideRow log_s = textbook_log_softmax(&s[row * classes], classes, options.temperature);
    const WideRow log_t = textbook_log_softmax(&t[row * classes], classes, options.temperature);
    const TextbookRow exact(log_s, log_t, options.beta);
    const Wide weighted = weights[row] * exact.loss;
    total += weighted / divisor;
    if (!is_reduced) expect("a row's loss", losses[row], weighted, allowed_for(weighted));
    if (!is_reduced && apart == 0 && masks != 1) expect("the loss of equals", losses[row], 0, 0);
    expect("the entropy", entropies[row], exact.entropy, 8 * unit * (1 + exact.entropy));
    const Wide factor = 3 * weights[row] / divisor / options.temperature;
    for (std::int64_t k = 0; std::isfinite(exact.loss) && k < classes; ++k) {
      const Wide own = factor * exact.grad[k];
      const Wide ratio = std::isfinite(log_s[k] - log_t[k]) ? std::abs(log_s[k] - log_t[k]) : 0;
      const Wide size = (std::exp(log_s[k]) + std::exp(log_t[k])) * (1 + ratio + exact.loss);
      expect("a gradient", got[k], own,
             16 * unit * factor * size + ulp(c.dtype, static_cast<double>(own)) + 1e-35);
    }
  }
  if (is_reduced) expect("the loss", losses[0], total, allowed_for(total));
  if (!grad.gaps_are_intact()) throw Broken(c, "a write between the gradient's elements");
}

}  // namespace

void distills_in_every_tier(const Case& base) {
  for_each_held_row_case(base, 2, [](const Case& c) {
    Random random(c.seed * 4 + static_cast<int>(c.dtype));
    check_distillation(c, random);
  });
}

void distills_random_cases(const Case& base) {
  const int count = random_case_count(tests_run_on_gpu() ? 40 : 100);
  for (int i = 0; i < count; ++i) {
    Case c = base;
    c.seed = i;
    Random random(i * 4 + static_cast<int>(c.dtype));
    c.shape = {1 + random.below(4), 1 + random.below(i % 50 == 7 ? 10000 : (i % 2 == 0 ? 9 : 400))};
    // Several tiles of rows with few classes.
    if (i % 10 == 3) c.shape = {60 + random.below(90), 1 + random.below(i % 20 == 3 ? 12 : 170)};
    c.input = {kLayouts[random.below(2) * random.below(6)], 0, i % 4 == 0};
    c.others = Placement{kLayouts[random.below(2) * random.below(6)]};
    c.in_place = i % 5 == 0;
    check_distillation(c, random);
  }
}

}  // namespace softlane::test
