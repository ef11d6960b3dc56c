#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "share/message.h"

/// Bytes are refused as damaged, or else are exactly the encoding of what they decode to.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace pagewell;
  const std::string input{reinterpret_cast<const char*>(data), size};
  // Behind a sound word and version too, so that most of the time goes to the fields.
  static const std::string header = share::encode({.body = share::Next{}}).substr(0, 16);
  for (const std::string& bytes : {input, header + input}) {
    try {
      if (share::encode(share::decode(bytes)) != bytes) std::abort();
    } catch (const Error& error) {
      if (error.code() != Code::damaged) std::abort();
    }
  }
  return 0;
}
