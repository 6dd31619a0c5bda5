//! Printing that does not panic on a closed pipe or a full disk, as `println!` does.

use std::fmt::Arguments;
use std::io::Write;

use anyhow::{Context, Result};

pub fn write(text: Arguments<'_>) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    stdout.write_fmt(text).and_then(|()| stdout.flush()).context("could not write the output")
}

/// Prints a line of the output.
macro_rules! say {
    ($($line:tt)+) => {
        $crate::output::write(format_args!("{}\n", format_args!($($line)+)))
    };
}

/// Prints a line to stderr. If that fails, there is nowhere to say so.
macro_rules! note {
    ($($line:tt)+) => {{
        _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($line)+)));
    }};
}

pub(crate) use {note, say};
