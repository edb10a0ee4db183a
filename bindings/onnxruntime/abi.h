// The part of ONNX Runtime's C interface that the library uses.
//
// The Python index has no package with its header, and a wheel must build from there alone. The
// interface only ever grows at its end, and tests/onnx/abi.cpp holds this file to the real one.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace softlane::ort::abi {

using std::int64_t;
using std::size_t;
using Status = OrtStatus*;
using TensorInfo = OrtTensorTypeAndShapeInfo;

/// ONNX Runtime 1.17, the first to offer its thread pool and shape inference to custom ops.
inline constexpr std::uint32_t kVersion = 17;

// Its enums are ints here.
inline constexpr int kFail = 1, kInvalidArgument = 2;
inline constexpr int kRequired = 0, kOptional = 1;
inline constexpr int kStringAttribute = 5;
inline constexpr int kDefaultMemory = 0;
inline constexpr int kFloat32 = 1, kInt32 = 6, kInt64 = 7, kFloat16 = 10, kFloat64 = 11,
                     kBFloat16 = 16;

/// A function, by its place in OrtApi, which is a table of them.
template <class Signature>
struct Entry {
  int index;
};

// clang-format off
inline constexpr Entry<Status(int, const char*)> CreateStatus{0};
inline constexpr Entry<const char*(const OrtStatus*)> GetErrorMessage{2};
inline constexpr Entry<Status(const char*, OrtCustomOpDomain**)> CreateCustomOpDomain{26};
inline constexpr Entry<Status(OrtCustomOpDomain*, const OrtCustomOp*)> CustomOpDomain_Add{27};
inline constexpr Entry<Status(OrtSessionOptions*, OrtCustomOpDomain*)> AddCustomOpDomain{28};
inline constexpr Entry<Status(OrtValue*, void**)> GetTensorMutableData{51};
inline constexpr Entry<Status(TensorInfo**)> CreateTensorTypeAndShapeInfo{57};
inline constexpr Entry<Status(TensorInfo*, int)> SetTensorElementType{58};
inline constexpr Entry<Status(TensorInfo*, const int64_t*, size_t)> SetDimensions{59};
inline constexpr Entry<Status(const TensorInfo*, int*)> GetTensorElementType{60};
inline constexpr Entry<Status(const TensorInfo*, size_t*)> GetDimensionsCount{61};
inline constexpr Entry<Status(const TensorInfo*, int64_t*, size_t)> GetDimensions{62};
inline constexpr Entry<Status(const TensorInfo*, const char**, size_t)> GetSymbolicDimensions{63};
inline constexpr Entry<Status(const OrtValue*, TensorInfo**)> GetTensorTypeAndShape{65};
inline constexpr Entry<Status(const OrtMemoryInfo*, int*)> MemoryInfoGetId{72};
inline constexpr Entry<Status(const OrtKernelInfo*, const char*, float*)> KernelInfoGetAttribute_float{85};
inline constexpr Entry<Status(const OrtKernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64{86};
inline constexpr Entry<Status(const OrtKernelInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string{87};
inline constexpr Entry<Status(const OrtKernelContext*, size_t*)> KernelContext_GetInputCount{88};
inline constexpr Entry<Status(const OrtKernelContext*, size_t*)> KernelContext_GetOutputCount{89};
inline constexpr Entry<Status(const OrtKernelContext*, size_t, const OrtValue**)> KernelContext_GetInput{90};
inline constexpr Entry<Status(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)> KernelContext_GetOutput{91};
inline constexpr Entry<void(OrtStatus*)> ReleaseStatus{93};
inline constexpr Entry<void(TensorInfo*)> ReleaseTensorTypeAndShapeInfo{99};
inline constexpr Entry<Status(const OrtKernelContext*, void**)> KernelContext_GetGPUComputeStream{193};
inline constexpr Entry<Status(const OrtValue*, const OrtMemoryInfo**)> GetTensorMemoryInfo{194};
inline constexpr Entry<Status(const OrtSessionOptions*, const char*, int*)> HasSessionConfigEntry{237};
inline constexpr Entry<Status(const OrtShapeInferContext*, size_t, TensorInfo**)> ShapeInferContext_GetInputTypeShape{268};
inline constexpr Entry<Status(const OrtShapeInferContext*, const char*, const OrtOpAttr**)> ShapeInferContext_GetAttribute{269};
inline constexpr Entry<Status(const OrtShapeInferContext*, size_t, const TensorInfo*)> ShapeInferContext_SetOutputTypeShape{270};
inline constexpr Entry<Status(TensorInfo*, const char**, size_t)> SetSymbolicDimensions{271};
inline constexpr Entry<Status(const OrtOpAttr*, int, void*, size_t, size_t*)> ReadOpAttr{272};
inline constexpr Entry<Status(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)> KernelContext_ParallelFor{274};
// clang-format on

/// OrtApiBase
struct ApiBase {
  const OrtApi* (*GetApi)(std::uint32_t version);
  const char* (*GetVersionString)();
};

/// OrtCustomOp, as of kVersion. What the library has no use for is left null.
struct CustomOp {
  std::uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  int (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  int (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  void* for_variadic_ops[4];
  Status (*CreateKernelV2)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void** kernel);
  Status (*KernelComputeV2)(void* kernel, OrtKernelContext*);
  Status (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
  void* GetStartVersion;
  void* GetEndVersion;
};

}  // namespace softlane::ort::abi
