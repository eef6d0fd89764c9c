#include "xla_plugin/runtime/launch.h"

#include <utility>

namespace pocketpod {

Launch::Launch(std::shared_ptr<const Program> program, std::vector<Argument> arguments,
               Allocator& allocator)
    : program_(std::move(program)), arguments_(std::move(arguments)), allocator_(allocator) {
  results_.reserve(program_->info().results.size());
  for (const Port& result : program_->info().results) {
    results_.push_back(std::make_shared<Storage>(result.form, placed_, ready_));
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
      if (!argument.donated || argument.whole.use_count() == 1) continue;
      // Something else still sees this array, so the program gets an import to consume instead.
      for (int piece = 0; piece < devices(); ++piece) {
        argument.pieces.push_back({argument.whole, piece});
      }
      argument.whole.reset();
    }
    for (const Window& piece : argument.pieces) {
      if (is_pending(*piece.storage->ready())) return piece.storage->ready();
    }
  }
  return nullptr;
}

std::shared_ptr<const Contents> Launch::Resolve(int parameter) const {
  const Argument& argument = arguments_[parameter];
  if (argument.whole) return {argument.whole, &argument.whole->contents()};
  if (argument.import) {
    if (auto array = argument.import->array()) return array;
  }
  const Shape row_major = program_->info().parameters[parameter].shape->WithLayout();
  std::vector<View> views;
  views.reserve(argument.pieces.size());
  for (const Window& piece : argument.pieces) {
    views.push_back(row_major.bytes() == 0 ? View() : piece.MapDense(row_major, allocator_));
  }
  std::shared_ptr<const Contents> array = program_->Import(parameter, std::move(views));
  if (argument.import) argument.import->Remember(array);
  return array;
}

std::unique_ptr<Completion> Launch::Start(bool engine_is_idle) {
  if (!input_status_.ok()) {
    Fail(input_status_);
    return nullptr;
  }
  std::vector<std::shared_ptr<const Contents>> owners(arguments_.size());
  std::vector<const Contents*> arrays(arguments_.size());
  for (size_t i = 0; i < arguments_.size(); ++i) {
    owners[i] = Resolve(static_cast<int>(i));
    arrays[i] = owners[i].get();
  }
  Program::Started started = program_->Run(arrays, engine_is_idle);
  for (size_t i = 0; i < results_.size(); ++i) results_[i]->Place(std::move(started.results.at(i)));

  // Let go before anyone hears of it, or a launch that donates one of these would find it shared.
  owners.clear();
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
