// The checks of a cross-entropy's arguments, and the shapes and dtypes of its results.
#include <algorithm>
#include <array>
#include <bit>

#include "core/shards.h"
#include "ops/checks.h"
#include "ops/loss_call.h"

namespace softlane::ops {
namespace {

using core::fail;

Dims with_values(Dims batch, std::int64_t values) {
  batch.push_back(values);
  return batch;
}

/// That the results and the options go together.
void check_combination(const LossCall& call) {
  const std::string_view op = call.names.op;
  const LossResults& results = call.results;
  const LossOptions& options = call.options;
  const auto require = [&](bool holds, const auto&... message) {
    if (!holds) fail<ValueError>(op, message...);
  };
  if (call.is_dense() && (call.has_entropy() || options.shard)) {
    fail<TypeError>(op, call.names.target, " has dtype ", call.target.dtype(),
                    ", but must hold integer labels");
  }
  require(!call.is_dense() || options.ignore_index < 0, "ignore_index is ", options.ignore_index,
          ", but a target of probabilities has no labels to ignore; leave it negative and give "
          "such rows a sample_weight of 0");
  require(!call.has_entropy() || options.label_smoothing == 0, "label_smoothing is ",
          options.label_smoothing, ", but must be 0 for an entropy or for correct");
  require(options.reduction == Reduction::kNone || !(call.is_negated() || options.shard),
          "reduction must be kNone for a logprob or for a shard");
  require(call.upstream.loss == nullptr || call.upstream.logprob == nullptr,
          "both loss and logprob have a gradient, but only one may");
  if (call.is_backward) {
    return require(call.upstream.entropy == nullptr || call.entropy() != nullptr,
                   "the entropy has a gradient, so it must be among the saved results");
  }
  require(call.upstream.entropy == nullptr,
          "the entropy has a gradient, but only loss_backward takes one");
  require((results.loss == nullptr || call.upstream.logprob == nullptr) &&
              (results.logprob == nullptr || call.upstream.loss == nullptr),
          "the gradient that is given must be that of the result, loss or logprob");
  if (options.shard) {
    return require(results.summary != nullptr && call.loss() == nullptr &&
                       results.entropy == nullptr && results.correct == nullptr &&
                       results.statistics == nullptr && results.grad == nullptr,
                   "the only result of a shard is its summary; merge_shards gives the others");
  }
  require(results.summary == nullptr, "a summary is asked for, but options.shard is not set");
  require((results.loss != nullptr) != (results.logprob != nullptr),
          "exactly one of the results loss and logprob must be given");
}

void check_shapes(const LossCall& call, core::DimSet class_dim) {
  const LossNames& names = call.names;
  const std::string_view op = names.op;
  const Dims& shape = call.logits.shape();
  const Dims batch = reduced_shape(shape, class_dim, false);
  const auto check_batch = [&](Named argument, std::string_view why = "") {
    check_shape(op, argument, batch, "the shape of ", names.logits, " without the class dim", why);
  };
  if (call.is_dense()) {
    check_shape(op, {names.target, &call.target}, shape, "the shape of ", names.logits,
                ", as a floating target holds class probabilities (labels need an integer dtype)");
  } else if (!batch.empty() || call.target.shape() != Dims(1)) {  // As PyTorch: one row, one label.
    check_batch({names.target, &call.target},
                ", as an integer target holds labels (class probabilities need a floating dtype)");
  }
  std::int64_t classes = shape[std::countr_zero(class_dim)];
  if (const std::optional<Shard>& shard = call.options.shard) {
    if (shard->first_class < 0 || shard->all_classes < classes ||
        shard->first_class > shard->all_classes - classes) {
      fail<ValueError>(op, "the shard has ", classes, " classes from ", shard->first_class,
                       " on, but they must lie among its all_classes, ", shard->all_classes);
    }
    classes = shard->all_classes;
  }
  check_shape(op, {names.weight, or_null(call.options.weight)}, classes,
              "one weight for each class");
  check_batch({names.sample_weight, or_null(call.options.sample_weight)});
  check_shape(op, {names.grad, call.results.grad}, shape, "the shape of ", names.logits);

  const bool is_reduced = call.options.reduction != Reduction::kNone;
  check_row_results(op, call.results, batch, is_reduced);
  if (call.grad_output() != nullptr && call.grad_output()->rank() > 0) {
    check_shape(op, {names.grad_output, call.grad_output()}, is_reduced ? Dims() : batch,
                "the shape of the loss, or a scalar");
  }
  if (call.saved == nullptr) return;
  check_shape(op, {"statistics", call.statistics()}, with_values(batch, 2),
              "two values for each row");
  check_batch({"entropy", call.entropy()});
  check_batch({"the entropy's gradient", call.upstream.entropy});
}

}  // namespace

core::DimSet check_class_dim(const View& logits, const LossOptions& options,
                             const LossNames& names) {
  const std::size_t rank = logits.rank();
  if (rank == 0) {
    fail<IndexError>(names.op, names.logits, " is 0-D, but needs a dim for the classes");
  }
  return check_dims(names.op, options.dim.value_or(rank == 1 ? 0 : 1), {names.logits, &logits});
}

void check_options(const LossOptions& options, const LossNames& names) {
  if (options.reduction > Reduction::kMean) {
    fail<ValueError>(names.op, "reduction is ", static_cast<int>(options.reduction),
                     ", but must be kNone, kSum or kMean");
  }
  check_range(names.op, "label_smoothing", options.label_smoothing, 0, 1);
  if (options.softcap) check_range(names.op, "softcap", *options.softcap);
  check_range(names.op, "temperature", options.temperature);
  check_range(names.op, "z_loss", options.z_loss, 0);
}

void check_row_results(std::string_view op, const LossResults& results, const Dims& batch,
                       bool is_reduced) {
  const Named loss{"loss", results.loss};
  const Named logprob{"logprob", results.logprob};
  const Named entropy{"entropy", results.entropy};
  const Named correct{"correct", results.correct};
  const Named statistics{"statistics", results.statistics};
  const Named summary{"summary", results.summary};
  constexpr std::string_view kWhy = "the shape of logits without the class dim";
  check_floating(op, {loss, logprob, entropy, statistics, summary});
  if (correct.view != nullptr && correct.view->dtype() != DType::kBool) {
    fail<TypeError>(op, "correct has dtype ", correct.view->dtype(), ", but must be bool");
  }
  check_shape(op, loss, is_reduced ? Dims() : batch, is_reduced ? "as the loss is reduced" : kWhy);
  const auto is_given = [](const Named& result) { return result.view != nullptr; };
  if (std::ranges::none_of(std::array{logprob, entropy, correct, statistics, summary}, is_given))
    return;
  for (const Named& result : {logprob, entropy, correct}) check_shape(op, result, batch, kWhy);
  if (statistics.view != nullptr) {
    check_shape(op, statistics, with_values(batch, 2), "two values for each row");
  }
  if (summary.view != nullptr) {
    check_shape(op, summary, with_values(batch, core::kShardSummaryValues),
                "as loss_result_form gives it");
  }
  check_overlap(op, loss, {}, {entropy, correct, statistics});
  check_overlap(op, logprob, {}, {entropy, correct, statistics});
  check_overlap(op, entropy, {}, {correct, statistics});
  check_overlap(op, correct, {}, {statistics});
}

void check(const LossCall& call, core::DimSet class_dim, const Context& context) {
  const LossNames& names = call.names;
  const std::string_view op = names.op;
  const Named logits{names.logits, &call.logits};
  const Named target{names.target, &call.target};
  const Named weight{names.weight, or_null(call.options.weight)};
  const Named sample_weight{names.sample_weight, or_null(call.options.sample_weight)};
  const Named grad_output{names.grad_output, call.grad_output()};
  const Named entropy_grad{"the entropy's gradient", call.upstream.entropy};
  const Named loss{call.results.loss != nullptr ? "loss" : "logprob", call.loss()};
  const Named entropy{"entropy", call.entropy()};
  const Named correct{"correct", call.results.correct};
  const Named statistics{"statistics", call.statistics()};
  const Named summary{"summary", call.results.summary};
  const Named grad{names.grad, call.results.grad};

  check_floating(op, {logits, weight, sample_weight, grad_output, entropy_grad, entropy, grad});
  if (call.target.dtype() == DType::kBool) {
    fail<TypeError>(op, names.target,
                    " has dtype bool, but must hold integer labels or floating probabilities");
  }
  for (const auto& [name, view] : {statistics, summary}) {
    if (view == nullptr || view->dtype() == DType::kFloat64) continue;
    const bool needs_double = any_double({&call.logits, &call.target});
    if (needs_double || view->dtype() != DType::kFloat32) {
      fail<TypeError>(op, name, " has dtype ", view->dtype(), ", but must be ",
                      needs_double ? "float64, as an input is" : "float32 or float64");
    }
  }
  check_devices(
      op,
      {logits, target, weight, sample_weight, call.has_host_scalar() ? Named{} : grad_output,
       entropy_grad, statistics, loss, entropy, correct, summary, grad},
      context);
  check_options(call.options, names);
  check_combination(call);
  check_shapes(call, class_dim);
  check_overlap(op, grad, {logits, target},
                {weight, sample_weight, grad_output, entropy_grad, entropy, statistics});
  if (call.is_backward) return;
  for (const Named& result : {loss, entropy, correct, statistics, summary}) {
    if (result.view == nullptr) continue;
    check_overlap(op, result, {}, {logits, target, weight, sample_weight, grad_output, grad});
  }
}

ResultForm loss_result_form(LossResult result, const View& logits, const View& target,
                            const LossOptions& options, std::optional<DType> dtype,
                            const LossNames& names) {
  const Dims batch = reduced_shape(logits.shape(), check_class_dim(logits, options, names), false);
  const bool is_double = dtype == DType::kFloat64 || any_double({&logits, &target});
  const DType computed = is_double ? DType::kFloat64 : DType::kFloat32;
  switch (result) {
    case LossResult::kLoss:
      return {dtype.value_or(logits.dtype()),
              options.reduction == Reduction::kNone ? batch : Dims()};
    case LossResult::kLogprob:
    case LossResult::kEntropy:
      return {computed, batch};
    case LossResult::kCorrect:
      return {DType::kBool, batch};
    case LossResult::kStatistics:
      return {computed, with_values(batch, 2)};
    case LossResult::kSummary:
      return {computed, with_values(batch, core::kShardSummaryValues)};
  }
  fail<ValueError>(names.op, "result is ", static_cast<int>(result), ", but must be a LossResult");
}

}  // namespace softlane::ops
