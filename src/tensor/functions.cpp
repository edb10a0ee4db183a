// Elementwise functions beyond arithmetic: roots, powers, activations, limits, choices and bits.
#include "tensor/promotion.h"

namespace softlane {

using namespace detail;

namespace {

/// `slope(grad, y)` is the gradient, where y is the result if `saves_result` and else the input.
template <class Slope>
Tensor unary(const Tensor& x, MapOp op, DType dtype, const char* history, bool saves_result,
             Slope slope) {
  Tensor result = map_like(x, {op, dtype}, {x});
  if (!is_tracked({x})) return result;
  record(result, history, {x}, [slope](const Tensor& grad, std::size_t, const Node& node) {
    return slope(grad, node.saved(0));
  }).save(saves_result ? result : x);
  return result;
}

/// Maps operands that broadcast to each other. The result has the dtype of the formula.
Tensor map_operands(std::string_view name, const Formula& formula, Inputs inputs) {
  const Tensor* lead = &inputs.begin()->get();
  Dims shape = lead->shape();
  for (const Tensor& x : inputs) {
    shape = broadcast_shape(name, shape, x.shape());
    if (common_device(name, "input", *lead, "other", x, true) != lead->device()) lead = &x;
  }
  Tensor result = lead->shape() == shape ? allocate_like(*lead, formula.dtype)
                                         : allocate(shape, formula.dtype, lead->device());
  map_into(result, formula, inputs);
  return result;
}

Tensor bitwise(std::string_view name, MapOp op, const Operand& a, const Operand& b) {
  const DType dtype = promoted(a, b);
  if (is_floating(dtype)) {
    fail<DTypeError>(name, "an operand has dtype ", dtype, ", but must be bool or int64");
  }
  return map_operands(name, {op, dtype}, {a.tensor(), b.tensor()});
}

}  // namespace

Tensor Tensor::sqrt() const {
  return unary(*this, MapOp::kSqrt, floating_for(*this), "SqrtBackward0", true,
               [](const Tensor& grad, const Tensor& y) { return grad / (2 * y); });
}

Tensor Tensor::sigmoid() const {
  return unary(*this, MapOp::kSigmoid, floating_for(*this), "SigmoidBackward0", true,
               [](const Tensor& grad, const Tensor& y) { return grad * (1 - y) * y; });
}

Tensor Tensor::tanh() const {
  return unary(*this, MapOp::kTanh, floating_for(*this), "TanhBackward0", true,
               [](const Tensor& grad, const Tensor& y) { return grad * (1 - y * y); });
}

Tensor Tensor::abs() const {
  refuse_bool("abs", *this);
  return unary(*this, MapOp::kAbs, dtype(), "AbsBackward0", false,
               [](const Tensor& grad, const Tensor& x) {
                 return grad * ((x > 0).to(x.dtype()) - (x < 0).to(x.dtype()));
               });
}

Tensor Tensor::round() const {
  refuse_bool("round", *this);
  Tensor result = map_like(*this, {MapOp::kRound, dtype()}, {*this});
  if (!is_tracked({*this})) return result;
  record(result, "RoundBackward0", {*this}, [](const Tensor& grad, std::size_t, const Node&) {
    return zeros(grad.shape(), {grad.dtype(), grad.device()});
  });
  return result;
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const Tensor& a = base.tensor();
  const Tensor& b = exponent.tensor();
  const DType dtype = promoted(base, exponent);
  const bool is_constant = exponent.is_number();
  if (is_constant && !is_floating(dtype) && b.item() < 0) {
    fail<DTypeError>("pow", "exponent is ", b.item(), ", but must not be negative for an input of ",
                     dtype, "; convert the input with .float()");
  }
  // The commonest powers need no logarithm.
  Tensor result = is_constant && b.item() == 2   ? map_operands("pow", {MapOp::kMul, dtype}, {a, a})
                  : is_constant && b.item() == 1 ? map_operands("pow", {MapOp::kCopy, dtype}, {a})
                  : is_constant && b.item() == 0.5
                      ? map_operands("pow", {MapOp::kSqrt, dtype}, {a})
                      : map_operands("pow", {MapOp::kPow, dtype}, {a, b});
  if (!is_tracked({a, b})) return result;
  const char* history = is_constant        ? "PowBackward0"
                        : base.is_number() ? "PowBackward2"
                                           : "PowBackward1";
  record(result, history, {a, b},
         [is_constant](const Tensor& grad, std::size_t input, const Node& node) {
           const Tensor& x = node.saved(0);
           const Tensor& p = node.saved(1);
           if (is_constant) {
             const double k = p.item();
             return k == 0 ? where(Operand(false).tensor(), grad, 0) : grad * (k * pow(x, k - 1));
           }
           if (input == 0) return where(p == 0, 0, grad * (p * pow(x, p.to(grad.dtype()) - 1)));
           const Tensor slope = pow(x, p) * (is_floating(x.dtype()) ? x : x.to(grad.dtype())).log();
           return grad * where((x == 0) & (p >= 0), 0, slope);
         })
      .save(a)
      .save(b);
  return result;
}

Tensor where(const Tensor& condition, const Operand& if_true, const Operand& if_false) {
  if (condition.dtype() != DType::kBool) {
    fail<DTypeError>("where", "condition has dtype ", condition.dtype(), ", but must be bool");
  }
  const Tensor& a = if_true.tensor();
  const Tensor& b = if_false.tensor();
  Tensor result =
      map_operands("where", {MapOp::kWhere, promoted(if_true, if_false)}, {condition, a, b});
  if (!is_tracked({a, b})) return result;
  record(result, "WhereBackward0", {a, b},
         [](const Tensor& grad, std::size_t input, const Node& node) {
           return input == 0 ? where(node.saved(0), grad, 0) : where(node.saved(0), 0, grad);
         })
      .save(condition);
  return result;
}

Tensor operator&(const Operand& a, const Operand& b) {
  return bitwise("bitwise_and", MapOp::kAnd, a, b);
}
Tensor operator|(const Operand& a, const Operand& b) {
  return bitwise("bitwise_or", MapOp::kOr, a, b);
}

Tensor operator~(const Tensor& x) {
  if (is_floating(x.dtype())) {
    fail<DTypeError>("bitwise_not", "input has dtype ", x.dtype(), ", but must be bool or int64");
  }
  return x.dtype() == DType::kBool ? x == 0 : -1 - x;
}

}  // namespace softlane
