// The whole library, for programs that link softlane::softlane.
#pragma once

#include "softlane/autograd.h"
#include "softlane/decoding.h"
#include "softlane/distillation.h"
#include "softlane/head.h"
#include "softlane/nn.h"
#include "softlane/ops.h"
#include "softlane/optim.h"
#include "softlane/tensor.h"
