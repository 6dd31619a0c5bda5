//! A mixer's linear layers, from floats or from FP8.

use safetensors::Dtype;

use super::{Checkpoint, Cut};
use crate::fp8::LinearParams;
use crate::mixer::Projection;
use crate::{DType, Result, Stream};

impl Checkpoint {
    /// Parts of some layers' weights, stacked along their outputs, and of the first's bias if that is wanted.
    pub(super) fn projection(
        &self,
        stream: &Stream,
        parts: &[(String, Cut)],
        of_bias: Option<Cut>,
        input_factor: f32,
        (fp8, dtype): (bool, DType),
    ) -> Result<Projection> {
        let bias = of_bias
            .map(|cut| {
                self.cut_floats(stream, &format!("{}.bias", parts[0].0), &cut, 1, DType::F32)
            })
            .transpose()?;
        let (mut weights, mut has_codes) = (Vec::new(), false);
        for (layer, cut) in parts {
            let name = format!("{layer}.weight");
            let stored = self.get(&name)?;
            if matches!(stored.stored_as, Dtype::F32 | Dtype::BF16 | Dtype::F16) {
                self.check_all_used(&format!("{layer}."), |name| {
                    ["weight", "bias"].contains(&name)
                })?;
            } else {
                // Another format is better refused by its name than by its shape.
                self.quantization()?.scheme(layer)?;
            }
            has_codes |= stored.stored_as == Dtype::F8_E4M3;
            if has_codes && stored.shape != cut.whole {
                return Err(stored.error(format!("have the shape {:?}", cut.whole)));
            }
            weights.push((name, cut.clone()));
        }
        let dense = || self.stack_floats(stream, &weights, 2, dtype);
        let params = match (has_codes, fp8) {
            (true, _) => self.cut_linear(stream, parts, input_factor)?,
            (false, true) => LinearParams::quantize(stream, dense()?.view())?,
            (false, false) => return Ok(Projection::Dense(dense()?, bias)),
        };
        Ok(Projection::Fp8(Box::new(LinearParams { bias, ..params })))
    }
}
