//! Matrix products, all of them with weights of `[n, k]`.

use ferromamba::dense::DenseLinear;
use ferromamba::fp8::{Linear, LinearConfig, Quantized, Scaling, WeightScaling, Weights};
use ferromamba::{View, ViewMut};

use crate::argument::extents;
use crate::call::{Call, Optionally, launch, ops};
use crate::error::Result;

/// The side of a block of weights that share a scale.
const BLOCK: usize = 128;

/// The layer for these weights, and its parameters. The shape of their scales says what shares one.
fn layer<'a>(
    name: &str,
    weight: Quantized<'a>,
    bias: Option<View<'a>>,
    out: &ViewMut<'_>,
) -> Result<(LinearConfig, Weights<'a>)> {
    let [n, k] = extents(name, &weight.codes, ["n", "k"])?;
    let mut config = LinearConfig::new(n, k).dtype(out.view().dtype());
    config.weight_scaling = match *weight.scales.shape() {
        [rows, columns] if [rows, columns] == [n, k].map(|all| all.div_ceil(BLOCK)) => {
            WeightScaling::Block
        }
        [] | [1] | [1, 1] => WeightScaling::PerTensor,
        [_] | [_, 1] => WeightScaling::PerChannel,
        _ => WeightScaling::Block,
    };
    let mut weights = Weights::new(weight);
    weights.bias = bias;
    Ok((config, weights))
}

/// Multiplies codes, each with their scales. The weights are called `name`.
fn multiply(
    call: &Call<'_>,
    name: &str,
    x: [View<'_>; 2],
    weight: [View<'_>; 2],
    bias: Option<View<'_>>,
    out: ViewMut<'_>,
) -> Result {
    let [x, weight] = [x, weight].map(|[codes, scales]| Quantized { codes, scales });
    let (mut config, weights) = layer(name, weight, bias, &out)?;
    config.activation_scaling = match x.scales.shape() {
        [] | [1] | [1, 1] => Scaling::PerTensor,
        [.., 1] => Scaling::PerToken,
        _ => Scaling::PerGroup(BLOCK),
    };
    let linear = Linear::new(call.stream().device(), config)?;
    launch(linear.plan_quantized(weights, x, out, call.stream()))
}

ops! {
    fn linear(
        call,
        input as "x": View<'_>,
        weight: View<'_>,
        bias: Option<View<'_>>,
        out: ViewMut<'_>,
    ) {
        launch(DenseLinear::new(input, weight, out).with(bias, DenseLinear::bias).plan(call.stream()))
    }

    fn fp8_linear(
        call,
        input as "x": View<'_>,
        weight as "weight.codes": View<'_>,
        weight_scale as "weight.scales": View<'_>,
        bias: Option<View<'_>>,
        use_ue8m0 as "ue8m0": bool,
        out: ViewMut<'_>,
    ) {
        let (mut config, weights) = layer("weight", Quantized { codes: weight, scales: weight_scale }, bias, &out)?;
        if config.weight_scaling != WeightScaling::Block {
            config.activation_scaling = Scaling::PerToken;
        }
        let (linear, mut call) = (Linear::new(call.stream().device(), config.ue8m0(use_ue8m0))?, call);
        let tokens = input.shape().iter().rev().skip(1).product();
        let workspace = call.workspace(linear.workspace_bytes(tokens)?)?;
        launch(linear.plan(weights, input, out, workspace, call.stream()))
    }

    fn scaled_mm(
        call,
        A as "x.codes": View<'_>,
        B as "weight.codes": View<'_>,
        As as "x.scales": View<'_>,
        Bs as "weight.scales": View<'_>,
        bias: Option<View<'_>>,
        out: ViewMut<'_>,
    ) {
        multiply(&call, "B", [A, As], [B, Bs], bias, out)
    }

    /// The same, under another function's names.
    fn cutlass_scaled_mm(
        call,
        a as "x.codes": View<'_>,
        b as "weight.codes": View<'_>,
        scale_a as "x.scales": View<'_>,
        scale_b as "weight.scales": View<'_>,
        bias: Option<View<'_>>,
        out: ViewMut<'_>,
    ) {
        multiply(&call, "b", [a, scale_a], [b, scale_b], bias, out)
    }
}
