// The stand-in's streams, and the capture of their work into graphs.
//
// It follows the rules in CUDA's programming guide, but a capture cannot spread to a second stream.
// The caller holds the machine's lock.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

namespace softlane::cuda::host {

using Work = std::function<void()>;

struct Graph {
  std::vector<Work> nodes;
  /// What its nodes allocate and do not free. While that is so, it can be launched only once.
  std::set<void*> unfreed;
  bool has_run = false;
  /// If it allocates at all, it can be instantiated only once.
  bool allocates = false;
  bool is_instantiated = false;
};

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_spoiled = false;
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
};

struct Queue {
  int device;
  /// Whether it was created without cudaStreamNonBlocking. That counts only during a capture.
  bool is_blocking = false;
  bool is_default = false;
  std::deque<Work> work = {};
  std::int64_t done = 0;
  std::unique_ptr<Capture> capture = nullptr;

  std::int64_t end() const { return done + std::ssize(work); }
  void run_until(std::int64_t point);
};

/// Each device has a default queue. A destroyed one stays, as its work and its events outlive it.
Queue& default_queue(int device);
Queue& create_queue(int device, bool is_blocking);

/// Whether the queue is a default one that may not be used, as a blocking one is being captured.
bool is_blocked_by_capture(const Queue& queue);

// Where these return an error, they have also spoiled the captures that stand in the way.

/// Adds the work to the queue, or to its graph.
cudaError_t submit(Queue& queue, Work work);

cudaError_t drain(Queue& queue);
cudaError_t drain_device(int device);

/// For the calls that CUDA counts as unsafe during a capture, unless the thread's mode is relaxed.
cudaError_t check_unsafe_call();

/// Sets the calling thread's mode, and returns what it was.
cudaStreamCaptureMode exchange_capture_mode(cudaStreamCaptureMode mode);

/// For any other use of a queue that a capture cannot take.
cudaError_t spoil(Queue& queue);

}  // namespace softlane::cuda::host
