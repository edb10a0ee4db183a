// The part of CUDA's runtime library that src/cuda/driver.cpp calls, on the host.
#include "test_runtime.h"

#include <cuda_runtime_api.h>

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "global_memory.h"
#include "streams.h"

namespace softlane::cuda::host {
namespace {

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
  int index;
  std::size_t used = 0;
  std::size_t reserved = 0;
  std::map<const void*, int> shared_bytes_allowed = {};
  std::set<const void*> large_clusters_allowed = {};
};

struct Machine {
  std::mutex mutex;
  std::array<Card, 2> cards{Card{9, 2, 227 << 10, INT32_MAX, 0}, Card{8, 8, 99 << 10, 11, 1}};
  std::string fault;
  bool is_fault_new = false;
  std::optional<Order> order;
  int executed = 0;
  std::optional<std::string> broken;
  Journal journal;
};

/// Never destroyed: memory may be freed after the static objects have gone.
Machine& machine = *new Machine();
thread_local int current_device = 0;

using Lock = std::lock_guard<std::mutex>;

Card& card() { return machine.cards.at(current_device); }

Queue& queue_of(cudaStream_t stream) {
  // DLPack names the default stream 1, as cudaStreamLegacy does.
  return reinterpret_cast<std::uintptr_t>(stream) <= 1 ? default_queue(current_device)
                                                       : *reinterpret_cast<Queue*>(stream);
}

void note_fault(const std::string& what) {
  if (!std::exchange(machine.is_fault_new, true)) machine.fault = what;
}

/// Ends a wait of the host's, and tells of a fault. Unlike a GPU, the device then works again.
cudaError_t finish_wait(cudaError_t result) {
  ++machine.journal.waits;
  if (result != cudaSuccess) return result;
  return std::exchange(machine.is_fault_new, false) ? cudaErrorLaunchFailure : cudaSuccess;
}

/// Even pageable memory is read only when the stream gets there, which CUDA is free to do.
cudaError_t queue_copy(Queue& queue, void* to, const void* from, std::size_t bytes) {
  const bool to_device = find_allocation(to) != nullptr;
  const bool from_device = find_allocation(from) != nullptr;
  return submit(queue, [=] {
    const auto is_usable = [&](const void* address) {
      const Allocation* const allocation = find_allocation(address);
      return allocation != nullptr && allocation->is_live && allocation->holds(address, bytes);
    };
    if ((to_device && !is_usable(to)) || (from_device && !is_usable(from))) {
      return note_fault("a copy out of bounds");
    }
    std::memcpy(to, from, bytes);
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

void enqueue(cudaStream_t stream, std::function<void(int device)> work) {
  const Lock lock(machine.mutex);
  submit(queue_of(stream), [work = std::move(work), device = current_device] {
    try {
      work(device);
    } catch (const Fault& fault) {
      note_fault(fault.what());
    }
  });
}

void break_kernels(std::string name) { machine.broken = std::move(name); }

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
  if (error == cudaErrorStreamCaptureUnsupported) return "not permitted during a capture";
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
  return finish_wait(drain_device(current_device));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const Lock lock(machine.mutex);
  *stream =
      reinterpret_cast<cudaStream_t>(&create_queue(current_device, flags != cudaStreamNonBlocking));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Lock lock(machine.mutex);
  return finish_wait(drain(queue_of(stream)));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Lock lock(machine.mutex);
  const Queue& queue = queue_of(stream);
  if (is_blocked_by_capture(queue)) return cudaErrorStreamCaptureImplicit;
  *status = queue.capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = exchange_capture_mode(*mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Lock lock(machine.mutex);
  Queue& queue = queue_of(stream);
  if (queue.is_default || queue.capture) return cudaErrorStreamCaptureUnsupported;
  queue.capture = std::make_unique<Capture>(Capture{mode});
  return cudaSuccess;
}

/// A graph is never destroyed, and neither is the memory that it has allocated.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Lock lock(machine.mutex);
  const std::unique_ptr<Capture> capture = std::move(queue_of(stream).capture);
  if (!capture || capture->is_spoiled) return cudaErrorStreamCaptureInvalidated;
  *graph = reinterpret_cast<cudaGraph_t>(capture->graph.release());
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  Graph& own = *reinterpret_cast<Graph*>(graph);
  if (std::exchange(own.is_instantiated, true) && own.allocates) return cudaErrorNotSupported;
  *ready = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  const Lock lock(machine.mutex);
  Graph& graph = *reinterpret_cast<Graph*>(ready);
  if (std::exchange(graph.has_run, true) && !graph.unfreed.empty()) return cudaErrorInvalidValue;
  return submit(queue_of(stream), [&graph] {
    for (const Work& node : graph.nodes) node();
  });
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
  if (queue.capture) return spoil(queue);
  *reinterpret_cast<Mark*>(event) = {&queue, queue.end()};
  return submit(queue, [] {});
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock(machine.mutex);
  Queue& queue = queue_of(stream);
  if (queue.capture) return spoil(queue);
  return submit(queue,
                [mark = *reinterpret_cast<Mark*>(event)] { mark.queue->run_until(mark.point); });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  const Lock lock(machine.mutex);
  *pool = reinterpret_cast<cudaMemPool_t>(&machine.cards.at(properties->location.id));
  return check_unsafe_call();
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
  return check_unsafe_call();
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
  Queue& queue = queue_of(stream);
  if (!queue.capture && check_unsafe_call() != cudaSuccess)
    return cudaErrorStreamCaptureUnsupported;
  Allocation& allocation = allocate(bytes, owner.index);
  allocation.is_live = false;
  *data = allocation.data;
  if (queue.capture) {
    // Such memory is the graph's, and not the pool's.
    queue.capture->graph->unfreed.insert(*data);
    queue.capture->graph->allocates = true;
  } else {
    owner.used += bytes;
    owner.reserved = std::max(owner.reserved, owner.used);
  }
  return submit(queue, [&allocation] { allocation.is_live = true; });
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const Lock lock(machine.mutex);
  Queue& queue = queue_of(stream);
  Allocation& allocation = *find_allocation(data);
  if (queue.capture) {
    if (queue.capture->graph->unfreed.erase(data) == 0) return spoil(queue);
    return submit(queue, [&allocation] {
      allocation.is_live = false;
      std::memset(allocation.data, 0xff, allocation.bytes);
    });
  }
  if (const cudaError_t error = check_unsafe_call(); error != cudaSuccess) return error;
  return submit(queue, [&allocation] {
    machine.cards.at(allocation.device).used -= allocation.bytes;
    release(allocation);
  });
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  const Lock lock(machine.mutex);
  *data = allocate(bytes, Allocation::kHost).data;
  return check_unsafe_call();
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
  return queue_copy(queue_of(stream), to, from, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                std::size_t bytes, cudaStream_t stream) {
  const Lock lock(machine.mutex);
  if (find_allocation(to)->device != to_device || find_allocation(from)->device != from_device) {
    return cudaErrorInvalidValue;
  }
  return queue_copy(queue_of(stream), to, from, bytes);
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
  LaunchShape shape = shape_of(*config);
  Queue& queue = queue_of(config->stream);
  if (queue.device != current_device) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = check_launch(shape, kernel); error != cudaSuccess) return error;

  const auto& entry = *static_cast<const KernelEntry*>(kernel);
  const auto* const first = static_cast<const std::byte*>(parameters[0]);
  ++machine.journal.launches[kernel];
  if (machine.broken && std::strstr(entry.name, machine.broken->c_str()) != nullptr) {
    shape.blocks = 0;
  }
  return submit(queue, [&entry, shape, device = queue.device,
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
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-redundant-declaration)

}  // namespace softlane::cuda::host
