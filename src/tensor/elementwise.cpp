// Arithmetic and comparisons, into new tensors and in place.
#include "ops/overlap.h"
#include "tensor/promotion.h"

namespace softlane {

using namespace detail;

namespace {

/// An operation on two operands, with its arguments checked.
struct Binary {
  Binary(std::string_view name, MapOp op, const Operand& first, const Operand& second)
      : a(first.tensor()),
        b(second.tensor()),
        shape(broadcast_shape(name, a.shape(), b.shape())),
        device(common_device(name, "input", a, "other", b, true)),
        formula{op, promoted(first, second)} {
    if (op == MapOp::kDiv && !is_floating(formula.dtype)) formula.dtype = DType::kFloat32;
  }

  /// With the order in memory of an operand that is not broadcast.
  Tensor allocate_result(DType dtype) const {
    if (a.shape() == shape && a.device() == device) return allocate_like(a, dtype);
    if (b.shape() == shape && b.device() == device) return allocate_like(b, dtype);
    return allocate(shape, dtype, device);
  }

  Tensor a;
  Tensor b;
  Dims shape;
  Device device;
  Formula formula;
  const char* history = formula.op == MapOp::kMul ? "MulBackward0" : "DivBackward0";
};

Binary sum_of(std::string_view name, const Operand& a, const Operand& b, const Operand* alpha,
              int sign) {
  Binary sum(name, MapOp::kAdd, a, b);
  if (sign < 0 && (sum.a.dtype() == DType::kBool || sum.b.dtype() == DType::kBool)) {
    fail<DTypeError>(name,
                     "an operand has dtype bool, but must be a number's; to compare masks use !=");
  }
  if (alpha != nullptr && is_floating(alpha->tensor().dtype()) && !is_floating(sum.formula.dtype)) {
    fail<DTypeError>(name, "alpha is ", alpha->tensor().item(),
                     ", but must be an integer, as the operands are");
  }
  arrays::Number& factor = sum.formula.k[0] =
      alpha != nullptr ? number_of(*alpha) : std::int64_t{1};
  if (sum.formula.dtype == DType::kBool) factor = std::int64_t{factor.integer != 0};
  factor.real *= sign;
  factor.integer = arrays::times<std::int64_t>(factor.integer, sign);
  sum.history = sign < 0 ? "SubBackward0" : "AddBackward0";
  return sum;
}

/// `a` is what to keep of the first operand.
Tensor evaluate(const Binary& op, const Tensor& a) {
  Tensor result = op.allocate_result(op.formula.dtype);
  map_into(result, op.formula, {op.a, op.b});
  if (!is_tracked({op.a, op.b})) return result;
  if (op.formula.op == MapOp::kAdd) {
    record(result, op.history, {op.a, op.b},
           [alpha = op.formula.k[0].real](const Tensor& grad, std::size_t input, const Node&) {
             return input == 0 || alpha == 1 ? grad : grad * alpha;
           });
    return result;
  }
  const bool divides = op.formula.op == MapOp::kDiv;
  Node& node = record(result, op.history, {op.a, op.b},
                      [divides](const Tensor& grad, std::size_t input, const Node& own) {
                        if (input == 0) return divides ? grad / own.saved(1) : grad * own.saved(1);
                        return divides ? -grad * (own.saved(0) / own.saved(1) / own.saved(1))
                                       : grad * own.saved(0);
                      });
  node.save(op.b.requires_grad() ? a : Tensor())
      .save(divides || op.a.requires_grad() ? op.b : Tensor());
  return result;
}

Tensor evaluate(const Binary& op) { return evaluate(op, op.a); }

/// `source`, or a copy if writing `target` could change an element before it is read.
Tensor safe_from(const Tensor& target, const Tensor& source) {
  const bool may_share = target.state().storage == source.state().storage ||
                         target.state().storage->is_borrowed() ||
                         source.state().storage->is_borrowed();
  if (!may_share || target.device() != source.device()) return source;
  const MutableView written = target.data();
  const MutableView read = source.data();
  return ops::is_same_memory(written, read) || !ops::may_overlap(written, read)
             ? source
             : copy_of(source, source.dtype());
}

void check_fits(std::string_view name, const Tensor& target, const Dims& shape) {
  if (shape != target.shape()) {
    fail<ShapeError>(name, "the result would have shape ", shape, ", but the tensor has shape ",
                     target.shape());
  }
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): `target` is the method's own tensor
const Tensor& overwrite(std::string_view name, const Tensor& target, const Tensor& source,
                        const char* history) {
  check_writable(name, target, source);
  check_fits(name, target, broadcast_shape(name, target.shape(), source.shape()));
  copy_into(target, safe_from(target, source));
  record_overwrite(target, source, history);
  return target;
}

const Tensor& update(std::string_view name, const Tensor& target, const Binary& op) {
  check_writable(name, target, op.b);
  check_fits(name, target, op.shape);
  if (op.device != target.device()) common_device(name, "input", op.a, "other", op.b, false);
  if (kind_of(op.formula.dtype) > kind_of(target.dtype())) {
    fail<DTypeError>(name, "the result has dtype ", op.formula.dtype, ", which a tensor of ",
                     target.dtype(), " cannot hold");
  }
  if (is_tracked({op.a, op.b})) {
    const bool needs_old = op.formula.op != MapOp::kAdd && op.b.requires_grad();
    return overwrite(name, target, evaluate(op, needs_old ? copy_of(op.a, op.a.dtype()) : Tensor()),
                     op.history);
  }
  const Tensor other = safe_from(target, op.b);
  map_into(target, op.formula, {target, other});
  ++target.state().storage->version;
  return target;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

Tensor compare(std::string_view name, MapOp op, const Operand& a, const Operand& b) {
  const Binary comparison(name, op, a, b);
  const DType dtype = comparison.formula.dtype;
  // Half types compare as they are stored: 0.1 is rounded first.
  const auto rounded = [&](const Tensor& x) {
    return size_of(dtype) == 2 && x.dtype() != dtype ? copy_of(x, dtype) : x;
  };
  const Tensor first = rounded(comparison.a);
  const Tensor second = rounded(comparison.b);
  Tensor result = comparison.allocate_result(DType::kBool);
  map_into(result, comparison.formula, {first, second});
  return result;
}

}  // namespace

Tensor add(const Operand& a, const Operand& b, const Operand& alpha) {
  return evaluate(sum_of("add", a, b, &alpha, 1));
}
Tensor sub(const Operand& a, const Operand& b, const Operand& alpha) {
  return evaluate(sum_of("sub", a, b, &alpha, -1));
}
Tensor operator+(const Operand& a, const Operand& b) {
  return evaluate(sum_of("add", a, b, nullptr, 1));
}
Tensor operator-(const Operand& a, const Operand& b) {
  return evaluate(sum_of("sub", a, b, nullptr, -1));
}
Tensor operator*(const Operand& a, const Operand& b) {
  return evaluate({"mul", MapOp::kMul, a, b});
}

Tensor operator/(const Operand& a, const Operand& b) {
  // As in PyTorch, what a number was divided by may be changed in place afterwards.
  const bool needs_copy = a.is_number() && is_tracked({b.tensor()});
  return evaluate({"div", MapOp::kDiv, a, needs_copy ? b.tensor().clone() : b});
}

Tensor operator-(const Tensor& x) {
  refuse_bool("neg", x);
  const Operand minus_one(-1);
  Tensor result = map_like(x, {MapOp::kMul, x.dtype()}, {x, minus_one.tensor()});
  if (is_tracked({x}))
    record(result, "NegBackward0", {x},
           [](const Tensor& grad, std::size_t, const Node&) { return -grad; });
  return result;
}

Tensor operator==(const Operand& a, const Operand& b) { return compare("eq", MapOp::kEqual, a, b); }
Tensor operator!=(const Operand& a, const Operand& b) {
  return compare("ne", MapOp::kNotEqual, a, b);
}
Tensor operator<(const Operand& a, const Operand& b) { return compare("lt", MapOp::kLess, a, b); }
Tensor operator<=(const Operand& a, const Operand& b) {
  return compare("le", MapOp::kLessEqual, a, b);
}
Tensor operator>(const Operand& a, const Operand& b) { return compare("gt", MapOp::kLess, b, a); }
Tensor operator>=(const Operand& a, const Operand& b) {
  return compare("ge", MapOp::kLessEqual, b, a);
}

Tensor Tensor::exp() const {
  Tensor result = map_like(*this, {MapOp::kExp, floating_for(*this)}, {*this});
  if (!is_tracked({*this})) return result;
  record(result, "ExpBackward0", {*this}, [](const Tensor& grad, std::size_t, const Node& node) {
    return grad * node.saved(0);
  }).save(result);
  return result;
}

Tensor Tensor::log() const {
  Tensor result = map_like(*this, {MapOp::kLog, floating_for(*this)}, {*this});
  if (!is_tracked({*this})) return result;
  record(result, "LogBackward0", {*this}, [](const Tensor& grad, std::size_t, const Node& node) {
    return grad / node.saved(0);
  }).save(*this);
  return result;
}

Tensor Tensor::relu() const {
  refuse_bool("relu", *this);
  Tensor result = map_like(*this, {MapOp::kRelu, dtype()}, {*this});
  if (!is_tracked({*this})) return result;
  record(result, "ReluBackward0", {*this}, [](const Tensor& grad, std::size_t, const Node& node) {
    return map_like(node.saved(0), {MapOp::kMaskByRelu, grad.dtype()}, {node.saved(0), grad});
  }).save(result);
  return result;
}

const Tensor& Tensor::add_(const Operand& other) const {
  return update("add_", *this, sum_of("add_", *this, other, nullptr, 1));
}
const Tensor& Tensor::sub_(const Operand& other) const {
  return update("sub_", *this, sum_of("sub_", *this, other, nullptr, -1));
}

const Tensor& Tensor::add_(const Operand& other, const Operand& alpha) const {
  return update("add_", *this, sum_of("add_", *this, other, &alpha, 1));
}

const Tensor& Tensor::sub_(const Operand& other, const Operand& alpha) const {
  return update("sub_", *this, sum_of("sub_", *this, other, &alpha, -1));
}

const Tensor& Tensor::mul_(const Operand& other) const {
  return update("mul_", *this, {"mul_", MapOp::kMul, *this, other});
}
const Tensor& Tensor::div_(const Operand& other) const {
  return update("div_", *this, {"div_", MapOp::kDiv, *this, other});
}

const Tensor& Tensor::zero_() const {
  return overwrite("zero_", *this, Operand(0).tensor(), "ZeroBackward0");
}

const Tensor& Tensor::fill_(const Operand& value) const {
  check_fill("fill_", value, dtype());
  return overwrite("fill_", *this, value.tensor(), "FillBackward2");
}

const Tensor& Tensor::copy_(const Tensor& source) const {
  return overwrite("copy_", *this, source, "CopyBackwards");
}

}  // namespace softlane
