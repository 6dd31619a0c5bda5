//! Assembles PTX, and reads what the assembler says about each kernel.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ferromamba_kernels::entry::Entry;
use regex::Regex;
use xshell::{Shell, cmd};

/// The heading of what [`check`] prints.
pub const HEADING: &str =
    "kernel                         for     registers  spill bytes  local bytes  shared bytes";

/// Writes a cubin for `arch` beside the PTX, prints its report, and fails if that has a problem.
pub fn check(sh: &Shell, ptxas: &Path, ptx: &Path, entry: &Entry, arch: &str) -> Result<()> {
    let name = entry.name;
    let cubin = ptx.with_extension(format!("{arch}.cubin"));
    let output = cmd!(sh, "{ptxas} -v -arch={arch} {ptx} -o {cubin}").ignore_status().output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "it is not valid for {arch}:\n{log}");
    let report = Report::parse(&log, entry)?;
    println!("{name:<30} {arch:<7} {report}");
    ensure!(report.problems().is_empty(), "on {arch}, {}", report.problems().join("; "));
    Ok(())
}

/// One kernel's resources.
struct Report<'a> {
    entry: &'a Entry,
    registers: u32,
    spill_bytes: u32,
    local_bytes: u32,
    /// Notes of lost speed, such as serialised `wgmma` or an ignored `setmaxnreg`.
    notes: Vec<&'a str>,
}

impl<'a> Report<'a> {
    fn parse(log: &'a str, entry: &'a Entry) -> Result<Self> {
        let name = entry.name;
        let figures = Regex::new(&format!(
            r"properties for {name}\n\s*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) reg"
        ))?;
        let figures =
            figures.captures(log).with_context(|| format!("no report on {name}:\n{log}"))?;
        Ok(Self {
            entry,
            local_bytes: figures[1].parse()?,
            spill_bytes: figures[2].parse()?,
            registers: figures[3].parse()?,
            notes: log.lines().filter(|line| line.contains("Performance Loss")).collect(),
        })
    }

    /// What fails the build.
    fn problems(&self) -> Vec<String> {
        let mut problems: Vec<_> = self.notes.iter().map(|note| note.to_string()).collect();
        if self.spill_bytes + self.local_bytes > 0 {
            problems.push("it uses local memory".into());
        }
        problems
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { entry, registers, spill_bytes, local_bytes, .. } = self;
        let shared_bytes = entry.shared_bytes;
        write!(f, "{registers:>9} {spill_bytes:>12} {local_bytes:>12} {shared_bytes:>13}")
    }
}

#[cfg(test)]
mod tests {
    use ferromamba_kernels::entry::SSD_HOPPER;

    use super::*;

    fn problems(note: &str, local: u32, spill: u32) -> usize {
        let log = format!(
            "{note}\nptxas info    : Function properties for ssd_hopper_128\n    {local} bytes stack \
             frame, {spill} bytes spill stores, 0 bytes spill loads\nptxas info    : Used 168 registers"
        );
        let report = Report::parse(&log, &SSD_HOPPER[1].1.entry).unwrap();
        assert_eq!(report.registers, 168);
        report.problems().len()
    }

    #[test]
    fn spills_local_memory_and_serialised_products_are_problems() {
        let serialised = "Potential Performance Loss: wgmma instructions are serialized";
        assert_eq!(problems("", 0, 0), 0);
        assert_eq!(problems("", 16, 0), 1);
        assert_eq!(problems("", 0, 8), 1);
        assert_eq!(problems(serialised, 0, 0), 1);
    }
}
