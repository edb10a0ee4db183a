#include "streams.h"

#include <algorithm>
#include <list>
#include <utility>

namespace softlane::cuda::host {
namespace {

/// Newest first. Never destroyed: memory may be freed after the static objects have gone.
std::list<Queue>& queues = *new std::list<Queue>();
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

/// Spoils the captures of the queues for which `is_affected` holds.
template <class F>
cudaError_t spoil_where(F is_affected) {
  cudaError_t result = cudaSuccess;
  for (Queue& queue : queues) {
    if (queue.capture && is_affected(queue)) result = spoil(queue);
  }
  return result;
}

bool waits_for(const Queue& other, const Queue& queue) {
  return queue.is_default && other.is_blocking && other.device == queue.device;
}

cudaError_t check_use(const Queue& queue) {
  return spoil_where([&](const Queue& other) { return waits_for(other, queue); });
}

}  // namespace

void Queue::run_until(std::int64_t point) {
  while (done < point) {
    work.front()();
    work.pop_front();
    ++done;
  }
}

Queue& default_queue(int device) {
  // They lie at the back.
  const auto found = std::find_if(queues.rbegin(), queues.rend(), [&](const Queue& queue) {
    return queue.is_default && queue.device == device;
  });
  return found != queues.rend() ? *found : queues.emplace_back(Queue{device, false, true});
}

Queue& create_queue(int device, bool is_blocking) {
  return queues.emplace_front(Queue{device, is_blocking});
}

bool is_blocked_by_capture(const Queue& queue) {
  return std::any_of(queues.begin(), queues.end(),
                     [&](const Queue& other) { return other.capture && waits_for(other, queue); });
}

cudaError_t submit(Queue& queue, Work work) {
  if (const cudaError_t error = check_use(queue); error != cudaSuccess) return error;
  if (!queue.capture) {
    queue.work.push_back(std::move(work));
  } else if (queue.capture->is_spoiled) {
    return cudaErrorStreamCaptureInvalidated;
  } else {
    queue.capture->graph->nodes.push_back(std::move(work));
  }
  return cudaSuccess;
}

cudaError_t drain(Queue& queue) {
  if (queue.capture) return spoil(queue);
  if (const cudaError_t error = check_use(queue); error != cudaSuccess) return error;
  if (const cudaError_t error = check_unsafe_call(); error != cudaSuccess) return error;
  queue.run_until(queue.end());
  return cudaSuccess;
}

cudaError_t drain_device(int device) {
  const auto is_there = [&](const Queue& queue) { return queue.device == device; };
  if (const cudaError_t error = spoil_where(is_there); error != cudaSuccess) return error;
  for (Queue& queue : queues) {
    if (is_there(queue)) queue.run_until(queue.end());
  }
  return cudaSuccess;
}

cudaError_t check_unsafe_call() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return spoil_where([](const Queue& queue) {
    const Capture& capture = *queue.capture;
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != cudaStreamCaptureModeRelaxed
               : capture.mode == cudaStreamCaptureModeGlobal && capture.mode == thread_mode;
  });
}

cudaStreamCaptureMode exchange_capture_mode(cudaStreamCaptureMode mode) {
  return std::exchange(thread_mode, mode);
}

cudaError_t spoil(Queue& queue) {
  queue.capture->is_spoiled = true;
  return cudaErrorStreamCaptureUnsupported;
}

}  // namespace softlane::cuda::host
