// The passes over every entry that iofm_ext/data/encode/sparse.py makes. That file decides.

#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "cpu/entries/arrays.h"
#include "cpu/entries/key_table.h"

namespace py = pybind11;

namespace iofm::entries {
namespace {

constexpr int64_t kKeysAhead = 24;  // a key's record is fetched this many entries before its turn
constexpr int32_t kNoField = -1, kAbsent = -1;

template <typename T>
using Maybe = std::optional<Array<T>>;

// The numbers of an array that must have `size` of them; null for None.
template <typename T>
const T* numbers(const Array<T>& array, int64_t size) {
  if (array.size() != size) throw py::value_error("the arrays of a block differ in length");
  return array.data();
}

template <typename T>
const T* numbers(const Maybe<T>& array, int64_t size) {
  return array ? numbers(*array, size) : nullptr;
}

// Calls body(row, first entry, end) on each row.
template <typename Body>
void for_each_row(const Array<int64_t>& lengths, int64_t entries, Body body) {
  const int64_t *length = lengths.data(), rows = lengths.size();
  for (int64_t row = 0, start = 0; row < rows; start += length[row++]) {
    if (length[row] < 0 || length[row] > entries - start)
      throw py::value_error("a row is too long");
    body(row, start, start + length[row]);
  }
}

struct Keys {
  const int64_t size;
  const uint32_t *indexes, *fields;

  Keys(const Array<uint32_t>& index_array, const Maybe<uint32_t>& field_array)
      : size(index_array.size()), indexes(index_array.data()), fields(numbers(field_array, size)) {}

  int64_t operator[](int64_t at) const {
    return (fields ? int64_t(fields[at]) << 32 : 0) | indexes[at];
  }
  int64_t ahead_of(int64_t at) const { return (*this)[std::min(at + kKeysAhead, size - 1)]; }
};

// What the training rows have shown of each feature.
class Tally {
 public:
  // An entry's place is its position in its row, unless `places` gives it; below 0, it is skipped.
  void add(const Array<int64_t>& lengths, const Array<bool>& counted,
           const Array<uint32_t>& indexes, const Maybe<uint32_t>& fields,
           const Maybe<float>& value_array, const Maybe<int32_t>& place_array,
           bool with_neighbours) {
    const Keys keys(indexes, fields);
    const bool* is_counted = numbers(counted, lengths.size());
    const float* values = numbers(value_array, keys.size);
    const int32_t* places = numbers(place_array, keys.size);
    std::vector<uint32_t> neighbours;
    for_each_row(lengths, keys.size, [&](int64_t row, int64_t start, int64_t end) {
      if (!is_counted[row]) return;
      table_.reserve(end - start);
      if (with_neighbours) find_neighbours(keys.indexes + start, end - start, neighbours);
      for (int64_t at = start; at < end; ++at) {
        table_.prefetch(keys.ahead_of(at));
        const int32_t place = places ? places[at] : int32_t(at - start);
        if (place < 0) continue;
        Record& record = table_.find_or_add(keys[at]);
        record.count += record.count < std::numeric_limits<uint32_t>::max();
        record.first = std::min(record.first, place);
        record.last = std::max(record.last, place);
        record.largest = std::max(record.largest, values ? std::abs(values[at]) : 1);
        if (with_neighbours) record.reach = std::max(record.reach, neighbours[at - start]);
      }
    });
  }

  // Arrays of Record's members, in no order.
  py::tuple arrays() const {
    return py::make_tuple(column(&Record::key), column(&Record::count), column(&Record::first),
                          column(&Record::last), column(&Record::reach), column(&Record::largest));
  }

 private:
  struct Record {
    int64_t key = kNoKey;
    uint32_t count = 0;
    int32_t first = std::numeric_limits<int32_t>::max(), last = 0;  // places
    uint32_t reach = 0;  // 1 more than the highest index, up to its own, that shares a row with it
    float largest = 0;   // absolute value
  };

  // Record::reach within one row.
  void find_neighbours(const uint32_t* indexes, int64_t count, std::vector<uint32_t>& reach) {
    order_.resize(count);
    reach.resize(count);
    for (int64_t at = 0; at < count; ++at) order_[at] = uint64_t(indexes[at]) << 32 | at;
    if (!std::is_sorted(order_.begin(), order_.end())) std::sort(order_.begin(), order_.end());
    uint32_t before = 0;
    for (const uint64_t item : order_)
      reach[uint32_t(item)] = std::exchange(before, (item >> 32) + 1);
  }

  template <typename T>
  Array<T> column(T Record::* member) const {
    Array<T> array(table_.size());
    T* target = array.mutable_data();
    for (const Record& record : table_.records()) {
      if (record.key != kNoKey) *target++ = record.*member;
    }
    return array;
  }

  KeyTable<Record> table_;
  std::vector<uint64_t> order_;
};

// Two numbers for each feature.
class Lookup {
 public:
  Lookup(const Array<int64_t>& keys, const Array<int32_t>& field_array,
         const Array<int32_t>& id_array) {
    const int64_t size = keys.size();
    const int32_t *fields = numbers(field_array, size), *ids = numbers(id_array, size);
    table_.reserve(2 * size);
    for (int64_t at = 0; at < size; ++at) {
      table_.prefetch(keys.data()[std::min(at + kKeysAhead, size - 1)]);
      table_.find_or_add(keys.data()[at]) = {keys.data()[at], fields[at], ids[at]};
    }
  }

  // Each entry's field and id; kNoField and 0 where its key is not held.
  py::tuple find(const Array<uint32_t>& indexes, const Maybe<uint32_t>& stated_fields) const {
    const Keys keys(indexes, stated_fields);
    Array<int32_t> field_array(keys.size), id_array(keys.size);
    int32_t *fields = field_array.mutable_data(), *ids = id_array.mutable_data();
    for (int64_t at = 0; at < keys.size; ++at) {
      table_.prefetch(keys.ahead_of(at));
      const Record& record = table_.find(keys[at]);
      fields[at] = record.field;
      ids[at] = record.id;
    }
    return py::make_tuple(field_array, id_array);
  }

 private:
  struct Record {
    int64_t key = kNoKey;
    int32_t field = kNoField, id = 0;
  };
  KeyTable<Record> table_;
};

// Entries as rows of slots: the ids, the values or None, and each field's number of slots. Entries
// of kNoField, or whose value is 0, are left out.
py::tuple fill_slots(const Array<int64_t>& lengths, const Array<int32_t>& field_array,
                     const Array<int32_t>& id_array, const Maybe<float>& value_array,
                     int field_count) {
  const int64_t size = field_array.size();
  const int32_t *fields = field_array.data(), *ids = numbers(id_array, size);
  const float* values = numbers(value_array, size);
  // Calls body(row, entry, its rank in its field) on those that stay.
  std::vector<int32_t> used(field_count);
  const auto for_each_entry = [&](auto body) {
    for_each_row(lengths, size, [&](int64_t row, int64_t start, int64_t end) {
      std::fill(used.begin(), used.end(), 0);
      for (int64_t at = start; at < end; ++at) {
        if (uint32_t(fields[at]) >= uint32_t(field_count) || (values && values[at] == 0)) continue;
        body(row, at, used[fields[at]]++);
      }
    });
  };
  std::vector<int32_t> widths(field_count, 1);
  bool all_ones = true;
  for_each_entry([&](int64_t, int64_t at, int32_t rank) {
    if (rank >= widths[fields[at]]) widths[fields[at]] = rank + 1;
    all_ones &= !values || values[at] == 1;
  });
  std::vector<int64_t> firsts(field_count + 1);
  std::partial_sum(widths.begin(), widths.end(), firsts.begin() + 1);
  const int64_t rows = lengths.size(), width = firsts.back();
  Array<int32_t> slot_ids({rows, width});
  Array<float> slot_values({all_ones ? 0 : rows, width});
  int32_t* to_ids = slot_ids.mutable_data();
  float* to_values = slot_values.mutable_data();
  std::fill_n(to_ids, slot_ids.size(), kAbsent);
  std::fill_n(to_values, slot_values.size(), 0.0f);
  for_each_entry([&](int64_t row, int64_t at, int32_t rank) {
    const int64_t slot = row * width + firsts[fields[at]] + rank;
    to_ids[slot] = ids[at];
    if (!all_ones) to_values[slot] = values[at];
  });
  return py::make_tuple(slot_ids, all_ones ? py::object(py::none()) : slot_values, widths);
}

// Whether a row has two entries of one field.
bool repeats_a_field(const Array<int64_t>& lengths, const Array<uint32_t>& field_array) {
  const uint32_t* fields = field_array.data();
  std::vector<uint32_t> sorted;
  bool repeats = false;
  for_each_row(lengths, field_array.size(), [&](int64_t, int64_t start, int64_t end) {
    const uint32_t *first = fields + start, *last = fields + end;
    if (repeats || std::adjacent_find(first, last, std::greater_equal<>()) == last) return;
    sorted.assign(first, last);
    std::sort(sorted.begin(), sorted.end());
    repeats = std::adjacent_find(sorted.begin(), sorted.end()) != sorted.end();
  });
  return repeats;
}

}  // namespace

void bind_encoder(py::module_& module) {
  py::class_<Tally>(module, "Tally")
      .def(py::init())
      .def("add", &Tally::add)
      .def("arrays", &Tally::arrays);
  py::class_<Lookup>(module, "Lookup")
      .def(py::init<Array<int64_t>, Array<int32_t>, Array<int32_t>>())
      .def("find", &Lookup::find);
  module.def("fill_slots", fill_slots);
  module.def("repeats_a_field", repeats_a_field);
}

}  // namespace iofm::entries
