//! The program's output and exit codes. The ops themselves are tested in the workspace's `tests/`.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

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
    assert!(
        stderr.contains("This is the emulator") && !stdout.contains("floor"),
        "{stdout}{stderr}"
    );
    for expected in ["ssd_hopper", "correct", "gemm_narrow", "gemm_wide"] {
        assert!(stdout.contains(expected), "{stdout}");
    }
}

#[test]
fn every_other_card_runs_the_demonstration_and_every_benchmark() {
    for sm in ["80", "86", "89", "100", "120"] {
        let (code, stdout, stderr) = run(&["--sm", sm]);
        assert_eq!(code, 0, "{stderr}");
        for expected in ["ssd_mma_128", "replay_128_i8", "quantize + gemm_streaming"] {
            assert!(stdout.contains(expected), "{stdout}");
        }
        let (code, stdout, stderr) = run(&["--sm", sm, "bench"]);
        assert!(
            code == 0 && stdout.contains(&format!("gemm@sm{sm}/")) && !stdout.contains("floor"),
            "{stdout}{stderr}"
        );
    }
    let (code, _, stderr) = run(&["--sm", "75"]);
    assert!(code == 1 && stderr.contains("`sm` must be 80, 86"), "{stderr}");
}

#[test]
fn with_no_driver_it_starts_and_says_so() {
    // An empty file comes first on the search path, and hides any real driver.
    let folder = format!("{}/no-driver", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(format!("{folder}/libcuda.so.1"), "").unwrap();
    let mut program = Command::new(env!("CARGO_BIN_EXE_ferromamba"));
    let output = program.arg("info").env("LD_LIBRARY_PATH", folder).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && stderr.contains("no NVIDIA driver"), "{stderr}");
}

#[test]
fn info_gives_every_card_a_tuned_kernel_for_each_real_shape() {
    for (sm, own) in [
        ("90", ["ssd_hopper", "gdn_prefill_hopper", "gemm_wide"]),
        ("86", ["ssd_mma", "gdn_prefill\n", "gemm_tiled"]),
    ] {
        let (code, stdout, _) = run(&["--sm", sm, "info"]);
        assert!(code == 0 && own.iter().all(|kernel| stdout.contains(kernel)), "{stdout}");
        assert!(
            !["general", "declines", "none"].iter().any(|word| stdout.contains(word)),
            "{stdout}"
        );
    }
}

#[test]
fn a_forced_benchmark_says_so_in_its_ops_name() {
    let (code, stdout, stderr) =
        run(&["--sm", "80", "bench", "--f16", "--json", "prefill,gemm_bf16,layer/"]);
    assert_eq!(code, 0, "{stderr}");
    assert!(
        stdout.contains("ssd_prefill@sm80@f16") && stdout.contains("layer@sm80@f16"),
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
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        (&report["gpu"], &report["records"][0]["op"]),
        (&"emulator".into(), &"ssd_prefill".into())
    );
    assert!(report["records"][0]["us"].as_f64().unwrap() > 0.0);

    let (code, _, stderr) = run(&["bench", "attention"]);
    assert!(code == 1 && stderr.contains("no case's name contains `attention`"), "{stderr}");
}

#[test]
fn bench_takes_any_shape_of_any_op() {
    let names = [
        "ssd_prefill/h4p32n64g2/ragged2+1x5",
        "decode/h3p16n64g1/b3/fp16",
        "replay_verify/h2p64n64g2/b1/int8",
        "gdn_prefill/k2v4/2x3",
        "gdn_replay_verify/k1v1/b2/int8",
        "kda_recover/h2/b2/bf16",
        "conv_update/c48/b5",
        "gated_norm/c96g3/t2",
        // It is also part of the usual case's name.
        "gemm/16x128x25",
        "gemm_bf16/3x40x72",
        "quant_token/2x24",
        "layer/d48/h4p64n64g2/fp8/3x2",
    ];
    let (code, stdout, stderr) = run(&["bench", &names.join(","), "--json"]);
    assert_eq!(code, 0, "{stderr}");
    let report: Value = serde_json::from_str(&stdout).unwrap();
    let name = |record: &Value| ["op", "shape"].map(|key| record[key].as_str().unwrap()).join("/");
    assert!(report["records"].as_array().unwrap().iter().map(name).eq(names));

    for (name, reason) in [
        ("gemm/4x0x8", "must be {m}x{n}x{k}, with no size 0"),
        ("gemm/1x99999999x99999999", "has over 4294967296 elements"),
        ("decode/h3p16n64g2/b3/fp16", "2 groups do not divide 3 heads"),
        ("decode/h3p16n64g1/b3/int4", "the state must be one of"),
        ("decode/h3p16n64g1/b3/int8", "hold floats"),
        ("state_quantize/h3p16n64g1/b3/fp32", "int8 or fp8"),
        ("gdn_decode/k2v3/b1/fp32", "2 key heads do not divide 3 heads"),
        ("layer/fp4/1x1", "must be bf16 or fp8"),
    ] {
        let (code, _, stderr) = run(&["bench", name]);
        assert!(code == 1 && stderr.contains(reason), "{stderr}");
    }
}

#[test]
fn bench_lists_its_cases_and_tries_a_products_choices() {
    assert_eq!(run(&["bench", "gemm_bf16,bf16/16", "--list"]).1, "gemm_bf16/16x128x256\n");
    let (code, stdout, _) = run(&["bench", "gemm/70x128x512", "--each"]);
    assert!(code == 0 && stdout.contains("split 2") && stdout.contains("gemm_wide"), "{stdout}");
}

/// A copy of the suite's tiny model, with a tokenizer whose words are `w0` to `w95`.
fn tiny_model(name: &str) -> String {
    let folder = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    for file in std::fs::read_dir("../tests/suite/layers/checkpoints/mamba2").unwrap() {
        let file = file.unwrap();
        std::fs::copy(file.path(), std::path::Path::new(&folder).join(file.file_name())).unwrap();
    }
    let vocab: serde_json::Map<_, _> = (0..96).map(|id| (format!("w{id}"), id.into())).collect();
    let tokenizer = json!({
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

/// What the tiny model prints after `prompt`, with these files in its folder.
fn continued(name: &str, files: &[(&str, Value)], prompt: &[&str]) -> (i32, String, String) {
    let model = tiny_model(name);
    for (file, contents) in files {
        std::fs::write(format!("{model}/{file}"), contents.to_string()).unwrap();
    }
    run(&[&["generate", "--model", &model], prompt].concat())
}

#[test]
fn generate_ends_where_the_folder_says_and_leaves_the_end_out_of_the_text() {
    let ids = continued("ends", &[], &["--ids", "9", "--max-tokens", "2"]).1;
    let (first, second) = ids.trim().split_once(',').unwrap();
    assert_ne!(first, second);
    let second: u32 = second.parse().unwrap();
    let generation = |keys| ("generation_config.json", keys);
    let ends = [generation(json!({"eos_token_id": [2, second]}))];
    assert_eq!(continued("ends", &ends, &["--ids", "9"]).1, format!("{first},{second}\n"));
    assert_eq!(continued("ends", &ends, &["w9"]).1, format!(" w{first}\n"));
    let tokenizers = [("tokenizer_config.json", json!({"eos_token": format!("w{second}")}))];
    assert_eq!(continued("ends", &tokenizers, &["--ids", "9"]).1, format!("{first},{second}\n"));
    assert_eq!(
        continued("ends", &[generation(json!({"max_new_tokens": 1}))], &["--ids", "9"]).1,
        format!("{first}\n")
    );
    let (code, _, stderr) =
        continued("ends", &[generation(json!({"repetition_penalty": 1.1}))], &["--ids", "9"]);
    assert!(code == 1 && stderr.contains("`repetition_penalty`"), "{stderr}");
}

#[test]
fn generate_prints_only_new_text_after_a_prompt_that_ends_in_bytes() {
    let mut names: Vec<_> = (0..96).map(|id| format!("w{id}")).collect();
    let bytes = [0xf0, 0x9f, 0x98, 0x80, 0x0a];
    bytes.iter().enumerate().for_each(|(id, byte)| names[id] = format!("<0x{byte:02X}>"));
    let vocab: serde_json::Map<_, _> = names.iter().cloned().zip((0..).map(Value::from)).collect();
    let tokenizer = json!({
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    });
    let ids = continued("bytes", &[], &["--ids", "0,1,2,3,0,1,2,3,4", "--max-tokens", "3"]).1;
    let expected: String =
        ids.trim().split(',').map(|id| &*names[id.parse::<usize>().unwrap()]).collect();
    let text =
        continued("bytes", &[("tokenizer.json", tokenizer)], &["😀😀\n", "--max-tokens", "3"]).1;
    assert_eq!(text, expected + "\n");
}

#[test]
fn generate_fails_on_logits_that_are_not_finite() {
    let model = tiny_model("nan");
    for shard in [1, 2].map(|shard| format!("{model}/model-0000{shard}-of-00002.safetensors")) {
        let mut bytes = std::fs::read(&shard).unwrap();
        let len = bytes.len();
        bytes[len - 2..].fill(0xff);
        std::fs::write(shard, bytes).unwrap();
    }
    let (code, stdout, stderr) = run(&["generate", "--model", &model, "--ids", "9"]);
    assert!(code == 1 && stdout.is_empty() && stderr.contains("not finite"), "{stderr}");
}

#[test]
fn a_full_disk_or_a_closed_pipe_is_an_error() {
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let full = || Stdio::from(std::fs::File::create("/dev/full").unwrap());
    for (command, stdout) in
        [(&["info"][..], closed()), (&["check", "missing"], full()), (&["drift"], full())]
    {
        let mut program = Command::new(env!("CARGO_BIN_EXE_ferromamba"));
        let output = program.arg("--emulator").args(command).stdout(stdout).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && stderr.contains("could not write the output"),
            "{stderr}"
        );
        assert_eq!(program.stderr(full()).status().unwrap().code(), Some(1));
    }
}

#[test]
fn drift_and_profile_print_what_the_docs_are_made_from() {
    let printed = |command| serde_json::from_str::<Value>(&run(&[command]).1).unwrap();
    let first = &printed("drift")["runs"][0];
    assert!(first["state"] == "f32" && first["errors"][0][1].as_f64().unwrap() < 3e-3, "{first}");
    let profile = printed("profile");
    assert_eq!(profile["layers"][0]["kernels"][3][0], "ssd_hopper_64");
    assert!(profile["models"][0]["decode_tokens_per_s"].is_number());
}
