//! Rewrites rustc's LLVM IR into the dialect that libNVVM takes.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use anyhow::{Result, ensure};
use ferromamba_kernels::entry::Entry;
use regex::{Captures, Match, Regex};

const DATA_LAYOUT: &str = "e-p:64:64:64-p6:32:32:32-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-\
    i128:128:128-f32:32:32-f64:64:64-f128:128:128-v16:16:16-v32:32:32-v64:64:64-v128:128:128-\
    n16:32:64-a:8:8";

/// How the mangled name of a closure starts.
const CLOSURE_PREFIX: &str = "@_RNC";

/// Metadata added here is numbered from this, far above rustc's own.
const FIRST_NODE: usize = 100_000_000;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// Makes the changes that every module needs.
pub fn adapt(ir: &str) -> String {
    let target = pattern(r#" ?"target-(cpu|features)"="[^"]*""#);
    // Function attributes follow the last parenthesis that comes before any attribute group.
    let definition = pattern(r"^(define .*\)(?: (?:local_)?unnamed_addr)?)( #\d+.*\{| ?!?.*\{)$");
    let volatile_asm = pattern(r"^(.* asm sideeffect .*\))((?: #\d+)?(?:, !.*)?)$");

    let mut adapted = String::with_capacity(ir.len());
    for line in ir.lines() {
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
    adapted + &format!("!nvvmir.version = !{{!{FIRST_NODE}}}\n!{FIRST_NODE} = !{{i32 2, i32 0}}\n")
}

/// Drops the functions that the given kernels cannot reach, which libNVVM would spend most of its
/// time on.
fn prune(ir: &str, entries: &[&Entry]) -> String {
    let (definition, symbol) =
        (pattern(r"(?ms)^define [^@\n]*(@[^(]+)\(.*?^\}$"), pattern(r#"@(?:"[^"]+"|[\w.$]+)"#));
    let bodies: HashMap<_, _> = (definition.find_iter(ir))
        .filter_map(|body| Some((symbol.find(body.as_str())?.as_str(), body)))
        .collect();
    let kernels: Vec<_> = entries.iter().map(|entry| format!("@{}", entry.name)).collect();
    // A global's value may name a function too.
    let globals = ir.lines().filter(|line| line.starts_with('@'));
    let (mut unread, mut reached): (Vec<_>, _) =
        (kernels.iter().map(String::as_str).chain(globals).collect(), HashSet::new());
    while let Some(text) = unread.pop() {
        let found = symbol.find_iter(text).filter_map(|name| bodies.get(name.as_str()));
        unread.extend(found.filter(|body| reached.insert(body.start())).map(Match::as_str));
    }

    let mut dropped: Vec<_> =
        bodies.values().filter(|body| !reached.contains(&body.start())).collect();
    dropped.sort_by_key(|body| body.start());
    let (mut pruned, mut done) = (String::new(), 0);
    for body in dropped {
        pruned.push_str(&ir[done..body.start()]);
        done = body.end();
    }
    pruned + &ir[done..]
}

/// Keeps only the given kernels, and gives each its launch bounds and its parameter as a grid
/// constant.
pub fn select(ir: &str, entries: &[&Entry]) -> Result<String> {
    let ir = &prune(ir, entries);
    let kernel = pattern(r"(?m)^define [^@\n]*ptx_kernel void @(\w+)\(ptr [^%\n]*(%\w+)\)");
    let mut found = 0;
    let mut selected = kernel
        .replace_all(ir, |captures: &Captures| {
            let (name, params) = (&captures[1], &captures[2]);
            let entry =
                entries.iter().find(|entry| entry.name == name).expect("the rest are pruned");
            found += 1;
            let (bytes, align) = (entry.params_bytes, entry.params_align);
            format!(
                "define ptx_kernel void @{name}(ptr byval([{bytes} x i8]) align {align} {params})"
            )
        })
        .into_owned();
    ensure!(found == entries.len(), "the IR has {found} of the module's {} kernels", entries.len());

    let first_parameter = FIRST_NODE + 1;
    writeln!(selected, "!{first_parameter} = !{{i32 1}}")?;
    let mut nodes = Vec::new();
    for (node, Entry { name, threads, resident_blocks, .. }) in (FIRST_NODE + 2..).zip(entries) {
        writeln!(
            selected,
            "!{node} = !{{ptr @{name}, !\"kernel\", i32 1, !\"maxntidx\", i32 {threads}, \
             !\"minctasm\", i32 {resident_blocks}, !\"grid_constant\", !{first_parameter}}}"
        )?;
        nodes.push(format!("!{node}"));
    }
    writeln!(selected, "!nvvm.annotations = !{{{}}}", nodes.join(", "))?;
    Ok(selected)
}
