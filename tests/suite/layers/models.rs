//! Whole checkpoints against `transformers`, and generation.

use ferromamba::checkpoint::{Checkpoint, LoadOptions};
use ferromamba::generate::{Engine, Limits, Model, Options, Totals, generate};
use ferromamba::harness::layers::random_model;
use ferromamba::harness::{HostTensor, case_file};
use ferromamba::mixer::{MixerConfig, Row};
use ferromamba::{DType, Stream};

use super::checkpoints;
use crate::support::stream;

#[track_caller]
fn assert_matches(family: &str, tensors: usize) {
    let errors =
        case_file::check(&stream(), &checkpoints().join(family).with_extension("safetensors"))
            .unwrap();
    assert!(
        errors.len() == tensors && errors.iter().all(|measured| measured.error > 0.0),
        "{errors:?}"
    );
}

#[test]
fn mamba2s_layers_and_logits_match_transformers_with_and_without_speculation() {
    assert_matches("mamba2", 6);
}

#[test]
fn so_do_those_of_a_folder_in_mamba_ssms_format() {
    assert_matches("mamba_ssm", 6);
}

#[test]
fn each_hybrid_familys_mixers_match_transformers() {
    ["nemotron_h", "granite", "bamba", "falcon_h1", "falcon_h1_normed", "zamba2"]
        .into_iter()
        .chain(super::delta::FAMILIES)
        .for_each(|family| assert_matches(family, 3));
}

fn run(
    stream: &Stream,
    model: &Model,
    prompts: &[Vec<u32>],
    options: Options,
) -> (Vec<Vec<u32>>, Totals) {
    let mut tokens = vec![Vec::new(); prompts.len()];
    let totals = generate(stream, model, prompts, options, |prompt, token| {
        tokens[prompt].push(token);
        Ok(())
    });
    (tokens, totals.unwrap())
}

/// Asserts that each generated token is the likeliest after those before it, near-ties aside.
#[track_caller]
fn assert_greedy(stream: &Stream, model: &Model, prompt: &[u32], generated: &[u32]) {
    let all = [prompt, &generated[..generated.len() - 1]].concat();
    let limits = Limits {
        requests: 1,
        step_tokens: all.len(),
        row_tokens: 1,
        outputs: generated.len(),
        state: DType::F32,
    };
    let mut engine = Engine::new(stream, model, limits).unwrap();
    let request = engine.batcher.admit(&[]).unwrap();
    let likeliest = engine.step(&[Row::new(request, &all)], &[generated.len()]).unwrap();
    let logits = HostTensor::download(stream, engine.logits()).unwrap();
    for (at, (&token, best)) in generated.iter().zip(likeliest).enumerate() {
        let [own, best] = [token, best].map(|id| logits.get(at * model.vocabulary() + id as usize));
        assert!(
            best - own <= 0.03 * best.abs(),
            "token {at} has the logit {own}, and the best is {best}"
        );
    }
}

#[test]
fn speculation_gives_the_tokens_of_plain_decoding() {
    let stream = stream();
    let model = Model::load(
        &stream,
        &Checkpoint::open(checkpoints().join("mamba2")).unwrap(),
        LoadOptions::default(),
        |_, _| (),
    )
    .unwrap();
    let options =
        Options { max_tokens: 12, drafts: 0, chunk: 64, state: DType::F32, end_tokens: &[] };
    // A prompt that has every pair of its last token with another, so that any first token drafts.
    let prompt: Vec<_> = (0..96).flat_map(|token| [token, 5]).collect();
    let (plain, _) = run(&stream, &model, std::slice::from_ref(&prompt), options);
    let (speculative, totals) =
        run(&stream, &model, std::slice::from_ref(&prompt), Options { drafts: 3, ..options });
    assert!(totals.drafted > totals.accepted, "{totals:?}");
    assert_greedy(&stream, &model, &prompt, &speculative[0]);
    assert_eq!(speculative, plain);
}

#[test]
fn a_batch_of_chunked_prompts_accepts_drafts_and_each_ends_on_its_own() {
    let stream = stream();
    // With so few tokens the text soon repeats itself.
    let model = random_model(&stream, &MixerConfig::new(16, [2, 4, 8], 1), [2, 3], false).unwrap();
    let prompts = [vec![0, 1, 2, 2, 1, 0, 1, 1, 2, 0, 0], vec![2], vec![1, 1, 0]];
    let options =
        Options { max_tokens: 24, drafts: 4, chunk: 5, state: DType::F32, end_tokens: &[] };
    let (tokens, totals) = run(&stream, &model, &prompts, options);
    assert!(
        totals.accepted > 0 && totals.accepted < totals.drafted && totals.prompt_tokens == 15,
        "{totals:?}"
    );
    for (prompt, generated) in prompts.iter().zip(&tokens) {
        assert_eq!(generated.len(), 24);
        assert_greedy(&stream, &model, prompt, generated);
    }

    let options = Options { end_tokens: &tokens[0][3..4], ..options };
    for (whole, ended) in tokens.iter().zip(run(&stream, &model, &prompts, options).0) {
        let end = whole
            .iter()
            .position(|token| options.end_tokens.contains(token))
            .map_or(24, |at| at + 1);
        assert_eq!(ended, whole[..end]);
    }
}
