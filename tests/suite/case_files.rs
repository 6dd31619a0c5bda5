//! The golden files, and the checker that reads them.

use std::path::{Path, PathBuf};

use ferromamba::harness::case_file;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::support::{fixtures, stream};

/// Checks the files in a folder whose names start with any of `prefixes`.
#[track_caller]
fn assert_all_pass(folder: &Path, prefixes: &[&str]) {
    let stream = stream();
    let has_prefix = |path: &PathBuf| {
        prefixes
            .iter()
            .any(|prefix| path.file_name().unwrap().to_string_lossy().starts_with(prefix))
    };
    let files = std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let files: Vec<_> = files.filter(has_prefix).collect();
    assert!(!files.is_empty(), "no golden file starts with {prefixes:?}");
    let check = |file: &PathBuf| {
        Some(format!("{}: {:#}", file.display(), case_file::check(&stream, file).err()?))
    };
    assert_eq!(files.iter().filter_map(check).collect::<Vec<_>>(), [""; 0]);
}

/// What the checker says of a golden file after `edit` has changed one tensor's shape or bytes.
fn verdict_after(
    file: &str,
    tensor: &str,
    edit: impl FnOnce(&mut Vec<usize>, &mut Vec<u8>),
) -> String {
    let bytes =
        std::fs::read(fixtures("golden").join(Path::new(file).with_extension("safetensors")))
            .unwrap();
    let original = SafeTensors::deserialize(&bytes).unwrap();
    let target = original.tensor(tensor).unwrap();
    let (mut shape, mut data) = (target.shape().to_vec(), target.data().to_vec());
    edit(&mut shape, &mut data);

    let mut tensors = original.tensors();
    tensors.retain(|(name, _)| name != tensor);
    tensors.push((tensor.into(), TensorView::new(target.dtype(), shape, &data).unwrap()));
    let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone();
    let edited = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&edited, safetensors::serialize(tensors, metadata).unwrap()).unwrap();
    format!("{:#}", case_file::check(&stream(), edited.path()).unwrap_err())
}

#[test]
fn prefill_matches_vllm() {
    assert_all_pass(&fixtures("golden"), &["ssm_ssd_"]);
}

#[test]
fn a_prefill_file_that_is_wrong_fails() {
    let file = "ssm_ssd_initial";
    let one_token = verdict_after(file, "out", |_, bytes| bytes[256 * 7..][..2].fill(0));
    assert!(one_token.contains("token 7 of out is off"), "{one_token}");
    let one_nan = verdict_after(file, "state_out", |_, bytes| bytes[..4].fill(0xff));
    assert!(one_nan.contains("state is off by inf"), "{one_nan}");
    let bad_slot = verdict_after(file, "state_indices", |_, bytes| bytes[0] = 9);
    assert!(bad_slot.contains("row 0 of a batch was skipped"), "{bad_slot}");
    let bad_shape = verdict_after(file, "dt", |shape, _| shape.reverse());
    assert!(bad_shape.contains("`dt` must have the shape [323, 2]"), "{bad_shape}");
}

#[test]
fn fp8_matches_vllm() {
    assert_all_pass(&fixtures("golden"), &["fp8_"]);
}

#[test]
fn an_fp8_file_that_is_wrong_fails() {
    let one_code = verdict_after("fp8_quant_group_ragged", "ref.q", |_, bytes| bytes[9] ^= 1);
    assert!(one_code.contains("element 9 of the codes"), "{one_code}");
    let residual =
        verdict_after("fp8_rmsnorm_static_residual", "cuda.residual", |_, bytes| bytes[0] ^= 1);
    assert!(residual.contains("element 0 of the residual"), "{residual}");
    let one_row =
        verdict_after("fp8_linear_ragged_nk_f16", "ref.y", |_, bytes| bytes[..32].fill(0));
    assert!(one_row.contains("out is off"), "{one_row}");
}

#[test]
fn decode_matches_vllm_and_flashinfer() {
    assert_all_pass(&fixtures("golden"), &["ssm_decode_", "ssm_replay_", "ssm_recover_"]);
}

#[test]
fn a_decode_file_that_is_wrong_fails() {
    let zero_late: fn(&mut Vec<usize>, &mut Vec<u8>) =
        |_, bytes| bytes.iter_mut().rev().take(1500).for_each(|byte| *byte = 0);
    let flip_late: fn(&mut Vec<usize>, &mut Vec<u8>) =
        |_, bytes| *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
    for (file, tensor, edit, expected) in [
        ("ssm_decode_bf16", "state_out", zero_late, "state is off"),
        ("ssm_replay_decode", "out", zero_late, "out is off"),
        ("ssm_replay_int8", "state_scale_out", zero_late, "state is off"),
        ("ssm_replay_int8", "x_cache_out", flip_late, "of x_cache_out"),
        ("ssm_replay_int8", "ring_start", flip_late, "the cursors before step"),
        ("ssm_recover_align", "state_idx_out_indexed", flip_late, "of state_idx_out_indexed"),
    ] {
        let verdict = verdict_after(file, tensor, edit);
        assert!(verdict.contains(expected), "{file}: {verdict}");
    }
}

#[test]
fn the_layers_other_ops_match_vllm_and_the_mixer_transformers() {
    assert_all_pass(&fixtures("golden"), &["ssm_conv_", "ssm_gated_", "ssm_mixer"]);
    for (file, tensor, expected) in [
        ("ssm_conv_prefill", "conv_state_out", "of the conv state"),
        ("ssm_conv_update", "weight", "out is off"),
        ("ssm_gated_norm", "out", "out is off"),
        ("ssm_mixer", "decode_output", "decode_output is off"),
    ] {
        let verdict = verdict_after(file, tensor, |_, bytes| bytes[..400].fill(0));
        assert!(verdict.contains(expected), "{file}: {verdict}");
    }
}

#[test]
fn the_delta_rule_matches_its_peers_and_a_file_that_is_wrong_fails() {
    assert_all_pass(&fixtures("golden"), &["delta_"]);
    for (file, tensor, expected) in [
        ("delta_gdn_prefill_grouped", "out", "out is off"),
        ("delta_kda_verify", "state_out", "state is off"),
        ("delta_kda_recover_align", "v", "out is off"),
        ("delta_kda_replay_int8", "state_scale_out", "state is off"),
        ("delta_gated_norm_silu", "z", "out is off"),
    ] {
        let verdict = verdict_after(file, tensor, |_, bytes| {
            bytes.iter_mut().rev().take(400).for_each(|byte| *byte = 0)
        });
        assert!(verdict.contains(expected), "{file}: {verdict}");
    }
}

#[test]
#[cfg_attr(not(golden), ignore = "no further golden files: set FERROMAMBA_GOLDEN")]
fn the_further_golden_files_match() {
    let folder =
        std::env::var_os("FERROMAMBA_GOLDEN").map_or(env!("DEFAULT_GOLDEN").into(), PathBuf::from);
    assert_all_pass(&folder, &["ssm_", "fp8_", "delta_"]);
}
