//! Greedy generation, behind `ferromamba generate`: the library's largest example.
//!
//! **This is not part of the API.** It changes without notice.

#![allow(missing_docs, reason = "not part of the API")]

mod model;
mod text;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use model::{Engine, Limits, Model};
pub use text::{Decoder, Settings, load_tokenizer};

use crate::mixer::{Request, Row};
use crate::{DType, Stream};

/// The longest and the shortest n-gram of latest tokens that a draft looks for.
const NGRAMS: [usize; 2] = [4, 2];

#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    /// The most new tokens for each prompt.
    pub max_tokens: usize,
    /// The most drafts in a row.
    pub drafts: usize,
    /// The most prompt tokens in a step.
    pub chunk: usize,
    pub state: DType,
    /// A continuation ends with any of these.
    pub end_tokens: &'a [u32],
}

/// What a run did. Steps that had any prompt tokens count as prefill.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub prompt_tokens: usize,
    pub prefill_time: Duration,
    pub decoded_tokens: usize,
    pub decode_time: Duration,
    pub drafted: usize,
    pub accepted: usize,
}

struct Running {
    prompt: usize,
    request: Request,
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
}

/// Continues every prompt, all in one batch. `emit` gets a prompt's index and its next token.
pub fn generate(
    stream: &Stream,
    model: &Model,
    prompts: &[Vec<u32>],
    options: Options<'_>,
    mut emit: impl FnMut(usize, u32) -> Result<()>,
) -> Result<Totals> {
    for (number, prompt) in (1..).zip(prompts) {
        ensure!(!prompt.is_empty(), "prompt {number} has no tokens");
        let (largest, vocabulary) =
            (prompt.iter().max().map_or(0, |&id| id as usize), model.vocabulary());
        ensure!(
            largest < vocabulary,
            "prompt {number} has the token {largest}, but the model has only {vocabulary}"
        );
    }
    let (row_tokens, mut totals) = (1 + options.drafts, Totals::default());
    let (outputs, chunk) =
        (prompts.len() * row_tokens, options.chunk.min(prompts.iter().map(Vec::len).sum()));
    let mut engine = Engine::new(
        stream,
        model,
        Limits {
            requests: prompts.len(),
            step_tokens: chunk + outputs,
            row_tokens,
            outputs,
            state: options.state,
        },
    )?;
    let mut running = Vec::new();
    for (prompt, tokens) in prompts.iter().enumerate().filter(|_| options.max_tokens > 0) {
        running.push(Running {
            prompt,
            request: engine.batcher.admit(tokens)?,
            tokens: tokens.clone(),
        });
    }

    while !running.is_empty() {
        let (start, mut room, mut parts) = (Instant::now(), chunk, Vec::new());
        for (index, Running { prompt, request, tokens }) in running.iter().enumerate() {
            let (done, prompt_len) =
                (engine.batcher.tokens(*request)?.len(), prompts[*prompt].len());
            if done >= prompt_len {
                let drafts = draft(
                    tokens,
                    options.drafts.min(options.max_tokens - (tokens.len() - prompt_len) - 1),
                );
                parts.push((
                    index,
                    [&tokens[done..], drafts].concat(),
                    drafts.len(),
                    1 + drafts.len(),
                ));
            } else if room > 0 {
                let end = prompt_len.min(done + room);
                room -= end - done;
                parts.push((index, tokens[done..end].to_vec(), 0, usize::from(end == prompt_len)));
            }
        }
        let rows: Vec<_> = parts
            .iter()
            .map(|(index, tokens, drafts, _)| {
                Row::new(running[*index].request, tokens).drafts(*drafts)
            })
            .collect();
        let likeliest = engine.step(&rows, &parts.iter().map(|part| part.3).collect::<Vec<_>>())?;

        let (mut unread, mut accepted, mut new) = (&likeliest[..], Vec::new(), Vec::new());
        for (index, tokens, drafts, outputs) in &parts {
            let (own, drafts) = (
                unread.split_off(..*outputs).unwrap_or_default(),
                &tokens[tokens.len() - drafts..],
            );
            let kept = drafts.iter().zip(own).take_while(|(draft, token)| draft == token).count();
            new.extend(own.iter().take(kept + 1).map(|&token| (*index, token)));
            (totals.drafted, totals.accepted) =
                (totals.drafted + drafts.len(), totals.accepted + kept);
            accepted.push(kept);
        }
        engine.batcher.finish(&accepted)?;
        if room < chunk {
            (totals.prompt_tokens, totals.prefill_time) =
                (totals.prompt_tokens + chunk - room, totals.prefill_time + start.elapsed());
        } else {
            (totals.decoded_tokens, totals.decode_time) =
                (totals.decoded_tokens + new.len(), totals.decode_time + start.elapsed());
        }

        let has_ended = |Running { prompt, tokens, .. }: &Running| {
            let generated = &tokens[prompts[*prompt].len()..];
            generated.len() == options.max_tokens
                || generated.last().is_some_and(|last| options.end_tokens.contains(last))
        };
        for (index, token) in new {
            if !has_ended(&running[index]) {
                running[index].tokens.push(token);
                emit(running[index].prompt, token)?;
            }
        }
        running
            .extract_if(.., |sequence| has_ended(sequence))
            .try_for_each(|ended| engine.batcher.release(ended.request))?;
    }
    Ok(totals)
}

/// What followed the latest tokens when they last came before.
fn draft(tokens: &[u32], most: usize) -> &[u32] {
    let after = |len: usize| {
        let (earlier, latest) =
            (&tokens[..tokens.len() - 1], &tokens[tokens.len().checked_sub(len)?..]);
        Some(&tokens[earlier.windows(len).rposition(|ngram| ngram == latest)? + len..])
    };
    let following =
        (NGRAMS[1]..=NGRAMS[0]).rev().filter(|_| most > 0).find_map(after).unwrap_or_default();
    &following[..following.len().min(most)]
}

#[cfg(test)]
mod tests {
    use super::draft;

    #[test]
    fn a_draft_follows_the_longest_and_then_the_latest_match() {
        assert_eq!(draft(&[1, 2, 3, 7, 2, 3, 8, 1, 2, 3], 2), [7, 2]);
        assert_eq!(draft(&[2, 3, 7, 2, 3, 8, 2, 3], 9), [8, 2, 3]);
        assert!(draft(&[1, 2, 3, 2], 3).is_empty() && draft(&[5], 3).is_empty());
    }
}
