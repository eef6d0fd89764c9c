#include "xla_plugin/kernels/pipeline.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace pocketpod::kernels {

bool Pipeline::Advance(const std::vector<int64_t>& begin, const std::vector<int64_t>& end) {
  std::vector<int64_t>& step = machine_.place().step;
  if (!std::exchange(has_begun_, true)) {
    step = begin;
    if (std::ranges::equal(begin, end, std::less())) return true;
  } else {
    for (size_t axis = step.size(); axis-- > 0; step[axis] = begin[axis]) {
      if (++step[axis] < end[axis]) return true;
    }
  }
  step.clear();
  for (const auto& [buffer, slot] : slots_) {
    if (slot.block.role != BlockRole::kInput) WriteBack(slot.block);
  }
  return false;
}

void Pipeline::Select(Block block) {
  const auto [found, is_first] = slots_.try_emplace(block.buffer.buffer);
  auto& [current, visits] = found->second;
  if (!is_first && current.index == block.index) return;
  if (machine_.checks().bounds) RequireInBounds(block);
  if (!is_first && block.role != BlockRole::kInput) WriteBack(current);
  current = std::move(block);
  if (current.role == BlockRole::kInput) {
    Fetch(current);
    return;
  }

  const Place& place = machine_.place();
  const auto [visit, is_new] = visits.try_emplace(current.index, place.step);
  if (!machine_.checks().hazards || (!is_new && current.role == BlockRole::kRevisitedOutput)) {
    Fetch(current);
    return;
  }
  if (!is_new && current.role == BlockRole::kOutput) {
    Fault("It revisits block ", FormatIndex(current.index), " of ",
          machine_.buffers().spec(current.buffer.buffer).name, machine_.Where(),
          ", which it visited in grid step ", FormatIndex(visit->second),
          " and has left since. A TPU does not read an output block back. Order the grid so that "
          "all steps for a block follow each other, with the axis of a reduction last.");
  }
  // Before the first step the buffer is poison anyway, unless a neighbour has already sent to it.
  if (is_first) return;
  Instance& instance = machine_.ForWriting(current.buffer, place.core);
  instance.memory.Poison();
  instance.is_stale = !is_new;
}

void Pipeline::RequireInBounds(const Block& block) {
  const auto is_within = [](int64_t index, int64_t count) { return 0 <= index && index < count; };
  if (std::ranges::equal(block.index, block.counts, is_within)) return;
  Fault("The block index ", FormatIndex(block.index), " of ",
        machine_.buffers().spec(block.buffer.buffer).name, " is out of bounds", machine_.Where(),
        ". The index map must return less than ", FormatIndex(block.counts),
        ", and nothing negative.");
}

void Pipeline::Fetch(const Block& block) {
  const int64_t core = machine_.place().core;
  const Memory& array = machine_.ForReading(block.window, core).memory;
  array.Read(block.window, machine_.ForWriting(block.buffer, core).memory.bytes());
}

void Pipeline::WriteBack(const Block& block) {
  const int64_t core = machine_.place().core;
  Memory& array = machine_.ForWriting(block.window, core).memory;
  array.Write(block.window, machine_.ForReading(block.buffer, core).memory.bytes());
}

}  // namespace pocketpod::kernels
