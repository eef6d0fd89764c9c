#include "xla_plugin/hosts/control_connections.h"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/hosts/job.h"
#include "xla_plugin/transfer/relay.h"

namespace pocketpod::hosts {
namespace {

constexpr transfer::Key kKey = {1, 2};

TEST(ControlConnections, AnAlteredFrameAbortsTheJobOnBothHostsAndSaysWhy) {
  Job first(0, 2, "127.0.0.1", kKey);
  Job second(1, 2, "127.0.0.1", kKey);
  // This byte is in the first frame after the Greeting and the Welcome.
  const transfer::Relay relay(first.address().control_port, {{0, false, 60 + 52 + 30}});
  std::vector addresses = {first.address(), second.address()};
  addresses[0].control_port = relay.port();
  {
    const std::jthread connecting([&] { first.Connect(addresses); });
    second.Connect(addresses);
  }
  const Status status = first.Rendezvous(std::vector{1}, {"step", "jit_step"})->Wait();
  for (const Status& each : {status, second.failure()}) {
    EXPECT_TRUE(IsError(each, Code::kUnauthenticated,
                        "Host 1 has lost host 0. A frame failed authentication"));
  }
}

TEST(ControlConnections, NeitherAnotherKeyNorAnotherPortOfTheJobWillDo) {
  Job first(0, 2, "127.0.0.1", kKey);
  Job second(1, 2, "127.0.0.1", kKey);
  const std::vector addresses = {first.address(), second.address()};
  const std::jthread connecting([&] { first.Connect(addresses); });

  Job stranger(1, 2, "127.0.0.1", {1, 3});
  EXPECT_ERROR(stranger.Connect(addresses), Code::kUnauthenticated, "cannot reach host 0");

  std::vector misled = addresses;
  misled[0].control_port = misled[0].transfer_port;
  EXPECT_ERROR(second.Connect(misled), Code::kUnauthenticated, "cannot reach host 0");
  second.Connect(addresses);
}

TEST(ControlConnections, AConnectionThatIsLedToAnotherHostFails) {
  ControlConnections first("127.0.0.1", kKey);
  ControlConnections second("127.0.0.1", kKey);
  ControlConnections third("127.0.0.1", kKey);
  const ControlConnections::Listener deaf = {[](int, const transfer::Frame&) {},
                                             [](int, const Status&) {}};
  const std::vector<transfer::Endpoint> right = {
      {"127.0.0.1", first.port()}, {"127.0.0.1", second.port()}, {"127.0.0.1", third.port()}};
  const std::jthread first_connecting([&] { first.Connect(0, right, deaf); });
  const std::jthread second_connecting([&] { second.Connect(1, right, deaf); });
  const std::vector swapped = {right[1], right[0], right[2]};
  EXPECT_ERROR(third.Connect(2, swapped, deaf), Code::kUnauthenticated, "cannot reach host 0");
  third.Connect(2, right, deaf);
}

}  // namespace
}  // namespace pocketpod::hosts
