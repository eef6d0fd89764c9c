#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {
namespace {

PJRT_LoadedExecutable* Load(PJRT_Client& client, std::string_view serialized,
                            std::string_view compile_options) {
  Engine& engine = client.client.runtime().engine();
  return new PJRT_LoadedExecutable(
      client, engine.Deserialize(serialized, compile_options, client.client.topology()));
}

void ExecutableDeserializeAndLoad(PJRT_Executable_DeserializeAndLoad_Args& args) {
  std::string_view options;
  if (args.overridden_serialized_compile_options != nullptr) {
    options = {args.overridden_serialized_compile_options,
               args.overridden_serialized_compile_options_size};
  }
  args.loaded_executable =
      Load(*args.client, {args.serialized_executable, args.serialized_executable_size}, options);
}

void LoadedExecutableExecute(PJRT_LoadedExecutable_Execute_Args& args) {
  PJRT_LoadedExecutable& loaded = *args.executable;
  const PJRT_ExecuteOptions& options = *args.options;
  if (loaded.deleted) throw Error(Code::kFailedPrecondition, "The executable has been deleted.");
  if (options.num_send_ops + options.num_recv_ops > 0) {
    throw Error(Code::kUnimplemented, "pocketpod has no send and recv callbacks. Use jax.debug, ",
                "jax.pure_callback or jax.experimental.io_callback.");
  }
  const size_t devices = args.num_devices;
  if (devices != (args.execute_device == nullptr ? loaded.devices.size() : 1)) {
    throw Error(Code::kInvalidArgument, "The executable runs on ", loaded.devices.size(),
                " devices, and got arguments for ", devices, ".");
  }
  std::vector<Buffer*> arguments(args.num_args * devices);
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = args.argument_lists[i % devices][i / devices]->buffer.get();
  }
  LoadedExecutable::Results results = loaded.executable.Execute(
      arguments, {options.non_donatable_input_indices, options.num_non_donatable_input_indices},
      args.execute_device == nullptr ? std::nullopt : std::optional(args.execute_device->index));

  for (size_t i = 0; i < results.buffers.size(); ++i) {
    args.output_lists[i % devices][i / devices] =
        new PJRT_Buffer{loaded.client, std::move(results.buffers[i])};
  }
  for (size_t i = 0; args.device_complete_events != nullptr && i < devices; ++i) {
    args.device_complete_events[i] = new PJRT_Event{results.done};
  }
}

const ProgramInfo& Info(const PJRT_LoadedExecutable* loaded) {
  return loaded->executable.program()->info();
}

}  // namespace

void AddLoadedExecutableFunctions(PJRT_Api& api) {
  Bind(api.PJRT_Client_Compile, [](auto& args) {
    const Client& client = args.client->client;
    args.executable = new PJRT_LoadedExecutable(
        *args.client, client.runtime().engine().Compile(ToProgramSource(args), client.topology()));
  });
  Bind(api.PJRT_Client_Load, [](auto& args) {
    args.loaded_executable = Load(*args.client, args.executable->program->Serialize(),
                                  {args.compile_options, args.compile_options_size});
  });
  Bind<ExecutableDeserializeAndLoad>(api.PJRT_Executable_DeserializeAndLoad);
  Bind<LoadedExecutableExecute>(api.PJRT_LoadedExecutable_Execute);

  Bind(api.PJRT_LoadedExecutable_Destroy, [](auto& args) { delete args.executable; });
  Bind(api.PJRT_LoadedExecutable_Delete, [](auto& args) { args.executable->deleted = true; });
  Bind(api.PJRT_LoadedExecutable_IsDeleted,
       [](auto& args) { args.is_deleted = args.executable->deleted; });

  Bind(api.PJRT_LoadedExecutable_GetExecutable, [](auto& args) {
    args.executable = new PJRT_Executable(args.loaded_executable->executable.program());
  });
  Bind(api.PJRT_LoadedExecutable_Fingerprint, [](auto& args) {
    SetOutput(Info(args.executable).fingerprint, args.executable_fingerprint,
              args.executable_fingerprint_size);
  });
  Bind(api.PJRT_LoadedExecutable_AddressableDevices, [](auto& args) {
    SetOutput(args.executable->devices, args.addressable_devices, args.num_addressable_devices);
  });
  Bind(api.PJRT_LoadedExecutable_AddressableDeviceLogicalIds, [](auto& args) {
    args.addressable_device_logical_ids = args.executable->logical_ids.data();
    args.num_addressable_device_logical_ids = args.executable->logical_ids.size();
  });
  Bind(api.PJRT_LoadedExecutable_GetDeviceAssignment, [](auto& args) {
    SetOutput(Info(args.executable).device_assignment, args.serialized_bytes,
              args.serialized_bytes_size);
    args.serialized_device_assignment = nullptr;
    args.serialized_device_assignment_deleter = KeepAlive;
  });
}

}  // namespace pocketpod::c_api

PJRT_LoadedExecutable::PJRT_LoadedExecutable(
    PJRT_Client& client, std::shared_ptr<const pocketpod::CompiledProgram> program)
    : client(client), executable(client.client, std::move(program)) {
  const int partitions = executable.program()->info().partitions;
  for (const int index : executable.devices()) devices.push_back(&client.devices[index]);
  for (const int position : executable.positions()) {
    logical_ids.push_back({.replica = position / partitions, .partition = position % partitions});
  }
}
