// Both products with the ReLU's bits in one visit to each item, for a network of few hidden units.
//
// The units are cut into groups, and each pattern of a group's bits has an entry: the sum of those
// units' rows of h W, and a bucket. An item adds up the sums of its patterns, which is M @ (h W),
// and drops its g X into their buckets. Now and then the buckets are emptied into G.
//
// Entries lie as [slices of columns, groups, patterns], and hold a sum and a bucket for each vector
// of the slice.
#pragma once

#include "cpu/simd.h"
#include "cpu/work.h"

namespace iofm::cpu {
namespace {

// Backward keeps a slice of I and O and of their gradients in registers.
constexpr int kSliceOfRow = kRegisters / 8;
static_assert(kWidestSlice % (kSliceOfRow * kLanes<float>) == 0);

template <typename T>
class Buckets {
 public:
  Buckets(const Network<T>& network, const Workspace<T>& workspace)
      : network_(network),
        entries_(workspace.buckets),
        entry_size_(2 * smaller(network.width, kSliceOfRow * kLanes<T>)) {}

  // The entries of the slice that starts at `column`.
  T* slice(int column) const {
    return entries_ + (int64_t(2 * column * network_.groups) << network_.group_units);
  }

  // Fills in the sums, and clears the buckets.
  void start() const {
    for_each_vector([&](T* entries, int first_unit, int units, int column) {
      store(entries, Vec<T>{});
      store(entries + kLanes<T>, Vec<T>{});
      for (int bit = 0; bit < units; ++bit) {
        const int unit = first_unit + bit, half = entry_size_ << bit;
        const Vec<T> row =
            network_.projection[unit] * load(network_.weight + unit * network_.width + column);
        for (T* entry = entries; entry < entries + half; entry += entry_size_) {
          store(entry + half, load(entry) + row);
          store(entry + half + kLanes<T>, Vec<T>{});
        }
      }
    });
  }

  // A unit gets the half of the buckets that have its bit. That half then joins the other.
  void empty_into(T* gated_inputs) const {
    for_each_vector([&](T* entries, int first_unit, int units, int column) {
      T* buckets = entries + kLanes<T>;
      for (int bit = units - 1; bit >= 0; --bit) {
        const int half = entry_size_ << bit;
        Vec<T> sum{};
        for (T* bucket = buckets; bucket < buckets + half; bucket += entry_size_) {
          const Vec<T> held = load(bucket + half);
          store(bucket + half, Vec<T>{});
          add_to(bucket, held);
          sum += held;
        }
        add_to(gated_inputs + (first_unit + bit) * network_.stride + column, sum);
      }
      store(buckets, Vec<T>{});
    });
  }

  // Where in a slice each item finds its entries, as [groups, kBucketBlockItems].
  void locate(const uint16_t* bits, int packs, uint32_t* offsets) const {
    using Words = Vec<float, uint32_t>;
    const int group_units = network_.group_units, hidden = network_.hidden;
    const int64_t padded_hidden = network_.padded_hidden;
    for (int group = 0; group < network_.groups; ++group, offsets += kBucketBlockItems) {
      const int first_unit = group * group_units;
      const Words base = splat<Words>(uint32_t(group * entry_size_ << group_units));
      const Words step = splat<Words>(uint32_t(entry_size_));
      with_constant<kMostGroupUnits>(smaller(group_units, hidden - first_unit), [&](auto units) {
        for (int item = 0; item < packs * kPack; item += kLanes<float>) {
          const uint16_t* words = bits + item / kPack * padded_hidden + first_unit;
          Words offset = base;
          IOFM_UNROLL for (int bit = 0; bit < decltype(units)::value; ++bit) {
            offset = add_where<float>(words[bit], item % kPack, offset, step << bit);
          }
          store(offsets + item, offset);
        }
      });
    }
  }

 private:
  // Calls body(entries, first_unit, units, column) on each group and each vector of a row.
  template <typename Body>
  void for_each_vector(Body body) const {
    const int group_units = network_.group_units;
    for (int column = 0; column < network_.width; column += kLanes<T>) {
      const int within = column % (kSliceOfRow * kLanes<T>);
      for (int group = 0; group < network_.groups; ++group) {
        const int first_unit = group * group_units;
        body(slice(column - within) + (group * entry_size_ << group_units) + 2 * within, first_unit,
             smaller(group_units, network_.hidden - first_unit), column);
      }
    }
  }

  const Network<T> network_;
  T* const entries_;
  const int entry_size_;
};

template <typename T>
void start_buckets(const Network<T>& network, const Workspace<T>& workspace) {
  Buckets<T>(network, workspace).start();
}

template <typename T>
void empty_buckets(const Network<T>& network, const Workspace<T>& workspace) {
  Buckets<T>(network, workspace).empty_into(workspace.gated_inputs);
}

}  // namespace
}  // namespace iofm::cpu
