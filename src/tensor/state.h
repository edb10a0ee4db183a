// What a Tensor is a handle to.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "core/layout.h"
#include "core/message.h"
#include "cpu/block_cache.h"
#include "cuda/memory.h"
#include "softlane/tensor.h"

namespace softlane::detail {

using core::fail;
using core::row_major_strides;

struct Node;

/// Memory that a tensor shares with its views.
class Storage {
 public:
  Storage(std::size_t bytes, Device where);
  /// In memory that is someone else's.
  Storage(void* memory, Device where, std::shared_ptr<void> owner)
      : data(static_cast<std::byte*>(memory)), device(where), owner_(std::move(owner)) {}
  /// A twin: the same memory with a version of its own, so that autograd does not see its changes.
  explicit Storage(const std::shared_ptr<Storage>& other)
      : data(other->data),
        device(other->device),
        is_read_only(other->is_read_only),
        owner_(other->is_twin_ ? other->owner_ : other),
        is_twin_(true) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  std::byte* data;
  Device device;
  /// Counts the changes in place, so that autograd can tell whether a saved value still holds.
  std::atomic<std::uint64_t> version = 0;
  bool is_read_only = false;

  bool is_borrowed() const { return !is_own_; }
  /// The same for a storage and its twins.
  const void* original() const { return is_twin_ ? owner_.get() : this; }

 private:
  /// Enough for a number, which is then one allocation less.
  alignas(16) std::byte small_[16];
  cpu::MemoryBlock block_{};
  cuda::Buffer on_gpu_;
  std::shared_ptr<void> owner_;
  bool is_own_ = false;
  /// Whether `owner_` is another Storage. Twins share that one, and so form no chain.
  bool is_twin_ = false;
};

/// Where a tensor's elements lie in its storage, counted in elements.
struct Geometry {
  Dims shape;
  Dims strides;
  std::int64_t offset = 0;
};

struct TensorState {
  TensorState(std::shared_ptr<Storage> memory, DType type, const Geometry& where)
      : storage(std::move(memory)), geometry(where), dtype(type) {}
  TensorState(const TensorState&) = delete;
  TensorState& operator=(const TensorState&) = delete;
  ~TensorState();

  /// Sets `grad` and returns the old one, which is then dropped outside the lock.
  Tensor exchange_grad(Tensor value) {
    const std::lock_guard lock(mutex);
    return std::exchange(grad, std::move(value));
  }

  std::shared_ptr<Storage> storage;
  Geometry geometry;
  DType dtype;

  /// Guards what threads change although they only read the tensor: `grad`, `accumulator` and a
  /// view's `history`. Nothing may be destroyed under it, as that can wait for Python's lock.
  std::mutex mutex;

  /// For a leaf.
  bool wants_grad = false;
  Tensor grad;
  std::weak_ptr<Node> accumulator;
  /// For any other tensor that requires a gradient. Read it through history_of().
  std::shared_ptr<Node> history;

  /// For a view: the tensor that is not a view, whose history a change in place becomes part of.
  /// Read it through root_of().
  Tensor base;
  /// The storage's version when `history` was last right.
  std::atomic<std::uint64_t> history_version = 0;
  /// Whether the view was taken under NoGrad, and so has no history to keep right.
  bool is_untracked_view = false;
};

inline Tensor make_tensor(std::shared_ptr<Storage> storage, DType dtype, const Geometry& geometry) {
  return Tensor(std::make_shared<TensorState>(std::move(storage), dtype, geometry));
}

/// The tensor that `x` is a view of, or else `x`. A view of a parameter is left behind when its
/// module moves.
inline const Tensor& root_of(const Tensor& x) {
  const TensorState& state = x.state();
  const bool is_view = state.base.defined() && state.base.state().storage == state.storage;
  return is_view ? state.base : x;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

std::int64_t count_of(const Dims& shape);

/// Throws for a shape, a dtype or a device that no tensor can have.
void check_creation(std::string_view op, const Dims& shape, DType dtype, Device device);

/// Without checks. The strides must be dense; none means row-major.
Tensor allocate(const Dims& shape, DType dtype, Device device, const Dims& strides = {});

/// With the shape and the device of `like`, and its order of dims in memory.
Tensor allocate_like(const Tensor& like, DType dtype);

/// Another tensor in the same memory, which autograd knows nothing of.
inline Tensor alias(const Tensor& x, const Geometry& geometry) {
  return make_tensor(x.state().storage, x.dtype(), geometry);
}

/// Python's `x.data`: an alias whose changes autograd does not see.
inline Tensor data_of(const Tensor& x) {
  return make_tensor(std::make_shared<Storage>(x.state().storage), x.dtype(), x.state().geometry);
}

/// Python's `x.data = values`. `x` shares their memory, and stays the same tensor to autograd.
void set_data(const Tensor& x, const Tensor& values);

/// Gives a leaf other memory, and its gradient too, while it stays the same tensor.
void move_in_place(const Tensor& x, std::optional<Device> device, std::optional<DType> dtype);

/// The position that `dim` names among `rank` dims. A 0-D tensor accepts 0 and -1.
std::size_t wrap_dim(std::string_view op, std::int64_t dim, const Dims& shape,
                     std::size_t more = 0);

}  // namespace softlane::detail
