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

/// A copy of the suite's tiny model, with a tokenizer whose words are `w0` to `w95`.
fn tiny_model(name: &str) -> String {
    let folder = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&folder).unwrap();
    for file in std::fs::read_dir("../tests/suite/layers/checkpoints/mamba2").unwrap() {
        let file = file.unwrap();
        std::fs::copy(file.path(), std::path::Path::new(&folder).join(file.file_name())).unwrap();
    }
    let vocab: serde_json::Map<_, _> = (0..96).map(|id| (format!("w{id}"), id.into())).collect();
    let tokenizer = serde_json::json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
    });
    std::fs::write(format!("{folder}/tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

#[test]
fn generate_continues_text_as_it_does_ids_with_or_without_drafts() {
    let model = tiny_model("continues");
    let generate = |arguments: &[&str]| {
        let (code, stdout, stderr) =
            run(&[&["generate", "--model", &model, "--max-tokens", "4"], arguments].concat());
        assert!(code == 0 && stderr.contains("tokens a second"), "{stderr}");
        stdout
    };
    let ids = generate(&["--ids", "5,80,5,80", "--ids", "9"]);
    assert_eq!(ids.lines().map(|line| line.split(',').count()).collect::<Vec<_>>(), [4, 4]);
    let text = generate(&["--drafts", "2", "w5 w80 w5 w80", "w9"]);
    let words: String =
        ids.lines().map(|line| format!(" w{}\n", line.replace(',', " w"))).collect();
    assert_eq!(text, words);
    assert_eq!(generate(&["--fp8", "--state", "int8", "--ids", "9"]).lines().count(), 1);
}

#[test]
fn generate_names_what_is_wrong_with_its_input() {
    let model = tiny_model("refuses");
    std::fs::remove_file(format!("{model}/tokenizer.json")).unwrap();
    for (arguments, expected) in [
        (&["--model", &model, "text"][..], "text needs this tokenizer"),
        (&["--model", &model, "--ids", "1,x"], "`x`, which is no token id"),
        (&["--model", &model, "--ids", "96"], "96"),
        (&["--model", "missing", "--ids", "1"], "missing is not a folder"),
    ] {
        let (code, stdout, stderr) = run(&[&["generate"], arguments].concat());
        assert!(code == 1 && stdout.is_empty() && stderr.contains(expected), "{stderr}");
    }
}

#[test]
fn drift_and_profile_print_what_the_docs_are_made_from() {
    let printed = |command| serde_json::from_str::<serde_json::Value>(&run(&[command]).1).unwrap();
    let first = &printed("drift")["runs"][0];
    assert!(first["state"] == "f32" && first["errors"][0][1].as_f64().unwrap() < 3e-3, "{first}");
    let profile = printed("profile");
    assert_eq!(profile["layers"][0]["kernels"][3][0], "ssd_hopper_64");
    assert!(profile["models"][0]["decode_tokens_per_s"].is_number());
}
