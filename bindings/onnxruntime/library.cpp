// The library's one entry, which offers ONNX Runtime each op in each type and for each provider.
#include <deque>
#include <map>
#include <mutex>

#include "run.h"
#include "shapes.h"

namespace softlane::ort {
namespace {

struct Kernel {
  const Variant& variant;
  Attributes attributes;
};

struct Registration : abi::CustomOp {
  Variant variant;
};

const Variant& of(const OrtCustomOp* op) {
  return static_cast<const Registration*>(reinterpret_cast<const abi::CustomOp*>(op))->variant;
}

abi::Status create_kernel(const OrtCustomOp* op, const OrtApi* /*api*/, const OrtKernelInfo* info,
                          void** kernel) {
  const Variant& variant = of(op);
  return variant.api.guard([&] {
    *kernel = new Kernel{variant, variant.op.read_attributes(variant.op, variant.api, info)};
  });
}

abi::Status compute(void* pointer, OrtKernelContext* context) {
  const Kernel& kernel = *static_cast<const Kernel*>(pointer);
  return kernel.variant.api.guard([&] {
    const Run run(kernel.variant, kernel.attributes, context);
    kernel.variant.op.run(run);
    if (kernel.variant.op.labels != Operator::kNoLabels) run.check_labels();
  });
}

abi::CustomOp callbacks() {
  using Op = const OrtCustomOp*;
  using std::size_t;
  abi::CustomOp c{};
  c.version = abi::kVersion;
  c.GetName = [](Op op) { return of(op).op.name; };
  c.GetExecutionProviderType = [](Op op) {
    return of(op).device == DeviceType::kCpu ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  };
  c.GetInputTypeCount = [](Op op) { return of(op).op.inputs; };
  c.GetInputType = [](Op op, size_t i) { return element_code(of(op).input_type(i)); };
  c.GetInputCharacteristic = [](Op op, size_t i) {
    return i < of(op).op.required_inputs ? abi::kRequired : abi::kOptional;
  };
  c.GetInputMemoryType = [](Op, size_t) { return abi::kDefaultMemory; };
  c.GetOutputTypeCount = [](Op op) { return of(op).op.outputs(); };
  c.GetOutputType = [](Op op, size_t) { return element_code(of(op).real); };
  c.GetOutputCharacteristic = [](Op op, size_t i) {
    return i < of(op).required_outputs ? abi::kRequired : abi::kOptional;
  };
  c.CreateKernelV2 = create_kernel;
  c.KernelComputeV2 = compute;
  c.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  c.InferOutputShapeFn = [](Op op, OrtShapeInferContext* node) {
    return of(op).api.guard([&] { infer_shapes(of(op), node); });
  };
  return c;
}

/// All that one copy of ONNX Runtime has been given. Its sessions keep pointers into this.
class Catalog {
 public:
  explicit Catalog(const Api& api) {
    for (const Operator& op : operators()) {
      const char* const with_log_prob = op.result == Result::kLoss ? kLogProbDomain : nullptr;
      for (const char* name : {kOwnDomain, with_log_prob, op.original_domain}) {
        if (name == nullptr) continue;
        OrtCustomOpDomain*& domain = domains_[name];
        if (domain == nullptr) api.check(abi::CreateCustomOpDomain, name, &domain);
        const std::size_t outputs = name == with_log_prob ? 2 : 1;
        add(api, op, DeviceType::kCpu, outputs, domain);
        // Without these, a session for CUDA runs the nodes on the CPU.
        if (SOFTLANE_WITH_CUDA) add(api, op, DeviceType::kCuda, outputs, domain);
      }
    }
  }

  void add_to(const Api& api, OrtSessionOptions* options) const {
    const auto has_entry = [&](const char* key) {
      return api.get<int>(abi::HasSessionConfigEntry, options, key) != 0;
    };
    // A custom op raises its domain's default version to 1000. For a model that does not name a
    // version, ONNX Runtime then cannot find its own ops there: in Microsoft's domain those that it
    // fuses others into, and in ONNX's those that only the model's functions import.
    for (const auto& [name, domain] : domains_) {
      if (name == kMicrosoftDomain && !has_entry("softlane.microsoft_domain")) continue;
      if (name.empty() && !has_entry("softlane.onnx_domain")) continue;
      api.check(abi::AddCustomOpDomain, options, domain);
    }
  }

 private:
  void add(const Api& api, const Operator& op, DeviceType device, std::size_t required_outputs,
           OrtCustomOpDomain* domain) {
    using enum DType;
    for (const DType real : {kFloat32, kFloat64, kFloat16, kBFloat16}) {
      for (const DType label : {kInt64, kInt32}) {
        const abi::CustomOp& added = registrations_.emplace_back(
            Registration{callbacks(), {api, op, device, real, label, required_outputs}});
        api.check(abi::CustomOpDomain_Add, domain, reinterpret_cast<const OrtCustomOp*>(&added));
        if (op.labels == Operator::kNoLabels) break;
      }
    }
  }

  std::deque<Registration> registrations_;
  std::map<std::string_view, OrtCustomOpDomain*> domains_;
};

abi::Status register_ops(OrtSessionOptions* options, const abi::ApiBase& base) {
  const OrtApi* const table = base.GetApi(abi::kVersion);
  // Every release has the first version, which is enough to report an error.
  const Api api(table != nullptr ? table : base.GetApi(1));
  return api.guard([&] {
    if (table == nullptr) {
      throw Error(std::string("softlane: ONNX Runtime is version ") + base.GetVersionString() +
                  ", but must be 1.17 or later");
    }
    static std::mutex mutex;
    // Never destroyed: a session may outlive the static objects.
    static auto& catalogs = *new std::map<const OrtApi*, Catalog>;
    const std::lock_guard lock(mutex);
    catalogs.try_emplace(table, api).first->second.add_to(api, options);
  });
}

}  // namespace
}  // namespace softlane::ort

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const softlane::ort::abi::ApiBase* base) {
  return softlane::ort::register_ops(options, *base);
}
