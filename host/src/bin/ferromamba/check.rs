//! `ferromamba check`.

use std::path::PathBuf;
use std::process::ExitCode;

use ferromamba::Stream;
use ferromamba::harness::{accuracy, case_file};

pub fn run(stream: &Stream, files: &[PathBuf]) -> ExitCode {
    let mut failed = 0;
    for file in files {
        match case_file::check(stream, file) {
            Ok(errors) => println!("ok    {}: {}", file.display(), accuracy::summary(&errors)),
            Err(error) => {
                println!("FAIL  {}: {error:#}", file.display());
                failed += 1;
            }
        }
    }
    println!("{} passed, {failed} failed", files.len() - failed);
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
