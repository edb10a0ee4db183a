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
#include "cpu/threads.h"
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
void for_each_batch(std::int64_t begin, std::int64_t end, F&& f) {
  for (std::int64_t first = begin; first < end; first += kBatch) {
    f(first, static_cast<int>(std::min<std::int64_t>(kBatch, end - first)));
  }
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
  for_each_batch(0, loss.all_classes, [&](std::int64_t first, int count) {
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

/// Adds the products `a(i) * b(i)` of two batches of weights.
template <class A, class B>
void add_weights(A a, B b, int count, bool is_double, LossSum& sum) {
  int i = 0;
  if (!is_double) {
    // Plain doubles have bits to spare for a batch, and four of them do not wait for each other.
    std::array<double, 4> parts{};
    for (; i + 4 <= count; i += 4) {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) parts[k] += a(i + k) * b(i + k);
    }
    for (const double part : parts) sum.add(double_word(part));
  }
  for (; i < count; ++i) sum.add(double_word(a(i)) * double_word(b(i)));
}

/// What the labels and weights of some rows come to.
struct Survey {
  std::int64_t ignored = 0;
  bool has_bad_label = false;
  LossSum weight;
};

bool is_weighted_mean(const LossProblem& loss) {
  return loss.is_mean && (loss.sample_weight.data != nullptr ||
                          (loss.labels.data != nullptr && loss.class_weight.data != nullptr));
}

Survey survey_rows(const Problem& problem, const LossJob& job, std::int64_t begin,
                   std::int64_t end) {
  const LossProblem& loss = job.problem;
  const bool has_labels = loss.labels.data != nullptr;
  const bool by_class = has_labels && loss.class_weight.data != nullptr;
  const bool by_sample = loss.sample_weight.data != nullptr;
  const bool is_weighted = is_weighted_mean(loss);
  const bool ignores_a_class = job.ignore_index >= 0 && job.ignore_index < loss.all_classes;
  std::array<std::int64_t, kBatch> labels;
  std::array<double, kBatch> of_rows;
  std::array<double, kBatch> of_labels;
  std::int64_t ignored = 0;
  bool is_bad = false;
  LossSum sum;
  for_each_batch(begin, end, [&](std::int64_t first, int count) {
    if (is_weighted && by_sample) read_doubles(loss.sample_weight, first, count, of_rows.data());
    if (has_labels) read_labels(loss.labels, first, count, labels.data());
    if (has_labels && (ignores_a_class || !are_all_below(labels.data(), count, loss.all_classes))) {
      // The rows that count move to the front.
      int kept = 0;
      for (int i = 0; i < count; ++i) {
        const bool counts = !loss.ignore_index || labels[i] != job.ignore_index;
        labels[kept] = labels[i];
        if (is_weighted && by_sample) of_rows[kept] = of_rows[i];
        kept += counts ? 1 : 0;
      }
      ignored += count - kept;
      count = kept;
      is_bad = is_bad || !are_all_below(labels.data(), count, loss.all_classes);
    }
    if (!is_weighted || is_bad) return;
    const auto add = [&](auto a, auto b) { add_weights(a, b, count, problem.is_double, sum); };
    const auto one = [](int /*i*/) { return 1.0; };
    const auto of_row = [&](int i) { return of_rows[i]; };
    if (!by_class) return add(of_row, one);
    if (!by_sample && job.class_weight != nullptr) {
      return add([&](int i) { return job.class_weight[labels[i]]; }, one);
    }
    read_label_weights(loss.class_weight, job.class_weight, labels.data(), count, of_labels.data());
    add([&](int i) { return of_labels[i]; }, [&](int i) { return by_sample ? of_rows[i] : 1; });
  });
  return {ignored, is_bad, sum};
}

/// The parts depend on the number of rows alone, so the sum's bits do not depend on the threads.
Survey survey_in_parts(const Problem& problem, const LossJob& job, const Launch& launch) {
  if (job.problem.labels.data == nullptr && !is_weighted_mean(job.problem)) return {};
  constexpr int kMostParts = 32;
  const auto parts = static_cast<int>(
      std::min<std::int64_t>(problem.rows / tuning::thresholds.elements_per_thread, kMostParts));
  if (parts < 2) return survey_rows(problem, job, 0, problem.rows);

  std::array<Survey, kMostParts> surveys;
  const int workers = std::clamp(launch.workers(), 1, parts);
  const auto start = [&](int part) {
    return part < parts ? problem.rows / parts * part : problem.rows;
  };
  for_each_share(launch.threads(), workers, parts, [&](int part, int /*worker*/) {
    surveys[part] = survey_rows(problem, job, start(part), start(part + 1));
  });
  Survey all;
  for (const Survey& part : surveys) {
    all.ignored += part.ignored;
    all.has_bad_label = all.has_bad_label || part.has_bad_label;
    all.weight.add(part.weight);
  }
  return all;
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
              true,
              share_sums};
  if (padded_classes > 0) prepare_class_weights(problem, padded_classes, weight_table, job);

  const Survey survey = survey_in_parts(problem, job, launch);
  if (survey.has_bad_label) return false;
  const DoubleWord<double> weight =
      is_weighted_mean(loss) ? survey.weight.total()
                             : double_word(static_cast<double>(problem.rows - survey.ignored));
  job.divisor = loss.is_mean ? core::mean_divisor(weight, problem.classes) : double_word(1.0);
  job.may_skip_rows =
      survey.ignored > 0 || loss.sample_weight.data != nullptr || job.divisor.hi == 0;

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
  const bool needs_every_weight = loss.labels.data == nullptr || loss.smoothing != 0;
  const bool has_table =
      loss.class_weight.data != nullptr &&
      (needs_every_weight || problem.rows > loss.all_classes / tuning::kTableEntriesPerLookup);
  const std::int64_t padded_classes = has_table ? loss.all_classes + kPadding : 0;
  const Launch launch(problem, context,
                      2 * padded_classes * sizeof(double) + tuning::kShares * sizeof(LossSum));
  const KernelFloatMode mode;
  return compute(problem, loss, launch, padded_classes);
}

}  // namespace softlane::cpu
