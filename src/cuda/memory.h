// Device memory, and copies to and from it.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "cuda/runtime.h"
#include "softlane/view.h"

namespace softlane::cuda {

/// Memory from its stream's resource, or else the device's pool. It is allocated and freed in the
/// order of its stream, so it may be destroyed as soon as the work that uses it has been queued
/// there.
class Buffer {
 public:
  Buffer() = default;
  /// Throws MemoryError, or DeviceError if there is no such device.
  Buffer(std::size_t bytes, Stream stream);
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer();

  std::byte* data() const { return data_; }
  Stream stream() const { return stream_; }

 private:
  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(stream_, other.stream_);
  }

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  Stream stream_;
};

// A destructor may run at any moment, such as while another library captures a graph, and a wait
// for the device would spoil that capture. So memory that unknown streams may still use is let go
// later.

/// Keeps `owner` until the next release_pending(). It makes no call to CUDA.
void release_later(int device, std::shared_ptr<void> owner);

/// If there are such owners, waits for the device and drops them, unless a graph is being captured.
void release_pending(int device);

/// CUDA cannot be asked whether any stream is being captured. This is asked instead, for the
/// streams of other libraries, before a wait that the caller has not asked for.
void set_capture_probe(bool (*is_capturing)(int device));

// Each copy is ordered with the streams that it names. The host's memory is free for other uses as
// soon as it returns.

/// Waits for the stream: CUDA may read even pageable memory after the call has returned.
void copy_to_device(void* to, Stream stream, const void* from, std::size_t bytes);

/// Waits for the stream, and so also reports a bad label.
void copy_to_host(void* to, const void* from, Stream stream, std::size_t bytes);

/// Within a device, or from one to another.
void copy(void* to, Stream to_stream, const void* from, Stream from_stream, std::size_t bytes);

}  // namespace softlane::cuda
