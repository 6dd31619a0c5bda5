//! One test for each instruction. The GPU and the emulator must meet the same expectations.

use approx::{assert_abs_diff_eq, assert_relative_eq};
use ferromamba::harness::HostTensor;
use ferromamba::harness::probe::{self, Probe};
use ferromamba::{DType, bf16, f16};

use crate::support::{stream, stream_of};

fn words(probe: Probe, operands: &[[u32; 4]]) -> Vec<u32> {
    probe::lanes(&stream(), probe, operands).unwrap()
}

fn bits_of<const N: usize>(probe: Probe, operands: &[[f32; N]]) -> Vec<u32> {
    let pad = |floats: &[f32; N]| std::array::from_fn(|i| floats.get(i).map_or(0, |f| f.to_bits()));
    words(probe, &operands.iter().map(pad).collect::<Vec<_>>())
}

fn floats<const N: usize>(probe: Probe, operands: &[[f32; N]]) -> Vec<f32> {
    bits_of(probe, operands).into_iter().map(f32::from_bits).collect()
}

#[test]
fn a_barrier_between_two_branches_orders_them() {
    assert_eq!(probe::barrier(&stream(), 41).unwrap(), 41);
}

#[test]
fn fma_rounds_once() {
    let near_one = 1.0 + f32::EPSILON;
    let result = floats(Probe::Fma, &[[near_one, near_one, -(1.0 + 2.0 * f32::EPSILON)]]);
    assert_eq!(result, [f32::EPSILON * f32::EPSILON]);
}

#[test]
fn exp2_is_exact_at_zero_and_flushes_subnormals() {
    let result = floats(Probe::Exp2, &[[0.0], [-130.0], [f32::NEG_INFINITY], [200.0], [-3.3]]);
    assert_eq!(result[..4], [1.0, 0.0, 0.0, f32::INFINITY]);
    assert_relative_eq!(result[4], (-3.3f32).exp2(), max_relative = 4e-7);
}

#[test]
fn log2_and_reciprocal_are_close() {
    let logs = floats(Probe::Log2, &[[1.1], [1e-40]]);
    assert_abs_diff_eq!(logs[0], 1.1f32.log2(), epsilon = 3e-7);
    assert_eq!(logs[1], f32::NEG_INFINITY);
    let reciprocals = floats(Probe::Reciprocal, &[[3.0], [f32::INFINITY]]);
    assert_relative_eq!(reciprocals[0], 1.0 / 3.0, max_relative = 2e-7);
    assert_eq!(reciprocals[1], 0.0);
}

#[test]
fn rsqrt_is_close() {
    assert_relative_eq!(
        floats(Probe::Rsqrt, &[[3.0]])[0],
        3f32.sqrt().recip(),
        max_relative = 3e-7
    );
}

#[test]
fn e4m3_saturates_and_rounds_to_even_with_the_first_in_the_low_byte() {
    let codes = bits_of(
        Probe::PackE4m3,
        &[[1.0625, -1e9, -0.0, 3.0 / 1024.0], [f32::NAN, f32::INFINITY, 1.1875, 0.0]],
    );
    assert_eq!(codes, [0x0280_fe38, 0x003a_7e7f]);
}

#[test]
fn min_and_max_keep_nan() {
    for (probe, expected) in [(Probe::MaxNan, 2.0), (Probe::MinNan, -1.0)] {
        let result = floats(probe, &[[-1.0, 2.0], [f32::NAN, 2.0], [2.0, f32::NAN]]);
        assert!(result[0] == expected && result[1].is_nan() && result[2].is_nan(), "{result:?}");
    }
}

#[test]
fn pairs_round_to_even_with_the_first_in_the_low_half() {
    let ties = |step: f32| [1.0 + step / 2.0, 1.0 + 3.0 * step / 2.0];
    assert_eq!(bits_of(Probe::PackBf16, &[ties(1.0 / 128.0)]), [0x3f82_3f80]);
    assert_eq!(
        bits_of(Probe::PackF16, &[ties(1.0 / 1024.0), [1e6, 6e-8]]),
        [0x3c02_3c00, 0x0001_7c00]
    );
    let halves = words(Probe::UnpackF16, &[[0xc000_3c00, 0, 0, 0], [0xc000_3c00, 1, 0, 0]]);
    assert_eq!(halves, [1f32, -2.0].map(f32::to_bits));
}

#[test]
fn packed_fma_rounds_once() {
    // 1.5 * (1 + 2^-7) is a tie, which the tiny addend breaks downwards in the low half only.
    assert_eq!(
        words(Probe::FmaBf16x2, &[[0x3fc0_3fc0, 0x3f81_3f81, 0x0000_b000, 0]]),
        [0x3fc2_3fc1]
    );
    assert_eq!(
        words(Probe::FmaF16x2, &[[0x3e00_3e00, 0x3c01_3c01, 0x0000_8001, 0]]),
        [0x3e02_3e01]
    );
}

#[test]
fn softplus_is_accurate_for_small_and_large_steps() {
    let inputs: Vec<[f32; 1]> = (-300..1200).map(|tenths| [tenths as f32 / 10.0]).collect();
    for ([input], result) in inputs.iter().zip(floats(Probe::Softplus, &inputs)) {
        assert_relative_eq!(
            f64::from(result),
            f64::from(*input).exp().ln_1p(),
            epsilon = 0.0,
            max_relative = 1e-5
        );
    }
}

#[test]
fn warps_shuffle_reduce_and_elect_on_their_own() {
    let operands: Vec<_> = (0..64).map(|thread| [100 + thread, thread + 35, 0, 0]).collect();
    let rotated: Vec<_> =
        (0..64).map(|thread| 100 + thread / 32 * 32 + (thread + 3) % 32).collect();
    assert_eq!(words(Probe::Shuffle, &operands), rotated);
    assert_eq!(words(Probe::WarpMax, &operands), [[131; 32], [163; 32]].concat());
    assert!(words(Probe::Elect, &operands).chunks(32).all(|warp| warp.iter().sum::<u32>() == 1));
}

#[test]
fn a_narrow_load_reads_as_many_bytes_as_asked() {
    let operands = [0, 1, 2, 4].map(|bytes| [0xa1b2_c3d4, bytes, 0, 0]);
    assert_eq!(words(Probe::LoadNarrow, &operands), [0, 0xd4, 0xc3d4, 0xa1b2_c3d4]);
}

#[test]
fn a_copy_that_is_not_wanted_reads_nothing_and_gives_zeros() {
    assert_eq!(words(Probe::CopyPiece, &[[1, 2, 3, 4], [0, 2, 3, 4]]), [4, 0]);
}

#[test]
fn mma_multiplies_e4m3() {
    let value = |lane: usize, j: usize, byte: usize| (source(lane, 4 * j + byte) / 4.0).round();
    let register = |lane, j| {
        u32::from_le_bytes(
            [0, 1, 2, 3].map(|byte| ferromamba::F8E4M3::from_f32(value(lane, j, byte)).to_bits()),
        )
    };
    let operands: Vec<[u32; 4]> =
        (0..4 * 128).map(|thread| std::array::from_fn(|j| register(thread % 32, j))).collect();
    for (thread, result) in
        probe::lanes(&stream_of(89), Probe::WarpMmaE4m3, &operands).unwrap().into_iter().enumerate()
    {
        let (lane, register) = (thread % 32, thread / 128);
        let a = |k: usize| value(lane / 4 * 4 + k % 16 / 4, register / 2 + k / 16 * 2, k % 4);
        let b = |k: usize| value((lane % 4 * 2 + register % 2) * 4 + k % 16 / 4, k / 16, k % 4);
        assert_eq!(f32::from_bits(result), 1.0 + (0..32).map(|k| a(k) * b(k)).sum::<f32>());
    }
}

#[test]
fn floor_rounds_down() {
    assert_eq!(floats(Probe::Floor, &[[2.9], [-0.1], [1e30]]), [2.0, -1.0, 1e30]);
}

#[test]
fn bytes_are_picked_masked_and_widened() {
    assert_eq!(words(Probe::PickBytes, &[[0x3322_1100, 0x7766_5544, 0x0752, 0]]), [0x0077_5522]);
    assert_eq!(words(Probe::PickBytes, &[[0x7f22_1180, 0, 0xb380, 0]]), [0x007f_ff80]);
    assert_eq!(words(Probe::MaskInto, &[[0xabcd, 0x0ff0, 0x1_0001, 0]]), [0x1_0bc1]);
    assert_eq!(
        words(Probe::E4m3ToF16, &[[0x1234_fe38, 0, 0, 0], [0x0001, 0, 0, 0]]),
        [0xdf00_3c00, 0x1800]
    );
}

#[test]
fn each_atomic_addition_sees_all_the_earlier_ones() {
    let mut sums = words(Probe::AtomicAdd, &[[3, 0, 0, 0]; 128]);
    sums.sort_unstable();
    assert!(sums.into_iter().eq((0..128).map(|i| 3 * i)));
}

#[test]
fn a_vote_is_among_one_warps_lanes() {
    let operands: Vec<_> = (0..64).map(|thread| [u32::from(thread == 37), 0, 0, 0]).collect();
    assert_eq!(words(Probe::WarpAny, &operands), [[0; 32], [1; 32]].concat());
}

#[test]
fn mma_multiplies_fragments_of_each_type() {
    type Packer = fn([f32; 2]) -> u32;
    let packers: [(Probe, Packer, usize); 3] = [
        (Probe::WarpMma, |pair| bytemuck::cast(pair.map(bf16::from_f32)), 1),
        (Probe::WarpMmaF16, |pair| bytemuck::cast(pair.map(f16::from_f32)), 1),
        // The low bits are dropped, and not rounded.
        (Probe::WarpMmaTf32, |[first, _]| first.to_bits() | 0x1fff, 2),
    ];
    // A's element, and where register `j` of a lane is in A and in B.
    let value = |lane: usize, j: usize, half: usize| source(lane, 2 * j + half);
    let a = |row: usize, k: usize| value(row % 8 * 4 + k % 8 / 2, row / 8 + k / 8 * 2, k % 2);
    let b = |k: usize, column: usize| value(column * 4 + k % 8 / 2, k / 8, k % 2);
    for (probe, pack, step) in packers {
        let register = |lane, j| pack([0, 1].map(|half| value(lane, j, half)));
        let operands: Vec<[u32; 4]> =
            (0..4 * 128).map(|thread| std::array::from_fn(|j| register(thread % 32, j))).collect();
        for (thread, result) in words(probe, &operands).into_iter().enumerate() {
            let (lane, register) = (thread % 32, thread / 128);
            let (row, column) = (lane / 4 + register / 2 * 8, lane % 4 * 2 + register % 2);
            let terms = (0..16).step_by(step).map(|k| a(row, k) * b(k, column));
            assert_eq!(f32::from_bits(result), 1.0 + terms.sum::<f32>(), "{probe:?}");
        }
    }
}

#[test]
fn tf32_rounds_to_nearest_and_keeps_nan() {
    let operands = [0x3f80_0fff, 0xbf80_1000, u32::MAX >> 1].map(|bits| [bits, 0, 0, 0]);
    let rounded = words(Probe::RoundTf32, &operands);
    let upper = |i: usize| f32::from_bits(rounded[i] & !0x1fff);
    assert_eq!([upper(0), upper(1)], [1.0, -1.0 - 1.0 / 1024.0]);
    assert!(upper(2).is_nan());
}

#[test]
fn a_matrix_is_transposed_in_registers() {
    let pairs = |at: fn(u32, u32) -> u32| {
        (0..32).map(move |lane| at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16)
    };
    let operands =
        Vec::from_iter(pairs(|row, column| 8 * row + column).map(|pair| [pair, 0, 0, 0]));
    assert_eq!(
        words(Probe::Transpose, &operands),
        Vec::from_iter(pairs(|row, column| 8 * column + row))
    );
}

const START: usize = 9;
const LEN: usize = 50;

/// Small integers, so that products are exact.
fn source(token: usize, column: usize) -> f32 {
    ((token * 131 + column * 17 + token * column) % 23) as f32 - 11.0
}

/// What a ragged load of `source` leaves at a row and column.
fn loaded(row: usize, column: usize) -> f32 {
    if row < LEN { source(START + row, column) } else { 0.0 }
}

fn tiles(probe: Probe) -> HostTensor {
    let input = HostTensor::from_fn(DType::BF16, &[128, 128], |i| source(i / 128, i % 128));
    probe::tiles(&stream_of(90), probe, &input, START as u32, LEN as u32).unwrap()
}

/// Asserts what both blocks hold in their two swizzled tiles.
#[track_caller]
fn assert_shared_memory(probe: Probe, expected: impl Fn(usize, usize) -> f32) {
    let output = tiles(probe);
    for block in 0..2 {
        let shared: Vec<bf16> = bytemuck::pod_collect_to_vec(output.row(block));
        for (row, column) in (0..64 * 128).map(|i| (i / 128, i % 128)) {
            let piece = (column % 64 / 8) ^ (row % 8);
            let value = shared[column / 64 * 4096 + row * 64 + piece * 8 + column % 8];
            assert_eq!(f32::from(value), expected(row, column), "at {row}, {column}");
        }
    }
}

#[track_caller]
fn assert_registers(probe: Probe, columns: usize, expected: impl Fn(usize, usize) -> f32) {
    let output = tiles(probe);
    for (row, column) in (0..64 * columns).map(|i| (i / columns, i % columns)) {
        assert_eq!(output.get(row * 128 + column), expected(row, column), "at {row}, {column}");
    }
}

fn dot(term: impl Fn(usize) -> f32) -> f32 {
    (0..64).map(term).sum()
}

#[test]
fn a_ragged_load_swizzles_and_fills_with_zeros() {
    assert_shared_memory(Probe::TmaLoad, loaded);
}

#[test]
fn a_multicast_load_reaches_both_blocks() {
    assert_shared_memory(Probe::TmaMulticast, loaded);
}

#[test]
fn a_ragged_store_stops_at_the_sequences_end() {
    let output = HostTensor { dtype: DType::BF16, shape: vec![256, 128], ..tiles(Probe::TmaStore) };
    for (index, value) in output.to_f32().into_iter().enumerate() {
        let (token, column) = (index / 128, index % 128);
        match (START..START + LEN).contains(&token) && column < 64 {
            true => assert_eq!(value, source(token, column)),
            false => assert!(value.is_nan(), "written at {token}, {column}"),
        }
    }
}

#[test]
fn matrices_load_transposed() {
    assert_registers(Probe::LoadTransposed, 64, |row, column| loaded(column, row));
}

#[test]
fn matrices_store_and_load_as_they_are() {
    assert_shared_memory(Probe::StoreFragment, |row, column| match column {
        0..64 => loaded(row, column),
        _ => loaded(column - 64, row),
    });
    assert_shared_memory(Probe::LoadFragment, |row, column| loaded(row, column % 64));
}

#[test]
fn wgmma_multiplies_two_tiles_and_can_overwrite() {
    assert_registers(Probe::SharedByShared, 64, |m, n| dot(|k| loaded(m, k) * loaded(n, 64 + k)));
}

#[test]
fn wgmma_takes_a_from_registers_and_accumulates() {
    assert_registers(Probe::RegistersByShared, 64, |m, n| {
        1.0 + dot(|k| loaded(k, m) * loaded(n, 64 + k))
    });
}

#[test]
fn wgmma_transposes_b_across_two_panels() {
    assert_registers(Probe::RegistersByTransposed, 128, |m, n| {
        1.0 + dot(|k| loaded(k, m) * loaded(k, n))
    });
}

#[test]
fn wgmma_multiplies_e4m3() {
    let code = |token: usize, k: usize| (source(token, k) / 4.0).round();
    let codes = HostTensor::from_fn(DType::F8E4M3, &[128, 256], |i| code(i / 256, i % 256));
    let input = HostTensor { dtype: DType::BF16, shape: vec![128, 128], ..codes };
    let output = probe::tiles(&stream_of(90), Probe::E4m3Product, &input, 0, 64).unwrap();
    for (m, n) in (0..64 * 64).map(|i| (i / 64, i % 64)) {
        assert_eq!(
            output.get(m * 128 + n),
            (0..128).map(|k| code(m, k) * code(n, 128 + k)).sum::<f32>()
        );
    }
}

#[test]
fn a_word_copied_asynchronously_is_read_by_the_other_block() {
    let output = tiles(Probe::CopyWordToPeer);
    for (block, word) in [(0, 1), (1, 0)] {
        let expected = [0, 1].map(|half| bf16::from_f32(source(0, 2 * word + half)));
        assert_eq!(output.row(block)[..4], *bytemuck::bytes_of(&expected));
    }
}

#[test]
fn what_a_block_sends_ends_the_other_blocks_wait() {
    let output = tiles(Probe::SendToPeer);
    assert_eq!(
        [0, 1].map(|block| output.row(block)[..4].to_vec()),
        [2f32, 1.0].map(f32::to_le_bytes)
    );
}
