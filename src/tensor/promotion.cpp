#include "tensor/promotion.h"

#include <cmath>

namespace softlane::detail {

int kind_of(DType dtype) { return is_floating(dtype) ? 2 : (dtype == DType::kBool ? 0 : 1); }

DType dtype_alone(const Operand& x) {
  return x.is_number() && is_floating(x.tensor().dtype()) ? DType::kFloat32 : x.tensor().dtype();
}

DType promoted(const Operand& a, const Operand& b) {
  const DType first = dtype_alone(a);
  const DType second = dtype_alone(b);
  if (first == second) return first;
  if (kind_of(first) != kind_of(second)) return kind_of(first) > kind_of(second) ? first : second;
  // Two floating types: a tensor with dims outranks a 0-D one, and that a number.
  const auto rank = [](const Operand& x) {
    return x.is_number() ? 0 : (x.tensor().ndim() == 0 ? 1 : 2);
  };
  if (rank(a) != rank(b)) return rank(a) > rank(b) ? first : second;
  return std::max({first, second, DType::kFloat32});
}

Dims broadcast_shape(std::string_view op, const Dims& a, const Dims& b) {
  if (b.empty() || a == b) return a;
  Dims shape = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  for (std::size_t d = 0; d < shorter.size(); ++d) {
    std::int64_t& size = shape[shape.size() - shorter.size() + d];
    if (size != shorter[d] && size != 1 && shorter[d] != 1) {
      fail<ShapeError>(op, "the shapes are ", a, " and ", b,
                       ", but counted from the last dim their sizes must be equal or 1");
    }
    if (size == 1) size = shorter[d];
  }
  check_creation(op, shape, DType::kBool, {});
  return shape;
}

Device common_device(std::string_view op, std::string_view a_name, const Tensor& a,
                     std::string_view b_name, const Tensor& b, bool takes_numbers) {
  const auto is_number = [&](const Tensor& x) {
    return takes_numbers && x.ndim() == 0 && x.device() == Device{};
  };
  if (a.device() == b.device() || is_number(b)) return a.device();
  if (is_number(a)) return b.device();
  // It is nearly always the one on the CPU that was forgotten.
  const bool moves_a = a.device() == Device{};
  fail<DeviceError>(op, a_name, " is on ", a.device(), ", but ", b_name, " is on ", b.device(),
                    "; move ", moves_a ? a_name : b_name, " with .to('",
                    moves_a ? b.device() : a.device(), "')");
}

arrays::Number number_of(const Operand& x) {
  if (is_floating(x.tensor().dtype())) return x.tensor().item<double>();
  return x.tensor().item<std::int64_t>();
}

void check_fill(std::string_view op, const Operand& value, DType dtype) {
  if (value.tensor().ndim() != 0) {
    fail<ShapeError>(op, "the value has shape ", value.tensor().shape(),
                     ", but must be a number or 0-D");
  }
  if (!value.is_number() || dtype == DType::kBool || dtype == value.tensor().dtype()) return;
  const double x = value.tensor().item();
  const bool fits = is_floating(dtype)
                        ? !std::isfinite(x) || std::isfinite(copy_of(value.tensor(), dtype).item())
                        : x >= -0x1p63 && x < 0x1p63;
  if (!fits) fail<DTypeError>(op, "the value is ", x, ", which is beyond the range of ", dtype);
}

DType floating_for(const Tensor& x) { return is_floating(x.dtype()) ? x.dtype() : DType::kFloat32; }

void refuse_bool(std::string_view name, const Tensor& x) {
  if (x.dtype() == DType::kBool)
    fail<DTypeError>(name, "the tensor has dtype bool, but must have a number's");
}

}  // namespace softlane::detail
