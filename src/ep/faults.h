// Puts what the device found into words.
#pragma once

#include <string>

#include "ep/steps/call.h"

namespace pagewell::ep {

/// `call` gives the node and the timeout.
std::string describe(const Fault& fault, const Call& call);

}  // namespace pagewell::ep
