// A range of samples, and the embedding rows that they hold.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/arena.h"
#include "dropout.h"
#include "problem.h"

namespace iofm::cpu {

template <typename T>
void prefetch(const T* numbers, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(numbers + i, 0, 2);
}

// Whether the field at a place in the batch's [B, m] is present.
template <typename T>
bool is_present(const Problem& problem, int64_t at) {
  if (!problem.index) return !problem.mask || problem.mask[at];
  return (problem.index[at] >= 0) &
         (!problem.values || static_cast<const T*>(problem.values)[at] != 0);
}

template <typename T>
class Tile {
 public:
  // With `merge`, the samples that hold the same table row and value in a field share one row.
  Tile(const Problem& problem, const Loops<T>& loops, int samples, bool merge, Arena& arena)
      : problem_(problem),
        loops_(loops),
        width_(round_up(problem.embed, loops.lanes)),
        capacity_(round_up(samples, kPack)),
        merge_(merge) {
    const int width = width_, capacity = capacity_, most_rows = capacity * problem.fields;
    rows_ = arena.take<const T*>(most_rows + 1) + 1;
    T* zero_row = arena.take<T>(width);
    std::fill_n(zero_row, width, T(0));
    rows_[kAbsent] = zero_row;
    row_of_ = arena.take<int32_t>(most_rows);
    table_rows_ = arena.take<int64_t>(most_rows);
    values_ = problem.values ? arena.take<T>(most_rows) : nullptr;
    const bool copies =
        problem.values || width != problem.embed || problem.dtype == DType::kBFloat16;
    copied_rows_ = copies ? arena.take<T>(int64_t(most_rows) * width) : nullptr;
    nan_row_ = arena.take<T>(width);
    std::fill_n(nan_row_, width, std::numeric_limits<T>::quiet_NaN());
    sample_keys_ = problem.seed ? arena.take<uint32_t>(capacity) : nullptr;
    present_ = arena.take<int32_t>(capacity);
    if (!merge) return;
    while ((1 << hash_bits_) < 8 * capacity) ++hash_bits_;
    buckets_ = arena.take<int32_t>(1 << hash_bits_);
    repeats_ = arena.take<int32_t>(problem.fields);
    first_rows_ = arena.take<int32_t>(problem.fields + 1);
    first_rows_[0] = 0;
  }

  void load(int64_t first_sample, int samples) {
    first_sample_ = first_sample;
    samples_ = samples;
    problem_.index ? find_table_rows() : find_dense_rows();
    if (copied_rows_) copy_rows();
    for (int sample = 0; sample_keys_ && sample < round_up(samples, kPack); ++sample) {
      sample_keys_[sample] = dropout_sample_key(*problem_.seed, first_sample + sample);
    }
  }

  int samples() const { return samples_; }
  // The row that each sample holds in a field, or kAbsent; padded to whole packs.
  const int32_t* rows_in(int field) const { return row_of_ + field * capacity_; }
  // With `merge`: how many samples hold a row that an earlier one holds, and where a field's rows
  // start.
  int repeats(int field) const { return repeats_[field]; }
  int first_row(int field) const { return first_rows_[field]; }
  int row_count() const { return row_count_; }
  // For each row of the table form: where it lies in the table, and its value unless all are 1.
  const int64_t* table_rows() const { return table_rows_; }
  const T* values() const { return values_; }

  Items<T> items(const Item* list, int count) const { return {list, count, rows_, sample_keys_}; }

  Panel<T> panel() const {
    const int samples = round_up(samples_, kPack);
    return {problem_.fields,
            problem_.pairs,
            samples,
            capacity_,
            present_count_ == samples * problem_.fields,
            row_of_,
            rows_,
            sample_keys_};
  }

 private:
  template <typename Number>
  const Number* dense_rows() const {
    return static_cast<const Number*>(problem_.embeddings) +
           first_sample_ * problem_.fields * problem_.embed;
  }

  // Dense rows are numbered as they lie in [B, m], absent ones too.
  void find_dense_rows() {
    const int fields = problem_.fields, samples = samples_, embed = problem_.embed;
    const uint8_t* mask = problem_.mask ? problem_.mask + first_sample_ * fields : nullptr;
    row_count_ = samples * fields;
    for (int row = 0; problem_.dtype != DType::kBFloat16 && row < row_count_; ++row) {
      rows_[row] = dense_rows<T>() + row * embed;
      prefetch(mask && !mask[row] ? nan_row_ : rows_[row], embed);
    }
    present_count_ = 0;
    for (int field = 0; field < fields; ++field) {
      int32_t* row_of = row_of_ + field * capacity_;
      int absent = 0;
      for (int b = 0, row = field; b < samples; ++b, row += fields) {
        const int missing = mask && !mask[row];
        row_of[b] = row | -missing;
        absent += missing;
      }
      std::fill(row_of + samples, row_of + round_up(samples, kPack), kAbsent);
      present_count_ += samples - absent;
    }
  }

  // Table rows are numbered field by field.
  void find_table_rows() {
    const int fields = problem_.fields, samples = samples_;
    const T* values = static_cast<const T*>(problem_.values);
    if (merge_) std::fill_n(buckets_, 1 << hash_bits_, -1);
    row_count_ = present_count_ = 0;
    for (int field = 0; field < fields; ++field) {
      int32_t *present = present_, *row_of = row_of_ + field * capacity_;
      const int64_t first = first_sample_ * fields + field;
      int count = 0;
      for (int b = 0; b < samples; ++b) {
        present[count] = b;
        count += is_present<T>(problem_, first + b * fields);
      }
      std::fill_n(row_of, round_up(samples, kPack), kAbsent);
      present_count_ += count;
      const int field_start = row_count_;
      for (int n = 0; n < count; ++n) {
        const int64_t at = first + present[n] * fields, index = problem_.index[at];
        const T value = values ? values[at] : T(1);
        row_of[present[n]] = merge_ ? merge_row(index, value, field_start) : add_row(index, value);
      }
      if (!merge_) continue;
      first_rows_[field + 1] = row_count_;
      repeats_[field] = count - (row_count_ - field_start);
    }
  }

  int add_row(int64_t index, T value) {
    const T* table = static_cast<const T*>(problem_.embeddings);
    const T* source = index < problem_.table_rows ? table + index * problem_.embed : nan_row_;
    prefetch(source, problem_.embed);
    rows_[row_count_] = source;
    table_rows_[row_count_] = index;
    if (values_) values_[row_count_] = value;
    return row_count_++;
  }

  // Buckets that hold a row of an earlier field count as empty.
  int merge_row(int64_t index, T value, int field_start) {
    const float rounded_value = value;
    uint32_t value_bits;
    std::memcpy(&value_bits, &rounded_value, sizeof value_bits);
    size_t bucket =
        (index + (uint64_t(value_bits) << 20)) * 0x9e3779b97f4a7c15u >> (64 - hash_bits_);
    for (int row; (row = buckets_[bucket]) >= field_start;
         bucket = (bucket + 1) & ((1 << hash_bits_) - 1)) {
      if (table_rows_[row] == index && (!values_ || values_[row] == value)) return row;
    }
    return buckets_[bucket] = add_row(index, value);
  }

  void copy_rows() {
    if (problem_.dtype == DType::kBFloat16) {
      prefetch(dense_rows<BFloat16>(), row_count_ * problem_.embed);
      loops_.widen_rows(dense_rows<BFloat16>(), row_count_, problem_.embed, copied_rows_, width_);
    } else {
      loops_.scale_rows(rows_, values_, row_count_, problem_.embed, copied_rows_, width_);
    }
    for (int row = 0; row < row_count_; ++row) rows_[row] = copied_rows_ + int64_t(row) * width_;
  }

  const Problem& problem_;
  const Loops<T>& loops_;
  const int width_, capacity_;
  const bool merge_;
  int64_t first_sample_ = 0;
  int samples_ = 0, row_count_ = 0, present_count_ = 0, hash_bits_ = 1;

  const T** rows_;
  T *copied_rows_, *nan_row_;
  uint32_t* sample_keys_;
  int32_t* row_of_;      // [m, capacity]
  int32_t* present_;     // [capacity]: the samples in which one field is present
  int64_t* table_rows_;  // [rows]
  T* values_;            // [rows]
  // Only with `merge`.
  int32_t* buckets_ = nullptr;     // the rows of one field, by the hash of their index and value
  int32_t* repeats_ = nullptr;     // [m]
  int32_t* first_rows_ = nullptr;  // [m + 1]
};

}  // namespace iofm::cpu
