#include "ops/self_check.h"

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "core/message.h"
#include "cuda/devices.h"
#include "ops/trials.h"
#include "softlane/cuda.h"

namespace softlane {
namespace {

constexpr std::array<std::string_view, 5> kNames = {"softmax", "loss", "head", "sampling",
                                                    "distillation"};

struct Verdicts {
  std::mutex mutex;
  std::atomic<bool> are_known = false;
  std::vector<cuda::FamilyCheck> checks;
};

/// Set while this thread runs the trials, whose own calls pass the gate under these limits.
thread_local const cuda::Limits* trial_limits = nullptr;

/// A kernel that has gone wrong may have left one, which the next family or call would throw.
void forget_reports(cuda::Stream stream) {
  try {
    cuda::runtime().synchronize(stream);
    cuda::throw_if_label_was_bad(stream);
  } catch (const Error&) {
    // The family's verdict has the first error.
  }
}

/// On a stream of its own, so that it is no part of a capture and waits for no other work.
std::vector<cuda::FamilyCheck> check_families(int device) {
  cuda::Limits limits{};
  const auto finish = [](cuda::Stream* stream) {
    trial_limits = nullptr;
    cuda::runtime().destroy_stream(*stream);
  };
  cuda::Stream stream = cuda::runtime().create_stream(device);
  const std::unique_ptr<cuda::Stream, decltype(finish)> owner(&stream, finish);
  trial_limits = &limits;
  std::vector<cuda::FamilyCheck> checks;
  for (const std::string_view name : kNames) {
    const auto family = static_cast<ops::Family>(checks.size());
    try {
      checks.push_back({name, ops::run_trials(family, stream, limits)});
    } catch (const MemoryError&) {
      // That says nothing of the kernels, so the next call tries again.
      throw;
    } catch (const Error& error) {
      checks.push_back({name, error.what()});
      forget_reports(stream);
    }
  }
  return checks;
}

}  // namespace

const std::vector<cuda::FamilyCheck>& cuda::self_check(int device) {
  check_device("self_check", "device is", device);
  // Never destroyed: a call may come after the static objects have gone.
  static auto& all = *new std::vector<Verdicts>(device_count());
  Verdicts& verdicts = all[device];
  if (verdicts.are_known) return verdicts.checks;
  const std::lock_guard lock(verdicts.mutex);
  if (!verdicts.are_known) {
    runtime().beside_captures([&] { verdicts.checks = check_families(device); });
    verdicts.are_known = true;
  }
  return verdicts.checks;
}

cuda::Stream ops::gpu_stream(Device device, const Context& context, Family family) {
  if (trial_limits == nullptr) {
    const std::vector<cuda::FamilyCheck>& checks = cuda::self_check(device.index);
    const auto index = static_cast<std::size_t>(family);
    if (family != Family::kNone && !checks[index].failure.empty()) {
      core::fail<DeviceError>(kNames.at(index), "these kernels have failed their self-check on ",
                              device, " (", checks[index].failure, "); use .to('cpu')");
    }
  }
  return {device.index, context.stream, context.gpu_memory, trial_limits};
}

}  // namespace softlane
