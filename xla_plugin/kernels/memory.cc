#include "xla_plugin/kernels/memory.h"

#include <algorithm>
#include <cstring>

#include "xla_plugin/base/status.h"

namespace pocketpod::kernels {
namespace {

void CopyBits(const uint8_t* from, int64_t from_bit, uint8_t* to, int64_t to_bit, int64_t length) {
  if ((from_bit | to_bit | length) % 8 == 0) {
    std::memcpy(to + to_bit / 8, from + from_bit / 8, length / 8);
    return;
  }
  for (; length > 0; --length, ++from_bit, ++to_bit) {
    const int bit = (from[from_bit / 8] >> (from_bit % 8)) & 1;
    to[to_bit / 8] = (to[to_bit / 8] & ~(1 << (to_bit % 8))) | (bit << (to_bit % 8));
  }
}

// The views come from a program, which may have been saved and damaged since.
void RequireWithin(int64_t offset, int64_t length, size_t bytes) {
  if (offset < 0 || BytesFor(offset + length) > static_cast<int64_t>(bytes)) {
    throw Error(Code::kInternal, "A view does not fit its array.");
  }
}

}  // namespace

Memory::Memory(int64_t bits, uint64_t poison)
    : bits_(bits), poison_(poison), words_((bits + 63) / 64, poison) {}

void Memory::Read(const View& view, std::span<uint8_t> out) const {
  RequireWithin(0, SizeInBits(view), out.size());
  int64_t at = 0;
  ForEachRun(view, [&](int64_t offset, int64_t length) {
    if (offset != kOutside) {
      RequireWithin(offset, length, BytesFor(bits_));
      CopyBits(reinterpret_cast<const uint8_t*>(words_.data()), offset, out.data(), at, length);
      at += length;
      return;
    }
    for (const int64_t end = at + length; at < end;) {
      const int64_t part = std::min(end - at, 64 - at % 64);
      CopyBits(reinterpret_cast<const uint8_t*>(&poison_), at % 64, out.data(), at, part);
      at += part;
    }
  });
}

std::vector<uint8_t> Memory::Read(const View& view) const {
  std::vector<uint8_t> out(BytesFor(SizeInBits(view)));
  Read(view, out);
  return out;
}

void Memory::Write(const View& view, std::span<const uint8_t> in) {
  RequireWithin(0, SizeInBits(view), in.size());
  int64_t at = 0;
  ForEachRun(view, [&](int64_t offset, int64_t length) {
    if (offset != kOutside) {
      RequireWithin(offset, length, BytesFor(bits_));
      CopyBits(in.data(), at, bytes().data(), offset, length);
    }
    at += length;
  });
}

void Memory::Poison() { std::ranges::fill(words_, poison_); }

std::span<uint8_t> Memory::bytes() {
  return {reinterpret_cast<uint8_t*>(words_.data()), static_cast<size_t>(BytesFor(bits_))};
}

std::vector<uint8_t> Pack(std::span<const uint8_t> elements, int64_t element_bits) {
  std::vector<uint8_t> packed(BytesFor(std::ssize(elements) * element_bits));
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    packed[i * element_bits / 8] |= elements[i] << (i * element_bits % 8);
  }
  return packed;
}

void Unpack(std::span<const uint8_t> packed, int64_t element_bits, std::span<uint8_t> elements) {
  RequireWithin(0, std::ssize(elements) * element_bits, packed.size());
  const int mask = (1 << element_bits) - 1;
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    elements[i] = (packed[i * element_bits / 8] >> (i * element_bits % 8)) & mask;
  }
}

}  // namespace pocketpod::kernels
