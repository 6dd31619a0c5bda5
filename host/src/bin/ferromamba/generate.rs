//! `ferromamba generate`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgGroup, Args, ValueEnum, value_parser};
use ferromamba::checkpoint::{Checkpoint, LoadOptions};
use ferromamba::generate::{Model, Options, Totals, generate};
use ferromamba::{DType, Stream};
use indicatif::ProgressBar;
use tokenizers::Tokenizer;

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
    /// The most new tokens for each prompt.
    #[arg(long, default_value_t = 64)]
    max_tokens: u32,
    /// Quantise the mixers' projections to FP8.
    #[arg(long)]
    fp8: bool,
    /// How to store the recurrent state.
    #[arg(long, value_enum, default_value_t = State::F32)]
    state: State,
    /// Speculate with up to this many tokens a step, drafted from n-grams of the text so far.
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u32).range(0..8))]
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
    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        if self.prompts.is_empty() {
            return Ok(None);
        }
        let path = self.model.join("tokenizer.json");
        let context =
            || format!("{}: text needs this tokenizer (--ids needs none)", path.display());
        let text = std::fs::read_to_string(&path).with_context(context)?;
        let mut tokenizer = Tokenizer::from_bytes(text.trim_start_matches('\u{feff}'))
            .map_err(|error| anyhow!(error))
            .with_context(context)?;
        // Settings left over from training would cut or pad a prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(Some(tokenizer))
    }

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
        let (checkpoint, tokenizer) = (Checkpoint::open(&self.model)?, self.tokenizer()?);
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
        eprintln!("Loaded {} layers in {:.1} s", model.mixers.len(), bar.elapsed().as_secs_f64());

        let state =
            [DType::F32, DType::BF16, DType::F16, DType::I8, DType::F8E4M3][self.state as usize];
        let options = Options {
            max_tokens: self.max_tokens as usize,
            drafts: self.drafts as usize,
            chunk: self.chunk as usize,
            state,
        };
        let mut decoders: Vec<_> = prompts
            .iter()
            .map(|prompt| {
                tokenizer.as_ref().map(|tokenizer| (tokenizer.decode_stream(true), prompt))
            })
            .collect();
        // A token's text can depend on those before it, so each decoder first hears its prompt's end.
        for (decoder, prompt) in decoders.iter_mut().flatten() {
            for &token in &prompt[prompt.len().saturating_sub(8)..] {
                decoder.step(token).map_err(|error| anyhow!(error))?;
            }
        }
        let mut printer = Printer { lines: vec![(String::new(), 0); prompts.len()], current: 0 };
        let totals = generate(stream, &model, &prompts, options, |prompt, token| {
            let text = match &mut decoders[prompt] {
                Some((decoder, _)) => {
                    decoder.step(token).map_err(|error| anyhow!(error))?.unwrap_or_default()
                }
                None => format!("{}{token}", if printer.lines[prompt].1 > 0 { "," } else { "" }),
            };
            printer.lines[prompt].1 += 1;
            printer.lines[prompt].0 += &text;
            let has_ended = model.end_tokens.contains(&token);
            printer.lines[prompt].1 =
                if has_ended { options.max_tokens } else { printer.lines[prompt].1 };
            printer.flush(options.max_tokens)
        })?;
        printer.flush(0)?;
        report(&totals);
        Ok(())
    }
}

/// Streams the continuations one after another. Later ones wait for their turn.
struct Printer {
    /// Each prompt's text that is not yet printed, and how many tokens it has had.
    lines: Vec<(String, usize)>,
    current: usize,
}

impl Printer {
    fn flush(&mut self, tokens_in_a_line: usize) -> Result<()> {
        let mut stdout = std::io::stdout().lock();
        while let Some((text, tokens)) = self.lines.get_mut(self.current) {
            stdout.write_all(std::mem::take(text).as_bytes())?;
            if *tokens < tokens_in_a_line {
                break;
            }
            writeln!(stdout)?;
            self.current += 1;
        }
        Ok(stdout.flush()?)
    }
}

fn report(totals: &Totals) {
    for (phase, tokens, time) in [
        ("Prefill", totals.prompt_tokens, totals.prefill_time),
        ("Decode", totals.decoded_tokens, totals.decode_time),
    ] {
        if tokens > 0 {
            eprintln!(
                "{phase}: {tokens} tokens, {:.0} tokens a second",
                tokens as f64 / time.as_secs_f64()
            );
        }
    }
    if totals.drafted > 0 {
        eprintln!("Drafts: {} of {} accepted", totals.accepted, totals.drafted);
    }
}
