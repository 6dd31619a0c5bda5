//! An `unsafe` block is short, and its comment names an obligation instead of passing it on.

use anyhow::{Result, ensure};
use syn::ExprUnsafe;
use syn::visit::{self, Visit};
use xshell::{Shell, cmd};

/// Room for one call with a long list of arguments.
const MAX_LINES: usize = 16;

pub fn check(sh: &Shell) -> Result<()> {
    let mut all = Vec::new();
    for file in
        cmd!(sh, "find host kernels-gpu python/src tests xtask -name *.rs").quiet().read()?.lines()
    {
        all.extend(
            problems(&sh.read_file(file)?)?.iter().map(|problem| format!("{file}:{problem}")),
        );
    }
    ensure!(all.is_empty(), "{}", all.join("\n"));
    Ok(())
}

fn problems(source: &str) -> Result<Vec<String>> {
    let is_vague =
        |line: &str| line.trim_start().starts_with("// SAFETY:") && line.contains("promise");
    let vague = (1..).zip(source.lines()).filter(|(_, line)| is_vague(line));
    let mut found =
        Problems(vague.map(|(line, _)| format!("{line}: say what was promised")).collect());
    found.visit_file(&syn::parse_file(source)?);
    Ok(found.0)
}

struct Problems(Vec<String>);

impl Visit<'_> for Problems {
    fn visit_expr_unsafe(&mut self, block: &ExprUnsafe) {
        let span = block.block.brace_token.span.join();
        if span.end().line - span.start().line >= MAX_LINES {
            self.0.push(format!(
                "{}: this `unsafe` block is over {MAX_LINES} lines",
                span.start().line
            ));
        }
        visit::visit_expr_unsafe(self, block);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_block_and_a_vague_comment_are_found() {
        let count = |comment: &str, lines: usize| {
            let source = format!(
                "fn f() {{\n// SAFETY: {comment}\nunsafe {{\n{}}}}}",
                "g();\n".repeat(lines)
            );
            super::problems(&source).unwrap().len()
        };
        assert_eq!(
            [count("in range", 14), count("in range", 15), count("a promise", 1)],
            [0, 1, 1]
        );
    }
}
