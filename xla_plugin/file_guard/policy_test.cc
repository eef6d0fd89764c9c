// tests/file_guard_test.py has the rules as a user meets them. These are about unusual file systems
// and paths.

#include "xla_plugin/file_guard/policy.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <thread>

namespace pocketpod::file_guard {
namespace {

namespace fs = std::filesystem;

// Changes what the file system says of a file.
std::function<void(struct statx&)> file_system;

int64_t Now(clockid_t clock) {
  timespec now = {};
  clock_gettime(clock, &now);
  return (now.tv_sec * 1'000'000'000) + now.tv_nsec;
}

class PolicyTest : public testing::Test {
 protected:
  PolicyTest() {
    fs::create_directories(folder_ / "step_1");
    fs::current_path(folder_);
    std::ofstream("step_1/weights") << "real";
    const int64_t start = Now(CLOCK_REALTIME);
    while (Now(CLOCK_REALTIME_COARSE) <= start) std::this_thread::yield();
    PocketpodGuardSince(start);
  }
  ~PolicyTest() override {
    file_system = nullptr;
    PocketpodGuardSince(0);
    fs::current_path(testing::TempDir());
    fs::remove_all(folder_);
  }

  // These return the file that is refused, or nothing.
  static std::string Open(const std::string& name, int flags = O_WRONLY | O_TRUNC) {
    Refusal refusal = {};
    PocketpodRefusesOpen(AT_FDCWD, name.c_str(), flags, &refusal);
    return refusal.file.data();
  }
  static std::string Remove(const std::string& name) {
    Refusal refusal = {};
    PocketpodRefusesRemoval(AT_FDCWD, name.c_str(), "delete", &refusal);
    return refusal.file.data();
  }

  const fs::path folder_ = fs::canonical(testing::TempDir()) / std::to_string(getpid());
  const std::string weights_ = folder_ / "step_1/weights";
};

TEST_F(PolicyTest, EverySpellingOfAPathNamesTheSameFile) {
  fs::create_directory_symlink("step_1", "latest");
  for (const std::string& name : {weights_, std::string("./latest/../step_1//weights")}) {
    EXPECT_EQ(Open(name), weights_);
    EXPECT_EQ(Remove(name), weights_);
  }
  EXPECT_EQ(Remove("."), weights_);
  EXPECT_EQ(Remove("latest/"), weights_);
  EXPECT_EQ(Remove("latest"), "");  // The link is new.
}

TEST_F(PolicyTest, WhatIsNoFileIsLeftToTheSystem) {
  for (const std::string& name : {std::string(), std::string("none/weights"), std::string("/none"),
                                  std::string(3 * size_t{PATH_MAX}, 'x')}) {
    EXPECT_EQ(Open(name), "");
    EXPECT_EQ(Remove(name), "");
  }
}

TEST_F(PolicyTest, WithoutBirthTimesAFileStaysOldWhenItIsAppendedTo) {
  file_system = [](struct statx& facts) { facts.stx_mask &= ~STATX_BTIME; };
  EXPECT_EQ(Open(weights_, O_WRONLY | O_APPEND), "");
  std::ofstream(weights_, std::ios::app) << ", and more";
  EXPECT_EQ(Remove(weights_), weights_);
  // That is not forgotten over more new files than the guard can remember.
  for (int i = 0; i < 300'000; ++i) ASSERT_EQ(Open(std::to_string(i)), "");
  EXPECT_EQ(Remove(weights_), weights_);
}

TEST_F(PolicyTest, AFileStaysNewOnAServerWhoseClockIsLate) {
  file_system = [](struct statx& facts) { facts.stx_btime.tv_sec = facts.stx_ctime.tv_sec -= 60; };
  EXPECT_EQ(Open("draft"), "");
  std::ofstream("draft") << "new";
  EXPECT_EQ(Open("draft"), "");
  EXPECT_EQ(Remove("draft"), "");
}

TEST_F(PolicyTest, LiftingTheGuardFreesOnlyThatThread) {
  EXPECT_FALSE(PocketpodLiftGuard(true));
  EXPECT_EQ(Open(weights_), "");
  std::jthread([&] { EXPECT_EQ(Open(weights_), weights_); }).join();
  EXPECT_TRUE(PocketpodLiftGuard(false));
  EXPECT_EQ(Open(weights_), weights_);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap asks for these names.
extern "C" int __real_statx(int folder, const char* name, int flags, unsigned mask,
                            struct statx* facts);
extern "C" int __wrap_statx(int folder, const char* name, int flags, unsigned mask,
                            struct statx* facts) {
  const int result = __real_statx(folder, name, flags, mask, facts);
  if (result == 0 && file_system) file_system(*facts);
  return result;
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pocketpod::file_guard
