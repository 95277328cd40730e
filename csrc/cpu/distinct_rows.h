// The distinct rows that a batch names in a table, in ascending order, and each one's rank.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace iofm::cpu {

// A bit for each row of the table: unlike a hash table it needs no branch, and it sorts. The
// calling thread keeps the bits, all clear, between uses, so it may hold only one of these at a
// time.
class DistinctRows {
 public:
  explicit DistinctRows(int64_t table_rows) : blocks_(table_rows / kBlockRows + 1) {
    static thread_local std::vector<Word> words;
    static thread_local std::vector<uint8_t> used;
    if (int64_t(words.size()) < blocks_ * kBlockWords) words.resize(blocks_ * kBlockWords);
    if (int64_t(used.size()) < blocks_) used.resize(blocks_);
    words_ = words.data();
    used_ = used.data();
  }
  DistinctRows(const DistinctRows&) = delete;

  ~DistinctRows() {
    for_each_used([&](int64_t block) {
      std::memset(words_ + block * kBlockWords, 0, kBlockWords * sizeof(Word));
      used_[block] = 0;
    });
  }

  void add(int64_t row) {
    words_[row >> 5].bits |= 1u << (row & 31);
    used_[uint64_t(row) / kBlockRows] = 1;
  }

  // After the last `add`.
  std::vector<int64_t> list() {
    std::vector<int64_t> rows;
    for_each_used([&](int64_t block) {
      for (int64_t word = block * kBlockWords; word < (block + 1) * kBlockWords; ++word) {
        words_[word].rows_before = int32_t(rows.size());
        for (uint32_t bits = words_[word].bits; bits; bits &= bits - 1) {
          rows.push_back(32 * word + __builtin_ctz(bits));
        }
      }
    });
    return rows;
  }

  // The place of an added row in `list`.
  int32_t rank(int64_t row) const {
    const Word word = words_[row >> 5];
    return word.rows_before + count_bits(word.bits & ((1u << (row & 31)) - 1));
  }

 private:
  static constexpr int kBlockWords = 8, kBlockRows = 32 * kBlockWords;
  struct Word {
    uint32_t bits;
    int32_t rows_before;
  };

  // On x86's baseline the builtin is a call into a library.
  static int32_t count_bits(uint32_t bits) {
    bits -= bits >> 1 & 0x55555555u;
    bits = (bits & 0x33333333u) + (bits >> 2 & 0x33333333u);
    return ((bits + (bits >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
  }

  template <typename Body>
  void for_each_used(Body body) {
    for (int64_t block = 0; block < blocks_; ++block) {
      const void* next = std::memchr(used_ + block, 1, blocks_ - block);
      if (!next) return;
      block = static_cast<const uint8_t*>(next) - used_;
      body(block);
    }
  }

  const int64_t blocks_;
  Word* words_;
  uint8_t* used_;
};

}  // namespace iofm::cpu
