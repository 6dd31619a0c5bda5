//! Mixed batches, chunks, speculation, prefix caching and graphs, against each request run alone.

use ferromamba::cache::StateCache;
use ferromamba::harness::HostTensor;
use ferromamba::mixer::{Batcher, BatcherConfig, MixerConfig, Row, StepShape};
use ferromamba::{DType, Error};

use super::stack::{HIDDEN, Part, Stack, ids};
use crate::support::{assert_close, assert_invalid};

#[test]
fn one_step_serves_prompts_chunks_decode_and_drafts_together() {
    for (stack, state) in
        [(Stack::small(), DType::F32), (Stack::new([2, 64, 64], false), DType::I8)]
    {
        let mut batcher = stack.batcher(3, state);
        let [a, b, c] = [(); 3].map(|()| batcher.admit(&[]).unwrap());
        stack.step(&mut batcher, &[(a, &ids(0..11), 0, 0), (b, &[50], 0, 0)]);
        stack.step(
            &mut batcher,
            &[(c, &ids(20..26), 0, 0), (a, &[7, 8, 9, 10], 3, 1), (b, &[51], 0, 0)],
        );
        stack
            .step(&mut batcher, &[(a, &[30], 0, 0), (c, &ids(26..33), 0, 0), (b, &[52, 53], 1, 0)]);
        stack.step(&mut batcher, &[(a, &[31], 0, 0), (c, &[33], 0, 0)]);
        // A longer row takes up its prefill again from a ring with live entries.
        stack.step(
            &mut batcher,
            &[(b, &[1, 2, 3], 2, 2), (a, &ids(40..49), 0, 0), (c, &[34, 35], 0, 0)],
        );
        stack.step(&mut batcher, &[(a, &[1], 0, 0), (b, &[1], 0, 0), (c, &[1], 0, 0)]);
        assert_eq!(batcher.tokens(b).unwrap(), [50, 51, 52, 1, 2, 3, 1]);
    }
}

#[test]
fn a_fork_goes_its_own_way_from_a_ring_with_live_entries() {
    let stack = Stack::small();
    let mut batcher = stack.batcher(3, DType::F32);
    let parent = batcher.admit(&[]).unwrap();
    stack.step(&mut batcher, &[(parent, &ids(0..9), 0, 0)]);
    stack.step(&mut batcher, &[(parent, &[9, 10, 11], 2, 1)]);
    let child = batcher.fork(parent).unwrap();
    stack.step(&mut batcher, &[(parent, &[20], 0, 0), (child, &[30, 31], 0, 0)]);
    batcher.release(parent).unwrap();
    stack.step(&mut batcher, &[(child, &ids(40..46), 0, 0)]);
    assert_eq!(batcher.tokens(child).unwrap(), [ids(0..11), ids(30..32), ids(40..46)].concat());

    let rows = [Row::new(child, &[1, 2]).drafts(1), Row::new(batcher.admit(&[]).unwrap(), &[3; 5])];
    let shape = batcher.shape(&rows).unwrap();
    assert_eq!(shape, StepShape::default().decode(1, 2).prefill(1, 5));
    assert_eq!(batcher.begin(&rows, None).unwrap().shape, shape);
    assert_invalid(batcher.fork(child), "request", "unfinished step");
}

#[test]
fn a_request_starts_from_blocks_that_prefill_and_decode_finished() {
    let stack = Stack::small();
    let (mut batcher, text) = (stack.batcher(8, DType::F32), ids(0..50));
    let first = batcher.admit(&text).unwrap();
    stack.step(&mut batcher, &[(first, &text[..21], 0, 0)]);
    // The third block ends at a draft that is rejected, and then inside a step.
    stack.step(&mut batcher, &[(first, &[21, 99, 99, 99], 3, 0)]);
    assert_eq!(batcher.block_table(first).unwrap().len(), 2);
    stack.step(&mut batcher, &[(first, &[22, 23, 24, 99], 3, 2)]);
    (25..32).for_each(|at| stack.step(&mut batcher, &[(first, &text[at..=at], 0, 0)]));
    assert_eq!(batcher.block_table(first).unwrap().iter().flatten().count(), 4);
    batcher.release(first).unwrap();

    for (shared, cached) in [(5, 0), (8, 8), (23, 16), (24, 24), (40, 32)] {
        let prompt = [&text[..shared], &[77]].concat();
        let request = batcher.admit(&prompt).unwrap();
        assert_eq!(batcher.tokens(request).unwrap(), &prompt[..cached]);
        stack.step(&mut batcher, &[(request, &prompt[cached..], 0, 0)]);
        batcher.release(request).unwrap();
    }
    // A prompt keeps a token to run, even if all of it is cached.
    let request = batcher.admit(&text[..16]).unwrap();
    assert_eq!(batcher.tokens(request).unwrap().len(), 8);
}

#[test]
fn blocks_give_way_to_requests_and_no_slot_is_lost() {
    let stack = Stack::small();
    let (mut batcher, text) = (stack.batcher(3, DType::F32), ids(0..40));
    let first = batcher.admit(&text).unwrap();
    stack.step(&mut batcher, &[(first, &text[..33], 0, 0)]);
    assert_eq!(
        batcher.block_table(first).unwrap().iter().map(Option::is_some).collect::<Vec<_>>(),
        [false, false, true, true]
    );

    // One takes the older block's slot, and the next that of the block which it starts from.
    let others = [(); 2].map(|()| batcher.admit(&text).unwrap());
    assert!(matches!(batcher.admit(&text), Err(Error::CacheFull { capacity: 3, .. })));
    stack.step(&mut batcher, &others.map(|request| (request, &text[32..], 0, 0)));
    [first, others[0], others[1]].into_iter().for_each(|request| batcher.release(request).unwrap());
    assert_eq!(batcher.cache().available(), 3);
}

#[test]
fn a_request_moves_to_another_batcher() {
    let stack = Stack::small();
    let [mut from, mut to] = [(); 2].map(|()| stack.batcher(1, DType::F32));
    let request = from.admit(&[]).unwrap();
    stack.step(&mut from, &[(request, &ids(0..6), 0, 0)]);
    stack.step(&mut from, &[(request, &[6, 7, 9], 2, 1)]);
    let file = from.cache().export(&stack.stream, &[request.slot()]).unwrap();
    assert!(matches!(to.import(&[], &file[1..]), Err(Error::Import { .. })));
    let moved = to.import(from.tokens(request).unwrap(), &file).unwrap();
    stack.step(&mut to, &[(moved, &[8], 0, 0)]);
}

#[test]
fn one_graph_serves_every_step_that_fits_its_shape() {
    let stack = Stack::small();
    let (Stack { stream, mixers, .. }, mut batcher) = (&stack, stack.batcher(6, DType::F32));
    let shape = StepShape::default().decode(2, 4).prefill(2, 24);
    let [mut x, mut middle, mut out] = [(); 3].map(|()| {
        HostTensor::poisoned(DType::BF16, &[shape.tokens(), HIDDEN]).upload(stream).unwrap()
    });
    let [a, b, c] = [(); 3].map(|()| batcher.admit(&[]).unwrap());
    let (mut graph, text) = (None, ids(0..20));
    let steps: [&[Part<'_>]; 4] = [
        &[(a, &text[..9], 0, 0)],
        &[(b, &text[3..], 0, 0), (a, &[4, 5, 6], 2, 1), (c, &[9], 0, 0)],
        &[(c, &[1], 0, 0), (b, &[2, 3, 4, 5], 3, 3)],
        &[(a, &text[..7], 0, 0), (b, &[1], 0, 0)],
    ];
    for parts in steps {
        let rows: Vec<_> = parts
            .iter()
            .map(|&(request, tokens, drafts, _)| Row::new(request, tokens).drafts(drafts))
            .collect();
        let step = batcher.begin(&rows, Some(shape)).unwrap();
        for (tokens, part) in step.rows.iter().zip(parts) {
            stack
                .embed(part.1)
                .write_to(stream, x.view_mut().narrow(0, tokens.clone()).unwrap())
                .unwrap();
        }
        let capture = || {
            mixers[0].plan(x.view(), middle.view_mut(), &mut batcher, 0, stream)?.launch()?;
            mixers[1].plan(middle.view(), out.view_mut(), &mut batcher, 1, stream)?.launch()
        };
        graph.get_or_insert_with(|| stream.capture(capture).unwrap()).replay().unwrap();
        let all = HostTensor::download(stream, out.view()).unwrap();
        for (tokens, &(request, new, ..)) in step.rows.into_iter().zip(parts) {
            assert_close(
                &all.rows(tokens),
                &stack.alone(batcher.tokens(request).unwrap(), new),
                1.0,
            );
        }
        batcher.finish(&parts.iter().map(|part| part.3).collect::<Vec<_>>()).unwrap();
    }
}

#[test]
fn fp8_projections_fuse_the_norm_and_stay_near_bf16() {
    let [dense, fp8] = [false, true].map(|fp8| Stack::new([8, 32, 64], fp8));
    let text = ids(0..20);
    // Eight roundings to e4m3, of 2.6% each, come to 7.5%.
    assert_close(&fp8.alone(&[], &text), &dense.alone(&[], &text), 7.5);

    let mut batcher = fp8.batcher(1, DType::F32);
    let request = batcher.admit(&[]).unwrap();
    _ = batcher.begin(&[Row::new(request, &text)], None).unwrap();
    let [x, mut out] = [(); 2].map(|()| fp8.embed(&text).upload(&fp8.stream).unwrap());
    let plan = fp8.mixers[0].plan(x.view(), out.view_mut(), &mut batcher, 0, &fp8.stream).unwrap();
    let last = Vec::from_iter(plan.kernels().skip(5));
    assert!(
        matches!(last[..], ["gated_norm", product] if product.starts_with("gemm_")),
        "{plan:?}"
    );
    assert!(plan.declined().is_none(), "{plan:?}");
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let stack = Stack::small();
    let (Stack { stream, mixers, .. }, mut batcher) = (&stack, stack.batcher(3, DType::F32));
    let [a, gone] = [(); 2].map(|()| batcher.admit(&[]).unwrap());
    batcher.release(gone).unwrap();
    let (row, long) = (Row::new(a, &[1, 2]), ids(0..65));
    let [x, mut out] = [(); 2].map(|()| stack.embed(&[1, 2, 3]).upload(stream).unwrap());

    assert!(matches!(batcher.begin(&[Row::new(gone, &[1])], None), Err(Error::StaleSlot { .. })));
    assert!(matches!(batcher.begin(&[row, row], None), Err(Error::DuplicateSlot { .. })));
    assert_invalid(batcher.begin(&[Row::new(a, &[])], None), "rows", "more tokens than drafts");
    assert_invalid(batcher.begin(&[row.drafts(1)], None), "rows", "only after a prompt");
    assert_invalid(batcher.begin(&[Row::new(a, &long)], None), "rows", "64 tokens");
    assert_invalid(
        batcher.begin(&[row], Some(StepShape::default().decode(1, 2))),
        "padded_to",
        "prefill_rows: 1",
    );
    assert_invalid(batcher.finish(&[]), "batcher", "begun");
    assert_invalid(
        mixers[0].plan(x.view(), out.view_mut(), &mut batcher, 0, stream),
        "batcher",
        "begun",
    );
    stack.step(&mut batcher, &[(a, &[1, 2], 0, 0)]);

    _ = batcher.begin(&[row.drafts(1)], None).unwrap();
    assert_invalid(batcher.begin(&[row], None), "rows", "finish");
    assert_invalid(batcher.release(a), "request", "unfinished");
    assert_invalid(batcher.finish(&[2]), "accepted_drafts", "[1]");
    assert_invalid(
        mixers[0].plan(x.view(), out.view_mut(), &mut batcher, 0, stream),
        "x",
        "[2, 32]",
    );

    let new = |config, limits| {
        Batcher::new(stream, mixers, StateCache::new(stream, &config).unwrap(), limits)
    };
    let (config, limits) = (mixers[0].config(), BatcherConfig::new(1, 1));
    assert_invalid(new(config.cache_config(1, 1, 1), limits.clone()), "mixers", "1 layers");
    assert_invalid(
        new(MixerConfig::new(HIDDEN, [4, 6, 10], 1).cache_config(2, 1, 1), limits.clone()),
        "cache",
        "cache_config",
    );
    assert_invalid(
        new(config.cache_config(2, 1, 4), limits.block_size(3)),
        "block_size",
        "4 tokens",
    );
}
