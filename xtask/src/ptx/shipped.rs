//! The files in `host/ptx`: one for each build of each kernel, as text that git can delta.
//!
//! A file's first line is a *stamp*, the hash of its PTX and of all that went into that. It is written
//! only when every check has passed, so a file whose stamp is right need not be built again.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferromamba_kernels::entry::Entry;
use ferromamba_kernels::isa::target::Target;
use xshell::Shell;

use crate::machine::root;
use crate::tools;

/// What turns IR into PTX, and checks it.
const RECIPE: [&str; 5] = [
    tools::LIBNVVM.folder,
    tools::PTXAS.folder,
    include_str!("mod.rs"),
    include_str!("nvvm.rs"),
    include_str!("ptxas.rs"),
];

/// One file, and the IR that it should be made from.
pub struct Shipped {
    path: PathBuf,
    pub ir: String,
}

fn path(entry: &Entry, target: Target) -> PathBuf {
    root().join(format!("host/ptx/{}/{}.ptx", target.name(), entry.name))
}

impl Shipped {
    pub fn new(entry: &Entry, target: Target, ir: String) -> Self {
        Self { path: path(entry, target), ir }
    }

    fn stamp(&self, body: &str) -> String {
        let mut hasher = blake3::Hasher::new();
        for part in RECIPE.into_iter().chain([&self.ir, body]) {
            hasher.update(blake3::hash(part.as_bytes()).as_bytes());
        }
        format!("// From cargo xtask build-ptx: {}", hasher.finalize())
    }

    fn read(&self) -> Option<(String, String)> {
        let text = std::fs::read_to_string(&self.path).ok()?;
        text.split_once('\n').map(|(stamp, body)| (stamp.into(), body.into()))
    }

    pub fn is_current(&self) -> bool {
        self.read().is_some_and(|(stamp, body)| stamp == self.stamp(&body))
    }

    pub fn compare(&self, ptx: &str) -> Result<()> {
        let is_same = self.read().is_some_and(|(_, body)| body == compact(ptx));
        ensure!(is_same, "it is stale: run cargo xtask build-ptx");
        Ok(())
    }

    pub fn replace(&self, sh: &Shell, ptx: &str) -> Result<()> {
        let body = compact(ptx);
        Ok(sh.write_file(&self.path, format!("{}\n{body}", self.stamp(&body)))?)
    }
}

/// Without comments, empty lines and padding, which are a quarter of it.
fn compact(ptx: &str) -> String {
    let lines = ptx.lines().map(|line| {
        let code = line.split("//").next().unwrap_or_default();
        code.split_whitespace().collect::<Vec<_>>().join(" ").replace(", ", ",")
    });
    lines.filter(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

/// Removes the files of builds that the table no longer has. With `check`, fails instead.
pub fn remove_all_but(sh: &Shell, builds: &[(&Entry, Target)], check: bool) -> Result<()> {
    for folder in sh.read_dir(sh.create_dir(root().join("host/ptx"))?)? {
        for file in sh.read_dir(folder)? {
            if !builds.iter().any(|&(entry, target)| path(entry, target) == file) {
                ensure!(!check, "{} is no kernel's: run cargo xtask build-ptx", file.display());
                sh.remove_path(file)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_input_or_an_edited_file_is_not_current() {
        let sh = Shell::new().unwrap();
        let folder = sh.create_temp_dir().unwrap();
        let of = |ir: &str| Shipped { path: folder.path().join("a.ptx"), ir: ir.into() };
        of("ir").replace(&sh, "\tadd  %r1, 1; // one\n\n").unwrap();
        assert!(of("ir").is_current() && !of("other").is_current());
        assert!(
            of("other").compare("add %r1, 1;").is_ok() && of("ir").compare("add %r1, 2;").is_err()
        );

        let edited = sh.read_file(of("ir").path).unwrap().replace("add", "sub");
        sh.write_file(of("ir").path, edited).unwrap();
        assert!(!of("ir").is_current());
    }
}
