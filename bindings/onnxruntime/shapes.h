// Shape inference.
#pragma once

#include "operators.h"

namespace softlane::ort {

/// ONNX Runtime's code for the type.
int element_code(DType dtype);

void infer_shapes(const Variant& variant, const OrtShapeInferContext* node);

}  // namespace softlane::ort
