//! Tensors on the host, and seeded random ones.

use std::ops::Range;

use half::{bf16, f16};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{Rng, RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::{DType, Element, F8E4M3, Result, Stream, Tensor, View, ViewMut};

/// Values that one thread generates at a time.
const RUN: usize = 1 << 16;

/// A dense, row-major tensor of any type. Equal means the same bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct HostTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl std::fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let first: Vec<_> = self.values(0..self.len().min(8)).collect();
        write!(f, "{}{:?} starting {first:?}", self.dtype, self.shape)
    }
}

fn encode(dtype: DType, value: f32, bytes: &mut [u8]) {
    match dtype {
        DType::F32 => bytes.copy_from_slice(&value.to_le_bytes()),
        DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        DType::F8E4M3 => bytes[0] = F8E4M3::from_f32(value).to_bits(),
        _ => bytes.copy_from_slice(&(value as i64).to_le_bytes()[..dtype.size_bytes()]),
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f32 {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::F32 => read(bytes),
        DType::BF16 => read::<bf16>(bytes).into(),
        DType::F16 => read::<f16>(bytes).into(),
        DType::F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f32(),
        DType::I8 => (bytes[0] as i8).into(),
        DType::I32 => read::<i32>(bytes) as f32,
        DType::I64 => read::<i64>(bytes) as f32,
        _ => bytes[0].into(),
    }
}

/// The nearest value of a type.
pub fn round_to(dtype: DType, value: f32) -> f32 {
    let bytes = &mut [0; 8][..dtype.size_bytes()];
    encode(dtype, value, bytes);
    decode(dtype, bytes)
}

impl HostTensor {
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len());
        Self {
            dtype: T::DTYPE,
            shape: shape.to_vec(),
            bytes: bytemuck::cast_slice(values).to_vec(),
        }
    }

    pub fn vector<T: Element>(values: &[T]) -> Self {
        Self::new(&[values.len()], values)
    }

    /// Every bit set: NaN in each float type, and -1 in each signed one.
    pub fn poisoned(dtype: DType, shape: &[usize]) -> Self {
        let bytes = vec![0xff; shape.iter().product::<usize>() * dtype.size_bytes()];
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// Rounds `value(index)` for each flat index.
    pub fn from_fn(dtype: DType, shape: &[usize], value: impl Fn(usize) -> f32 + Sync) -> Self {
        let mut tensor = Self::poisoned(dtype, shape);
        let elements = tensor.bytes.par_chunks_mut(dtype.size_bytes()).with_min_len(RUN);
        elements.enumerate().for_each(|(index, bytes)| encode(dtype, value(index), bytes));
        tensor
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size_bytes()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn get(&self, index: usize) -> f32 {
        let size = self.dtype.size_bytes();
        decode(self.dtype, &self.bytes[index * size..][..size])
    }

    pub fn set(&mut self, index: usize, value: f32) {
        let size = self.dtype.size_bytes();
        encode(self.dtype, value, &mut self.bytes[index * size..][..size]);
    }

    pub fn values(&self, indices: Range<usize>) -> impl Iterator<Item = f32> {
        indices.map(|index| self.get(index))
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.values(0..self.len()).collect()
    }

    /// The elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        assert_eq!(self.dtype, T::DTYPE);
        self.bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }

    pub fn cast(&self, dtype: DType) -> Self {
        Self::from_fn(dtype, &self.shape, |index| self.get(index))
    }

    fn row_bytes(&self) -> usize {
        self.shape[1..].iter().product::<usize>() * self.dtype.size_bytes()
    }

    /// The part with `rows` along the first axis.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let bytes = self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()].to_vec();
        Self { dtype: self.dtype, shape: [&[rows.len()], &self.shape[1..]].concat(), bytes }
    }

    /// One index of the second axis, which is kept.
    pub fn column(&self, index: usize) -> Self {
        let (mut shape, run) =
            (self.shape.clone(), self.bytes.len() / (self.shape[0] * self.shape[1]));
        let runs = self.bytes.chunks(run).skip(index).step_by(std::mem::replace(&mut shape[1], 1));
        Self { dtype: self.dtype, bytes: runs.flatten().copied().collect(), shape }
    }

    /// This, `times` over along the first axis.
    pub fn repeat(&self, times: usize) -> Self {
        Self {
            dtype: self.dtype,
            shape: [&[times * self.shape[0]], &self.shape[1..]].concat(),
            bytes: self.bytes.repeat(times),
        }
    }

    /// Tensors of one type and row size, one after another along the first axis.
    pub fn stack(parts: &[Self]) -> Self {
        let rows = parts.iter().map(|part| part.shape[0]).sum();
        let bytes = parts.iter().flat_map(|part| &part.bytes).copied().collect();
        Self { dtype: parts[0].dtype, shape: [&[rows], &parts[0].shape[1..]].concat(), bytes }
    }

    /// Overwrites the rows from `first` on.
    pub fn set_rows(&mut self, first: usize, rows: &Self) {
        let start = first * self.row_bytes();
        self.bytes[start..][..rows.bytes.len()].copy_from_slice(&rows.bytes);
    }

    /// The bytes of one index along the first axis.
    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.row_bytes()..][..self.row_bytes()]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [u8] {
        let row_bytes = self.row_bytes();
        &mut self.bytes[row * row_bytes..][..row_bytes]
    }

    /// A matrix whose rows are `before` poisoned columns, each part's row, and `after` more.
    pub fn side_by_side(parts: &[&Self], before: usize, after: usize) -> Self {
        let (dtype, rows) = (parts[0].dtype, parts[0].shape[0]);
        let size = dtype.size_bytes();
        let width =
            before + parts.iter().map(|part| part.row_bytes() / size).sum::<usize>() + after;
        let mut matrix = Self::poisoned(dtype, &[rows, width]);
        matrix.bytes.par_chunks_mut((width * size).max(1)).enumerate().for_each(|(row, bytes)| {
            let mut start = before * size;
            for part in parts.iter().map(|part| part.row(row)) {
                bytes[start..][..part.len()].copy_from_slice(part);
                start += part.len();
            }
        });
        matrix
    }

    pub fn upload(&self, stream: &Stream) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(stream, self.dtype, &self.shape)?;
        self.write_to(stream, tensor.view_mut())?;
        Ok(tensor)
    }

    pub fn write_to(&self, stream: &Stream, mut view: ViewMut<'_>) -> Result<()> {
        view.write_bytes(stream, &self.bytes)
    }

    pub fn download(stream: &Stream, view: View<'_>) -> Result<Self> {
        let mut tensor = Self::poisoned(view.dtype(), view.shape());
        view.read_bytes(stream, &mut tensor.bytes)?;
        Ok(tensor)
    }
}

/// A seeded source of test data, which gives the same values on any number of threads.
pub struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    fn fill(
        &mut self,
        dtype: DType,
        shape: &[usize],
        draw: impl Fn(&mut Xoshiro256PlusPlus) -> f32 + Sync,
    ) -> HostTensor {
        let (seed, size) = (self.0.next_u64(), dtype.size_bytes());
        let mut tensor = HostTensor::poisoned(dtype, shape);
        tensor.bytes.par_chunks_mut(RUN * size).enumerate().for_each(|(run, bytes)| {
            let Self(mut rng) = Self::new(seed ^ run as u64);
            bytes.chunks_mut(size).for_each(|element| encode(dtype, draw(&mut rng), element));
        });
        tensor
    }

    pub fn normal(
        &mut self,
        dtype: DType,
        shape: &[usize],
        mean: f32,
        deviation: f32,
    ) -> HostTensor {
        self.fill(dtype, shape, |rng| mean + deviation * rng.sample::<f32, _>(StandardNormal))
    }

    /// `map` of values that are uniform in 0..1.
    pub fn uniform(
        &mut self,
        dtype: DType,
        shape: &[usize],
        map: impl Fn(f32) -> f32 + Sync,
    ) -> HostTensor {
        self.fill(dtype, shape, |rng| map(rng.random()))
    }

    /// `0..count` in a random order.
    pub fn permutation(&mut self, count: usize) -> Vec<i32> {
        let mut order: Vec<i32> = (0..count as i32).collect();
        order.shuffle(&mut self.0);
        order
    }
}
