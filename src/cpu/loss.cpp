// What a cross-entropy needs before and after its walk over the logits: the class weights, the
// check of the labels, the mean's divisor and the reduced loss.
#include <algorithm>
#include <array>
#include <limits>
#include <memory>

#include "core/shards.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/launch.h"
#include "cpu/row_values.h"
#include "cpu/tuning.h"

namespace softlane::cpu {
namespace {

using core::double_word;
using core::DoubleWord;
using core::LossProblem;
using core::LossSum;
using core::Problem;

/// Per-row values are read this many at a time.
constexpr int kBatch = 256;

template <class F>
void for_each_batch(std::int64_t total, F&& f) {
  for (std::int64_t first = 0; first < total; first += kBatch) {
    f(first, static_cast<int>(std::min<std::int64_t>(kBatch, total - first)));
  }
}

/// A weight that cannot spoil a bfloat16 result: see simd::round_to_upper_half.
double without_payload(double x) {
  return std::isnan(x) ? std::numeric_limits<double>::quiet_NaN() : x;
}

template <class Real>
void copy_weights(const double* from, std::int64_t count, std::int64_t padded, void* to) {
  auto* copy = static_cast<Real*>(to);
  std::transform(from, from + count, copy, [](double x) { return static_cast<Real>(x); });
  std::fill(copy + count, copy + padded, Real{0});
}

/// Fills `table`, which has room for twice `padded` doubles.
void prepare_class_weights(const Problem& problem, std::int64_t padded, double* table,
                           LossJob& job) {
  const LossProblem& loss = job.problem;
  for_each_batch(loss.all_classes, [&](std::int64_t first, int count) {
    read_doubles(loss.class_weight, first, count, table + first);
  });
  std::transform(table, table + loss.all_classes, table, without_payload);
  job.class_weight = table;
  if (loss.labels.data != nullptr && loss.smoothing == 0) return;

  LossSum total;
  for (std::int64_t c = 0; c < loss.all_classes; ++c) total.add(double_word(table[c]));
  job.total_weight = total.total();
  job.padded_class_weight = table + padded;
  (problem.is_double ? copy_weights<double> : copy_weights<float>)(table + loss.first_class,
                                                                   problem.classes, padded,
                                                                   table + padded);
}

/// Whether all lie in [0, end), by their sign bits: the baseline x86 cannot compare such vectors.
bool are_all_below(const std::int64_t* labels, int count, std::int64_t end) {
  std::uint64_t signs = 0;
  for (int i = 0; i < count; ++i) {
    const auto label = static_cast<std::uint64_t>(labels[i]);
    signs |= label | (end - 1 - label);
  }
  return signs >> 63U == 0;
}

/// Checks the labels, and sums the weights of the rows that count. Returns false at a bad label.
bool survey_rows(const Problem& problem, const LossJob& job, DoubleWord<double>& weight_sum) {
  const LossProblem& loss = job.problem;
  const bool has_labels = loss.labels.data != nullptr;
  const bool by_class = has_labels && job.class_weight != nullptr;
  const bool by_sample = loss.sample_weight.data != nullptr;
  const bool is_weighted = loss.is_mean && (by_class || by_sample);
  const bool ignores_a_class = job.ignore_index >= 0 && job.ignore_index < loss.all_classes;
  std::array<std::int64_t, kBatch> labels;
  std::array<double, kBatch> weights;
  std::int64_t ignored = 0;
  std::int64_t bad = 0;
  LossSum sum;
  for_each_batch(has_labels || is_weighted ? problem.rows : 0, [&](std::int64_t first, int count) {
    if (has_labels) {
      read_labels(loss.labels, first, count, labels.data());
      const bool are_ordinary =
          !ignores_a_class && are_all_below(labels.data(), count, loss.all_classes);
      for (int i = 0; !are_ordinary && i < count; ++i) {
        if (loss.ignore_index && labels[i] == job.ignore_index) {
          ++ignored;
        } else if (labels[i] < 0 || labels[i] >= loss.all_classes) {
          ++bad;
        }
      }
    }
    if (!is_weighted || bad > 0) return;
    if (by_sample) read_doubles(loss.sample_weight, first, count, weights.data());
    for (int i = 0; i < count; ++i) {
      if (has_labels && labels[i] == job.ignore_index) continue;
      const DoubleWord<double> weight =
          double_word(by_sample ? weights[i] : job.class_weight[labels[i]]);
      sum.add(by_sample && by_class ? weight * double_word(job.class_weight[labels[i]]) : weight);
    }
  });
  weight_sum = is_weighted ? sum.total() : double_word(static_cast<double>(problem.rows - ignored));
  return bad == 0;
}

/// Rows without classes get what ignored rows get: zeros.
void fill_empty_rows(const Problem& problem, const LossProblem& loss) {
  const bool is_forward = !core::is_loss_backward(problem.op);
  for (std::int64_t row = 0; is_forward && row < problem.rows; ++row) {
    for (const core::Line* line :
         {&problem.row_output, &loss.row_max, &loss.row_rest, &loss.entropy, &loss.is_argmax}) {
      write_if_wanted(*line, row, 0);
    }
    for (int i = 0; i < core::kShardSummaryValues; ++i) {
      write_if_wanted(loss.summary, row, 0, i * loss.summary_stride);
    }
  }
}

// Out of line, so that no arithmetic can be moved across the change of floating-point mode.
[[gnu::noinline]] bool compute(const Problem& problem, const LossProblem& loss,
                               const Launch& launch, std::int64_t padded_classes) {
  auto* weight_table = reinterpret_cast<double*>(launch.extra());
  auto* share_sums = reinterpret_cast<LossSum*>(weight_table + 2 * padded_classes);
  std::uninitialized_default_construct_n(share_sums, launch.shares());
  LossJob job{loss,
              loss.ignore_index.value_or(-1),
              nullptr,
              nullptr,
              double_word(static_cast<double>(loss.all_classes)),
              {},
              share_sums};
  if (padded_classes > 0) prepare_class_weights(problem, padded_classes, weight_table, job);

  DoubleWord<double> weight_sum{};
  if (!survey_rows(problem, job, weight_sum)) return false;
  job.divisor = loss.is_mean ? core::mean_divisor(weight_sum, problem.classes) : double_word(1.0);

  launch.run(&job);
  if (problem.classes == 0) fill_empty_rows(problem, loss);

  if (loss.reduced_loss.data != nullptr) {
    LossSum sum;
    for (int share = 0; share < launch.shares(); ++share) sum.add(share_sums[share]);
    write_if_wanted(loss.reduced_loss, 0, core::reduced_loss(sum, job.divisor, loss.empty_mean));
  }
  return true;
}

}  // namespace

bool run_loss(const Problem& problem, const LossProblem& loss, const Context& context) {
  // Room for the last load of the widest register, wherever it starts.
  constexpr std::int64_t kPadding = 16;
  const std::int64_t padded_classes =
      loss.class_weight.data != nullptr ? loss.all_classes + kPadding : 0;
  const Launch launch(problem, context,
                      2 * padded_classes * sizeof(double) + tuning::kShares * sizeof(LossSum));
  const KernelFloatMode mode;
  return compute(problem, loss, launch, padded_classes);
}

}  // namespace softlane::cpu
