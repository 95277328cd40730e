// The slots of a range of a tile's pairs, listed as items.
#pragma once

#include <numeric>

#include "cpu/tile.h"

namespace iofm::cpu {

// In place of an item's number.
constexpr int kDead = -1;

template <typename T>
class Listing {
 public:
  // For up to `slots` slots at a time, of tiles of up to `samples` samples.
  Listing(const Problem& problem, const Loops<T>& loops, const Tile<T>& tile, int samples,
          int slots, bool searches, Arena& arena)
      : fields_(problem.fields),
        loops_(loops),
        tile_(tile),
        items_(arena.take<Item>(slots + kPack)) {
    if (!searches) return;
    while ((1 << hash_bits_) < 16 * samples) ++hash_bits_;
    item_of_slot_ = arena.take<int32_t>(slots);
    claims_ = arena.take<uint16_t>(1 << hash_bits_);
    row_hashes_ = arena.take<uint32_t>(samples * problem.fields);
    item_led_by_ = arena.take<int32_t>(samples + 1) + 1;
    leaders_ = arena.take<int32_t>(samples);
  }

  Items<T> items() const { return tile_.items(items_, count_); }
  // Each slot's item or kDead, if an item may stand for several slots; or else null.
  const int32_t* item_of_slot() const { return distinct_ ? item_of_slot_ : nullptr; }

  // An item for each live slot of the pairs [begin, end), or for every slot of their panel.
  void list(int begin, int end, bool as_panel) {
    count_ = 0;
    distinct_ = false;
    for_each_pair(begin, end, [&](int pair, int i, int j) { add_slots(pair, i, j, as_panel); });
  }

  // An item for each distinct couple of rows, of a tile that merges its rows. A pair is searched
  // only if both its fields repeat in at least this share of the samples. A tile's first range
  // starts at pair 0.
  void list_distinct(int begin, int end, double least_repeats) {
    const int samples = tile_.samples();
    if (begin == 0) hashed_ = false;
    count_ = 0;
    distinct_ = true;
    for_each_pair(begin, end, [&](int pair, int i, int j) {
      int32_t* item_of = item_of_slot_ + (pair - begin) * samples;
      if (is_fixed(i) || is_fixed(j)) return add_beside_fixed(pair, i, j, item_of);
      if (std::min(tile_.repeats(i), tile_.repeats(j)) > least_repeats * samples) {
        return add_distinct(pair, i, j, item_of);
      }
      const int first_item = count_;
      add_slots(pair, i, j, false);
      if (count_ - first_item == samples) return std::iota(item_of, item_of + samples, first_item);
      std::fill_n(item_of, samples, kDead);
      for (int n = first_item, last = count_; n < last; ++n) item_of[items_[n].sample] = n;
    });
  }

 private:
  void add_slots(int pair, int i, int j, bool with_dead) {
    const int samples = with_dead ? round_up(tile_.samples(), kPack) : tile_.samples();
    count_ += loops_.list_slots(tile_.rows_in(i), tile_.rows_in(j), pair, samples, with_dead,
                                items_ + count_);
  }

  // Whether all samples hold the same row in a field, as the context does in ranking.
  bool is_fixed(int field) const {
    return tile_.samples() > 1 && tile_.repeats(field) == tile_.samples() - 1;
  }

  // The pair then has an item for each row of its other field, and needs no search.
  void add_beside_fixed(int pair, int i, int j, int32_t* item_of) {
    const int other = is_fixed(i) ? j : i, fixed_row = tile_.first_row(i + j - other);
    const int begin = tile_.first_row(other), end = tile_.first_row(other + 1);
    const int32_t* rows = tile_.rows_in(other);
    const int samples = tile_.samples(), shift = count_ - begin;
    for (int b = 0; b < samples; ++b) item_of[b] = (rows[b] + shift) | rows[b] >> 31;  // or kDead
    for (int row = begin; row < end; ++row) {
      items_[shift + row] = {other == i ? row : fixed_row, other == j ? row : fixed_row, pair, 0};
    }
    count_ += end - begin;
  }

  // Every sample writes its number at the hash of its two rows, and then follows the sample that it
  // finds there, if that holds the same rows. The few that lose their place to other rows lead
  // themselves, which costs work and changes no result. No loop branches or waits on its own
  // stores.
  void add_distinct(int pair, int i, int j, int32_t* item_of) {
    if (!hashed_) hash_rows();
    const int samples = tile_.samples(), shift = 32 - hash_bits_, first_item = count_;
    const int32_t *first = tile_.rows_in(i), *second = tile_.rows_in(j);
    const uint32_t *first_hash = row_hashes_ + i * samples,
                   *second_hash = row_hashes_ + j * samples;
    uint16_t* claims = claims_;
    int32_t *item_led_by = item_led_by_, *leaders = leaders_;
    for (int b = 0; b < samples; ++b) item_of[b] = (first_hash[b] + second_hash[b]) >> shift;
    for (int b = 0; b < samples; ++b) claims[item_of[b]] = b;
    for (int b = 0; b < samples; ++b) {
      const int claimant = claims[item_of[b]];
      const int same = ((first[claimant] ^ first[b]) | (second[claimant] ^ second[b])) == 0;
      item_of[b] = (b + (-same & (claimant - b))) | (first[b] | second[b]) >> 31;  // or kDead
    }
    int count = 0;
    for (int b = 0; b < samples; ++b) {
      item_led_by[b] = first_item + count;
      leaders[count] = b;
      count += item_of[b] == b;
    }
    item_led_by[kDead] = kDead;
    for (int b = 0; b < samples; ++b) item_of[b] = item_led_by[item_of[b]];
    Item* items = items_ + first_item;
    for (int n = 0; n < count; ++n) {
      items[n] = {first[leaders[n]], second[leaders[n]], pair, leaders[n]};
    }
    count_ += count;
  }

  void hash_rows() {
    const int samples = tile_.samples();
    for (int field = 0; field < fields_; ++field) {
      const int32_t* rows = tile_.rows_in(field);
      uint32_t* hashes = row_hashes_ + field * samples;
      for (int b = 0; b < samples; ++b) hashes[b] = mix_bits(uint32_t(rows[b]));
    }
    hashed_ = true;
  }

  template <typename Body>
  void for_each_pair(int begin, int end, Body body) const {
    const int fields = fields_;
    int i = 0, j = begin + 1;
    for (; j >= fields; ++i) j -= fields - i - 2;
    for (int pair = begin; pair < end; ++pair) {
      body(pair, i, j);
      if (++j == fields) j = ++i + 1;
    }
  }

  const int fields_;
  const Loops<T>& loops_;
  const Tile<T>& tile_;
  Item* items_;
  int count_ = 0, hash_bits_ = 1;
  bool distinct_ = false, hashed_ = false;
  // Only for the search.
  int32_t *item_of_slot_ = nullptr, *item_led_by_ = nullptr, *leaders_ = nullptr;
  uint32_t* row_hashes_ = nullptr;  // [m, samples]
  uint16_t* claims_ = nullptr;
};

}  // namespace iofm::cpu
