// The cross-host transfers extension. jaxlib calls it once for each pair of devices, with that
// pair's shards of all the arrays in one device_put.

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/shapes.h"
#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {
namespace {

int OtherDevice(const Client& client, std::span<const xla::GlobalDeviceId> ids) {
  if (std::ranges::count(ids, ids.front()) != std::ssize(ids)) {
    throw Error(Code::kUnimplemented,
                "pocketpod takes a batch of transfers for one pair of "
                "devices at a time.");
  }
  return client.IndexOfDevice(static_cast<int>(ids.front()));
}

void Send(PJRT_Transfers_PJRT_Client_CrossHostSendBuffers_Args& args) {
  if (args.num_buffers == 0) return;
  Client& client = args.client->client;
  std::vector<const Buffer*> buffers(args.num_buffers);
  for (size_t i = 0; i < buffers.size(); ++i) buffers[i] = args.buffers[i]->buffer.get();
  client.Send(buffers, OtherDevice(client, {args.dst_global_device_ids, args.num_buffers}));
  // The transfer holds the values, so the caller may delete the buffers at once.
  for (size_t i = 0; i < buffers.size(); ++i)
    args.send_events[i] = new PJRT_Event{Event::Finished()};
}

void Receive(PJRT_Transfers_PJRT_Client_CrossHostReceiveBuffers_Args& args) {
  if (args.num_shapes == 0) return;
  Client& client = args.client->client;
  std::vector<Shape> shapes;
  shapes.reserve(args.num_shapes);
  for (size_t i = 0; i < args.num_shapes; ++i) {
    shapes.push_back(ToShape(args.element_types[i], args.num_dims[i], args.shape_num_dims[i]));
  }
  const int source = OtherDevice(client, {args.src_global_device_ids, args.num_shapes});
  auto buffers = client.Receive(std::move(shapes), source, client.memory(args.device->index));
  for (size_t i = 0; i < buffers.size(); ++i) {
    args.buffers[i] = new PJRT_Buffer{*args.client, std::move(buffers[i])};
  }
}

// jaxlib falls back on the extension's older functions only if the newer ones are missing.
Status LegacyTransferError() {
  return {Code::kUnimplemented,
          "pocketpod has CrossHostSendBuffers and CrossHostReceiveBuffers, "
          "and no transfers by descriptor."};
}

}  // namespace

void AddCrossHostFunctions(PJRT_CrossHostTransfers_Extension& transfers) {
  Bind<Send>(transfers.PJRT_Transfers_PJRT_Client_CrossHostSendBuffers);
  Bind<Receive>(transfers.PJRT_Transfers_PJRT_Client_CrossHostReceiveBuffers);
  transfers.PJRT_Transfers_PJRT_Client_MakeCrossHostReceiveBuffers = [](auto* /*args*/) {
    return ToError(LegacyTransferError());
  };
  transfers.PJRT_Transfers_PJRT_Buffer_CopyToRemoteDevice = [](auto* args) {
    args->on_done.on_done(ToError(LegacyTransferError()), /*sends_were_enqueued=*/false,
                          args->on_done.user_arg);
  };
}

}  // namespace pocketpod::c_api
