//! Each way of decoding, over the caller's memory, with the engine's side of it as vLLM has that.

use ferromamba::cache::{CacheConfig, Cursors, ReplayConfig, StateCache};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::mixer::DecodeRows;
use ferromamba::ssd::{Accept, Materialize};
use ferromamba::{DType, Result, Tensor, Tier};

use super::pager::{Arrangement, Pager};
use super::rig::{Rig, SLOTS, bounds};
use crate::support::{TIERS, assert_close, assert_invalid, download, faults, vector};

/// The rows' slots. The middle one is padding.
const ROWS: [i32; 3] = [8, 0, 3];

struct Engine {
    rig: Rig,
    pager: Pager,
    row_tokens: usize,
    /// By slot. A linear ring uses only the second.
    cursors: [Vec<i32>; 2],
    /// By row: how many tokens the last step kept.
    accepted: Vec<i32>,
    steps: usize,
}

impl Engine {
    /// With no `ring`, rows of several tokens have a slot for each.
    fn new(
        tier: Tier,
        ring: Option<(Cursors, usize)>,
        row_tokens: usize,
        state: DType,
        arrangement: Arrangement,
    ) -> Self {
        let rig = Rig::new(tier);
        let mut config: CacheConfig = rig.cache_config().dtype(state);
        let is_own = matches!(ring, Some((Cursors::Own, _)));
        if row_tokens > 1 || is_own {
            config = config.conv(rig.conv().max_tokens(row_tokens).drops_oldest(!is_own));
        }
        if let Some((cursors, window)) = ring {
            config = config.replay(
                ReplayConfig::new(1).cursors(cursors).window(window).max_tokens(row_tokens),
            );
        }
        let pager = Pager::new(&rig.stream, config, arrangement, 0);
        let (cursors, accepted) = ([(); 2].map(|()| vec![0; SLOTS]), vec![1; ROWS.len()]);
        Self { rig, pager, row_tokens, cursors, accepted, steps: 0 }
    }

    /// Runs a row of each of `lengths` before the prompts, and keeps `kept` of each.
    fn step(
        &mut self,
        [lengths, kept]: [&[usize]; 2],
        prompts: &[(i32, usize)],
        projected: &HostTensor,
    ) -> Result<Tensor> {
        let (stream, ring) = (&self.rig.stream.clone(), self.pager.config.replay.clone());
        let (kind, window) =
            (ring.as_ref().map(|ring| ring.cursors), ring.map_or(0, |ring| ring.window as i32));
        let (slots, speculates, [starts, lives]) =
            (&ROWS[..lengths.len()], self.row_tokens > 1, &mut self.cursors);
        self.steps += 1;

        let positions = Vec::from_iter(slots.iter().map(|&slot| lives[slot as usize]));
        // As at a block's end.
        let flushes = Vec::from_iter(
            positions.iter().map(|&at| u8::from(at == window - 1 || self.steps % 11 == 9)),
        );
        let of_row = |&slot: &i32| {
            (0..self.row_tokens as i32).map(move |t| i64::from(if slot > 0 { slot + t } else { 0 }))
        };
        let [indices, token_slots, flags] = [
            HostTensor::vector(&Vec::from_iter(slots.iter().map(|&slot| slot as u32))),
            HostTensor::new(
                &[slots.len(), self.row_tokens],
                &Vec::from_iter(slots.iter().flat_map(of_row)),
            ),
            HostTensor::vector(&flushes),
        ]
        .map(|table| table.upload(stream).unwrap());
        let [cu_seqlens, accepted, at] =
            [&bounds(lengths), &self.accepted[..slots.len()], &positions]
                .map(|table| vector(stream, table));
        // Side by side, so that neither is dense.
        let pairs =
            Vec::from_iter(starts.iter().zip(&*lives).flat_map(|(&start, &live)| [start, live]));
        let pairs = Tensor::from_slice(stream, &[SLOTS, 2], &pairs)?;

        let (mut layer, mut rows) = (self.pager.layer(0), DecodeRows::new(indices.view()));
        if speculates {
            rows = rows.tokens(self.row_tokens).cu_seqlens(cu_seqlens.view());
        }
        if kind == Some(Cursors::Shared) {
            layer = layer.cursors(pairs.view().select(1, 0)?, pairs.view().select(1, 1)?)?;
        }
        rows = match kind {
            Some(Cursors::Own) => rows.pending(speculates),
            Some(Cursors::Linear) => rows.positions(at.view(), flags.view()),
            _ if !speculates => rows,
            Some(_) => rows.accepted(accepted.view()),
            None => rows.accepted(accepted.view()).token_slots(token_slots.view()),
        };
        let out =
            self.rig.launch(layer, (!slots.is_empty()).then_some(rows), prompts, projected)?;

        for (row, &slot) in slots.iter().enumerate().filter(|&(_, &slot)| slot > 0) {
            let (start, live) = (&mut starts[slot as usize], &mut lives[slot as usize]);
            if kind == Some(Cursors::Shared) && *live + lengths[row] as i32 > window {
                (*start, *live) = ((*start + *live) % (window + self.row_tokens as i32), 0);
            }
            self.accepted[row] = kept[row] as i32;
            *live = if kind == Some(Cursors::Linear) && flushes[row] == 1 {
                0
            } else {
                *live + kept[row] as i32
            };
        }
        if kind == Some(Cursors::Own) && speculates {
            let (mut cache, counts) = (
                StateCache::over_layers(vec![self.pager.layer(0)])?,
                vector(stream, &self.accepted[..slots.len()]),
            );
            Accept::new(&mut cache, indices.view(), counts.view()).plan(stream)?.launch()?;
        }
        Ok(out)
    }

    fn owned_slots(&self) -> Vec<usize> {
        let each = if self.pager.config.replay.is_some() { 1 } else { self.row_tokens };
        [ROWS[0], ROWS[2]]
            .into_iter()
            .flat_map(|slot| slot as usize..slot as usize + each)
            .collect()
    }

    /// A prompt, then another beside the first's decode, and then both until each ring has gone round.
    /// Gives the kernels that ran.
    #[track_caller]
    fn serve(mut self, layer_bounds: f64) -> Vec<String> {
        let (most, steps) = (self.row_tokens, if self.row_tokens > 1 { 10 } else { 20 });
        let texts = [0, 1, 2].map(|seed| self.rig.text(7 + steps * most, seed));
        let (mut done, mut outputs) = ([0; 3], [const { Vec::new() }; 3]);
        for step in 0..steps {
            let (rows, prompt) = match step {
                0 => (0, Some((0, 2))),
                1 => (2, Some((2, 7))),
                _ => (3, None),
            };
            let lengths = Vec::from_iter((0..rows).map(|row| most - (step + row) % 3 * most / 3));
            let kept = Vec::from_iter((0..rows).map(|row| 1 + (5 * step + 3 * row) % lengths[row]));
            let parts = Vec::from_iter(
                (0..rows)
                    .map(|row| (row, lengths[row], kept[row]))
                    .chain(prompt.map(|(row, len)| (row, len, len))),
            );
            let projected = Vec::from_iter(
                parts
                    .iter()
                    .map(|&(row, len, kept)| texts[row].row(done[row]..done[row] + kept, len)),
            );
            let prompts = Vec::from_iter(prompt.map(|(row, len)| (ROWS[row], len)));
            let out =
                self.step([&lengths, &kept], &prompts, &HostTensor::stack(&projected)).unwrap();
            let (out, mut start) = (download(&self.rig.stream, &out), 0);
            for (row, len, kept) in parts {
                outputs[row].push(out.rows(start..start + kept));
                (start, done[row]) = (start + len, done[row] + kept);
            }
        }
        for row in [0, 2] {
            assert_close(
                &HostTensor::stack(&outputs[row]),
                &texts[row].expected.rows(0..done[row]),
                layer_bounds,
            );
        }
        assert!(HostTensor::stack(&outputs[1]).to_f32().iter().all(|&value| value == 0.0));
        self.pager.assert_only_wrote(&self.owned_slots());
        Vec::from_iter(self.rig.kernels.clone())
    }
}

#[track_caller]
fn assert_ran(kernels: &[String], tier: Tier, tuned: &str) {
    let is_general = |kernel: &String| kernel.ends_with("general");
    let scan = if tier == Tier::Tuned { tuned } else { "decode_general" };
    assert!(kernels.iter().any(|kernel| kernel == scan), "{kernels:?}");
    assert_eq!(kernels.iter().any(is_general), tier == Tier::General, "{kernels:?}");
}

#[test]
fn the_plain_step_needs_no_header_and_speculates_with_a_slot_for_each_token() {
    for tier in TIERS {
        for row_tokens in [1, 4] {
            let kernels =
                Engine::new(tier, None, row_tokens, DType::F32, Arrangement::default()).serve(0.5);
            assert_ran(&kernels, tier, "decode_64");
        }
    }
}

#[test]
fn a_ring_with_its_own_cursors_and_8_bit_states_keeps_every_part_in_the_callers_memory() {
    for tier in TIERS {
        for row_tokens in [1, 4] {
            let kernels = Engine::new(
                tier,
                Some((Cursors::Own, 6)),
                row_tokens,
                DType::I8,
                Arrangement::WITH_HEADER,
            )
            .serve(0.5);
            assert_ran(&kernels, tier, "replay_64_i8");
        }
    }
}

#[test]
fn a_circular_ring_follows_shared_cursors_for_up_to_16_tokens() {
    for tier in TIERS {
        for (window, row_tokens) in [(5, 1), (8, 4), (16, 16), (32, 16)] {
            let engine = Engine::new(
                tier,
                Some((Cursors::Shared, window)),
                row_tokens,
                DType::F32,
                Arrangement::default(),
            );
            assert_ran(&engine.serve(0.5), tier, "replay_64_f32");
        }
    }
}

#[test]
fn a_linear_ring_flushes_when_it_is_full_or_told_to() {
    for tier in TIERS {
        for window in [1, 6, 16] {
            let engine = Engine::new(
                tier,
                Some((Cursors::Linear, window)),
                1,
                DType::BF16,
                Arrangement::default(),
            );
            assert_ran(&engine.serve(0.5), tier, "replay_64_bf16");
        }
    }
}

#[test]
fn a_transposed_conv_state_and_unaligned_parts_get_the_general_kernels() {
    for (is_conv_transposed, is_unaligned, general) in
        [(true, false, "conv_general"), (false, true, "decode_general")]
    {
        let arrangement = Arrangement { has_header: true, is_conv_transposed, is_unaligned };
        for cursors in [Cursors::Own, Cursors::Shared] {
            let kernels =
                Engine::new(Tier::Tuned, Some((cursors, 8)), 4, DType::F32, arrangement).serve(0.5);
            assert!(kernels.iter().any(|kernel| kernel == general), "{kernels:?}");
        }
    }
}

#[test]
fn no_bytes_in_a_recycled_page_and_no_cursors_send_a_kernel_outside_its_slot() {
    let rings = [
        (Cursors::Own, 1),
        (Cursors::Own, 12),
        (Cursors::Shared, 1),
        (Cursors::Shared, 12),
        (Cursors::Linear, 1),
    ];
    for (tier, seed) in TIERS.into_iter().flat_map(|tier| (0..6).map(move |seed| (tier, seed))) {
        for (cursors, row_tokens) in rings {
            let mut engine = Engine::new(
                tier,
                Some((cursors, 12)),
                row_tokens,
                DType::I8,
                Arrangement::WITH_HEADER,
            );
            let stream = engine.rig.stream.clone();
            engine.pager =
                Pager::new(&stream, engine.pager.config.clone(), Arrangement::WITH_HEADER, seed);
            let wild = |len| {
                let choices = [-1, 13, 25, 256, 1 << 30, 11];
                Vec::from_iter(
                    Random::new(seed)
                        .permutation(len)
                        .into_iter()
                        .map(|i| choices[(i as usize + seed as usize) % 6]),
                )
            };
            (engine.cursors, engine.accepted) =
                ([wild(SLOTS), wild(SLOTS + 1)[1..].into()], wild(3));
            let projected = engine.rig.text(3 * row_tokens, 0).projected;
            // The second finds no tokens pending, whatever the first did.
            for _ in 0..2 {
                engine.step([&[row_tokens; 3], &[1; 3]], &[], &projected).unwrap();
            }
            if cursors == Cursors::Own {
                let mut cache = StateCache::over_layers(vec![engine.pager.layer(0)]).unwrap();
                let (slots, a) = (vector(&stream, &ROWS), engine.rig.mixer.weights().a.view());
                let a = a.unflatten(0, &[1, 2]).unwrap();
                Materialize::new(&mut cache, a, slots.view())
                    .plan(&stream)
                    .unwrap()
                    .launch()
                    .unwrap();
            }
            faults(&stream);
            engine.pager.assert_only_wrote(&engine.owned_slots());
        }
    }
}

#[test]
fn tables_that_a_protocol_needs_cannot_be_left_out() {
    for (ring, row_tokens, argument, detail) in [
        (Some((Cursors::Linear, 4)), 1, "positions", "linear ring"),
        (Some((Cursors::Shared, 4)), 1, "layer", "`cursors`"),
        (Some((Cursors::Shared, 4)), 4, "accepted", "be given"),
    ] {
        let mut engine =
            Engine::new(Tier::General, ring, row_tokens, DType::F32, Arrangement::default());
        let (slots, text) = (vector(&engine.rig.stream, &[1]), engine.rig.text(row_tokens, 0));
        let rows = DecodeRows::new(slots.view()).tokens(row_tokens);
        assert_invalid(
            engine.rig.launch(engine.pager.layer(0), Some(rows), &[], &text.projected),
            argument,
            detail,
        );
    }
}
