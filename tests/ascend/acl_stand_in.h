// A stand-in for Ascend's libacl_rt.so: two devices of real memory that the host cannot address, and streams that run
// their work only when somebody waits for it, the laziest order that ACL allows.
//
// A call that ACL's manual forbids, or leaves in doubt, fails and is noted as a violation.
#pragma once

#include <cstddef>

#include "driver/driver.h"

extern "C" {
/// One a line, since the last call. The text lasts until the next.
const char* acl_stand_in_violations();
/// Makes `count` calls of the function `name` fail with `code`, once `skip` have passed.
void acl_stand_in_fail(const char* name, int skip, int count, int code);
/// Pages, reservations and events.
std::size_t acl_stand_in_resources();
}

namespace pagewell::testing {

/// Puts `witness`, or nothing, behind device 0. It then stands for the hardware: it chooses the addresses and the page
/// size, holds the contents, keeps the order of streams, and fails when it likes. Any number names a stream of it.
void set_acl_witness(Driver* witness);

}  // namespace pagewell::testing
