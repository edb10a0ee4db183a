// Cross-entropy in all its forms: fold and dispatch. The checks are in loss_checks.cpp.
#include <utility>

#include "core/convert.h"
#include "core/dispatch.h"
#include "core/shards.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/loss_call.h"

namespace softlane::ops {
namespace {

using core::fail;
using core::OpKind;

std::optional<std::int64_t> ignore_index_of(const LossCall& call) {
  return call.rules.ignores ? std::optional(call.options.ignore_index) : std::nullopt;
}

/// Throws for the first label, in row-major order, that is neither a class nor ignored.
[[noreturn]] void report_bad_label(const LossCall& call, std::int64_t classes) {
  core::Line labels;
  core::flatten(call.target, labels);
  const std::optional<std::int64_t> ignored = ignore_index_of(call);
  core::with_integer(labels.dtype, [&]<class T>(std::type_identity<T>) {
    for (std::int64_t i = 0; i < call.target.numel(); ++i) {
      const auto label = core::load_unaligned<T>(labels.data + labels.axis.offset(i));
      if (ignored && std::cmp_equal(label, *ignored)) continue;
      if (std::cmp_greater_equal(label, 0) && std::cmp_less(label, classes)) continue;
      core::fail_label(call.names.op,
                       core::text(call.names.target) + subscript(call.target.shape(), i),
                       core::text(label), call.names.logits, classes, ignored);
    }
  });
  fail<IndexError>(call.names.op, call.names.target,
                   " changed while its labels were being checked");
}

/// The bytes from one value of a row to the next, in an array that has them in its last dim.
std::int64_t value_stride(const View& values) {
  return values.strides()[values.rank() - 1] * static_cast<std::int64_t>(size_of(values.dtype()));
}

/// For an argument with one value for each row, which may have been left out.
void fold_if_given(const core::Folding& folding, const View* view, core::Line& line) {
  if (view != nullptr) folding.fold(*view, line);
}

void fold_statistics(const core::Folding& folding, const View* statistics, core::Line& row_max,
                     core::Line& row_rest) {
  if (statistics == nullptr || folding.rows() == 0) return;
  folding.fold(*statistics, row_max);
  folding.fold(*statistics, row_rest);
  row_rest.data += value_stride(*statistics);
}

void fold_options(const LossCall& call, const core::Folding& folding, core::Problem& problem,
                  core::LossProblem& loss) {
  const LossOptions& options = call.options;
  if (options.shard) {
    loss.first_class = options.shard->first_class;
    loss.all_classes = options.shard->all_classes;
  }
  problem.load.scaling = {1 / options.temperature, options.softcap.value_or(0)};
  loss.ignore_index = ignore_index_of(call);
  loss.smoothing = options.label_smoothing;
  loss.z_loss = options.z_loss;
  loss.is_mean = options.reduction == Reduction::kMean;
  if (call.rules.empty_mean_is_zero) loss.empty_mean = 0;
  loss.log_probs = call.rules.log_probs;
  if (options.weight) core::flatten(*options.weight, loss.class_weight);
  fold_if_given(folding, or_null(options.sample_weight), loss.sample_weight);
}

void fold_results(const LossCall& call, const core::Folding& folding, core::Problem& problem,
                  core::LossProblem& loss) {
  const bool per_row = call.options.reduction == Reduction::kNone;
  loss.is_negated = call.is_negated();
  loss.has_entropy = call.has_entropy();
  problem.finds_argmax = loss.has_entropy && !call.is_backward;
  if (call.results.grad != nullptr) folding.fold(*call.results.grad, problem.output);
  fold_if_given(folding, call.loss(), per_row ? problem.row_output : loss.reduced_loss);
  fold_if_given(folding, call.grad_output(), loss.grad_output);
  if (loss.has_entropy) fold_if_given(folding, call.entropy(), loss.entropy);
  fold_if_given(folding, call.upstream.entropy, loss.entropy_grad);
  fold_if_given(folding, call.results.correct, loss.is_argmax);
  fold_statistics(folding, call.statistics(), loss.row_max, loss.row_rest);
  if (call.results.summary != nullptr) {
    folding.fold(*call.results.summary, loss.summary);
    loss.summary_stride = value_stride(*call.results.summary);
  }
}

void run_on_gpu(const LossCall& call, const core::Folding& folding, const core::Problem& problem,
                core::LossProblem& loss, const Context& context) {
  double scalar = 1;
  if (call.has_host_scalar()) {
    scalar = core::with_floating(loss.grad_output.dtype, [&]<class T>(std::type_identity<T>) {
      return core::convert<double>(core::load_unaligned<T>(loss.grad_output.data));
    });
    loss.grad_output.data = nullptr;
  }
  if (loss.labels.data != nullptr) {
    // The offsets in a dense array of bytes are the positions.
    core::Line positions;
    folding.fold(View(call.target.data(), DType::kInt8, call.target.shape()), positions);
    loss.label_positions = positions.axis;
  }
  cuda::run_loss(problem, loss, scalar, gpu_stream(call.logits.device(), context, Family::kLoss));
}

}  // namespace

void run(const LossCall& call, const Context& context) {
  const core::DimSet class_dim = check_class_dim(call.logits, call.options, call.names);
  check(call, class_dim, context);

  const bool is_dense = call.is_dense();
  const OpKind forward = is_dense ? OpKind::kDenseLoss : OpKind::kIndexLoss;
  const OpKind backward = is_dense ? OpKind::kDenseLossBackward : OpKind::kIndexLossBackward;
  const core::Folding folding(call.logits, class_dim);
  core::Problem problem(call.is_backward ? backward : forward, folding,
                        any_double({&call.logits, &call.target, call.loss(), call.results.grad,
                                    call.statistics(), call.entropy(), call.results.summary}));
  core::LossProblem loss(problem.classes);
  folding.fold(call.logits, problem.inputs[0]);
  if (is_dense) {
    folding.fold(call.target, problem.inputs[1]);
  } else {
    folding.fold(call.target, loss.labels);
  }
  fold_options(call, folding, problem, loss);
  fold_results(call, folding, problem, loss);
  if (call.logits.device().type == DeviceType::kCuda) {
    run_on_gpu(call, folding, problem, loss, context);
  } else if (!cpu::run_loss(problem, loss, context)) {
    report_bad_label(call, loss.all_classes);
  }
}

void loss_forward(const View& logits, const View& target, const LossResults& results,
                  const LossOptions& options, const LossGradients& upstream, const Context& context,
                  const LossNames& names) {
  run({logits, target, options, names, results, upstream}, context);
}

void loss_backward(const View& logits, const View& target, const SavedLoss& saved,
                   const LossGradients& upstream, const MutableView& grad,
                   const LossOptions& options, const Context& context, const LossNames& names) {
  run({logits, target, options, names, {.grad = &grad}, upstream, true, &saved}, context);
}

void merge_shards(const View& summaries, const LossResults& results, const LossOptions& options,
                  const Context& context) {
  constexpr std::string_view kOp = "merge_shards";
  const Named all{"summaries", &summaries};
  const std::size_t rank = summaries.rank();
  check_floating(kOp, {all});
  if (rank < 2 || summaries.shape()[rank - 1] != core::kShardSummaryValues) {
    fail<ValueError>(kOp, "summaries has shape ", summaries.shape(), ", but must be (shards, ..., ",
                     core::kShardSummaryValues, ")");
  }
  if (results.summary != nullptr || results.grad != nullptr ||
      (results.loss != nullptr && results.logprob != nullptr)) {
    fail<ValueError>(kOp, "the results may be loss or logprob, entropy, correct and statistics");
  }
  if ((results.entropy != nullptr || results.correct != nullptr) &&
      !(options.shard && options.shard->with_entropy)) {
    fail<ValueError>(kOp, "entropy or correct is asked for, but options.shard lacks with_entropy");
  }
  check_options(options, {.op = kOp});
  const MutableView* const loss = results.loss != nullptr ? results.loss : results.logprob;
  const std::initializer_list<Named> arguments = {all,
                                                  {"loss", loss},
                                                  {"entropy", results.entropy},
                                                  {"correct", results.correct},
                                                  {"statistics", results.statistics}};
  check_devices(kOp, arguments, context);
  const View first(summaries.data(), summaries.dtype(),
                   Dims(std::span(summaries.shape().begin() + 1, rank - 2)),
                   Dims(std::span(summaries.strides().begin() + 1, rank - 2)), summaries.device());
  check_row_results(kOp, results, first.shape(), false);
  for (const Named& result : std::span(arguments).subspan(1)) check_overlap(kOp, result, {}, {all});

  const core::Folding folding(first, 0);
  core::MergeProblem merge{};
  merge.rows = folding.rows();
  merge.shards = summaries.shape()[0];
  folding.fold(first, merge.summary);
  merge.summary_stride = value_stride(summaries);
  merge.shard_stride = summaries.strides()[0] * static_cast<std::int64_t>(size_of(first.dtype()));
  merge.z_loss = options.z_loss;
  merge.is_negated = results.logprob != nullptr;
  fold_if_given(folding, loss, merge.loss);
  fold_if_given(folding, results.entropy, merge.entropy);
  fold_if_given(folding, results.correct, merge.is_argmax);
  fold_statistics(folding, results.statistics, merge.row_max, merge.row_rest);
  dispatch(merge, summaries.device(), context);
}

void cross_entropy(const View& logits, const View& target, const MutableView& loss,
                   const LossOptions& options, const Context& context) {
  loss_forward(logits, target, {.loss = &loss}, options, {}, context);
}

void cross_entropy_with_grad(const View& logits, const View& target,
                             const std::optional<View>& grad_output, const MutableView& loss,
                             const MutableView& grad, const LossOptions& options,
                             const Context& context) {
  loss_forward(logits, target, {.loss = &loss, .grad = &grad}, options, {or_null(grad_output)},
               context, {.op = "cross_entropy_with_grad"});
}

void cross_entropy_forward(const View& logits, const View& target, const MutableView& loss,
                           const MutableView& statistics, const LossOptions& options,
                           const Context& context) {
  loss_forward(logits, target, {.loss = &loss, .statistics = &statistics}, options, {}, context,
               {.op = "cross_entropy_forward"});
}

void cross_entropy_backward(const View& logits, const View& target, const View& statistics,
                            const std::optional<View>& grad_output, const MutableView& grad,
                            const LossOptions& options, const Context& context) {
  loss_backward(logits, target, {statistics}, {or_null(grad_output)}, grad, options, context,
                {.op = "cross_entropy_backward"});
}

}  // namespace softlane::ops
