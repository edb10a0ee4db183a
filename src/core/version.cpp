#include "softlane/config.h"

std::string_view softlane::version() { return SOFTLANE_VERSION; }
