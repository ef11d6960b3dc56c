// A ledger of a test's own, and members that stand for processes.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "ledger/member.h"

namespace pagewell::testing {

/// Names a new state folder while it lives.
class StateFolder {
 public:
  StateFolder() {
    std::string name = std::filesystem::temp_directory_path() / "pagewell-state-XXXXXX";
    path = mkdtemp(name.data());
    if (const char* const outer = std::getenv("PAGEWELL_STATE_DIR")) before_ = outer;
    setenv("PAGEWELL_STATE_DIR", path.c_str(), 1);
  }
  StateFolder(const StateFolder&) = delete;
  StateFolder& operator=(const StateFolder&) = delete;
  ~StateFolder() {
    setenv("PAGEWELL_STATE_DIR", before_.c_str(), 1);
    // A running steward would put its ledger back in a folder that is being emptied.
    std::error_code ignored;
    std::filesystem::rename(path, path + "-gone", ignored);
    std::filesystem::remove_all(path + "-gone", ignored);
  }

  std::string path;

 private:
  std::string before_;
};

inline constexpr Bytes test_device_total = 100_MiB;

/// Stands for a process.
struct Process : ledger::Member {
  explicit Process(Bytes budget = 0_B)
      : Member{{.uuid = "GPU-test", .total = test_device_total}, true, ledger::new_identity()} {
    reserve(budget, ledger::new_identity());
  }
  void pause(Bytes size) {
    give(size);
    note_paused(size);
  }
  /// After a grant.
  void resume(Bytes size) {
    recall(size, 0_B);
    EXPECT_TRUE(take(size));
    note_paused(0_B);
    stop_waiting();
  }
  /// Takes `size` and pauses it.
  void lend(Bytes size) {
    EXPECT_TRUE(take(size));
    pause(size);
  }
};

class Ledger : public ::testing::Test {
 protected:
  [[nodiscard]] std::string file() const { return folder.path + "/ledger-GPU-test.v4"; }
  void overwrite(std::streamoff offset, std::string_view bytes) const { std::fstream{file()}.seekp(offset) << bytes; }

  StateFolder folder;
};

}  // namespace pagewell::testing
