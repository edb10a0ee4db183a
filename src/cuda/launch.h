// One call's way onto a stream: its arguments in the kernels' form, its scratch, and its launches.
#pragma once

#include <array>

#include "cuda/devices.h"
#include "cuda/memory.h"
#include "cuda/plan.h"

namespace softlane::cuda {

class Launch {
 public:
  /// Throws if an earlier call has left an error.
  Launch(const core::Problem& problem, Stream stream);

  WalkArguments& arguments() { return arguments_; }
  const Limits& limits() const { return limits_; }

  /// Memory that lasts for this call. Ask for all of it before any result is written.
  template <class T = std::byte>
  T* scratch(std::size_t count) {
    Buffer& buffer = scratch_.at(buffers_++) = Buffer(count * sizeof(T), stream_);
    return reinterpret_cast<T*>(buffer.data());
  }

  Axis translate(const core::Axis& axis);
  Line translate(const core::Line& line);

  void launch(SmallKernel kernel, const LaunchShape& shape, const void* arguments) const;

  /// Queues the walk over all rows.
  void walk();

 private:
  Matrix translate(const core::Matrix& matrix);
  void launch(Kernel kernel, const Plan& plan, Steps steps, std::int64_t tasks);

  const core::Problem& problem_;
  Stream stream_;
  DeviceScope scope_;
  const Limits& limits_;
  DType element_;
  OpKernels kernels_;
  Plan plan_{};
  WalkArguments arguments_{};
  /// More than a call has axes and other uses for. Most use none.
  std::array<Buffer, 24> scratch_;
  std::size_t buffers_ = 0;
};

}  // namespace softlane::cuda
