// Tensors that own their memory, on the CPU or a GPU, with PyTorch's names and behaviour.
//
// A Tensor is a handle: copies of it are the same tensor, and `const` does not protect its values.
// Work on a GPU is queued on that device's default stream. Several threads may read a tensor at
// once, but not while one changes it or its gradient.
#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "softlane/error.h"
#include "softlane/view.h"

namespace softlane {

namespace detail {
struct TensorState;
}

class Operand;
class Tensor;
struct ValuesAndIndices;

/// Python's start:stop:step. The step must be positive.
struct Slice {
  std::optional<std::int64_t> start = std::nullopt;
  std::optional<std::int64_t> stop = std::nullopt;
  std::int64_t step = 1;
};
struct Ellipsis {};
struct NewAxis {};
/// A tensor holds int64 indices, or is a bool mask.
using Index = std::variant<std::int64_t, Slice, Ellipsis, NewAxis, Tensor>;

/// Set fields by name (`{.requires_grad = true}`): later releases may add more.
struct TensorOptions {
  /// One of the four floating types, kInt64 or kBool. Each function has a default.
  std::optional<DType> dtype = std::nullopt;
  Device device = {};
  bool requires_grad = false;
};

/// Whole dims to reduce. None, or an empty list, means all.
using ReducedDims = std::optional<Dims>;

class Tensor {
 public:
  /// No tensor, such as the gradient of one that has none. All else but defined() throws for it.
  Tensor() = default;
  explicit Tensor(std::shared_ptr<detail::TensorState> state) : state_(std::move(state)) {}

  bool defined() const { return state_ != nullptr; }
  bool is(const Tensor& other) const { return state_ == other.state_; }

  const Dims& shape() const;
  const Dims& strides() const;
  std::int64_t size(std::int64_t dim) const;
  std::int64_t stride(std::int64_t dim) const;
  std::int64_t ndim() const { return static_cast<std::int64_t>(shape().size()); }
  std::int64_t numel() const;
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;

  /// The elements, for the ops on views. Autograd does not see what is written there.
  MutableView data() const;

  /// The one element, or all of them in row-major order, converted to T.
  template <class T = double>
  T item() const {
    check_one_element();
    return to_vector<T>()[0];
  }
  template <class T = float>
  std::vector<T> to_vector() const {
    using Wide = std::conditional_t<std::floating_point<T>, double, std::int64_t>;
    const Tensor host = host_copy(std::same_as<T, bool> ? DType::kBool : dtype_of<Wide>());
    using Stored = std::conditional_t<std::same_as<T, bool>, bool, Wide>;
    const auto* const first = static_cast<const Stored*>(host.data().data());
    return std::vector<T>(first, first + host.numel());
  }

  /// These return the tensor itself if there is nothing to change.
  Tensor to(Device device) const;
  Tensor to(DType dtype) const;
  Tensor cpu() const { return to(Device{}); }
  Tensor cuda(int index = 0) const { return to(Device{DeviceType::kCuda, index}); }
  Tensor contiguous() const;
  Tensor clone() const;

  // Views, which share the tensor's memory. One size in a shape may be -1.
  Tensor view(const Dims& shape) const;
  /// A view if it can be, and otherwise a copy.
  Tensor reshape(const Dims& shape) const;
  Tensor permute(const Dims& dims) const;
  Tensor transpose(std::int64_t first, std::int64_t second) const;
  /// With the dims in reverse order.
  Tensor t() const;
  Tensor squeeze(const std::optional<Dims>& dims = std::nullopt) const;
  Tensor unsqueeze(std::int64_t dim) const;
  Tensor detach() const;

  /// `x.index({0, Slice{1}})` is Python's `x[0, 1:]`. With a tensor among the indices it is a copy,
  /// and on a GPU it waits for the indices, to check them.
  Tensor index(const std::vector<Index>& indices) const;
  void index_put_(const std::vector<Index>& indices, const Operand& values) const;
  Tensor operator[](const Index& first) const;

  Tensor exp() const;
  Tensor log() const;
  Tensor relu() const;
  Tensor sqrt() const;
  Tensor abs() const;
  /// Ties go to the even integer.
  Tensor round() const;
  Tensor sigmoid() const;
  Tensor tanh() const;

  Tensor sum(const ReducedDims& dims = std::nullopt, bool keepdim = false) const;
  Tensor mean(const ReducedDims& dims = std::nullopt, bool keepdim = false) const;
  // The first NaN wins, or else the first of the equal extremes.
  Tensor max() const;
  Tensor min() const;
  ValuesAndIndices max(std::int64_t dim, bool keepdim = false) const;
  ValuesAndIndices min(std::int64_t dim, bool keepdim = false) const;
  Tensor argmax(std::optional<std::int64_t> dim = std::nullopt, bool keepdim = false) const;

  /// `dtype` is the result's.
  Tensor softmax(const Dims& dim, std::optional<DType> dtype = std::nullopt) const;
  Tensor log_softmax(const Dims& dim, std::optional<DType> dtype = std::nullopt) const;
  Tensor logsumexp(const Dims& dim, bool keepdim = false) const;

  // In place. Outside NoGrad these throw for a leaf that requires a gradient, or a view of one.
  const Tensor& add_(const Operand& other) const;
  const Tensor& add_(const Operand& other, const Operand& alpha) const;
  const Tensor& sub_(const Operand& other) const;
  const Tensor& sub_(const Operand& other, const Operand& alpha) const;
  const Tensor& mul_(const Operand& other) const;
  const Tensor& div_(const Operand& other) const;
  const Tensor& zero_() const;
  const Tensor& fill_(const Operand& value) const;
  /// From any dtype and device.
  const Tensor& copy_(const Tensor& source) const;
  const Tensor& normal_(double mean = 0, double std = 1) const;

  bool requires_grad() const;
  /// For a leaf of a floating type.
  const Tensor& requires_grad_(bool requires_grad = true) const;
  bool is_leaf() const;
  /// Not defined() until backward() has reached this leaf.
  Tensor grad() const;
  void set_grad(const Tensor& grad) const;
  /// Adds to the grad() of every leaf that this tensor depends on. Without `gradient` the tensor
  /// must have one element.
  void backward(const Tensor& gradient = {}, bool retain_graph = false) const;

  /// For softlane's own use.
  detail::TensorState& state() const {
    if (state_ == nullptr) throw_undefined();
    return *state_;
  }
  bool is_only_handle() const { return state_.use_count() == 1; }

 private:
  [[noreturn]] static void throw_undefined();
  void check_one_element() const;
  Tensor host_copy(DType dtype) const;

  std::shared_ptr<detail::TensorState> state_;
};

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

/// A tensor or a number. A number goes with any device, and widens a result's dtype only to reach
/// its own kind: bool, integer or floating.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)), is_number_(false) {}
  Operand(bool value);
  Operand(std::int64_t value);
  Operand(double value);
  Operand(std::integral auto value) : Operand(static_cast<std::int64_t>(value)) {}
  Operand(std::floating_point auto value) : Operand(static_cast<double>(value)) {}

  const Tensor& tensor() const { return tensor_; }
  bool is_number() const { return is_number_; }

 private:
  Tensor tensor_;
  bool is_number_ = true;
};

// The default dtype is float32, but randint's is int64, and that of full and arange is the kind of
// their numbers.

Tensor empty(const Dims& shape, const TensorOptions& options = {});
Tensor zeros(const Dims& shape, const TensorOptions& options = {});
Tensor ones(const Dims& shape, const TensorOptions& options = {});
Tensor full(const Dims& shape, const Operand& value, const TensorOptions& options = {});
Tensor arange(const Operand& start, const Operand& end, const Operand& step = 1,
              const TensorOptions& options = {});
inline Tensor arange(const Operand& end) { return arange(0, end); }

/// Starts the process's random numbers afresh. The draws do not depend on threads or device.
void manual_seed(std::uint64_t seed);
/// The generator's state, from which set_rng_state() repeats the draws that follow.
Tensor get_rng_state();
void set_rng_state(const Tensor& state);
Tensor rand(const Dims& shape, const TensorOptions& options = {});
Tensor randn(const Dims& shape, const TensorOptions& options = {});
/// From `low` to `high` - 1.
Tensor randint(std::int64_t low, std::int64_t high, const Dims& shape,
               const TensorOptions& options = {});

/// A copy of `values`, by default of their dtype.
Tensor tensor(const View& values, const TensorOptions& options = {});

/// A tensor in memory that `owner` keeps alive, or else the caller.
Tensor from_view(const MutableView& memory, std::shared_ptr<void> owner = nullptr);

// With broadcasting and PyTorch's type promotion. Division is never an integer's.

/// a + alpha * b
Tensor add(const Operand& a, const Operand& b, const Operand& alpha);
Tensor sub(const Operand& a, const Operand& b, const Operand& alpha);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator-(const Tensor& x);
Tensor operator==(const Operand& a, const Operand& b);
Tensor operator!=(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
Tensor pow(const Operand& base, const Operand& exponent);
Tensor where(const Tensor& condition, const Operand& if_true, const Operand& if_false);
// For bool and int64.
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator~(const Tensor& x);

/// Python's `a @ b`, by OpenBLAS or cuBLAS, which is loaded on first use.
Tensor matmul(const Tensor& a, const Tensor& b);

inline Tensor softmax(const Tensor& x, const Dims& dim) { return x.softmax(dim); }
inline Tensor log_softmax(const Tensor& x, const Dims& dim) { return x.log_softmax(dim); }
inline Tensor logsumexp(const Tensor& x, const Dims& dim, bool keepdim = false) {
  return x.logsumexp(dim, keepdim);
}

/// As PyTorch prints it.
std::string to_string(const Tensor& x);
std::ostream& operator<<(std::ostream& stream, const Tensor& x);
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace softlane
