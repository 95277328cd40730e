// A hash table of features, which are known by their field and index in one number.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/pages.h"

namespace iofm::entries {

constexpr int64_t kNoKey = -1;

// Record has a member `key` that starts as kNoKey.
template <typename Record>
class KeyTable {
 public:
  // Makes room for `count` more keys. Records may move.
  void reserve(size_t count) {
    int bits = bits_;
    while (4 * (size_ + count) > size_t(3) << bits) ++bits;
    if (bits == bits_) return;
    bits_ = bits;
    std::vector<Record> larger;
    larger.reserve(size_t(1) << bits);
    cpu::prefer_huge_pages(larger.data(), sizeof(Record) << bits);
    larger.resize(size_t(1) << bits);
    for (const Record& record : std::exchange(records_, std::move(larger))) {
      if (record.key != kNoKey) records_[place(record.key)] = record;
    }
  }

  // The key's record, or an unused one.
  const Record& find(int64_t key) const { return records_[place(key)]; }

  Record& find_or_add(int64_t key) {
    Record& record = records_[place(key)];
    size_ += record.key == kNoKey;
    record.key = key;
    return record;
  }

  void prefetch(int64_t key) const { __builtin_prefetch(&records_[home(key)]); }
  size_t size() const { return size_; }
  const std::vector<Record>& records() const { return records_; }

 private:
  // Mixed twice: after one product, the regular keys of a file would fall in long runs.
  size_t home(uint64_t key) const {
    key *= 0x9e3779b97f4a7c15u;
    return (key ^ key >> 32) * 0xd6e8feb86659fd93u >> (64 - bits_);
  }

  size_t place(int64_t key) const {
    size_t at = home(key);
    while (records_[at].key != key && records_[at].key != kNoKey)
      at = (at + 1) & (records_.size() - 1);
    return at;
  }

  int bits_ = 4;
  size_t size_ = 0;
  std::vector<Record> records_ = std::vector<Record>(size_t(1) << bits_);
};

}  // namespace iofm::entries
