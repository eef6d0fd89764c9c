// The interface between the plugin, which owns the objects behind JAX's handles, and the engine,
// which compiles and runs programs. Any thread may make any call, and failures throw Error.

#ifndef XLA_PLUGIN_RUNTIME_ENGINE_H_
#define XLA_PLUGIN_RUNTIME_ENGINE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/hosts.h"
#include "xla_plugin/runtime/launch_trace.h"
#include "xla_plugin/runtime/memory.h"
#include "xla_plugin/runtime/out_of_memory.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"
#include "xla_plugin/runtime/tiling.h"
#include "xla_plugin/topology/topology.h"

namespace pocketpod {

// A parameter or a result of a program, as each device sees it.
struct ArraySpec {
  std::shared_ptr<const Shape> shape;
  MemoryKind memory_kind = MemoryKind::kDevice;
  ArrayLayoutId layout_id = kPluginMemory;
  // Set if the program is folded, and so works on the whole array instead of per-device shards.
  std::shared_ptr<const Tiling> tiling = nullptr;
  // Whether a result takes over this parameter's memory.
  bool donated = false;
  // Whether this parameter is too big for dry mode to use its values.
  bool skipped = false;
  // The size of the whole array, of which `shape` is one shard.
  int64_t global_bytes = 0;
  // The name of this result in messages.
  std::shared_ptr<const std::string> name = nullptr;
};

// A program's memory use on each device, as in `compiled.memory_analysis()`.
struct MemoryUse {
  int64_t code = 0;
  int64_t arguments = 0;
  int64_t outputs = 0;
  int64_t aliased = 0;
  int64_t temporaries = 0;
};

// All that JAX may ask about a program. It is plain data because jaxlib asks while it holds locks
// that calling the engine could deadlock with.
struct ProgramInfo {
  std::string name;
  std::string fingerprint;
  int replicas = 1;
  int partitions = 1;
  int devices() const { return replicas * partitions; }
  // The ids are ordered by replica, then by partition. Empty if the program runs on any one device.
  std::vector<int> device_ids;
  std::vector<ArraySpec> parameters;
  std::vector<ArraySpec> results;
  // Whether the program has host callbacks, or CompiledProgram::Run may block until the run ends.
  bool may_block = false;
  // Whether the program takes and returns uncomputed arrays.
  bool is_dry = false;
  // The index under which RunStats counts the program's calls, or negative if it does not.
  int stats_index = -1;
  // Whether Engine::NoteCall is told of each call.
  bool is_watched = false;
  // How long a call takes on the pod. It is set only if the program runs in real time.
  std::optional<double> pod_seconds;
  bool has_callbacks = false;

  // A program that spans hosts has a fingerprint that they compare, and an origin for messages,
  // such as ", traced at train.py:41".
  std::string cross_host_fingerprint;
  std::string origin;
  FailurePolicy failure_policy = FailurePolicy::kAbortJob;

  std::map<std::string, float> costs;
  MemoryUse device_memory;
  MemoryUse host_memory;
  int64_t peak_bytes = 0;
  // The memory that a run really allocates in this process.
  int64_t machine_bytes = 0;

  // Serialized XLA messages, which the plugin only passes on.
  std::string compile_options;
  std::string device_assignment;
  std::string hlo_module_with_config;
  std::vector<std::string> parameter_shardings;
  std::vector<std::string> result_shardings;
};

// An argument in plugin memory, as dense row-major arrays of one size.
struct HostArrays {
  // There is one array for each local device. A folded program gets only the whole array.
  std::vector<View> arrays;
  int64_t bytes = 0;
  // Empty unless replicas differ, which leaves a folded program no whole array to take. It then
  // gets a stack of the shards, and this holds each device's index in the stack.
  std::vector<int> stacking;
};

// A handle for awaiting a run that the engine has accepted.
class Completion {
 public:
  virtual ~Completion() = default;

  // Returns when the run has ended, and throws if it failed.
  virtual void Wait() = 0;
};

// A program that the engine has compiled. A LoadedExecutable binds it to devices.
class CompiledProgram {
 public:
  struct Started {
    std::vector<std::unique_ptr<Contents>> results;
    // Null if the run has already succeeded.
    std::unique_ptr<Completion> completion;
  };

  explicit CompiledProgram(ProgramInfo info) : info_(std::move(info)) {}
  virtual ~CompiledProgram() = default;

  const ProgramInfo& info() const { return info_; }

  virtual std::string Serialize() const = 0;

  // Returns an engine array that any parameter with this one's layout id accepts. The array may
  // keep the views and read them in place, but never writes to them, even when it is donated.
  virtual std::unique_ptr<Contents> Import(int parameter, const HostArrays& host) const = 0;

  // Starts a run, which consumes the donated arguments. Each argument has its parameter's layout id
  // or comes from Import. If one is a stack, the results may have other layout ids than their
  // ArraySpecs. Unless the engine is `idle`, other runs are in flight and may still be computing
  // the arguments. A dry program gets null for an uncomputed argument.
  virtual Started Run(std::span<const Contents* const> arguments, bool idle) const = 0;

 private:
  ProgramInfo info_;
};

// The inputs of a compilation, as PJRT passes them.
struct ProgramSource {
  std::string_view format;
  std::string_view code;
  std::string_view compile_options;
};

class Engine {
 public:
  virtual ~Engine() = default;

  // Compiles a program that runs on the attached `pod`.
  virtual std::shared_ptr<const CompiledProgram> Compile(const ProgramSource& source,
                                                         const Topology& pod) = 0;

  // Compiles for a `pod` that is not attached. The program can be inspected and serialized only.
  virtual std::shared_ptr<const CompiledProgram> CompileOnly(const ProgramSource& source,
                                                             const Topology& pod) = 0;

  // Loads either kind of program for the attached `pod`. `compile_options` replace the stored ones
  // unless they are empty.
  virtual std::shared_ptr<const CompiledProgram> Deserialize(std::string_view bytes,
                                                             std::string_view compile_options,
                                                             const Topology& pod) = 0;

  // Returns the user's source line on this thread, as in ", called at train.py:52", or "". Each
  // launch that spans hosts calls this, and it throws if this thread may not make such a launch.
  virtual std::string CallSite() = 0;

  // Notes a call of a watched program, on the thread that has just dispatched it. Before the call,
  // its first device held `array_bytes`. `wait` returns when the call ends, or throws its error.
  virtual void NoteCall(int stats_index, int64_t array_bytes,
                        const std::function<void()>& wait) = 0;

  // Returns a message that says what takes up the memory, and what to do.
  virtual std::string Explain(const OutOfMemoryInfo& info) = 0;

  // Returns a serialized XSpace with the estimated ops of the traced launches.
  virtual std::string Profile(const LaunchTrace& trace) = 0;

  // Warns the user, or throws, before zeros are read in place of an uncomputed array. uncomputed.h
  // defines `is_large`.
  virtual void AllowUncomputedRead(bool is_large, Reader reader) = 0;

  // Throws if the user has interrupted the calling thread, as with Ctrl-C.
  virtual void CheckInterrupt() = 0;

  // Calls the blocking `wait` after releasing any lock that the engine needs, such as the GIL.
  virtual void WhileUnlocked(const std::function<void()>& wait) = 0;

  // Returns whether the calling thread might wait for a read while it still holds such a lock.
  virtual bool CallerMayWaitLocked() const = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_ENGINE_H_
