//! The benchmarks of the convolution and the gated norm: the shapes and values of `peers/ssm_peers.py`.

use anyhow::Result;
use ferromamba::cache::ConvConfig;
use ferromamba::harness::conv::{ConvCase, ConvOperands};
use ferromamba::harness::gated_norm::NormCase;
use ferromamba::harness::{HostTensor, Random, timing};
use ferromamba::{DType, Stream};

use super::{Benchmark, Timed, ssd};

const WIDTH: usize = 4;

pub fn benchmarks(small: bool) -> Vec<Benchmark> {
    let (channels, prefills, batches, norms): (_, Vec<_>, &[usize], &[[usize; 3]]) = match small {
        true => (64, vec![("1x40", vec![40])], &[2], &[[128, 2, 3]]),
        false => (
            10_240,
            ssd::batches()
                .into_iter()
                .filter(|(name, _)| ["1x2048", "8x2048", "ragged64"].contains(name))
                .collect(),
            &[16, 64, 256],
            &[[8192, 8, 64], [8192, 8, 8192], [5120, 1, 64], [5120, 1, 8192]],
        ),
    };
    let mut benchmarks = Vec::new();
    for (name, lengths) in prefills {
        benchmarks.push(Benchmark::new(
            "conv_prefill",
            format!("c{channels}/{name}"),
            move |stream| conv(stream, channels, &lengths, true),
        ));
    }
    for &batch in batches {
        benchmarks.push(Benchmark::new(
            "conv_update",
            format!("c{channels}/b{batch}"),
            move |stream| conv(stream, channels, &vec![1; batch], false),
        ));
    }
    for &[channels, groups, tokens] in norms {
        benchmarks.push(Benchmark::new(
            "gated_norm",
            format!("c{channels}g{groups}/t{tokens}"),
            move |stream| norm(stream, [tokens, channels], channels / groups),
        ));
    }
    benchmarks
}

fn conv(stream: &Stream, channels: usize, lengths: &[usize], is_prefill: bool) -> Result<Timed> {
    let (batch, tokens) = (lengths.len(), lengths.iter().sum::<usize>());
    let count = timing::set_count(
        stream,
        channels * if is_prefill { 4 * tokens } else { 2 * (WIDTH + 1) * batch },
    );
    let mut case =
        ConvCase::random(&ConvConfig::new(channels, WIDTH), lengths, (count - 1) * batch, 0);
    let mut cache = case.upload_pool(stream, &case.cache_config())?;
    let mut sets = Vec::new();
    for slots in Random::new(0).permutation(count * batch).chunks(batch) {
        case.state_indices = slots.into();
        sets.push(case.upload(stream, 0)?);
    }
    let mut launch = |set: &mut ConvOperands| {
        let layer = cache.layer_mut(0)?;
        if is_prefill {
            set.prefill(layer)?.plan(stream)?
        } else {
            set.update(layer, None)?.plan(stream)?
        }
        .launch()
    };
    launch(&mut sets[count - 1])?;
    case.verify_outputs(&sets[count - 1].out(stream)?, 97)?;
    let bytes = channels * (4 * tokens + 4 * (WIDTH - 1) * batch + 2 * (WIDTH + 1));
    Timed::in_rotation(stream, count, bytes, |set| launch(&mut sets[set]))
}

fn norm(
    stream: &Stream,
    shape @ [tokens, channels]: [usize; 2],
    group_size: usize,
) -> Result<Timed> {
    let (case, bytes) =
        (NormCase::random(DType::BF16, shape, group_size, 0), 2 * channels * (3 * tokens + 1));
    let mut sets = (0..timing::set_count(stream, bytes))
        .map(|_| case.upload(stream))
        .collect::<Result<Vec<_>, _>>()?;
    let timed =
        Timed::in_rotation(stream, sets.len(), bytes, |set| sets[set].plan(stream)?.launch())?;
    case.verify(&HostTensor::download(stream, sets[0].out.view())?, 61)?;
    Ok(timed)
}
