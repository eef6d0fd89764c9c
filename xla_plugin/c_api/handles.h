// The structs that PJRT leaves opaque. Each holds a runtime object, and the arrays and strings that
// PJRT's getters return, since those must live as long as the handle.
//
// A handle that PJRT's caller owns is made with `new`, and deleted by its _Destroy function.

#ifndef XLA_PLUGIN_C_API_HANDLES_H_
#define XLA_PLUGIN_C_API_HANDLES_H_

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xla/pjrt/c/pjrt_c_api.h"
#include "xla_plugin/c_api/named_values.h"
#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/client.h"
#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/loaded_executable.h"
#include "xla_plugin/runtime/transfer_manager.h"
#include "xla_plugin/topology/topology.h"

namespace pocketpod::c_api {

inline constexpr std::string_view kPlatformName = "pocketpod";
inline constexpr std::string_view kPlatformVersion = "pocketpod";

// Owns handles at stable addresses, and the array of pointers to them that PJRT's getters return.
template <typename Handle, typename Pointer = Handle*>
class HandleList {
 public:
  template <typename... Args>
  Handle& Add(Args&&... args) {
    Handle& handle = handles_.emplace_back(std::forward<Args>(args)...);
    pointers_.push_back(&handle);
    return handle;
  }

  Handle& operator[](size_t index) { return handles_[index]; }
  const Pointer* data() const { return pointers_.data(); }
  Pointer* data() { return pointers_.data(); }
  size_t size() const { return pointers_.size(); }

 private:
  std::deque<Handle> handles_;
  std::vector<Pointer> pointers_;
};

// Lists strings that live elsewhere as the parallel arrays that PJRT expects.
struct StringList {
  void Add(std::string_view text) {
    starts.push_back(text.data());
    sizes.push_back(text.size());
  }

  std::vector<const char*> starts;
  std::vector<size_t> sizes;
};

// PJRT_Memory is not opaque: it is the first part of the plugin's own struct.
struct MemoryHandle : PJRT_Memory {
  MemoryHandle(Memory& memory, PJRT_Device& device);

  static MemoryHandle& Of(PJRT_Memory* memory) { return *static_cast<MemoryHandle*>(memory); }

  Memory& memory;
  PJRT_Device* device;
  std::string name;
  std::mutex user_data_mutex;
  std::map<const void*, std::shared_ptr<void>> user_data;
};

}  // namespace pocketpod::c_api

struct PJRT_Event {
  std::shared_ptr<pocketpod::Event> event;
};

struct PJRT_MemoryDescription {
  pocketpod::MemoryKind kind;
};

struct PJRT_DeviceDescription {
  PJRT_DeviceDescription(const pocketpod::Topology& topology, const pocketpod::Site& site,
                         int process_index);

  int id;
  int process_index;
  std::string_view kind;
  std::string short_name;
  std::string long_name;
  pocketpod::c_api::NamedValues attributes;
};

struct PJRT_TopologyDescription {
  // An attached pod passes `ownership`, which gives each device's process index. In any other pod,
  // a device's process index is its host.
  explicit PJRT_TopologyDescription(
      std::shared_ptr<const pocketpod::Topology> pod,
      std::optional<pocketpod::DeviceOwnership> ownership = std::nullopt);

  std::shared_ptr<const pocketpod::Topology> topology;
  pocketpod::c_api::HandleList<PJRT_DeviceDescription> devices;
  pocketpod::c_api::NamedValues attributes;
  std::string serialized;
};

struct PJRT_Device {
  PJRT_Device(PJRT_Client& client, int index) : client(client), index(index) {}

  PJRT_Client& client;
  int index;
};

struct PJRT_Client {
  PJRT_Client(const pocketpod::TopologySpec& spec, const pocketpod::Client::Limits& limits);

  pocketpod::Client client;
  PJRT_TopologyDescription description;
  pocketpod::c_api::HandleList<PJRT_Device> devices;
  pocketpod::c_api::HandleList<pocketpod::c_api::MemoryHandle, PJRT_Memory*> memories;
};

struct PJRT_Buffer {
  PJRT_Client& client;
  std::unique_ptr<pocketpod::Buffer> buffer;
};

struct PJRT_AsyncHostToDeviceTransferManager {
  PJRT_Device& device;
  pocketpod::TransferManager manager;
};

struct PJRT_Layouts_MemoryLayout {
  explicit PJRT_Layouts_MemoryLayout(const pocketpod::Shape& shape);

  std::string text;
};

struct PJRT_Executable {
  // Describes the program's parameters or its results as the arrays that PJRT's getters return.
  struct ArrayMetadata {
    ArrayMetadata(const std::vector<pocketpod::ArraySpec>& specs,
                  const std::vector<std::string>& shardings);

    std::vector<PJRT_Buffer_Type> types;
    std::vector<int64_t> dims;
    std::vector<size_t> ranks;
    pocketpod::c_api::StringList memory_kinds;
    pocketpod::c_api::StringList shardings;
    pocketpod::c_api::HandleList<PJRT_Layouts_MemoryLayout> layouts;
  };

  explicit PJRT_Executable(std::shared_ptr<const pocketpod::CompiledProgram> program);

  std::shared_ptr<const pocketpod::CompiledProgram> program;
  const pocketpod::ProgramInfo& info;
  ArrayMetadata parameters;
  ArrayMetadata results;
  pocketpod::c_api::NamedValues costs;
};

struct PJRT_SerializedExecutable {
  std::string bytes;
};

struct PJRT_LoadedExecutable {
  PJRT_LoadedExecutable(PJRT_Client& client,
                        std::shared_ptr<const pocketpod::CompiledProgram> program);

  PJRT_Client& client;
  pocketpod::LoadedExecutable executable;
  std::vector<PJRT_Device*> devices;
  std::vector<PJRT_LogicalDeviceIds> logical_ids;
  std::atomic<bool> deleted = false;
};

#endif  // XLA_PLUGIN_C_API_HANDLES_H_
