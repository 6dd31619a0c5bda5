//! Reads the sizes in a benchmark's name.

use anyhow::{Context, Result, ensure};
use fancy_regex::Regex;
use ferromamba::harness::ssd::Model;

/// The most elements in one of a benchmark's tensors, which the host must hold too.
const MOST_ELEMENTS: u128 = 1 << 32;

/// The numbers in `text`, which must be as `form` with one for each of its `{names}`.
pub fn sizes<const COUNT: usize>(text: &str, form: &str) -> Result<[usize; COUNT]> {
    let pattern = Regex::new(r"\{\w+\}")?.replace_all(form, "([1-9][0-9]{0,8})");
    let found = Regex::new(&format!("^{pattern}$"))?.captures(text)?;
    let found = found.with_context(|| format!("`{text}` must be {form}, with no size 0"))?;
    Ok(std::array::from_fn(|i| found[i + 1].parse().expect("it is a few digits")))
}

/// The parts of `text` between its slashes, of which `form` has as many.
pub fn parts<'a, const COUNT: usize>(text: &'a str, form: &str) -> Result<[&'a str; COUNT]> {
    let parts: Vec<_> = text.split('/').collect();
    parts.try_into().ok().with_context(|| format!("`{text}` must be {form}"))
}

/// Refuses a tensor of these extents if it is too large.
pub fn limit(extents: &[usize]) -> Result<()> {
    let elements = extents.iter().fold(1u128, |all, &extent| all.saturating_mul(extent as u128));
    ensure!(elements <= MOST_ELEMENTS, "a tensor of {extents:?} has over {MOST_ELEMENTS} elements");
    Ok(())
}

/// A layer's sizes, for a batch of `[rows, tokens in each]`.
pub fn model(text: &str, [rows, tokens]: [usize; 2]) -> Result<Model> {
    let [heads, headdim, dstate, groups] = sizes(text, "h{heads}p{headdim}n{dstate}g{groups}")?;
    ensure!(heads.is_multiple_of(groups), "{groups} groups do not divide {heads} heads");
    limit(&[rows, heads, headdim, dstate])?;
    limit(&[rows, tokens, heads * headdim + 2 * groups * dstate])?;
    Ok(Model::new(heads, headdim, dstate, groups))
}
