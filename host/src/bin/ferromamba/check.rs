//! `ferromamba check`.

use std::path::PathBuf;
use std::process::ExitCode;

use ferromamba::Stream;
use ferromamba::harness::{accuracy, case_file};

use crate::output::say;

pub fn run(stream: &Stream, files: &[PathBuf]) -> anyhow::Result<ExitCode> {
    let mut failed = 0;
    for file in files {
        match case_file::check(stream, file) {
            Ok(errors) => say!("ok    {}: {}", file.display(), accuracy::summary(&errors))?,
            Err(error) => {
                say!("FAIL  {}: {error:#}", file.display())?;
                failed += 1;
            }
        }
    }
    say!("{} passed, {failed} failed", files.len() - failed)?;
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
