// Finds the distinct rows of a sparse gradient, and the entries that name each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <stdexcept>
#include <vector>

#include "cpu/distinct_rows.h"

namespace iofm::optim {

struct RowGroups {
  std::vector<int64_t> rows;     // distinct and ascending
  std::vector<int32_t> starts;   // rows[i] is named by entries[starts[i] .. starts[i + 1])
  std::vector<int32_t> entries;  // ascending within a row, so that sums have one fixed order
  bool is_one_to_one = false;    // entry i alone names rows[i]; the last two are then left out

  // Entries outside [0, table_rows) are left out.
  void find(const int64_t* index, int64_t count, int64_t table_rows, bool with_entries) {
    if (count > std::numeric_limits<int32_t>::max())
      throw std::invalid_argument("a sparse gradient may hold at most 2^31 - 1 entries");
    const int64_t* end = index + count;
    is_one_to_one = count && index[0] >= 0 && end[-1] < table_rows &&
                    std::adjacent_find(index, end, std::greater_equal<>()) == end;
    if (is_one_to_one) return rows.assign(index, end);
    const auto is_inside = [table_rows](int64_t row) {
      return uint64_t(row) < uint64_t(table_rows);
    };
    cpu::DistinctRows distinct(table_rows);
    for (const int64_t* row = index; row < end; ++row)
      if (is_inside(*row)) distinct.add(*row);
    rows = distinct.list();
    if (!with_entries) return;
    std::vector<int32_t> group_of(count);
    std::transform(index, end, group_of.begin(),
                   [&](int64_t row) { return is_inside(row) ? distinct.rank(row) : -1; });
    list_entries(group_of);
  }

 private:
  // A counting sort: starts[i] holds the end of group i, and falls to its start as it fills.
  void list_entries(const std::vector<int32_t>& group_of) {
    starts.assign(rows.size() + 1, 0);
    for (int32_t group : group_of)
      if (group >= 0) ++starts[group];
    for (size_t group = 1; group < starts.size(); ++group) starts[group] += starts[group - 1];
    entries.resize(starts.back());
    for (int32_t entry = int32_t(group_of.size()) - 1; entry >= 0; --entry)
      if (group_of[entry] >= 0) entries[--starts[group_of[entry]]] = entry;
  }
};

}  // namespace iofm::optim
