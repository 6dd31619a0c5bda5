//! The benchmarks of the matrix products, with the values of `peers/fp8_peers.py`.

use anyhow::{Result, ensure};
use ferromamba::fp8::{Linear, LinearConfig};
use ferromamba::harness::dense::{DenseCase, DenseOnDevice};
use ferromamba::harness::fp8::{LinearCase, LinearOnDevice, forced_kernel};
use ferromamba::harness::plans::{Choice, likely_choices};
use ferromamba::harness::{HostTensor, timing};
use ferromamba::{DType, Stream};
use serde::Serialize;

use super::{Measure, Timed, shape, sweep};

const NK: [[usize; 2]; 5] =
    [[4096, 7168], [7168, 2048], [24576, 1536], [7168, 16384], [2112, 7168]];
/// The projections of Mamba2-2.7B, Codestral Mamba and Granite-4.0-H-Tiny.
const BF16_NK: [[usize; 2]; 6] =
    [[10576, 2560], [2560, 5120], [18560, 4096], [4096, 8192], [6448, 1536], [1536, 3072]];

pub fn names(small: bool, seed: u64) -> Vec<String> {
    let grid = |tokens: &[usize], widths: &[[usize; 2]]| -> Vec<_> {
        widths.iter().flat_map(|&[n, k]| tokens.iter().map(move |&m| [m, n, k])).collect()
    };
    let ops = [
        ("gemm", grid(&[1, 16, 64, 128, 512, 4096], &NK)),
        ("linear", grid(&[1, 16, 128, 4096], &NK)),
        ("gemm_sweep", sweep::shapes(seed)),
        ("gemm_bf16", grid(&[1, 64, 512, 2048], &BF16_NK)),
        ("linear_weight_only", grid(&[1, 64, 2048], &NK[..2])),
    ];
    let names = |(op, shapes): (&'static str, Vec<_>)| {
        let shapes = if small { vec![[16, 128, 256]] } else { shapes };
        shapes.into_iter().map(move |[m, n, k]| format!("{op}/{m}x{n}x{k}"))
    };
    ops.into_iter().flat_map(names).collect()
}

fn sizes(text: &str) -> Result<[usize; 3]> {
    let sizes @ [m, n, k] = shape::sizes(text, "{m}x{n}x{k}")?;
    [[m, n], [m, k], [n, k]].iter().try_for_each(|extents| shape::limit(extents)).map(|()| sizes)
}

pub fn parse(op: &str, text: &str) -> Result<Measure> {
    let (op, shape) = (op.to_owned(), sizes(text)?);
    Ok(Box::new(move |stream, dtype| measure(stream, &op, shape, dtype)))
}

pub fn measure(stream: &Stream, op: &str, shape: [usize; 3], dtype: DType) -> Result<Timed> {
    let mut product = Product::checked(stream, op, shape, dtype)?;
    let us = timing::time_sustained(stream, product.sets(), product.launcher(stream, None)?)?;
    Ok(product.timed(us))
}

/// One choice of kernel and split: its time, and the cost model's.
#[derive(Serialize)]
pub struct Tried {
    pub choice: String,
    pub us: f64,
    pub estimate_us: f32,
}

/// Times the choices that the cost model thinks likely, its own first. To be quick they run in bursts, and
/// only the first is checked.
pub fn try_each(stream: &Stream, op: &str, text: &str, dtype: DType) -> Result<Vec<Tried>> {
    ensure!(
        op.starts_with("gemm") || op.starts_with("linear"),
        "only the products have choices to try"
    );
    let shape = sizes(text)?;
    let mut product = Product::checked(stream, op, shape, dtype)?;
    let operands = match op {
        "gemm_bf16" => [dtype; 2],
        "linear_weight_only" => [dtype, DType::F8E4M3],
        _ => [DType::F8E4M3; 2],
    };
    let (sets, bytes) = (product.sets(), product.timed(0.0).bytes);
    let try_one = |(choice, estimate_us): (Choice, f32)| {
        let us =
            timing::time_rotation(stream, sets, bytes, product.launcher(stream, Some(choice))?)?;
        Ok(Tried { choice: choice.to_string(), us, estimate_us })
    };
    likely_choices(stream.device(), operands, shape).into_iter().map(try_one).collect()
}

/// A product's values, with enough copies on the device to stay out of L2.
enum Product {
    Fp8 { case: Box<LinearCase>, sets: Vec<LinearOnDevice>, is_quantized: bool },
    Bf16 { case: DenseCase, sets: Vec<DenseOnDevice> },
}

type Launcher<'a> = Box<dyn FnMut(usize) -> ferromamba::Result<()> + 'a>;

impl Product {
    fn new(stream: &Stream, op: &str, shape: [usize; 3], dtype: DType) -> Result<Self> {
        let copies = |bytes| 0..timing::sustained_set_count(stream, bytes);
        if op == "gemm_bf16" {
            let case = DenseCase::random(dtype, shape, false);
            let sets =
                copies(case.x.bytes.len() + case.weight.bytes.len()).map(|_| case.upload(stream));
            return Ok(Self::Bf16 { sets: sets.collect::<Result<_, _>>()?, case });
        }
        let config = LinearConfig::new(shape[1], shape[2])
            .dtype(dtype)
            .weight_only(op == "linear_weight_only");
        let case = Box::new(LinearCase::normal(stream, config, shape[0])?);
        let layer = Linear::new(stream.device(), case.config.clone())?;
        let sets = copies(case.input_bytes()).map(|_| case.upload(stream, &layer, 0));
        Ok(Self::Fp8 {
            sets: sets.collect::<Result<_, _>>()?,
            case,
            is_quantized: op.starts_with("gemm"),
        })
    }

    /// The same, once a call has given the right result.
    fn checked(stream: &Stream, op: &str, shape: [usize; 3], dtype: DType) -> Result<Self> {
        let mut product = Self::new(stream, op, shape, dtype)?;
        product.launcher(stream, None)?(0)?;
        match &product {
            Self::Fp8 { case, sets, .. } => _ = case.verify_sample(&sets[0].outcome(stream)?)?,
            Self::Bf16 { case, sets } => {
                let out = HostTensor::download(stream, sets[0].out.view())?;
                _ = case.verify(&out, (shape[0] / 16) | 1)?;
            }
        }
        Ok(product)
    }

    fn sets(&self) -> usize {
        match self {
            Self::Fp8 { sets, .. } => sets.len(),
            Self::Bf16 { sets, .. } => sets.len(),
        }
    }

    /// What launches the call on any set.
    fn launcher<'a>(
        &'a mut self,
        stream: &'a Stream,
        forced: Option<Choice>,
    ) -> Result<Launcher<'a>> {
        match self {
            &mut Self::Fp8 { ref case, ref mut sets, is_quantized } => {
                let (device, config) = (stream.device(), case.config.clone());
                let layer = match forced {
                    Some(choice) => {
                        Linear::with_kernels(device, config, vec![forced_kernel(choice)])
                    }
                    None => Linear::new(device, config),
                }?;
                Ok(Box::new(move |set| sets[set].plan(stream, &layer, is_quantized)?.launch()))
            }
            Self::Bf16 { sets, .. } => {
                Ok(Box::new(move |set| sets[set].op(forced).plan(stream)?.launch()))
            }
        }
    }

    fn timed(&self, us: f64) -> Timed {
        let (input_bytes, [m, k], n, width) = match self {
            Self::Fp8 { case, is_quantized, .. } => {
                let wider_input = if *is_quantized { 0 } else { case.x.len() };
                let width = 1 + usize::from(case.config.weight_only);
                (
                    case.input_bytes() + wider_input,
                    [case.tokens(), case.config.k],
                    case.config.n,
                    width,
                )
            }
            Self::Bf16 { case: DenseCase { x, weight, .. }, .. } => {
                (x.bytes.len() + weight.bytes.len(), [x.shape[0], x.shape[1]], weight.shape[0], 2)
            }
        };
        Timed { us, bytes: input_bytes + 2 * m * n, fp8_flops: width * 2 * m * n * k }
    }
}
