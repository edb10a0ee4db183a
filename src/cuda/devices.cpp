#include "cuda/devices.h"

#include <atomic>
#include <mutex>

#include "core/message.h"
#include "cuda/memory.h"
#include "softlane/cuda.h"

namespace softlane::cuda {

using core::fail;

int device_count() { return availability().devices; }

bool is_available() { return device_count() > 0; }

std::string_view status() { return availability().status; }

void check_device(std::string_view op, std::string_view subject, int device) {
  const int count = device_count();
  if (device >= 0 && device < count) return;
  const Device asked{DeviceType::kCuda, device};
  if (count == 0) {
    fail<DeviceError>(op, subject, " ", asked, ", but CUDA is not available (", status(),
                      "); use .to('cpu')");
  }
  fail<DeviceError>(op, subject, " ", asked, ", but there is no such device (valid: cuda:0",
                    count > 1 ? "..cuda:" + std::to_string(count - 1) : "", "); use .to('cuda:0')");
}

int current_device() {
  check_device("current_device", "the default is", 0);
  return runtime().current_device();
}

DeviceScope::DeviceScope(int device)
    : previous_(runtime().current_device()), has_changed_(device != previous_) {
  if (has_changed_) runtime().set_device(device);
}

DeviceScope::~DeviceScope() {
  try {
    if (has_changed_) runtime().set_device(previous_);
  } catch (const Error&) {
    // The device is lost, and the next call that needs it will say so.
  }
}

void throw_if_label_was_bad(Stream stream) {
  LabelFault& fault = runtime().label_fault(stream.device);
  const std::atomic_ref state(fault.state);
  if (state.load() != LabelFault::kWritten || runtime().is_capturing(stream)) return;
  // Other rows of the same call would report again as soon as the place is free.
  runtime().synchronize(stream.device);
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (state.load() != LabelFault::kWritten) return;
  const LabelFault seen = fault;
  state.store(LabelFault::kNone);
  const std::string when =
      ", in an earlier call on " + core::text(Device{DeviceType::kCuda, stream.device});
  if (seen.of_row.fault != core::RowFault::kNone) {
    core::fail_selection(seen.selection, seen.of_row, " in row " + core::text(seen.position), when);
  }
  core::fail_label("cross_entropy" + when,
                   "target.flatten()[" + std::to_string(seen.position) + "]",
                   seen.is_unsigned ? std::to_string(static_cast<std::uint64_t>(seen.label))
                                    : std::to_string(seen.label),
                   "logits", seen.classes,
                   seen.ignored.exists ? std::optional(seen.ignored.label) : std::nullopt);
}

void synchronize(int device) {
  check_device("synchronize", "device is", device);
  release_pending(device);
  runtime().synchronize(device);
  throw_if_label_was_bad({device});
}

void check_errors() {
  for (int device = 0; device < device_count(); ++device) {
    if (runtime().is_in_use(device)) synchronize(device);
  }
}

}  // namespace softlane::cuda
