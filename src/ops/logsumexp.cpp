// Logsumexp, also with a scale and a bias or with factors: check, fold, dispatch.
#include <cmath>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "softlane/ops.h"

namespace softlane::ops {
namespace {

constexpr std::string_view kLogSumExp = "logsumexp";

/// `addend` is a bias or the factors, and may have no view.
void reduce_rows(core::OpKind kind, const View& x, double scale, Named addend,
                 const MutableView& out, const MutableView* sign, const Dims& dim,
                 const Context& context) {
  constexpr std::string_view kOp = kLogSumExp;
  const Named input{"x", &x};
  const Named result{"out", &out};
  const Named signs{"sign", sign};
  check_floating(kOp, {input, addend, result, signs});
  check_devices(kOp, {input, addend, result, signs}, context);
  const core::DimSet class_dims = check_dims(kOp, dim, input);
  const bool keepdim = out.rank() == x.rank();
  check_shape(kOp, result, reduced_shape(x.shape(), class_dims, keepdim),
              "the shape of x with dim removed or of size 1");
  check_shape(kOp, signs, out.shape(), "the shape of out");
  check_overlap(kOp, result, {input}, {addend});
  check_overlap(kOp, signs, {}, {input, addend, result});

  const bool is_weighted = kind == core::OpKind::kWeightedLogSumExp;
  const bool is_extreme =
      std::abs(scale) > kMostScale || (scale != 0 && std::abs(scale) < kLeastScale);
  const core::Folding folding(x, class_dims);
  core::Problem problem(kind, folding,
                        is_weighted || is_extreme || any_double({&x, addend.view, &out}));
  folding.fold(x, problem.inputs[0]);
  problem.load.scaling.scale = scale;
  if (addend.view != nullptr) folding.fold(broadcast(kOp, addend, input), problem.load.addend);
  if (is_weighted) problem.inputs[1] = problem.load.addend;
  folding.fold(out, problem.row_output, keepdim);
  if (sign != nullptr) folding.fold(*sign, problem.row_sign, keepdim);
  dispatch(problem, out.device(), context);
}

}  // namespace

Dims logsumexp_shape(const View& x, const Dims& dim, bool keepdim) {
  return reduced_shape(x.shape(), check_dims(kLogSumExp, dim, {"x", &x}), keepdim);
}

void check_options(const LogSumExpOptions& options) {
  if (!std::isfinite(options.scale)) {
    core::fail<ValueError>(kLogSumExp, "scale is ", options.scale, ", but must be finite");
  }
}

void logsumexp(const View& x, const MutableView& out, const Dims& dim, const Context& context) {
  reduce_rows(core::OpKind::kLogSumExp, x, 1, {}, out, nullptr, dim, context);
}

void scaled_logsumexp(const View& x, const MutableView& out, const Dims& dim,
                      const LogSumExpOptions& options, const Context& context) {
  check_options(options);
  reduce_rows(core::OpKind::kLogSumExp, x, options.scale, {"bias", or_null(options.bias)}, out,
              nullptr, dim, context);
}

void weighted_logsumexp(const View& x, const View& factors, const MutableView& out,
                        const std::optional<MutableView>& sign, const Dims& dim,
                        const Context& context) {
  reduce_rows(core::OpKind::kWeightedLogSumExp, x, 1, {"factors", &factors}, out, or_null(sign),
              dim, context);
}

}  // namespace softlane::ops
