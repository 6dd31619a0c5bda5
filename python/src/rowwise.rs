//! Norms and quantisers.

use ferromamba::fp8::{QuantFp8, Quantize, QuantizedMut, Scaling};
use ferromamba::norm::{Gate, GatedNorm, RmsNorm};
use ferromamba::{View, ViewMut};

use crate::argument::in_place;
use crate::call::{Optionally, launch, ops};

/// With no group, each token has a scale.
fn dynamic(group_size: Option<usize>) -> QuantFp8 {
    QuantFp8::new(group_size.map_or(Scaling::PerToken, Scaling::PerGroup))
}

ops! {
    fn rms_norm(
        call,
        out: ViewMut<'_>,
        input as "x": View<'_>,
        weight: View<'_>,
        epsilon: f32,
    ) {
        launch(RmsNorm::new(input, weight, epsilon).plan(out, call.stream()))
    }

    fn rms_norm_in_place(
        call,
        input as "x" | "out": ViewMut<'_>,
        residual: Option<ViewMut<'_>>,
        weight: View<'_>,
        epsilon: f32,
    ) {
        let op = RmsNorm::new(in_place(&input)?, weight, epsilon).with(residual, RmsNorm::residual);
        launch(op.plan(input, call.stream()))
    }

    fn rms_norm_gated(
        call,
        x: View<'_>,
        weight: View<'_>,
        z: View<'_>,
        eps as "epsilon": f32,
        group_size: Option<usize>,
        norm_before_gate: bool,
        out: ViewMut<'_>,
    ) {
        let op = GatedNorm::new(x, z, weight, eps).with(group_size, GatedNorm::group_size);
        launch(op.with(norm_before_gate.then_some(Gate::Silu), GatedNorm::gate_last).plan(out, call.stream()))
    }

    fn scaled_fp8_quant(
        call,
        input as "x": View<'_>,
        scale: Option<View<'_>>,
        num_token_padding as "token_padding": usize,
        scale_ub: Option<View<'_>>,
        is_per_token: bool,
        output as "out.codes": ViewMut<'_>,
        scales: ViewMut<'_>,
    ) {
        let scaling = match (scale, is_per_token) {
            (Some(_), _) => Scaling::Static,
            (None, true) => Scaling::PerToken,
            (None, false) => Scaling::PerTensor,
        };
        let (quant, mut call) = (QuantFp8::new(scaling).token_padding(num_token_padding), call);
        let workspace = (scaling == Scaling::PerTensor).then(|| call.workspace(quant.workspace_bytes()));
        let op = Quantize::new(quant, input, QuantizedMut { codes: output, scales })
            .with(workspace.transpose()?, Quantize::workspace)
            .with(scale, Quantize::scale);
        launch(op.with(scale_ub, Quantize::scale_ub).plan(call.stream()))
    }

    fn per_token_group_quant_fp8(
        call,
        x: View<'_>,
        group_size as "scaling": usize,
        use_ue8m0: bool,
        out_q as "out.codes": ViewMut<'_>,
        scales: ViewMut<'_>,
    ) {
        let quant = dynamic(Some(group_size)).ue8m0(use_ue8m0);
        launch(Quantize::new(quant, x, QuantizedMut { codes: out_q, scales }).plan(call.stream()))
    }

    fn rms_norm_quant(
        call,
        input as "x": View<'_>,
        weight: View<'_>,
        epsilon: f32,
        group_size as "scaling": Option<usize>,
        scale_ub: Option<View<'_>>,
        residual: Option<ViewMut<'_>>,
        codes: ViewMut<'_>,
        scales: ViewMut<'_>,
    ) {
        let norm = RmsNorm::new(input, weight, epsilon).with(residual, RmsNorm::residual);
        let op = Quantize::rms_norm(dynamic(group_size), norm, QuantizedMut { codes, scales });
        launch(op.with(scale_ub, Quantize::scale_ub).plan(call.stream()))
    }

    fn silu_and_mul_quant(
        call,
        input as "x": View<'_>,
        group_size as "scaling": usize,
        scale_ub: Option<View<'_>>,
        codes: ViewMut<'_>,
        scales: ViewMut<'_>,
    ) {
        let op = Quantize::silu_mul(dynamic(Some(group_size)), input, QuantizedMut { codes, scales });
        launch(op.with(scale_ub, Quantize::scale_ub).plan(call.stream()))
    }
}
