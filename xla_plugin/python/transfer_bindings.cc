#include "xla_plugin/python/transfer_bindings.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include <chrono>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/python/closable.h"
#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/python/transfer_arrays.h"
#include "xla_plugin/python/transfer_secrets.h"
#include "xla_plugin/runtime/scoped_hooks.h"
#include "xla_plugin/transfer/peer.h"
#include "xla_plugin/transfer/server.h"

namespace pocketpod::python {
namespace {

using transfer::Peer;
using transfer::Secret;
using transfer::Server;
using Seconds = std::optional<double>;

std::optional<transfer::Duration> ToDuration(Seconds seconds) {
  if (!seconds) return std::nullopt;
  return std::chrono::ceil<transfer::Duration>(std::chrono::duration<double>(*seconds));
}

transfer::Deadline ToDeadline(Seconds seconds) {
  return seconds ? transfer::Clock::now() + ToDuration(seconds).value_or(transfer::Duration())
                 : transfer::kNever;
}

std::shared_ptr<LeafSpec> MakeLeafSpec(std::string dtype, const std::string& element_type,
                                       std::vector<int64_t> dims,
                                       const std::vector<int64_t>& tile_dims,
                                       std::vector<int64_t> tiles,
                                       std::unordered_map<int, size_t> slot_of_device) {
  const ElementType type = ElementType::Named(element_type);
  transfer::Spec spec = {std::move(dtype), type.bytes(), std::move(dims), tile_dims,
                         std::move(tiles)};
  transfer::Validate({std::string(1, '\0'), "", {spec}, {0}});
  return std::make_shared<LeafSpec>(std::move(spec), Shape(type, tile_dims),
                                    std::move(slot_of_device));
}

std::shared_ptr<Server> MakeServer(std::string host, uint16_t port, Secret secret, bool local) {
  Server::Options options = {{std::move(host), port}, std::move(secret), local};
  std::shared_ptr<Server> server;
  Status status;
  Interpreter::WithoutGil(
      [&] { status = Catch([&] { server = MakeClosable<Server>(std::move(options)); }); });
  ThrowIfError(status);
  return server;
}

bool AwaitPulled(const Server& server, uint64_t uuid, double seconds) {
  std::optional<Status> final_status;
  Interpreter::WithoutGil([&] { final_status = server.offers().Await(uuid, ToDeadline(seconds)); });
  ThrowIfError(final_status.value_or(Status()));
  return final_status.has_value();
}

std::shared_ptr<Peer> MakePeer(std::string name, const std::vector<std::string>& hosts,
                               uint16_t port, Secret secret, bool local, size_t streams,
                               int64_t chunk_bytes) {
  std::vector<transfer::Endpoint> endpoints;
  endpoints.reserve(hosts.size());
  for (const std::string& host : hosts) endpoints.push_back({host, port});
  // The main thread is most likely stuck in a wait by then, so this does not go through Python.
  const auto warn = [](const std::string& text) {
    std::fprintf(stderr, "pocketpod: %s\n", text.c_str());
  };
  return MakeClosable<Peer>(Peer::Options{std::move(name), std::move(endpoints), std::move(secret),
                                          local, streams, chunk_bytes, warn});
}

std::optional<std::string> Link(const Peer& peer) {
  const Peer::Link link = peer.link();
  if (link == Peer::Link::kNone) return std::nullopt;
  return link == Peer::Link::kLocal ? "local" : "tcp";
}

}  // namespace

void AddTransferClasses(py::module_& module) {
  AddSecretClasses(module);
  module.attr("TRANSFER_PROTOCOL_VERSION") = transfer::kProtocolVersion;
  module.attr("MARKER_BYTES") = ScopedUploadRedirect::kMarkerBytes;
  py::class_<Allocator, std::shared_ptr<Allocator>>(module, "Allocator").def(py::init());
  py::class_<BlockRecycler, std::shared_ptr<BlockRecycler>>(module, "BlockRecycler")
      .def(py::init(&MakeClosable<BlockRecycler, const std::shared_ptr<Allocator>&>))
      .def("close", Close<BlockRecycler>);
  py::class_<LeafSpec, std::shared_ptr<LeafSpec>>(module, "LeafSpec").def(py::init(&MakeLeafSpec));
  py::class_<Tree, std::shared_ptr<Tree>>(module, "Tree")
      .def(py::init<std::string, std::string, decltype(Tree::specs), decltype(Tree::leaves)>());
  py::class_<Outgoing>(module, "Outgoing")
      .def(py::init<std::shared_ptr<Tree>, std::shared_ptr<Allocator>>())
      .def("share", &Outgoing::Share)
      .def("copy", &Outgoing::Copy)
      .def("fail", &Outgoing::Fail);
  py::class_<Incoming>(module, "Incoming")
      .def(py::init<std::shared_ptr<Tree>, BlockRecycler&>())
      .def("redirect_uploads", &Incoming::RedirectUploads)
      .def("wait", &Incoming::Wait)
      .def("tile", &Incoming::Tile);
  py::class_<Server, std::shared_ptr<Server>>(module, "Server")
      .def(py::init(&MakeServer))
      .def_property_readonly("port", &Server::port)
      .def("offer",
           [](const Server& server, uint64_t uuid, const Outgoing& outgoing, Seconds timeout) {
             server.offers().Add(uuid, outgoing.offer(), ToDeadline(timeout));
           })
      .def("cancel",
           [](const Server& server, uint64_t uuid) { return server.offers().Withdraw(uuid); })
      .def("await_pulled", AwaitPulled)
      .def("close", Close<Server>);
  py::class_<Peer, std::shared_ptr<Peer>>(module, "Peer")
      .def(py::init(&MakePeer))
      .def_property_readonly("link", Link)
      .def_property_readonly("is_idle", &Peer::is_idle)
      .def("pull",
           [](Peer& peer, uint64_t uuid, Incoming& incoming, Seconds timeout) {
             return peer.Start(incoming.ToPull(uuid, ToDuration(timeout)));
           })
      .def("cancel", &Peer::Abort)
      .def("close_when_idle", &Peer::CloseWhenIdle)
      .def("close", Close<Peer>);
}

}  // namespace pocketpod::python
