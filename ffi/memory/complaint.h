// A failure in words.
#pragma once

#include <string>

#include "device/workspace.h"

namespace moe {

std::string explain(Verdict verdict, int rank, double timeout_seconds);

}  // namespace moe
