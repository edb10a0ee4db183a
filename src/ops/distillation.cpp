// The distillation loss: check, fold, dispatch.
#include "softlane/distillation.h"

#include "core/convert.h"
#include "core/dispatch.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/last_dim.h"

namespace softlane::ops {
namespace {

using core::fail;

constexpr std::string_view kDistillation = "distillation_loss";
static_assert(sizeof(core::DistillationSummary) == kDistillationSummaryValues * sizeof(double));

/// Returns the batch shape. Only a shard may have no classes.
Dims check_sides(const View& student, const View& teacher, bool is_shard) {
  check_floating(kDistillation, {{"student", &student}, {"teacher", &teacher}});
  if (!is_shard || student.rank() == 0) check_last_dim(kDistillation, {"student", &student});
  check_shape(kDistillation, {"teacher", &teacher}, student.shape(), "the shape of student");
  return without_last(student.shape());
}

void check_summary(Named summary, Dims shape) {
  if (summary.view == nullptr) return;
  shape.push_back(kDistillationSummaryValues);
  check_shape(kDistillation, summary, shape, "a summary for each row");
  core::Line line;
  core::flatten(*summary.view, line);
  const bool is_dense = line.axis.is_uniform() && line.axis.stride() == sizeof(double);
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(line.data) % sizeof(double) == 0;
  if (line.dtype != DType::kFloat64 || (summary.view->numel() > 0 && !(is_dense && is_aligned))) {
    fail<ValueError>(kDistillation, summary.name, " has dtype ", line.dtype, " and strides ",
                     summary.view->strides(), ", but must be a dense, aligned array of float64");
  }
}

void check_stage(const DistillationStage& stage, const DistillationResults& results,
                 const Dims& batch) {
  using enum DistillationStage::Kind;
  if (stage.kind > kFinish) {
    fail<ValueError>(kDistillation, "the stage is ", static_cast<int>(stage.kind),
                     ", but must be kWhole, kNormalizers, kDivergences or kFinish");
  }
  const View* const earlier = stage.summaries;
  const bool has_earlier = earlier != nullptr && earlier->rank() > 0 && earlier->shape()[0] > 0;
  if (stage.kind >= kDivergences ? !has_earlier : earlier != nullptr) {
    fail<ValueError>(kDistillation,
                     "summaries must be given for kDivergences and kFinish, and only for those");
  }
  if ((stage.kind == kNormalizers || stage.kind == kDivergences) &&
      (results.loss != nullptr || results.grad != nullptr || results.entropy != nullptr)) {
    fail<ValueError>(kDistillation, "kNormalizers and kDivergences have no result but the summary");
  }
  check_summary({"summary", results.summary}, batch);
  if (earlier == nullptr) return;
  Dims stacked = earlier->shape()[0];
  for (const std::int64_t size : batch) stacked.push_back(size);
  check_summary({"summaries", earlier}, stacked);
}

/// k c tanh(x / c) is the cap c k on k x.
core::Scaling scaling_for(double scale, std::optional<double> softcap, double temperature) {
  return {scale / temperature, softcap.value_or(0) / scale};
}

}  // namespace

void check_distillation_options(const DistillationOptions& options, std::string_view op) {
  check_options(LossOptions{.reduction = options.reduction,
                            .softcap = options.softcap,
                            .temperature = options.temperature},
                {.op = op});
  check_range(op, "beta", options.beta, 0, 1);
  if (options.teacher_softcap) check_range(op, "teacher_softcap", *options.teacher_softcap);
  check_range(op, "scale", options.scale);
  check_range(op, "teacher_scale", options.teacher_scale);
}

ResultForm distillation_loss_form(const View& student, const View& teacher,
                                  const DistillationOptions& options) {
  const Dims batch = check_sides(student, teacher, false);
  return {any_double({&student, &teacher}) ? DType::kFloat64 : DType::kFloat32,
          options.reduction == Reduction::kNone ? batch : Dims()};
}

void distillation_loss(const View& student, const View& teacher, const DistillationResults& results,
                       const DistillationOptions& options, const View* grad_output,
                       const Context& context, const DistillationStage& stage) {
  constexpr std::string_view kOp = kDistillation;
  const Dims batch = check_sides(student, teacher, stage.kind != DistillationStage::Kind::kWhole);
  check_distillation_options(options);
  check_stage(stage, results, batch);
  const bool is_reduced = options.reduction != Reduction::kNone;
  const Named first{"student", &student};
  const Named second{"teacher", &teacher};
  const Named weights{"sample_weight", or_null(options.sample_weight)};
  const Named upstream{"grad_output", grad_output};
  const Named earlier{"summaries", stage.summaries};
  const Named loss{"loss", results.loss};
  const Named grad{"grad", results.grad};
  const Named entropy{"entropy", results.entropy};
  const Named summary{"summary", results.summary};
  check_floating(kOp, {weights, upstream, loss, grad, entropy});
  check_shape(kOp, weights, batch, "one weight for each row");
  check_shape(kOp, loss, is_reduced ? Dims() : batch, "as the reduction asks");
  check_shape(kOp, grad, student.shape(), "the shape of student");
  check_shape(kOp, entropy, batch, "one value for each row");
  const bool is_scalar = grad_output != nullptr && grad_output->rank() == 0;
  if (!is_scalar) {
    check_shape(kOp, upstream, is_reduced ? Dims() : batch, "the shape of the loss, or a scalar");
  }
  const bool is_number = is_scalar && grad_output->device().type == DeviceType::kCpu;
  check_devices(kOp,
                {first, second, weights, is_number ? Named() : upstream, earlier, loss, grad,
                 entropy, summary},
                context);
  check_overlap(kOp, grad, {first, second}, {weights, upstream, earlier});
  check_overlap(kOp, loss, {}, {first, second, weights, upstream, earlier, grad});
  check_overlap(kOp, entropy, {}, {first, second, weights, upstream, earlier, grad, loss});
  check_overlap(kOp, summary, {}, {first, second, weights, upstream, earlier, grad, loss, entropy});

  core::DistillationProblem problem;
  problem.settings = {
      static_cast<core::DistillationStage>(stage.kind),
      options.beta,
      scaling_for(options.scale, options.softcap, options.temperature),
      scaling_for(options.teacher_scale, options.teacher_softcap, options.temperature),
      stage.summaries != nullptr ? stage.summaries->shape()[0] : 0,
      results.entropy != nullptr || results.summary != nullptr};
  problem.rows = rows_of(student).numel();
  problem.classes = student.shape()[batch.size()];
  problem.is_double = any_double({&student, &teacher, results.loss, results.grad});
  problem.is_mean = options.reduction == Reduction::kMean;
  fold_rows(student, true, problem.student);
  fold_rows(teacher, true, problem.teacher);
  if (results.grad != nullptr) fold_rows(*results.grad, true, problem.grad);
  const auto fold = [](Named given, core::Line& line) {
    if (given.view != nullptr) core::flatten(*given.view, line);
  };
  fold(weights, problem.sample_weight);
  fold(loss, is_reduced ? problem.reduced_loss : problem.row_loss);
  fold(entropy, problem.entropy);
  if (is_number) {
    core::with_floating(grad_output->dtype(), [&]<class T>(std::type_identity<T>) {
      problem.scalar_grad_output =
          core::convert<double>(core::load_unaligned<T>(grad_output->data()));
    });
  } else {
    fold(upstream, problem.grad_output);
  }
  if (stage.summaries != nullptr) {
    problem.summaries = static_cast<const std::byte*>(stage.summaries->data());
  }
  if (results.summary != nullptr)
    problem.summary = static_cast<std::byte*>(results.summary->data());
  dispatch(problem, student.device(), context);
}

}  // namespace softlane::ops
