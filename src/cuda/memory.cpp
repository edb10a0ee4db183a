#include "cuda/memory.h"

#include <atomic>
#include <mutex>
#include <vector>

#include "core/message.h"
#include "cuda/devices.h"
#include "softlane/cuda.h"
#include "softlane/error.h"

namespace softlane::cuda {
namespace {

struct DeviceMemory {
  std::atomic<std::size_t> bytes_in_use = 0;
  std::mutex mutex;
  /// See release_later().
  std::vector<std::shared_ptr<void>> pending;
};

constexpr std::size_t kAlignment = 256;

std::atomic<bool (*)(int)> capture_probe = nullptr;

DeviceMemory& memory_of(int device) {
  // Never destroyed: a Buffer may outlive the static objects.
  static auto& all = *new std::vector<DeviceMemory>(device_count());
  return all[device];
}

}  // namespace

Buffer::Buffer(std::size_t bytes, Stream stream) : bytes_(bytes), stream_(stream) {
  check_device("allocate", "device is", stream.device);
  if (bytes == 0) return;
  if (stream.memory != nullptr) {
    try {
      data_ = static_cast<std::byte*>(stream.memory->allocate(bytes, kAlignment));
    } catch (const std::bad_alloc&) {
      core::fail<MemoryError>("CUDA", "could not allocate ", bytes, " bytes of scratch memory");
    }
    return;
  }
  data_ = static_cast<std::byte*>(runtime().allocate(bytes, stream));
  memory_of(stream.device).bytes_in_use += bytes;
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  if (stream_.memory != nullptr) {
    stream_.memory->deallocate(data_, bytes_, kAlignment);
  } else if (runtime().free(data_, stream_)) {
    memory_of(stream_.device).bytes_in_use -= bytes_;
  } else {
    const int device = stream_.device;
    release_later(device, std::make_shared<Buffer>(std::move(*this)));
  }
}

void release_later(int device, std::shared_ptr<void> owner) {
  DeviceMemory& memory = memory_of(device);
  const std::lock_guard lock(memory.mutex);
  memory.pending.push_back(std::move(owner));
}

void release_pending(int device) {
  check_device("allocate", "device is", device);
  DeviceMemory& memory = memory_of(device);
  {
    const std::lock_guard lock(memory.mutex);
    if (memory.pending.empty()) return;
  }
  const auto probe = capture_probe.load();
  if (runtime().is_capturing({device}) || (probe != nullptr && probe(device))) return;
  // They are dropped outside the lock, as one may own more memory that has to wait.
  std::vector<std::shared_ptr<void>> owners;
  {
    const std::lock_guard lock(memory.mutex);
    owners.swap(memory.pending);
  }
  try {
    runtime().synchronize(device);
  } catch (const Error&) {
    for (std::shared_ptr<void>& owner : owners) release_later(device, std::move(owner));
    throw;
  }
}

void set_capture_probe(bool (*is_capturing)(int device)) { capture_probe = is_capturing; }

void copy_to_device(void* to, Stream stream, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  runtime().copy(to, from, bytes, stream);
  runtime().synchronize(stream);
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
  return memory_of(device).bytes_in_use;
}

std::size_t memory_reserved(int device) {
  check_device("memory_reserved", "device is", device);
  return runtime().is_in_use(device) ? runtime().pool_size(device) : 0;
}

void empty_cache() {
  for (int device = 0; device < device_count(); ++device) {
    release_pending(device);
    if (runtime().is_in_use(device)) runtime().trim_pool(device);
  }
}

}  // namespace softlane::cuda
