// Softmax, log-softmax and their backward passes: check, fold, dispatch.
#include <bit>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "softlane/ops.h"

namespace softlane::ops {
namespace {

using core::OpKind;

void fold_options(std::string_view op, const SoftmaxOptions& options, const View& x,
                  core::DimSet class_dims, const core::Folding& folding, core::LoadStep& load) {
  load.scaling.scale = options.scale;
  if (options.mask) folding.fold(broadcast(op, {"mask", &*options.mask}, {"x", &x}), load.addend);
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
  const Named mask{"mask", options != nullptr ? or_null(options->mask) : nullptr};
  // The saved output has the layout of the forward pass, and the gradient may well be broadcast.
  const Named lead = second.view != nullptr ? second : first;
  const std::string_view why = second.view != nullptr ? "the shape of output" : "the shape of x";
  check_floating(op, {first, second, result});
  if (mask.view != nullptr && mask.view->dtype() != DType::kBool &&
      !is_floating(mask.view->dtype())) {
    core::fail<TypeError>(
        op, "mask has dtype ", mask.view->dtype(),
        ", but must be bool (true where an entry counts) or floating (added to x)");
  }
  check_devices(op, {first, second, mask, result}, context);
  const core::DimSet class_dims = check_dims(op, dim, lead);
  check_shape(op, first, lead.view->shape(), why);
  check_shape(op, result, lead.view->shape(), why);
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

void check_options(const SoftmaxOptions& options) {
  check_range("softmax", "scale", options.scale);
}

void scaled_softmax(const View& x, const MutableView& out, const Dims& dim,
                    const SoftmaxOptions& options, const Context& context) {
  check_options(options);
  map_rows("softmax", OpKind::kSoftmax, {"x", &x}, {}, out, dim, context, &options);
}

void scaled_softmax_backward(const View& grad, const View& output, const MutableView& out,
                             const Dims& dim, double scale, const Context& context) {
  check_range("softmax_backward", "scale", scale);
  // It is linear in the gradient, so the load step can scale that.
  const SoftmaxOptions options{.scale = scale};
  map_rows("softmax_backward", OpKind::kSoftmaxBackward, {"grad", &grad}, {"output", &output}, out,
           dim, context, &options);
}

}  // namespace softlane::ops
