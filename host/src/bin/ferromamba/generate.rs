//! `ferromamba generate`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgGroup, Args, ValueEnum, value_parser};
use ferromamba::checkpoint::{Checkpoint, LoadOptions};
use ferromamba::generate::{Decoder, Model, Options, Settings, Totals, generate, load_tokenizer};
use ferromamba::{DType, Stream};
use indicatif::ProgressBar;
use tokenizers::Tokenizer;

use crate::output::{self, note, say};

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true))]
pub struct Arguments {
    /// A Hugging Face folder of a pure Mamba2 model.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Text to continue. Several run in one batch.
    #[arg(group = "input")]
    prompts: Vec<String>,
    /// A prompt as token ids, such as 5,80,7, instead of text. It can be given several times.
    #[arg(long, group = "input")]
    ids: Vec<String>,
    /// The most new tokens for each prompt [default: the model's max_new_tokens, or 64].
    #[arg(long)]
    max_tokens: Option<usize>,
    /// Quantise the mixers' projections to FP8.
    #[arg(long)]
    fp8: bool,
    /// How to store the recurrent state.
    #[arg(long, value_enum, default_value_t = State::F32)]
    state: State,
    /// Speculate with up to this many tokens a step, drafted from n-grams of the text so far.
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u32).range(0..16))]
    drafts: u32,
    /// The most prompt tokens in one step.
    #[arg(long, default_value_t = 8192, value_parser = value_parser!(u32).range(1..))]
    chunk: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum State {
    F32,
    Bf16,
    F16,
    Int8,
    Fp8,
}

impl Arguments {
    fn token_ids(&self, tokenizer: Option<&Tokenizer>) -> Result<Vec<Vec<u32>>> {
        if let Some(tokenizer) = tokenizer {
            let encode = |text: &String| {
                Ok(tokenizer
                    .encode(text.as_str(), true)
                    .map_err(|error| anyhow!(error))?
                    .get_ids()
                    .to_vec())
            };
            return self.prompts.iter().map(encode).collect();
        }
        let parse = |id: &str| {
            id.parse().with_context(|| format!("--ids holds `{id}`, which is no token id"))
        };
        self.ids
            .iter()
            .map(|ids| ids.split([',', ' ']).filter(|id| !id.is_empty()).map(parse).collect())
            .collect()
    }

    pub fn run(self, stream: &Stream) -> Result<()> {
        ensure!(self.model.is_dir(), "{} is not a folder", self.model.display());
        let checkpoint = Checkpoint::open(&self.model)?;
        let tokenizer =
            (!self.prompts.is_empty()).then(|| load_tokenizer(&self.model)).transpose()?;
        let settings = Settings::read(&self.model, tokenizer.as_ref())?;
        let prompts = self.token_ids(tokenizer.as_ref())?;
        let bar = ProgressBar::no_length();
        let model = Model::load(
            stream,
            &checkpoint,
            LoadOptions::default().fp8(self.fp8),
            |done, layers| {
                bar.set_length(layers as u64);
                bar.set_position(done as u64);
            },
        )?;
        bar.finish_and_clear();
        note!("Loaded {} layers in {:.1} s", model.mixers.len(), bar.elapsed().as_secs_f64());

        let state =
            [DType::F32, DType::BF16, DType::F16, DType::I8, DType::F8E4M3][self.state as usize];
        let options = Options {
            max_tokens: self.max_tokens.or(settings.max_tokens).unwrap_or(64),
            end_tokens: &settings.end_tokens,
            drafts: self.drafts as usize,
            chunk: self.chunk as usize,
            state,
        };
        let decoder = |prompt: &Vec<u32>| {
            tokenizer.as_ref().map(|own| Decoder::new(own, &settings, prompt)).transpose()
        };
        let mut decoders = prompts.iter().map(decoder).collect::<Result<Vec<_>>>()?;
        let mut printer = Printer { lines: vec![Line::default(); prompts.len()], current: 0 };
        let totals = generate(stream, &model, &prompts, options, |prompt, token| {
            let (line, is_end) = (&mut printer.lines[prompt], settings.end_tokens.contains(&token));
            line.text += &match &mut decoders[prompt] {
                Some(_) if is_end => String::new(),
                Some(decoder) => decoder.step(token)?,
                None => format!("{}{token}", if line.tokens > 0 { "," } else { "" }),
            };
            line.tokens += 1;
            line.has_ended = is_end || line.tokens == options.max_tokens;
            printer.flush()
        })?;
        printer.lines.iter_mut().for_each(|line| line.has_ended = true);
        printer.flush()?;
        report(&totals);
        Ok(())
    }
}

/// Streams the continuations one after another. Later ones wait for their turn.
struct Printer {
    lines: Vec<Line>,
    current: usize,
}

#[derive(Clone, Default)]
struct Line {
    /// What is not yet printed.
    text: String,
    tokens: usize,
    has_ended: bool,
}

impl Printer {
    fn flush(&mut self) -> Result<()> {
        while let Some(Line { text, has_ended, .. }) = self.lines.get_mut(self.current) {
            output::write(format_args!("{}", std::mem::take(text)))?;
            if !*has_ended {
                break;
            }
            say!("")?;
            self.current += 1;
        }
        Ok(())
    }
}

fn report(totals: &Totals) {
    for (phase, tokens, time) in [
        ("Prefill", totals.prompt_tokens, totals.prefill_time),
        ("Decode", totals.decoded_tokens, totals.decode_time),
    ] {
        if tokens > 0 {
            note!(
                "{phase}: {tokens} tokens, {:.0} tokens a second",
                tokens as f64 / time.as_secs_f64()
            );
        }
    }
    if totals.drafted > 0 {
        note!("Drafts: {} of {} accepted", totals.accepted, totals.drafted);
    }
}
