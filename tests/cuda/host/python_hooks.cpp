// The test runtime for ctypes, on which tests/gpu builds array libraries of its own.
#include <cuda_runtime_api.h>

#include "cuda/devices.h"
#include "cuda/memory.h"
#include "test_runtime.h"

namespace softlane::cuda::host {

#pragma GCC visibility push(default)
extern "C" {

void* test_create_stream(int device) { return runtime().create_stream(device).handle; }

void test_order(int device, void* earlier, void* later) {
  runtime().order({device, earlier}, {device, later});
}

void* test_allocate(int device, void* stream, std::size_t bytes) {
  return runtime().allocate(bytes, {device, stream});
}

void test_free(int device, void* stream, void* data) { runtime().free(data, {device, stream}); }

/// Returns without waiting, so `from` must stay as it is.
void test_copy(int device, void* stream, void* to, const void* from, std::size_t bytes) {
  runtime().copy(to, from, bytes, {device, stream});
}

/// Returns false if the stream's work had a fault.
bool test_wait(int device, void* stream) {
  try {
    runtime().synchronize(Stream{device, stream});
  } catch (const std::runtime_error&) {
    return false;
  }
  return true;
}

void test_begin_capture(void* stream) {
  cudaStreamBeginCapture(static_cast<cudaStream_t>(stream), cudaStreamCaptureModeGlobal);
}

/// Returns the graph, or null if the capture was spoiled.
void* test_end_capture(void* stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  if (cudaStreamEndCapture(static_cast<cudaStream_t>(stream), &graph) == cudaSuccess) {
    cudaGraphInstantiate(&ready, graph, 0);
  }
  return ready;
}

bool test_launch_graph(void* graph, void* stream) {
  return cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), static_cast<cudaStream_t>(stream)) ==
         cudaSuccess;
}

bool test_instantiate_again(void* graph) {
  cudaGraphExec_t ready = nullptr;
  return cudaGraphInstantiate(&ready, static_cast<cudaGraph_t>(graph), 0) == cudaSuccess;
}

void test_break_kernels(const char* name) { break_kernels(name); }

int test_take_waits() { return take_journal().waits; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace softlane::cuda::host
