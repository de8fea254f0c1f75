// A tensor's fingerprint is the wrapping 64-bit sum of the squares of its mixed 32-bit words.
// Mixing is a bijection and squaring is injective, so a change of one word always shows; a sum has no order.
#pragma once

#include "backend.h"

namespace apex {

constexpr uint32_t kPositionStep = 0x9E3779B1u;

// `key` is the word's position times kPositionStep.
template <class Word>
APEX_INLINE Word mix_word(Word word, Word key) {
  word += key;
  return (word ^ (word >> 15)) * 0x2C1B3C6Du;
}

APEX_INLINE uint64_t hash_word(uint32_t word, int64_t position) {
  const uint64_t mixed = mix_word(word, static_cast<uint32_t>(position) * kPositionStep);
  return mixed * mixed;
}

}  // namespace apex
