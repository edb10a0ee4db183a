// New tensors.

#include <cmath>
#include <cstring>
#include <mutex>
#include <random>

#include "core/os.h"
#include "cuda/devices.h"
#include "tensor/promotion.h"

namespace softlane {

using namespace detail;

namespace {

template <class T>
Tensor number_tensor(T value, DType dtype) {
  Tensor result = allocate({}, dtype, {});
  std::memcpy(result.state().storage->data, &value, sizeof(T));
  return result;
}

/// Checks the arguments, and has `fill` write the values.
template <class Fill>
Tensor create(std::string_view op, const Dims& shape, const TensorOptions& options, DType otherwise,
              Fill fill) {
  const DType dtype = options.dtype.value_or(otherwise);
  check_creation(op, shape, dtype, options.device);
  Tensor result = allocate(shape, dtype, options.device);
  if (options.requires_grad) result.requires_grad_();
  fill(result);
  return result;
}

/// The process's random numbers. Each call takes the next stream of one seed.
struct Generator {
  std::mutex mutex;
  std::optional<std::uint64_t> seed;
  std::uint64_t calls = 0;
  bool is_seeded_by_program = false;

  /// The caller holds the mutex.
  std::uint64_t current_seed() {
    if (!seed) seed = std::uint64_t{std::random_device()()} << 32U | std::random_device()();
    return *seed;
  }

  void set(std::uint64_t new_seed, std::uint64_t new_calls) {
    const std::lock_guard lock(mutex);
    seed = new_seed;
    calls = new_calls;
    is_seeded_by_program = true;
  }
};

constinit Generator generator;

/// Forked workers would else all draw what their parent draws next.
[[maybe_unused]] const bool kReseedsAtFork =
    os::at_fork([] { generator.mutex.lock(); }, [] { generator.mutex.unlock(); },
                [] {
                  if (!generator.is_seeded_by_program) generator.seed.reset();
                  generator.mutex.unlock();
                });

Formula random_formula(MapOp op, DType dtype, const std::array<arrays::Number, 3>& k) {
  const std::lock_guard lock(generator.mutex);
  return {op, dtype, k, generator.current_seed(), generator.calls++};
}

void check_is_floating(std::string_view op, DType dtype) {
  if (!is_floating(dtype)) fail<DTypeError>(op, "dtype is ", dtype, ", but must be a floating one");
}

Tensor normal(std::string_view op, const Dims& shape, const TensorOptions& options, double mean,
              double std) {
  return create(op, shape, options, DType::kFloat32, [&](const Tensor& x) {
    check_is_floating(op, x.dtype());
    map_into(x, random_formula(MapOp::kNormal, x.dtype(), {mean, std}));
  });
}

/// The bits of a floating type's significand.
int digits_of(DType dtype) { return std::array{11, 8, 24, 53}.at(static_cast<std::size_t>(dtype)); }

}  // namespace

Operand::Operand(bool value) : tensor_(number_tensor(value, DType::kBool)) {}
Operand::Operand(std::int64_t value) : tensor_(number_tensor(value, DType::kInt64)) {}
Operand::Operand(double value) : tensor_(number_tensor(value, DType::kFloat64)) {}

Tensor empty(const Dims& shape, const TensorOptions& options) {
  return create("empty", shape, options, DType::kFloat32, [](const Tensor&) {});
}

Tensor zeros(const Dims& shape, const TensorOptions& options) {
  return create("zeros", shape, options, DType::kFloat32,
                [](const Tensor& x) { copy_into(x, Operand(0).tensor()); });
}

Tensor ones(const Dims& shape, const TensorOptions& options) {
  return create("ones", shape, options, DType::kFloat32,
                [](const Tensor& x) { copy_into(x, Operand(1).tensor()); });
}

Tensor full(const Dims& shape, const Operand& value, const TensorOptions& options) {
  return create("full", shape, options, dtype_alone(value), [&](const Tensor& x) {
    check_fill("full", value, x.dtype());
    copy_into(x, value.tensor());
  });
}

Tensor arange(const Operand& start, const Operand& end, const Operand& step,
              const TensorOptions& options) {
  const bool is_real = is_floating(start.tensor().dtype()) || is_floating(end.tensor().dtype()) ||
                       is_floating(step.tensor().dtype());
  const arrays::Number from = number_of(start);
  const arrays::Number to = number_of(end);
  const arrays::Number by = number_of(step);
  double count = std::ceil((to.real - from.real) / by.real);
  if (!is_real && by.integer != 0) {
    const __int128_t span = static_cast<__int128_t>(to.integer) - from.integer;
    const __int128_t steps = (span + by.integer + (by.integer > 0 ? -1 : 1)) / by.integer;
    count = static_cast<double>(steps);
  }
  if (by.real == 0 || !std::isfinite(by.real) || (to.real - from.real) * by.real < 0 ||
      !(count < 0x1p62)) {
    fail<ShapeError>("arange", "start, end and step are ", from.real, ", ", to.real, " and ",
                     by.real,
                     ", but the steps must lead from the start to the end, in fewer than 2^62");
  }
  return create("arange", static_cast<std::int64_t>(count), options,
                is_real ? DType::kFloat32 : DType::kInt64, [&](const Tensor& x) {
                  if (x.dtype() == DType::kBool)
                    fail<DTypeError>("arange", "dtype is bool, but must be a number's");
                  map_into(x, {MapOp::kRange,
                               is_floating(x.dtype()) ? DType::kFloat64 : DType::kInt64,
                               {from, by}});
                });
}

void manual_seed(std::uint64_t seed) { generator.set(seed, 0); }

Tensor get_rng_state() {
  Tensor state = allocate(2, DType::kInt64, {});
  const std::lock_guard lock(generator.mutex);
  const std::array words = {generator.current_seed(), generator.calls};
  std::memcpy(state.state().storage->data, words.data(), sizeof(words));
  return state;
}

void set_rng_state(const Tensor& state) {
  if (state.dtype() != DType::kInt64 || state.shape() != Dims(2)) {
    fail<ValueError>("set_rng_state", "new_state is ", state.shape(), " of ", state.dtype(),
                     ", but must be the two int64 values that get_rng_state returns");
  }
  const Tensor words = state.to(Device{}).contiguous();
  const auto* const values = static_cast<const std::uint64_t*>(words.data().data());
  generator.set(values[0], values[1]);
}

Tensor rand(const Dims& shape, const TensorOptions& options) {
  return create("rand", shape, options, DType::kFloat32, [](const Tensor& x) {
    check_is_floating("rand", x.dtype());
    // No finer than the dtype is just below 1, or a draw could round up to 1.
    map_into(x,
             random_formula(MapOp::kUniform, x.dtype(), {std::ldexp(1.0, -digits_of(x.dtype()))}));
  });
}

Tensor randn(const Dims& shape, const TensorOptions& options) {
  return normal("randn", shape, options, 0, 1);
}

Tensor randint(std::int64_t low, std::int64_t high, const Dims& shape,
               const TensorOptions& options) {
  if (low >= high)
    fail<ShapeError>("randint", "low is ", low, " and high is ", high, ", but low must be less");
  return create("randint", shape, options, DType::kInt64, [&](const Tensor& x) {
    const DType dtype = x.dtype();
    const std::int64_t most = is_floating(dtype) ? std::int64_t{1} << digits_of(dtype) : 1;
    if (dtype != DType::kInt64 && (high - 1 > most || low < (dtype == DType::kBool ? 0 : -most))) {
      fail<DTypeError>("randint", "dtype is ", dtype, ", which cannot hold every integer from ",
                       low, " to ", high - 1);
    }
    map_into(x, random_formula(MapOp::kInteger, DType::kInt64, {low, high}));
  });
}

const Tensor& Tensor::normal_(double mean, double std) const {
  if (!(std >= 0)) fail<ShapeError>("normal_", "std is ", std, ", but must be 0 or more");
  check_writable("normal_", *this);
  copy_into(*this, normal("normal_", shape(), {dtype(), device()}, mean, std));
  record_overwrite(*this, {}, "NormalBackward0");
  return *this;
}

Tensor from_view(const MutableView& memory, std::shared_ptr<void> owner) {
  check_creation("from_view", memory.shape(), memory.dtype(), memory.device());
  if (reinterpret_cast<std::uintptr_t>(memory.data()) % size_of(memory.dtype()) != 0) {
    fail<ValueError>("from_view", "the data is not aligned to its ", size_of(memory.dtype()),
                     "-byte elements; copy it first");
  }
  const Device device = memory.device().type == DeviceType::kCpu ? Device{} : memory.device();
  if (device != Device{} && memory.numel() > 0 &&
      !cuda::runtime().can_reach(device.index, memory.data())) {
    fail<DeviceError>("from_view", "the data is said to be on ", device,
                      ", but is not memory of that device");
  }
  return make_tensor(std::make_shared<Storage>(memory.data(), device, std::move(owner)),
                     memory.dtype(), {memory.shape(), memory.strides()});
}

Tensor tensor(const View& values, const TensorOptions& options) {
  const Tensor source = from_view({const_cast<void*>(values.data()), values.dtype(), values.shape(),
                                   values.strides(), values.device()});
  return create("tensor", values.shape(), options, values.dtype(),
                [&](const Tensor& x) { copy_into(x, source); });
}

}  // namespace softlane
