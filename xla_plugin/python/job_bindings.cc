#include "xla_plugin/python/job_bindings.h"

#include <pybind11/stl.h>

#include <chrono>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "xla_plugin/hosts/job.h"
#include "xla_plugin/python/closable.h"
#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/device_ownership.h"
#include "xla_plugin/runtime/launch_sequencer.h"

namespace pocketpod::python {
namespace {

using hosts::Job;
using Address = std::tuple<std::string, uint16_t, uint16_t>;

void Connect(Job& job, const std::vector<Address>& given) {
  std::vector<Job::Address> addresses;
  addresses.reserve(given.size());
  for (const auto& [ip, control_port, transfer_port] : given)
    addresses.push_back({ip, control_port, transfer_port});
  Status status;
  Interpreter::WithoutGil([&] { status = Catch([&] { job.Connect(addresses); }); });
  ThrowIfError(status);
}

std::optional<std::string> Failure(const Job& job) {
  const Status failure = job.failure();
  return failure.ok() ? std::nullopt : std::optional(failure.message);
}

py::object CurrentWait(const Job& job) {
  const std::optional<Job::Wait> wait = job.CurrentWait();
  if (!wait) return py::none();
  const std::chrono::duration<double> waited = transfer::Clock::now() - wait->since;
  return py::make_tuple(wait->hosts, wait->what, waited.count());
}

py::object Running(const LaunchSequencer& sequencer) {
  const std::optional<LaunchSequencer::Running> running = sequencer.running();
  if (!running) return py::none();
  return py::make_tuple(running->launch_number, running->peers, running->description);
}

bool Leave(Job& job, const LaunchSequencer& sequencer, int timeout_ms) {
  const std::chrono::milliseconds timeout(timeout_ms);
  bool has_left = false;
  Interpreter::WithoutGil([&] {
    const std::shared_ptr<Event> last = sequencer.last_ready();
    last->WaitFor(timeout);
    has_left = last->is_set() ? job.Leave(timeout) : !job.failure().ok();
  });
  return has_left;
}

void Post(const Job& job, int host, uint64_t topic, std::string_view bytes) {
  Interpreter::WithoutGil([&] { job.Post(host, topic, bytes); });
}

py::object Take(Job& job, std::optional<int> host, uint64_t topic, int timeout_ms) {
  std::optional<hosts::Mailbox::Message> message;
  Status status;
  Interpreter::WithoutGil([&] {
    status = Catch(
        [&] { message = job.mailbox().Take(host, topic, std::chrono::milliseconds(timeout_ms)); });
  });
  ThrowIfError(status);
  if (!message) return py::none();
  return py::make_tuple(message->host, py::bytes(message->bytes));
}

std::vector<int> OwnersOfDevices(int devices, int processes) {
  const DeviceOwnership ownership = DeviceOwnership::Of(0, processes, devices);
  std::vector<int> owners(devices);
  for (int device = 0; device < devices; ++device) owners[device] = ownership.OwnerOf(device);
  return owners;
}

// Points C's stdout at `descriptor`, and returns the previous one. freopen would replace descriptor
// 1 itself, which Python writes to as well. `_fileno` is glibc's, which jaxlib's wheels need too.
int RedirectCStdout(int descriptor) {
  flockfile(stdout);
  std::fflush(stdout);
  const int before = std::exchange(stdout->_fileno, descriptor);
  funlockfile(stdout);
  return before;
}

}  // namespace

void AddJobClasses(py::module_& module) {
  py::enum_<FailurePolicy>(module, "FailurePolicy")
      .value("ABORT_JOB", FailurePolicy::kAbortJob)
      .value("COMPARE", FailurePolicy::kCompare)
      .value("AGREED", FailurePolicy::kAgreed);

  const py::class_<Hosts, std::shared_ptr<Hosts>> base(module, "Hosts");
  py::class_<Job, Hosts, std::shared_ptr<Job>>(module, "Job")
      .def(py::init(&MakeClosable<Job, int, int, std::string, transfer::Key>))
      .def_property_readonly("address",
                             [](const Job& job) {
                               const auto& [ip, control_port, transfer_port] = job.address();
                               return Address(ip, control_port, transfer_port);
                             })
      .def("connect", Connect)
      .def("post", Post)
      .def("take", Take)
      .def("failure", Failure)
      .def("current_wait", CurrentWait)
      .def("leave", Leave)
      .def("close", Close<Job>);
  py::class_<LaunchSequencer, std::shared_ptr<LaunchSequencer>>(module, "LaunchSequencer")
      .def(py::init<std::shared_ptr<Hosts>, int64_t>())
      .def("running", Running);
  module.attr("LAUNCH_TOPIC") = hosts::Mailbox::kLaunchTopic;
  module.def("owners_of_devices", OwnersOfDevices);
  module.def("redirect_c_stdout", RedirectCStdout);
}

}  // namespace pocketpod::python
