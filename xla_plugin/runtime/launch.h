#ifndef XLA_PLUGIN_RUNTIME_LAUNCH_H_
#define XLA_PLUGIN_RUNTIME_LAUNCH_H_

#include <memory>
#include <vector>

#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/import_cache.h"
#include "xla_plugin/runtime/launch_sequencer.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// One parameter's value on all of this process's devices that a program has.
struct Argument {
  // Set if the value is all of one engine array, in the parameter's form.
  std::shared_ptr<Storage> whole;
  // Otherwise each device's piece, and where to remember their import unless they are donated.
  std::vector<ShardRef> shards;
  std::shared_ptr<ImportCache> import_cache;
  bool donated = false;
};

// One call of a program, from Execute until the engine has it.
class Launch {
 public:
  // `devices` counts this process's.
  Launch(std::shared_ptr<const CompiledProgram> program, std::vector<Argument> arguments,
         size_t devices, Allocator& allocator);

  // For a program that spans hosts.
  void Await(std::unique_ptr<SequencedLaunch> sequenced) { sequenced_ = std::move(sequenced); }
  // Makes it fail without running, and with it the same launch of any other hosts.
  void Refuse(Status cause) { input_status_ = std::move(cause); }
  bool spans_hosts() const { return sequenced_ != nullptr; }
  bool awaits_other_hosts() const { return sequenced_ && sequenced_->in_rendezvous(); }

  const std::vector<std::shared_ptr<Storage>>& results() const { return results_; }

  // Set when the engine has the launch, or never will.
  const std::shared_ptr<Event>& placed() const { return placed_; }
  // Set when the program has run or failed.
  const std::shared_ptr<Event>& ready() const { return ready_; }

  int devices() const { return program_->info().devices(); }
  bool may_block() const { return program_->info().may_block; }

  // An event that has to be set before the launch can start, or null if there is none left.
  std::shared_ptr<Event> NextDependency();

  // Hands the launch to the engine, and returns what to wait for before setting ready(). Returns
  // null if it has ended already, which it does with the error of any input that failed. Throws
  // if the engine refuses it.
  std::unique_ptr<Completion> Start(bool engine_is_idle);

  void Fail(const Status& status);

 private:
  std::shared_ptr<const Contents> Resolve(int parameter) const;
  CompiledProgram::Started Run(bool engine_is_idle) const;

  std::shared_ptr<const CompiledProgram> program_;
  std::vector<Argument> arguments_;
  int local_devices_;
  std::unique_ptr<SequencedLaunch> sequenced_;
  Allocator& allocator_;
  size_t settled_arguments_ = 0;
  Status input_status_;
  std::shared_ptr<Event> placed_ = std::make_shared<Event>();
  std::shared_ptr<Event> ready_ = std::make_shared<Event>();
  std::vector<std::shared_ptr<Storage>> results_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_LAUNCH_H_
