// One thread's part in a forward call.
#pragma once

#include "cpu/worker.h"

namespace iofm::cpu {

template <typename T>
class ForwardWorker : Worker<T> {
  using Worker<T>::call_, Worker<T>::samples_, Worker<T>::workspace_;
  using Worker<T>::slot_logits_, Worker<T>::slot_scores_, Worker<T>::by_sample_;

 public:
  ForwardWorker(const Call<T>& call, const Outputs& outputs, Arena& arena)
      : Worker<T>(call, call.plan.score_repeats_once, arena), outputs_(outputs) {
    workspace_.by_item = arena.take<T>(kPack * call.network.stride);
    workspace_.by_column = arena.take<T>(call.network.width * kMaxPacksAtOnce * kPack);
  }

  void run(int64_t tile) {
    const int pairs = call_.problem.pairs;
    const int64_t first_sample = tile * call_.plan.tile_samples;
    const int samples = this->load(first_sample);
    T *attention = slot_logits_, *pair_scores = slot_scores_;
    uint16_t* bits = nullptr;
    if (outputs_.state) {
      const State<T> state(outputs_.state, call_.problem);
      attention = state.attention + first_sample * pairs;
      if (T* kept = state.kept_pair_scores(first_sample * pairs, pairs * samples_)) {
        pair_scores = kept;
      }
      bits = state.bits + tile * call_.bit_words(call_.tile_slots());
    }
    this->score(attention, bits, pair_scores);
    call_.loops.attend(pairs, samples_, attention, pair_scores, by_sample_);
    std::copy_n(by_sample_, samples, static_cast<T*>(outputs_.scores) + first_sample);
    if (outputs_.attention) publish(attention, outputs_.attention, first_sample, samples);
    if (outputs_.pair_scores) publish(pair_scores, outputs_.pair_scores, first_sample, samples);
  }

 private:
  void publish(const T* by_slot, void* output, int64_t first_sample, int samples) const {
    const int pairs = call_.problem.pairs;
    T* target = static_cast<T*>(output) + first_sample * pairs;
    for (int sample = 0; sample < samples; ++sample) {
      for (int pair = 0; pair < pairs; ++pair) *target++ = by_slot[pair * samples_ + sample];
    }
  }

  const Outputs& outputs_;
};

}  // namespace iofm::cpu
