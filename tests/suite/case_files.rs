//! The golden files, and the checker that reads them.

use std::path::{Path, PathBuf};

use ferromamba::harness::case_file;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::support::stream;

fn golden_folder() -> PathBuf {
    std::env::var_os("FERROMAMBA_GOLDEN").map_or(env!("DEFAULT_GOLDEN").into(), PathBuf::from)
}

#[track_caller]
fn assert_all_pass(prefix: &str) {
    let stream = stream();
    let files = std::fs::read_dir(golden_folder()).expect("the golden folder");
    let files: Vec<_> = (files.map(|file| file.unwrap().path()))
        .filter(|path| path.file_name().unwrap().to_string_lossy().starts_with(prefix))
        .collect();
    assert!(!files.is_empty(), "no golden file starts with {prefix}");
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
        std::fs::read(golden_folder().join(Path::new(file).with_extension("safetensors"))).unwrap();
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
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn prefill_matches_vllm() {
    assert_all_pass("ssm_ssd_");
}

#[test]
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn a_prefill_file_that_is_wrong_fails() {
    let file = "ssm_ssd_initial";
    let one_token = verdict_after(file, "out", |_, bytes| bytes[512 * 7..][..4].fill(0));
    assert!(one_token.contains("token 7 of out is off"), "{one_token}");
    let one_nan = verdict_after(file, "state_out", |_, bytes| bytes[..4].fill(0xff));
    assert!(one_nan.contains("state is off by inf"), "{one_nan}");
    let bad_slot = verdict_after(file, "state_indices", |_, bytes| bytes[0] = 9);
    assert!(bad_slot.contains("row 0 of a batch was skipped"), "{bad_slot}");
    let bad_shape = verdict_after(file, "dt", |shape, _| shape.reverse());
    assert!(bad_shape.contains("`dt` must have the shape [323, 4]"), "{bad_shape}");
}

#[test]
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn fp8_matches_vllm() {
    assert_all_pass("fp8_");
}

#[test]
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn an_fp8_file_that_is_wrong_fails() {
    let one_code = verdict_after("fp8_quant_group", "ref.q", |_, bytes| bytes[9] ^= 1);
    assert!(one_code.contains("element 9 of the codes"), "{one_code}");
    let residual =
        verdict_after("fp8_rmsnorm_static_residual", "cuda.residual", |_, bytes| bytes[0] ^= 1);
    assert!(residual.contains("element 0 of the residual"), "{residual}");
    let one_row = verdict_after("fp8_linear_m128", "ref.y", |_, bytes| bytes[..32].fill(0));
    assert!(one_row.contains("out is off"), "{one_row}");
}

#[test]
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn decode_matches_vllm_and_flashinfer() {
    ["ssm_decode_", "ssm_replay_", "ssm_recover_"].into_iter().for_each(assert_all_pass);
}

#[test]
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn a_decode_file_that_is_wrong_fails() {
    let zero_late: fn(&mut Vec<usize>, &mut Vec<u8>) =
        |_, bytes| bytes.iter_mut().rev().take(1500).for_each(|byte| *byte = 0);
    let flip_late: fn(&mut Vec<usize>, &mut Vec<u8>) =
        |_, bytes| *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
    for (file, tensor, edit, expected) in [
        ("ssm_decode_bf16", "state_out", zero_late, "state is off"),
        ("ssm_replay_decode", "out", zero_late, "out is off"),
        ("ssm_replay_int8", "state_scale_out", zero_late, "state is off"),
        ("ssm_replay_verify", "x_cache_out", flip_late, "of x_cache_out"),
        ("ssm_replay_fp8", "ring_start", flip_late, "the cursors before step"),
        ("ssm_recover_align", "state_idx_out_indexed", flip_late, "of state_idx_out_indexed"),
    ] {
        let verdict = verdict_after(file, tensor, edit);
        assert!(verdict.contains(expected), "{file}: {verdict}");
    }
}

#[test]
#[cfg_attr(not(golden), ignore = "no golden files: set FERROMAMBA_GOLDEN")]
fn the_layers_other_ops_match_vllm_and_the_mixer_transformers() {
    ["ssm_conv_", "ssm_gated_", "ssm_mixer"].into_iter().for_each(assert_all_pass);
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
