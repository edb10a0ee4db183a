// NVIDIA GPUs. An op runs on the device that its views name, in the order of Context::stream, and
// returns without waiting for it.
//
// Every build has these functions. Those that take a device throw DeviceError if there is no such
// device, and none of them changes the calling thread's current device.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace softlane::cuda {

/// 0 without a usable GPU, driver or CUDA build.
int device_count();

bool is_available();

/// Whether CUDA was built and, if it cannot be used, why. For people to read.
std::string_view status();

/// The calling thread's current device, as CUDA has it. Throws DeviceError if there is none.
int current_device();

/// How one family of kernels has done on a device.
struct FamilyCheck {
  /// "softmax", "loss", "head", "sampling" or "distillation"
  std::string_view family;
  /// Empty if it has passed.
  std::string failure;
};

/// At a device's first use, each family runs on small inputs and is compared with the CPU. This
/// returns the outcome, and counts as a use. The ops of a family that has failed throw DeviceError.
const std::vector<FamilyCheck>& self_check(int device);

/// Waits for all of a device's work, and then does what check_errors() does.
void synchronize(int device);

/// Waits for the devices that softlane has used, and throws IndexError if a cross-entropy there has
/// met a label out of range, or ValueError for a row that could not be sampled. Each report is
/// thrown once, by this or by an op that comes first.
void check_errors();

/// The bytes that softlane's arrays now take on a device.
std::size_t memory_allocated(int device);

/// Those, and the freed memory that is kept for later calls.
std::size_t memory_reserved(int device);

/// Waits for the devices that softlane has used, and gives the memory that is kept back to them.
void empty_cache();

}  // namespace softlane::cuda
