//! Every kernel. A new type or shape is one row of its family, and a new card one more target.

use core::marker::PhantomData;

use super::rows::{
    ByAlignment, ByDstate, ByRule, ByState, DeltaPrefill, EACH, Element, GENERAL, HOPPER,
    MmaPrefill, Narrow, Prefill, Replay, Streaming, TUNED, Tiled, WITH_E4M3, Wide, tuned_for,
};
use super::{Entry, Family, Kernel};
use crate::abi::DType::{BF16, F8E4M3, F16, F32, I8};
use crate::abi::Recurrence::{Gdn, Kda};
use crate::isa::target::Target;
use crate::isa::thread::WARP;
use crate::ops::delta::prefill::segments;
use crate::ops::fp8::weights;
use crate::ops::gemm::mma::{streaming, tiled};
use crate::ops::gemm::narrow::{self, Fusion};
use crate::ops::gemm::{self, wide};
use crate::ops::rowwise::{self, tuned};
use crate::ops::ssd::decode::{self, Step, plain, replay};
use crate::ops::ssd::{self, hopper, mma};
use crate::ops::{align, before_prefill, commit, conv, convert, delta, probe, slots, tokens};
use crate::recurrence::{THREADS, moves, sweeps};

table! {
    kernels {
        COPY_SLOT = copy_slot(slots::CopyParams) {
            body: slots::copy, targets: GENERAL, threads: slots::THREADS, resident_blocks: 4,
        }
        TRANSFER_STATES = transfer_states(slots::TransferParams) {
            body: slots::transfer, targets: GENERAL, threads: slots::THREADS, resident_blocks: 4,
        }
        NOTE_MARKS = note_marks(slots::MarksParams) {
            body: slots::note_marks, targets: GENERAL, threads: slots::THREADS, resident_blocks: 4,
        }
        COUNT = count(u64) {
            body: slots::count, targets: GENERAL, threads: 32, resident_blocks: 1,
        }
        QUANTIZE_STATES = quantize_states(convert::Params) {
            body: convert::quantize, targets: GENERAL, threads: convert::THREADS, resident_blocks: 4,
        }
        DEQUANTIZE_STATES = dequantize_states(convert::Params) {
            body: convert::dequantize, targets: GENERAL, threads: convert::THREADS, resident_blocks: 4,
        }

        SSD_GENERAL = ssd_general(ssd::general::Params) {
            body: ssd::general::run, targets: GENERAL, threads: ssd::general::THREADS, resident_blocks: 2,
            shared: ssd::general::Shared,
        }
        FOLD_FOR_PREFILL = fold_for_prefill(before_prefill::Params) {
            body: before_prefill::run, targets: TUNED, threads: THREADS, resident_blocks: 4,
            shared: decode::general::Shared,
        }
        DECODE_GENERAL = decode_general(Step) {
            body: decode::general::run, targets: GENERAL, threads: THREADS, resident_blocks: 4,
            shared: decode::general::Shared,
        }
        DELTA_GENERAL = delta_general(delta::general::Params) {
            body: delta::general::prefill, targets: GENERAL, threads: delta::general::THREADS, resident_blocks: 16,
            shared: delta::general::Shared,
        }
        DELTA_STEP_GENERAL = delta_step_general(delta::Step) {
            body: delta::general::step, targets: GENERAL, threads: delta::general::THREADS, resident_blocks: 16,
            shared: delta::general::Shared,
        }
        DELTA_JOIN = delta_join(segments::JoinParams) {
            body: segments::join, targets: TUNED, threads: segments::JOIN_ROWS * WARP, resident_blocks: 2,
            shared: segments::JoinShared,
        }
        COMMIT_GENERAL = commit_general(commit::Params) {
            body: commit::run::<0, 0, false>, targets: GENERAL, threads: THREADS, resident_blocks: 4,
            shared: decode::general::Shared,
        }
        SETTLE = settle(moves::SettleParams) {
            body: moves::settle, targets: TUNED, threads: THREADS, resident_blocks: 4,
        }
        ALIGN = align_requests(align::AlignParams) {
            body: align::align, targets: GENERAL, threads: THREADS, resident_blocks: 4,
        }

        CONV_GENERAL = conv_general(conv::Params) {
            body: conv::general, targets: GENERAL, threads: conv::THREADS, resident_blocks: 4,
        }
        CONV_COMMIT = conv_commit(conv::commit::Params) {
            body: conv::commit::run, targets: GENERAL, threads: conv::THREADS, resident_blocks: 8,
        }

        ROWWISE_GENERAL = rowwise_general(rowwise::Problem) {
            body: rowwise::general::run, targets: GENERAL, threads: rowwise::general::THREADS, resident_blocks: 4,
            shared: rowwise::Shared,
        }
        MAXIMA_GENERAL = maxima_general(rowwise::Problem) {
            body: rowwise::general::maxima, targets: GENERAL, threads: rowwise::general::THREADS, resident_blocks: 4,
            shared: rowwise::Shared,
        }
        QUANTIZE = quantize(tuned::Params) {
            body: tuned::plain, targets: WITH_E4M3, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        RMS_NORM = rms_norm(tuned::Params) {
            body: tuned::rms_norm, targets: EACH, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        SILU_MUL = silu_mul(tuned::Params) {
            body: tuned::silu_mul, targets: WITH_E4M3, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        GATED_NORM = gated_norm(tuned::Params) {
            body: tuned::gated_norm, targets: EACH, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        GATED_NORM_SHARD = gated_norm_shard(tuned::Params) {
            body: tuned::gated_norm_shard, targets: EACH, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        NORM_THEN_GATE = norm_then_gate(tuned::Params) {
            body: tuned::norm_then_gate, targets: WITH_E4M3, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        MAXIMA = maxima(tuned::Params) {
            body: tuned::maxima, targets: TUNED, threads: tuned::MAX_THREADS, resident_blocks: 1,
            shared: rowwise::Shared,
        }
        QUANTIZE_WEIGHTS = quantize_weights(weights::Params) {
            body: weights::run, targets: GENERAL, threads: weights::THREADS, resident_blocks: 4,
            shared: rowwise::Shared,
        }
        GEMM_GENERAL = gemm_general(gemm::Problem) {
            body: gemm::general::run, targets: GENERAL, threads: gemm::general::THREADS, resident_blocks: 2,
            shared: gemm::general::Shared,
        }

        PICK_ROWS = pick_rows(tokens::PickParams) {
            body: tokens::pick_rows, targets: GENERAL, threads: tokens::THREADS, resident_blocks: 1,
        }
        ARGMAX = argmax(tokens::ArgmaxParams) {
            body: tokens::argmax, targets: GENERAL, threads: tokens::THREADS, resident_blocks: 1,
            shared: tokens::Shared,
        }

        PROBE_BARRIER = probe_barrier(probe::Params) {
            body: probe::barrier_between_branches, targets: TUNED, threads: probe::THREADS, resident_blocks: 1,
            shared: probe::Shared,
        }
        PROBE_LANES = probe_lanes(probe::Params) {
            body: probe::lanes, targets: WITH_E4M3, threads: probe::THREADS, resident_blocks: 1,
            shared: probe::Shared,
        }
        PROBE_TILES = probe_tiles(probe::Params) {
            body: probe::tiles, targets: HOPPER, threads: probe::THREADS, resident_blocks: 1,
            shared: probe::Shared,
        }
        PROBE_PEAK = probe_peak(probe::Params) {
            body: probe::peak, targets: HOPPER, threads: probe::THREADS, resident_blocks: 2,
            shared: probe::Shared,
        }
    }

    /// Prefill on Hopper.
    family SSD_HOPPER: Prefill(hopper::Params) {
        body: hopper::run::<
            Element<{ ROW.activations as u32 }>, { ROW.dstate / 64 }, { ROW.dstate / 2 }, { ROW.stages }, { ROW.writers },
        >,
        targets: HOPPER, threads: hopper::threads(ROW.writers as u32), resident_blocks: 1,
        shared: hopper::Shared<Element<{ ROW.activations as u32 }>, { ROW.dstate / 64 }, { ROW.stages }, { ROW.writers }>,
    } = [
        ssd_hopper_64 { activations: BF16, dstate: 64, stages: 4, writers: 2 },
        ssd_hopper_128 { activations: BF16, dstate: 128, stages: 4, writers: 2 },
        ssd_hopper_256 { activations: BF16, dstate: 256, stages: 2, writers: 1 },
        ssd_hopper_64_f16 { activations: F16, dstate: 64, stages: 4, writers: 2 },
        ssd_hopper_128_f16 { activations: F16, dstate: 128, stages: 4, writers: 2 },
        ssd_hopper_256_f16 { activations: F16, dstate: 256, stages: 2, writers: 1 },
    ]

    /// Prefill on any other card.
    family SSD_MMA: MmaPrefill(mma::Params) {
        body: mma::run::<Element<{ ROW.activations as u32 }>, { ROW.dstate / 64 }, { ROW.dstate / 2 }, { ROW.stages }>,
        targets: TUNED, has_hopper_twin: true, threads: mma::threads(ROW.dstate / 64), resident_blocks: 1,
        shared: mma::Shared<{ ROW.dstate / 64 }, { ROW.stages }>,
    } = [
        ssd_mma_64 { activations: BF16, dstate: 64, stages: 10 },
        ssd_mma_128 { activations: BF16, dstate: 128, stages: 7 },
        ssd_mma_256 { activations: BF16, dstate: 256, stages: 4 },
        ssd_mma_64_f16 { activations: F16, dstate: 64, stages: 10 },
        ssd_mma_128_f16 { activations: F16, dstate: 128, stages: 7 },
        ssd_mma_256_f16 { activations: F16, dstate: 256, stages: 4 },
    ]

    /// The plain step.
    family DECODE: ByDstate(Step) {
        body: sweeps::run::<{ ROW.dstate }, plain::Rule>, targets: TUNED, threads: THREADS, resident_blocks: 4,
    } = [
        decode_64 { dstate: 64 },
        decode_128 { dstate: 128 },
        decode_256 { dstate: 256 },
    ]

    /// The replay and verify steps.
    family REPLAY: Replay(Step) {
        body: replay::run::<Element<{ ROW.0 as u32 }>, { ROW.1.state as u32 }, { ROW.1.dstate as usize / 32 }>,
        targets: tuned_for(ROW.1.state), threads: THREADS, resident_blocks: ROW.1.resident_blocks,
        other_resident_blocks: ROW.other_resident_blocks(), shared: replay::Shared,
    } = [
        replay_64_f32 (BF16, ByState { dstate: 64, state: F32, resident_blocks: 3 }),
        replay_64_bf16 (BF16, ByState { dstate: 64, state: BF16, resident_blocks: 4 }),
        replay_64_f16 (BF16, ByState { dstate: 64, state: F16, resident_blocks: 3 }),
        replay_64_i8 (BF16, ByState { dstate: 64, state: I8, resident_blocks: 3 }),
        replay_64_e4m3 (BF16, ByState { dstate: 64, state: F8E4M3, resident_blocks: 3 }),
        replay_128_f32 (BF16, ByState { dstate: 128, state: F32, resident_blocks: 3 }),
        replay_128_bf16 (BF16, ByState { dstate: 128, state: BF16, resident_blocks: 4 }),
        replay_128_f16 (BF16, ByState { dstate: 128, state: F16, resident_blocks: 3 }),
        replay_128_i8 (BF16, ByState { dstate: 128, state: I8, resident_blocks: 4 }),
        replay_128_e4m3 (BF16, ByState { dstate: 128, state: F8E4M3, resident_blocks: 4 }),
        replay_256_f32 (BF16, ByState { dstate: 256, state: F32, resident_blocks: 2 }),
        replay_256_bf16 (BF16, ByState { dstate: 256, state: BF16, resident_blocks: 2 }),
        replay_256_f16 (BF16, ByState { dstate: 256, state: F16, resident_blocks: 2 }),
        replay_256_i8 (BF16, ByState { dstate: 256, state: I8, resident_blocks: 2 }),
        replay_256_e4m3 (BF16, ByState { dstate: 256, state: F8E4M3, resident_blocks: 2 }),
        replay_64_f32_f16 (F16, ByState { dstate: 64, state: F32, resident_blocks: 3 }),
        replay_64_f16_f16 (F16, ByState { dstate: 64, state: F16, resident_blocks: 3 }),
        replay_64_i8_f16 (F16, ByState { dstate: 64, state: I8, resident_blocks: 3 }),
        replay_64_e4m3_f16 (F16, ByState { dstate: 64, state: F8E4M3, resident_blocks: 3 }),
        replay_128_f32_f16 (F16, ByState { dstate: 128, state: F32, resident_blocks: 3 }),
        replay_128_f16_f16 (F16, ByState { dstate: 128, state: F16, resident_blocks: 3 }),
        replay_128_i8_f16 (F16, ByState { dstate: 128, state: I8, resident_blocks: 4 }),
        replay_128_e4m3_f16 (F16, ByState { dstate: 128, state: F8E4M3, resident_blocks: 4 }),
        replay_256_f32_f16 (F16, ByState { dstate: 256, state: F32, resident_blocks: 2 }),
        replay_256_f16_f16 (F16, ByState { dstate: 256, state: F16, resident_blocks: 2 }),
        replay_256_i8_f16 (F16, ByState { dstate: 256, state: I8, resident_blocks: 2 }),
        replay_256_e4m3_f16 (F16, ByState { dstate: 256, state: F8E4M3, resident_blocks: 2 }),
    ]

    /// Commit and materialize.
    family COMMIT: ByState(commit::Params) {
        body: commit::run::<{ ROW.state as u32 }, { ROW.dstate as usize / 32 }, false>,
        targets: tuned_for(ROW.state), threads: THREADS, resident_blocks: ROW.resident_blocks,
        other_resident_blocks: ROW.other_resident_blocks(),
    } = [
        commit_64_f32 { dstate: 64, state: F32, resident_blocks: 3 },
        commit_64_bf16 { dstate: 64, state: BF16, resident_blocks: 4 },
        commit_64_f16 { dstate: 64, state: F16, resident_blocks: 3 },
        commit_64_i8 { dstate: 64, state: I8, resident_blocks: 4 },
        commit_64_e4m3 { dstate: 64, state: F8E4M3, resident_blocks: 4 },
        commit_128_f32 { dstate: 128, state: F32, resident_blocks: 3 },
        commit_128_bf16 { dstate: 128, state: BF16, resident_blocks: 3 },
        commit_128_f16 { dstate: 128, state: F16, resident_blocks: 3 },
        commit_128_i8 { dstate: 128, state: I8, resident_blocks: 4 },
        commit_128_e4m3 { dstate: 128, state: F8E4M3, resident_blocks: 4 },
        commit_256_f32 { dstate: 256, state: F32, resident_blocks: 2 },
        commit_256_bf16 { dstate: 256, state: BF16, resident_blocks: 2 },
        commit_256_f16 { dstate: 256, state: F16, resident_blocks: 2 },
        commit_256_i8 { dstate: 256, state: I8, resident_blocks: 2 },
        commit_256_e4m3 { dstate: 256, state: F8E4M3, resident_blocks: 2 },
    ]

    /// The delta rule's prefill.
    family DELTA_PREFILL: DeltaPrefill(delta::prefill::Params) {
        body: delta::prefill::run::<Element<{ ROW.activations as u32 }>, { matches!(ROW.rule, Kda) }, { ROW.stages }, { ROW.makers }>,
        targets: ROW.targets, has_hopper_twin: !matches!(ROW.targets, [Target::Sm90a]),
        threads: delta::prefill::threads(ROW.makers), resident_blocks: 1,
        shared: delta::prefill::Shared<{ ROW.stages }>,
    } = [
        gdn_prefill_hopper { activations: BF16, rule: Gdn, stages: 12, makers: 7, targets: HOPPER },
        kda_prefill_hopper { activations: BF16, rule: Kda, stages: 12, makers: 7, targets: HOPPER },
        gdn_prefill_hopper_f16 { activations: F16, rule: Gdn, stages: 12, makers: 7, targets: HOPPER },
        kda_prefill_hopper_f16 { activations: F16, rule: Kda, stages: 12, makers: 7, targets: HOPPER },
        gdn_prefill { activations: BF16, rule: Gdn, stages: 5, makers: 3, targets: TUNED },
        kda_prefill { activations: BF16, rule: Kda, stages: 5, makers: 3, targets: TUNED },
        gdn_prefill_f16 { activations: F16, rule: Gdn, stages: 5, makers: 3, targets: TUNED },
        kda_prefill_f16 { activations: F16, rule: Kda, stages: 5, makers: 3, targets: TUNED },
    ]

    /// Its plain step.
    family DELTA_DECODE: ByRule(delta::Step) {
        body: sweeps::run::<{ delta::DIM }, delta::plain::Rule<{ if matches!(ROW.rule, Kda) { 4 } else { 1 } }>>,
        targets: if matches!(ROW.rule, Kda) { TUNED } else { EACH }, threads: THREADS,
        resident_blocks: if matches!(ROW.rule, Kda) { 3 } else { 4 }, other_resident_blocks: 3,
    } = [
        gdn_decode { rule: Gdn },
        kda_decode { rule: Kda },
    ]

    /// Its replay and verify steps.
    family DELTA_REPLAY: ByState(delta::Step) {
        body: delta::replay::run::<{ ROW.state as u32 }>,
        targets: tuned_for(ROW.state), threads: THREADS, resident_blocks: ROW.resident_blocks,
        other_resident_blocks: ROW.other_resident_blocks(), shared: delta::replay::Shared,
    } = [
        delta_replay_f32 { dstate: 128, state: F32, resident_blocks: 3 },
        delta_replay_bf16 { dstate: 128, state: BF16, resident_blocks: 3 },
        delta_replay_f16 { dstate: 128, state: F16, resident_blocks: 3 },
        delta_replay_i8 { dstate: 128, state: I8, resident_blocks: 3 },
        delta_replay_e4m3 { dstate: 128, state: F8E4M3, resident_blocks: 3 },
    ]

    /// The same for GDN's usual steps.
    family GDN_REPLAY: Replay(delta::Step) {
        body: delta::gdn_replay::run::<Element<{ ROW.0 as u32 }>, { ROW.1.state as u32 }>,
        targets: if ROW.1.state.size_bytes() == 1 { EACH } else { TUNED }, threads: THREADS,
        resident_blocks: ROW.1.resident_blocks, other_resident_blocks: ROW.other_resident_blocks(),
        shared: delta::gdn_replay::Shared,
    } = [
        gdn_replay_f32 (BF16, ByState { dstate: 128, state: F32, resident_blocks: 3 }),
        gdn_replay_bf16 (BF16, ByState { dstate: 128, state: BF16, resident_blocks: 4 }),
        gdn_replay_f16 (BF16, ByState { dstate: 128, state: F16, resident_blocks: 3 }),
        gdn_replay_i8 (BF16, ByState { dstate: 128, state: I8, resident_blocks: 4 }),
        gdn_replay_e4m3 (BF16, ByState { dstate: 128, state: F8E4M3, resident_blocks: 4 }),
        gdn_replay_f32_f16 (F16, ByState { dstate: 128, state: F32, resident_blocks: 3 }),
        gdn_replay_f16_f16 (F16, ByState { dstate: 128, state: F16, resident_blocks: 3 }),
        gdn_replay_i8_f16 (F16, ByState { dstate: 128, state: I8, resident_blocks: 4 }),
    ]

    /// The delta rule's commit and materialize.
    family DELTA_COMMIT: ByState(commit::Params) {
        body: commit::run::<{ ROW.state as u32 }, { ROW.dstate as usize / 32 }, true>,
        targets: tuned_for(ROW.state), threads: THREADS, resident_blocks: ROW.resident_blocks,
        other_resident_blocks: ROW.other_resident_blocks(), shared: delta::history::Staged,
    } = [
        delta_commit_f32 { dstate: 128, state: F32, resident_blocks: 3 },
        delta_commit_bf16 { dstate: 128, state: BF16, resident_blocks: 4 },
        delta_commit_f16 { dstate: 128, state: F16, resident_blocks: 3 },
        delta_commit_i8 { dstate: 128, state: I8, resident_blocks: 3 },
        delta_commit_e4m3 { dstate: 128, state: F8E4M3, resident_blocks: 3 },
    ]

    /// The convolution of packed sequences.
    family CONV_PREFILL: ByAlignment(conv::Params) {
        body: conv::tuned::<true, { ROW.row_bytes }>, targets: TUNED, threads: conv::THREADS, resident_blocks: 4,
    } = [
        conv_prefill { row_bytes: 16 },
        conv_prefill_shard { row_bytes: 4 },
    ]

    /// The convolution of a few tokens a row.
    family CONV_UPDATE: ByAlignment(conv::Params) {
        body: conv::tuned::<false, { ROW.row_bytes }>, targets: TUNED, threads: conv::THREADS, resident_blocks: 4,
    } = [
        conv_update { row_bytes: 16 },
        conv_update_shard { row_bytes: 4 },
    ]

    /// The convolution of one token a row.
    family CONV_STEP: ByAlignment(conv::Params) {
        body: conv::step::run::<{ ROW.row_bytes }>, targets: TUNED, threads: conv::THREADS, resident_blocks: 6,
    } = [
        conv_step { row_bytes: 16 },
        conv_step_shard { row_bytes: 4 },
    ]

    /// The product for few tokens.
    family GEMM_NARROW: Narrow(narrow::Params) {
        body: narrow::run::<
            Element<{ ROW.operands as u32 }>, { ROW.tokens }, { ROW.features },
            { narrow::registers(ROW.tokens, ROW.features) }, { ROW.stages }, { ROW.teams }, { ROW.fusion as u32 },
        >,
        targets: HOPPER, threads: narrow::threads(ROW.tokens, ROW.teams, ROW.fusion),
        resident_blocks: ROW.resident_blocks,
        shared: narrow::Shared<
            Element<{ ROW.operands as u32 }>, { ROW.tokens }, { ROW.features }, { ROW.stages },
            { matches!(ROW.fusion, Fusion::Norm) as usize },
        >,
    } = [
        gemm_narrow_8 {
            operands: F8E4M3, tokens: 8, features: 64, stages: 7, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_16 {
            operands: F8E4M3, tokens: 16, features: 64, stages: 7, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_32 {
            operands: F8E4M3, tokens: 32, features: 64, stages: 6, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_64 {
            operands: F8E4M3, tokens: 64, features: 64, stages: 6, teams: 1, resident_blocks: 2, fusion: Fusion::None,
        },
        gemm_narrow_64_deep {
            operands: F8E4M3, tokens: 64, features: 64, stages: 12, teams: 2, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x80 {
            operands: F8E4M3, tokens: 64, features: 80, stages: 12, teams: 2, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x96 {
            operands: F8E4M3, tokens: 64, features: 96, stages: 10, teams: 2, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x128 {
            operands: F8E4M3, tokens: 64, features: 128, stages: 8, teams: 2, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x192 {
            operands: F8E4M3, tokens: 64, features: 192, stages: 6, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_128x64 {
            operands: F8E4M3, tokens: 128, features: 64, stages: 8, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_128x128 {
            operands: F8E4M3, tokens: 128, features: 128, stages: 6, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_8_fused {
            operands: F8E4M3, tokens: 8, features: 64, stages: 7, teams: 1, resident_blocks: 3, fusion: Fusion::Quantize,
        },
        gemm_narrow_8_norm {
            operands: F8E4M3, tokens: 8, features: 64, stages: 7, teams: 1, resident_blocks: 2, fusion: Fusion::Norm,
        },
        gemm_narrow_8_norm_bf16 {
            operands: BF16, tokens: 8, features: 64, stages: 8, teams: 1, resident_blocks: 2, fusion: Fusion::Norm,
        },
        gemm_narrow_8_bf16 {
            operands: BF16, tokens: 8, features: 64, stages: 8, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_16_bf16 {
            operands: BF16, tokens: 16, features: 64, stages: 7, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_32_bf16 {
            operands: BF16, tokens: 32, features: 64, stages: 6, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_64_bf16 {
            operands: BF16, tokens: 64, features: 64, stages: 6, teams: 1, resident_blocks: 2, fusion: Fusion::None,
        },
        gemm_narrow_64_deep_bf16 {
            operands: BF16, tokens: 64, features: 64, stages: 12, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x96_bf16 {
            operands: BF16, tokens: 64, features: 96, stages: 10, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x192_bf16 {
            operands: BF16, tokens: 64, features: 192, stages: 6, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_128x64_bf16 {
            operands: BF16, tokens: 128, features: 64, stages: 8, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_128x128_bf16 {
            operands: BF16, tokens: 128, features: 128, stages: 6, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_8_norm_f16 {
            operands: F16, tokens: 8, features: 64, stages: 8, teams: 1, resident_blocks: 2, fusion: Fusion::Norm,
        },
        gemm_narrow_8_f16 {
            operands: F16, tokens: 8, features: 64, stages: 8, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_16_f16 {
            operands: F16, tokens: 16, features: 64, stages: 7, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_32_f16 {
            operands: F16, tokens: 32, features: 64, stages: 6, teams: 1, resident_blocks: 3, fusion: Fusion::None,
        },
        gemm_narrow_64_f16 {
            operands: F16, tokens: 64, features: 64, stages: 6, teams: 1, resident_blocks: 2, fusion: Fusion::None,
        },
        gemm_narrow_64_deep_f16 {
            operands: F16, tokens: 64, features: 64, stages: 12, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x96_f16 {
            operands: F16, tokens: 64, features: 96, stages: 10, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_64x192_f16 {
            operands: F16, tokens: 64, features: 192, stages: 6, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_128x64_f16 {
            operands: F16, tokens: 128, features: 64, stages: 8, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
        gemm_narrow_128x128_f16 {
            operands: F16, tokens: 128, features: 128, stages: 6, teams: 1, resident_blocks: 1, fusion: Fusion::None,
        },
    ]

    /// The product for many tokens.
    family GEMM_WIDE: Wide(wide::Params) {
        body: wide::run::<
            Element<{ ROW.operands as u32 }>, { ROW.tokens }, { ROW.features },
            { ROW.features / 2 }, { ROW.stages }, { ROW.boxes },
        >,
        targets: HOPPER, threads: wide::THREADS, resident_blocks: 1,
        shared: wide::Shared<
            Element<{ ROW.operands as u32 }>, { ROW.tokens }, { ROW.features }, { ROW.stages }, { ROW.boxes },
        >,
    } = [
        gemm_wide_256x128 { operands: F8E4M3, tokens: 256, features: 128, stages: 3, boxes: 4 },
        gemm_wide_128x192 { operands: F8E4M3, tokens: 128, features: 192, stages: 4, boxes: 3 },
        gemm_wide_128x160 { operands: F8E4M3, tokens: 128, features: 160, stages: 4, boxes: 3 },
        gemm_wide_128x128 { operands: F8E4M3, tokens: 128, features: 128, stages: 5, boxes: 2 },
        gemm_wide_128x96 { operands: F8E4M3, tokens: 128, features: 96, stages: 6, boxes: 2 },
        gemm_wide_128x80 { operands: F8E4M3, tokens: 128, features: 80, stages: 7, boxes: 2 },
        gemm_wide_128x64 { operands: F8E4M3, tokens: 128, features: 64, stages: 8, boxes: 1 },
        gemm_wide_256x160_bf16 { operands: BF16, tokens: 256, features: 160, stages: 3, boxes: 3 },
        gemm_wide_128x256_bf16 { operands: BF16, tokens: 128, features: 256, stages: 4, boxes: 2 },
        gemm_wide_128x224_bf16 { operands: BF16, tokens: 128, features: 224, stages: 4, boxes: 2 },
        gemm_wide_128x192_bf16 { operands: BF16, tokens: 128, features: 192, stages: 4, boxes: 3 },
        gemm_wide_128x160_bf16 { operands: BF16, tokens: 128, features: 160, stages: 4, boxes: 3 },
        gemm_wide_128x128_bf16 { operands: BF16, tokens: 128, features: 128, stages: 5, boxes: 2 },
        gemm_wide_128x80_bf16 { operands: BF16, tokens: 128, features: 80, stages: 7, boxes: 2 },
        gemm_wide_128x64_bf16 { operands: BF16, tokens: 128, features: 64, stages: 8, boxes: 1 },
        gemm_wide_256x160_f16 { operands: F16, tokens: 256, features: 160, stages: 3, boxes: 3 },
        gemm_wide_128x256_f16 { operands: F16, tokens: 128, features: 256, stages: 4, boxes: 2 },
        gemm_wide_128x224_f16 { operands: F16, tokens: 128, features: 224, stages: 4, boxes: 2 },
        gemm_wide_128x192_f16 { operands: F16, tokens: 128, features: 192, stages: 4, boxes: 3 },
        gemm_wide_128x160_f16 { operands: F16, tokens: 128, features: 160, stages: 4, boxes: 3 },
        gemm_wide_128x128_f16 { operands: F16, tokens: 128, features: 128, stages: 5, boxes: 2 },
        gemm_wide_128x80_f16 { operands: F16, tokens: 128, features: 80, stages: 7, boxes: 2 },
        gemm_wide_128x64_f16 { operands: F16, tokens: 128, features: 64, stages: 8, boxes: 1 },
    ]

    /// The product on `mma` for few tokens.
    family GEMM_STREAMING: Streaming(streaming::Params) {
        body: streaming::run::<
            Element<{ ROW.activations as u32 }>, Element<{ ROW.weights as u32 }>, { ROW.features / 16 }, { ROW.tokens / 8 },
        >,
        targets: tuned_for(ROW.activations), has_hopper_twin: ROW.activations as u32 == ROW.weights as u32,
        threads: streaming::WARPS * WARP, resident_blocks: ROW.resident_blocks,
        shared: streaming::Shared<{ ROW.features / 16 }, { ROW.tokens / 8 }>,
    } = [
        gemm_streaming_8 { activations: F8E4M3, weights: F8E4M3, tokens: 8, features: 16, resident_blocks: 3 },
        gemm_streaming_16 { activations: F8E4M3, weights: F8E4M3, tokens: 16, features: 16, resident_blocks: 2 },
        gemm_streaming_32 { activations: F8E4M3, weights: F8E4M3, tokens: 32, features: 32, resident_blocks: 1 },
        gemm_streaming_8_bf16 { activations: BF16, weights: BF16, tokens: 8, features: 16, resident_blocks: 3 },
        gemm_streaming_16_bf16 { activations: BF16, weights: BF16, tokens: 16, features: 16, resident_blocks: 2 },
        gemm_streaming_32_bf16 { activations: BF16, weights: BF16, tokens: 32, features: 32, resident_blocks: 1 },
        gemm_streaming_8_f16 { activations: F16, weights: F16, tokens: 8, features: 16, resident_blocks: 3 },
        gemm_streaming_16_f16 { activations: F16, weights: F16, tokens: 16, features: 16, resident_blocks: 2 },
        gemm_streaming_32_f16 { activations: F16, weights: F16, tokens: 32, features: 32, resident_blocks: 1 },
        gemm_streaming_8_bf16_e4m3 { activations: BF16, weights: F8E4M3, tokens: 8, features: 16, resident_blocks: 3 },
        gemm_streaming_16_bf16_e4m3 { activations: BF16, weights: F8E4M3, tokens: 16, features: 16, resident_blocks: 2 },
        gemm_streaming_32_bf16_e4m3 { activations: BF16, weights: F8E4M3, tokens: 32, features: 32, resident_blocks: 1 },
        gemm_streaming_8_f16_e4m3 { activations: F16, weights: F8E4M3, tokens: 8, features: 16, resident_blocks: 3 },
        gemm_streaming_16_f16_e4m3 { activations: F16, weights: F8E4M3, tokens: 16, features: 16, resident_blocks: 2 },
        gemm_streaming_32_f16_e4m3 { activations: F16, weights: F8E4M3, tokens: 32, features: 32, resident_blocks: 1 },
    ]

    /// The product on `mma` for many tokens.
    family GEMM_TILED: Tiled(gemm::Problem) {
        body: tiled::run::<
            Element<{ ROW.activations as u32 }>, Element<{ ROW.weights as u32 }>, { ROW.tokens }, { ROW.features / 8 },
            { ROW.width() }, { ROW.stages }, { ROW.stages - 2 },
        >,
        targets: tuned_for(ROW.activations), has_hopper_twin: ROW.width() == 1,
        threads: tiled::threads(ROW.tokens, ROW.features / 8),
        resident_blocks: ROW.resident_blocks, shared: tiled::Shared<{ ROW.tokens }, { ROW.width() }, { ROW.stages }>,
    } = [
        gemm_tiled_128 {
            activations: F8E4M3, weights: F8E4M3, tokens: 128, features: 32, stages: 3, resident_blocks: 1,
        },
        gemm_tiled_64 {
            activations: F8E4M3, weights: F8E4M3, tokens: 64, features: 32, stages: 4, resident_blocks: 2,
        },
        gemm_tiled_128_bf16 {
            activations: BF16, weights: BF16, tokens: 128, features: 64, stages: 3, resident_blocks: 2,
        },
        gemm_tiled_64_bf16 {
            activations: BF16, weights: BF16, tokens: 64, features: 32, stages: 3, resident_blocks: 3,
        },
        gemm_tiled_128_f16 {
            activations: F16, weights: F16, tokens: 128, features: 64, stages: 3, resident_blocks: 2,
        },
        gemm_tiled_64_f16 {
            activations: F16, weights: F16, tokens: 64, features: 32, stages: 3, resident_blocks: 3,
        },
        gemm_tiled_64_bf16_e4m3 {
            activations: BF16, weights: F8E4M3, tokens: 64, features: 32, stages: 3, resident_blocks: 2,
        },
        gemm_tiled_64_f16_e4m3 {
            activations: F16, weights: F8E4M3, tokens: 64, features: 32, stages: 3, resident_blocks: 2,
        },
    ]
}
