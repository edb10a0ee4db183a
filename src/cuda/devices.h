// Choosing a device, and hearing of its errors.
#pragma once

#include <string_view>

#include "cuda/runtime.h"

namespace softlane::cuda {

/// Throws DeviceError unless the device can be used. `subject` completes "<op>: ... cuda:1".
void check_device(std::string_view op, std::string_view subject, int device);

/// For a device that has passed check_device().
inline Runtime& runtime() { return *availability().runtime; }

/// Makes a device the calling thread's current one, for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_;
  bool has_changed_;
};

/// Throws IndexError if the stream's device has reported a bad label, or ValueError for a row that
/// it could not sample. It waits for nothing unless there is a report, and leaves one for later
/// while the stream is being captured.
void throw_if_label_was_bad(Stream stream);

}  // namespace softlane::cuda
