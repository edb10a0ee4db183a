// Softmax, log-softmax and logsumexp on tensors.
#include "tensor/softmax.h"

#include "tensor/promotion.h"

namespace softlane {

using namespace detail;

namespace {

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

}  // namespace

Tensor Tensor::softmax(const Dims& dim, std::optional<DType> dtype) const {
  return normalise(ops::softmax, ops::softmax_backward, "SoftmaxBackward0", *this, dim, dtype);
}

Tensor Tensor::log_softmax(const Dims& dim, std::optional<DType> dtype) const {
  return normalise(ops::log_softmax, ops::log_softmax_backward, "LogSoftmaxBackward0", *this, dim,
                   dtype);
}

Tensor Tensor::logsumexp(const Dims& dim, bool keepdim) const {
  return scaled_logsumexp(*this, dim, keepdim, 1, {});
}

DType detail::result_type(const Tensor& x, std::optional<DType> asked) {
  if (asked) return *asked;
  return size_of(x.dtype()) == 2 && autocast_dtype(x.device().type) ? DType::kFloat32 : x.dtype();
}

Tensor detail::scaled_softmax(const Tensor& logits, const Dims& dim, std::optional<DType> dtype,
                              double scale, const Tensor& mask, bool causal) {
  const Tensor x = dtype && !is_floating(logits.dtype()) ? logits.to(*dtype) : logits;
  Tensor result = allocate_like(x, result_type(x, dtype));
  call_op(x, [&] {
    ops::scaled_softmax(x.data(), result.data(), dim, {scale, view_of(mask), causal});
  });
  if (!is_tracked({x, mask})) return result;
  const auto derivative = [dim, scale](const Tensor& grad, std::size_t input, const Node& node) {
    const Tensor& output = node.saved(0);
    Tensor own = allocate_like(output, node.inputs[input].dtype);
    call_op(output, [&] {
      ops::scaled_softmax_backward(grad.data(), output.data(), own.data(), dim,
                                   input == 0 ? scale : 1);
    });
    return own;
  };
  record(result, "SoftmaxBackward0", {x, mask}, derivative).save(result);
  return result;
}

Tensor detail::scaled_logsumexp(const Tensor& logits, const Dims& dim, bool keepdim, double scale,
                                const Tensor& bias) {
  const Tensor x = is_floating(logits.dtype()) ? logits : logits.to(DType::kFloat32);
  const MutableView input = x.data();
  Tensor result =
      allocate(ops::logsumexp_shape(input, dim, keepdim), result_type(x, std::nullopt), x.device());
  call_op(x, [&] { ops::scaled_logsumexp(input, result.data(), dim, {scale, view_of(bias)}); });
  if (!is_tracked({x, bias})) return result;
  const auto derivative = [dim, scale, kept = ops::logsumexp_shape(input, dim, true)](
                              const Tensor& grad, std::size_t which, const Node& node) {
    Tensor z = node.saved(0);
    const Tensor& added = node.saved(1);
    if (scale != 1 || added.defined())
      z = (size_of(z.dtype()) == 2 ? z.to(DType::kFloat32) : z) * scale;
    if (added.defined()) z = z + added;
    const Tensor upstream = grad.reshape(kept);
    return z.softmax(dim, grad.dtype()) * (which == 0 && scale != 1 ? upstream * scale : upstream);
  };
  record(result, "LogsumexpBackward0", {x, bias}, derivative).save(x).save(bias);
  return result;
}

}  // namespace softlane
