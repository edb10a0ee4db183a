// The one seam to the CUDA runtime. driver.cpp implements it, and absent.cpp stands in without
// CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory_resource>
#include <string>

#include "cuda/arguments.h"
#include "cuda/kernel.h"

namespace softlane::cuda {

/// What launches are planned by.
struct Limits {
  int multiprocessors;
  int block_shared_bytes;
  /// 1 on a card without clusters.
  int cluster_blocks;
  std::int64_t grid_blocks;
};

/// A stream, which need not be softlane's. A null handle is the device's default stream.
struct Stream {
  int device = 0;
  void* handle = nullptr;
  /// See Context::gpu_memory.
  std::pmr::memory_resource* memory = nullptr;
  /// Null, or lower ones than the device's, under which small inputs reach every tier.
  const Limits* limits = nullptr;

  friend bool operator==(const Stream& a, const Stream& b) {
    return a.device == b.device && a.handle == b.handle;
  }
};

struct LaunchShape {
  std::int64_t blocks;
  int threads;
  int cluster = 1;
  int shared_bytes = 0;
};

/// Each call but those named for it leaves the current device as it was. Failures are thrown as
/// DeviceError or MemoryError, and leave no error behind in CUDA.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual int current_device() = 0;
  virtual void set_device(int device) = 0;
  /// Whether anything below has been called for the device, which makes a context there.
  virtual bool is_in_use(int device) = 0;
  virtual const Limits& limits(int device) = 0;
  virtual LabelFault& label_fault(int device) = 0;
  virtual void synchronize(int device) = 0;

  /// The stream does not wait for the default stream.
  virtual Stream create_stream(int device) = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual bool is_capturing(Stream stream) = 0;

  /// Runs `work`, in which this thread may allocate and wait although other streams are captured.
  virtual void beside_captures(const std::function<void()>& work) = 0;

  /// What `later` is given from now on waits for what `earlier` has been given so far.
  virtual void order(Stream earlier, Stream later) = 0;

  /// From a pool that keeps what is freed. Both take effect in the stream's order.
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  /// Does nothing and returns false if it would spoil a capture: the default stream may not be used
  /// while one that waits for it is being captured.
  virtual bool free(void* data, Stream stream) noexcept = 0;
  virtual std::size_t pool_size(int device) = 0;
  virtual void trim_pool(int device) = 0;
  /// Whether kernels on the device can use the address.
  virtual bool can_reach(int device, const void* address) = 0;

  /// Within the stream's device, or between it and the host.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  virtual void copy_to_peer(void* to, int to_device, const void* from, std::size_t bytes,
                            Stream stream) = 0;

  virtual OpKernels kernels(core::OpKind op, DType element, Accuracy accuracy) = 0;
  virtual HeldRowKernels held_row_kernels(DType element) = 0;
  virtual Kernel small_kernel(SmallKernel which) = 0;
  virtual void launch(Kernel kernel, const LaunchShape& shape, const void* arguments,
                      Stream stream) = 0;
};

struct Availability {
  /// Null unless there is a device to use.
  Runtime* runtime;
  int devices;
  std::string status;
};

/// Asks the driver once, which makes no context.
const Availability& availability();

}  // namespace softlane::cuda
