// The Runtime on CUDA's runtime library. No other file calls that library.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/dispatch.h"
#include "core/message.h"
#include "cuda/devices.h"
#include "cuda/tuning.h"

namespace softlane::cuda {
namespace {

using core::fail;

constexpr int kOldestMajor = 8;

/// Whether a call worked. If not, forgets its error, which a later call would otherwise return.
bool worked(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
  return result == cudaSuccess;
}

void check(cudaError_t result, std::string_view doing) {
  if (worked(result)) return;
  if (result == cudaErrorMemoryAllocation) fail<MemoryError>("CUDA", "out of memory while ", doing);
  fail<DeviceError>("CUDA", cudaGetErrorString(result), " (", cudaGetErrorName(result), ") while ",
                    doing);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about a device");
  return value;
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

/// Allows the calls that a stream capture would refuse, for what is not part of the graph.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class Driver final : public Runtime {
 public:
  explicit Driver(int devices) : devices_(devices) {}

  int current_device() override {
    int device = 0;
    check(cudaGetDevice(&device), "asking for the current device");
    return device;
  }

  void set_device(int device) override { check(cudaSetDevice(device), "choosing a device"); }
  bool is_in_use(int device) override { return devices_[device].is_ready; }
  const Limits& limits(int device) override { return state(device).limits; }
  LabelFault& label_fault(int device) override { return *state(device).fault; }

  void synchronize(int device) override {
    const DeviceScope scope(device);
    check(cudaDeviceSynchronize(), "waiting for a device");
  }

  Stream create_stream(int device) override {
    const DeviceScope scope(device);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return {device, stream};
  }

  void destroy_stream(Stream stream) noexcept override {
    worked(cudaStreamDestroy(native(stream)));
  }

  void synchronize(Stream stream) override {
    const DeviceScope scope(stream.device);
    check(cudaStreamSynchronize(native(stream)), "waiting for a stream");
  }

  bool is_capturing(Stream stream) override {
    const DeviceScope scope(stream.device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return !worked(cudaStreamIsCapturing(native(stream), &status)) ||
           status != cudaStreamCaptureStatusNone;
  }

  void beside_captures(const std::function<void()>& work) override {
    const BesideCapture beside;
    work();
  }

  void order(Stream earlier, Stream later) override {
    if (earlier == later) return;
    const DeviceScope first(earlier.device);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
    check(cudaEventRecord(event, native(earlier)), "recording an event");
    const DeviceScope second(later.device);
    check(cudaStreamWaitEvent(native(later), event, 0), "making a stream wait");
  }

  void* allocate(std::size_t bytes, Stream stream) override {
    const DeviceScope scope(stream.device);
    cudaMemPool_t pool = state(stream.device).pool;
    void* data = nullptr;
    // Another stream may be in the middle of a capture.
    const BesideCapture beside;
    cudaError_t result = cudaMallocFromPoolAsync(&data, bytes, pool, native(stream));
    if (!worked(result) && result == cudaErrorMemoryAllocation && !is_capturing(stream)) {
      // Other streams may be about to free some.
      trim_pool(stream.device);
      result = cudaMallocFromPoolAsync(&data, bytes, pool, native(stream));
    }
    if (!worked(result) && result == cudaErrorMemoryAllocation) {
      std::size_t free = 0;
      std::size_t total = 0;
      worked(cudaMemGetInfo(&free, &total));
      fail<MemoryError>("CUDA", "could not allocate ", bytes, " bytes on ",
                        Device{DeviceType::kCuda, stream.device}, ", where ", free, " of ", total,
                        " are free");
    }
    check(result, "allocating memory");
    return data;
  }

  bool free(void* data, Stream stream) noexcept override {
    try {
      const DeviceScope scope(stream.device);
      if (stream.handle == nullptr && is_capturing(stream)) return false;
      const BesideCapture beside;
      worked(cudaFreeAsync(data, native(stream)));
    } catch (const Error&) {
      // The process is ending, and CUDA has gone first.
    }
    return true;
  }

  std::size_t pool_size(int device) override {
    std::uint64_t bytes = 0;
    check(cudaMemPoolGetAttribute(state(device).pool, cudaMemPoolAttrReservedMemCurrent, &bytes),
          "asking about the memory pool");
    return bytes;
  }

  void trim_pool(int device) override {
    synchronize(device);
    check(cudaMemPoolTrimTo(state(device).pool, 0), "emptying the memory pool");
  }

  bool can_reach(int device, const void* address) override {
    const DeviceScope scope(device);
    cudaPointerAttributes found{};
    return worked(cudaPointerGetAttributes(&found, address)) &&
           found.type != cudaMemoryTypeUnregistered &&
           (found.type != cudaMemoryTypeDevice || found.device == device);
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const DeviceScope scope(stream.device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copying");
  }

  void copy_to_peer(void* to, int to_device, const void* from, std::size_t bytes,
                    Stream stream) override {
    const DeviceScope scope(stream.device);
    check(cudaMemcpyPeerAsync(to, to_device, from, stream.device, bytes, native(stream)),
          "copying between devices");
  }

  OpKernels kernels(core::OpKind op, DType element, Accuracy accuracy) override {
    return core::with_floating(
        element, [&]<class T>(std::type_identity<T>) { return kernels_for<T>(op, accuracy); });
  }

  HeldRowKernels held_row_kernels(DType element) override {
    return core::with_floating(
        element, []<class T>(std::type_identity<T>) { return cuda::held_row_kernels<T>(); });
  }

  Kernel small_kernel(SmallKernel which) override { return find_small_kernel(which); }

  void launch(Kernel kernel, const LaunchShape& shape, const void* arguments,
              Stream stream) override {
    constexpr int kSharedBytesUnasked = 48 << 10;
    const DeviceScope scope(stream.device);
    if (shape.shared_bytes > kSharedBytesUnasked || shape.cluster > 1) {
      State& device = state(stream.device);
      const std::lock_guard lock(device.mutex);
      if (!device.enlarged.contains(kernel)) enlarge(kernel, device.limits);
      device.enlarged.insert(kernel);
    }
    cudaLaunchAttribute cluster{};
    const cudaLaunchConfig_t config = configure(shape, stream, cluster);
    void* parameters[] = {const_cast<void*>(arguments)};
    check(cudaLaunchKernelExC(&config, kernel, parameters), "launching a kernel");
  }

 private:
  struct State {
    std::mutex mutex;
    std::atomic<bool> is_ready = false;
    Limits limits{};
    cudaMemPool_t pool = nullptr;
    LabelFault* fault = nullptr;
    std::set<Kernel> enlarged;
  };

  static cudaLaunchConfig_t configure(const LaunchShape& shape, Stream stream,
                                      cudaLaunchAttribute& cluster) {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(shape.blocks);
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = native(stream);
    config.attrs = &cluster;
    config.numAttrs = shape.cluster > 1 ? 1 : 0;
    return config;
  }

  /// Lets a kernel have the most shared memory and the largest clusters of the current device.
  static void enlarge(Kernel kernel, const Limits& limits) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits.block_shared_bytes),
          "asking for shared memory");
    if (limits.cluster_blocks == 1) return;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "asking for large clusters");
  }

  static Limits find_limits(int device) {
    Limits limits{attribute(cudaDevAttrMultiProcessorCount, device),
                  std::min(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                           tuning::kMostBlockBytes),
                  1, attribute(cudaDevAttrMaxGridDimX, device)};
    const Kernel kernel =
        kernels_for<float>(core::OpKind::kSoftmax, Accuracy::kExact).in_shared_memory.general;
    cudaFuncAttributes compiled{};
    check(cudaFuncGetAttributes(&compiled, kernel),
          "loading the kernels, which need compute capability 8.0 and a build for this card");
    // A build for older cards runs on newer ones too, but has no code for clusters. Nor has one by
    // CUDA 12.0, which lacks the instruction that their blocks exchange statistics with.
    constexpr bool kToolkitHasClusters = CUDART_VERSION >= 12010;
    const bool is_built_for_clusters = kToolkitHasClusters && compiled.ptxVersion >= 90;
    if (!is_built_for_clusters || attribute(cudaDevAttrClusterLaunch, device) == 0) return limits;

    // A card that is divided up may not have room for the largest.
    limits.cluster_blocks = tuning::kMostClusterBlocks;
    enlarge(kernel, limits);
    for (; limits.cluster_blocks > 1; limits.cluster_blocks /= 2) {
      const int size = limits.cluster_blocks;
      cudaLaunchAttribute cluster{};
      const cudaLaunchConfig_t config =
          configure({size, kMostThreads, size, limits.block_shared_bytes}, {device}, cluster);
      int at_once = 0;
      if (worked(cudaOccupancyMaxActiveClusters(&at_once, kernel, &config)) && at_once > 0) break;
    }
    return limits;
  }

  static cudaMemPool_t create_pool(int device) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
    // By default a pool gives everything back whenever the host waits.
    std::uint64_t kept = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept),
          "setting up the memory pool");
    return pool;
  }

  State& state(int device) {
    State& state = devices_[device];
    if (state.is_ready) return state;
    const std::lock_guard lock(state.mutex);
    if (state.is_ready) return state;
    const DeviceScope scope(device);
    const BesideCapture beside;
    state.limits = find_limits(device);
    if (state.pool == nullptr) state.pool = create_pool(device);
    void* fault = nullptr;
    check(cudaHostAlloc(&fault, sizeof(LabelFault), cudaHostAllocMapped | cudaHostAllocPortable),
          "allocating pinned memory");
    state.fault = new (fault) LabelFault{};
    state.is_ready = true;
    return state;
  }

  std::vector<State> devices_;
};

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

Availability probe() {
  const std::string built = "built with CUDA " + version_text(CUDART_VERSION);
  const auto unusable = [&](const std::string& why) {
    return Availability{nullptr, 0, built + ", but " + why};
  };
  int driver = 0;
  if (!worked(cudaDriverGetVersion(&driver)) || driver == 0) {
    return unusable("no NVIDIA driver was found");
  }
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (!worked(result) && result == cudaErrorInsufficientDriver) {
    return unusable("the driver supports only CUDA " + version_text(driver));
  }
  if (result != cudaSuccess) return unusable(cudaGetErrorString(result));
  bool any_is_new_enough = false;
  for (int device = 0; device < count; ++device) {
    any_is_new_enough |= attribute(cudaDevAttrComputeCapabilityMajor, device) >= kOldestMajor;
  }
  if (!any_is_new_enough) return unusable("no GPU has compute capability 8.0 or later");
  return {new Driver(count), count,
          built + ", " + std::to_string(count) + (count == 1 ? " device" : " devices")};
}

}  // namespace

const Availability& availability() {
  // Never destroyed: memory may be freed after the static objects have gone.
  static const auto& found = *new Availability(probe());
  return found;
}

}  // namespace softlane::cuda
