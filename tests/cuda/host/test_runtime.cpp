// The part of CUDA's runtime library that src/cuda/driver.cpp calls, on the host.
#include "test_runtime.h"

#include <cuda_runtime_api.h>

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "global_memory.h"

namespace softlane::cuda::host {
namespace {

struct Queue {
  int device;
  std::deque<std::function<void()>> work = {};
  std::int64_t done = 0;

  std::int64_t end() const { return done + std::ssize(work); }

  void run_until(std::int64_t point) {
    while (done < point) {
      work.front()();
      work.pop_front();
      ++done;
    }
  }
};

/// An event.
struct Mark {
  Queue* queue = nullptr;
  std::int64_t point = 0;
};

struct Card {
  int major;
  int multiprocessors;
  int block_shared_bytes;
  int grid_blocks;
  Queue default_queue;
  std::size_t used = 0;
  std::size_t reserved = 0;
  std::map<const void*, int> shared_bytes_allowed = {};
  std::set<const void*> large_clusters_allowed = {};
};

struct Machine {
  std::mutex mutex;
  std::array<Card, 2> cards{Card{9, 2, 227 << 10, INT32_MAX, {0}}, Card{8, 8, 99 << 10, 11, {1}}};
  /// Newest first. A destroyed stream stays, as its work and its events outlive it.
  std::list<Queue> queues;
  std::string fault;
  bool is_fault_new = false;
  std::optional<Order> order;
  int executed = 0;
  Journal journal;
};

/// Never destroyed: memory may be freed after the static objects have gone.
Machine& machine = *new Machine();
thread_local int current_device = 0;

using Lock = std::lock_guard<std::mutex>;

Card& card() { return machine.cards.at(current_device); }

Queue& queue_of(cudaStream_t stream) {
  // DLPack names the default stream 1, as cudaStreamLegacy does.
  return reinterpret_cast<std::uintptr_t>(stream) <= 1 ? card().default_queue
                                                       : *reinterpret_cast<Queue*>(stream);
}

void note_fault(const std::string& what) {
  if (!std::exchange(machine.is_fault_new, true)) machine.fault = what;
}

/// Ends a wait of the host's, and tells of a fault. Unlike a GPU, the device then works again.
cudaError_t finish_wait() {
  ++machine.journal.waits;
  return std::exchange(machine.is_fault_new, false) ? cudaErrorLaunchFailure : cudaSuccess;
}

void queue_copy(Queue& queue, void* to, const void* from, std::size_t bytes) {
  const bool to_device = find_allocation(to) != nullptr;
  // Ordinary host memory is read at once.
  std::vector<std::byte> staged;
  if (find_allocation(from) == nullptr) {
    staged.assign(static_cast<const std::byte*>(from), static_cast<const std::byte*>(from) + bytes);
  }
  queue.work.emplace_back([=, staged = std::move(staged)] {
    const auto is_usable = [&](const void* address) {
      const Allocation* const allocation = find_allocation(address);
      return allocation != nullptr && allocation->is_live && allocation->holds(address, bytes);
    };
    if ((to_device && !is_usable(to)) || (staged.empty() && !is_usable(from))) {
      return note_fault("a copy out of bounds");
    }
    std::memcpy(to, staged.empty() ? from : staged.data(), bytes);
  });
}

cudaError_t check_launch(const LaunchShape& shape, const void* kernel) {
  const int shared_allowed = std::max(card().shared_bytes_allowed[kernel], 48 << 10);
  const int cluster_allowed = card().major < 9                                 ? 1
                              : card().large_clusters_allowed.contains(kernel) ? 16
                                                                               : 8;
  if (shape.cluster > cluster_allowed || shape.blocks % shape.cluster != 0) {
    return cudaErrorInvalidClusterSize;
  }
  const bool fits = shape.blocks > 0 && shape.blocks <= card().grid_blocks && shape.threads > 0 &&
                    shape.threads <= kMostThreads && shape.shared_bytes <= shared_allowed;
  return fits ? cudaSuccess : cudaErrorInvalidConfiguration;
}

LaunchShape shape_of(const cudaLaunchConfig_t& config) {
  return {config.gridDim.x, static_cast<int>(config.blockDim.x),
          config.numAttrs > 0 ? static_cast<int>(config.attrs->val.clusterDim.x) : 1,
          static_cast<int>(config.dynamicSmemBytes)};
}

}  // namespace

Journal take_journal() {
  const Lock lock(machine.mutex);
  return std::exchange(machine.journal, {});
}

void enqueue(std::function<void(int device)> work) {
  const Lock lock(machine.mutex);
  card().default_queue.work.emplace_back([work = std::move(work), device = current_device] {
    try {
      work(device);
    } catch (const Fault& fault) {
      note_fault(fault.what());
    }
  });
}

void set_order(std::optional<Order> order) { machine.order = order; }

// The header has declared these with C linkage, which reaches into the namespace.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-redundant-declaration)
extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t /*error*/) { return "from the test runtime"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? machine.fault.c_str() : "an invalid call";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = std::ssize(machine.cards);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::ssize(machine.cards)) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  const Card& asked = machine.cards.at(device);
  const std::map<cudaDeviceAttr, int> values = {
      {cudaDevAttrComputeCapabilityMajor, asked.major},
      {cudaDevAttrMultiProcessorCount, asked.multiprocessors},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, asked.block_shared_bytes},
      {cudaDevAttrMaxGridDimX, asked.grid_blocks},
      {cudaDevAttrClusterLaunch, asked.major >= 9}};
  *value = values.at(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const Lock lock(machine.mutex);
  for (Queue& queue : machine.queues) {
    if (queue.device == current_device) queue.run_until(queue.end());
  }
  card().default_queue.run_until(card().default_queue.end());
  return finish_wait();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const Lock lock(machine.mutex);
  *stream = reinterpret_cast<cudaStream_t>(&machine.queues.emplace_front(Queue{current_device}));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Lock lock(machine.mutex);
  queue_of(stream).run_until(queue_of(stream).end());
  return finish_wait();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = reinterpret_cast<cudaEvent_t>(new Mark());
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Mark*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock(machine.mutex);
  Queue& queue = queue_of(stream);
  if (queue.device != current_device) return cudaErrorInvalidResourceHandle;
  *reinterpret_cast<Mark*>(event) = {&queue, queue.end()};
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock(machine.mutex);
  queue_of(stream).work.emplace_back(
      [mark = *reinterpret_cast<Mark*>(event)] { mark.queue->run_until(mark.point); });
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = reinterpret_cast<cudaMemPool_t>(&machine.cards.at(properties->location.id));
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*which*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr /*which*/, void* value) {
  const Lock lock(machine.mutex);
  *static_cast<std::uint64_t*>(value) = reinterpret_cast<Card*>(pool)->reserved;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t /*bytes*/) {
  const Lock lock(machine.mutex);
  Card& owner = *reinterpret_cast<Card*>(pool);
  owner.reserved = owner.used;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const Lock lock(machine.mutex);
  *free = kDeviceBytes - card().reserved;
  *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  const Lock lock(machine.mutex);
  Card& owner = *reinterpret_cast<Card*>(pool);
  if (bytes > kDeviceBytes - owner.used) return cudaErrorMemoryAllocation;
  owner.used += bytes;
  owner.reserved = std::max(owner.reserved, owner.used);
  Allocation& allocation = allocate(bytes, owner.default_queue.device);
  allocation.is_live = false;
  queue_of(stream).work.emplace_back([&allocation] { allocation.is_live = true; });
  *data = allocation.data;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const Lock lock(machine.mutex);
  queue_of(stream).work.emplace_back([data] {
    const Allocation& allocation = *find_allocation(data);
    machine.cards.at(allocation.device).used -= allocation.bytes;
    release(allocation);
  });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  const Lock lock(machine.mutex);
  *data = allocate(bytes, Allocation::kHost).data;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  const Lock lock(machine.mutex);
  const Allocation* const allocation = find_allocation(address);
  *found = {};
  if (allocation == nullptr) return cudaSuccess;
  found->type = allocation->device == Allocation::kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  found->device = allocation->device;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const Lock lock(machine.mutex);
  queue_copy(queue_of(stream), to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                std::size_t bytes, cudaStream_t stream) {
  const Lock lock(machine.mutex);
  if (find_allocation(to)->device != to_device || find_allocation(from)->device != from_device) {
    return cudaErrorInvalidValue;
  }
  queue_copy(queue_of(stream), to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* compiled, const void* /*kernel*/) {
  compiled->ptxVersion = 10 * card().major;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  const Lock lock(machine.mutex);
  if (which == cudaFuncAttributeNonPortableClusterSizeAllowed) {
    card().large_clusters_allowed.insert(kernel);
    return card().major >= 9 ? cudaSuccess : cudaErrorInvalidValue;
  }
  card().shared_bytes_allowed[kernel] = value;
  return value <= card().block_shared_bytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  const Lock lock(machine.mutex);
  *clusters = 1;
  return check_launch(shape_of(*config), kernel);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** parameters) {
  const Lock lock(machine.mutex);
  const LaunchShape shape = shape_of(*config);
  Queue& queue = queue_of(config->stream);
  if (queue.device != current_device) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = check_launch(shape, kernel); error != cudaSuccess) return error;

  const auto& entry = *static_cast<const KernelEntry*>(kernel);
  const auto* const first = static_cast<const std::byte*>(parameters[0]);
  queue.work.emplace_back([&entry, shape, device = queue.device,
                           arguments = std::vector(first, first + entry.argument_bytes)] {
    // Not by parity alone: a call of two launches would then always give each the same order.
    const bool forwards = std::popcount(static_cast<unsigned>(machine.executed++)) % 2 == 0;
    try {
      execute(entry, shape, arguments.data(), device,
              machine.order.value_or(forwards ? Order::kForwards : Order::kBackwards));
    } catch (const Fault& fault) {
      note_fault(fault.what());
    }
  });
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-redundant-declaration)

}  // namespace softlane::cuda::host
