#include "cuda/memory.h"

#include <atomic>
#include <vector>

#include "cuda/devices.h"
#include "softlane/cuda.h"

namespace softlane::cuda {
namespace {

std::atomic<std::size_t>& bytes_in_use(int device) {
  // Never destroyed: a Buffer may outlive the static objects.
  static auto& counts = *new std::vector<std::atomic<std::size_t>>(device_count());
  return counts[device];
}

}  // namespace

Buffer::Buffer(std::size_t bytes, Stream stream) : bytes_(bytes), stream_(stream) {
  check_device("allocate", "device is", stream.device);
  if (bytes == 0) return;
  data_ = static_cast<std::byte*>(runtime().allocate(bytes, stream));
  bytes_in_use(stream.device) += bytes;
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  runtime().free(data_, stream_);
  bytes_in_use(stream_.device) -= bytes_;
}

void copy_to_device(void* to, Stream stream, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  runtime().copy(to, from, bytes, stream);
  // CUDA takes ordinary host memory at once, but reads pinned memory when the stream gets there.
  if (runtime().can_reach(stream.device, from)) runtime().synchronize(stream);
}

void copy_to_host(void* to, const void* from, Stream stream, std::size_t bytes) {
  if (bytes > 0) runtime().copy(to, from, bytes, stream);
  runtime().synchronize(stream);
  throw_if_label_was_bad(stream);
}

void copy(void* to, Stream to_stream, const void* from, Stream from_stream, std::size_t bytes) {
  if (bytes == 0) return;
  runtime().order(to_stream, from_stream);
  if (to_stream.device == from_stream.device) {
    runtime().copy(to, from, bytes, from_stream);
  } else {
    runtime().copy_to_peer(to, to_stream.device, from, bytes, from_stream);
  }
  runtime().order(from_stream, to_stream);
}

std::size_t memory_allocated(int device) {
  check_device("memory_allocated", "device is", device);
  return bytes_in_use(device);
}

std::size_t memory_reserved(int device) {
  check_device("memory_reserved", "device is", device);
  return runtime().is_in_use(device) ? runtime().pool_size(device) : 0;
}

void empty_cache() {
  for (int device = 0; device < device_count(); ++device) {
    if (runtime().is_in_use(device)) runtime().trim_pool(device);
  }
}

}  // namespace softlane::cuda
