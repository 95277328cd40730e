// FFM's sum over pairs. A field's embedding is m blocks of k numbers, one block for each field.
//
// The partners of field i are block i of every other field, side by side. They are the gradient of
// the sum by i's embedding, and the sum is each embedding times its partners in earlier fields. So
// both directions transpose a sample's m x m blocks, a square at a time, in registers.
#pragma once

#include "cpu/sums/entries.h"

namespace iofm::cpu {
namespace {

// kBlock is k where a vector holds several whole blocks, and otherwise a whole vector.
template <typename T, int kBlock>
class FieldAware {
  static constexpr int kGroup = kLanes<T> / kBlock;  // the fields on one side of a square

 public:
  // Zeros, a group's gradients, a sum for each multi-valued field, and each field's Embedding.
  static int64_t scratch_size(const Sums<T>& sums) {
    return scratch_rows(sums) * round_up(sums.width, kLanes<T>) +
           (sums.entries.field_count + kLanes<T>)*int64_t(sizeof(Embedding) / sizeof(T));
  }

  FieldAware(const Sums<T>& sums, T* scratch)
      : sums_(sums),
        entries_{sums.entries},
        fields_(sums.entries.field_count),
        embed_(sums.width / fields_),
        stride_(round_up(sums.width, kLanes<T>)),
        zeros_(scratch),
        spare_rows_(zeros_ + stride_),
        field_sums_(spare_rows_ + kLanes<T> * stride_),
        embeddings_(reinterpret_cast<Embedding*>(scratch + scratch_rows(sums) * stride_)) {}

  T score(int64_t sample) const {
    Vec<T> total{};
    for_each_group(sample, [&](int first, int, int) IOFM_ALWAYS_INLINE {
      const T* rows[kGroup];
      Vec<T> dots[kGroup] = {};
      IOFM_UNROLL for (int i = 0; i < kGroup; ++i) rows[i] = embeddings_[first + i].row;
      for_each_square<true>(first, [&](int i, auto part, Vec<T> partners) IOFM_ALWAYS_INLINE {
        dots[i] += part.read(rows[i]) * partners;
      });
      IOFM_UNROLL for (int i = 0; i < kGroup; ++i) total += embeddings_[first + i].scale * dots[i];
    });
    return sum_lanes<T>(total);
  }

  // A field of one entry adds to its row of the gradient at once. Others go through a spare row.
  void differentiate(int64_t sample, const SumGradients<T>& gradients) const {
    const auto target_of = [&](int entry) {
      return gradients.table + int64_t(gradients.targets[entry]) * sums_.width;
    };
    for_each_group(sample, [&](int first, int start, int end) IOFM_ALWAYS_INLINE {
      T* targets[kGroup];
      T scales[kGroup];
      IOFM_UNROLL for (int i = 0; i < kGroup; ++i) {
        targets[i] = spare_rows_ + i * stride_;
        scales[i] = gradients.scores[sample] * embeddings_[first + i].scale;
      }
      bool owns_any = false;
      for (int entry = start; entry < end; ++entry) {
        if (owns(gradients, entry + kEntriesAhead)) fetch(target_of(entry + kEntriesAhead));
        if (!owns(gradients, entry)) continue;
        owns_any = true;
        T*& target = targets[entries_.fields[entry] - first];
        is_summed(entry) ? void(std::memset(target, 0, sums_.width * sizeof(T)))
                         : void(target = target_of(entry));
      }
      if (!owns_any) return;
      for_each_square<false>(first, [&](int i, auto part, Vec<T> partners) IOFM_ALWAYS_INLINE {
        part.add(targets[i], scales[i] * partners);
      });
      for (int entry = start; entries_.multi_valued && entry < end; ++entry) {
        if (!owns(gradients, entry) || !is_summed(entry)) continue;
        const T* gradient = targets[entries_.fields[entry] - first];
        for_each_vector<T>(sums_.width, [&](auto part) {
          part.add(target_of(entry), entries_.value(entry) * part.read(gradient));
        });
      }
    });
  }

 private:
  struct Embedding {
    const T* row;
    T scale;
  };

  static int64_t scratch_rows(const Sums<T>& sums) {
    return 1 + kLanes<T> + (sums.entries.multi_valued ? sums.entries.field_count : 0);
  }

  IOFM_ALWAYS_INLINE void fetch(const T* row) const {
    const T* end = row + sums_.width;
    _Pragma("GCC unroll 4") for (; row < end; row += 64 / sizeof(T)) __builtin_prefetch(row, 0, 2);
  }

  bool is_summed(int entry) const {
    const int field = entries_.fields[entry];
    return embeddings_[field].row == field_sums_ + field * stride_;
  }

  // Calls body(first field, first entry, end) on each group of the sample's fields that has
  // entries.
  template <typename Body>
  IOFM_ALWAYS_INLINE void for_each_group(int64_t sample, Body body) const {
    const int start = entries_.starts[sample], end = entries_.starts[sample + 1];
    embed(start, end);
    for (int entry = start, next = start; entry < end; entry = next) {
      const int first = entries_.fields[entry] & -kGroup;
      for (; next < end && entries_.fields[next] < first + kGroup; ++next) {
        fetch(sums_.row(next + kEntriesAhead));
      }
      body(first, entry, next);
    }
  }

  void embed(int start, int end) const {
    for (int field = 0; field < fields_ + kGroup; ++field) embeddings_[field] = {zeros_, 0};
    for (int entry = start, next; entry < end; entry = next) {
      next = entries_.field_end(entry, end);
      Embedding& embedding = embeddings_[entries_.fields[entry]];
      embedding = {sums_.row(entry), entries_.value(entry)};
      if (next == entry + 1) continue;
      T* sum = field_sums_ + entries_.fields[entry] * stride_;
      for_each_vector<T>(sums_.width, [&](auto part) {
        part.write(sum, embed_field(sums_, entries_, entry, next, part));
      });
      embedding = {sum, 1};
    }
  }

  // Calls body(i, columns, partners) on the partners of each field first + i of a group: on all, or
  // on those in earlier fields.
  template <bool kEarlier, typename Body>
  IOFM_ALWAYS_INLINE void for_each_square(int first, Body body) const {
    const int fields = fields_, embed = kGroup > 1 ? kBlock : embed_;
    const Embedding* embeddings = embeddings_;
    for_each_vector<T>(smaller(kGroup, fields - first) * embed, [&](auto part) IOFM_ALWAYS_INLINE {
      const auto visit = [&](int other, auto theirs, bool is_own) IOFM_ALWAYS_INLINE {
        Vec<T> square[kGroup];
        IOFM_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Embedding embedding = embeddings[other + i];
          square[i] = embedding.scale * part.read(embedding.row + first * embed);
        }
        transpose_blocks<kGroup / 2>(square);
        IOFM_UNROLL for (int i = 0; i < kGroup; ++i) {
          const unsigned earlier = (1u << i * kBlock) - 1, later = ~0u << (i + 1) * kBlock;
          const unsigned kept = kEarlier ? earlier : earlier | later;
          body(i, theirs, is_own ? select_lanes<T>(kept, 0, square[i]) : square[i]);
        }
      };
      const int end = kEarlier ? smaller(first + kGroup, fields) : fields;
      int other = 0;
      for (; other + kGroup <= end; other += kGroup) {
        if constexpr (kGroup == 1) {
          if (other != first)
            visit(other, decltype(part){other * embed + part.first, part.count}, false);
        } else {
          const Columns<T, true> theirs{other * embed, kLanes<T>};
          other == first ? visit(other, theirs, true) : visit(other, theirs, false);
        }
      }
      if (kGroup > 1 && other < end) {
        visit(other, Columns<T, false>{other * embed, (end - other) * embed}, other == first);
      }
    });
  }

  template <int kStep>
  IOFM_ALWAYS_INLINE static void transpose_blocks(Vec<T>* rows) {
    if constexpr (kStep > 0) {
      constexpr std::make_integer_sequence<int, kLanes<T>> lanes;
      IOFM_UNROLL for (int row = 0; row < kGroup; ++row) {
        if (row & kStep) continue;
        const Vec<T> a = rows[row], b = rows[row + kStep];
        rows[row] = alternate<T, kStep * kBlock, false>(a, b, lanes);
        rows[row + kStep] = alternate<T, kStep * kBlock, true>(a, b, lanes);
      }
      transpose_blocks<kStep / 2>(rows);
    }
  }

  const Sums<T> sums_;
  const Reader<T, false> entries_;
  const int fields_, embed_;
  const int64_t stride_;
  T *const zeros_, *const spare_rows_, *const field_sums_;
  Embedding* const embeddings_;
};

// Calls body on the FieldAware that suits k.
template <typename T, int kBlock = smaller(4, kLanes<T>), typename Body>
inline void with_field_aware(const Sums<T>& sums, T* scratch, Body body) {
  if constexpr (kBlock < kLanes<T>) {
    if (sums.width != kBlock * sums.entries.field_count) {
      return with_field_aware<T, 2 * kBlock>(sums, scratch, body);
    }
  }
  body(FieldAware<T, kBlock>(sums, scratch));
}

}  // namespace
}  // namespace iofm::cpu
