// Lists a batch's present slots, and shares the sums over them among threads. Forward shares out
// samples and backward table rows, so no result depends on the number of threads.

#include "cpu/sums/sums.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <memory>

#include "bindings.h"
#include "cpu/arena.h"
#include "cpu/distinct_rows.h"
#include "cpu/parallel.h"
#include "cpu/sums/work.h"

namespace py = pybind11;

namespace iofm::cpu {
namespace {

constexpr int64_t kVectorsWorthAThread = 16384;

using Spans = std::vector<std::pair<int32_t, int32_t>>;

// Unlike a vector, it is not filled.
template <typename T>
std::unique_ptr<T[]> new_array(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

// A batch of ids [B, m, n], with fewer than 2^31 slots, for tables of fewer than 2^31 rows.
template <typename T>
class Listed {
 public:
  // `spans` holds each field's first table row and number of ids, and has one entry for rows
  // without fields. Values, and `kept` [B, m], may be None.
  Listed(py::handle ids, bool wide_ids, py::handle values, py::handle kept, const Spans& spans,
         int64_t batch, int fields, int slots)
      : batch_(batch),
        fields_(fields),
        slots_(slots),
        starts_(new_array<int32_t>(batch + 1)),
        rows_(new_array<int32_t>(batch * fields * slots + kEntriesAhead)),
        field_of_(new_array<int32_t>(batch * fields * slots + 1)) {
    if (!values.is_none()) values_ = new_array<T>(batch * fields * slots + 1);
    std::vector<Range> ranges(fields);
    for (int field = 0; field < fields; ++field) {
      const auto [first, size] = spans.at(spans.size() == 1 ? 0 : field);
      ranges[field] = {first, uint32_t(size)};
      table_rows_ = std::max<int64_t>(table_rows_, first + size);
    }
    const T* numbers = address<T>(values);
    const uint8_t* mask = address<uint8_t>(kept);
    wide_ids ? list(address<int64_t>(ids), numbers, mask, ranges.data())
             : list(address<int32_t>(ids), numbers, mask, ranges.data());
  }

  // Whether an id lies outside its field. Such slots are not listed.
  bool has_stray() const { return has_stray_; }
  bool is_full() const { return starts_[batch_] == batch_ * fields_ * slots_; }

  void forward(int pairs, py::handle linear, py::handle table, int width, py::handle totals,
               py::handle bias, py::handle scores, py::handle pooled, const std::string& isa,
               int threads) const {
    const Sums<T> sums = describe(pairs, linear, table, width, totals);
    T *const to_scores = address<T>(scores), *const to_pooled = address<T>(pooled);
    const T first_term = *address<T>(bias);
    const SumLoops<T> loops = loops_for(isa);
    const int parts = useful_threads(width, threads);
    share_out(sums, loops, parts, threads, [&](int part, T* scratch) {
      loops.forward(sums, batch_ * part / parts, batch_ * (part + 1) / parts, first_term, to_scores,
                    to_pooled, scratch);
    });
  }

  // The number of rows in a sparse gradient.
  int64_t count_distinct() {
    if (ranks_) return distinct_.size();
    const int32_t *rows = rows_.get(), count = starts_[batch_];
    DistinctRows found(table_rows_);
    for (int entry = 0; entry < count; ++entry) found.add(rows[entry]);
    distinct_ = found.list();
    ranks_ = new_array<int32_t>(count + kEntriesAhead);
    int32_t* ranks = ranks_.get();
    for (int entry = 0; entry < count; ++entry) ranks[entry] = found.rank(rows[entry]);
    std::fill_n(ranks + count, kEntriesAhead, 0);
    return distinct_.size();
  }

  // The gradients have a row for each distinct row, which `rows` names; or, without it, for all.
  void backward(int pairs, py::handle linear, py::handle table, int width, py::handle totals,
                py::handle grad_scores, py::handle grad_pooled, py::handle rows,
                py::handle grad_linear, py::handle grad_table, const std::string& isa,
                int threads) {
    const Sums<T> sums = describe(pairs, linear, table, width, totals);
    const bool sparse = !rows.is_none();
    const int32_t count = int32_t(sparse ? count_distinct() : table_rows_);
    if (sparse) std::copy_n(distinct_.data(), count, address<int64_t>(rows));
    const SumGradients<T> all{
        address<T>(grad_scores), address<T>(grad_pooled), (sparse ? ranks_ : rows_).get(), 0, count,
        address<T>(grad_linear), address<T>(grad_table)};
    const SumLoops<T> loops = loops_for(isa);
    const int parts = useful_threads(width, threads);
    const std::vector<int32_t> edges = even_edges(all.targets, count, parts);
    share_out(sums, loops, parts, threads, [&](int part, T* scratch) {
      SumGradients<T> own = all;
      own.begin = edges[part];
      own.end = edges[part + 1];
      std::fill(own.linear + own.begin, own.linear + own.end, T(0));
      std::fill(own.table + int64_t(own.begin) * width, own.table + int64_t(own.end) * width, T(0));
      loops.backward(sums, batch_, own, scratch);
    });
  }

 private:
  struct Range {
    int32_t first;
    uint32_t size;
  };

  // Every slot is written and only the present ones are counted: a branch would be unpredictable.
  template <typename Id>
  void list(const Id* ids, const T* values, const uint8_t* kept, const Range* ranges) {
    using Unsigned = std::make_unsigned_t<Id>;
    int32_t *const rows = rows_.get(), *const field_of = field_of_.get();
    T* const listed_values = values_.get();
    const int fields = fields_;
    int64_t count = 0;
    bool stray = false;
    const auto list_all = [&](auto slots, auto plain) {
      for (int64_t sample = 0, at = 0; sample < batch_; ++sample) {
        starts_[sample] = int32_t(count);
        for (int field = 0; field < fields; ++field) {
          const Range range = ranges[field];
          for (int slot = 0; slot < slots; ++slot, ++at) {
            const Unsigned id = ids[at];
            bool present = id < range.size;
            stray |= Unsigned(id + 1) > range.size;
            rows[count] = int32_t(range.first + id);
            field_of[count] = field;
            if (!plain && values) present &= (listed_values[count] = values[at]) != 0;
            if (!plain && kept) present &= kept[sample * fields + field];
            count += present;
          }
        }
      }
    };
    constexpr std::integral_constant<int, 1> one;
    if (slots_ > 1) {
      list_all(slots_, false);
    } else {
      values || kept ? list_all(one, false) : list_all(one, std::true_type{});
    }
    starts_[batch_] = int32_t(count);
    std::fill_n(rows + count, kEntriesAhead, 0);
    has_stray_ = stray;
  }

  Sums<T> describe(int pairs, py::handle linear, py::handle table, int width,
                   py::handle totals) const {
    return {{starts_.get(), rows_.get(), field_of_.get(), values_.get(), fields_, slots_ > 1},
            Pairs(pairs),
            address<T>(linear),
            address<T>(table),
            width,
            address<T>(totals)};
  }

  static SumLoops<T> loops_for(const std::string& name) {
    return with_isa(isa_named(name), [](auto isa) { return sum_loops<isa(), T>(); });
  }

  int useful_threads(int width, int threads) const {
    const int64_t vectors = int64_t(starts_[batch_]) * ceil_div(width, 16);
    return int(std::clamp<int64_t>(vectors / kVectorsWorthAThread, 1, threads));
  }

  // Ranges of targets with about as many entries in each, judged on the first few.
  std::vector<int32_t> even_edges(const int32_t* targets, int32_t count, int parts) const {
    std::vector<int32_t> edges(parts + 1, 0);
    std::vector<int32_t> some(targets, targets + std::min(starts_[batch_], 256 * (parts - 1)));
    std::sort(some.begin(), some.end());
    for (int part = 1; part < parts; ++part) edges[part] = some[some.size() * part / parts];
    edges[parts] = count;
    return edges;
  }

  template <typename Body>
  static void share_out(const Sums<T>& sums, const SumLoops<T>& loops, int parts, int threads,
                        Body body) {
    py::gil_scoped_release release;
    Arena arena;
    const int64_t size = round_up(loops.scratch_size(sums), 16);
    T* scratch = arena.take<T>(size * parts);
    run_parts(parts, threads, [&](int part) {
      std::fill_n(scratch + part * size, size, T(0));
      body(part, scratch + part * size);
    });
  }

  const int64_t batch_;
  const int fields_, slots_;
  int64_t table_rows_ = 0;
  bool has_stray_ = false;
  std::unique_ptr<int32_t[]> starts_, rows_, field_of_, ranks_;
  std::unique_ptr<T[]> values_;
  std::vector<int64_t> distinct_;
};

template <typename T>
void bind_listed(py::module_& module, const char* name) {
  using py::handle;
  py::class_<Listed<T>>(module, name)
      .def(py::init<handle, bool, handle, handle, Spans, int64_t, int, int>())
      .def("has_stray", &Listed<T>::has_stray)
      .def("is_full", &Listed<T>::is_full)
      .def("count_distinct", &Listed<T>::count_distinct)
      .def("forward", &Listed<T>::forward)
      .def("backward", &Listed<T>::backward);
}

}  // namespace
}  // namespace iofm::cpu

void iofm::bind_sums(py::module_& module) {
  cpu::bind_listed<float>(module, "ListedFloats");
  cpu::bind_listed<double>(module, "ListedDoubles");
}
