#include "xla_plugin/kernels/operations.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>
#include <utility>

#include "xla_plugin/kernels/words.h"

namespace pocketpod::kernels {
namespace {

// What an operation works with.
struct Context {
  Machine& machine;
  Pipeline& pipeline;
  Generator& generator;
  const Call& call;
  Words words;

  std::span<uint8_t> result() const { return call.results.at(0); }

  // Sets the results, which are int32 scalars.
  void Return(const std::vector<int64_t>& numbers) const {
    for (size_t i = 0; i < call.results.size(); ++i) {
      const auto number = static_cast<int32_t>(i < numbers.size() ? numbers[i] : 0);
      std::memcpy(call.results[i].data(), &number, std::min(sizeof number, call.results[i].size()));
    }
  }

  Target ReadTarget() { return {words.Maybe(&Words::Number), words.Maybe(&Words::Number)}; }
};

void Declare(Context& c) {
  Words& words = c.words;
  const int64_t buffer = words.Number();
  c.machine.buffers().Declare(buffer,
                              {std::string(c.call.text), words.Number(), words.Number(),
                               static_cast<uint64_t>(words.Number()), words.Flag(), words.Flag()});
}

void Import(Context& c) { c.machine.buffers().Import(c.words.Number(), c.call.data); }
void Release(Context& c) { c.machine.Release(c.words.Number()); }
void Finish(Context& c) { c.machine.Finish(); }

// Sets each result to the buffer that its word names.
void End(Context& c) {
  for (const std::span<uint8_t> result : c.call.results) {
    c.machine.buffers().Export(c.words.Number(), result);
  }
}

void Load(Context& c) {
  const View view = c.words.Reference();
  const int64_t element_bits = c.words.Number();
  const bool is_masked = c.words.Flag();
  if (element_bits >= 8) {
    c.machine.Load(view, c.result(), is_masked);
    return;
  }
  std::vector<uint8_t> packed(BytesFor(SizeInBits(view)));
  c.machine.Load(view, packed, is_masked);
  Unpack(packed, element_bits, c.result());
}

void Store(Context& c) {
  const View view = c.words.Reference();
  const int64_t element_bits = c.words.Number();
  const bool is_masked = c.words.Flag();
  if (element_bits >= 8) {
    c.machine.Store(view, c.call.data, is_masked);
  } else {
    c.machine.Store(view, Pack(c.call.data, element_bits), is_masked);
  }
}

void StartDma(Context& c) {
  Words& words = c.words;
  c.machine.Start({words.Reference(), words.Reference(), words.Maybe(&Words::Reference),
                   words.Reference(), c.ReadTarget()});
}

void AwaitDma(Context& c) {
  const View semaphore = c.words.Reference();
  const int64_t bytes = BytesFor(SizeInBits(c.words.Reference()));
  c.machine.Wait(semaphore, bytes, c.words.Flag());
}

void Signal(Context& c) {
  const View semaphore = c.words.Reference();
  const int64_t amount = c.words.Number();
  c.machine.Signal(semaphore, amount, c.ReadTarget());
}

void Wait(Context& c) {
  const View semaphore = c.words.Reference();
  const int64_t amount = c.words.Number();
  c.machine.Wait(semaphore, amount, c.words.Flag());
}

void Poll(Context& c) { c.Return({c.machine.Poll(c.words.Reference())}); }

// Returns whether there is another grid step, and then its indices.
void Advance(Context& c) {
  const std::vector<int64_t> begin = c.words.List();
  const std::vector<int64_t> end = c.words.List();
  std::vector<int64_t> numbers = {c.pipeline.Advance(begin, end)};
  numbers.insert(numbers.end(), c.machine.place().step.begin(), c.machine.place().step.end());
  c.Return(numbers);
}

void SelectBlock(Context& c) {
  Words& words = c.words;
  c.pipeline.Select({static_cast<BlockRole>(words.Number()), words.Reference(), words.Reference(),
                     words.List(), words.List()});
}

void Yield(Context& c) { c.Return({c.machine.scheduler().Yield(c.words.Number())}); }

// Returns the index of the current core's device, and of the core within it.
void Locate(Context& c) {
  const int64_t core = c.machine.place().core;
  const int64_t per_device = c.machine.mesh().cores_per_device;
  c.Return({core / per_device, core % per_device});
}

void IsRunning(Context& c) { c.Return({1}); }

void Seed(Context& c) { c.generator.Seed(c.words.List()); }

void RandomBits(Context& c) {
  const std::span<uint8_t> out = c.result();
  for (size_t at = 0; at + sizeof(uint32_t) <= out.size(); at += sizeof(uint32_t)) {
    const uint32_t bits = c.generator.Next();
    std::memcpy(&out[at], &bits, sizeof bits);
  }
}

// Faults unless the flag is set. The data is the first part of the message.
void Check(Context& c) {
  if (c.words.Flag()) return;
  Fault(std::string(c.call.data.begin(), c.call.data.end()), c.machine.Where(), ".");
}

constexpr auto kOperations = std::to_array<std::pair<std::string_view, void (*)(Context&)>>({
    {"load", Load},
    {"store", Store},
    {"select_block", SelectBlock},
    {"advance", Advance},
    {"is_running", IsRunning},
    {"yield", Yield},
    {"start_dma", StartDma},
    {"await_dma", AwaitDma},
    {"signal", Signal},
    {"wait", Wait},
    {"poll", Poll},
    {"locate", Locate},
    {"seed", Seed},
    {"random_bits", RandomBits},
    {"check", Check},
    {"release", Release},
    {"declare", Declare},
    {"import", Import},
    {"finish", Finish},
    {"end", End},
});

Machine MakeMachine(std::string_view axis_names, Words words) {
  Mesh mesh;
  std::istringstream names{std::string(axis_names)};
  for (const int64_t size : words.List()) {
    std::getline(names, mesh.axes.emplace_back("", size).first);
  }
  mesh.cores_per_device = words.Number();
  return {std::move(mesh), {words.Flag(), words.Flag(), words.Flag()}};
}

}  // namespace

void ClearResults(const Call& call) {
  for (const std::span<uint8_t> result : call.results) std::ranges::fill(result, 0);
}

Run::Run(std::string_view axis_names, std::span<const int64_t> words)
    : machine_(MakeMachine(axis_names, Words(words))),
      pipelines_(machine_.mesh().cores(), Pipeline(machine_)),
      generators_(machine_.mesh().cores()) {}

void Run::Apply(const Call& call) {
  if (fault_.empty()) {
    const Status status = Attempt(call);
    if (call.operation == "end") ThrowIfError(status);  // It is too late to report this one.
    fault_ = status.message;
  }
  const bool reports = call.operation == "finish";
  if (!fault_.empty() || reports) ClearResults(call);
  if (reports) {
    const std::span<uint8_t> out = call.results.at(0);
    std::copy_n(fault_.begin(), std::min(fault_.size(), out.size()), out.begin());
  }
}

Status Run::Attempt(const Call& call) {
  return Catch([&] {
    const auto* found = std::ranges::find(kOperations, call.operation,
                                          [](const auto& entry) { return entry.first; });
    if (found == kOperations.end()) {
      throw Error(Code::kUnimplemented, "It needs a later version of pocketpod.");
    }
    Place& place = machine_.place();
    place.line = call.text;
    Context context{machine_, pipelines_[place.core], generators_[place.core], call,
                    Words(call.words)};
    found->second(context);
  });
}

}  // namespace pocketpod::kernels
