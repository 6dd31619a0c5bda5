//! Rewrites rustc's LLVM IR into the dialect that libNVVM takes.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use ferromamba_kernels::entry::Entry;
use ferromamba_kernels::isa::target::Target;
use regex::{Captures, Match, Regex};

const DATA_LAYOUT: &str = "e-p:64:64:64-p6:32:32:32-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-\
    i128:128:128-f32:32:32-f64:64:64-f128:128:128-v16:16:16-v32:32:32-v64:64:64-v128:128:128-\
    n16:32:64-a:8:8";

/// How the mangled name of a closure starts.
const CLOSURE_PREFIX: &str = "@_RNC";

/// What `isa::target` calls.
const TARGET_QUERY: &str = "@ferromamba_target";

/// A reference to an item, or else a string that may look like one.
static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"[@%]"[^"]*"|"[^"]*"|@[\w.$]+|[#!]\d+"#));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// Makes the changes that every kernel needs, and drops what says only where the source is.
pub fn adapt(ir: &str) -> String {
    let target = pattern(r#" ?"target-(cpu|features)"="[^"]*""#);
    // Function attributes follow the last parenthesis that comes before any attribute group.
    let definition = pattern(r"^(define .*\)(?: (?:local_)?unnamed_addr)?)( #\d+.*\{| ?!?.*\{)$");
    let volatile_asm = pattern(r"^(.* asm sideeffect .*\))((?: #\d+)?(?:, !.*)?)$");

    let location = pattern(r", !srcloc !\d+");
    let mut adapted = String::with_capacity(ir.len());
    for line in ir.lines().filter(|line| !line.trim_start().starts_with(';')) {
        let line = &*location.replace(line, "");
        let line = if line.starts_with("target datalayout") {
            format!("target datalayout = \"{DATA_LAYOUT}\"").into()
        } else if line.starts_with("attributes #") {
            target.replace_all(line, "")
        } else if line.starts_with("define ") && line.contains(CLOSURE_PREFIX) {
            // A closure left out of line would put what it captures in local memory.
            definition.replace(line, "$1 convergent alwaysinline$2")
        } else if line.starts_with("define ") {
            // Without `convergent`, a barrier may be copied into both sides of a branch.
            definition.replace(line, "$1 convergent$2")
        } else if line.contains(" asm sideeffect ") {
            volatile_asm.replace(line, "$1 convergent$2")
        } else {
            line.into()
        };
        adapted.push_str(&line);
        adapted.push('\n');
    }
    adapted
}

/// The crate's IR, by item: function, global, type, group of attributes or node of metadata.
pub struct Items<'a> {
    header: String,
    by_name: HashMap<&'a str, &'a str>,
}

impl<'a> Items<'a> {
    pub fn new(ir: &'a str) -> Self {
        let item = pattern(r"(?m)^define (?s:.*?)^\}$|^(?:declare |attributes |[@%]|!\d).*$");
        let named = |text: Match<'a>| {
            let mut names = REFERENCE.find_iter(text.as_str()).map(|name| name.as_str());
            let is_function = text.as_str().starts_with("de");
            Some((names.find(|name| !is_function || name.starts_with('@'))?, text.as_str()))
        };
        let header =
            ir.lines().filter(|line| line.starts_with("target ") || line.starts_with("module asm"));
        Self {
            header: header.flat_map(|line| [line, "\n"]).collect(),
            by_name: item.find_iter(ir).filter_map(named).collect(),
        }
    }

    /// One build of one kernel, with its launch bounds and its parameter as a grid constant.
    ///
    /// It has only what the kernel reaches, numbered in the order found. So the text changes only if
    /// the kernel may have.
    pub fn select(&self, entry: &Entry, target: Target) -> Result<String> {
        let Entry { name, threads, params_bytes, params_align, .. } = entry;
        let resident_blocks = if target == entry.targets[0] {
            entry.resident_blocks
        } else {
            entry.other_resident_blocks
        };
        let kernel = format!("@{name}");
        let source =
            self.by_name.get(kernel.as_str()).with_context(|| format!("the IR lacks {name}"))?;
        let source = pattern(r"^define [^@]*(@\w+)\(ptr [^%]*(%\w+)\)").replace(
            source,
            format!("define ptx_kernel void $1(ptr byval([{params_bytes} x i8]) align {params_align} $2)"),
        );
        let query = format!(
            "define internal i32 {TARGET_QUERY}() alwaysinline {{ ret i32 {} }}",
            target as u32
        );

        let (mut texts, mut numbers) = (vec![&*source], HashMap::from([(kernel.clone(), 0)]));
        let (mut selected, mut done) = (self.header.clone(), 0);
        while let Some(&text) = texts.get(done) {
            selected += &REFERENCE.replace_all(text, |found: &Captures| {
                let Some(&text) = self.by_name.get(&found[0]) else { return found[0].to_owned() };
                let number = *numbers.entry(found[0].to_owned()).or_insert_with(|| {
                    texts.push(if &found[0] == TARGET_QUERY { &query } else { text });
                    texts.len() - 1
                });
                match &found[0][..1] {
                    _ if number == 0 || text.starts_with("declare") => found[0].to_owned(),
                    sigil @ ("@" | "%") => format!("{sigil}item{number}"),
                    sigil => format!("{sigil}{number}"),
                }
            });
            selected.push('\n');
            done += 1;
        }
        let [version, first_parameter, bounds] = [0, 1, 2].map(|index| done + index);
        Ok(selected
            + &format!(
                "!nvvmir.version = !{{!{version}}}\n!{version} = !{{i32 2, i32 0}}\n\
                 !nvvm.annotations = !{{!{bounds}}}\n!{first_parameter} = !{{i32 1}}\n\
                 !{bounds} = !{{ptr {kernel}, !\"kernel\", i32 1, !\"maxntidx\", i32 {threads}, \
                 !\"minctasm\", i32 {resident_blocks}, !\"grid_constant\", !{first_parameter}}}\n"
            ))
    }
}

#[cfg(test)]
mod tests {
    use ferromamba_kernels::entry::COUNT;

    use super::*;

    #[test]
    fn a_kernels_text_follows_only_what_it_reaches() {
        let select = |helper: &str, value: u32, other: u32, target| {
            let ir = format!(
                "define void @other() {{\n ret i32 {other}\n}}\ndeclare i32 {TARGET_QUERY}()\n\
                 define ptx_kernel void @count(ptr %0) {{\n call @{helper}()\n}}\n\
                 define void @{helper}() {{\n call {TARGET_QUERY}()\n ret i32 {value}\n}}\n"
            );
            Items::new(&ir).select(&COUNT.entry, target).unwrap()
        };
        let first = select("helper", 1, 1, Target::Sm80);
        assert_eq!(first, select("renamed", 1, 2, Target::Sm80));
        assert_ne!(first, select("helper", 2, 1, Target::Sm80));
        assert_ne!(first, select("helper", 1, 1, Target::Sm90));
    }
}
