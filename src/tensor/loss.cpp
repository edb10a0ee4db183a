// Cross-entropy, token log-probabilities and the distillation loss on tensors.
#include "tensor/promotion.h"
#include "tensor/softmax.h"

namespace softlane {

using namespace detail;

namespace {

/// -upstream (1 - smoothing) w_c log p_c
Tensor target_gradient(const Tensor& grad, const Tensor& logits, const Tensor& weight,
                       const Tensor& rows, const ops::LossOptions& options) {
  const std::size_t dim =
      wrap_dim("cross_entropy", options.dim.value_or(logits.ndim() == 1 ? 0 : 1), logits.shape());
  const auto along_rows = [&](const Tensor& x) {
    return x.unsqueeze(static_cast<std::int64_t>(dim));
  };
  const bool per_row = options.reduction == ops::Reduction::kNone;
  Tensor factor = (per_row ? along_rows(grad) : grad) * (options.label_smoothing - 1);
  if (rows.defined()) factor = factor * along_rows(rows);
  if (options.reduction == ops::Reduction::kMean) {
    factor =
        factor / (rows.defined() ? Operand(rows.sum())
                                 : logits.numel() / std::max<std::int64_t>(logits.shape()[dim], 1));
  }
  if (weight.defined()) {
    Dims along = logits.shape();
    for (std::size_t d = 0; d < along.size(); ++d) along[d] = d == dim ? along[d] : 1;
    factor = factor * weight.reshape(along);
  }
  Tensor z = logits;
  if (options.softcap || options.temperature != 1) {
    if (size_of(z.dtype()) == 2) z = z.to(DType::kFloat32);
    if (const auto cap = options.softcap) z = *cap - 2 * *cap / ((z * (2 / *cap)).exp() + 1);
    z = z / options.temperature;
  }
  Tensor terms = factor * z.log_softmax(static_cast<std::int64_t>(dim));
  if (!rows.defined()) return terms;
  // A row of weight 0 may be NaN.
  const Tensor counts = along_rows(rows != 0);
  return map_like(terms, {MapOp::kMask, terms.dtype()}, {counts, terms});
}

ops::LossOptions with_weights(ops::LossOptions options, const Tensor& weight,
                              const Tensor& sample_weight) {
  options.weight = view_of(weight);
  options.sample_weight = view_of(sample_weight);
  return options;
}

Tensor allocate_result(ops::LossResult result, const Tensor& logits, const Tensor& target,
                       const ops::LossOptions& options, std::optional<DType> dtype,
                       const ops::LossNames& names = {}) {
  const ops::ResultForm form =
      ops::loss_result_form(result, logits.data(), target.data(), options, dtype, names);
  return allocate(form.shape, form.dtype, logits.device());
}

/// The node has saved the logits, the target and the statistics first.
Tensor logits_gradient(const Node& node, const View* entropy, const ops::LossGradients& upstream,
                       const ops::LossOptions& options) {
  const Tensor& logits = node.saved(0);
  const MutableView target = node.saved(1).data();
  const MutableView statistics = node.saved(2).data();
  Tensor own = allocate_like(logits, logits.dtype());
  call_op(logits, [&] {
    ops::loss_backward(logits.data(), target, {statistics, entropy}, upstream, own.data(), options);
  });
  return own;
}

}  // namespace

Tensor detail::distillation_loss(const Tensor& student, const Tensor& teacher,
                                 const Tensor& row_weights,
                                 const ops::DistillationOptions& options) {
  refuse_learned_weights("distillation_loss", {row_weights});
  const Tensor sample_weight = as_weights(row_weights);
  const auto run = [kept = std::make_shared<const ops::DistillationOptions>(options)](
                       const Tensor& s, const Tensor& t, const Tensor& weights,
                       const ops::DistillationResults& results, const View* upstream) {
    ops::DistillationOptions all = *kept;
    all.sample_weight = view_of(weights);
    call_op(s, [&] { ops::distillation_loss(s.data(), t.data(), results, all, upstream); });
  };
  const ops::ResultForm form = ops::distillation_loss_form(student.data(), teacher.data(), options);
  Tensor loss = allocate(form.shape, form.dtype, student.device());
  const MutableView output = loss.data();
  run(student, teacher, sample_weight, {.loss = &output}, nullptr);
  if (!is_tracked({student})) return loss;
  record(loss, "DistillationLossBackward0", {student},
         [run](const Tensor& grad, std::size_t, const Node& node) {
           Tensor own = allocate_like(node.saved(0), node.saved(0).dtype());
           const MutableView result = own.data();
           const MutableView upstream = grad.data();
           run(node.saved(0), node.saved(1), node.saved(2), {.grad = &result}, &upstream);
           return own;
         })
      .save(student)
      .save(teacher)
      .save(sample_weight);
  return loss;
}

Tensor detail::cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& weight,
                             const Tensor& row_weights, const ops::LossOptions& options,
                             std::optional<DType> dtype) {
  refuse_learned_weights("cross_entropy", {weight, row_weights});
  const Tensor sample_weight = as_weights(row_weights);
  using enum ops::LossResult;
  Tensor loss = allocate_result(kLoss, logits, target, options, result_type(logits, dtype));
  const bool learns = is_tracked({logits, target});
  const Tensor statistics =
      learns ? allocate_result(kStatistics, logits, target, options, loss.dtype()) : Tensor();
  const MutableView output = loss.data();
  const MutableView saved = learns ? statistics.data() : output;
  const ops::LossOptions all = with_weights(options, weight, sample_weight);
  call_op(logits, [&] {
    ops::loss_forward(logits.data(), target.data(),
                      {.loss = &output, .statistics = learns ? &saved : nullptr}, all);
  });
  if (!learns) return loss;
  const auto kept = std::make_shared<const ops::LossOptions>(options);
  const auto derivative = [kept](const Tensor& grad, std::size_t input, const Node& node) {
    const Tensor& by_class = node.saved(3);
    const Tensor& by_row = node.saved(4);
    if (input == 1) return target_gradient(grad, node.saved(0), by_class, by_row, *kept);
    const MutableView upstream = grad.data();
    return logits_gradient(node, nullptr, {&upstream}, with_weights(*kept, by_class, by_row));
  };
  record(loss, "NllLossBackward0", {logits, target}, derivative)
      .save(logits)
      .save(target)
      .save(statistics)
      .save(weight)
      .save(sample_weight);
  return loss;
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     const CrossEntropyOptions& options) {
  return detail::cross_entropy(logits, target, options.weight, options.sample_weight,
                               {.ignore_index = options.ignore_index,
                                .reduction = options.reduction,
                                .label_smoothing = options.label_smoothing,
                                .dim = options.dim,
                                .softcap = options.softcap,
                                .temperature = options.temperature,
                                .z_loss = options.z_loss},
                               options.dtype);
}

TokenLogprobs detail::token_logprobs(const Tensor& logits, const Tensor& target,
                                     const ops::LossOptions& options) {
  using enum ops::LossResult;
  const ops::LossNames names{.op = "token_logprobs"};
  const auto make = [&](ops::LossResult result) {
    return allocate_result(result, logits, target, options, std::nullopt, names);
  };
  TokenLogprobs scores{make(kLogprob), make(kEntropy), make(kCorrect)};
  const Tensor statistics = make(kStatistics);
  const std::array views = {scores.logprob.data(), scores.entropy.data(), scores.correct.data(),
                            statistics.data()};
  call_op(logits, [&] {
    ops::loss_forward(logits.data(), target.data(),
                      {.logprob = views.data(),
                       .entropy = &views[1],
                       .correct = &views[2],
                       .statistics = &views[3]},
                      options, {}, {}, names);
  });
  if (!is_tracked({logits})) return scores;

  const auto kept = std::make_shared<const ops::LossOptions>(options);
  const auto of_logprob = [kept](const Tensor& grad, std::size_t, const Node& node) {
    const MutableView upstream = grad.data();
    return logits_gradient(node, nullptr, {.logprob = &upstream}, *kept);
  };
  const auto of_entropy = [kept](const Tensor& grad, std::size_t, const Node& node) {
    const double zero = 0;
    const View none(&zero, {});
    const MutableView entropy = node.saved(3).data();
    const MutableView upstream = grad.data();
    return logits_gradient(node, &entropy, {.logprob = &none, .entropy = &upstream}, *kept);
  };
  record(scores.logprob, "LogprobBackward0", {logits}, of_logprob)
      .save(logits)
      .save(target)
      .save(statistics);
  record(scores.entropy, "EntropyBackward0", {logits}, of_entropy)
      .save(logits)
      .save(target)
      .save(statistics)
      .save(scores.entropy);
  return scores;
}

}  // namespace softlane
