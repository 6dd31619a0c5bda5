use ferromamba::fp8::{QuantFp8, Quantize, QuantizedTensor, ScaleLayout, Scaling};
use ferromamba::{Result, Stream, View};

fn quantize(stream: &Stream, x: View) -> Result<QuantizedTensor> {
    let quant = QuantFp8::new(Scaling::PerGroup(128)).scale_layout(ScaleLayout::TmaAligned);
    let mut out = quant.allocate(stream, [x.shape()[0], x.shape()[1]])?;
    Quantize::new(quant, x, out.view_mut()).plan(stream)?.launch()?;
    Ok(out)
}
