// Backward, from a, a (s - y) and the ReLU's bits M, without forward's product. With
// g = dy a (s - y) / tau and w = dy a keep, for each sample and pair:
//
//   U = M (h W)      dP = g U I + w O      dI = g U P      dO = w P      de_i += dP e_j
//   G = sum M^T g X  c = sum g M           dW = h G        db = h c      dh = sum W G + b c
//
// No column of k needs another, so a block owns one slice, of every groups-th tile. It keeps the
// tile's embeddings and their gradients in shared memory. In each step a warp takes one pair, in
// the order of schedule.cuh. G stays in registers from tile to tile. Whatever is summed over
// samples goes to partials that no other running block writes, which reduce.cuh adds up.
#pragma once

#include "cuda/backward_product.cuh"
#include "cuda/backward_slice.cuh"
#include "cuda/schedule.cuh"

namespace iofm::cuda {

// kShared promises that the fields are in shared memory, which gives shorter addresses.
// kRescores is `rescores` of plan.h.
template <typename T, Math kMath, int kUnits, bool kShared, bool kRescores>
class BackwardBlock : BackwardSlice<T, kRescores> {
  using Base = BackwardSlice<T, kRescores>;
  using Base::arguments, Base::problem, Base::plan, Base::place, Base::embed, Base::column,
      Base::part, Base::first_pair, Base::last_pair, Base::second_turn;
  using Base::partials, Base::patch_row, Base::read_columns, Base::write_columns, Base::grad_score,
      Base::find_slot;
  using Number = Sum<T>;
  using Products = BitProducts<T, kMath>;
  using Part = typename Products::Part;
  static constexpr int kWords = (kUnits + kWordUnits - 1) / kWordUnits;
  static constexpr int kEarlyWords = kWords < 3 ? kWords : 3;  // the rest have time to arrive
  static constexpr bool kWide = kWords > 2;                    // G takes half of the registers
  static constexpr int kWordSteps = kUnits < kWordUnits ? 1 : 2;

  // What a pair needs at once from global memory, fetched a step ahead.
  struct Pair {
    Match match;
    Quad<Number> saved[2];                // [half]: a and a (s - y) of two samples
    Number logit;                         // or, to rescore, z of `own_sample`
    Couple<T> input_aware, output_aware;  // O only to rescore; else the products hide its wait
    uint32_t bits[kEarlyWords];
  };

  Part* const weights = shared_at<Part>(0);
  Quad<Number>* const fields = kShared || plan.fields >= 0
                                   ? shared_at<Quad<Number>>(plan.fields)
                                   : arguments.fields + int64_t(part * plan.slices + blockIdx.x) *
                                                            problem.fields * kFieldQuads;

  // Members 0 and 1 keep the group's two columns of dI, and members 2 and 3 those of dO.
  const bool keeps_column = column + place.member % 2 < embed;
  Number* const awareness =
      ptx::opaque_global(partials(kInputAware, blockIdx.y >> int(this->takes_turns)));
  const uint32_t awareness_column =
      column + place.member % 2 +
      (place.member < 2 ? 0 : uint32_t(partials(kOutputAware, 0) - partials(kInputAware, 0)));

  Quad<Number> outer[kUnits / 8] = {};  // G^T, as mma results

  // To rescore: the sample whose a the lane works out, and c, which needs every g as it passes.
  const int own_sample = patch_row(place.group % 4);
  typename Base::BiasSums bias_sums = {};

  IOFM_DEVICE Quad<Number>* field_at(uint32_t field) const {
    return fields + (field * kFieldQuads + place.lane);
  }

  IOFM_DEVICE Number product_scale() const { return arguments.inverse_temperature / Products::kOn; }

  // The steps of 16 units that a pass works on, whole words of them.
  IOFM_DEVICE int step_count(int pass) const {
    return min(kWords, plan.words - pass * kWords) * kWordSteps;
  }

  IOFM_DEVICE void load_weights(int pass) const {
    constexpr int kBatch = kWide ? 4 : 1;  // steps in flight
#pragma unroll 1
    for (int first = place.warp; first < step_count(pass); first += kBatch * plan.warps) {
      T h[kBatch][4];
      Couple<T> w[kBatch][4];
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        const int unit = pass * kUnits + 16 * (first + i / 4 * plan.warps) + patch_row(i % 4);
        const bool exists = unit < problem.hidden;
        h[i / 4][i % 4] = exists ? read<T>(problem.projection, unit) : T{};
        w[i / 4][i % 4] = read_columns(problem.weight, unit * problem.embed, exists);
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int step = first + n * plan.warps;
        if (step >= step_count(pass)) break;
        Patch<Number> patch;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Number scale = widen(h[n][i]) * product_scale();
          patch[i / 2].at[i % 2] = scale * widen(w[n][i].at[0]);
          patch[i / 2].at[2 + i % 2] = scale * widen(w[n][i].at[1]);
        }
        Part parts[Products::kParts];
        Products::split(patch, parts);
#pragma unroll
        for (int i = 0; i < Products::kParts; ++i) {
          weights[(step * Products::kParts + i) * kWarp + place.lane] = parts[i];
        }
      }
    }
  }

  IOFM_DEVICE void load_embeddings(int64_t tile) const {
    constexpr int kBatch = kMath != Math::kCores && kWords != 2 ? 3 : 1;  // fields in flight
    const T* table = first_row<T>(problem, tile);
#pragma unroll 1
    for (int first = place.warp; first < problem.fields; first += kBatch * plan.warps) {
      Slot<Number> slots[kBatch];
      Couple<T> loaded[kBatch][4];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int field = first + n * plan.warps;
        slots[n] = field < problem.fields ? find_slot(tile, field) : Slot<Number>{kAbsent, 0};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = from_lane(slots[n].row, patch_row(i));
          loaded[n][i] = read_columns(table, uint64_t(uint32_t(max(row, 0))) * embed, row >= 0);
        }
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int field = first + n * plan.warps;
        if (field >= problem.fields) break;
        Patch<Number> patch;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Number value = from_lane(slots[n].value, patch_row(i));
          patch[i / 2].at[i % 2] = value * widen(loaded[n][i].at[0]);
          patch[i / 2].at[2 + i % 2] = value * widen(loaded[n][i].at[1]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          field_at(field)[half * kWarp] = patch[half];
          field_at(field)[(2 + half) * kWarp] = {};
        }
      }
    }
  }

  // A thread stores the very elements that it loads, so the next tile needs no barrier before it.
  IOFM_DEVICE void store_embedding_gradients(int64_t tile) const {
    T* const total = static_cast<T*>(arguments.partials.of[kEmbeddings].total);
#pragma unroll 1
    for (int field = place.warp; field < problem.fields; field += plan.warps) {
      Couple<T> earlier[4] = {};
#pragma unroll
      for (int i = 0; second_turn && i < 4; ++i) {
        const int64_t sample = tile * kTile + patch_row(i);
        const T* row = total + slot_at(problem, tile, patch_row(i), field) * embed;
        if (sample < problem.batch && column < embed) earlier[i].at[0] = row[column];
        if (sample < problem.batch && column + 1 < embed) earlier[i].at[1] = row[column + 1];
      }
      const Number own_value = find_slot(tile, field).value;
      const Patch<Number> patch = {field_at(field)[2 * kWarp], field_at(field)[3 * kWarp]};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Number value = from_lane(own_value, patch_row(i));
        const int64_t sample = tile * kTile + patch_row(i);
        if (sample >= problem.batch) continue;
        const int64_t start = slot_at(problem, tile, patch_row(i), field) * embed;
        Number first = value == 0 ? 0 : value * patch[i / 2].at[i % 2];
        Number second = value == 0 ? 0 : value * patch[i / 2].at[2 + i % 2];
        if (second_turn) first += widen(earlier[i].at[0]), second += widen(earlier[i].at[1]);
        if (plan.splits > 1) {
          write_columns(partials(kEmbeddings, blockIdx.z) + start, first, second);
        } else {
          write_columns(total + start, first, second);
        }
      }
    }
  }

  // What is the same for all of a tile's pairs in one pass.
  struct Sweep {
    const Quad<Number>* saved;
    const Number* logits;
    const uint16_t* bits;
    int words;
    bool continues;  // the partials of dI and dO hold something already
    Number grad_scores[4];
    uint32_t key;             // of sample lane % 16
    Softmax<Number> softmax;  // to rescore: of `own_sample`, and its dy / mass
    Number scale;
  };

  IOFM_DEVICE uint32_t read_bits(const Sweep& sweep, Match match, int word) const {
    const uint16_t* bits = sweep.bits + (match.number() * (plan.words * kWarp) + place.lane);
    return word == 0 || word < sweep.words ? __ldg(bits + word * kWarp) : 0;
  }

  IOFM_DEVICE void fetch(Pair& pair, const Sweep& sweep, Match match) const {
    pair.match = match;
    if constexpr (kRescores) {
      pair.logit = read<Number>(sweep.logits, match.number() * kTile + own_sample);
      pair.output_aware = read_columns(problem.output_aware, match.number() * embed);
    } else {
      const Quad<Number>* saved = sweep.saved + (match.number() * (kTile / 2) + place.member);
      pair.saved[0] = saved[0];
      pair.saved[1] = saved[4];
    }
    pair.input_aware = read_columns(problem.input_aware, match.number() * embed);
#pragma unroll
    for (int word = 0; word < kEarlyWords; ++word) pair.bits[word] = read_bits(sweep, match, word);
  }

  // Whether dropout keeps the lane's columns of its sample number i.
  IOFM_DEVICE Couple<bool> kept_columns(const Pair& pair, const Sweep& sweep, int i) const {
    return kept(problem, from_lane(sweep.key, patch_row(i)), pair.match.number(), column / 2);
  }

  // dy a and dy a (s - y) of `own_sample`, from the lane's shares of four samples' s.
  IOFM_DEVICE Couple<Number> attend(const Pair& pair, const Sweep& sweep,
                                    const Number (&shares)[4]) const {
    const Number half = sum_over_four<4>(shares, place.group);
    // Rounded as in forward, not fused with what follows.
    const Number s = __fmul_rn(half + from_lane_xor(half, 16), arguments.keep_scale);
    return sweep.softmax.attend(pair.logit, s, sweep.scale);
  }

  IOFM_DEVICE void differentiate(const Pair& pair, const Sweep& sweep, Number output_scale) {
    Quad<Number>* const left = field_at(pair.match.first());
    Quad<Number>* const right = field_at(pair.match.second());
    Patch<Number> first = {left[0], left[kWarp]}, second = {right[0], right[kWarp]};
    const uint32_t start = pair.match.number() * embed;
    const Couple<T> stored_output =
        kRescores ? pair.output_aware : read_columns(problem.output_aware, start);
    const Number earlier =
        sweep.continues && keeps_column ? awareness[start + awareness_column] : 0;
    uint32_t bits[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      bits[word] = word < kEarlyWords ? pair.bits[word] : read_bits(sweep, pair.match, word);
    }
    const Number input_aware[2] = {widen(pair.input_aware.at[0]), widen(pair.input_aware.at[1])};

    Number g[4];  // but for 1 / tau, which is in `weights` and is applied to G at the end
    Couple<Number> attended;
    uint32_t dropped = 0;  // bit 2 i + c
    if constexpr (kRescores) {
      Number shares[4];
      const auto score = [&](int i, Couple<bool> keep) {
        const Quad<Number> product = first[i / 2] * second[i / 2];
        shares[i] = couple_score<Number>({{product.at[i % 2], product.at[2 + i % 2]}}, keep,
                                         stored_output.at[0], stored_output.at[1]);
        dropped |= (!keep.at[0] | !keep.at[1] << 1) << 2 * i;
      };
      if (problem.seed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) score(i, kept_columns(pair, sweep, i));
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) score(i, {{true, true}});
      }
      attended = attend(pair, sweep, shares);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int holder = 4 * (2 * half + place.group % 2) + place.group / 2;
        this->template add_bias_terms<kWordSteps>(bias_sums, bits[0], half,
                                                  from_lane(attended.at[1], holder));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      g[i] = kRescores ? from_lane(attended.at[1], 4 * i + place.member)
                       : sweep.grad_scores[i] * pair.saved[i / 2].at[i % 2 * 2 + 1];
    }
    Patch<Number> inputs;  // g X
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, at = i % 4, c = at / 2;
      const Number product = first[half].at[at] * second[half].at[at];
      inputs[half].at[at] = g[2 * half + at % 2] * product * input_aware[c];
    }
    Part parts[Products::kParts];
    Products::split(inputs, parts);

    // U. Parts are summed outside the mma, and adding to -0 takes no instruction.
    constexpr Number kZero = Products::kParts > 1 ? -0.0f : 0.0f;
    Patch<Number> through = {{{kZero, kZero, kZero, kZero}}, {{kZero, kZero, kZero, kZero}}};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (word > 0 && word >= sweep.words) break;
      Products::template add<kWordSteps, kWide>(bits[word],
                                                weights + 2 * word * Products::kParts * kWarp,
                                                parts, through, outer + 4 * word, place);
    }
    if constexpr (kWide) {  // reading these again leaves their registers to G meanwhile
      asm volatile("" ::: "memory");
      first[0] = left[0], first[1] = left[kWarp], second[0] = right[0], second[1] = right[kWarp];
    }

    Patch<Number> direct;  // dy a, where dropout keeps the element
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      direct[i / 2].at[i % 2] = direct[i / 2].at[2 + i % 2] =
          kRescores ? from_lane(attended.at[0], 4 * i + place.member)
                    : sweep.grad_scores[i] * pair.saved[i / 2].at[i % 2 * 2];
    }
    if (problem.seed) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Couple<bool> keep =
            kRescores ? Couple<bool>{{!(dropped >> 2 * i & 1), !(dropped >> 2 * i & 2)}}
                      : kept_columns(pair, sweep, i);
        if (!keep.at[0]) direct[i / 2].at[i % 2] = 0;
        if (!keep.at[1]) direct[i / 2].at[2 + i % 2] = 0;
      }
    }

    Number totals[4] = {};  // the lane's share of dI and dO, two columns each
    const Number output_aware[2] = {widen(stored_output.at[0]) * output_scale,
                                    widen(stored_output.at[1]) * output_scale};

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Quad<Number> left_sum = left[(2 + half) * kWarp], right_sum = right[(2 + half) * kWarp];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int c = at / 2;
        const Number grad_input = g[2 * half + at % 2] * through[half].at[at];
        const Number product = first[half].at[at] * second[half].at[at];
        totals[c] += grad_input * product;
        totals[2 + c] += direct[half].at[at] * product;
        const Number grad_product =
            grad_input * input_aware[c] + direct[half].at[at] * output_aware[c];
        left_sum.at[at] += grad_product * second[half].at[at];
        right_sum.at[at] += grad_product * first[half].at[at];
      }
      left[(2 + half) * kWarp] = left_sum;
      right[(2 + half) * kWarp] = right_sum;
    }
    const Number total = sum_over_four(totals, place.member);
    if (keeps_column) {
      awareness[start + awareness_column] = earlier + total * (place.member < 2 ? 1 : output_scale);
    }
  }

  IOFM_DEVICE void sweep_pairs(int64_t tile, int pass) {
    Sweep sweep;
    sweep.bits = ptx::opaque_global(arguments.state.bits +
                                    (tile * problem.pairs * plan.words + pass * kWords) * kWarp);
    sweep.words = plan.words - pass * kWords;
    const bool has_neighbour = int(blockIdx.y ^ 1) < plan.groups;
    sweep.continues = pass > 0 || tile != blockIdx.y || (second_turn && has_neighbour);
    // By shuffle, so that the loads end here: a wait for one inside the loop would also wait for
    // every prefetch, which shares its scoreboard.
    const int64_t sample = tile * kTile + place.lane % kTile, start = tile * problem.pairs * kTile;
    const Number own_grad_score = grad_score(sample);
    if constexpr (kRescores) {
      sweep.logits = ptx::opaque_global(arguments.state.logits + start);
      const Softmax<Number> softmax = arguments.state.softmaxes[sample];
      sweep.softmax.peak = from_lane(softmax.peak, own_sample);
      sweep.softmax.centre = from_lane(softmax.centre, own_sample);
      sweep.softmax.rest = from_lane(softmax.rest, own_sample);
      sweep.scale = from_lane(quotient(own_grad_score, softmax.divisor()), own_sample);
    } else {
      sweep.saved =
          ptx::opaque_global(reinterpret_cast<const Quad<Number>*>(arguments.state.pairs + start));
#pragma unroll
      for (int i = 0; i < 4; ++i) sweep.grad_scores[i] = from_lane(own_grad_score, patch_row(i));
    }
    sweep.key = sample_key(problem, sample);
    const Number output_scale = pass == 0 ? arguments.keep_scale : 0;  // O's terms count once

    // Turn n fetches step n and computes step n - 1. The lanes work out 32 steps' matches at a
    // time.
    Pair next{};
    Match matches{};
    const int steps = ceil_div(last_pair - first_pair, plan.warps);
#pragma unroll 1
    for (int turn = 0, index = first_pair + place.warp; turn <= steps;
         ++turn, index += plan.warps) {
      const Pair pair = next;
      if (turn % kWarp == 0) {
        matches = Match::at(problem.fields, min(index + place.lane * plan.warps, last_pair - 1));
      }
      fetch(next, sweep, {from_lane(matches.word, turn % kWarp)});
      if (turn > 0 && index - plan.warps < last_pair) differentiate(pair, sweep, output_scale);
      __syncthreads();  // the next step gives these fields to other warps
    }
  }

  // Sums G over the warps, and writes the block's share of dW and dh.
  IOFM_DEVICE void store_weight_gradients(int pass, bool continues) {
    Quad<Number>* const sums = shared_at<Quad<Number>>(0) + place.lane;
#pragma unroll 1
    for (int warp = 0; warp < plan.warps; ++warp) {
      if (warp == place.warp) {
#pragma unroll
        for (int n = 0; n < kUnits / 8; ++n) {
          if (n > 0 && n % 4 == 0 && n >= 2 * step_count(pass)) break;
          Quad<Number> sum = warp == 0 ? Quad<Number>{} : sums[n * kWarp];
#pragma unroll
          for (int i = 0; i < 4; ++i) sum.at[i] += outer[n].at[i];
          sums[n * kWarp] = sum;
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (Quad<Number>& sum : outer) sum = {};

    Number* const projection =
        partials(kProjection, int64_t(part) * (plan.slices + 1) + blockIdx.x);
#pragma unroll 1
    for (int n = place.warp; n < 2 * step_count(pass); n += plan.warps) {
      const Quad<Number> sum = sums[n * kWarp];
      const int first_unit = pass * kUnits + 8 * n + 2 * place.member;
      Number h[2];
      Couple<T> w[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {  // both units' loads, before anything waits for one
        const int unit = min(first_unit + e, problem.hidden - 1);
        h[e] = widen(read<T>(problem.projection, unit));
        w[e] = read_columns(problem.weight, unit * problem.embed);
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int unit = first_unit + e;
        const Number first = sum.at[e] * product_scale(), second = sum.at[2 + e] * product_scale();
        const Number dot = sum_over_groups(widen(w[e].at[0]) * first + widen(w[e].at[1]) * second);
        if (unit >= problem.hidden) continue;
        Number* row = partials(kWeight, part) + unit * problem.embed;
        write_columns(row, h[e] * first + (continues && column < embed ? row[column] : 0),
                      h[e] * second + (continues && column + 1 < embed ? row[column + 1] : 0));
        if (place.group == 0) projection[unit] = dot + (continues ? projection[unit] : 0);
      }
    }
  }

 public:
  IOFM_DEVICE explicit BackwardBlock(const BackwardArguments<Number>& all) : Base(all) {}

  IOFM_DEVICE void run() {
    const bool one_pass = kRescores || plan.passes == 1;
#pragma unroll 1
    for (uint32_t tile = blockIdx.y; tile < uint32_t(plan.tiles); tile += plan.groups) {
      const bool first_tile = tile == blockIdx.y,
                 last_tile = tile + plan.groups >= uint32_t(plan.tiles);
      load_embeddings(tile);
#pragma unroll 1
      for (int pass = 0; pass < (kRescores ? 1 : plan.passes); ++pass) {
        if (!one_pass) __syncthreads();  // the weights replace the last pass's sums
        if (first_tile || !one_pass) load_weights(pass);
        sweep_pairs(tile, pass);
        const bool continues = one_pass ? second_turn : !first_tile;
        if (last_tile || !one_pass) store_weight_gradients(pass, continues);
      }
      store_embedding_gradients(tile);
    }
    if constexpr (kRescores) {
      this->store_bias_gradients(bias_sums, 0);
    } else {
      constexpr int kBatch = kMath == Math::kCores ? 1 : kWords == 1 ? 4 : 6;
      // c has no columns, so the slices share out its words.
#pragma unroll 1
      for (int word = blockIdx.x; word < plan.words; word += plan.slices) {
        typename Base::BiasSums sums = {};
        this->template sum_saved_bias_terms<kWordSteps, kBatch>(sums, word);
        this->store_bias_gradients(sums, word);
      }
    }
  }
};

// The grid is (slices, groups, splits).
template <typename T, Math kMath, int kUnits, bool kShared, bool kRescores>
__global__ void __launch_bounds__(resident_threads(kMath, kUnits), 1)
    backward_kernel(const __grid_constant__ BackwardArguments<Sum<T>> arguments) {
  if constexpr (kIsBuilt<T, kMath>) {
    BackwardBlock<T, kMath, kUnits, kShared, kRescores>(arguments).run();
  }
}

}  // namespace iofm::cuda
