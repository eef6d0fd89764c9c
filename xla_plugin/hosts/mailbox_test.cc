#include "xla_plugin/hosts/mailbox.h"

#include <gtest/gtest.h>

#include <chrono>
#include <optional>
#include <string>
#include <thread>

#include "xla_plugin/base/testing.h"

namespace pocketpod::hosts {
namespace {

constexpr uint64_t kReads = 1;
constexpr std::chrono::seconds kLong(60);

std::string Take(Mailbox& mailbox, std::optional<int> host, uint64_t topic) {
  return mailbox.Take(host, topic, {}).value_or(Mailbox::Message{0, "nothing"}).bytes;
}

TEST(Mailbox, JoinsPartsByHostAndTopicAndKeepsTheOrder) {
  Mailbox mailbox(3);
  mailbox.Add(1, {kReads, 0, "fi"});
  mailbox.Add(2, {kReads, 1, "other host"});
  mailbox.Add(1, {kReads + 1, 1, "other topic"});
  EXPECT_EQ(Take(mailbox, 1, kReads), "nothing");
  mailbox.Add(1, {kReads, 1, "rst"});
  mailbox.Add(1, {kReads, 1, "second"});
  EXPECT_EQ(Take(mailbox, 1, kReads), "first");
  EXPECT_EQ(Take(mailbox, std::nullopt, kReads), "other host");
  EXPECT_EQ(Take(mailbox, std::nullopt, kReads), "second");
  EXPECT_EQ(Take(mailbox, 1, kReads + 1), "other topic");
}

TEST(Mailbox, AHostsMessagesOutliveItsConnection) {
  Mailbox mailbox(3);
  mailbox.Add(1, {kReads, 1, "last"});
  mailbox.NoteDisconnect(1);
  EXPECT_EQ(Take(mailbox, 1, kReads), "last");
  EXPECT_ERROR(Take(mailbox, 1, kReads), Code::kUnavailable, "Host 1 has ended");
  EXPECT_EQ(Take(mailbox, std::nullopt, kReads), "nothing");
  mailbox.NoteDisconnect(2);
  EXPECT_ERROR(Take(mailbox, std::nullopt, kReads), Code::kUnavailable, "All hosts have ended");
}

TEST(Mailbox, AFailedJobEndsTheWaitOfALaunchButNotOfARead) {
  Mailbox mailbox(2);
  const std::jthread failing([&] { mailbox.NoteFailure({Code::kAborted, "Host 5 has exited."}); });
  EXPECT_ERROR(mailbox.Take(1, Mailbox::kLaunchTopic, kLong), Code::kAborted, "Host 5");
  EXPECT_EQ(Take(mailbox, 1, kReads), "nothing");
}

}  // namespace
}  // namespace pocketpod::hosts
