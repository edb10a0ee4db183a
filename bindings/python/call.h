// One call of an array function, and the stream that it runs on if its arrays are on a GPU.
//
// PyTorch and CuPy have a current stream, which orders all that they do with an array's memory. A
// call joins it and does not wait. Other libraries give no way to hold back their next use of an
// array, so a call on theirs waits for its work to end.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "cuda/runtime.h"
#include "softlane/context.h"
#include "softlane/view.h"

namespace softlane::python {

namespace nb = nanobind;

/// The module softlane._interop.
nb::module_ interop();

/// An op on fewer elements takes about as long as handing the GIL over.
inline constexpr std::int64_t kReleaseGilFrom = 4096;

class Call {
 public:
  explicit Call(std::string_view op) : op_(op) {}

  std::string_view op() const { return op_; }

  /// The DLPack capsule of an array on a GPU, ready for this call. The first chooses the stream.
  nb::object export_capsule(std::string_view name, nb::handle array, int device);

  /// An object that owns `bytes` bytes on a GPU, and their address. PyTorch and CuPy allocate their
  /// own results instead.
  std::pair<nb::object, void*> allocate(std::size_t bytes, int device) const;

  /// Calls `work(context)`, without the GIL unless it is short.
  template <class F>
  void run(const View& lead, F&& work) const {
    std::optional<nb::gil_scoped_release> release;
    if (lead.numel() >= kReleaseGilFrom || stream_) release.emplace();
    work(Context{.stream = stream_ ? stream_->handle : nullptr, .gpu_memory = scratch_.get()});
    if (must_wait_) wait();
  }

 private:
  void wait() const;

  std::string_view op_;
  std::optional<cuda::Stream> stream_;
  /// Keeps the stream alive.
  nb::object stream_owner_;
  bool must_wait_ = false;
  /// PyTorch's memory, while it captures a graph.
  std::unique_ptr<std::pmr::memory_resource> scratch_;
};

}  // namespace softlane::python
