// Floating-point formats, to and from their bits.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "machine/program.h"

namespace ptx {

inline float from_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

// In integer and float steps, which vectorise where a cast from _Float16 does not.
inline float from_f16(uint32_t bits) {
  const uint32_t size = (bits & 0x7fff) << 13;
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(size) * 0x1p112f);
  return std::bit_cast<float>((size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (bits & 0x8000)
                                                                                        << 16);
}

inline uint32_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t to_f16(float value) {
  return value != value ? 0x7fff : std::bit_cast<uint16_t>(_Float16(value));
}

inline float flushed(float value) {
  return std::fabs(value) < FLT_MIN ? std::copysign(0.f, value) : value;
}

// The value of one element of `type`.
inline double decode_number(uint64_t bits, Type type) {
  if (type.bits == 16) return type.kind == Kind::kBFloat ? from_bf16(bits) : from_f16(bits);
  return type.bits == 32 ? std::bit_cast<float>(uint32_t(bits)) : std::bit_cast<double>(bits);
}

inline uint64_t encode_number(double value, Type type, Rounding rounding = Rounding::kNearest) {
  if (type.bits == 64) return std::bit_cast<uint64_t>(value);
  const uint32_t nearest = type.bits == 32              ? std::bit_cast<uint32_t>(float(value))
                           : type.kind == Kind::kBFloat ? to_bf16(value)
                                                        : to_f16(value);
  if (rounding == Rounding::kNearest) return nearest;
  // Neighbouring magnitudes have neighbouring bits.
  const double excess = std::fabs(decode_number(nearest, type)) - std::fabs(value);
  const bool outwards = rounding == (value < 0 ? Rounding::kDown : Rounding::kUp);
  return outwards ? nearest + (excess < 0) : nearest - (excess > 0);
}

// Widens an integer of `type` to 64 bits.
inline uint64_t extend(uint64_t bits, Type type) {
  const int spare = 64 - 8 * type.bytes();
  return type.kind == Kind::kSigned ? int64_t(bits << spare) >> spare : bits << spare >> spare;
}

}  // namespace ptx
