// Runs the loops of src/arrays on tensors. Nothing here checks arguments or is seen by autograd.
#pragma once

#include <functional>
#include <initializer_list>

#include "arrays/problems.h"
#include "tensor/state.h"

namespace softlane::detail {

using arrays::Formula;
using arrays::MapOp;

/// Lets a language binding give up its interpreter's lock during long work. `begin` returns what
/// `end` takes.
struct WaitHooks {
  void* (*begin)() = nullptr;
  void (*end)(void* state) = nullptr;
};

extern WaitHooks wait_hooks;

/// Marks work that touches no tensor's state, and that takes long if it has many `elements`.
class LongWork {
 public:
  explicit LongWork(double elements)
      : state_(elements >= 32768 && wait_hooks.begin != nullptr ? wait_hooks.begin() : nullptr) {}
  LongWork(const LongWork&) = delete;
  LongWork& operator=(const LongWork&) = delete;
  ~LongWork() {
    if (state_ != nullptr) wait_hooks.end(state_);
  }

 private:
  void* state_;
};

template <class Problem>
void run_on(Device device, const Problem& problem, double elements) {
  if (device.type == DeviceType::kCuda) return arrays::on_gpu::run(problem, device.index);
  const LongWork work(elements);
  arrays::on_cpu::run(problem);
}

/// `x` repeated to fill `shape`, which it must broadcast to.
Geometry broadcast(const Geometry& x, const Dims& shape);

using Inputs = std::initializer_list<std::reference_wrapper<const Tensor>>;

/// The inputs broadcast to the output. They are on its device, or are 0-D and on the CPU.
void map_into(const Tensor& output, const Formula& formula, Inputs inputs = {});

/// Into a new tensor like `like`, of the formula's dtype.
Tensor map_like(const Tensor& like, const Formula& formula, Inputs inputs);

/// Converts and broadcasts, from any device. The two must not overlap.
void copy_into(const Tensor& output, const Tensor& source);

/// A copy with the order of dims that `x` has in memory.
Tensor copy_of(const Tensor& x, DType dtype);

/// The same on another device.
Tensor copy_on(const Tensor& x, Device device);

/// `values` and `indices` have the reduced dims with size 1, or are not defined.
void reduce_into(const Tensor& values, const Tensor& indices, arrays::ReduceOp op, const Tensor& x,
                 core::DimSet dims, double divisor = 1);

/// The sum over the dims that `shape` was broadcast along to become the shape of `x`.
Tensor sum_to(const Tensor& x, const Dims& shape);

}  // namespace softlane::detail
