#include "shapes.h"

#include <atomic>
#include <vector>

#include "run.h"

namespace softlane::ort {
namespace {

struct Dim {
  std::int64_t size;
  /// Empty where the size is known.
  std::string symbol;
};

std::vector<Dim> dims_of(const Api& api, const Operator& op, const abi::TensorInfo* info) {
  const Dims sizes = shape_of(api, info, op.name);
  std::vector<const char*> symbols(sizes.size(), "");
  api.check(abi::GetSymbolicDimensions, info, symbols.data(), symbols.size());
  std::vector<Dim> dims;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    Dim& dim = dims.emplace_back(Dim{sizes[d], symbols[d]});
    // A dim with neither size nor name would be passed on as one of size -1.
    static std::atomic<int> unnamed = 0;
    if (dim.size < 0 && dim.symbol.empty()) dim.symbol = "softlane_" + std::to_string(unnamed++);
  }
  return dims;
}

void set_output(const Api& api, const OrtShapeInferContext* node, std::size_t output, int element,
                const std::vector<Dim>& dims) {
  std::vector<std::int64_t> sizes;
  std::vector<const char*> symbols;
  for (const Dim& dim : dims) {
    sizes.push_back(dim.size);
    symbols.push_back(dim.symbol.c_str());
  }
  const auto info = api.own(api.get<abi::TensorInfo*>(abi::CreateTensorTypeAndShapeInfo));
  api.check(abi::SetTensorElementType, info.get(), element);
  api.check(abi::SetDimensions, info.get(), sizes.data(), sizes.size());
  api.check(abi::SetSymbolicDimensions, info.get(), symbols.data(), symbols.size());
  api.check(abi::ShapeInferContext_SetOutputTypeShape, node, output, info.get());
}

bool is_unreduced(const Api& api, const OrtShapeInferContext* node) {
  const OrtOpAttr* attribute = nullptr;
  // Some releases end the text with a zero, and some do not.
  std::array<char, 8> text{};
  std::size_t size = 0;
  return api.succeeds(abi::ShapeInferContext_GetAttribute, node, "reduction", &attribute) &&
         attribute != nullptr &&
         api.succeeds(abi::ReadOpAttr, attribute, abi::kStringAttribute, text.data(),
                      text.size() - 1, &size) &&
         std::string_view(text.data()) == "none";
}

}  // namespace

int element_code(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return abi::kFloat16;
    case DType::kBFloat16:
      return abi::kBFloat16;
    case DType::kFloat32:
      return abi::kFloat32;
    case DType::kFloat64:
      return abi::kFloat64;
    default:
      return dtype == DType::kInt32 ? abi::kInt32 : abi::kInt64;
  }
}

void infer_shapes(const Variant& variant, const OrtShapeInferContext* node) {
  const Api& api = variant.api;
  const Operator& op = variant.op;
  const auto* const logits =
      api.get<abi::TensorInfo*>(abi::ShapeInferContext_GetInputTypeShape, node, op.logits);
  const int element = api.get<int>(abi::GetTensorElementType, logits);
  std::vector<Dim> dims = dims_of(api, op, logits);
  // Logits of unknown rank appear to have none.
  if (!dims.empty() && variant.required_outputs == op.outputs()) {
    set_output(api, node, op.outputs() - 1, element, dims);
  }
  if (op.result != Result::kLoss) return;
  if (!is_unreduced(api, node)) {
    set_output(api, node, 0, element, {});
  } else if (dims.size() >= 2) {
    dims.erase(dims.begin() + 1);
    set_output(api, node, 0, element, dims);
  }
}

}  // namespace softlane::ort
