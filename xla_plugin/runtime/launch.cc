#include "xla_plugin/runtime/launch.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "xla_plugin/runtime/strided.h"

namespace pocketpod {
namespace {

HostArrays PieceByPiece(std::span<const View> pieces, const Shape& shape, Allocator& allocator) {
  HostArrays host = {.arrays = {}, .bytes = shape.bytes(), .stacking = {}};
  host.arrays.reserve(pieces.size());
  // Replicas of a folded result share one dense copy.
  std::unordered_map<const std::byte*, size_t> first_at;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const size_t first = first_at.try_emplace(pieces[i].data, i).first->second;
    const bool is_replica = first != i && Coincide(pieces[first], pieces[i], shape);
    host.arrays.push_back(is_replica ? host.arrays[first] : Densify(pieces[i], shape, allocator));
  }
  return host;
}

HostArrays InOnePiece(std::span<const View> pieces, const Shape& shape, const Tiling& tiling,
                      Allocator& allocator) {
  const auto assemble = [&](const Tiling& by) -> HostArrays {
    return {{by.Assemble(pieces, shape, allocator)}, by.Whole(shape).bytes(), {}};
  };
  if (tiling.ReplicasAgree(pieces, shape)) return assemble(tiling);
  const Tiling stack = Tiling::Stacking(pieces, shape);
  HostArrays host = assemble(stack);
  host.stacking.assign(stack.tiles().begin(), stack.tiles().end());
  return host;
}

HostArrays ToHost(std::span<const ShardRef> windows, const ArraySpec& port, Allocator& allocator) {
  const Shape shape = port.shape->WithLayout();
  if (shape.bytes() == 0) return {std::vector<View>(port.tiling ? 1 : windows.size()), 0, {}};
  std::vector<View> pieces;
  pieces.reserve(windows.size());
  for (const ShardRef& window : windows) pieces.push_back(window.Map());
  return port.tiling ? InOnePiece(pieces, shape, *port.tiling, allocator)
                     : PieceByPiece(pieces, shape, allocator);
}

bool IsUncomputed(const ShardRef& window) { return window.storage->form() == kUncomputed; }

}  // namespace

Launch::Launch(std::shared_ptr<const Program> program, std::vector<Argument> arguments,
               size_t devices, Allocator& allocator)
    : program_(std::move(program)),
      arguments_(std::move(arguments)),
      local_devices_(static_cast<int>(devices)),
      allocator_(allocator) {
  results_.reserve(program_->info().results.size());
  for (const ArraySpec& result : program_->info().results) {
    results_.push_back(std::make_shared<Storage>(result.form, placed_, ready_, result.name));
  }
}

std::shared_ptr<Event> Launch::NextDependency() {
  const auto is_pending = [this](const Event& event) {
    if (!event.is_set()) return true;
    if (input_status_.ok() && !event.status().ok()) input_status_ = event.status();
    return false;
  };
  for (; settled_arguments_ < arguments_.size(); ++settled_arguments_) {
    Argument& argument = arguments_[settled_arguments_];
    if (argument.whole) {
      const Storage& whole = *argument.whole;
      if (is_pending(*whole.ready()) && is_pending(*whole.placed())) return whole.placed();
      const bool fits = whole.form() == program_->info().parameters[settled_arguments_].form;
      if (fits && (!argument.donated || argument.whole.use_count() == 1)) continue;
      // It came out in another form, or something else still sees it. So the program gets an
      // import.
      for (int piece = 0; piece < local_devices_; ++piece) {
        argument.pieces.push_back({argument.whole, piece});
      }
      argument.whole.reset();
    }
    for (const ShardRef& piece : argument.pieces) {
      if (is_pending(*piece.storage->ready())) return piece.storage->ready();
    }
  }
  if (auto obstacle = allocator_.machine().Obstacle(program_->info().machine_bytes))
    return obstacle;
  return turn_ ? turn_->NextDependency(input_status_) : nullptr;
}

std::shared_ptr<const Contents> Launch::Resolve(int parameter) const {
  const Argument& argument = arguments_[parameter];
  const ArraySpec& port = program_->info().parameters[parameter];
  if (program_->info().is_dry &&
      (port.skipped || std::ranges::any_of(argument.pieces, IsUncomputed))) {
    return nullptr;
  }
  if (argument.whole) return {argument.whole, &argument.whole->contents()};
  if (argument.import) {
    if (auto array = argument.import->array()) return array;
  }
  std::shared_ptr<const Contents> array =
      program_->Import(parameter, ToHost(argument.pieces, port, allocator_));
  if (argument.import) argument.import->Remember(array);
  return array;
}

Program::Started Launch::Run(bool engine_is_idle) const {
  std::vector<std::shared_ptr<const Contents>> owners(arguments_.size());
  std::vector<const Contents*> arrays(arguments_.size());
  for (size_t i = 0; i < arguments_.size(); ++i) {
    owners[i] = Resolve(static_cast<int>(i));
    arrays[i] = owners[i].get();
  }
  // Execute has asked already, but the programs before this one have taken their share since.
  const ProgramInfo& info = program_->info();
  allocator_.machine().Require(info.machine_bytes, info.name);
  Program::Started started = program_->Run(arrays, engine_is_idle);
  allocator_.machine().Occupy(info.machine_bytes, ready_, info.may_block);
  return started;
}

std::unique_ptr<Completion> Launch::Start(bool engine_is_idle) {
  const Status& obstacle = turn_ && input_status_.ok() ? turn_->agreement() : input_status_;
  if (!obstacle.ok()) {
    Fail(obstacle);
    return nullptr;
  }
  Program::Started started;
  const auto run = [&] { started = Run(engine_is_idle); };
  turn_ ? turn_->Play(run) : run();
  for (size_t i = 0; i < results_.size(); ++i) results_[i]->Place(std::move(started.results.at(i)));

  // Let go before anyone hears of it, or a launch that donates one of these would find it shared.
  arguments_.clear();
  results_.clear();
  placed_->Set();
  if (!started.completion) ready_->Set();
  return std::move(started.completion);
}

void Launch::Fail(const Status& status) {
  placed_->Set(status);
  ready_->Set(status);
}

}  // namespace pocketpod
