//! Layers and caches that are made of the caller's memory.

use ferromamba::cache::{
    CacheConfig, Cursors, Gather, LayerMut, Part, ReplayConfig, Scatter, StateCache,
};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::mixer::{Core, DecodeRows};
use ferromamba::{DType, Device, Error, Stream, Tensor, Tier, View, ViewMut};

use super::pager::{Arrangement, Pager};
use super::rig::Rig;
use crate::support::{assert_close, assert_invalid, download, stream, vector};

#[test]
fn plain_slot_numbers_copy_reset_export_and_import_every_part() {
    for is_odd in [false, true] {
        let mut rig = Rig::new(Tier::Tuned);
        let (stream, text) = (rig.stream.clone(), rig.text(12, 0));
        let mut config =
            rig.mixer.config().cache_config(2, 6, 1).dtype(DType::I8).stochastic_rounding(1);
        config.null_slot = Some(0);
        let arrangement =
            Arrangement { has_header: true, is_conv_transposed: is_odd, is_unaligned: is_odd };
        let pager = Pager::new(&stream, config.clone(), arrangement, 0);
        let mut lent = StateCache::over_layers(vec![pager.layer(0), pager.layer(1)]).unwrap();
        let mut ours = StateCache::new(&stream, &config).unwrap();

        lent.reset(&stream, 2).unwrap();
        assert_eq!(lent.export(&stream, &[2]).unwrap(), ours.export(&stream, &[1]).unwrap());
        rig.launch(lent.layer_mut(1).unwrap(), None, &[(2, 8)], &text.projected.rows(0..8))
            .unwrap();
        let mut decode = |cache: &mut StateCache<'_>, slot, token: usize| {
            let (slots, tokens) = (vector(&stream, &[slot]), token..token + 1);
            let (layer, rows) = (cache.layer_mut(1).unwrap(), Some(DecodeRows::new(slots.view())));
            let out = rig.launch(layer, rows, &[], &text.projected.rows(tokens.clone())).unwrap();
            assert_close(&download(&stream, &out), &text.expected.rows(tokens), 0.5);
        };
        decode(&mut lent, 2, 8);
        lent.copy(&stream, 2, 4).unwrap();
        decode(&mut lent, 4, 9);
        ours.import(&stream, &[3], &lent.export(&stream, &[4]).unwrap()).unwrap();
        decode(&mut ours, 3, 10);
        lent.import(&stream, &[5], &ours.export(&stream, &[3]).unwrap()).unwrap();
        decode(&mut lent, 5, 11);
        pager.assert_only_wrote(&[2, 4, 5]);

        assert_invalid(lent.reset(&stream, 0), "slot", "not the null slot");
        assert_invalid(lent.copy(&stream, 1, 6), "slot", "below 6");
        assert!(matches!(lent.allocate(), Err(Error::Unsupported { .. })));
        lent.allocate_on(&stream).unwrap();
    }
}

fn without(
    parts: Vec<(Part, ViewMut<'_>)>,
    left_out: Part,
) -> impl Iterator<Item = (Part, ViewMut<'_>)> {
    parts.into_iter().filter(move |(part, _)| *part != left_out)
}

#[test]
fn parts_that_do_not_fit_their_config_are_refused() {
    let stream = stream();
    let config = CacheConfig::new(1, 3, [2, 4, 8]).dtype(DType::I8).replay(ReplayConfig::new(1));
    let pager = Pager::new(&stream, config.clone(), Arrangement::WITH_HEADER, 0);

    for part in [Part::Scales, Part::Header, Part::RingB] {
        assert_invalid(
            LayerMut::over(&config, 0, without(pager.parts(0), part)),
            "parts",
            &format!("have the {part:?}"),
        );
    }
    let twice = pager.parts(0).into_iter().chain(pager.parts(0));
    assert_invalid(LayerMut::over(&config, 0, twice), "parts", "each part once");
    assert_invalid(LayerMut::over(&config, 1, pager.parts(0)), "index", "1 layers");
    let mut wide = Tensor::zeros(&stream, DType::F32, &[3, 2, 5]).unwrap();
    for (columns, detail) in [(5, "[3, 2, 4]"), (4, "densely")] {
        let scales = (Part::Scales, wide.view_mut().narrow(2, 0..columns).unwrap());
        let parts = without(pager.parts(0), Part::Scales).chain([scales]);
        assert_invalid(LayerMut::over(&config, 0, parts), "parts", detail);
    }
    let table = vector(&stream, &[0; 3]);
    assert_invalid(pager.layer(0).cursors(table.view(), table.view()), "cursors", "shared");
    let shared = config.clone().replay(ReplayConfig::new(1).cursors(Cursors::Shared));
    assert_invalid(StateCache::new(&stream, &shared), "config", "`over_layers`");
}

#[test]
fn states_alone_cannot_be_lent_without_their_scales() {
    let stream = stream();
    let mut states = Tensor::zeros(&stream, DType::I8, &[3, 2, 4, 8]).unwrap();
    let config = CacheConfig::new(1, 3, [2, 4, 8]).dtype(DType::I8);
    assert_invalid(
        StateCache::over(&stream, &config, vec![states.view_mut()]),
        "dtype",
        "`over_layers`",
    );
}

#[test]
fn indices_may_be_i32_u32_or_i64() {
    let (stream, config) = (stream(), CacheConfig::new(1, 4, [1, 2, 4]));
    let states = Random::new(0).normal(DType::F32, &[2, 1, 2, 4], 0.0, 1.0);
    let tables = [
        HostTensor::vector(&[3i32, 1]),
        HostTensor::vector(&[3u32, 1]),
        HostTensor::vector(&[3i64, 1]),
    ];
    for (to, from) in tables.iter().zip(tables.iter().cycle().skip(1)) {
        let mut cache = StateCache::new(&stream, &config).unwrap();
        let [to, from, dense, mut out] =
            [to, from, &states, &HostTensor::poisoned(DType::F32, &states.shape)]
                .map(|all| all.upload(&stream).unwrap());
        Scatter::new(dense.view(), to.view(), cache.layer_mut(0).unwrap())
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        Gather::new(cache.layer(0).unwrap(), from.view(), out.view_mut())
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!(download(&stream, &out), states);
    }
}

#[test]
fn the_emulator_runs_on_the_hosts_own_memory() {
    let stream = Stream::new(&Device::emulator(0).unwrap()).unwrap();
    let config = CacheConfig::new(1, 2, [1, 1, 2]);
    let (mut pool, states, slots) = ([0f32; 4], [1f32, 2.0], [1i32]);
    // SAFETY: the arrays outlive the synchronisation.
    let (to, from, slots) = unsafe {
        (
            ViewMut::from_raw(pool.as_mut_ptr() as u64, DType::F32, &[2, 1, 1, 2], &[2, 2, 2, 1]),
            View::from_raw(states.as_ptr() as u64, DType::F32, &[1, 1, 1, 2], &[2, 2, 2, 1]),
            View::from_raw(slots.as_ptr() as u64, DType::I32, &[1], &[1]),
        )
    };
    let layer = LayerMut::over(&config, 0, [(Part::State, to.unwrap())]).unwrap();
    Scatter::new(from.unwrap(), slots.unwrap(), layer).plan(&stream).unwrap().launch().unwrap();
    stream.synchronize().unwrap();
    assert_eq!(pool, [0.0, 0.0, 1.0, 2.0]);
}

#[test]
fn a_scan_can_go_without_its_gate_but_a_norm_cannot() {
    let mut rig = Rig::new(Tier::Tuned);
    let (stream, [columns, inner]) = (&rig.stream.clone(), rig.widths());
    let projected = rig.text(1, 0).projected.upload(stream).unwrap();
    let (config, slots) = (rig.mixer.config(), vector(stream, &[1]));
    let run = |first: usize, is_normed: bool| -> ferromamba::Result<Vec<f32>> {
        let mut cache = StateCache::new(stream, &rig.cache_config())?;
        let mut workspace = Tensor::zeros(stream, DType::U8, &[config.workspace_bytes(1)])?;
        let mut out = Tensor::zeros(stream, DType::BF16, &[1, inner])?;
        let (weights, given) =
            (rig.mixer.weights().core(), projected.view().narrow(1, first..columns)?);
        let core = Core::new(config, weights, given, cache.layer_mut(0)?, workspace.view_mut())
            .decode(1, DecodeRows::new(slots.view()));
        let plan = if is_normed { Core::plan } else { Core::plan_scan };
        plan(core, out.view_mut(), stream)?.launch()?;
        Ok(download(stream, &out).to_f32())
    };
    let scanned = run(inner, false).unwrap();
    assert!(scanned.iter().any(|&value| value != 0.0));
    assert_eq!(scanned, run(0, false).unwrap());
    assert_invalid(run(inner, true), "projected", "start with z");
}
