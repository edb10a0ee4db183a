// The softmax family on tensors.
#include "ops/checks.h"
#include "ops/cross_entropy.h"
#include "softlane/functional.h"
#include "tensor/promotion.h"

namespace softlane {

using namespace detail;

namespace {

/// The dtype of a result. Under autocast the kernels read half types and write float32.
DType result_type(const Tensor& x, std::optional<DType> asked) {
  if (asked) return *asked;
  return size_of(x.dtype()) == 2 && autocast_dtype(x.device().type) ? DType::kFloat32 : x.dtype();
}

/// Calls an op on views, whose errors become those of a tensor.
template <class F>
void call_op(const Tensor& lead, F&& op) {
  try {
    const LongWork work(static_cast<double>(lead.numel()) * 4);
    op();
  } catch (const ValueError& error) {
    throw ShapeError(error.what());
  } catch (const TypeError& error) {
    throw DTypeError(error.what());
  }
}

using Forward = void (*)(const View&, const MutableView&, const Dims&, const Context&);
using Backward = void (*)(const View&, const View&, const MutableView&, const Dims&,
                          const Context&);

Tensor normalise(Forward forward, Backward backward, const char* name, const Tensor& logits,
                 const Dims& dim, std::optional<DType> dtype) {
  const Tensor x = dtype && !is_floating(logits.dtype()) ? logits.to(*dtype) : logits;
  Tensor result = allocate_like(x, result_type(x, dtype));
  call_op(x, [&] { forward(x.data(), result.data(), dim, {}); });
  if (!is_tracked({x})) return result;
  record(result, name, {x}, [backward, dim](const Tensor& grad, std::size_t, const Node& node) {
    const Tensor& output = node.saved(0);
    Tensor own = allocate_like(output, node.inputs[0].dtype);
    call_op(output, [&] { backward(grad.data(), output.data(), own.data(), dim, {}); });
    return own;
  }).save(result);
  return result;
}

std::optional<View> view_of(const Tensor& x) {
  return x.defined() ? std::optional<View>(x.data()) : std::nullopt;
}

ops::LossOptions view_options(const CrossEntropyOptions& options) {
  return {view_of(options.weight), options.ignore_index,           options.reduction,
          options.label_smoothing, view_of(options.sample_weight), options.dim};
}

/// -upstream (1 - smoothing) w_c log p_c
Tensor target_gradient(const Tensor& grad, const Tensor& logits,
                       const CrossEntropyOptions& options) {
  const std::size_t dim =
      wrap_dim("cross_entropy", options.dim.value_or(logits.ndim() == 1 ? 0 : 1), logits.shape());
  const auto along_rows = [&](const Tensor& x) {
    return x.unsqueeze(static_cast<std::int64_t>(dim));
  };
  const bool per_row = options.reduction == ops::Reduction::kNone;
  Tensor factor = (per_row ? along_rows(grad) : grad) * (options.label_smoothing - 1);
  const Tensor& rows = options.sample_weight;
  if (rows.defined()) factor = factor * along_rows(rows);
  if (options.reduction == ops::Reduction::kMean) {
    factor =
        factor / (rows.defined() ? Operand(rows.sum())
                                 : logits.numel() / std::max<std::int64_t>(logits.shape()[dim], 1));
  }
  if (options.weight.defined()) {
    Dims along = logits.shape();
    for (std::size_t d = 0; d < along.size(); ++d) along[d] = d == dim ? along[d] : 1;
    factor = factor * options.weight.reshape(along);
  }
  Tensor terms = factor * logits.log_softmax(static_cast<std::int64_t>(dim));
  if (!rows.defined()) return terms;
  // A row of weight 0 may be NaN.
  const Tensor counts = along_rows(rows != 0);
  return map_like(terms, {MapOp::kMask, terms.dtype()}, {counts, terms});
}

Tensor loss_derivative(const Tensor& grad, std::size_t input, const Node& node,
                       CrossEntropyOptions options) {
  const Tensor& logits = node.saved(0);
  options.weight = node.saved(3);
  options.sample_weight = node.saved(4);
  if (input == 1) return target_gradient(grad, logits, options);
  const MutableView target = node.saved(1).data();
  const MutableView statistics = node.saved(2).data();
  Tensor own = allocate_like(logits, logits.dtype());
  call_op(logits, [&] {
    ops::cross_entropy_backward(logits.data(), target, statistics, grad.data(), own.data(),
                                view_options(options));
  });
  return own;
}

}  // namespace

Tensor Tensor::softmax(const Dims& dim, std::optional<DType> dtype) const {
  return normalise(ops::softmax, ops::softmax_backward, "SoftmaxBackward0", *this, dim, dtype);
}

Tensor Tensor::log_softmax(const Dims& dim, std::optional<DType> dtype) const {
  return normalise(ops::log_softmax, ops::log_softmax_backward, "LogSoftmaxBackward0", *this, dim,
                   dtype);
}

Tensor Tensor::logsumexp(const Dims& dim, bool keepdim) const {
  const Tensor x = is_floating(dtype()) ? *this : to(DType::kFloat32);
  const MutableView input = x.data();
  const core::DimSet dims = ops::check_dims("logsumexp", dim, {"x", &input});
  Tensor result =
      allocate(ops::reduced_shape(shape(), dims, keepdim), result_type(x, std::nullopt), device());
  call_op(x, [&] { ops::logsumexp(input, result.data(), dim); });
  if (!is_tracked({x})) return result;
  record(result, "LogsumexpBackward0", {x},
         [dim, kept = ops::reduced_shape(shape(), dims, true)](const Tensor& grad, std::size_t,
                                                               const Node& node) {
           return node.saved(0).softmax(dim, grad.dtype()) * grad.reshape(kept);
         })
      .save(x);
  return result;
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     const CrossEntropyOptions& options) {
  constexpr std::string_view kOp = "cross_entropy";
  if (is_tracked({options.weight, options.sample_weight})) {
    fail<Error>(kOp,
                "a weight requires a gradient, but the loss has none for it; pass its detach()");
  }
  const ops::LossOptions views = view_options(options);
  const MutableView input = logits.data();
  Tensor loss = allocate(ops::loss_shape(kOp, input, views), result_type(logits, options.dtype),
                         logits.device());
  Tensor statistics;
  if (is_tracked({logits, target})) {
    ops::LossOptions per_row{.reduction = ops::Reduction::kNone, .dim = options.dim};
    Dims pairs = ops::loss_shape(kOp, input, per_row);
    pairs.push_back(2);
    const auto is_double = [](const Tensor& x) { return x.dtype() == DType::kFloat64; };
    const bool needs_double = is_double(logits) || is_double(target) || is_double(loss);
    statistics = allocate(pairs, needs_double ? DType::kFloat64 : DType::kFloat32, logits.device());
  }
  const MutableView output = loss.data();
  const std::optional<View> saved = view_of(statistics);
  call_op(logits, [&] {
    ops::run({.op = kOp,
              .logits = input,
              .target = target.data(),
              .options = views,
              .loss = &output,
              .statistics = saved ? &*saved : nullptr},
             {});
  });
  if (!statistics.defined()) return loss;
  CrossEntropyOptions settings = options;
  settings.weight = settings.sample_weight = {};
  record(loss, "NllLossBackward0", {logits, target},
         [settings](const Tensor& grad, std::size_t i, const Node& node) {
           return loss_derivative(grad, i, node, settings);
         })
      .save(logits)
      .save(target)
      .save(statistics)
      .save(options.weight)
      .save(options.sample_weight);
  return loss;
}

}  // namespace softlane
