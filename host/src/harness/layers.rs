//! Whole mixers and models: making them, running them and timing them.

use anyhow::Result;

use super::{HostTensor, Random};
use crate::cache::CacheConfig;
use crate::fp8::LinearParams;
use crate::generate::Model;
use crate::mixer::{
    Batcher, DeltaMixer, Mamba2Mixer, Mixer, MixerConfig, MixerWeights, Projection, Row, StepShape,
};
use crate::{DType, Stream, Tensor, View, ViewMut};

/// A mixer whose weights keep values of about 1 at that size.
pub fn random_mixer(
    stream: &Stream,
    config: &MixerConfig,
    fp8: bool,
    seed: u64,
) -> crate::Result<Mamba2Mixer> {
    let (heads, channels, inner, mut random) =
        (config.state_shape[0], config.conv_channels(), config.inner(), Random::new(seed));
    let mut projection = |shape @ [_, k]: [usize; 2]| {
        let weight =
            random.normal(config.dtype, &shape, 0.0, (k as f32).powf(-0.5)).upload(stream)?;
        Ok(if fp8 {
            Projection::Fp8(Box::new(LinearParams::quantize(stream, weight.view())?))
        } else {
            Projection::Dense(weight, None)
        })
    };
    let (in_proj, out_proj) =
        (projection([config.projected(), config.hidden])?, projection([config.hidden, inner])?);
    let weights = MixerWeights {
        in_proj,
        conv_weight: random
            .normal(config.dtype, &[channels, config.conv_width], 0.0, 0.5)
            .upload(stream)?,
        conv_bias: Some(random.normal(config.dtype, &[channels], 0.0, 0.5).upload(stream)?),
        a: random.uniform(DType::F32, &[heads], |u| -1.0 - 15.0 * u).upload(stream)?,
        d: random.normal(DType::F32, &[heads], 1.0, 0.25).upload(stream)?,
        dt_bias: random
            .uniform(DType::F32, &[heads], |u| (1e-3 * 100f32.powf(u)).exp_m1().ln())
            .upload(stream)?,
        norm_weight: Some(random.normal(config.dtype, &[inner], 1.0, 0.25).upload(stream)?),
        out_proj,
    };
    Mamba2Mixer::new(stream.device(), config.clone(), weights)
}

/// Either kind of mixer.
pub trait AnyMixer: Mixer {
    fn hidden(&self) -> usize {
        self.outline().config.hidden
    }

    fn cache_config(&self, layers: usize, slots: usize, max_tokens: usize) -> CacheConfig {
        self.outline().cache_config(layers, slots, max_tokens)
    }

    fn launch(
        &self,
        x: View<'_>,
        out: ViewMut<'_>,
        batcher: &mut Batcher<'_>,
        layer: usize,
        stream: &Stream,
    ) -> crate::Result<()>;
}

impl AnyMixer for Mamba2Mixer {
    fn launch(
        &self,
        x: View<'_>,
        out: ViewMut<'_>,
        batcher: &mut Batcher<'_>,
        layer: usize,
        stream: &Stream,
    ) -> crate::Result<()> {
        self.plan(x, out, batcher, layer, stream)?.launch()
    }
}

impl AnyMixer for DeltaMixer {
    fn launch(
        &self,
        x: View<'_>,
        out: ViewMut<'_>,
        batcher: &mut Batcher<'_>,
        layer: usize,
        stream: &Stream,
    ) -> crate::Result<()> {
        self.plan(x, out, batcher, layer, stream)?.launch()
    }
}

/// Begins a step and runs it through a stack of mixers, given each row's inputs. Gives its outputs.
pub fn run_step(
    stream: &Stream,
    mixers: &[impl AnyMixer],
    batcher: &mut Batcher<'_>,
    rows: &[(Row<'_>, HostTensor)],
    padded_to: Option<StepShape>,
) -> Result<Vec<HostTensor>> {
    let step = batcher.begin(&rows.iter().map(|row| row.0).collect::<Vec<_>>(), padded_to)?;
    let dtype = mixers[0].outline().config.dtype;
    let mut x = HostTensor::poisoned(dtype, &[step.shape.tokens(), mixers[0].hidden()]);
    for (tokens, (_, inputs)) in step.rows.iter().zip(rows) {
        x.set_rows(tokens.start, &inputs.cast(dtype));
    }
    let (mut x, mut out) = (x.upload(stream)?, x.upload(stream)?);
    for (layer, mixer) in mixers.iter().enumerate() {
        mixer.launch(x.view(), out.view_mut(), batcher, layer, stream)?;
        std::mem::swap(&mut x, &mut out);
    }
    let out = HostTensor::download(stream, x.view())?;
    Ok(step.rows.into_iter().map(|tokens| out.rows(tokens)).collect())
}

/// A model of `layers` random mixers. Its embeddings are tied.
pub fn random_model(
    stream: &Stream,
    config: &MixerConfig,
    [layers, vocabulary]: [usize; 2],
    fp8: bool,
) -> crate::Result<Model> {
    let ones =
        || Tensor::from_slice(stream, &[config.hidden], &vec![crate::bf16::ONE; config.hidden]);
    Ok(Model {
        embeddings: Random::new(0)
            .normal(DType::BF16, &[vocabulary, config.hidden], 0.0, 0.02)
            .upload(stream)?,
        head: None,
        norms: (0..=layers).map(|_| ones()).collect::<Result<_, _>>()?,
        mixers: (0..layers)
            .map(|layer| random_mixer(stream, config, fp8, layer as u64))
            .collect::<Result<_, _>>()?,
    })
}

/// Each kernel of a plan, with the microseconds that it takes alone. `plan(set)` gives one of `sets`
/// copies, which keep the weights out of L2.
pub fn time_kernels(
    stream: &Stream,
    sets: usize,
    mut with_plan: impl FnMut(
        usize,
        &mut dyn FnMut(&crate::Plan<'_>) -> crate::Result<()>,
    ) -> crate::Result<()>,
) -> Result<Vec<(String, f64)>> {
    let mut names = Vec::new();
    with_plan(0, &mut |plan| {
        names = plan.kernels().map(String::from).collect();
        launch_again(plan)
    })?;
    let mut time = |index| {
        super::timing::time_rotation(stream, sets, usize::MAX, |set| {
            with_plan(set, &mut |plan| plan.launch_some(index..index + 1))
        })
    };
    names.into_iter().enumerate().map(|(index, name)| Ok((name, time(index)?))).collect()
}

/// Launches a mixer's plan although it may have run in this step, to time it.
pub fn launch_again(plan: &crate::Plan<'_>) -> crate::Result<()> {
    plan.launch_some(0..plan.kernels().count())
}
