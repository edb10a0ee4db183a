// The C interfaces through which softlane meets PyTorch: its stable ABI and DLPack's exchange API.
//
// Both are looked up in the running process, so one build serves every release from 2.11 on and
// needs none of PyTorch's headers.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>

#include "softlane/context.h"
#include "softlane/view.h"

namespace softlane::python::torch {

namespace nb = nanobind;

struct OpaqueTensor;
using Handle = OpaqueTensor*;
/// 0 is success.
using Status = std::int32_t;
/// Takes its arguments from the stack, and leaves its results there.
using BoxedKernel = void (*)(std::uint64_t* stack, std::uint64_t inputs, std::uint64_t outputs);

struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* previous;
  void* unused[3];
  int (*borrow)(void* tensor, nb::dlpack::dltensor* to);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

/// PyTorch's own kernels for softmax or log-softmax, which write to their first argument. They are
/// not part of the stable ABI, and null if they are gone, or throw another C++ runtime's
/// exceptions.
struct OwnKernels {
  Handle (*forward)(Handle out, Handle x, std::int64_t dim, bool half_to_float);
  Handle (*backward)(Handle out, Handle grad, Handle output, std::int64_t dim, std::int8_t dtype);
};

struct Abi {
  const ExchangeApi* exchange;
  /// PyTorch's code for each floating DType, and for the CPU and CUDA.
  std::array<std::int32_t, 4> dtypes;
  std::int32_t cpu;
  std::int32_t cuda;

  Status (*get_num_threads)(std::uint32_t*);
  Status (*parallel_for)(std::int64_t, std::int64_t, std::int64_t,
                         void (*)(std::int64_t, std::int64_t, void*), void*);
  Status (*get_dim)(Handle, std::int64_t*);
  Status (*get_sizes)(Handle, std::int64_t**);
  Status (*get_strides)(Handle, std::int64_t**);
  Status (*get_dtype)(Handle, std::int32_t*);
  Status (*get_device_type)(Handle, std::int32_t*);
  Status (*get_device_index)(Handle, std::int32_t*);
  Status (*get_const_data_ptr)(Handle, const void**);
  Status (*delete_tensor)(Handle);
  Status (*empty_strided)(std::int64_t, const std::int64_t*, const std::int64_t*, std::int32_t,
                          std::int32_t, std::int32_t, Handle*);
  /// Null before PyTorch 2.14. It gives a new reference, and leaves the handle as it is.
  Status (*to_python)(Handle, void*, void**);
  /// Throws PyTorch's own kind of exception, with the last argument for its message.
  void (*check)(bool, const char*, const char*, std::uint32_t, const char*);
  Status (*library_init_impl)(const char*, const char*, const char*, std::uint32_t, void**);
  Status (*library_impl)(void*, const char*, BoxedKernel);
  Status (*delete_library)(void*);
  /// By whether it is for CUDA, and for the logarithm.
  std::array<std::array<OwnKernels, 2>, 2> own_kernels;
};

/// Set by connect().
extern Abi abi;

/// `path` is that of the module torch._C, and `exchange` the capsule of its exchange API.
void connect(const char* path, const nb::capsule& exchange);

/// PyTorch's own threads, or its current stream. No second pool then competes with its threads.
Context context_for(Device device);

/// From this size a result on the CPU comes from softlane's cache of blocks: PyTorch's allocator
/// would fault in new pages for each.
inline constexpr std::size_t kCachedResultBytes = 1 << 20;

/// Takes a new tensor's TensorImpl, StorageImpl and data. Returns whether results can be cached.
bool find_storage_layout(void* tensor, void* storage, void* data);

/// Gives a large CPU result a block from that cache, placed to suit the op's `input`. `tensor` is
/// the TensorImpl of `view`, which is new, dense and not yet written.
void move_to_cache(void* tensor, const View& view, const void* input);

void define_calls(nb::module_& module);
void define_small_calls(nb::module_& module);
void define_heads(nb::module_& module);
void define_overrides(nb::module_& module);

}  // namespace softlane::python::torch
