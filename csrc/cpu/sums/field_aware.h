// FFM's sum over pairs. A field's embedding is m blocks of k numbers, one block for each field.
//
// The partners of field i are block i of every other field, side by side. They are the gradient of
// the sum by i's embedding, and the sum is half of all embeddings times their partners. So both
// directions transpose a sample's m x m blocks, a few rows at a time, in the first-level cache.
#pragma once

#include "cpu/sums/entries.h"

namespace iofm::cpu {
namespace {

// kBlock is k where a vector holds several whole blocks, and otherwise a whole vector.
template <typename T, int kBlock>
class Partners {
  static constexpr int kGroup = kLanes<T> / kBlock;  // fields that are transposed together

 public:
  // Zeros, a sum for each multi-valued field, a group's partners, and a row and a scale per field.
  static int64_t scratch_size(const Sums<T>& sums) {
    const int64_t fields = sums.entries.field_count;
    return (1 + (sums.entries.multi_valued ? fields : 0) + kLanes<T>)*stride(sums) +
           (fields + kLanes<T>)*int64_t(sizeof(Embedding) / sizeof(T));
  }

  Partners(const Sums<T>& sums, T* scratch)
      : sums_(sums),
        fields_(sums.entries.field_count),
        embed_(sums.width / fields_),
        stride_(stride(sums)),
        zeros_(scratch),
        partners_(zeros_ + stride_),
        field_sums_(partners_ + kLanes<T> * stride_),
        embeddings_(reinterpret_cast<Embedding*>(
            field_sums_ + (sums.entries.multi_valued ? fields_ : 0) * stride_)) {}

  // Calls body(entry, partners) on the sample's entries for which wanted(entry) holds.
  template <typename Wanted, typename Body>
  IOFM_ALWAYS_INLINE void for_each_entry(int64_t sample, Wanted wanted, Body body) {
    const Entries<T>& entries = sums_.entries;
    const int start = entries.starts[sample], end = entries.starts[sample + 1];
    embed(start, end);
    for (int entry = start, group = -1; entry < end; ++entry) {
      const T* coming = row_of(entry + kEntriesAhead);
      for (int at = 0; at < sums_.width; at += 64 / sizeof(T))
        __builtin_prefetch(coming + at, 0, 2);
      if (!wanted(entry)) continue;
      const unsigned field = entries.fields[entry];
      if (group != int(field / kGroup)) find_partners((group = field / kGroup) * kGroup);
      body(entry, partners_ + field % kGroup * stride_);
    }
  }

  const T* row_of(int entry) const {
    return sums_.table + int64_t(sums_.entries.rows[entry]) * sums_.width;
  }

 private:
  struct Embedding {
    const T* row;
    T scale;
  };

  static int64_t stride(const Sums<T>& sums) { return (sums.width / kLanes<T> + 2) * kLanes<T>; }

  void embed(int start, int end) {
    const Entries<T>& entries = sums_.entries;
    for (int field = 0; field < fields_ + kGroup; ++field) embeddings_[field] = {zeros_, 0};
    for (int entry = start, next; entry < end; entry = next) {
      next = field_end(entries, entry, end);
      Embedding& embedding = embeddings_[entries.fields[entry]];
      embedding = {row_of(entry), value_of(entries, entry)};
      if (next == entry + 1) continue;
      T* sum = field_sums_ + entries.fields[entry] * stride_;
      for_each_vector<T>(sums_.width, [&](auto part) {
        Vec<T> total{};
        for (int at = entry; at < next; ++at)
          total += value_of(entries, at) * part.read(row_of(at));
        part.write(sum, total);
      });
      embedding = {sum, 1};
    }
  }

  // Of the group of fields from `first` on.
  void find_partners(int first) {
    const int fields = fields_, embed = kGroup > 1 ? kBlock : embed_;
    const int columns = smaller(kGroup, fields - first) * embed;
    const int64_t stride = stride_;
    const Embedding* embeddings = embeddings_;
    T* partners = partners_;
    for_each_vector<T>(columns, [&](auto part) IOFM_ALWAYS_INLINE {
      for (int other = 0; other < fields; other += kGroup) {
        Vec<T> square[kGroup];
        IOFM_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Embedding embedding = embeddings[other + i];
          square[i] = embedding.scale * part.read(embedding.row + first * embed);
        }
        transpose_blocks<kGroup / 2>(square);
        T* target = partners + other * embed;
        if (kGroup == 1) part.write(target, square[0]);
        IOFM_UNROLL for (int i = 0; kGroup > 1 && i < kGroup; ++i) {
          // A field is no partner of its own.
          const unsigned own = other == first ? ((1u << kBlock) - 1) << i * kBlock : 0;
          store(target + i * stride, select_lanes<T>(~own, 0, square[i]));
        }
      }
      if (kGroup == 1) part.write(partners + first * embed, Vec<T>{});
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
  const int fields_, embed_;
  const int64_t stride_;
  T *const zeros_, *const partners_, *const field_sums_;
  Embedding* const embeddings_;
};

// Calls body(partners) with the class that suits k.
template <typename T, int kBlock = 2, typename Body>
inline void with_partners(const Sums<T>& sums, T* scratch, Body body) {
  if constexpr (kBlock < kLanes<T>) {
    if (sums.width != kBlock * sums.entries.field_count) {
      return with_partners<T, 2 * kBlock>(sums, scratch, body);
    }
  }
  body(Partners<T, kBlock>(sums, scratch));
}

template <typename T>
void add_field_aware(const Sums<T> sums, int64_t first, int64_t last, T* scores, T* scratch) {
  with_partners(sums, scratch, [&](auto partners) {
    for (int64_t sample = first; sample < last; ++sample) {
      Vec<T> total{};
      partners.for_each_entry(
          sample, [](int) { return true; },
          [&](int entry, const T* others) IOFM_ALWAYS_INLINE {
            const T* row = partners.row_of(entry);
            Vec<T> dot{};
            for_each_vector<T>(sums.width, [&](auto part) IOFM_ALWAYS_INLINE {
              dot += part.read(row) * part.read(others);
            });
            total += value_of(sums.entries, entry) * dot;
          });
      scores[sample] += sum_lanes<T>(total) / 2;
    }
  });
}

template <typename T>
void differentiate_field_aware(const Sums<T> sums, int64_t batch, const SumGradients<T> gradients,
                               T* scratch) {
  with_partners(sums, scratch, [&](auto partners) {
    for (int64_t sample = 0; sample < batch; ++sample) {
      partners.for_each_entry(
          sample, [&](int entry) { return owns(gradients, entry); },
          [&](int entry, const T* others) IOFM_ALWAYS_INLINE {
            const T scale = gradients.scores[sample] * value_of(sums.entries, entry);
            T* row = gradients.table + int64_t(gradients.targets[entry]) * sums.width;
            const T* coming =
                gradients.table + int64_t(gradients.targets[entry + kEntriesAhead]) * sums.width;
            for_each_vector<T>(sums.width, [&](auto part) IOFM_ALWAYS_INLINE {
              __builtin_prefetch(coming + part.first, 0, 2);
              part.write(row, part.read(row) + scale * part.read(others));
            });
          });
    }
  });
}

}  // namespace
}  // namespace iofm::cpu
