#include <mutex>

#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {
namespace {

void* GetUserData(PJRT_Memory* memory, const void* key) {
  MemoryHandle& handle = MemoryHandle::Of(memory);
  const std::scoped_lock lock(handle.user_data_mutex);
  const auto found = handle.user_data.find(key);
  return found == handle.user_data.end() ? nullptr : found->second.get();
}

void SetUserData(PJRT_Memory* memory, const void* key, void* data, void (*destroy)(void*)) {
  MemoryHandle& handle = MemoryHandle::Of(memory);
  const std::scoped_lock lock(handle.user_data_mutex);
  handle.user_data[key].reset(data, destroy != nullptr ? destroy : KeepAlive<void>);
}

constexpr PJRT_Memory_FunctionTable kMemoryFunctions = {
    .struct_size = PJRT_Memory_FunctionTable_STRUCT_SIZE,
    .extension_start = nullptr,
    .instance_struct_size = sizeof(MemoryHandle),
    .get_user_data = GetUserData,
    .set_user_data = SetUserData,
};

}  // namespace

MemoryHandle::MemoryHandle(Memory& memory, PJRT_Device& device)
    : PJRT_Memory{&kMemoryFunctions},
      memory(memory),
      device(&device),
      name(device.client.description.devices[device.index].short_name + "/" +
           std::string(Name(memory.kind()))) {}

void AddMemoryFunctions(PJRT_Api& api) {
  Bind(api.PJRT_Memory_Id, [](auto& args) { args.id = MemoryHandle::Of(args.memory).memory.id(); });
  Bind(api.PJRT_Memory_Kind, [](auto& args) {
    SetOutput(Name(MemoryHandle::Of(args.memory).memory.kind()), args.kind, args.kind_size);
  });
  Bind(api.PJRT_Memory_Kind_Id, [](auto& args) {
    args.kind_id = static_cast<int>(MemoryHandle::Of(args.memory).memory.kind());
  });
  Bind(api.PJRT_Memory_DebugString, [](auto& args) {
    SetOutput(MemoryHandle::Of(args.memory).name, args.debug_string, args.debug_string_size);
  });
  Bind(api.PJRT_Memory_ToString, [](auto& args) {
    SetOutput(MemoryHandle::Of(args.memory).name, args.to_string, args.to_string_size);
  });
  Bind(api.PJRT_Memory_AddressableByDevices, [](auto& args) {
    args.devices = &MemoryHandle::Of(args.memory).device;
    args.num_devices = 1;
  });
}

}  // namespace pocketpod::c_api
