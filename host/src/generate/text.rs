//! When a continuation ends, and what its text is, both as in vLLM.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tokenizers::{DecodeStreamError, Tokenizer, step_decode_stream};

use crate::checkpoint::Json;

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Several(Vec<u32>),
}

/// What vLLM reads of `generation_config.json`, but for what only sampling uses.
#[derive(Default, Deserialize)]
struct Generation {
    eos_token_id: Option<TokenIds>,
    max_new_tokens: Option<usize>,
    skip_special_tokens: Option<bool>,
    repetition_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Token {
    Text(String),
    Added { content: String },
}

#[derive(Default, Deserialize)]
struct SpecialTokens {
    eos_token: Option<Token>,
    added_tokens_decoder: Option<HashMap<u32, Token>>,
}

impl Token {
    fn text(&self) -> &str {
        let (Self::Text(text) | Self::Added { content: text }) = self;
        text
    }
}

/// What a model's folder says of generating.
pub struct Settings {
    pub end_tokens: Vec<u32>,
    pub max_tokens: Option<usize>,
    pub skips_special_tokens: bool,
}

fn read<T: serde::de::DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    Ok(Json::read(&folder.join(name))?.map(|json| json.keys()).transpose()?)
}

impl Settings {
    pub fn read(folder: &Path, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let of_model: Generation = read(folder, "config.json")?.unwrap_or_default();
        let own: Option<Generation> = read(folder, "generation_config.json")?;
        let of_tokenizer = tokenizers_end(folder, tokenizer)?;
        let (config, fallback) = match own {
            Some(own) => (own, of_model.eos_token_id.filter(|_| of_tokenizer.is_none())),
            None => (of_model, None),
        };
        for (key, value, neutral) in [
            ("repetition_penalty", config.repetition_penalty, 1.0),
            ("presence_penalty", config.presence_penalty, 0.0),
            ("frequency_penalty", config.frequency_penalty, 0.0),
        ] {
            let value = value.unwrap_or(neutral);
            ensure!(
                value == neutral,
                "the model's `{key}` of {value} is not supported: remove it to generate without"
            );
        }
        let listed = match config.eos_token_id.or(fallback) {
            Some(TokenIds::One(id)) => vec![id],
            Some(TokenIds::Several(ids)) => ids,
            None => Vec::new(),
        };
        Ok(Self {
            end_tokens: listed.into_iter().chain(of_tokenizer).collect(),
            max_tokens: config.max_new_tokens,
            skips_special_tokens: config.skip_special_tokens.unwrap_or(true),
        })
    }
}

/// The tokenizer's own end token, if the folder says which that is.
fn tokenizers_end(folder: &Path, tokenizer: Option<&Tokenizer>) -> Result<Option<u32>> {
    let config: SpecialTokens = read(folder, "tokenizer_config.json")?.unwrap_or_default();
    let older: SpecialTokens = read(folder, "special_tokens_map.json")?.unwrap_or_default();
    let Some(end) = config.eos_token.or(older.eos_token) else { return Ok(None) };
    let mut added = config.added_tokens_decoder.iter().flatten();
    Ok(match (added.find(|(_, token)| token.text() == end.text()), tokenizer) {
        (_, Some(tokenizer)) => tokenizer.token_to_id(end.text()),
        (Some((&id, _)), None) => Some(id),
        _ if folder.join("tokenizer.json").exists() => {
            load_tokenizer(folder)?.token_to_id(end.text())
        }
        _ => None,
    })
}

pub fn load_tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let context = || format!("{}: text needs this tokenizer (--ids needs none)", path.display());
    let mut tokenizer =
        Tokenizer::from_file(&path).map_err(|error| anyhow!(error)).with_context(context)?;
    // Settings left over from training would cut or pad a prompt.
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    Ok(tokenizer)
}

/// Turns one continuation's tokens into text. A token's text can depend on those before it.
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    skips_special_tokens: bool,
    /// The latest tokens, the text of those that have been given out, and how many that is.
    context: (Vec<u32>, String, usize),
}

impl<'a> Decoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, settings: &Settings, prompt: &[u32]) -> Result<Self> {
        let skips_special_tokens = settings.skips_special_tokens;
        let text =
            tokenizer.decode(prompt, skips_special_tokens).map_err(|error| anyhow!(error))?;
        Ok(Self { tokenizer, skips_special_tokens, context: (prompt.into(), text, prompt.len()) })
    }

    /// The text that a token completes.
    pub fn step(&mut self, token: u32) -> Result<String> {
        let (ids, text, len) = &mut self.context;
        match step_decode_stream(
            self.tokenizer,
            vec![token],
            self.skips_special_tokens,
            ids,
            text,
            len,
        ) {
            // Bytes that are no UTF-8 can spoil the text before them, so this starts afresh.
            Err(error) if error.is::<DecodeStreamError>() => {
                self.context = Default::default();
                self.step(token)
            }
            text => Ok(text.map_err(|error| anyhow!(error))?.unwrap_or_default()),
        }
    }
}
