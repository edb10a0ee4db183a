// Cross-entropy in all its forms: check, fold, dispatch.
#include "ops/cross_entropy.h"

#include <bit>
#include <utility>

#include "core/convert.h"
#include "core/dispatch.h"
#include "core/message.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"

namespace softlane::ops {
namespace {

using core::fail;
using core::OpKind;

core::DimSet check_class_dim(std::string_view op, Named logits, const LossOptions& options) {
  const std::size_t rank = logits.view->rank();
  if (rank == 0) fail<IndexError>(op, logits.name, " is 0-D, but needs a dim for the classes");
  return check_dims(op, options.dim.value_or(rank == 1 ? 0 : 1), logits);
}

std::optional<std::int64_t> ignore_index_of(const LossCall& call) {
  return call.rules.ignores ? std::optional(call.options.ignore_index) : std::nullopt;
}

void check_options(const LossCall& call, bool is_dense) {
  const LossOptions& options = call.options;
  if (options.reduction > Reduction::kMean) {
    fail<ValueError>(call.op, "reduction is ", static_cast<int>(options.reduction),
                     ", but must be kNone, kSum or kMean");
  }
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    fail<ValueError>(call.op, "label_smoothing is ", options.label_smoothing,
                     ", but must be from 0 to 1");
  }
  if (is_dense && options.ignore_index >= 0) {
    fail<ValueError>(call.op, "ignore_index is ", options.ignore_index,
                     ", but a target of probabilities has no labels to ignore; leave it negative "
                     "and give such rows a sample_weight of 0");
  }
}

void check_shapes(const LossCall& call, core::DimSet class_dim, bool is_dense) {
  const std::string_view op = call.op;
  const LossNames& names = call.names;
  const Dims& shape = call.logits.shape();
  const Dims batch = reduced_shape(shape, class_dim, false);
  const auto check_batch = [&](Named argument, std::string_view why = "") {
    check_shape(op, argument, batch, "the shape of ", names.logits, " without the class dim", why);
  };
  if (is_dense) {
    check_shape(op, {names.target, &call.target}, shape, "the shape of ", names.logits,
                ", as a floating target holds class probabilities (labels need an integer dtype)");
  } else if (!batch.empty() || call.target.shape() != Dims(1)) {  // As PyTorch: one row, one label.
    check_batch({names.target, &call.target},
                ", as an integer target holds labels (class probabilities need a floating dtype)");
  }
  check_shape(op, {names.weight, or_null(call.options.weight)},
              call.extras.all_classes.value_or(shape[std::countr_zero(class_dim)]),
              "one weight for each class");
  check_batch({names.sample_weight, or_null(call.options.sample_weight)});
  check_shape(op, {names.grad, call.grad}, shape, "the shape of ", names.logits);

  const bool per_row = call.options.reduction == Reduction::kNone;
  if (per_row) {
    check_batch({"loss", call.loss});
  } else {
    check_shape(op, {"loss", call.loss}, {}, "as the loss is reduced");
  }
  if (call.grad_output != nullptr && call.grad_output->rank() > 0) {
    check_shape(op, {names.grad_output, call.grad_output}, per_row ? batch : Dims(),
                "the shape of the loss, or a scalar");
  }
  if (call.statistics != nullptr) {
    Dims pairs = batch;
    pairs.push_back(call.extras.entropy ? 4 : 2);
    check_shape(op, {"statistics", call.statistics}, pairs, "two values for each row");
  }
}

/// Whether `grad_output` is a number on the host, which goes with logits on any device.
bool has_host_scalar(const LossCall& call) {
  return call.grad_output != nullptr && call.grad_output->rank() == 0 &&
         call.grad_output->device().type == DeviceType::kCpu;
}

void check(const LossCall& call, core::DimSet class_dim, bool is_dense, const Context& context) {
  const Named logits{call.names.logits, &call.logits};
  const Named target{call.names.target, &call.target};
  const Named weight{call.names.weight, or_null(call.options.weight)};
  const Named sample_weight{call.names.sample_weight, or_null(call.options.sample_weight)};
  const Named grad_output{call.names.grad_output, call.grad_output};
  const Named statistics{"statistics", call.statistics};
  const Named loss{"loss", call.loss};
  const Named grad{call.names.grad, call.grad};

  check_floating(call.op, {logits, weight, sample_weight, grad_output, loss, grad});
  if (call.target.dtype() == DType::kBool) {
    fail<TypeError>(
        call.op, "target has dtype bool, but must hold integer labels or floating probabilities");
  }
  if (call.statistics != nullptr) {
    const bool needs_double = any_double({&call.logits, &call.target});
    const DType dtype = call.statistics->dtype();
    if (dtype != DType::kFloat64 && (needs_double || dtype != DType::kFloat32)) {
      fail<TypeError>(call.op, "statistics has dtype ", dtype, ", but must be ",
                      needs_double ? "float64, as an input is" : "float32 or float64");
    }
  }
  check_devices(call.op,
                {logits, target, weight, sample_weight,
                 has_host_scalar(call) ? Named{} : grad_output, statistics, loss, grad},
                context);
  check_options(call, is_dense);
  check_shapes(call, class_dim, is_dense);
  check_overlap(call.op, grad, {logits, target}, {weight, sample_weight, grad_output, statistics});
  check_overlap(call.op, loss, {},
                {logits, target, weight, sample_weight, grad_output, statistics, grad});
  if (call.loss != nullptr) {
    check_overlap(call.op, statistics, {}, {logits, target, weight, sample_weight});
  }
}

/// The position of a flat row-major index, such as "[2, 0]".
std::string subscript(const Dims& shape, std::int64_t flat) {
  std::string text;
  for (std::size_t d = shape.size(); d-- > 0; flat /= shape[d]) {
    text.insert(0, (d == 0 ? "[" : ", ") + std::to_string(flat % shape[d]));
  }
  return shape.empty() ? text : text + "]";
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
      core::fail_label(call.op, core::text(call.names.target) + subscript(call.target.shape(), i),
                       core::text(label), call.names.logits, classes, ignored);
    }
  });
  fail<IndexError>(call.op, call.names.target, " changed while its labels were being checked");
}

void fold_statistics(const LossCall& call, const core::Folding& folding, core::LossProblem& loss) {
  const View& statistics = *call.statistics;
  const std::size_t last = statistics.rank() - 1;
  const auto size = static_cast<std::int64_t>(size_of(statistics.dtype()));
  core::Line* const columns[] = {&loss.row_max, &loss.row_rest, &loss.entropy,
                                 call.loss != nullptr ? &loss.is_argmax : &loss.entropy_grad};
  for (std::int64_t i = 0; i < statistics.shape()[last]; ++i) {
    folding.fold(statistics, *columns[i]);
    columns[i]->data += i * statistics.strides()[last] * size;
  }
}

void run_on_gpu(const LossCall& call, const core::Folding& folding, const core::Problem& problem,
                core::LossProblem& loss, const Context& context) {
  double scalar = 1;
  if (has_host_scalar(call)) {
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
  cuda::run_loss(problem, loss, scalar, {call.logits.device().index, context.stream});
}

}  // namespace

Dims loss_shape(std::string_view op, const View& logits, const LossOptions& options) {
  const core::DimSet class_dim = check_class_dim(op, {"logits", &logits}, options);
  if (options.reduction != Reduction::kNone) return {};
  return reduced_shape(logits.shape(), class_dim, false);
}

void run(const LossCall& call, const Context& context) {
  const LossOptions& options = call.options;
  const bool is_dense = is_floating(call.target.dtype());
  const core::DimSet class_dim =
      check_class_dim(call.op, {call.names.logits, &call.logits}, options);
  check(call, class_dim, is_dense, context);

  const OpKind forward = is_dense ? OpKind::kDenseLoss : OpKind::kIndexLoss;
  const OpKind backward = is_dense ? OpKind::kDenseLossBackward : OpKind::kIndexLossBackward;
  const core::Folding folding(call.logits, class_dim);
  core::Problem problem(
      call.loss != nullptr ? forward : backward, folding,
      any_double({&call.logits, &call.target, call.loss, call.grad, call.statistics}));
  core::LossProblem loss(call.extras.all_classes.value_or(problem.classes));
  loss.first_class = call.extras.first_class;
  loss.ignore_index = ignore_index_of(call);
  loss.smoothing = options.label_smoothing;
  loss.z_loss = call.extras.z_loss;
  loss.is_mean = options.reduction == Reduction::kMean;
  problem.load.scaling = call.extras.scaling;
  if (call.rules.empty_mean_is_zero) loss.empty_mean = 0;
  loss.log_probs = call.rules.log_probs;
  folding.fold(call.logits, problem.inputs[0]);
  if (is_dense) {
    folding.fold(call.target, problem.inputs[1]);
  } else {
    folding.fold(call.target, loss.labels);
  }
  if (options.weight) core::flatten(*options.weight, loss.class_weight);
  if (options.sample_weight) folding.fold(*options.sample_weight, loss.sample_weight);
  if (call.grad_output != nullptr) folding.fold(*call.grad_output, loss.grad_output);
  if (call.grad != nullptr) folding.fold(*call.grad, problem.output);
  if (call.loss != nullptr) {
    const bool per_row = options.reduction == Reduction::kNone;
    folding.fold(*call.loss, per_row ? problem.row_output : loss.reduced_loss);
  }
  if (call.statistics != nullptr && problem.rows > 0) fold_statistics(call, folding, loss);
  problem.finds_argmax = loss.is_argmax.data != nullptr;
  if (call.logits.device().type == DeviceType::kCuda) {
    run_on_gpu(call, folding, problem, loss, context);
  } else if (!cpu::run_loss(problem, loss, context)) {
    report_bad_label(call, loss.all_classes);
  }
}

void cross_entropy(const View& logits, const View& target, const MutableView& loss,
                   const LossOptions& options, const Context& context) {
  run({.op = "cross_entropy",
       .logits = logits,
       .target = target,
       .options = options,
       .loss = &loss},
      context);
}

void cross_entropy_with_grad(const View& logits, const View& target,
                             const std::optional<View>& grad_output, const MutableView& loss,
                             const MutableView& grad, const LossOptions& options,
                             const Context& context) {
  run({.op = "cross_entropy_with_grad",
       .logits = logits,
       .target = target,
       .options = options,
       .loss = &loss,
       .grad = &grad,
       .grad_output = or_null(grad_output)},
      context);
}

void cross_entropy_forward(const View& logits, const View& target, const MutableView& loss,
                           const MutableView& statistics, const LossOptions& options,
                           const Context& context) {
  run({.op = "cross_entropy_forward",
       .logits = logits,
       .target = target,
       .options = options,
       .loss = &loss,
       .statistics = &statistics},
      context);
}

void cross_entropy_backward(const View& logits, const View& target, const View& statistics,
                            const std::optional<View>& grad_output, const MutableView& grad,
                            const LossOptions& options, const Context& context) {
  run({.op = "cross_entropy_backward",
       .logits = logits,
       .target = target,
       .options = options,
       .grad = &grad,
       .grad_output = or_null(grad_output),
       .statistics = &statistics},
      context);
}

}  // namespace softlane::ops
