#pragma once

#include <memory>
#include <string>

#include "acl_stand_in.h"
#include "driver/drivers.h"
#include "support/fake_device.h"
#include "support/require.h"

namespace pagewell::testing {

/// While it lives, Ascend device 0 is `device` behind the stand-in for ACL: the stand-in holds the driver to ACL's
/// rules, and the fake device follows contents and order and injects the faults.
class AclBridge {
 public:
  explicit AclBridge(FakeDevice& device) : witness_{device.open_driver()} {
    acl_stand_in_violations();
    set_acl_witness(witness_.get());
  }
  AclBridge(const AclBridge&) = delete;
  AclBridge& operator=(const AclBridge&) = delete;
  ~AclBridge() { set_acl_witness(nullptr); }

  static void require_no_violation() {
    const std::string violations = acl_stand_in_violations();
    require(violations.empty(), violations);
  }

 private:
  std::unique_ptr<Driver> witness_;
};

}  // namespace pagewell::testing
