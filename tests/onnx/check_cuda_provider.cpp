// Runs the CUDA provider's ops under a stand-in for ONNX Runtime, whose own build for CUDA is
// seldom at hand, and holds them to the contract. It needs no test framework.
#include <iostream>
#include <list>
#include <map>

#include "cuda/devices.h"
#include "onnxruntime/shapes.h"
#include "support/case.h"
#include "support/formats.h"

namespace abi_of = softlane::ort::abi;
using softlane::test::Array;

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions*, const abi_of::ApiBase*);

struct OrtStatus {
  std::string message;
};
struct OrtValue : Array {
  using Array::Array;
};
struct OrtKernelInfo {
  std::map<std::string, std::int64_t> integers;
};
struct OrtKernelContext {
  std::vector<const OrtValue*> inputs;
  std::size_t output_count;
  softlane::cuda::Stream stream;
  std::map<std::size_t, OrtValue> outputs = {};
};

namespace softlane::test {
namespace {

using abi_of::Status;
using abi_of::TensorInfo;
using std::size_t;

std::array<void*, abi_of::KernelContext_ParallelFor.index + 1> table;
std::vector<const abi_of::CustomOp*> registered;

template <class Signature>
void offer(abi_of::Entry<Signature> entry, std::type_identity_t<Signature*> function) {
  table.at(entry.index) = reinterpret_cast<void*>(function);
}

template <class T, class Value>
Status give(T* out, Value value) {
  *out = value;
  return nullptr;
}

/// A tensor stands for its own shape and its own memory's description.
const View& view_of(const void* tensor) { return static_cast<const OrtValue*>(tensor)->view(); }

void fill_table() {
  using namespace abi_of;  // NOLINT(google-build-using-namespace)
  offer(CreateStatus, [](int, const char* text) { return new OrtStatus{text}; });
  offer(ReleaseStatus, [](OrtStatus* status) { delete status; });
  offer(CreateCustomOpDomain, [](auto, auto) -> Status { return nullptr; });
  offer(HasSessionConfigEntry, [](auto, auto, auto out) { return give(out, 0); });
  offer(AddCustomOpDomain, [](auto, auto) -> Status { return nullptr; });
  offer(CustomOpDomain_Add, [](auto, auto op) -> Status {
    registered.push_back(reinterpret_cast<const CustomOp*>(op));
    return nullptr;
  });
  offer(KernelInfoGetAttribute_int64, [](auto info, auto name, auto out) {
    return info->integers.contains(name) ? give(out, info->integers.at(name)) : new OrtStatus;
  });
  offer(KernelInfoGetAttribute_float, [](auto, auto, auto) { return new OrtStatus; });
  offer(KernelInfoGetAttribute_string, [](auto, auto, auto, auto) { return new OrtStatus; });
  offer(KernelContext_GetInputCount, [](auto c, auto out) { return give(out, c->inputs.size()); });
  offer(KernelContext_GetOutputCount, [](auto c, auto out) { return give(out, c->output_count); });
  offer(KernelContext_GetInput, [](auto c, auto i, auto out) { return give(out, c->inputs[i]); });
  offer(KernelContext_GetOutput, [](auto c, auto i, auto sizes, auto rank, auto out) {
    const View& first = view_of(c->inputs[0]);
    const auto added = c->outputs.try_emplace(i, first.dtype(), Dims(std::span(sizes, rank)),
                                              Placement(), Values(), first.device());
    cuda::synchronize(c->stream.device);
    return give(out, &added.first->second);
  });
  offer(KernelContext_GetGPUComputeStream,
        [](auto c, auto out) { return give(out, c->stream.handle); });
  offer(GetTensorMutableData, [](auto value, auto out) { return give(out, value->view().data()); });
  offer(GetTensorTypeAndShape, [](auto value, auto out) {
    return give(out, reinterpret_cast<TensorInfo*>(const_cast<OrtValue*>(value)));
  });
  offer(ReleaseTensorTypeAndShapeInfo, [](auto) {});
  offer(GetDimensionsCount, [](auto info, auto out) { return give(out, view_of(info).rank()); });
  offer(GetDimensions, [](auto info, auto out, auto rank) -> Status {
    std::copy_n(view_of(info).shape().begin(), rank, out);
    return nullptr;
  });
  offer(GetTensorMemoryInfo, [](auto value, auto out) {
    return give(out, reinterpret_cast<const OrtMemoryInfo*>(value));
  });
  offer(MemoryInfoGetId,
        [](auto memory, auto out) { return give(out, view_of(memory).device().index); });
}

/// One session on the case's device, with a stream of its own.
class Session {
 public:
  explicit Session(const Case& c)
      : case_(c), stream_(cuda::runtime().create_stream(c.device.value())) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { cuda::runtime().destroy_stream(stream_); }

  /// Rounds `values` to what is stored.
  const OrtValue* tensor(DType dtype, const Dims& shape, Values& values) {
    if (values.empty()) return nullptr;
    const OrtValue& tensor = tensors_.emplace_back(dtype, shape, Placement(), values,
                                                   Device{DeviceType::kCuda, stream_.device});
    if (is_floating(dtype)) values = tensor.values();
    return &tensor;
  }

  /// Throws the op's error.
  std::vector<Values> run(std::string_view name, const std::vector<const OrtValue*>& inputs,
                          size_t outputs, const OrtKernelInfo& attributes = {}) {
    const abi_of::CustomOp& op = find(name, inputs);
    OrtKernelContext context{inputs, outputs, stream_};
    void* kernel = nullptr;
    std::unique_ptr<OrtStatus> status(op.CreateKernelV2(handle(op), nullptr, &attributes, &kernel));
    if (!status) status.reset(op.KernelComputeV2(kernel, &context));
    op.KernelDestroy(kernel);
    if (status) throw Broken(case_, status->message);
    cuda::runtime().synchronize(stream_);
    std::vector<Values> results;
    results.reserve(context.outputs.size());
    for (const auto& [index, output] : context.outputs) results.push_back(output.values());
    return results;
  }

 private:
  static const OrtCustomOp* handle(const abi_of::CustomOp& op) {
    return reinterpret_cast<const OrtCustomOp*>(&op);
  }

  const abi_of::CustomOp& find(std::string_view name, const std::vector<const OrtValue*>& inputs) {
    for (const abi_of::CustomOp* op : registered) {
      const OrtCustomOp* self = handle(*op);
      bool fits = op->GetName(self) == name &&
                  op->GetExecutionProviderType(self) == std::string_view("CUDAExecutionProvider");
      for (size_t i = 0; fits && i < inputs.size(); ++i) {
        fits = inputs[i] == nullptr ||
               op->GetInputType(self, i) == ort::element_code(inputs[i]->view().dtype());
      }
      if (fits) return *op;
    }
    throw Broken(case_, "the CUDA provider has no " + std::string(name));
  }

  const Case& case_;
  cuda::Stream stream_;
  std::list<OrtValue> tensors_;
};

Outputs run_on_provider(const Case& c, Inputs& in) {
  Session session(c);
  const OrtValue* const x = session.tensor(c.dtype, c.shape, in.first);
  if (!is_loss(c.op)) {
    return {session.run(c.op == Op::kSoftmax ? "Softmax" : "LogSoftmax", {x}, 1)[0], {}};
  }
  const bool is_dense = c.op == Op::kDenseLoss;
  const OrtValue* const label = is_dense ? session.tensor(c.dtype, c.shape, in.second)
                                         : session.tensor(c.loss.label_type, c.shape[0], in.second);
  if (c.loss.form == Form::kLossOnly) {
    const OrtValue* const weights = session.tensor(c.dtype, c.shape[1], in.class_weight);
    return {{},
            session.run("SoftmaxCrossEntropyLoss", {x, label, weights}, 1,
                        {{{"ignore_index", ignore_index_of(c)}}})[0]};
  }
  const std::string name = is_dense ? "SoftmaxCrossEntropy" : "SparseSoftmaxCrossEntropy";
  std::vector<const OrtValue*> inputs = {x, label};
  if (!is_dense) inputs.push_back(session.tensor(c.dtype, c.shape[0], in.sample_weight));
  std::vector<Values> forward = session.run(name, inputs, 2);
  inputs[0] = session.tensor(c.dtype, c.shape, forward[1]);
  inputs.insert(inputs.begin(), session.tensor(c.dtype, {}, in.grad_output));
  return {session.run(name + "Grad", inputs, 1)[0], forward[0], forward[1]};
}

void check(const Case& c) {
  Inputs in = make_inputs(c);
  if (c.op == Op::kIndexLoss) {
    Inputs bad = in;
    bad.second[3] = static_cast<double>(c.shape[1]);
    std::string message;
    try {
      run_on_provider(c, bad);
    } catch (const Broken& error) {
      message = error.what();
    }
    if (message.find("[3] is " + std::to_string(c.shape[1])) == std::string::npos) {
      throw Broken(c, "a bad label gave the error '" + message + "'");
    }
  }
  const Outputs outputs = run_on_provider(c, in);
  expect_results(c, in, outputs);
}

int check_all() {
  fill_table();
  const abi_of::ApiBase base{[](std::uint32_t) { return reinterpret_cast<const OrtApi*>(&table); },
                             nullptr};
  if (const Status status = RegisterCustomOps(nullptr, &base)) throw Error(status->message);
  constexpr auto kMean = ops::Reduction::kMean;
  const LossSetup training{.form = Form::kThroughLogProb, .reduction = kMean, .grad_output = true};
  LossSetup weighted = training;
  weighted.sample_weights = true;
  weighted.label_type = DType::kInt32;
  const std::pair<Op, LossSetup> setups[] = {
      {Op::kSoftmax, {}},
      {Op::kLogSoftmax, {}},
      {Op::kDenseLoss, training},
      {Op::kIndexLoss, training},
      {Op::kIndexLoss, weighted},
      {Op::kIndexLoss,
       {.form = Form::kLossOnly, .reduction = kMean, .class_weights = true, .ignores = true}}};
  int cases = 0;
  for (const auto& [op, loss] : setups) {
    for (const DType dtype : kFloatTypes) {
      for (const Dims& shape : {Dims{8, 2}, Dims{7, 1031}}) {
        const int device = ++cases % cuda::device_count();
        check({.op = op, .dtype = dtype, .shape = shape, .loss = loss, .device = device});
      }
    }
  }
  return cases;
}

}  // namespace
}  // namespace softlane::test

int main() {
  try {
    softlane::cuda::check_device("check_cuda_provider", "the default is", 0);
    const int cases = softlane::test::check_all();
    std::cout << "The CUDA provider's ops passed " << cases << " cases\n";
  } catch (const std::exception& error) {
    std::cout << "FAILED: " << error.what() << '\n';
    return 1;
  }
}
