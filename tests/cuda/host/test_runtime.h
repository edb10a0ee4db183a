// What tests can see and set of the stand-in for CUDA's runtime library.
//
// It has two small cards. cuda:0 is like an H100, with clusters. cuda:1 is like an RTX 3090, with
// none, and has a tiny limit on grids. Work waits in its stream until the host asks for it, so
// whatever is not put in order by an event or a wait comes out wrong. A stream can be
// captured into a graph, and a call that CUDA forbids meanwhile spoils the capture.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "executor.h"

namespace softlane::cuda::host {

inline constexpr std::size_t kDeviceBytes = 256 << 20;

struct Journal {
  /// The calls that have made the host wait.
  int waits = 0;
  std::map<Kernel, int> launches;
};

/// What has happened since the last call.
Journal take_journal();

/// Queues work on the default stream of the current device. It may throw Fault.
void enqueue(cudaStream_t stream, std::function<void(int device)> work);

/// From now on, the kernels whose type has this in its name do nothing.
void break_kernels(std::string name);

/// By default, launches take the two orders in turn.
void set_order(std::optional<Order> order);

}  // namespace softlane::cuda::host
