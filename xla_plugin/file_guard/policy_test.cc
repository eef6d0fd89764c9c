// tests/file_guard_test.py has the rules as a user meets them. The tests here are about unusual
// file systems and paths.

#include "xla_plugin/file_guard/policy.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace pocketpod::file_guard {
namespace {

namespace fs = std::filesystem;

// A test sets this to alter the results of statx.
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
    start_ = Now(CLOCK_REALTIME);
    while (Now(CLOCK_REALTIME_COARSE) <= start_) std::this_thread::yield();
    id_ = PocketpodStartGuard(start_, -1);
  }
  ~PolicyTest() override {
    file_system = nullptr;
    PocketpodStopGuard();
    fs::current_path(testing::TempDir());
    fs::remove_all(folder_);
  }

  // Open and Remove return the path that the policy refuses, or an empty string if it allows the
  // call.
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
  int64_t start_ = 0;
  int id_ = -1;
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

TEST_F(PolicyTest, TheJournalHasEachNameThatTheRunMakesOrAdoptsOnceAndNoCache) {
  std::ofstream("journal").close();
  PocketpodKeepJournal(AT_FDCWD, "journal");
  for (const char* name : {"new", "step_1/weights", "new", ".lockfile"}) Open(name);
  PocketpodAdopt(AT_FDCWD, "step_1/weights");
  EXPECT_EQ(Open("step_1/weights"), "");

  std::ifstream journal("journal");
  std::vector<std::string> names;
  for (std::string name; std::getline(journal, name, '\0');) names.push_back(name);
  EXPECT_EQ(names, (std::vector<std::string>{folder_ / "new", weights_}));
}

TEST_F(PolicyTest, WhatIsNoFileIsLeftToTheSystem) {
  for (const std::string& name : {std::string(), std::string("none/weights"), std::string("/none"),
                                  std::string(3 * size_t{PATH_MAX}, 'x')}) {
    EXPECT_EQ(Open(name), "");
    EXPECT_EQ(Remove(name), "");
  }
}

TEST_F(PolicyTest, WithoutBirthTimesAFileStaysOldWhenAnotherProcessAppendsToIt) {
  file_system = [](struct statx& info) { info.stx_mask &= ~STATX_BTIME; };
  const auto append = [&] {
    PocketpodStopGuard();
    const bool has_joined = PocketpodStartGuard(start_, id_) == id_;
    const bool is_allowed = Open(weights_, O_WRONLY | O_APPEND).empty();
    std::ofstream(weights_, std::ios::app) << ", and more";
    _exit(has_joined && is_allowed ? 0 : 1);
  };
  EXPECT_EXIT(append(), testing::ExitedWithCode(0), "");
  EXPECT_EQ(Remove(weights_), weights_);
  EXPECT_EQ(Open(weights_), weights_);
}

TEST_F(PolicyTest, AnotherRunsIdIsNotJoined) {
  EXPECT_NE(PocketpodStartGuard(start_ + 1, id_), id_);
}

TEST_F(PolicyTest, TheGuardNeedsNoDescriptor) {
  const auto remove = [&] {
    const rlimit none = {0, 0};
    setrlimit(RLIMIT_NOFILE, &none);
    _exit(Remove(weights_) == weights_ && !Remove("step_1").empty() ? 0 : 1);
  };
  EXPECT_EXIT(remove(), testing::ExitedWithCode(0), "");
}

TEST_F(PolicyTest, AFileStaysNewOnAServerWhoseClockIsLate) {
  file_system = [](struct statx& info) { info.stx_btime.tv_sec = info.stx_ctime.tv_sec -= 60; };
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
                            struct statx* info);
extern "C" int __wrap_statx(int folder, const char* name, int flags, unsigned mask,
                            struct statx* info) {
  const int result = __real_statx(folder, name, flags, mask, info);
  if (result == 0 && file_system) file_system(*info);
  return result;
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pocketpod::file_guard
