#include "tensor/head.h"

#include <array>

namespace softlane::detail {
namespace {

/// The layer's three tensors, and then the others that a head reads.
using HeadTensors = std::vector<Tensor>;
constexpr std::size_t kOperands = 3;

/// The layer whose input is `tensors[first]`.
ops::Linear linear_at(const HeadTensors& tensors, std::size_t first,
                      std::optional<DType> autocast) {
  const Tensor& input = tensors[first];
  return {.input = input.data(),
          .weight = tensors[first + 1].data(),
          .bias = view_of(tensors[first + 2]),
          .dtype = input.dtype() == DType::kFloat64 ? std::nullopt : autocast};
}

/// One call of a head, which its results' nodes share.
class TensorHead {
 public:
  /// Calls the op. `results` is empty in a backward pass.
  using Pass =
      std::function<void(const HeadTensors& tensors, std::optional<DType> autocast,
                         const std::vector<MutableView>& results,
                         const ops::HeadGradients& gradients, const ops::HeadOptions& head)>;

  TensorHead(Pass pass, ops::HeadOptions head, Device device)
      : pass_(std::move(pass)), head_(std::move(head)), autocast_(autocast_dtype(device.type)) {}

  void forward(const HeadTensors& tensors, const std::vector<Tensor>& results, bool has_teacher) {
    if (is_tracked({tensors[0], tensors[1], tensors[2]})) {
      const std::optional<ops::Linear> teacher =
          has_teacher ? std::optional(linear_at(tensors, kOperands, autocast_)) : std::nullopt;
      const std::int64_t bytes =
          ops::kept_logits_bytes(linear_at(tensors, 0, autocast_), head_,
                                 tensors[1].requires_grad(), teacher ? &*teacher : nullptr);
      if (bytes > 0) kept_ = allocate(bytes / 8, DType::kInt64, tensors[0].device());
    }
    std::vector<MutableView> views;
    views.reserve(results.size());
    for (const Tensor& result : results) views.push_back(result.data());
    run(tensors, views, {}, kept_, false);
  }

  /// Returns the gradients of the node's inputs that have a node themselves.
  std::array<Tensor, kOperands> backward(const Node& node, const ops::HeadGradients& upstream) {
    HeadTensors tensors;
    for (std::size_t i = 0; i < node.values.size(); ++i) tensors.push_back(node.saved(i));
    std::array<Tensor, kOperands> grads;
    std::array<std::optional<MutableView>, kOperands> views;
    const auto place = [&](std::size_t i) -> const MutableView* {
      if (node.inputs[i].node == nullptr) return nullptr;
      grads.at(i) = allocate_like(tensors[i], tensors[i].dtype());
      return &views.at(i).emplace(grads.at(i).data());
    };
    const ops::HeadGradients gradients{
        {place(0), place(1), place(2)}, upstream.grad_output, upstream.entropy_grad};
    std::unique_lock lock(mutex_);
    const Tensor kept = std::exchange(kept_, {});
    lock.unlock();
    run(tensors, {}, gradients, kept, true);
    return grads;
  }

 private:
  void run(const HeadTensors& tensors, const std::vector<MutableView>& results,
           const ops::HeadGradients& gradients, const Tensor& kept, bool are_made) const {
    ops::HeadOptions head = head_;
    if (kept.defined()) {
      head.kept_logits = {{kept.data().data(), DType::kUInt8, 8 * kept.numel(), {}, kept.device()},
                          are_made};
    }
    call_op(tensors[1], [&] { pass_(tensors, autocast_, results, gradients, head); });
  }

  Pass pass_;
  ops::HeadOptions head_;
  std::optional<DType> autocast_;
  std::mutex mutex_;
  /// The logits, until a backward pass uses them up.
  Tensor kept_;
};

void record_head(const Tensor& result, const char* name, const HeadTensors& tensors,
                 const std::shared_ptr<TensorHead>& head, bool is_entropy) {
  struct Found {
    std::uint64_t pass = 0;
    std::array<Tensor, kOperands> grads;
  };
  const auto derivative = [head, is_entropy, found = std::make_shared<Found>()](
                              const Tensor& grad, std::size_t input, const Node& node) {
    if (found->pass != node.passes) {
      const double zero = 0;
      const View none(&zero, {});
      const MutableView upstream = grad.data();
      const ops::HeadGradients of_entropy{.grad_output = &none, .entropy_grad = &upstream};
      *found = {node.passes,
                head->backward(
                    node, is_entropy ? of_entropy : ops::HeadGradients{.grad_output = &upstream})};
    }
    return std::exchange(found->grads.at(input), {});
  };
  Node& node = record(result, name, {tensors[0], tensors[1], tensors[2]}, derivative);
  for (const Tensor& tensor : tensors) node.save(tensor);
}

/// Returns the results: a loss, or the three of token_logprobs.
std::vector<Tensor> run_head(const char* name, const HeadTensors& tensors,
                             const std::vector<ops::ResultForm>& forms,
                             const ops::HeadOptions& options, bool has_teacher,
                             TensorHead::Pass pass) {
  const Device device = tensors[0].device();
  std::vector<Tensor> results;
  results.reserve(forms.size());
  for (const ops::ResultForm& form : forms)
    results.push_back(allocate(form.shape, form.dtype, device));
  const auto head = std::make_shared<TensorHead>(std::move(pass), options, device);
  head->forward(tensors, results, has_teacher);
  if (!is_tracked({tensors[0], tensors[1], tensors[2]})) return results;
  record_head(results[0], name, tensors, head, false);
  if (results.size() > 1) record_head(results[1], "EntropyBackward0", tensors, head, true);
  return results;
}

const MutableView* result_at(const std::vector<MutableView>& results, std::size_t i) {
  return i < results.size() ? &results[i] : nullptr;
}

}  // namespace

Tensor linear_cross_entropy(const LayerTensors& layer, const Tensor& target, const Tensor& weight,
                            const Tensor& row_weights, const ops::LossOptions& options,
                            const ops::HeadOptions& head) {
  refuse_learned_weights("linear_cross_entropy", {weight, row_weights});
  const ops::ResultForm form = ops::head_result_form({layer.input.data()}, options.reduction);
  const auto pass = [kept = std::make_shared<const ops::LossOptions>(options), form](
                        const HeadTensors& tensors, std::optional<DType> autocast,
                        const std::vector<MutableView>& results,
                        const ops::HeadGradients& gradients, const ops::HeadOptions& own) {
    ops::LossOptions all = *kept;
    all.weight = view_of(tensors[4]);
    all.sample_weight = view_of(tensors[5]);
    const Tensor unused =
        results.empty() ? allocate(form.shape, form.dtype, tensors[0].device()) : Tensor();
    ops::linear_cross_entropy(linear_at(tensors, 0, autocast), tensors[3].data(),
                              results.empty() ? unused.data() : results[0], all, gradients, own);
  };
  return run_head("LinearCrossEntropyBackward0",
                  {layer.input, layer.weight, layer.bias, target, weight, as_weights(row_weights)},
                  {form}, head, false, pass)[0];
}

TokenLogprobs linear_token_logprobs(const LayerTensors& layer, const Tensor& target,
                                    const ops::ScoreOptions& options,
                                    const ops::HeadOptions& head) {
  const ops::ResultForm form = ops::head_result_form({layer.input.data()}, ops::Reduction::kNone);
  const auto pass = [options](const HeadTensors& tensors, std::optional<DType> autocast,
                              const std::vector<MutableView>& results,
                              const ops::HeadGradients& gradients, const ops::HeadOptions& own) {
    ops::linear_token_logprobs(
        linear_at(tensors, 0, autocast), tensors[3].data(),
        {result_at(results, 0), result_at(results, 1), result_at(results, 2)}, options, gradients,
        own);
  };
  const std::vector<Tensor> results =
      run_head("LogprobBackward0", {layer.input, layer.weight, layer.bias, target},
               {form, form, {DType::kBool, form.shape}}, head, false, pass);
  return {results[0], results[1], results[2]};
}

Tensor linear_distillation_loss(const LayerTensors& student, const LayerTensors& teacher,
                                const Tensor& row_weights, const ops::DistillationOptions& options,
                                const ops::HeadOptions& head) {
  refuse_learned_weights("linear_distillation_loss", {row_weights});
  const ops::Linear other{teacher.input.data()};
  const ops::ResultForm form =
      ops::head_result_form({student.input.data()}, options.reduction, &other);
  const auto pass = [kept = std::make_shared<const ops::DistillationOptions>(options)](
                        const HeadTensors& tensors, std::optional<DType> autocast,
                        const std::vector<MutableView>& results,
                        const ops::HeadGradients& gradients, const ops::HeadOptions& own) {
    ops::DistillationOptions all = *kept;
    all.sample_weight = view_of(tensors.back());
    ops::linear_distillation_loss(linear_at(tensors, 0, autocast),
                                  linear_at(tensors, kOperands, autocast),
                                  {.loss = result_at(results, 0)}, all, gradients, own);
  };
  return run_head("LinearDistillationLossBackward0",
                  {student.input, student.weight, student.bias, teacher.input, teacher.weight,
                   teacher.bias, as_weights(row_weights)},
                  {form}, head, true, pass)[0];
}

}  // namespace softlane::detail
