//! The program's output and exit codes. The ops themselves are tested in the workspace's `tests/`.

use std::process::Command;

/// The exit code, stdout and stderr of a run on the emulator.
fn run(arguments: &[&str]) -> (i32, String, String) {
    let program = env!("CARGO_BIN_EXE_ferromamba");
    let output = Command::new(program).arg("--emulator").args(arguments).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

#[test]
fn with_no_command_it_checks_and_times_each_op() {
    let (code, stdout, stderr) = run(&[]);
    assert_eq!(code, 0, "{stderr}");
    assert!(stderr.contains("This is the emulator"), "{stderr}");
    for expected in ["ssd_hopper", "correct", "memory floor", "gemm_narrow", "gemm_wide"] {
        assert!(stdout.contains(expected), "{stdout}");
    }
}

#[test]
fn info_gives_each_kernel_or_why_not() {
    let (code, stdout, _) = run(&["info"]);
    assert_eq!(code, 0);
    assert!(
        stdout.contains("ssd_hopper") && stdout.contains("the tuned kernel declines"),
        "{stdout}"
    );
}

#[test]
fn check_fails_files_that_it_cannot_run() {
    let header = r#"{"__metadata__":{"op":"attention"}}"#;
    let unknown = format!("{}/unknown.safetensors", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&unknown, [&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();

    let (code, stdout, _) = run(&["check", &unknown, "Cargo.toml", "missing"]);
    assert_eq!(code, 1);
    let expected = [
        "unknown op `attention`",
        "not a whole safetensors file",
        "could not read",
        "0 passed, 3 failed",
    ];
    assert_eq!(stdout.lines().count(), expected.len());
    assert!(stdout.lines().zip(expected).all(|(line, text)| line.contains(text)), "{stdout}");
}

#[test]
fn bench_prints_records_and_refuses_a_filter_that_matches_nothing() {
    let (code, stdout, _) = run(&["bench", "ssd_prefill", "--json"]);
    assert_eq!(code, 0);
    let report: serde_json::Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        (&report["gpu"], &report["records"][0]["op"]),
        (&"emulator".into(), &"ssd_prefill".into())
    );
    assert!(report["records"][0]["us"].as_f64().unwrap() > 0.0);

    let (code, _, stderr) = run(&["bench", "attention"]);
    assert!(code == 1 && stderr.contains("no case's name contains `attention`"), "{stderr}");
}
