#include <exception>
#include <iostream>
#include <string_view>
#include <vector>

#include "conformance.h"

int main(int argc, char** argv) {
  namespace conformance = pagewell::conformance;
  using Arguments = std::vector<std::string_view>;
  const Arguments arguments(argv + 1, argv + argc);
  const bool host = arguments == Arguments{"host"};
  const std::string_view vendor = arguments.empty() ? "" : arguments[0];
  const auto vendor_rig = vendor == "cuda"     ? conformance::cuda_rig
                          : vendor == "ascend" ? conformance::ascend_rig
                                               : nullptr;
  const bool exhaust = arguments == Arguments{vendor, "--exhaust"};
  if (!host && (vendor_rig == nullptr || (!exhaust && arguments.size() != 1))) {
    std::cerr << "usage: pagewell_conformance host | cuda [--exhaust] | ascend [--exhaust]\n"
                 "  --exhaust  also take all the device's memory for a moment, which may fail other programs\n";
    return 2;
  }

  int failures = 0;
  for (const conformance::Check& check : conformance::checks()) {
    try {
      const auto rig = host ? conformance::host_rig() : vendor_rig(exhaust);
      const bool ran = conformance::run(check, *rig);
      std::cout << (ran ? "passed  " : "skipped ") << check.name << '\n' << std::flush;
    } catch (const std::exception& error) {
      ++failures;
      std::cout << "FAILED  " << check.name << ": " << error.what() << '\n' << std::flush;
    }
  }
  return failures == 0 ? 0 : 1;
}
