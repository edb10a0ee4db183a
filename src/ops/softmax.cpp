// Softmax, log-softmax, logsumexp and the backward passes: check, fold, dispatch.
#include "ops/softmax.h"

#include <bit>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"

namespace softlane::ops {
namespace {

using core::OpKind;

void dispatch(const core::Problem& problem, Device device, const Context& context) {
  if (device.type == DeviceType::kCuda) {
    cuda::run(problem, {device.index, context.stream});
  } else {
    cpu::run(problem, context);
  }
}

void fold_options(std::string_view op, const SoftmaxOptions& options, const View& x,
                  core::DimSet class_dims, const core::Folding& folding, core::LoadStep& load) {
  load.scaling.scale = options.scale;
  if (options.mask != nullptr) folding.fold(*options.mask, load.mask);
  if (!options.causal) return;
  if (x.rank() < 2 || class_dims != core::DimSet{1} << (x.rank() - 1)) {
    core::fail<ValueError>(op, "dim is ", std::countr_zero(class_dims), " of shape ", x.shape(),
                           ", but with causal=True it must be the last of two dims or more");
  }
  // The offsets in this array of bytes are the rows' places along the dim before the classes.
  Dims strides = x.shape();
  for (std::size_t d = 0; d < x.rank(); ++d) strides[d] = d == x.rank() - 2 ? 1 : 0;
  core::Matrix places;
  folding.fold(View(x.data(), DType::kInt8, x.shape(), strides), places);
  load.is_causal = true;
  load.positions = places.rows;
}

/// An op with one result per element. `second` has no view unless it is a backward pass.
void map_rows(std::string_view op, OpKind kind, Named first, Named second, const MutableView& out,
              const Dims& dim, const Context& context, const SoftmaxOptions* options = nullptr) {
  const Named result{"out", &out};
  const Named mask{"mask", options != nullptr ? options->mask : nullptr};
  // The saved output has the layout of the forward pass, and the gradient may well be broadcast.
  const Named lead = second.view != nullptr ? second : first;
  const std::string_view why = second.view != nullptr ? "the shape of output" : "the shape of x";
  check_floating(op, {first, second, result});
  if (mask.view != nullptr && mask.view->dtype() != DType::kBool) check_floating(op, {mask});
  check_devices(op, {first, second, mask, result}, context);
  const core::DimSet class_dims = check_dims(op, dim, lead);
  check_shape(op, first, lead.view->shape(), why);
  check_shape(op, result, lead.view->shape(), why);
  check_shape(op, mask, lead.view->shape(), why);
  check_overlap(op, result, {first, second}, {mask});

  const core::Folding folding(*lead.view, class_dims);
  core::Problem problem(kind, folding, any_double({first.view, second.view, &out}));
  folding.fold(*first.view, problem.inputs[0]);
  if (second.view != nullptr) folding.fold(*second.view, problem.inputs[1]);
  folding.fold(out, problem.output);
  if (options != nullptr) fold_options(op, *options, *lead.view, class_dims, folding, problem.load);
  dispatch(problem, out.device(), context);
}

}  // namespace

void softmax(const View& x, const MutableView& out, const Dims& dim, const Context& context) {
  map_rows("softmax", OpKind::kSoftmax, {"x", &x}, {}, out, dim, context);
}

void log_softmax(const View& x, const MutableView& out, const Dims& dim, const Context& context) {
  map_rows("log_softmax", OpKind::kLogSoftmax, {"x", &x}, {}, out, dim, context);
}

void softmax_backward(const View& grad, const View& output, const MutableView& out, const Dims& dim,
                      const Context& context) {
  map_rows("softmax_backward", OpKind::kSoftmaxBackward, {"grad", &grad}, {"output", &output}, out,
           dim, context);
}

void log_softmax_backward(const View& grad, const View& output, const MutableView& out,
                          const Dims& dim, const Context& context) {
  map_rows("log_softmax_backward", OpKind::kLogSoftmaxBackward, {"grad", &grad},
           {"output", &output}, out, dim, context);
}

void masked_softmax(const View& x, const MutableView& out, std::int64_t dim,
                    const SoftmaxOptions& options, const Context& context) {
  map_rows("softmax", OpKind::kSoftmax, {"x", &x}, {}, out, dim, context, &options);
}

void scaled_softmax_backward(const View& grad, const View& output, const MutableView& out,
                             std::int64_t dim, double scale, const Context& context) {
  // It is linear in the gradient, so the load step can scale that.
  const SoftmaxOptions options{.scale = scale};
  map_rows("softmax_backward", OpKind::kSoftmaxBackward, {"grad", &grad}, {"output", &output}, out,
           dim, context, &options);
}

void logsumexp(const View& x, const MutableView& out, const Dims& dim, const Context& context) {
  constexpr std::string_view kOp = "logsumexp";
  const Named input{"x", &x};
  const Named result{"out", &out};
  check_floating(kOp, {input, result});
  check_devices(kOp, {input, result}, context);
  const core::DimSet class_dims = check_dims(kOp, dim, input);
  const bool keepdim = out.rank() == x.rank();
  check_shape(kOp, result, reduced_shape(x.shape(), class_dims, keepdim),
              "the shape of x with dim removed or of size 1");
  check_overlap(kOp, result, {input});

  const core::Folding folding(x, class_dims);
  core::Problem problem(OpKind::kLogSumExp, folding, any_double({&x, &out}));
  folding.fold(x, problem.inputs[0]);
  folding.fold(out, problem.row_output, keepdim);
  dispatch(problem, out.device(), context);
}

}  // namespace softlane::ops
