#ifndef XLA_PLUGIN_RUNTIME_EXECUTABLE_H_
#define XLA_PLUGIN_RUNTIME_EXECUTABLE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/client.h"
#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/launch.h"

namespace pocketpod {

// A program that is bound to devices of a client.
class Executable {
 public:
  // A call's buffers, by parameter and then by device.
  using Arguments = std::span<Buffer* const>;

  struct Results {
    std::vector<std::unique_ptr<Buffer>> buffers;  // By result, then by device.
    std::shared_ptr<Event> done;
  };

  Executable(Client& client, std::shared_ptr<const CompiledProgram> program);

  const std::shared_ptr<const CompiledProgram>& program() const { return program_; }

  // This process's, as indices among the topology's sites. Empty if the program runs on any one.
  std::span<const int> devices() const { return devices_; }
  // Their places among all of the program's devices.
  std::span<const int> positions() const { return positions_; }

  // Never waits for an input. A call that is refused leaves all its arguments as they were.
  // Parameters in `kept` are not donated. `device` moves a one-device program there.
  Results Execute(Arguments arguments, std::span<const int64_t> kept = {},
                  std::optional<int> device = std::nullopt) const;

 private:
  Argument Gather(size_t parameter, Arguments buffers, std::span<const int> devices,
                  bool kept) const;
  // Throws unless the devices, and this machine, have room for a call.
  void CheckRoom(Arguments buffers, const std::vector<Argument>& arguments,
                 std::span<const int> devices) const;
  // Charges a call's temporaries until its `end`, and notes it in the journal.
  void RecordCall(std::span<const int> devices, const std::shared_ptr<Event>& end) const;
  // Nothing unless the program spans hosts.
  std::optional<SequencedLaunch::Spec> MakeSequencedSpec() const;
  void Submit(std::unique_ptr<Launch> launch,
              std::optional<SequencedLaunch::Spec>& sequenced) const;

  Client& client_;
  std::shared_ptr<const CompiledProgram> program_;
  std::vector<int> devices_;
  std::vector<int> positions_;
  // The other hosts that have devices of the program.
  std::vector<int> peers_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_EXECUTABLE_H_
