// An Engine for tests, whose programs add vectors of int32.

#ifndef XLA_PLUGIN_RUNTIME_FAKE_ENGINE_H_
#define XLA_PLUGIN_RUNTIME_FAKE_ENGINE_H_

#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/client.h"
#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/loaded_executable.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod {

using Ints = std::vector<int32_t>;

inline Shape VectorShape(int64_t length) { return {ElementType::Named("s32"), {length}}; }

class FakeArray : public Contents {
 public:
  using Shards = std::vector<Ints>;

  explicit FakeArray(std::shared_ptr<Shards> shards,
                     std::optional<ArrayLayoutId> layout_id = std::nullopt)
      : Contents(layout_id.value_or(std::ssize(*shards))), shards(std::move(shards)) {}

  View Map(int shard_index) const override {
    return {{reinterpret_cast<const std::byte*>((*shards)[shard_index].data()), {4}}, shards};
  }

  std::shared_ptr<Shards> shards;
};

// A program that returns the sum of its parameters, plus one. It overwrites a donated first one.
class FakeProgram : public CompiledProgram {
 public:
  static constexpr int64_t kLength = 4;

  struct Spec {
    std::vector<int> devices = {0, 1};
    int parameters = 1;
    bool donates = false;
    bool may_block = false;
    // Set if `devices` span hosts.
    std::string cross_host_fingerprint = {};
    std::optional<double> pod_seconds = std::nullopt;
    bool has_callbacks = false;
    int stats_index = -1;
    bool is_watched = false;
  };

  explicit FakeProgram(const Spec& spec) : CompiledProgram(Describe(spec)) {}

  std::string Serialize() const override { return "fake"; }

  std::unique_ptr<Contents> Import(int /*parameter*/, const HostArrays& host) const override {
    ++imports;
    const std::vector<View>& views = host.arrays;
    auto shards = std::make_shared<FakeArray::Shards>(views.size(), Ints(kLength));
    for (size_t i = 0; i < views.size(); ++i) {
      std::memcpy((*shards)[i].data(), views[i].data, kLength * sizeof(int32_t));
    }
    return std::make_unique<FakeArray>(shards);
  }

  Started Run(std::span<const Contents* const> arguments, bool /*idle*/) const override {
    ++runs;
    if (during_run) during_run();
    const auto shards = [&](size_t i) {
      return static_cast<const FakeArray*>(arguments[i])->shards;
    };
    const auto sum =
        info().parameters[0].donated ? shards(0) : std::make_shared<FakeArray::Shards>(*shards(0));
    for (size_t device = 0; device < sum->size(); ++device) {
      for (int64_t j = 0; j < kLength; ++j) {
        ++(*sum)[device][j];
        for (size_t i = 1; i < arguments.size(); ++i) (*sum)[device][j] += (*shards(i))[device][j];
      }
    }
    Started started;
    started.results.push_back(std::make_unique<FakeArray>(sum, result_layout_override));
    if (gate) started.completion = std::make_unique<Gated>(gate);
    return started;
  }

  // If there is a gate, runs end only when it is set, and with its status.
  std::shared_ptr<Event> gate;
  std::function<void()> during_run;
  // If set, results have this layout id instead of their ArraySpec's.
  std::optional<ArrayLayoutId> result_layout_override;
  mutable std::atomic<int> imports = 0;
  mutable std::atomic<int> runs = 0;

 private:
  struct Gated : Completion {
    explicit Gated(std::shared_ptr<Event> gate) : gate(std::move(gate)) {}
    void Wait() override { ThrowIfError(gate->Wait()); }
    std::shared_ptr<Event> gate;
  };

  static ProgramInfo Describe(const Spec& spec) {
    ProgramInfo info;
    info.name = "add";
    info.partitions = static_cast<int>(spec.devices.size());
    info.device_ids = spec.devices;
    info.may_block = spec.may_block;
    if (spec.may_block) info.failure_policy = FailurePolicy::kCompare;
    info.cross_host_fingerprint = spec.cross_host_fingerprint;
    info.pod_seconds = spec.pod_seconds;
    info.has_callbacks = spec.has_callbacks;
    info.stats_index = spec.stats_index;
    info.is_watched = spec.is_watched;
    const ArraySpec array_spec = {.shape = std::make_shared<Shape>(VectorShape(kLength)),
                                  .layout_id = std::ssize(spec.devices)};
    info.parameters.assign(spec.parameters, array_spec);
    info.parameters[0].donated = spec.donates;
    info.results = {array_spec};
    info.device_memory.temporaries = 123;
    info.peak_bytes = 456;
    return info;
  }
};

class FakeEngine : public Engine {
 public:
  std::shared_ptr<const CompiledProgram> Compile(const ProgramSource& source,
                                                 const Topology& /*pod*/) override {
    if (source.code != "fake") throw Error(Code::kInvalidArgument, "no such program");
    return std::make_shared<FakeProgram>(FakeProgram::Spec());
  }
  std::shared_ptr<const CompiledProgram> CompileOnly(const ProgramSource& source,
                                                     const Topology& pod) override {
    return Compile(source, pod);
  }
  std::shared_ptr<const CompiledProgram> Deserialize(std::string_view bytes,
                                                     std::string_view options,
                                                     const Topology& pod) override {
    return Compile({"mlir", bytes, options}, pod);
  }
  std::string CallSite() override { return ", called here"; }
  void NoteCall(int stats_index, int64_t array_bytes, const std::function<void()>& wait) override {
    noted_calls.emplace_back(stats_index, array_bytes);
    wait();
  }
  std::string Explain(const OutOfMemoryInfo& info) override {
    if (!explains) throw Error(Code::kCancelled, "no words");
    return StrCat(info.what, " wants ", info.wanted, " for ", info.arguments.size());
  }
  std::string Profile(const LaunchTrace& trace) override {
    return StrCat(trace.launches.size(), " launches");
  }
  void AllowUncomputedRead(bool is_large, Reader reader) override {
    if (is_large) throw Error(Code::kFailedPrecondition, "too large");
    if (reader == Reader::kTransfer) throw Error(Code::kFailedPrecondition, "no transfer");
    ++uncomputed_reads;
  }
  void CheckInterrupt() override {
    if (is_interrupted) throw Error(Code::kCancelled, "Interrupted.");
  }
  void WhileUnlocked(const std::function<void()>& wait) override { wait(); }
  bool CallerMayWaitLocked() const override { return false; }

  bool explains = true;
  std::vector<std::pair<int, int64_t>> noted_calls;
  std::atomic<bool> is_interrupted = false;
  std::atomic<int> uncomputed_reads = 0;
};

// A buffer for each device of a program.
using Sharded = std::vector<std::unique_ptr<Buffer>>;

// A v5e:2x2 on the fake engine, with helpers for tests.
class FakePod {
 public:
  FakePod() = default;
  explicit FakePod(std::shared_ptr<LaunchSequencer> sequencer)
      : runtime(std::make_shared<FakeEngine>()),
        client(Joined(runtime, std::move(sequencer)), Pod(), kLimits) {}
  explicit FakePod(const Client::Limits& limits) : client(runtime, Pod(), limits) {}

  FakeEngine& engine() { return static_cast<FakeEngine&>(runtime.engine()); }

  std::unique_ptr<Buffer> Upload(const Ints& values, int device = 0) {
    const Shape shape = VectorShape(std::ssize(values));
    return client.Upload({reinterpret_cast<const std::byte*>(values.data()), shape.strides()},
                         shape, client.memory(device));
  }

  // Returns an array whose shard on device d holds four copies of `value + 10 * d`.
  Sharded Shard(int value) {
    Sharded shards;
    for (int d = 0; d < 2; ++d) shards.push_back(Upload(Ints(4, value + (10 * d)), d));
    return shards;
  }

  Sharded Call(const std::shared_ptr<FakeProgram>& program,
               const std::vector<const Sharded*>& arguments, std::span<const int64_t> kept = {}) {
    std::vector<Buffer*> buffers;
    for (const Sharded* argument : arguments) {
      for (const auto& buffer : *argument) buffers.push_back(buffer.get());
    }
    return LoadedExecutable(client, program).Execute(buffers, kept).buffers;
  }

  static std::shared_ptr<FakeProgram> Adder(const FakeProgram::Spec& spec = {}) {
    return std::make_shared<FakeProgram>(spec);
  }

  static Ints Read(const Buffer& buffer) {
    Ints values(buffer.shape().bytes() / sizeof(int32_t));
    const auto done =
        buffer.Read(buffer.shape().WithLayout(), std::as_writable_bytes(std::span(values)));
    ThrowIfError(done->Wait());
    return values;
  }

  // Returns the first element on each device.
  static Ints Firsts(const Sharded& shards) {
    Ints firsts;
    for (const auto& shard : shards) firsts.push_back(Read(*shard)[0]);
    return firsts;
  }

  Runtime runtime{std::make_shared<FakeEngine>()};
  Client client{runtime, Pod(), kLimits};

 private:
  static constexpr Client::Limits kLimits = {.hbm_bytes = 1 << 20};

  static std::shared_ptr<Topology> Pod() {
    return std::make_shared<Topology>(ParseTopology("v5e:2x2"));
  }
  static Runtime& Joined(Runtime& runtime, std::shared_ptr<LaunchSequencer> sequencer) {
    runtime.Join(std::move(sequencer));
    return runtime;
  }
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_FAKE_ENGINE_H_
