// libFM, libsvm and libffm text to arrays, for iofm_ext/data/read/libfm.py.

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>

#include "cpu/entries/arrays.h"

namespace py = pybind11;

namespace iofm::entries {
namespace {

constexpr int kExactDigits = 15;  // a double holds any number of so many, and any such power of 10
constexpr int kLongestNumber = 64;
constexpr int kShownBytes = 40;  // on either side of a fault

bool is_digit(char c) { return uint8_t(c - '0') < 10; }
bool is_space(char c) { return uint8_t(c - '\t') <= ' ' - '\t'; }
bool ends_item(char c) { return is_space(c) || c == '#'; }

class Parser {
 public:
  // `text` ends in a line feed, at which every loop over bytes stops.
  Parser(std::string_view text, py::str path, int64_t first_line, bool labelled, int64_t most_index)
      : text_(text), path_(path), line_(first_line), labelled_(labelled), most_index_(most_index) {
    if (text.empty() || text.back() != '\n')
      throw py::value_error("the text must end in a line feed");
    // Kept between calls: fresh pages would cost more than the parsing.
    static thread_local Buffers buffers;
    const size_t most = text.size() / 4 + 1;
    if (buffers.values.size() < most)
      buffers = {Numbers(most), Numbers(most), std::vector<float>(most)};
    entries_ = &buffers;
  }

  py::tuple parse() {
    for (const char* at = text_.data(); at < text_.data() + text_.size(); ++line_) at = row(at) + 1;
    if (labelled_ && !groups_.empty() && lacks_group_) {
      line_ = lines_[lacks_group_row_];
      fail(lacks_group_, "must be followed by one qid, as in other rows");
    }
    const auto if_any = [&](bool any, const auto& items) {
      return any ? py::object(to_array(items, count_)) : py::none();
    };
    return py::make_tuple(to_array(lines_), to_array(labels_), groups_, to_array(lengths_),
                          to_array(entries_->indexes, count_),
                          if_any(has_values_, entries_->values),
                          if_any(parts_ == 3, entries_->fields));
  }

 private:
  using Numbers = std::vector<uint32_t>;
  struct Buffers {
    Numbers indexes, fields;
    std::vector<float> values;
  };

  // Returns the line feed at its end.
  const char* row(const char* at) {
    const size_t first_entry = count_;
    const char* first = nullptr;
    int groups = 0;
    for (;;) {
      while (is_space(*at) && *at != '\n') ++at;
      if (*at == '#') at = std::find(at, text_.data() + text_.size(), '\n');
      if (*at == '\n') break;
      if (const char* next = first ? plain_entry(at) : nullptr) {
        at = next;
        continue;
      }
      const char* item = at;
      const bool is_first = !first,
                 is_group = at[0] == 'q' && at[1] == 'i' && at[2] == 'd' && at[3] == ':';
      if (is_first) first = item;
      double numbers[3];
      const int parts = read_item(at += is_group ? 4 : 0, numbers);
      if (is_first && labelled_ && (parts > 1 || is_group))
        fail(item, "stands where the label should be");
      if (is_group) {
        if (parts != 1) fail(item, "is not qid:number");
        if (!groups++) groups_.append(py::bytes(item + 4, at - item - 4));
      } else if (is_first && parts == 1) {
        labels_.push_back(numbers[0]);
      } else {
        add_entry(item, numbers, parts);
      }
    }
    if (!first) return at;
    if (groups != 1 && !lacks_group_) {
      lacks_group_ = first;
      lacks_group_row_ = lines_.size();
    }
    lines_.push_back(line_);
    lengths_.push_back(count_ - first_entry);
    return at;
  }

  // Takes the usual entry, of short whole numbers alone, and returns its end; or else null.
  const char* plain_entry(const char* at) {
    const auto whole = [&at](uint32_t& number) {
      const char* start = at;
      for (number = 0; is_digit(*at); ++at) number = 10 * number + (*at - '0');
      return size_t(at - start - 1) < 9;
    };
    uint32_t field = 0, index, value;
    if (!parts_ || (parts_ == 3 && !(whole(field) && *at++ == ':'))) return nullptr;
    if (!(whole(index) && *at++ == ':' && whole(value) && is_space(*at))) return nullptr;
    if (index > most_index_ || field > most_index_ / 2) return nullptr;
    store(field, index, value);
    return at;
  }

  void add_entry(const char* item, const double* numbers, int parts) {
    if (!parts_) parts_ = parts == 3 ? 3 : 2;
    if (parts != parts_)
      fail(item, parts_ == 3 ? "is not field:index:value" : "is not index:value");
    const auto whole = [&](double number, const char* name, int64_t limit) {
      if (number > limit) {
        fail(item,
             py::str("has its {} past the limit of {:,}").format(name, limit).cast<std::string>());
      }
      if (number < 0 || number != uint32_t(number)) {
        fail(item, std::string("needs a whole ") + name + " from 0 up");
      }
      return uint32_t(number);
    };
    const uint32_t field = parts == 3 ? whole(numbers[0], "field", most_index_ / 2) : 0;
    const uint32_t index = whole(numbers[parts - 2], "index", most_index_);
    if (std::abs(numbers[parts - 1]) > std::numeric_limits<float>::max()) {
      fail(item, "has a value too large for float32");
    }
    store(field, index, numbers[parts - 1]);
  }

  void store(uint32_t field, uint32_t index, float value) {
    entries_->fields[count_] = field;
    entries_->indexes[count_] = index;
    entries_->values[count_++] = value;
    has_values_ |= value != 1;
  }

  // Reads numbers with colons between them, keeps up to three, and returns how many there are.
  int read_item(const char*& at, double* numbers) const {
    for (int parts = 1;; ++parts, ++at) {
      numbers[std::min(parts, 3) - 1] = read_number(at);
      if (*at != ':') return parts;
    }
  }

  double read_number(const char*& at) const {
    const char* const start = at;
    const bool negative = *at == '-';
    at += negative || *at == '+';
    uint64_t mantissa = 0, scale = 1;
    int digits = 0;
    for (; is_digit(*at); ++at, ++digits) mantissa = 10 * mantissa + (*at - '0');
    if (*at == '.') {
      for (++at; is_digit(*at); ++at, ++digits, scale *= 10) mantissa = 10 * mantissa + (*at - '0');
    }
    const char* const plain_end = at;
    while (*at != ':' && !ends_item(*at)) ++at;
    if (at != plain_end || digits == 0 || digits > kExactDigits) return general_number(start, at);
    const double number = double(int64_t(mantissa)) / double(int64_t(scale));
    return negative ? -number : number;
  }

  // As Python reads it, whatever the locale.
  double general_number(const char* start, const char* end) const {
    if (start == end) fail(start, "lacks a number beside its colon");
    if (end - start > kLongestNumber) fail(start, "is too long for a number");
    if (std::any_of(start, end, [](uint8_t c) { return c == '_' || c < '\t'; })) {
      fail(start, "is not a number");
    }
    char* stop;
    const double number = PyOS_string_to_double(start, &stop, nullptr);
    if (stop == end && std::isfinite(number)) return number;
    PyErr_Clear();
    fail(start, "is not a finite number");
  }

  // Shows the item around a byte.
  [[noreturn]] void fail(const char* at, const std::string& problem) const {
    const char *start = at, *end = at;
    while (start > text_.data() && at - start < kShownBytes && !is_space(start[-1])) --start;
    while (end - at < kShownBytes && !ends_item(*end)) ++end;
    const py::object item = py::bytes(start, end - start).attr("decode")("utf-8", "replace");
    PyErr_SetObject(PyExc_ValueError,
                    py::str("{}, line {}: {!r} {}").format(path_, line_, item, problem).ptr());
    throw py::error_already_set();
  }

  const std::string_view text_;
  const py::str path_;
  int64_t line_;
  const bool labelled_;
  const int64_t most_index_;

  Buffers* entries_;
  size_t count_ = 0;
  int parts_ = 0;  // of every entry, once there is one
  bool has_values_ = false;
  std::vector<int64_t> lines_, lengths_;
  std::vector<double> labels_;
  py::list groups_;
  const char* lacks_group_ = nullptr;  // the first row without exactly one qid
  size_t lacks_group_row_ = 0;
};

}  // namespace

// Returns each row's line, label, qid and length; then the indexes, the values unless all are 1,
// and the fields if there are any.
void bind_parser(py::module_& module) {
  module.def("parse_libfm", [](std::string_view text, py::str path, int64_t first_line,
                               bool labelled, int64_t most_index) {
    return Parser(text, path, first_line, labelled, most_index).parse();
  });
}

}  // namespace iofm::entries
