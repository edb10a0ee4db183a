// Matrix products.
#include <climits>

#include "softlane/functional.h"
#include "tensor/promotion.h"

namespace softlane {

using namespace detail;

namespace {

Tensor for_product(const Tensor& x) {
  const std::optional<DType> half = autocast_dtype(x.device().type);
  return half && is_floating(x.dtype()) && x.dtype() != DType::kFloat64 ? x.to(*half) : x;
}

Dims batch_of(const Tensor& x) { return Dims(std::span(x.shape().begin(), x.shape().size() - 2)); }

Dims with_matrix(Dims batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// Describes a batch of matrices to the BLAS, after making it a copy if it must.
arrays::Factor factor_of(Tensor& x) {
  const auto fits = [&](int inner, int outer) {
    return (x.size(inner) == 1 || x.stride(inner) == 1) &&
           (x.size(outer) == 1 || (x.stride(outer) >= x.size(inner) && x.stride(outer) <= INT_MAX));
  };
  if ((!fits(2, 1) && !fits(1, 2)) || x.stride(0) < 0) x = x.contiguous();
  const bool is_transposed = !fits(2, 1);
  const int outer = is_transposed ? 2 : 1;
  return {x.data().data(), is_transposed, x.size(outer) == 1 ? x.size(3 - outer) : x.stride(outer),
          x.stride(0)};
}

/// Of tensors with two dims or more, unseen by autograd.
Tensor multiply(const Tensor& left, const Tensor& right) {
  const NoGrad no_grad;
  const DType dtype = left.dtype();
  if (size_of(dtype) == 2 && left.device() == Device{}) {
    return multiply(left.to(DType::kFloat32), right.to(DType::kFloat32)).to(dtype);
  }
  const Dims batch = broadcast_shape("matmul", batch_of(left), batch_of(right));
  const std::int64_t m = left.size(-2);
  const std::int64_t k = left.size(-1);
  const std::int64_t n = right.size(-1);
  const std::int64_t count = count_of(batch);
  Tensor result = empty(with_matrix(batch, m, n), {dtype, left.device()});
  if (result.numel() == 0 || k == 0) return result.zero_();
  if (!is_floating(dtype)) return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2);
  if (std::max({m, n, k, count}) > INT_MAX) {
    fail<ShapeError>("matmul", "the shapes are ", left.shape(), " and ", right.shape(),
                     ", but no size may be over ", INT_MAX);
  }
  const auto stacked = [&](const Tensor& x, std::int64_t rows, std::int64_t columns) {
    if (batch.empty()) return alias(x, broadcast(x.state().geometry, {1, rows, columns}));
    return alias(x, broadcast(x.state().geometry, with_matrix(batch, rows, columns)))
        .reshape({count, rows, columns});
  };
  Tensor a = stacked(left, m, k);
  Tensor b = stacked(right, k, n);
  const arrays::ProductProblem problem{
      dtype,        count,        static_cast<int>(m), static_cast<int>(n), static_cast<int>(k),
      factor_of(a), factor_of(b), result.data().data()};
  // A product's steps are some thirty times as quick as an elementwise op's.
  run_on(result.device(), problem,
         static_cast<double>(result.numel()) * static_cast<double>(k) / 32);
  return result;
}

Tensor transposed(const Tensor& x) { return x.transpose(-1, -2); }

Tensor product(const Tensor& a, const Tensor& b) {
  Tensor result = multiply(a, b);
  if (!is_tracked({a, b})) return result;
  // The gradient of a transposed weight comes out transposed too, and so needs no copy.
  const bool b_is_transposed = b.stride(-2) == 1 && b.stride(-1) != 1;
  record(result, result.ndim() == 2 ? "MmBackward0" : "BmmBackward0", {a, b},
         [b_is_transposed](const Tensor& grad, std::size_t input, const Node& node) {
           if (input == 0) return multiply(grad, transposed(node.saved(1)));
           if (!b_is_transposed) return multiply(transposed(node.saved(0)), grad);
           return transposed(multiply(transposed(grad), node.saved(0))).detach();
         })
      .save(b.requires_grad() ? a : Tensor())
      .save(a.requires_grad() ? b : Tensor());
  return result;
}

Tensor checked_product(std::string_view op, std::string_view b_name, const Tensor& left,
                       const Tensor& right) {
  common_device(op, "input", left, b_name, right, false);
  const Tensor a = for_product(left);
  const Tensor b = for_product(right);
  if (a.dtype() != b.dtype() || a.dtype() == DType::kBool) {
    fail<DTypeError>(
        op, "input has dtype ", a.dtype(), " and ", b_name, " has dtype ", b.dtype(),
        ", but they must have the same one, which is not bool; convert one with .to()");
  }
  if (a.ndim() == 0 || b.ndim() == 0 || a.size(-1) != b.size(b.ndim() == 1 ? 0 : -2)) {
    fail<ShapeError>(
        op, "shapes ", a.shape(), " and ", b.shape(),
        " cannot be multiplied: the first must have as many columns as the second has rows");
  }
  Tensor result;
  const Tensor matrix = b.ndim() == 1 ? b.unsqueeze(1) : b;
  if (a.ndim() != 2 && matrix.ndim() == 2) {
    // All the rows make one product.
    Dims shape = a.shape();
    shape[shape.size() - 1] = 1;
    const Tensor rows = product(a.reshape({count_of(shape), a.size(-1)}), matrix);
    shape[shape.size() - 1] = matrix.size(1);
    result = rows.view(shape);
  } else {
    result = a.ndim() == 1 ? product(a.unsqueeze(0), matrix).squeeze(-2) : product(a, matrix);
  }
  return b.ndim() == 1 ? result.squeeze(-1) : result;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) { return checked_product("matmul", "other", a, b); }

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.ndim() != 2 || x.ndim() == 0 || x.size(-1) != weight.size(1)) {
    fail<ShapeError>(
        "linear", "input has shape ", x.shape(), " and weight has shape ", weight.shape(),
        ", but weight must be (out_features, in_features), and input (..., in_features)");
  }
  Tensor result = checked_product("linear", "weight", x, weight.t());
  if (!bias.defined()) return result;
  common_device("linear", "input", x, "bias", bias, false);
  result = result + for_product(bias);
  if (result.ndim() == 2 && !result.is_leaf()) result.state().history->name = "AddmmBackward0";
  return result;
}

}  // namespace softlane
