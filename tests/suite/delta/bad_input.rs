//! What a plan refuses.

use ferromamba::cache::Recurrence::{Gdn, Kda, Mamba2};
use ferromamba::cache::{CacheConfig, ReplayConfig, StateCache};
use ferromamba::delta::Decode;
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::{Model, Placement};
use ferromamba::ssd::{Materialize, Records};
use ferromamba::{DType, Result, Tensor};

use super::rig::MODEL;
use crate::support::{assert_invalid, small_case, stream, vector};

fn plan(case: &Case, config: &CacheConfig) -> Result<()> {
    let stream = stream();
    let (mut cache, slots, mut operands) =
        (StateCache::new(&stream, config)?, vector(&stream, &[0]), case.upload(&stream)?);
    let layer = cache.layer_mut(0)?;
    let op = if config.replay.is_some() {
        operands.replay(slots.view(), layer)
    } else {
        operands.decode(slots.view(), layer)
    };
    op?.plan(&stream).map(drop)
}

#[test]
fn each_bad_argument_is_named() {
    let case = Case::random(Gdn, MODEL, 1, 0);
    let (config, edited) = (case.cache_config(1), || case.clone());
    plan(&case, &config).unwrap();
    for (case, argument, detail) in [
        (Case { lower_bound: Some(5.0), ..edited() }, "lower_bound", "negative"),
        (Case { lower_bound: Some(f32::NEG_INFINITY), ..edited() }, "lower_bound", "finite"),
        (Case { beta_scale: 3.0, ..edited() }, "beta_scale", "0..=2"),
        (Case { scale: Some(f32::NAN), ..edited() }, "scale", "finite"),
        (Case::random(Kda, MODEL, 1, 0), "gate", "[1, 4]"),
        (Case::random(Gdn, Model { groups: 3, ..MODEL }, 1, 0), "k", "divides the 4 heads"),
        (
            Case::random(Gdn, Model { headdim: 36, dstate: 40, ..MODEL }, 1, 0),
            "layer",
            "`v` and `k`",
        ),
        (Case::random(Gdn, MODEL, 2, 0), "v", "have 1 tokens"),
    ] {
        assert_invalid(plan(&case, &config), argument, detail);
    }
    assert_invalid(
        plan(&case, &config.clone().replay(ReplayConfig::new(1))),
        "k",
        "the cache's ring",
    );
    assert_invalid(plan(&case, &config.dtype(DType::I8)), "layer", "floats");
    let long_keys = Case::random(Gdn, Model::new(1, 1, 20_000, 1), 1, 0);
    assert_invalid(plan(&long_keys, &long_keys.cache_config(1)), "k", "on this device");
}

#[test]
fn kda_must_be_told_which_gate_it_has() {
    let (stream, case) = (stream(), Case::random(Kda, MODEL, 1, 0));
    let (mut cache, operands) =
        (StateCache::new(&stream, &case.cache_config(1)).unwrap(), case.upload(&stream).unwrap());
    let (slots, mut out) =
        (vector(&stream, &[0]), Tensor::zeros(&stream, DType::F32, &case.v.shape).unwrap());
    let op = Decode::new(
        operands.inputs().unwrap(),
        slots.view(),
        cache.layer_mut(0).unwrap(),
        out.view_mut(),
    );
    assert_invalid(op.plan(&stream), "lower_bound", "be given for KDA");
}

#[test]
fn no_op_takes_the_states_or_the_records_of_another_recurrence() {
    let (stream, case) = (stream(), Case::random(Gdn, MODEL, 1, 0));
    assert_invalid(plan(&case, &case.cache_config(1).recurrence(Mamba2)), "layer", "GDN or KDA");

    let mut operands = small_case().upload_operands(&stream, Placement::default()).unwrap();
    let mut cache = StateCache::new(&stream, &small_case().cache_config().recurrence(Gdn)).unwrap();
    assert_invalid(
        operands.prefill(cache.layer_mut(0).unwrap()).unwrap().plan(&stream),
        "layer",
        "Mamba2's",
    );

    let (slots, a) =
        (vector(&stream, &[0]), Tensor::zeros(&stream, DType::F32, &[1, MODEL.heads]).unwrap());
    let [mut gdn, mut mamba2] = [Gdn, Mamba2].map(|rule| {
        StateCache::new(
            &stream,
            &case.cache_config(1).recurrence(rule).replay(ReplayConfig::new(2)),
        )
        .unwrap()
    });
    assert_invalid(
        Materialize::new(&mut gdn, a.view(), slots.view()).plan(&stream),
        "cache",
        "Gdn",
    );
    assert_invalid(Materialize::delta(&mut mamba2, slots.view()).plan(&stream), "cache", "Mamba2");

    let (cache, mut operands) =
        (StateCache::new(&stream, &case.cache_config(1)).unwrap(), case.upload(&stream).unwrap());
    let mut records =
        Records::new(&stream, &case.cache_config(1).recurrence(Kda), 1, 1, 2, DType::BF16).unwrap();
    assert_invalid(
        operands.verify(slots.view(), cache.layer(0).unwrap(), &mut records).unwrap().plan(&stream),
        "records",
        "Gdn",
    );
}
