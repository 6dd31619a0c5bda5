//! The benchmarks of the convolution and the gated norm: the shapes and values of `peers/ssm_peers.py`.

use anyhow::{Result, ensure};
use ferromamba::cache::ConvConfig;
use ferromamba::harness::conv::{ConvCase, ConvOperands};
use ferromamba::harness::gated_norm::NormCase;
use ferromamba::harness::{HostTensor, Random, timing};
use ferromamba::{DType, Stream};

use super::{Measure, Timed, shape, ssd};

const WIDTH: usize = 4;

pub fn names(small: bool) -> Vec<String> {
    let ops: [(_, _, &[_]); 3] = [
        ("conv_prefill", "c64/1x40", &["c10240/1x2048", "c10240/8x2048", "c10240/ragged64"]),
        ("conv_update", "c64/b2", &["c10240/b16", "c10240/b64", "c10240/b256"]),
        (
            "gated_norm",
            "c128g2/t3",
            &["c8192g8/t64", "c8192g8/t8192", "c5120g1/t64", "c5120g1/t8192"],
        ),
    ];
    let mut names = Vec::new();
    for (op, least, usual) in ops {
        let shapes = if small { std::slice::from_ref(&least) } else { usual };
        names.extend(shapes.iter().map(|shape| format!("{op}/{shape}")));
    }
    names
}

pub fn parse(op: &str, text: &str) -> Result<Measure> {
    if op == "gated_norm" {
        let [channels, groups, tokens] = shape::sizes(text, "c{channels}g{groups}/t{tokens}")?;
        ensure!(
            channels.is_multiple_of(groups),
            "{groups} groups do not divide {channels} channels"
        );
        shape::limit(&[tokens, channels])?;
        return Ok(Box::new(move |stream, dtype| {
            norm(stream, dtype, [tokens, channels], channels / groups)
        }));
    }
    let ([channels, rows], is_prefill) =
        (shape::parts(text, "CHANNELS/BATCH")?, op == "conv_prefill");
    let [channels] = shape::sizes(channels, "c{channels}")?;
    let rows = if is_prefill {
        rows.into()
    } else {
        format!("{}x1", shape::sizes::<1>(rows, "b{rows}")?[0])
    };
    let batch = ssd::Batch::parse(&rows)?;
    let [rows, tokens] = batch.extents();
    shape::limit(&[rows, tokens + WIDTH, channels])?;
    let (config, lengths) =
        (move |dtype| ConvConfig::new(channels, WIDTH).dtype(dtype), batch.lengths());
    Ok(Box::new(move |stream, dtype| conv(stream, &config(dtype), &lengths, is_prefill)))
}

fn conv(
    stream: &Stream,
    config: &ConvConfig,
    lengths: &[usize],
    is_prefill: bool,
) -> Result<Timed> {
    let (channels, batch, tokens) = (config.channels, lengths.len(), lengths.iter().sum::<usize>());
    let count = timing::set_count(
        stream,
        channels * if is_prefill { 4 * tokens } else { 2 * (WIDTH + 1) * batch },
    );
    let mut case = ConvCase::random(config, lengths, (count - 1) * batch, 0);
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
    dtype: DType,
    shape @ [tokens, channels]: [usize; 2],
    group_size: usize,
) -> Result<Timed> {
    let (case, bytes) =
        (NormCase::random(dtype, shape, group_size, 0), 2 * channels * (3 * tokens + 1));
    let mut sets = (0..timing::set_count(stream, bytes))
        .map(|_| case.upload(stream))
        .collect::<Result<Vec<_>, _>>()?;
    let timed =
        Timed::in_rotation(stream, sets.len(), bytes, |set| sets[set].plan(stream)?.launch())?;
    case.verify(&HostTensor::download(stream, sets[0].out.view())?, 61)?;
    Ok(timed)
}
