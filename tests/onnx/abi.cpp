// Compiles only if the library's declarations agree with ONNX Runtime's own header.
#include "onnxruntime/abi.h"

#include <onnxruntime_c_api.h>

#include <type_traits>

namespace softlane::ort::abi {

/// The type with its enums made ints, and without `noexcept`.
template <class T>
struct Plain : std::conditional<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T> {};
template <>
struct Plain<ONNXTensorElementDataType*> : std::type_identity<int*> {};
template <class Result, class... Arguments, bool kNoexcept>
struct Plain<Result (*)(Arguments...) noexcept(kNoexcept)> {
  template <class T>
  using Of = typename Plain<T>::type;
  using type = Of<Result> (*)(Of<Arguments>...);
};
template <>
struct Plain<void> : std::type_identity<void> {};
template <class Signature>
struct Plain<const Entry<Signature>> : std::type_identity<Signature*> {};

template <class A, class B>
constexpr bool kAgree = std::is_same_v<typename Plain<A>::type, typename Plain<B>::type>;

#define SAME_ENTRY(name)                                                 \
  static_assert(offsetof(OrtApi, name) == (name).index * sizeof(void*)); \
  static_assert(kAgree<decltype(OrtApi::name), decltype(name)>);

#define SAME_FIELD(theirs, own, name)                           \
  static_assert(offsetof(theirs, name) == offsetof(own, name)); \
  static_assert(kAgree<decltype(theirs::name), decltype(own::name)>)

// The test lists every entry of abi.h.
SOFTLANE_ENTRIES

SAME_FIELD(OrtApiBase, ApiBase, GetApi);
SAME_FIELD(OrtApiBase, ApiBase, GetVersionString);
SAME_FIELD(OrtCustomOp, CustomOp, version);
SAME_FIELD(OrtCustomOp, CustomOp, GetName);
SAME_FIELD(OrtCustomOp, CustomOp, GetExecutionProviderType);
SAME_FIELD(OrtCustomOp, CustomOp, GetInputType);
SAME_FIELD(OrtCustomOp, CustomOp, GetInputTypeCount);
SAME_FIELD(OrtCustomOp, CustomOp, GetOutputType);
SAME_FIELD(OrtCustomOp, CustomOp, GetOutputTypeCount);
SAME_FIELD(OrtCustomOp, CustomOp, KernelDestroy);
SAME_FIELD(OrtCustomOp, CustomOp, GetInputCharacteristic);
SAME_FIELD(OrtCustomOp, CustomOp, GetOutputCharacteristic);
SAME_FIELD(OrtCustomOp, CustomOp, GetInputMemoryType);
SAME_FIELD(OrtCustomOp, CustomOp, CreateKernelV2);
SAME_FIELD(OrtCustomOp, CustomOp, KernelComputeV2);
SAME_FIELD(OrtCustomOp, CustomOp, InferOutputShapeFn);
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, GetMayInplace));

static_assert(kFail == ORT_FAIL && kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(kRequired == INPUT_OUTPUT_REQUIRED && kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(kStringAttribute == ORT_OP_ATTR_STRING && kDefaultMemory == OrtMemTypeDefault);

}  // namespace softlane::ort::abi
