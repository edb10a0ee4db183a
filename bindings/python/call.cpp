#include "call.h"

#include <nanobind/stl/string_view.h>

#include <memory>
#include <string>

#include "cuda/devices.h"
#include "cuda/memory.h"
#include "softlane/error.h"

namespace softlane::python {
namespace {

struct GpuResult {
  cuda::Buffer buffer;
  /// Whether its new owner may have queued work on streams that softlane does not know.
  bool is_used_elsewhere;
};

void release_result(void* pointer) noexcept {
  std::unique_ptr<GpuResult> result(static_cast<GpuResult*>(pointer));
  const int device = result->buffer.stream().device;
  if (result->is_used_elsewhere) cuda::release_later(device, std::move(result));
}

/// Holds arrays of the library of `like` until the call ends. They are aligned to 512 bytes.
class LibraryScratch final : public std::pmr::memory_resource {
 public:
  LibraryScratch(std::string_view op, nb::handle like) : op_(op), like_(nb::borrow(like)) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    const nb::gil_scoped_acquire acquired;
    const nb::object array = interop().attr("allocate_like")(op_, like_, nb::make_tuple(bytes),
                                                             nb::make_tuple(1), "uint8");
    arrays_.append(array);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(array.attr("data_ptr")()));
  }

  void do_deallocate(void* /*data*/, std::size_t /*bytes*/, std::size_t /*alignment*/) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::string_view op_;
  nb::object like_;
  nb::list arrays_;
};

}  // namespace

nb::module_ interop() { return nb::module_::import_("softlane._interop"); }

nb::object Call::export_capsule(std::string_view name, nb::handle array, int device) {
  cuda::check_device(op_, std::string(name) + " is on", device);
  // Libraries take a stream to be one of the current device's.
  const cuda::DeviceScope scope(device);
  const nb::object current = interop().attr("current_stream")(array, device);
  const auto handle = current.is_none() ? 0 : nb::cast<std::uintptr_t>(current[0]);
  const cuda::Stream own{device,
                         reinterpret_cast<void*>(handle)};  // NOLINT(performance-no-int-to-ptr)
  if (!stream_) {
    stream_ = own;
    stream_owner_ = current;
    if (cuda::runtime().is_capturing(own) &&
        nb::cast<bool>(interop().attr("has_graph_memory")(array))) {
      scratch_ = std::make_unique<LibraryScratch>(op_, array);
    }
  }
  must_wait_ = must_wait_ || current.is_none() || own != *stream_;
  // An array on another device is an error that the op reports.
  const void* const consumer = device == stream_->device ? stream_->handle : own.handle;
  return interop().attr("export_capsule")(op_, name, array,
                                          reinterpret_cast<std::uintptr_t>(consumer));
}

std::pair<nb::object, void*> Call::allocate(std::size_t bytes, int device) const {
  cuda::release_pending(device);
  // On the default stream, which unlike the call's own is sure to outlive the result.
  auto result = std::make_unique<GpuResult>(GpuResult{{bytes, {device}}, must_wait_});
  cuda::runtime().order({device}, stream_.value());
  void* const data = result->buffer.data();
  return {nb::capsule(result.release(), release_result), data};
}

void Call::wait() const {
  cuda::runtime().synchronize(stream_.value());
  cuda::throw_if_label_was_bad(stream_.value());
}

}  // namespace softlane::python
