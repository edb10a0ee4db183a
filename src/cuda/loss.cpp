// What a loss needs before and after its walk over the logits: the class weights, the
// mean's divisor and the reduced loss. All of it stays on the device, so the host never waits.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/launch.h"
#include "cuda/tuning.h"

namespace softlane::cuda {
namespace {

using core::double_word;
using core::DoubleWord;
using core::LossProblem;
using core::Problem;
using Of = SumArguments::Of;

/// Queues the sums of one call. They share one piece of scratch.
class LossSums {
 public:
  LossSums(Submission& launch, std::int64_t rows, std::int64_t classes, bool is_double,
           const LossProblem& loss)
      : launch_(launch) {
    sum_.is_double = is_double;
    sum_.classes = loss.all_classes;
    sum_.weights = {launch.translate(loss.labels),
                    {loss.ignore_index.has_value(), loss.ignore_index.value_or(0)},
                    launch.translate(loss.class_weight),
                    launch.translate(loss.sample_weight)};
    sum_.empty_mean = loss.empty_mean;
    sum_.reduced_loss = launch.translate(loss.reduced_loss);

    const bool by_class = loss.class_weight.data != nullptr;
    const bool has_labels = loss.labels.data != nullptr;
    needs_table_ = by_class && (!has_labels || loss.smoothing != 0);
    needs_norm_ = loss.is_mean && (has_labels || loss.sample_weight.data != nullptr);
    const bool is_reduced = loss.reduced_loss.data != nullptr;
    const DoubleWord<double> divisor =
        loss.is_mean ? core::mean_divisor(double_word(static_cast<double>(rows)), classes)
                     : double_word(1.0);
    sum_.norm.on_host = {divisor, double_word(loss.is_negated ? -1.0 : 1.0) / divisor};
    if (!needs_table_ && !needs_norm_ && !is_reduced) return;

    const std::size_t real = is_double ? sizeof(double) : sizeof(float);
    const std::size_t loss_bytes = is_reduced ? 2 * real * rows : 0;
    const std::size_t table_bytes = needs_table_ ? real * table_size() : 0;
    std::byte* const scratch = launch.scratch(sizeof(Results) + loss_bytes + table_bytes);
    auto* const results = reinterpret_cast<Results*>(scratch);
    sum_.partial_sums = results->partial_sums;
    if (needs_norm_) sum_.norm.on_device = sum_.new_norm = &results->norm;
    if (is_reduced) sum_.row_losses = scratch + sizeof(Results);
    if (needs_table_) {
      sum_.total_weight = &results->total_weight;
      sum_.weight_table = scratch + sizeof(Results) + loss_bytes;
    }
  }

  /// Tells the walk where its inputs will be, and where the rows' losses go.
  void connect(LossArguments& walk) const {
    walk.weights = sum_.weights;
    walk.total_weight = {double_word(static_cast<double>(sum_.classes)), sum_.total_weight};
    walk.norm = sum_.norm;
    walk.weight_table = sum_.weight_table;
    walk.row_losses = sum_.row_losses;
  }

  void before_walk(std::int64_t rows) {
    if (needs_table_) add_up(Of::kClassWeights, table_size());
    if (needs_norm_) add_up(Of::kRowWeights, rows);
  }

  void after_walk(std::int64_t rows) {
    if (sum_.reduced_loss.data != nullptr) add_up(Of::kLosses, rows);
  }

 private:
  static constexpr int kMostBlocks = 1024;

  struct Results {
    Norm norm;
    DoubleWord<double> total_weight;
    core::LossSum partial_sums[kMostBlocks];
  };

  std::int64_t table_size() const { return sum_.classes + 2 * kWeightPadding; }

  void add_up(Of terms, std::int64_t count) {
    const Kernel kernel = runtime().small_kernel(SmallKernel::kSum);
    sum_.terms = terms;
    sum_.count = count;
    sum_.joins = false;
    // Once there is a second launch, each thread may as well take few terms.
    const std::int64_t blocks =
        count <= kMostThreads * tuning::kTermsPerThread
            ? 1
            : std::min({count / (4 * kMostThreads), std::int64_t{kMostBlocks},
                        launch_.limits().grid_blocks});
    launch_.launch(kernel, {blocks, kMostThreads, 1, kExchangeBytes}, &sum_);
    if (blocks == 1) return;
    sum_.count = blocks;
    sum_.joins = true;
    launch_.launch(kernel, {1, kMostThreads, 1, kExchangeBytes}, &sum_);
  }

  Submission& launch_;
  SumArguments sum_{};
  bool needs_table_;
  bool needs_norm_;
};

template <class Real>
core::LossSettings<Real> settings_for(const Problem& problem, const LossProblem& loss,
                                      const LossArguments& walk) {
  return core::loss_settings<Real>(problem, loss, walk.total_weight.on_host,
                                   walk.weight_table != nullptr);
}

}  // namespace

void run_loss(const Problem& problem, const LossProblem& loss, double scalar_grad_output,
              Stream stream) {
  // The terms of these gradients may cancel, which would magnify a fast exponential's error.
  const bool may_cancel = loss.smoothing != 0 || loss.log_probs;
  Launch launch(problem, may_cancel ? Accuracy::kExact : Accuracy::kFast, stream);
  LossSums sums(launch, problem.rows, problem.classes, problem.is_double, loss);
  LossArguments& walk = launch.arguments().loss;
  sums.connect(walk);
  walk.float_settings = settings_for<float>(problem, loss, walk);
  walk.double_settings = settings_for<double>(problem, loss, walk);
  walk.first_class = loss.first_class;
  walk.all_classes = loss.all_classes;
  walk.grad_output = launch.translate(loss.grad_output);
  walk.scalar_grad_output = scalar_grad_output;
  walk.row_max = launch.translate(loss.row_max);
  walk.row_rest = launch.translate(loss.row_rest);
  walk.entropy = launch.translate(loss.entropy);
  walk.is_argmax = launch.translate(loss.is_argmax);
  walk.entropy_grad = launch.translate(loss.entropy_grad);
  walk.summary = launch.translate(loss.summary);
  walk.summary_stride = loss.summary_stride;
  walk.is_negated = loss.is_negated;
  walk.label_positions = launch.translate(loss.label_positions);
  walk.fault = &runtime().label_fault(stream.device);

  sums.before_walk(problem.rows);
  launch.walk();
  sums.after_walk(problem.rows);
}

void run(const core::DistillationProblem& problem, Stream stream) {
  Submission submission(stream);
  LossProblem loss(1);
  loss.is_mean = problem.is_mean;
  loss.sample_weight = problem.sample_weight;
  loss.reduced_loss = problem.reduced_loss;
  LossSums sums(submission, problem.rows, 1, true, loss);
  LossArguments shared{};
  sums.connect(shared);
  DistillationArguments arguments{};
  Problem rows(problem.rows, problem.classes, problem.is_double);
  const auto set_side = [&](int side, const core::Matrix& logits, const core::Scaling& scaling) {
    rows.inputs[side] = logits;
    arguments.is_capped |= scaling.is_capped();
    arguments.float_scalers[side] = core::Scaler<float>(scaling);
    arguments.double_scalers[side] = core::Scaler<double>(scaling);
  };
  set_side(DistillationArguments::kStudent, problem.student, problem.settings.student);
  set_side(DistillationArguments::kTeacher, problem.teacher, problem.settings.teacher);
  rows.output = problem.grad;
  submission.translate(rows, arguments);
  arguments.settings = problem.settings;
  arguments.sample_weight = shared.weights.sample_weight;
  arguments.grad_output = submission.translate(problem.grad_output);
  arguments.scalar_grad_output = problem.scalar_grad_output;
  arguments.summaries = problem.summaries;
  arguments.row_loss = submission.translate(problem.row_loss);
  arguments.entropy = submission.translate(problem.entropy);
  arguments.summary = problem.summary;
  arguments.norm = shared.norm;
  arguments.row_losses = shared.row_losses;
  sums.before_walk(problem.rows);
  if (problem.rows > 0) {
    const bool keeps =
        problem.settings.beta != 0 && problem.settings.stage == core::DistillationStage::kWhole;
    const HeldRowKernels kernels = runtime().held_row_kernels(element_type(rows));
    const Plan plan = plan_distillation(rows, keeps, submission.limits());
    arguments.geometry = plan.geometry;
    submission.launch_tasks(kernels.distill(arguments), plan, problem.rows, arguments);
  }
  sums.after_walk(problem.rows);
}

void run(const core::MergeProblem& merge, Stream stream) {
  Submission submission(stream);
  if (merge.rows == 0) return;
  const MergeArguments arguments{merge.rows,
                                 merge.shards,
                                 submission.translate(merge.summary),
                                 merge.summary_stride,
                                 merge.shard_stride,
                                 merge.z_loss,
                                 merge.is_negated,
                                 submission.translate(merge.loss),
                                 submission.translate(merge.entropy),
                                 submission.translate(merge.is_argmax),
                                 submission.translate(merge.row_max),
                                 submission.translate(merge.row_rest)};
  const std::int64_t blocks =
      std::min((merge.rows - 1) / kMostThreads + 1, submission.limits().grid_blocks);
  submission.launch(runtime().small_kernel(SmallKernel::kMergeShards), {blocks, kMostThreads},
                    &arguments);
}

}  // namespace softlane::cuda
