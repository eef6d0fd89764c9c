// The line between the plugin, which owns what JAX holds handles to, and whatever compiles and
// computes. Every call may come from any thread, and reports failure by throwing Error.

#ifndef XLA_PLUGIN_RUNTIME_ENGINE_H_
#define XLA_PLUGIN_RUNTIME_ENGINE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
  // Set if the program is folded, and so has the array whole and not in a piece for each device.
  std::shared_ptr<const Tiling> tiling = nullptr;
  // For a parameter: whether a result takes over its memory.
  bool donated = false;
  // For a parameter in dry mode: whether it is too big for its values to be used.
  bool skipped = false;
  // For a result: what messages call it.
  std::shared_ptr<const std::string> name = nullptr;
};

// Each device's figures, as in `compiled.memory_analysis()`.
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
  // By replica, then by partition. Empty for a program that runs on any one device.
  std::vector<int> device_ids;
  std::vector<ArraySpec> parameters;
  std::vector<ArraySpec> results;
  // Whether the program calls back into its host, or CompiledProgram::Run may not return before it
  // ends.
  bool may_block = false;
  bool has_callbacks = false;
  // Whether it takes and returns uncomputed arrays.
  bool is_dry = false;
  // Under which the RunStats counts its calls, unless it is negative.
  int stats_index = -1;

  // For a program that spans hosts: what they compare, and where it is defined, as in
  // ", defined at train.py:41".
  std::string cross_host_fingerprint;
  std::string origin;

  std::map<std::string, float> costs;
  MemoryUse device_memory;
  MemoryUse host_memory;
  int64_t peak_bytes = 0;
  // What a run really allocates in this process.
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
  // One for each of this process's devices, or for a folded program the whole array alone.
  std::vector<View> arrays;
  int64_t bytes = 0;
  // Empty unless replicas differ, which leaves a folded program no whole array to take. It then
  // gets a stack of the pieces, and this is each device's place in the stack.
  std::vector<int> stacking;
};

// A run that the engine has accepted.
class Completion {
 public:
  virtual ~Completion() = default;

  // Returns when the run has ended, and throws if it failed.
  virtual void Wait() = 0;
};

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

  // An array for any parameter of this one's form. It may keep the views and read them in place,
  // but never writes to them, even when it is donated.
  virtual std::unique_ptr<Contents> Import(int parameter, const HostArrays& host) const = 0;

  // Each argument has its parameter's form or is an import, and donated ones are consumed. Results
  // may have other forms than their ports if an argument is a stack. Unless the engine is `idle`,
  // other runs are in flight, and arguments may be still in the making. A dry program gets null for
  // an uncomputed argument.
  virtual Started Run(std::span<const Contents* const> arguments, bool idle) const = 0;

 private:
  ProgramInfo info_;
};

struct ProgramSource {
  std::string_view format;
  std::string_view code;
  std::string_view compile_options;
};

class Engine {
 public:
  virtual ~Engine() = default;

  // A program that runs on the attached `pod`.
  virtual std::shared_ptr<const CompiledProgram> Compile(const ProgramSource& source,
                                                         const Topology& pod) = 0;

  // A program for a `pod` that is not attached. It can be inspected and serialized, but not run.
  virtual std::shared_ptr<const CompiledProgram> CompileOnly(const ProgramSource& source,
                                                             const Topology& pod) = 0;

  // Loads either kind for the attached `pod`. `compile_options` replace its own unless empty.
  virtual std::shared_ptr<const CompiledProgram> Deserialize(std::string_view bytes,
                                                             std::string_view compile_options,
                                                             const Topology& pod) = 0;

  // Where the user's code on this thread is, as in ", called at train.py:52", or nothing. It is
  // asked for each program that spans hosts, and throws if this thread is not allowed to call one.
  virtual std::string CallSite() = 0;

  // A message that says what takes up the memory, and what to do.
  virtual std::string Explain(const OutOfMemoryInfo& info) = 0;

  // Zeros are about to be read in place of an uncomputed array. Warns the user, or throws.
  // `is_large` is as in uncomputed.h.
  virtual void AllowUncomputedRead(bool is_large, Reader reader) = 0;

  // Throws if the user has interrupted the calling thread, as with Ctrl-C.
  virtual void CheckInterrupt() = 0;

  // Calls `wait`, which blocks, without any lock of the caller's that the engine needs to go on.
  virtual void WhileUnlocked(const std::function<void()>& wait) = 0;

  // Whether the calling thread may go on to wait for a read while it keeps such a lock.
  virtual bool CallerMayWaitLocked() const = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_ENGINE_H_
