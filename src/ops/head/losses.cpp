// The four heads. Each gives the loop over chunks a loss, which it makes of the ops on logits.
#include "core/shards.h"
#include "ops/checks.h"
#include "ops/head/chunks.h"

namespace softlane::ops {
namespace head {
namespace {

/// Room for a chunk's summaries, and their exchange with the other shards.
class Summaries {
 public:
  Summaries(Chunks& chunks, DType dtype, std::int64_t values)
      : shards_(chunks.call().head.shards),
        device_(chunks.matrices().device()),
        dtype_(dtype),
        values_(values) {
    if (shards_ == nullptr) return;
    const std::int64_t bytes =
        chunks.chunk_size() * values * static_cast<std::int64_t>(size_of(dtype));
    own_ = chunks.matrices().allocate(bytes);
    all_ = chunks.matrices().allocate(bytes * shards_->size());
  }

  bool are_needed() const { return shards_ != nullptr; }

  MutableView own(const Chunk& chunk) const {
    return {own_, dtype_, {chunk.size, values_}, {}, device_};
  }

  MutableView exchange(const Chunk& chunk) const {
    MutableView all(all_, dtype_, {shards_->size(), chunk.size, values_}, {}, device_);
    shards_->all_gather(own(chunk), all);
    return all;
  }

 private:
  Shards* shards_;
  Device device_;
  DType dtype_;
  std::int64_t values_;
  std::byte* own_ = nullptr;
  std::byte* all_ = nullptr;
};

/// The loss of the three heads that have labels.
class LabelLoss {
 public:
  LabelLoss(Chunks& chunks, const LossOptions& options)
      : chunks_(chunks),
        table_(chunks.table()),
        options_(options),
        summaries_(chunks, chunks.dtype(), core::kShardSummaryValues) {
    const Call& call = chunks.call();
    options_.ignore_index = -1;
    options_.reduction = Reduction::kNone;
    options_.dim = 1;
    if (summaries_.are_needed()) {
      const bool with_entropy = table_.entropy != nullptr || table_.correct != nullptr;
      options_.shard = {chunks.vocabulary().first, chunks.vocabulary().classes, with_entropy};
    }
    if (!call.has_picks) return;
    picks_ = call.labels->shape()[call.labels->rank() - 1];
    unused_losses_ = chunks.matrices().allocate<double>(chunks.chunk_size());
    if (call.has_gradients())
      picked_ = chunks.matrices().allocate<double>(chunks.chunk_size() * picks_);
  }

  void operator()(const ChunkLogits& given) {
    const Chunk& chunk = given.chunk;
    const auto slice = [&](void* array, DType dtype) { return chunks_.slice(array, dtype, chunk); };
    const MutableView logits = chunks_.matrices().view_of(given.logits);
    const MutableView gradient = chunks_.matrices().view_of(given.gradient);
    const MutableView labels = slice(table_.labels, DType::kInt64).value();
    const MutableView statistics =
        chunks_.slice(table_.statistics, chunks_.dtype(), chunk, 2).value();
    const MutableView losses =
        unused_losses_ == nullptr
            ? slice(table_.values, chunks_.dtype()).value()
            : chunks_.slice(unused_losses_, chunks_.dtype(), {0, chunk.size}).value();
    const auto entropy = slice(table_.entropy, chunks_.dtype());
    const auto correct = slice(table_.correct, DType::kBool);
    const auto upstream = slice(table_.upstream, DType::kFloat64);
    const auto entropy_upstream = slice(table_.entropy_upstream, DType::kFloat64);
    options_.sample_weight = slice(table_.weights, DType::kFloat64);

    if (const auto uniform_loss = slice(table_.uniform_loss, chunks_.dtype())) {
      LossOptions uniform = options_;
      uniform.label_smoothing = 1;
      if (uniform.shard) uniform.shard->with_entropy = false;
      forward(chunk, logits, labels, {.loss = &*uniform_loss}, uniform);
    }
    LossResults results{.loss = &losses,
                        .entropy = or_null(entropy),
                        .correct = or_null(correct),
                        .statistics = &statistics};
    const bool has_picks = chunks_.call().has_picks;
    if (upstream && !options_.shard && !has_picks && !entropy_upstream) {
      results.grad = &gradient;
      return loss_forward(logits, labels, results, options_, {.loss = &*upstream}, context());
    }
    forward(chunk, logits, labels, results, options_);
    if (has_picks) take_picks(core::PicksProblem::Step::kRead, chunk, given.logits);
    if (!upstream) return;
    loss_backward(logits, labels, {statistics, or_null(entropy)},
                  {.loss = &*upstream, .entropy = or_null(entropy_upstream)}, gradient, options_,
                  context());
    if (has_picks) take_picks(core::PicksProblem::Step::kWriteGradient, chunk, given.gradient);
  }

 private:
  const Context& context() const { return chunks_.matrices().context(); }

  void forward(const Chunk& chunk, const View& logits, const View& labels,
               const LossResults& results, const LossOptions& options) const {
    if (!options.shard) return loss_forward(logits, labels, results, options, {}, context());
    const MutableView summary = summaries_.own(chunk);
    loss_forward(logits, labels, {.summary = &summary}, options, {}, context());
    merge_shards(summaries_.exchange(chunk), results, options, context());
  }

  void take_picks(core::PicksProblem::Step step, const Chunk& chunk,
                  const StridedMatrix& matrix) const {
    chunks_.matrices().run(
        core::PicksProblem{.step = step,
                           .logits = matrix,
                           .table = table_,
                           .first = chunk.first,
                           .picks = picks_,
                           .first_class = chunks_.vocabulary().first,
                           .scaling = {1 / options_.temperature, options_.softcap.value_or(0)},
                           .picked = picked_});
  }

  Chunks& chunks_;
  const core::TokenTable& table_;
  LossOptions options_;
  Summaries summaries_;
  // The rest is for picks. Their rows' statistics come with the loss of one of them.
  std::int64_t picks_ = 0;
  void* unused_losses_ = nullptr;
  double* picked_ = nullptr;
};

/// Completes `call` from the options, and runs it.
void run_with_labels(Call call, const LossOptions& options, const Context& context) {
  call.ignore_index = options.ignore_index;
  call.class_weight = or_null(options.weight);
  call.sample_weight = or_null(options.sample_weight);
  call.reduction = options.reduction;
  call.scale = 1 / options.temperature;
  call.options = {options.label_smoothing, options.softcap.value_or(0), options.z_loss};
  call.check_options = [&] {
    check_options(options, {.op = call.op});
    if (options.shard || options.dim.value_or(-1) != -1) {
      core::fail<ValueError>(
          call.op,
          "a shard or a dim is given, but a head has its classes last, and takes "
          "its shards in HeadOptions");
    }
  };
  Chunks chunks(call, context);
  LabelLoss loss(chunks, options);
  chunks.run(std::ref(loss));
}

LossOptions loss_options(const ScoreOptions& options) {
  return {.ignore_index = options.ignore_index,
          .reduction = Reduction::kNone,
          .softcap = options.softcap,
          .temperature = options.temperature};
}

void distill_chunk(Chunks& chunks, const Summaries& summaries, DistillationOptions options,
                   const ChunkLogits& given) {
  using enum DistillationStage::Kind;
  const Chunk& chunk = given.chunk;
  const core::TokenTable& table = chunks.table();
  const Context& context = chunks.matrices().context();
  const MutableView student = chunks.matrices().view_of(given.logits);
  const MutableView teacher = chunks.matrices().view_of(given.teacher);
  const auto losses = chunks.slice(table.values, chunks.dtype(), chunk);
  const auto entropy = chunks.slice(table.entropy, chunks.dtype(), chunk);
  const auto upstream = chunks.slice(table.upstream, DType::kFloat64, chunk);
  options.reduction = Reduction::kNone;
  options.sample_weight = chunks.slice(table.weights, DType::kFloat64, chunk);

  std::optional<View> earlier;
  if (summaries.are_needed()) {
    const MutableView summary = summaries.own(chunk);
    for (const DistillationStage::Kind stage : {kNormalizers, kDivergences}) {
      distillation_loss(student, teacher, {.summary = &summary}, options, nullptr, context,
                        {stage, or_null(earlier)});
      earlier = summaries.exchange(chunk);
    }
  }
  distillation_loss(student, teacher,
                    {or_null(losses), upstream ? &student : nullptr, or_null(entropy)}, options,
                    or_null(upstream), context, {earlier ? kFinish : kWhole, or_null(earlier)});
}

}  // namespace
}  // namespace head

void linear_cross_entropy(const Linear& linear, const View& target, const MutableView& loss,
                          const LossOptions& options, const HeadGradients& gradients,
                          const HeadOptions& head, const Context& context) {
  head::run_with_labels({.op = linear.weight ? "linear_cross_entropy" : "cross_entropy",
                         .linear = linear,
                         .gradients = gradients,
                         .head = head,
                         .labels = &target,
                         .results = {.logprob = &loss}},
                        options, context);
}

void linear_token_logprobs(const Linear& linear, const View& target, const TokenScores& scores,
                           const ScoreOptions& options, const HeadGradients& gradients,
                           const HeadOptions& head, const Context& context) {
  head::run_with_labels({.op = "token_logprobs",
                         .linear = linear,
                         .gradients = gradients,
                         .head = head,
                         .labels = &target,
                         .results = scores,
                         .is_negated = true},
                        head::loss_options(options), context);
}

void linear_gather_logprobs(const Linear& linear, const View& index, const MutableView& logprobs,
                            const ScoreOptions& options, const HeadGradients& gradients,
                            const HeadOptions& head, const Context& context) {
  head::run_with_labels({.op = "gather_logprobs",
                         .linear = linear,
                         .gradients = gradients,
                         .head = head,
                         .labels = &index,
                         .has_picks = true,
                         .results = {.logprob = &logprobs}},
                        head::loss_options(options), context);
}

void linear_distillation_loss(const Linear& student, const Linear& teacher,
                              const DistillationResults& results,
                              const DistillationOptions& options, const HeadGradients& gradients,
                              const HeadOptions& head, const Context& context) {
  constexpr std::string_view kOp = "linear_distillation_loss";
  const auto check_own = [&] {
    check_distillation_options(options, kOp);
    if (results.grad != nullptr || results.summary != nullptr) {
      core::fail<ValueError>(kOp,
                             "grad or summary is asked for, but the results are loss and entropy");
    }
  };
  const head::Call call{.op = kOp,
                        .linear = student,
                        .gradients = gradients,
                        .head = head,
                        .teacher = &teacher,
                        .sample_weight = or_null(options.sample_weight),
                        .reduction = options.reduction,
                        .results = {.logprob = results.loss, .entropy = results.entropy},
                        .scale = options.scale / options.temperature,
                        .check_options = check_own,
                        .options = {options.beta, options.temperature, options.softcap.value_or(0),
                                    options.teacher_softcap.value_or(0), options.teacher_scale}};
  head::Chunks chunks(call, context);
  const head::Summaries summaries(chunks, DType::kFloat64, kDistillationSummaryValues);
  chunks.run([&](const head::ChunkLogits& given) {
    head::distill_chunk(chunks, summaries, options, given);
  });
}

}  // namespace softlane::ops
