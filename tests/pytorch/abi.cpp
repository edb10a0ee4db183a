// Compiles only if the library's declarations agree with PyTorch's own headers.
#include <ATen/dlpack.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>

#include <type_traits>

#include "python/torch_abi.h"

namespace softlane::python::torch {

/// The type with PyTorch's handles and DLPack's types replaced by softlane's.
template <class T>
struct Plain : std::type_identity<T> {};
template <class T>
using PlainOf = typename Plain<T>::type;
template <class T>
struct Plain<T*> : std::type_identity<PlainOf<T>*> {};
template <class Result, class... Arguments>
struct Plain<Result(Arguments...)> : std::type_identity<Result(PlainOf<Arguments>...)> {};
template <>
struct Plain<AtenTensorOpaque> : std::type_identity<OpaqueTensor> {};
template <>
struct Plain<TorchLibraryOpaque> : std::type_identity<void> {};
template <>
struct Plain<DLTensor> : std::type_identity<nb::dlpack::dltensor> {};
template <>
struct Plain<DLDeviceType> : std::type_identity<std::int32_t> {};

#define SAME_FUNCTION(own, theirs) \
  static_assert(std::is_same_v<decltype(Abi::own), PlainOf<decltype(&(theirs))>>);

#define SAME_FIELD(own, theirs)                                                     \
  static_assert(offsetof(ExchangeApi, own) == offsetof(DLPackExchangeAPI, theirs)); \
  static_assert(                                                                    \
      std::is_same_v<decltype(ExchangeApi::own), PlainOf<decltype(DLPackExchangeAPI::theirs)>>)

// The test lists every function that torch_abi.cpp looks up.
SOFTLANE_FUNCTIONS

SAME_FIELD(borrow, dltensor_from_py_object_no_sync);
SAME_FIELD(current_stream, current_work_stream);
static_assert(offsetof(ExchangeApi, major_version) ==
              offsetof(DLPackExchangeAPI, header.version.major));
static_assert(offsetof(ExchangeApi, previous) == offsetof(DLPackExchangeAPI, header.prev_api));
static_assert(sizeof(DLTensor) == sizeof(nb::dlpack::dltensor) && sizeof(DLDeviceType) == 4);

}  // namespace softlane::python::torch
