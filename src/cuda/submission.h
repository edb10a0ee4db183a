// One call's way onto a stream: its arrays in the kernels' form, its scratch, and its launches.
#pragma once

#include <array>

#include "core/layout.h"
#include "cuda/devices.h"
#include "cuda/memory.h"
#include "cuda/plan.h"

namespace softlane::cuda {

class Submission {
 public:
  /// Throws if an earlier call has left an error.
  explicit Submission(Stream stream);

  const Limits& limits() const { return limits_; }

  /// Memory that lasts for this call. Ask for all of it before any result is written.
  template <class T = std::byte>
  T* scratch(std::size_t count) {
    Buffer& buffer = scratch_.at(buffers_++) = Buffer(count * sizeof(T), stream_);
    return reinterpret_cast<T*>(buffer.data());
  }

  Axis translate(const core::Axis& axis);
  Line translate(const core::Line& line);

  /// For a matrix whose classes are one dim.
  StridedRows translate_rows(const core::Matrix& matrix);

  /// One of a problem's arrays, for a kernel whose elements are of type `element`.
  Matrix translate(const core::Matrix& matrix, const core::Problem& problem, DType element);

  /// A problem's inputs and output.
  void translate(const core::Problem& problem, RowArguments& arguments);

  /// For a kernel that strides over `items`, of which a block takes `per_block` at a time.
  std::int64_t blocks_for(std::int64_t items, int per_block) const;

  /// Gives each task a team. `arguments` is the base of what the kernel takes.
  void launch_tasks(Kernel kernel, const Plan& plan, std::int64_t tasks,
                    RowArguments& arguments) const;

  void launch(Kernel kernel, const LaunchShape& shape, const void* arguments) const {
    runtime().launch(kernel, shape, arguments, stream_);
  }

 private:
  Stream stream_;
  DeviceScope scope_;
  const Limits& limits_;
  /// More than a call has axes and other uses for. Most use none.
  std::array<Buffer, 32> scratch_;
  std::size_t buffers_ = 0;
};

}  // namespace softlane::cuda
