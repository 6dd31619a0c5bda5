//! No request touches another.

use std::time::Instant;

use ferromamba::cache::StateCache;
use ferromamba::harness::layers::{random_mixer, run_step};
use ferromamba::mixer::{Batcher, BatcherConfig, MixerConfig, Row};
use ferromamba::{DType, Error};

use super::stack::{HIDDEN, Stack, ids};
use crate::support::{assert_invalid, assert_linear};

#[test]
fn blocks_are_shared_only_within_a_salt_which_an_export_keeps() {
    let stack = Stack::small();
    let ([mut first, mut second], text) =
        ([(); 2].map(|()| stack.batcher(8, DType::F32)), ids(0..20));
    let request = first.admit_salted(&text, b"adapter 1").unwrap();
    stack.step(&mut first, &[(request, &text[..9], 0, 0)]);
    let file = first.cache().export(&stack.stream, &[request.slot()]).unwrap();
    let moved = second.import(&text[..9], &file).unwrap();
    stack.step(&mut second, &[(moved, &text[9..], 0, 0)]);
    for (batcher, cached) in [(&mut first, 8), (&mut second, 16)] {
        for (salt, expected) in [(&b""[..], 0), (b"adapter 2", 0), (b"adapter 1", cached)] {
            let request = batcher.admit_salted(&text, salt).unwrap();
            assert_eq!(batcher.tokens(request).unwrap().len(), expected);
        }
    }
}

#[test]
fn an_admitted_request_has_nothing_of_the_last() {
    let stack = Stack::small();
    let mut batcher = stack.batcher(1, DType::I8);
    let files = [(); 2].map(|()| {
        let request = batcher.admit(&[]).unwrap();
        let file = batcher.cache().export(&stack.stream, &[request.slot()]).unwrap();
        let row = (Row::new(request, &[1, 2, 3]), stack.embed(&[1, 2, 3]));
        for _ in 0..2 {
            run_step(&stack.stream, &stack.mixers, &mut batcher, std::slice::from_ref(&row), None)
                .unwrap();
            batcher.finish(&[0]).unwrap();
        }
        batcher.release(request).unwrap();
        file
    });
    assert!(files[0] == files[1]);
}

#[test]
fn a_file_comes_in_only_to_its_own_model_with_its_own_tokens() {
    let (stack, mut other) = (Stack::small(), Stack::small());
    other.mixers[1] = random_mixer(&other.stream, stack.mixers[1].config(), false, 7).unwrap();
    let mut from = stack.batcher(1, DType::F32);
    let request = from.admit(&[]).unwrap();
    stack.step(&mut from, &[(request, &[1, 2, 3], 0, 0)]);
    let file = from.cache().export(&stack.stream, &[request.slot()]).unwrap();
    let same = Stack::small();
    for (stack, tokens, expected) in [
        (&other, &[1, 2, 3][..], "its `model` must be"),
        (&same, &[1, 2], "has seen 3 tokens, not 2"),
        (&same, &[1, 2, 4], "has seen other tokens"),
    ] {
        let mut to = stack.batcher(1, DType::F32);
        let error = to.import(tokens, &file).unwrap_err();
        assert!(error.to_string().contains(expected) && to.cache().available() == 1, "{error}");
    }
    same.batcher(1, DType::F32).import(&[1, 2, 3], &file).unwrap();

    _ = from.begin(&[Row::new(request, &[4])], None).unwrap();
    assert!(matches!(
        from.cache().export(&stack.stream, &[request.slot()]),
        Err(Error::OutOfOrder { .. })
    ));
}

#[test]
fn a_prompt_that_was_partly_cached_cannot_be_given_whole() {
    let stack = Stack::small();
    for text in [ids(0..12), vec![1; 12]] {
        let mut batcher = stack.batcher(3, DType::F32);
        let first = batcher.admit(&text).unwrap();
        stack.step(&mut batcher, &[(first, &text, 0, 0)]);
        let second = batcher.admit(&text).unwrap();
        assert_invalid(
            batcher.begin(&[Row::new(second, &text)], None),
            "rows",
            "after the 8 tokens",
        );
        stack.step(&mut batcher, &[(second, &text[8..], 0, 0)]);
    }
}

#[test]
fn invariant_rows_keep_their_bits_whoever_has_the_spare_slots_and_whatever_is_cached() {
    let mut config = MixerConfig::new(HIDDEN, [2, 64, 64], 2);
    config.batch_invariant = true;
    let (stack, text) = (Stack::of(&config, false), ids(0..99));
    for block in [16, 48] {
        let outputs = |neighbours: usize, times: usize| {
            let cache = StateCache::new(&stack.stream, &config.cache_config(2, 4, 4)).unwrap();
            let limits = BatcherConfig::new(1, 99).block_size(block);
            let mut batcher = Batcher::new(&stack.stream, &stack.mixers, cache, limits).unwrap();
            (0..neighbours).for_each(|_| _ = batcher.admit(&[]).unwrap());
            let mut run = |_| {
                let request = batcher.admit(&text).unwrap();
                let rest = &text[batcher.tokens(request).unwrap().len()..];
                let row = (Row::new(request, rest), stack.embed(rest));
                let out =
                    run_step(&stack.stream, &stack.mixers, &mut batcher, &[row], None).unwrap();
                batcher.finish(&[0]).and_then(|()| batcher.release(request)).unwrap();
                out[0].clone()
            };
            (0..times).map(&mut run).collect::<Vec<_>>().remove(times - 1)
        };
        let alone = outputs(0, 1);
        assert_eq!(outputs(3, 1), alone);
        assert_eq!(outputs(0, 2), alone.rows(96..99));
    }
}

/// A batcher of the smallest mixer, whose steps are begun and given up.
fn bookkeeper(slots: usize, config: BatcherConfig) -> Batcher<'static> {
    let stack = Stack::of(&MixerConfig::new(1, [1, 1, 1], 1), false);
    let cache = StateCache::new(&stack.stream, &stack.mixers[0].config().cache_config(2, slots, 1));
    Batcher::new(&stack.stream, &stack.mixers, cache.unwrap(), config).unwrap()
}

#[test]
fn the_hosts_work_grows_with_the_tokens_and_the_rows() {
    assert_linear(131_072, |tokens| {
        let mut batcher = bookkeeper(tokens / 64 + 1, BatcherConfig::new(1, tokens).block_size(64));
        let (text, start) = (ids(0..tokens as u32), Instant::now());
        let request = batcher.admit(&text).unwrap();
        _ = batcher.begin(&[Row::new(request, &text)], None).unwrap();
        assert_eq!(batcher.cache().available(), 0);
        start.elapsed()
    });
    assert_linear(3000, |rows| {
        let mut batcher = bookkeeper(2 * rows, BatcherConfig::new(rows, 2 * rows).block_size(2));
        let text = ids(0..2 * rows as u32);
        let rows: Vec<_> =
            text.chunks(2).map(|own| Row::new(batcher.admit(own).unwrap(), own)).collect();
        let start = Instant::now();
        _ = batcher.begin(&rows, None).unwrap();
        batcher.abort().unwrap();
        rows.iter().for_each(|row| batcher.release(row.request).unwrap());
        start.elapsed()
    });
}
