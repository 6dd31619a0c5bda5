use ferromamba::checkpoint::Checkpoint;
use ferromamba::fp8::Linear;
use ferromamba::{DType, Result, Stream, Tensor, View};

fn gate_and_up(stream: &Stream, x: View) -> Result<Tensor> {
    let names = ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"];
    let params = Checkpoint::open("Qwen3-8B-FP8")?.linear(stream, &names)?;
    let layer = Linear::new(stream.device(), params.config())?;

    let tokens = x.shape()[0];
    let mut workspace = Tensor::zeros(stream, DType::U8, &[layer.workspace_bytes(tokens)?])?;
    let mut out = Tensor::zeros(stream, DType::BF16, &[tokens, layer.config().n])?;
    layer.plan(params.weights(), x, out.view_mut(), workspace.view_mut(), stream)?.launch()?;
    Ok(out)
}
